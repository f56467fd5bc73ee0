"""What a step of 1% costs, in copies of the model: CPU time, the stall, the codec and scratch."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

import tensord
from benchmarks.measure import MIB, Row, Sample, take_turns
from benchmarks.servers import Running, etcd, tensord_server
from benchmarks.steps import Step, Weights
from tensord._common import deltas, kernels, numpy_codec


def _bytes_of(value: Any) -> Any:
    return value.view(torch.uint8).numpy().ravel()


def _codec_rows(old: Weights, new: Weights) -> Iterator[Row]:
    pairs = ((_bytes_of(old[key]), _bytes_of(new[key])) for key in old)
    windows = [
        (a[at : at + n], b[at : at + n], b[at : at + n].copy())
        for a, b in pairs
        for at, n in deltas.windows(len(a))
    ]
    frames = [np.frombuffer(deltas.encode(a, b, 2), np.uint8) for a, b, _ in windows]
    changed = [
        (frame, a, target)
        for frame, (a, _, target) in zip(frames, windows, strict=True)
        if len(frame) > 4
    ]
    works: dict[str, Callable[[Any], object]] = {
        "encode": lambda engine: [engine.encode_all([(a, b, 2)]) for a, b, _ in windows],
        "decode": lambda engine: [engine.decode_all([(*one, 2)]) for one in changed],
    }
    for name, work in works.items():
        samples = take_turns(
            {"": partial(work, kernels), "NumPy": partial(work, numpy_codec)}, rounds=7
        )
        yield Row(
            f"{name} the step on one core, with {kernels.best}", samples[""], samples["NumPy"], 2.5
        )


def _peak(servers: Sequence[Running], work: Callable[[], object]) -> float:
    """Returns the most that a server's private memory grows during the work, in MiB."""
    before, done = [server.status_bytes("RssAnon") for server in servers], threading.Event()
    most = [0]

    def watch() -> None:
        while not done.wait(0.002):
            most.append(
                max(x.status_bytes("RssAnon") - at for x, at in zip(servers, before, strict=True))
            )

    (thread := threading.Thread(target=watch)).start()
    work()
    done.set()
    thread.join()
    return max(most) / MIB


def measure(versions: Sequence[Weights], rounds: int) -> dict[str, Sample]:
    """Takes steps between two servers, in turn with one copy of the model on one core."""
    nbytes = sum(value.nbytes for value in versions[0].values())
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    found = {name: Sample("", []) for name in ("cpu", "stall", "latency", "copy")}
    with ExitStack() as stack:
        url, capacity = stack.enter_context(etcd()), f"{int(2.3 * nbytes)}"
        servers = [stack.enter_context(tensord_server(capacity, "--etcd", url)) for _ in range(2)]
        trainer, worker = (stack.enter_context(tensord.connect(x.address)) for x in servers)
        turns, follower = cycle(versions), stack.enter_context(tensord.follow(worker, "m"))

        def cpu_seconds() -> float:
            return time.process_time() + sum(server.cpu_seconds() for server in servers)

        def step() -> dict[str, float]:
            given, cpu, start = next(turns), cpu_seconds(), time.perf_counter()
            trainer.publish("m", given, replicas=1)
            stall, weights = time.perf_counter() - start, next(follower)
            times = {"stall": stall, "latency": time.perf_counter() - start}
            time.sleep(0.03)  # For what the servers do afterwards.
            times["cpu"] = cpu_seconds() - cpu
            if not all(
                np.array_equal(weights[k].view("u1").ravel(), _bytes_of(x))
                for k, x in given.items()
            ):
                raise RuntimeError("the worker got wrong weights")
            start = time.perf_counter()
            np.copyto(target, source)
            return times | {"copy": time.perf_counter() - start}

        step()
        found["scratch"] = Sample("", [_peak(servers, step)], "MiB")
        step()
        for _ in range(rounds):
            for name, seconds in step().items():
                found[name].values.append(seconds)
    return found


def run() -> Iterator[Row]:
    versions = (step := Step()).old, step.changing(0.01)
    del step
    yield from _codec_rows(*versions)
    small = measure(versions, 21)
    tenfold = [
        {f"{n}/{k}": x.clone() for n in range(10) for k, x in one.items()} for one in versions
    ]
    large = measure(tenfold, 5)
    for size, found in (("257 MiB", small), ("2.5 GiB", large)):
        copy = Sample("one copy", found["copy"].values)
        yield Row(
            f"CPU time of both servers and the clients, for {size}", found["cpu"], copy, 1 / 8
        )
        yield Row(f"the trainer's stall, for {size}", found["stall"], copy, 1 / 2.5)
    ten_times = Sample("10 times that for 257 MiB", [10 * small["scratch"].median], "MiB")
    yield Row(
        "a server's scratch and deltas in its first step of 2.5 GiB", large["scratch"], ten_times, 1
    )
