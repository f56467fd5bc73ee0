"""How soon a killed server is back with `--memory-dir`, and what its journal costs a feed."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

import tensord
from benchmarks.measure import GIB, KIB, MIB, Row, Sample, take_turns
from benchmarks.servers import tensord_server

CAPACITY = "9GiB"


def run() -> Iterator[Row]:
    yield from _starts()
    yield from _feeds()


def _start_s(*options: str, name: str = "") -> float:
    """From the command to the first answer. The server is killed afterwards."""
    started = time.perf_counter()
    with tensord_server(CAPACITY, *options) as server, tensord.connect(server.address) as store:
        if (name in store) != bool(name):
            raise RuntimeError(f"{name} is lost")
        elapsed = time.perf_counter() - started
        os.kill(server.pid, signal.SIGKILL)
    return elapsed


def _starts() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        tempfile.TemporaryDirectory() as data,
    ):
        large, many = ("--memory-dir", f"{memory}/large"), ("--memory-dir", f"{memory}/many")
        with (
            tensord_server(CAPACITY, *large, "--data-dir", data) as server,
            tensord.connect(server.address) as store,
        ):
            value = np.ones(8 * GIB // 1000, np.uint8)
            for number in range(1000):
                store.feed(f"w/{number}", value)
        adopted, empty = Sample("", []), Sample("an empty start", [])
        for _ in range(7):
            adopted.values.append(_start_s(*large, name="w/999"))
            empty.values.append(_start_s())
        yield Row("ready after a kill, with 8 GiB in 1,000 tensors", adopted, empty, 1 / 1.5)
        os.truncate(f"{memory}/large/cpu", 0)
        restores = [_start_s("--data-dir", data, name="w/999") for _ in range(3)]
        yield Row("the same", adopted, Sample("a snapshot in the page cache", restores), None)
        with tensord_server(CAPACITY, *many) as server, tensord.connect(server.address) as store:
            for part in range(10):
                store.publish(f"n/{part}", ((str(n), np.array([n])) for n in range(100_000)))
        times = [_start_s(*many, name="n/9/99999") for _ in range(3)]
        yield Row("ready after a kill, with 1,000,000 names", Sample("", times), empty, None)


def _feeds() -> Iterator[Row]:
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        stores = {}
        for label, options in (("", ("--memory-dir", folder)), ("without", ())):
            server = cleanup.enter_context(tensord_server("1GiB", *options))
            stores[label] = cleanup.enter_context(tensord.connect(server.address))
        for size, nbytes, repeats, target in (
            ("1 KiB", KIB, 300, 1 / 1.2),
            ("256 MiB", 256 * MIB, 1, 0.95),
        ):
            value = np.ones(nbytes, np.uint8)
            feeds = {label: partial(store.feed, "x", value) for label, store in stores.items()}
            samples = take_turns(feeds, rounds=41, repeats=repeats)
            yield Row(f"feed {size} with a memory folder", samples[""], samples["without"], target)
