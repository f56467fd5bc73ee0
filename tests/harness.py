"""Real server and client processes for the tests, and ways to wait for and look at them."""

import mmap
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forkserver import Forked

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
PAGE = 2 * MIB
ROOT = Path(__file__).parent.parent
TENSORD = str(Path(sys.executable).with_name("tensord"))


_SERVER_PARTS = ("cli.app", "server", "cluster", "monitor")
SERVER_MODULES = (*(f"tensord_server.{name}" for name in _SERVER_PARTS), "ml_dtypes")


def command(*arguments, main="from tensord_server.cli import main; main()", **popen):
    """Starts `tensord`. With options other than pipes, that is the installed program itself."""
    if popen.keys() - {"stdin", "stdout", "stderr", "text"}:
        return subprocess.Popen([TENSORD, *map(str, arguments)], **popen)
    return Forked(SERVER_MODULES, f"import gc; gc.set_threshold(0); {main}", arguments, **popen)


def prepared(statement):
    """A command line that runs the statement, and then becomes the installed `tensord`.

    `preexec_fn` would fork this process, and the fork handlers of older gRPCs may crash the child.
    """
    source = f"{statement}; import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", source, TENSORD]


def run_command(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = command(*arguments, **pipes)
    try:
        output = process.communicate(timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


class ServerProcess:
    """`tensord serve` on a free loopback port. Extra arguments go to the command."""

    def __init__(self, *arguments, capacity="512MiB", listen="127.0.0.1:0", **popen):
        serve = ["serve", "--listen", listen, "--place", f"cpu={capacity}", *arguments]
        self.process = command(*serve, stdout=subprocess.PIPE, text=True, **popen)
        self.pid = self.process.pid
        self.banner = self.process.stdout.readline()
        started = re.search(r" on (\S+) and unix:(\S+)", self.banner)
        assert started, f"the server did not start: {self.banner!r}"
        self.address, self.socket_path = started.groups()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def kernel_bytes(self):
        """The memory behind the cpu place, by the kernel's own count."""
        return memfd_of(self.pid).stat().st_blocks * 512


def memfd_of(pid):
    """The path of a server's cpu place."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if os.readlink(fd).startswith("/memfd:tensord"):
                return fd
        except FileNotFoundError:
            continue
    raise AssertionError(f"process {pid} has no tensord memory")


def flip_a_bit_in(pid, array):
    """Damages a server's copy of an array, as bad memory would."""
    (path := memfd_of(pid)).chmod(0o600)
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), os.lseek(file.fileno(), 0, os.SEEK_HOLE)) as memory,
    ):
        at = memory.find(array.reshape(-1)[:512].tobytes())
        assert at >= 0
        memory[at + 100] ^= 4


def proc_status(pid, field):
    """A figure of /proc/PID/status: bytes for memory such as VmHWM, else a count."""
    number, unit = re.search(
        rf"^{field}:\s+(\d+)( kB)?", Path(f"/proc/{pid}/status").read_text(), re.M
    ).groups()
    return int(number) * (KIB if unit else 1)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Footprint(NamedTuple):
    descriptors: int
    threads: int
    heap_bytes: int

    def within(self, baseline):
        """The heap keeps some of what it has once used, which is no leak."""
        return (
            self.descriptors <= baseline.descriptors
            and self.threads <= baseline.threads
            and self.heap_bytes <= baseline.heap_bytes + 128 * MIB
        )


def footprint(pid):
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return Footprint(descriptors, proc_status(pid, "Threads"), proc_status(pid, "RssAnon"))


def settle(pid, baseline):
    """Waits for a process to be back at its baseline."""
    try:
        until(lambda: footprint(pid).within(baseline), 45)
    except AssertionError:
        raise AssertionError(f"{footprint(pid)} is above {baseline}") from None


def until(condition, timeout=30):
    """Waits for the condition to be true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def python(script, *arguments, with_torch=False, modules=(), **popen):
    """Starts a script with piped text on stdin and stdout. `sys`, `np` and `tensord` are there.

    With an option other than `stderr`, such as `env`, it gets an interpreter of its own.
    """
    source = "import sys\nimport numpy as np\nimport tensord\n" + textwrap.dedent(script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    if popen.keys() - {"stderr"}:
        return subprocess.Popen(
            [sys.executable, "-c", source, *map(str, arguments)], **pipes, **popen
        )
    modules = ("tensord", *["torch"] * with_torch, *modules)
    return Forked(modules, source, arguments, **pipes, **popen)


def finish(process, timeout=240):
    """Closes a script's stdin, and returns the rest of its output once it has succeeded."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def random_bytes(nbytes, seed=0):
    words = np.random.PCG64(seed).random_raw(-(-nbytes // 8))
    return words.view(np.uint8)[:nbytes]


def assert_same(actual, expected):
    """Equal in shape, dtype and every bit."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        left, right = (
            np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in (actual, expected)
        )
        if not np.array_equal(left, right):  # Which is many times faster, but explains nothing.
            np.testing.assert_array_equal(left, right)
