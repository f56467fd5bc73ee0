"""tensord beside itself: with a million tensors, with 32 clients, and while it compacts."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier, Event

import numpy as np

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.servers import fetch_by_call, tensord_server

SMALL = np.arange(256, dtype=np.uint8)
BATCH = 50_000
_spawn = multiprocessing.get_context("spawn")


def run() -> Iterator[Row]:
    yield from _compaction()
    yield _clients()
    yield from _million()


def _fill(store: tensord.Store, count: int) -> None:
    """Even numbers go under `0/` and odd ones under `1/`, so that one call can delete half."""
    for start in range(0, count, BATCH):
        numbers = range(start, min(start + BATCH, count))
        store.publish("t", {f"{n % 2}/{n}": SMALL.copy() for n in numbers}, replace=False)


def _compact_half(store: tensord.Store, count: int) -> Sample:
    store.delete_all("t/0")
    start = time.perf_counter()
    store.compact()
    return Sample("", [(time.perf_counter() - start) / count])


def _at_random(count: int, call: Callable[[str], object]) -> Callable[[], object]:
    numbers = np.random.default_rng(0).integers(0, count, 20_000)
    names = itertools.cycle([f"t/{number % 2}/{number}" for number in numbers])
    return lambda: call(next(names))


def _million() -> Iterator[Row]:
    count = 1_000_000
    with (
        tensord_server("1GiB") as full_server,
        tensord_server("1GiB") as other_server,
        tensord.connect(full_server.address) as full,
        tensord.connect(other_server.address) as few,
    ):
        before = full_server.status_bytes("RssAnon")
        _fill(full, count)
        each = (full_server.status_bytes("RssAnon") - before) / count
        _fill(few, 1000)
        samples = take_turns(
            {
                "fetch": _at_random(count, lambda name: fetch_by_call(full, name)()),
                "fetch, 1,000": _at_random(1000, lambda name: fetch_by_call(few, name)()),
                "feed": _at_random(count, lambda name: full.feed(name, SMALL)),
                "feed, 1,000": _at_random(1000, lambda name: few.feed(name, SMALL)),
            },
            repeats=500,
        )
        for verb in ("fetch", "feed"):
            ours, small = Sample("", samples[verb].values), samples[f"{verb}, 1,000"].values
            yield Row(
                f"{verb} among 1,000,000 tensors", ours, Sample("among 1,000", small), 1 / 1.5
            )
        limit = Sample("limit", [KIB], "B")
        yield Row("bookkeeping for each of them", Sample("", [each], "B"), limit, 1)
        _fill(few, count // 10)
        tenth = Sample("100,000", _compact_half(few, count // 10).values)
        yield Row("Compact of them, for each tensor", _compact_half(full, count), tenth, 1 / 1.5)


def _hammer(
    address: str, barrier: Barrier, stop: Event, results: "SimpleQueue[list[float]]"
) -> None:
    """Fetches a small tensor from the barrier until `stop`, and reports the time of each call."""
    with tensord.connect(address) as store:
        fetch = fetch_by_call(store, "small")
        barrier.wait()
        times = [time.perf_counter()]
        while not stop.is_set():
            for _ in range(20):
                fetch()
                times.append(time.perf_counter())
    results.put(np.diff(times).tolist())


def _beside_clients(
    address: str, count: int, work: Callable[[], object]
) -> tuple[float, list[float]]:
    """The work's seconds, and the times of the fetches that so many clients made in them."""
    barrier, stop, results = _spawn.Barrier(count + 1), _spawn.Event(), _spawn.SimpleQueue()
    arguments = (address, barrier, stop, results)
    clients = [_spawn.Process(target=_hammer, args=arguments) for _ in range(count)]
    for client in clients:
        client.start()
    barrier.wait()
    start = time.perf_counter()
    work()
    stop.set()
    elapsed = time.perf_counter() - start
    calls = [seconds for _ in clients for seconds in results.get()]
    for client in clients:
        client.join()
    return elapsed, calls


def _clients() -> Row:
    many, one = Sample("", []), Sample("1 client", [])
    with tensord_server("64MiB") as server, tensord.connect(server.address) as store:
        store.feed("small", np.zeros(KIB, np.uint8))
        for sample, count in [(one, 1), (many, 32)] * 5:
            elapsed, calls = _beside_clients(server.address, count, lambda: time.sleep(2))
            sample.values.append(elapsed / len(calls))
    return Row("32 clients fetching 1 KiB, time for each call of all", many, one, 1)


def _compaction() -> Iterator[Row]:
    block = np.ones(MIB, np.uint8)
    source, target = np.ones(256 * MIB, np.uint8), np.ones(256 * MIB, np.uint8)
    ours, tails = Sample("", []), Sample("", [])
    with tensord_server("2GiB") as server, tensord.connect(server.address) as store:
        moved = []
        for _ in range(5):
            store.publish("t", {f"{number % 2}/{number}": block.copy() for number in range(1024)})
            store.feed("small", np.zeros(KIB, np.uint8))
            store.delete_all("t/0")
            elapsed, calls = _beside_clients(
                server.address, 1, lambda: moved.append(store.compact().moved_bytes)
            )
            ours.values.append(elapsed * source.nbytes / moved[-1])
            tails.values.append(float(np.percentile(calls, 99)))
            store.delete_all("t")
            store.delete("small")
    copy = take_turns({"np.copyto": lambda: np.copyto(target, source)})["np.copyto"]
    yield Row("Compact of 1 MiB blocks, for 256 MiB moved", ours, copy, 0.6)
    yield Row("p99 of small fetches meanwhile", tails, Sample("limit", [0.01]), 1)
