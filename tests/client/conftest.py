import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness import python, until


@pytest.fixture
def stopped():
    """A context in which a child process is frozen."""

    @contextmanager
    def freeze(process):
        process.send_signal(signal.SIGSTOP)
        threads = Path(f"/proc/{process.pid}/task")
        until(lambda: process.poll() is not None or all(map(_is_stopped, threads.glob("*"))))
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    return freeze


@pytest.fixture
def spawn():
    """Starts a script, and waits for its first line. It does not outlive the test."""
    processes = []

    def start(script, *arguments, **popen):
        processes.append(process := python(script, *arguments, **popen))
        assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def _is_stopped(thread):
    with suppress(OSError):
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] in "TZ"
    return True  # It has ended.
