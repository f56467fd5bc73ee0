"""A real model from a trainer on four hosts to workers on eight, by the links' own counters."""

import itertools
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
import numpy as np
from safetensors.numpy import load_file

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.network import Host, Network, isolated

RATE, RANKS, WORKERS = "200mbit", 4, 8

Weights = Mapping[str, Any]


def _rank(pipe: Connection, host: Host, rank: int, versions: Sequence[Weights]) -> None:
    """Publishes its rows of a version when told to: with the others, or as a set of its own."""
    store = tensord.connect(host.socket)
    for how, number, tag in iter(pipe.recv, None):
        boxes = {}
        for key, value in versions[number].items():
            start, stop = (len(value) * n // RANKS for n in (rank, rank + 1))
            offset = [start] + [0] * (value.ndim - 1)
            boxes[key] = (
                tensord.Shard(value[start:stop], offset, value.shape)
                if how == "m"
                else value[start:stop]
            )
        terms: dict[str, Any] = {"tag": tag, "writers": RANKS, "rank": rank} if how == "m" else {}
        with store.draft(how if terms else f"{how}{rank}", replicas=1, **terms) as draft:
            draft.put_all(boxes)
        pipe.send(draft.revision)


def _trainer(
    stack: ExitStack, hosts: Sequence[Host], versions: Sequence[Weights]
) -> Callable[..., int]:
    """Returns what publishes the next version from the first ranks, and says which that was."""
    pipes, tags, counts = [], itertools.count(), dict[str, int]()
    for rank, host in enumerate(hosts):
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=_rank, args=(theirs, host, rank, versions)
        )
        child.start()
        stack.callback(child.kill)
        theirs.close()
        pipes.append(ours)

    def publish(how: str = "m", ranks: int = RANKS) -> int:
        counts[how] = number = (counts.get(how, 1) + 1) % len(versions)
        order = how, number, str(next(tags))
        for pipe in pipes[:ranks]:
            pipe.send(order)
        for pipe in pipes[:ranks]:
            pipe.recv()
        return number

    return publish


def _traffic(hosts: Sequence[Host], work: Callable[[], object]) -> Any:
    """Returns the bytes that each host has sent and received during the work."""
    before = np.array([host.traffic() for host in hosts])
    work()
    return np.array([host.traffic() for host in hosts]) - before


def _server_cpu(hosts: Sequence[Host], work: Callable[[], object]) -> list[float]:
    """Returns, for each of some rounds, the most CPU time that one server has spent on the work."""
    found = []
    for _ in range(9):
        before = [host.server.cpu_seconds() for host in hosts]
        work()
        found.append(max(x.server.cpu_seconds() - at for x, at in zip(hosts, before, strict=True)))
    return found


def _model_rows(network: Network, versions: Sequence[Weights]) -> Iterator[Row]:
    mine = {key: np.s_[..., : value.shape[-1] // 4] for key, value in versions[0].items()}
    quarter = Sample(
        "the quarter", [sum(versions[0][k][i].nbytes for k, i in mine.items()) / MIB], "MiB"
    )
    with ExitStack() as stack:
        trainers, workers = (network.hosts(stack, count, RATE) for count in (RANKS, WORKERS))
        publish, stores = (
            _trainer(stack, trainers, versions),
            [tensord.connect(x.socket) for x in workers],
        )
        samples = take_turns(
            {
                "": publish,
                "one such shard alone": partial(publish, "alone", 1),
                "four such, each as a set": partial(publish, "apart"),
            }
        )
        ours, *peers = samples.values()
        yield Row("the stall of a publish from 4 hosts", ours, peers[0], 1 / 1.5)
        yield Row("the same", ours, peers[1], 1 / 1.5)
        busiest = [
            _server_cpu(trainers, publish),
            _server_cpu(trainers, partial(publish, "alone", 1)),
        ]
        ours, alone = Sample("", busiest[0]), Sample(peers[0].label, busiest[1])
        yield Row("the CPU time of its busiest server", ours, alone, 1 / 1.5)
        most = Sample("", [_traffic(trainers, publish).sum(axis=1).max() / MIB], "MiB")
        yield Row(
            "the most that a link carries meanwhile",
            most,
            Sample("a shard", quarter.values, "MiB"),
            100,
        )

        def step(readers: Sequence[tensord.Store]) -> None:
            expected = versions[publish()]
            with ThreadPoolExecutor(len(readers)) as threads:
                results = list(threads.map(lambda x: x.fetch_all("m", select=mine), readers))
            if any(
                found[k].tobytes() != expected[k][i].tobytes()
                for found in results
                for k, i in mine.items()
            ):
                raise RuntimeError("a worker got wrong weights")

        for work, target in (
            ("a worker's first read of a quarter, by columns", 1 / 1.05),
            ("its next version, with 1% changed", 90),
        ):
            both_ways = _traffic(workers[:1], partial(step, stores[:1])).sum() / MIB
            yield Row(work, Sample("", [both_ways], "MiB"), quarter, target)
        stores[0].drop_replica("m")
        for work in ("first read", "next version"):
            found = _traffic([*trainers, *workers], partial(step, stores)) / MIB
            sent, one = (
                found[:RANKS, 0].sum(),
                Sample("one host's", [found[RANKS:, 1].min()], "MiB"),
            )
            yield Row(
                f"what the trainer's hosts send for 8 hosts' {work}",
                Sample("", [sent], "MiB"),
                one,
                1 / 3,
            )


def _writer_rows(network: Network) -> Iterator[Row]:
    box, tags = np.ones((1, KIB), "uint8"), itertools.count()
    with ExitStack() as stack:
        hosts = network.hosts(stack, 8, RATE, "64MiB")

        def publish(writers: int) -> None:
            terms: dict[str, Any] = {"tag": str(next(tags)), "writers": writers, "replicas": 1}

            def write(first: int) -> None:
                with tensord.connect(hosts[first].socket) as store:
                    for rank in range(first, writers, len(hosts)):
                        with store.draft(f"of{writers}", rank=rank, wait=False, **terms) as draft:
                            shard = partial(tensord.Shard, offset=(rank, 0), shape=(writers, KIB))
                            draft.put_all({f"w{n}": shard(box.copy()) for n in range(10)})

            with ThreadPoolExecutor(len(hosts)) as threads:
                list(threads.map(write, range(len(hosts))))

        reader = stack.enter_context(tensord.connect(hosts[0].socket))
        samples = take_turns({"": partial(publish, 1024), "102": partial(publish, 102)}, rounds=4)
        if reader.fetch("of1024/w9").sum() != 1024 * KIB:
            raise RuntimeError("a box is missing")
        yield Row(
            "1,024 writers on 8 servers, with 10 boxes each", samples[""], samples["102"], 1 / 12
        )


def run() -> Iterator[str]:
    from safetensors.torch import save_file

    from benchmarks.steps import Step

    with tempfile.TemporaryDirectory() as folder:
        step, paths = Step(), [f"{folder}/old", f"{folder}/new"]
        for version, path in zip((step.old, step.changing(0.01)), paths, strict=True):
            save_file(version, path)
        yield from isolated(__name__, *paths).splitlines()


if __name__ == "__main__":
    with Network() as bridge:
        given = list(map(load_file, sys.argv[1:]))
        for row in itertools.chain(_model_rows(bridge, given), _writer_rows(bridge)):
            print(row, flush=True)
