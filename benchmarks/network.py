"""Servers in network namespaces of their own, each with a shaped link to one bridge.

It needs `unshare`, `nsenter`, `ip` and `tc`, and no privileges. Clients use the servers' sockets.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers import Running, etcd, process

_BRIDGE = "10.99.0.1"


def isolated(module: str, *arguments: str) -> str:
    """Runs a module in a namespace where it can make a `Network`, and returns its output."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", module, *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)


class Host(NamedTuple):
    socket: str  # As a client's address.
    link: str
    server: Running

    def shape(self, rate: str) -> None:
        """Sets the rate of its link, in both directions."""
        shape = f"root tbf rate {rate} burst 512kb latency 200ms"
        _run(f"tc qdisc replace dev {self.link} {shape}")
        _run(f"nsenter --net --target {self.server.pid} tc qdisc replace dev eth0 {shape}")

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has sent and received, headers included."""
        found = re.search(rf"^\s*{self.link}:(.*)", Path("/proc/net/dev").read_text(), re.M)
        assert found
        counters = found[1].split()
        return int(counters[0]), int(counters[8])  # They are those of the bridge's end.


class Network(ExitStack):
    """A bridge with an etcd on it."""

    def __init__(self) -> None:
        super().__init__()
        _run("ip link set lo up", "ip link add name bridge0 type bridge")
        _run(f"ip address add {_BRIDGE}/16 dev bridge0", "ip link set bridge0 up")
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self._etcd = self.enter_context(etcd(_BRIDGE))
        self._numbers = itertools.count(2)

    @contextmanager
    def host(self, rate: str, capacity: str = "1GiB") -> Iterator[Host]:
        number = next(self._numbers)
        link, address, socket = f"host{number}", f"10.99.0.{number}", f"{self._folder}/{number}"
        with process(
            ["unshare", "--net", "sh", "-c", "echo ready; exec sleep inf"], "(ready)"
        ) as space:
            inside = f"nsenter --net --target {space.pid}"
            _run(f"ip link add name {link} type veth peer name eth0 netns {space.pid}")
            _run(f"ip link set {link} master bridge0 up", f"{inside} ip link set lo up")
            _run(f"{inside} ip address add {address}/16 dev eth0", f"{inside} ip link set eth0 up")
            serve = [str(Path(sys.executable).with_name("tensord")), "serve", "--insecure"]
            serve += ["--listen", f"{address}:7465", "--socket", socket, "--etcd", self._etcd]
            serve += ["--place", f"cpu={capacity}", "--log-level", "error"]
            with process([*inside.split(), *serve], r" on (\S+)") as server:
                (host := Host(f"unix:{socket}", link, server)).shape(rate)
                yield host

    def hosts(self, stack: ExitStack, count: int, rate: str, capacity: str = "1GiB") -> list[Host]:
        return [stack.enter_context(self.host(rate, capacity)) for _ in range(count)]


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
