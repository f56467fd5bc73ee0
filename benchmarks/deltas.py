"""Real training steps between servers: their bytes, and their time beside other ways.

The shaped link is the loopback of a network namespace, which needs `unshare` and `tc`.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import tensord
from benchmarks import step_peers
from benchmarks.measure import MIB, Row, Sample, take_turns
from benchmarks.network import isolated
from benchmarks.servers import etcd, loopback_bytes, tensord_server
from benchmarks.steps import RATE, Step, Weights

_ARRIVAL = "from `publish` until another server's reader has a step of 1%"
_TARGETS = {1: 15, 10: 2}  # By Gbit/s, how many times as soon as a bare transfer a step should be.


def _cluster(stack: ExitStack, count: int) -> list[tensord.Store]:
    enter = stack.enter_context
    url = enter(etcd())
    servers = [enter(tensord_server("2GiB", "--etcd", url)) for _ in range(count)]
    return [enter(tensord.connect(server.address)) for server in servers]


def _stepper(
    stores: Sequence[tensord.Store], versions: Sequence[Weights], prefix: str = "m"
) -> Callable[[], tuple[Weights, Sequence[Weights]]]:
    """Each call publishes the next version, and returns once every other server's reader has it."""
    publisher, *readers = stores
    turns, seen = cycle(versions), 0

    def read(reader: tensord.Store, after: int) -> Weights:
        reader.wait(prefix, after=after)
        return reader.fetch_all(prefix)

    def step() -> tuple[Weights, Sequence[Weights]]:
        nonlocal seen
        with ThreadPoolExecutor(len(readers)) as threads:
            found = threads.map(partial(read, after=seen), readers)
            seen = publisher.publish(prefix, given := next(turns), replicas=1)
            return given, list(found)

    step()
    return step


def _is_right(result: tuple[Weights, Sequence[Weights]]) -> bool:
    given, found = result
    return all(
        np.array_equal(one[key].view(np.int16), value.view(torch.int16).numpy())
        for one in found
        for key, value in given.items()
    )


def _wire(label: str, step: Callable[[], tuple[Weights, Sequence[Weights]]]) -> Sample:
    """All that crosses the loopback, with etcd's and gRPC's own bytes."""
    before, result = loopback_bytes(), step()
    sample = Sample(label, [(loopback_bytes() - before) / MIB], "MiB")
    if not _is_right(result):
        raise RuntimeError("a reader got wrong weights")
    return sample


def _unrelated(weights: Weights) -> Weights:
    """Returns a version that travels whole, since no delta leads from one dtype to another."""
    return {key: value.view(torch.int16) + 1 for key, value in weights.items()}


def _beside_whole(versions: Sequence[Weights], rounds: int) -> tuple[Sample, Sample]:
    with ExitStack() as stack:
        pair, whole = _cluster(stack, 2), [versions[0], _unrelated(versions[0])]
        steps = {"": _stepper(pair, versions), "whole": _stepper(pair, whole, "n")}
        samples = take_turns(steps, rounds=rounds, check=_is_right)
    return samples[""], samples["whole"]


def _link_rows(versions: Sequence[Weights]) -> Iterator[Row]:
    """Shapes the loopback, so it must run in a network namespace of its own."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        steps: dict[str, Callable[[], Any]] = {
            "": _stepper(_cluster(stack, 2), versions),
            "bare TCP": stack.enter_context(step_peers.bare(versions)),
            "gloo": stack.enter_context(step_peers.gloo(versions)),
            "a patch file": stack.enter_context(step_peers.patch_files(versions)),
        }
        for gbits, target in _TARGETS.items():
            shape = f"tc qdisc replace dev lo root tbf rate {gbits}gbit burst 1mb latency 100ms"
            subprocess.run(shape.split(), check=True)
            samples = take_turns(steps, rounds=7, check=lambda got: not got or _is_right(got))
            ours, bare, *others = samples.values()
            yield Row(f"{_ARRIVAL}, at {gbits} Gbit/s", ours, bare, target)
            yield from (Row("the same", ours, other, 1) for other in others)


def _shaped(versions: Sequence[Weights]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.safetensors" for number in range(len(versions))]
        for version, path in zip(versions, paths, strict=True):
            save_file(version, path)
        return isolated(__name__, *paths).splitlines()


def run() -> Iterator[Row | str]:
    step = Step()
    old, new = step.old, step.after()
    whole = Sample("the model", [sum(value.nbytes for value in old.values()) / MIB], "MiB")
    real = f"a step at a rate of {RATE:g}, which changes {step.share_changed(new):.2%}"
    with ExitStack() as stack:
        pair = _cluster(stack, 2)
        yield Row(f"bytes for {real}", _wire("", _stepper(pair, [old, new])), whole, None)
        for share, target in ((0.01, 100), (0.025, 50), (0.15, None)):
            pair[0].delete_all("m")
            wire = _wire("", _stepper(pair, [old, step.changing(share)]))
            yield Row(
                f"bytes for that step at the rate that changes {share:.1%}", wire, whole, target
            )
        pair[0].delete_all("m")

        other = _unrelated(old)
        dense = {key: value.view(torch.bfloat16) for key, value in other.items()}
        steps = {"": _stepper(pair, [old, dense]), "whole": _stepper(pair, [old, other], "n")}
        samples = take_turns(steps, rounds=21, check=_is_right)
        wire, whole = map(_wire, steps, steps.values())
        yield Row("bytes when every element changes", wire, whole, 1 / 1.05)
        yield Row("time when every element changes", samples[""], samples["whole"], 1 / 1.1)
    yield from _shaped([old, step.changing(0.01)])
    yield Row(f"{_ARRIVAL}, on bare loopback", *_beside_whole([old, step.changing(0.01)], 15), 0.8)
    with ExitStack() as stack:
        publisher, reader, *_ = stores = _cluster(stack, 8)
        stepper, sent, received = _stepper(stores, [old, new]), [], []
        for _ in range(5):
            before = publisher.cluster().traffic, reader.cluster().traffic
            _wire("", stepper)
            sent.append((publisher.cluster().traffic.sent_bytes - before[0].sent_bytes) / MIB)
            received.append(
                (reader.cluster().traffic.received_bytes - before[1].received_bytes) / MIB
            )
        most, one = Sample("", [max(sent)], "MiB"), Sample("one delta", received, "MiB")
        yield Row("the most that the publisher of 8 servers sends", most, one, 1 / 3)


if __name__ == "__main__":
    given = [{k: v.clone() for k, v in load_file(path).items()} for path in sys.argv[1:]]
    print(*_link_rows(given), sep="\n")
