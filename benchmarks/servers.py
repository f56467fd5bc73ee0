"""Starts the servers that the benchmarks measure, each in a process of its own on loopback."""

import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tensord
from tensord._common.dtypes import Array


class Running(NamedTuple):
    address: str
    pid: int

    def kernel_bytes(self) -> int:
        """The shared memory that the process has in memfds, by the kernel's own count."""
        descriptors = list(Path(f"/proc/{self.pid}/fd").iterdir())
        memfds = (fd for fd in descriptors if fd.exists() and "memfd:" in str(fd.readlink()))
        return sum(fd.stat().st_blocks * 512 for fd in memfds)

    def cpu_seconds(self) -> float:
        """The time that all of its threads have run, the ended ones included."""
        return time.clock_gettime(~self.pid << 3 | 2)  # The clock that clock_getcpuclockid gives.

    def status_bytes(self, field: str) -> int:
        """A figure of /proc/PID/status, such as RssAnon."""
        found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text())
        assert found
        return int(found[1]) << 10


@contextmanager
def process(command: Sequence[str], ready: str) -> Iterator[Running]:
    """Runs a command until the block ends. `ready` finds the address in a line of its output."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        assert child.stdout is not None
        try:
            for line in child.stdout:
                if found := re.search(ready, line):
                    # What it prints later is dropped, or a full pipe would stop it.
                    threading.Thread(target=child.stdout.read, daemon=True).start()
                    yield Running(found[1], child.pid)
                    return
            raise RuntimeError(f"{command[0]} did not start")
        finally:
            child.terminate()
            child.wait()


@contextmanager
def tensord_server(capacity: str, *more: str, ready: str = r" on (\S+)") -> Iterator[Running]:
    command = [str(Path(sys.executable).with_name("tensord")), "serve", "--log-level", "warning"]
    options = ["--listen", "127.0.0.1:0", "--place", f"cpu={capacity}"]
    with process([*command, *options, *more], ready) as running:
        yield running


@contextmanager
def etcd(host: str = "127.0.0.1") -> Iterator[str]:
    with etcd_process(host) as running:
        yield running.address


@contextmanager
def etcd_process(host: str = "127.0.0.1") -> Iterator[Running]:
    with socket.create_server((host, 0)) as one, socket.create_server((host, 0)) as two:
        url, peer = (f"http://{host}:{probe.getsockname()[1]}" for probe in (one, two))
    with tempfile.TemporaryDirectory() as folder:
        command = ["etcd", f"--data-dir={folder}", f"--initial-cluster=default={peer}"]
        command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        with process(command, r"(ready) to serve") as running:
            yield Running(url, running.pid)


def fetch_by_call(store: tensord.Store, name: str) -> Callable[[], Array]:
    """Returns a fetch that makes a round trip even for a small value."""
    store._link.transport().index = None  # type: ignore[misc]
    return partial(store.fetch, name)


def loopback_bytes() -> int:
    """All that this host's loopback has carried, headers included."""
    found = re.search(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.M)
    assert found
    return int(found[1])
