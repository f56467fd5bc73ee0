"""A cache beside exact LRU, `usage` of a million names, and a place that is halved under load."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.servers import tensord_server

SAMPLE = np.random.default_rng(0).integers(0, 256, 768 * KIB, np.uint8)
CACHED = 256  # Samples that fit the quota. There are twice as many.


def run() -> Iterator[Row]:
    with tensord_server("2GiB") as server, tensord.connect(server.address) as store:
        store.set_space("cache", quota=CACHED * SAMPLE.nbytes, evict=True)
        yield _misses(store)
        yield _evicting_feed(store)
    yield from _usage()
    yield _halving()


def _misses(store: tensord.Store) -> Row:
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, 2 * CACHED + 1) ** 0.8
    keys = rng.choice(2 * CACHED, 20_000, p=weights / weights.sum()).tolist()
    exact: OrderedDict[int, None] = OrderedDict()
    ours = theirs = 0
    for key in keys:
        try:
            store.fetch(f"cache/{key}")
        except tensord.NotFound:
            store.feed(f"cache/{key}", SAMPLE)
            ours += 1
        theirs += key not in exact
        exact[key] = None
        exact.move_to_end(key)
        if len(exact) > CACHED:
            exact.popitem(last=False)
    found, least = (100 * misses / len(keys) for misses in (ours, theirs))
    work = "misses of a cache at twice its quota, under a Zipf law of 0.8"
    return Row(work, Sample("", [found], "%"), Sample("exact LRU", [least], "%"), None, least + 2)


def _evicting_feed(store: tensord.Store) -> Row:
    def tidy(label: str) -> None:  # So both feed new names, and into warm pages.
        if label and store.usage("roomy").tensors:
            store.delete_all("roomy")

    store.set_space("roomy", quota="1GiB", evict=True)
    numbers = itertools.count(1000)
    samples = take_turns(
        {
            "": lambda: store.feed(f"cache/{next(numbers)}", SAMPLE),
            "with room": lambda: store.feed(f"roomy/{next(numbers)}", SAMPLE),
        },
        rounds=31,
        repeats=CACHED,
        between=tidy,
    )
    return Row("feed 768 KiB that evicts", samples[""], samples["with room"], 1 / 1.2)


def _usage() -> Iterator[Row]:
    for layout, pattern in [("side by side", "s/{0}"), ("in 100 prefixes", "s/{1}/{0}")]:
        with tensord_server("1GiB") as server, tensord.connect(server.address) as store:
            store.set_space("s", quota="1GiB")
            names, value = sorted(pattern.format(n, n % 100) for n in range(10**6)), np.ones(1)
            for start in range(0, len(names), 10_000):
                store.feed_many(dict.fromkeys(names[start : start + 10_000], value))
            found = take_turns({"": lambda: store.usage("s")}, check=lambda u: u.tensors == 10**6)
        work = f"`usage` of 1,000,000 names {layout}"
        yield Row(work, found[""], Sample("limit", [0.01]), 1)


def _halving() -> Row:
    def load() -> None:
        while not stop.is_set():
            try:
                failures.append(not np.array_equal(store.feed("load", SAMPLE).fetch(), SAMPLE))
            except tensord.TensordError:
                failures.append(True)

    stop, failures = threading.Event(), list[bool]()
    with tensord_server("1GiB") as server, tensord.connect(server.address) as store:
        store.feed_many({f"{n % 2}/{n}": SAMPLE for n in range(1340)})
        store.delete_all("0")
        before, started = server.kernel_bytes(), time.perf_counter()
        (thread := threading.Thread(target=load)).start()
        try:
            store.set_capacity("cpu", "512MiB")
        finally:
            stop.set()
        seconds, after = time.perf_counter() - started, server.kernel_bytes()
        thread.join()
    work = (
        f"memory after halving a half-empty 1 GiB, in {seconds:.2f} s; "
        f"{sum(failures)} of {2 * len(failures)} calls failed"
    )
    return Row(
        work, Sample("", [after / MIB], "MiB"), Sample("before", [before / MIB], "MiB"), None, 513
    )
