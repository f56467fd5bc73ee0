"""The jobs of `release.py`. It reads a job's name a line, and prints what it has measured.

It runs on any release of tensord, and so uses only the public API.
"""

import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import tensord

MIB = 1 << 20
SET_NAMES = 100_000


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def small_set(count: int) -> dict[str, Any]:
    rows = np.arange(count * 64, dtype=np.float32).reshape(count, 64)
    return {f"layer.{number}.w": row for number, row in enumerate(rows)}


def probe(address: str, pipe: Connection) -> None:
    """Between two messages it feeds and fetches a small tensor, and then sends its longest call."""
    with tensord.connect(address) as store, suppress(EOFError):
        calls = (lambda: store.feed("probe", [1]), lambda: store.fetch("probe"))
        while pipe.recv():
            longest = 0.0
            pipe.send(None)
            while not pipe.poll(0.001):
                longest = max(longest, *map(seconds, calls))
            pipe.recv()
            pipe.send(longest)


def follow(address: str, prefix: str, pipe: Connection) -> None:
    with tensord.connect(address) as store:
        seen = store.wait(prefix)
        pipe.send(None)
        while True:
            seen = store.wait(prefix, after=seen)


class Jobs:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.store, _ = self._serve("2GiB")
        self.small, self.large = np.zeros(1024, np.uint8), np.ones(64 * MIB, np.float32)
        self.model = {str(number): np.ones(MIB // 4, np.float32) for number in range(272)}
        self.store.publish("small", {str(number): self.small.copy() for number in range(1000)})
        self.store.feed("words", [f"Word {number}" for number in range(100_000)])
        for _ in range(2):  # So that there are warm pages for the next.
            self.store.feed("large", self.large)
            self.store.publish("model", self.model)
        self.remote, self.grpc = (
            stack.enter_context(tensord.connect(self.store.address, transport=transport))
            for transport in ("remote", "grpc")
        )
        self.catalog, self._pid = self._serve("1GiB", "--data-dir", self._folder())
        self.members = small_set(SET_NAMES)

    def _folder(self) -> str:
        return self._stack.enter_context(tempfile.TemporaryDirectory())

    def _serve(self, capacity: str, *options: str) -> tuple[tensord.Store, int]:
        command = [sys.executable, "-c", "from tensord_server.cli import main; main()", "serve"]
        command += ["--listen", "127.0.0.1:0", "--place", f"cpu={capacity}", "--log-level", "error"]
        server = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        assert server.stdout is not None
        address = server.stdout.readline().split(" on ")[1].split()[0]
        return self._stack.enter_context(tensord.connect(address)), server.pid

    @contextmanager
    def _beside(self, work: Callable[..., None], *arguments: str) -> Iterator[Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(self.catalog.address, *arguments, theirs))
        process.start()
        try:
            yield ours
        finally:
            process.kill()

    def fetch_again(self) -> float:
        return seconds(lambda: self.store.fetch("small/0"), 2000)

    def fetch_small(self) -> float:
        names = iter([f"small/{number}" for number in range(1000)])  # More than a client caches.
        return seconds(lambda: self.store.fetch(next(names)), 1000)

    def feed_small(self) -> float:
        return seconds(lambda: self.store.feed("x", self.small), 1000)

    def fetch_large(self) -> float:
        return seconds(lambda: self.store.fetch("large").shape, 500)

    def feed_large(self) -> float:
        return seconds(lambda: self.store.feed("large", self.large))

    def fetch_model(self) -> float:
        return seconds(lambda: len(self.store.fetch_all("model")), 5)

    def publish_model(self) -> float:
        return seconds(lambda: self.store.publish("model", self.model))

    def feed_remote(self) -> float:
        return seconds(lambda: self.remote.feed("large", self.large))

    def fetch_remote(self) -> float:
        return seconds(lambda: self.remote.fetch("large"))

    def feed_grpc(self) -> float:
        return seconds(lambda: self.grpc.feed("large", self.large))

    def fetch_grpc(self) -> float:
        return seconds(lambda: self.grpc.fetch("large"))

    def sum(self) -> float:
        return seconds(self.store["large"].sum().fetch)

    def lower(self) -> float:
        return seconds(lambda: self.store["words"].lower().fetch(framework="arrow"), 5)

    def compact(self) -> float:
        self.store.publish("t", {f"{n % 2}/{n}": v for n, v in enumerate(self.model.values())})
        self.store.delete_all("t/0")
        elapsed = seconds(self.store.compact)
        self.store.delete_all("t")
        return elapsed

    def _heap_bytes(self) -> int:
        self.catalog.release()
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) << 10

    def member_bytes(self) -> float:
        """What further sets add, once the first has made the heap that a publish works in."""
        self.republish()
        before = self._heap_bytes()
        for prefix in ("more/a", "more/b"):
            self.catalog.publish(prefix, self.members)
        each = (self._heap_bytes() - before) / (2 * SET_NAMES)
        self.catalog.delete_all("more")
        return each

    def republish(self) -> float:
        return seconds(lambda: self.catalog.publish("set", self.members))

    @cached_property
    def _probe(self) -> Connection:
        return self._stack.enter_context(self._beside(probe))

    def _stall(self, work: Callable[[], object]) -> float:
        self._probe.send(True)
        self._probe.recv()
        work()
        self._probe.send(True)
        return float(self._probe.recv())

    def stall_republish(self) -> float:
        return self._stall(self.republish)

    def stall_read(self) -> float:
        return self._stall(lambda: (len(self.catalog.fetch_all("set")), self.catalog.stats()))

    def stall_delete(self) -> float:
        longest = self._stall(lambda: self.catalog.delete_all("set"))
        self.republish()
        return longest

    def stall_snapshot(self) -> float:
        longest = self._stall(self.catalog.snapshot)
        self.republish()
        return longest

    def stall_expire(self) -> float:
        self.catalog.publish("brief", small_set(30_000), ttl=1)
        return self._stall(lambda: time.sleep(2))

    def _feed_watched(self, prefix: str) -> float:
        with self._beside(follow, prefix) as follower:
            follower.recv()
            times = []
            for _ in range(100):
                times.append(seconds(lambda: self.catalog.feed(f"{prefix}/x", self.small)))
                time.sleep(0.002)  # For the follower to wait again.
            return float(np.mean(times))

    def feed_watched_few(self) -> float:
        self.catalog.publish("few", small_set(100))
        return self._feed_watched("few")

    def feed_watched_many(self) -> float:
        return self._feed_watched("set")

    def add_million(self) -> float:
        return seconds(lambda: [self.catalog.publish(f"m/{n}", self.members) for n in range(9)])

    @cached_property
    def _names(self) -> Iterator[str]:
        numbers = np.random.default_rng(0).integers(0, SET_NAMES, 20_000)
        return itertools.cycle([f"m/{number % 9}/layer.{number}.w" for number in numbers])

    def fetch_among(self) -> float:
        return seconds(lambda: self.catalog.fetch(next(self._names)), 500)

    def feed_among(self) -> float:
        return seconds(lambda: self.catalog.feed(next(self._names), self.small), 500)


if __name__ == "__main__":
    with ExitStack() as cleanup:
        jobs = Jobs(cleanup)
        for line in sys.stdin:
            print(getattr(jobs, line.strip())(), flush=True)
