"""Small values, batches and row lookups on one host, beside Redis and NumPy."""

import itertools
import multiprocessing
import re
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Barrier, Event
from typing import Any

import numpy as np
import redis

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.peers import redis_client
from benchmarks.servers import tensord_server

VALUE = np.random.default_rng(0).integers(0, 256, KIB, np.uint8)
NAMES = [f"value/{number}" for number in range(1000)]
_SPAWN = multiprocessing.get_context("spawn")


def run() -> Iterator[Row]:
    with (
        tensord_server("2GiB") as server,
        tensord.connect(server.address) as store,
        redis_client() as peer,
    ):
        yield from _values(store, peer)
        yield from _rows(store)
        yield from _three_processes(peer)
    yield from _compaction()


def _values(store: tensord.Store, peer: Any) -> Iterator[Row]:
    names, batch = itertools.cycle(NAMES), {name: VALUE.copy() for name in NAMES}

    def pair(
        work: str,
        ours: Callable[[], Any],
        theirs: Callable[[], Any],
        label: str,
        target: float,
        **options: Any,
    ) -> Row:
        samples = take_turns({"": ours, label: theirs}, **options)
        return Row(work, samples[""], samples[label], target)

    def feed_all(label: str) -> None:  # So that each fetch is the first of its value.
        for name in () if label else NAMES:
            store.feed(name, VALUE)

    yield pair(
        "feed 1 KiB",
        lambda: store.feed(next(names), VALUE),
        lambda: peer.set(next(names), VALUE.data),
        *("Redis", 0.7),
        repeats=len(NAMES),
    )
    yield pair(
        "fetch 1 KiB",
        lambda: store.fetch(next(names)),
        lambda: np.frombuffer(peer.get(next(names)), np.uint8),
        *("Redis", 4),
        repeats=len(NAMES),
        between=feed_all,
        check=lambda got: np.array_equal(got, VALUE),
    )
    yield pair(
        "`feed_many` of 1,000 × 1 KiB",
        lambda: store.feed_many(batch),
        lambda: peer.mset({name: value.data for name, value in batch.items()}),
        *("Redis", 0.5),
        repeats=10,
    )
    yield pair(
        "`fetch_many` of the same",
        lambda: store.fetch_many(NAMES),
        lambda: [np.frombuffer(value, np.uint8) for value in peer.mget(NAMES)],
        *("Redis", 1),
        repeats=10,
        check=lambda got: np.array_equal(got, list(batch.values())),
    )


def _rows(store: tensord.Store) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    array = rng.random((1_000_000, 64), np.float32)
    table, ids, updates = (
        store.feed("table", array),
        rng.integers(0, len(array), 512),
        array[:512].copy(),
    )
    gathers = take_turns(
        {"": lambda: table[ids].fetch(), "take": lambda: array.take(ids, 0)},
        repeats=500,
        check=lambda got: np.array_equal(got, array[ids]),
    )
    yield Row("`table[ids].fetch()`, 512 of 1,000,000 rows", gathers[""], gathers["take"], 1 / 4)
    adds = take_turns(
        {
            "": lambda: table.scatter_add(ids, updates),
            "np.add.at": lambda: np.add.at(array, ids, updates),
        },
        repeats=50,
    )
    if not np.array_equal(table.fetch(), array):
        raise RuntimeError("the table differs from NumPy's")
    yield Row("`scatter_add` of 512 rows", adds[""], adds["np.add.at"], 1 / 1.5)


def _client(address: str) -> tuple[Callable[[str], Any], Callable[[str], Any]]:
    """A way to get, and a way to put."""
    if address.startswith("/"):
        peer: Any = redis.Redis(unix_socket_path=address, single_connection_client=True)
        return lambda n: np.frombuffer(peer.get(n), np.uint8), lambda n: peer.set(n, VALUE.data)
    store = tensord.connect(address)
    return store.fetch, lambda name: store.feed(name, VALUE)


def _read(address: str, together: Barrier, results: Any) -> None:
    get = _client(address)[0]
    together.wait()
    started = time.perf_counter()
    for name in NAMES * 10:
        get(name)
    results.put((time.perf_counter() - started) / (10 * len(NAMES)))


def _write(address: str, together: Barrier, done: Event) -> None:
    put = _client(address)[1]
    for name in NAMES:
        put(name)
    together.wait()
    for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        put(f"other/{number % 1000}")


def _three_processes(peer: Any) -> Iterator[Row]:
    with tensord_server("1GiB", "--http", "127.0.0.1:0", ready=r" on (.*)") as server:
        address, page = re.findall(r"127\.0\.0\.1:\d+", server.address)
        ours, theirs = Sample("", []), Sample("Redis", [])
        path = peer.connection_pool.connection_kwargs["path"]
        for sample, where in [(ours, address), (theirs, path)] * 3:
            together, done, results = _SPAWN.Barrier(3), _SPAWN.Event(), _SPAWN.SimpleQueue()
            jobs = [(_read, results), (_read, results), (_write, done)]
            processes = [_SPAWN.Process(target=f, args=(where, together, x)) for f, x in jobs]
            for process in processes:
                process.start()
            sample.values.extend([results.get(), results.get()])
            done.set()
            for process in processes:
                process.join()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{page}/metrics") as reply:
            counts = re.findall(r'calls_total.*"FetchStream".* (\S+)', reply.read().decode())
    calls = sum(map(float, counts))
    yield Row(f"fetch 1 KiB from 2 processes beside a writer; {calls:.0f} calls", ours, theirs, 4)


def _compaction() -> Iterator[Row]:
    value, count = np.ones(60 * KIB, np.uint8), 8192
    live = count // 2 * value.nbytes

    def p99(goes_on: Callable[[int], bool]) -> float:
        times: list[float] = []
        while goes_on(len(times)):
            started = time.perf_counter()
            store.feed("probe", VALUE)
            times.append(time.perf_counter() - started)
        return statistics.quantiles(times, n=100)[-1]

    during, idle, held = Sample("", []), Sample("afterwards", []), Sample("", [], "MiB")
    for _ in range(3):
        with (
            tensord_server("1GiB", "--compact-after", "0.1") as server,
            tensord.connect(server.address) as store,
        ):
            store.feed_many({f"{n % 2}/{n}": value for n in range(count)})
            store.delete_all("0")
            during.values.append(p99(lambda n: bool(n % 50) or not store.stats().moved_bytes))
            idle.values.append(p99(lambda n: n < 3000))
            held.values.append(server.kernel_bytes() / MIB)
    work = "memory held with every other small tensor deleted, under `--compact-after`"
    yield Row(work, held, Sample("live", [live / MIB], "MiB"), 1 / 1.05)
    yield Row("99th percentile of 1 KiB feeds while it compacts", during, idle, 0.5)
