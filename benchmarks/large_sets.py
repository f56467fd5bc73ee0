"""Sets of 100,000 names: what a member costs, and how long other calls wait for work on them."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import numpy as np

import tensord
from benchmarks.measure import KIB, Row, Sample
from benchmarks.servers import Running, tensord_server
from tensord._common.dtypes import Array

SET_NAMES = 100_000
_STALL_LIMIT = Sample("limit", [0.025])


def run() -> Iterator[Row]:
    members = _small_set(SET_NAMES)
    with (
        tempfile.TemporaryDirectory() as folder,
        tensord_server("1GiB", "--data-dir", folder) as server,
        tensord.connect(server.address) as store,
    ):
        yield _member_bytes(server, store, members)
        publishes = [_seconds(lambda: store.publish("set", members)) for _ in range(3)]
        drafts = [_seconds(lambda: store.publish("set", members.items())) for _ in range(3)]
        yield Row("republish 100,000 names", Sample("", publishes), Sample("a draft", drafts), None)
        yield from _stalls(store, members, "", rounds=3)
        store.publish("few", _small_set(100))
        many, few = _watched_feeds(store, "set", ""), _watched_feeds(store, "few", "100 names")
        yield Row("feed under a watched prefix of 100,000 names", many, few, 1 / 1.1)
        for number in range(9):
            store.publish(f"m/{number}", members)
        yield from _stalls(store, members, ", among 1,000,000", rounds=1)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _small_set(count: int) -> dict[str, Array]:
    rows = np.arange(count * 64, dtype=np.float32).reshape(count, 64)
    return {f"layer.{number}.w": row for number, row in enumerate(rows)}


def _member_bytes(server: Running, store: tensord.Store, members: dict[str, Array]) -> Row:
    """Measures what further sets add, once the first has made the heap that a publish works in."""

    def heap_after(*prefixes: str) -> int:
        for prefix in prefixes:
            store.publish(prefix, members)
        store.release()
        return server.status_bytes("RssAnon")

    before = heap_after("set")
    each = (heap_after("more/a", "more/b") - before) / (2 * SET_NAMES)
    store.delete_all("more")
    limit = Sample("limit", [300], "B")
    return Row("bookkeeping for a set's member", Sample("", [each], "B"), limit, 1)


@contextmanager
def _beside(work: Callable[..., None], *arguments: str) -> Iterator[Connection]:
    """Runs a function in another process, with a pipe to this one as its last argument."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(*arguments, theirs))
    process.start()
    try:
        yield ours
    finally:
        process.kill()


def _probe(address: str, pipe: Connection) -> None:
    """Feeds and fetches a small tensor between two messages, and then sends its longest call."""
    with tensord.connect(address) as store, suppress(EOFError):
        calls = (lambda: store.feed("probe", [1]), lambda: store.fetch("probe"))
        while pipe.recv():
            longest = 0.0
            pipe.send(None)
            while not pipe.poll(0.001):
                longest = max(longest, *map(_seconds, calls))
            pipe.recv()
            pipe.send(longest)


def _stalls(
    store: tensord.Store, members: dict[str, Array], where: str, rounds: int
) -> Iterator[Row]:
    def republish() -> None:
        store.publish("set", members)

    # Each job has what prepares it, and then the work during which the probe runs.
    jobs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "100,000 names are republished": (republish, republish),
        "they are read": (republish, lambda: (len(store.fetch_all("set")), store.stats())),
        "they are deleted": (republish, lambda: store.delete_all("set")),
        "a snapshot writes them": (republish, store.snapshot),
        "30,000 names expire together": (
            lambda: store.publish("brief", _small_set(30_000), ttl=1),
            lambda: time.sleep(2),
        ),
    }
    with _beside(_probe, store.address) as probe:
        for text, (prepare, work) in jobs.items():
            longest = Sample("", [])
            for _ in range(rounds):
                prepare()
                probe.send(True)
                probe.recv()
                work()
                probe.send(True)
                longest.values.append(probe.recv())
            yield Row(f"longest call while {text}{where}", longest, _STALL_LIMIT, 1)


def _watch(address: str, prefix: str, pipe: Connection) -> None:
    with tensord.connect(address) as store:
        seen = store.wait(prefix)
        pipe.send(None)
        while True:
            seen = store.wait(prefix, after=seen)


def _watched_feeds(store: tensord.Store, prefix: str, label: str) -> Sample:
    sample, value = Sample(label, []), np.zeros(KIB, np.uint8)
    with _beside(_watch, store.address, prefix) as watcher:
        watcher.recv()
        for _ in range(500):
            sample.values.append(_seconds(lambda: store.feed(f"{prefix}/x", value)))
            time.sleep(0.002)  # For the watcher to wait again.
    return sample
