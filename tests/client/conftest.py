import os
import signal
from contextlib import contextmanager

import pytest

from harness import python


@pytest.fixture
def stopped():
    """A context in which a child process is frozen."""

    @contextmanager
    def freeze(process):
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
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
