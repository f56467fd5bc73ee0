"""Hosts that join, fall behind or meet a slow source, in network namespaces at 1 Gbit/s."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

import tensord
from benchmarks.measure import MIB, Row, Sample
from benchmarks.network import Host, Network, isolated

RATE, SLOW_RATE = "1gbit", "50mbit"
_PERIOD_S = 0.7  # Between versions. A whole pull takes three times as long.
_MISSED = 7

Weights = dict[str, Any]


def _versions() -> Iterator[Weights]:
    """Gives one model of 256 MiB again and again, each time with another 1% changed."""
    rng = np.random.default_rng(0)
    model = {f"w{n}": rng.integers(0, 1 << 16, 2 * MIB, np.uint16) for n in range(64)}
    while True:
        yield model
        for value in model.values():
            value[rng.integers(0, len(value), len(value) // 100)] += 1


def _check(found: Weights, given: Weights) -> None:
    if any(not np.array_equal(found[key], value) for key, value in given.items()):
        raise RuntimeError("a worker got wrong weights")


def _lag_rows(network: Network) -> Iterator[Row]:
    versions, model = _versions(), Sample("the model", [256], "MiB")
    with ExitStack() as stack:
        home, late = network.hosts(stack, 2, RATE)
        trainer, worker = (stack.enter_context(tensord.connect(x.socket)) for x in (home, late))

        def train(count: int, period_s: float) -> Weights:
            for _ in range(count):
                trainer.publish("m", given := next(versions), replicas=1)
                time.sleep(period_s)
            return given

        def received(since: int) -> Sample:
            return Sample("", [(late.traffic()[1] - since) / MIB], "MiB")

        train(1, 0)
        (training := threading.Thread(target=train, args=(15, _PERIOD_S))).start()
        while training.is_alive():
            worker.fetch_all("m")
            time.sleep(_PERIOD_S / 10)
        _check(worker.fetch_all("m"), trainer.fetch_all("m"))
        work = "what a host receives that joins while 15 versions come, three to a whole pull"
        yield Row(work, received(0), model, 1 / 1.25)

        before = late.traffic()[1]
        os.kill(late.server.pid, signal.SIGSTOP)
        try:
            given = train(_MISSED, 0)
        finally:
            os.kill(late.server.pid, signal.SIGCONT)
        _check(worker.fetch_all("m"), given)
        yield Row(f"what it receives after missing {_MISSED} versions", received(before), model, 5)
        trainer.delete_all("m")


def _first_pull_s(network: Network, given: Weights) -> float:
    with network.host(RATE) as host, tensord.connect(host.socket) as worker:
        start, found = time.perf_counter(), worker.fetch_all("n")
        seconds = time.perf_counter() - start
        _check(found, given)
    return seconds


def _slow_source_row(network: Network, sources: Sequence[Host]) -> Row:
    with tensord.connect(sources[0].socket) as trainer:
        trainer.publish("n", given := next(_versions()), replicas=len(sources))
    slow, fast = list[float](), Sample("all fast", [])
    for source in sources:
        fast.values.append(_first_pull_s(network, given))
        source.shape(SLOW_RATE)
        slow.append(_first_pull_s(network, given))
        source.shape(RATE)
    work = "the longest first pull with each of 3 sources in turn at 1/20 of the others' rate"
    return Row(work, Sample("", [max(slow)]), fast, 1 / 1.3)


def run() -> Iterator[str]:
    yield from isolated(__name__).splitlines()


if __name__ == "__main__":
    with Network() as bridge, ExitStack() as hosts:
        for row in _lag_rows(bridge):
            print(row, flush=True)
        print(_slow_source_row(bridge, bridge.hosts(hosts, 3, RATE)))
