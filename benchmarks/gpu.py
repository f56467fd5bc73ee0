"""A GPU's place beside PyTorch on the same GPU. It needs `gpu`, torch with CUDA and 14 GiB."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensord
from benchmarks.measure import GIB, MIB, Row, Sample, take_turns
from benchmarks.servers import process

PLACE = "gpu:0"
CAPACITY = 11 * GIB
ATTACH_LIMIT_S = 0.5


def run() -> Iterator[Row]:
    if not torch.cuda.is_available():
        raise SystemExit("the gpu suite needs a GPU, and torch with CUDA")
    yield from _transfers()
    torch.cuda.empty_cache()
    for block_bytes in (MIB, 32 * MIB):
        yield _compact(block_bytes)
    yield _fragmented()
    yield _attach()


@contextmanager
def _store(capacity: int) -> Iterator[tensord.Store]:
    command = [str(Path(sys.executable).with_name("tensord")), "serve", "--log-level", "warning"]
    options = ["--listen", "127.0.0.1:0", "--place", f"{PLACE}={capacity}"]
    with (
        process([*command, *options, "--place", "gpu_pinned=4GiB"], r" on (\S+)") as server,
        tensord.connect(server.address, transport="local") as store,
    ):
        yield store


def _finished(work: Callable[[], Any]) -> Callable[[], None]:
    def timed() -> None:
        work()
        torch.cuda.synchronize()

    return timed


def _transfers() -> Iterator[Row]:
    pinned = torch.randint(256, (GIB,), dtype=torch.uint8).pin_memory()
    landed, on_gpu = torch.empty_like(pinned).pin_memory(), pinned.cuda()
    with _store(4 * GIB) as store:
        x = store.feed("x", pinned, PLACE)
        samples = take_turns(
            {
                "feed": lambda: store.feed("x", pinned, PLACE),
                "copy_ up": _finished(lambda: on_gpu.copy_(pinned, non_blocking=True)),
                "fetch by gpu_pinned": lambda: x.to("gpu_pinned").fetch(),
                "fetch": x.fetch,
                "copy_ down": _finished(lambda: landed.copy_(on_gpu, non_blocking=True)),
            },
            rounds=7,
        )
        if not torch.equal(x.to("gpu_pinned").fetch(framework="torch"), pinned):
            raise RuntimeError("the fetched bytes differ")
    yield Row("feed 1 GiB of pinned memory to a GPU", samples["feed"], samples["copy_ up"], 0.8)
    down = samples["copy_ down"]
    yield Row("fetch 1 GiB into pinned memory", samples["fetch by gpu_pinned"], down, 0.8)
    yield Row("fetch 1 GiB into a new NumPy array", samples["fetch"], down, 0.8)


def _copy_in_blocks(target: Any, source: Any, block_bytes: int) -> None:
    for start in range(0, len(source), block_bytes):
        target[start : start + block_bytes].copy_(source[start : start + block_bytes])


def _compact(block_bytes: int) -> Row:
    """Every other block is freed. The peer copies as many bytes, in blocks of the same size."""
    ours, peer = Sample("Compact", []), Sample("device copies", [])
    sizes = (block_bytes + 256, block_bytes // 4)  # Neither keeps to the pages.
    with _store(4 * GIB) as store:
        for _ in range(5):
            for number in range(2 * GIB // block_bytes):
                store.create(f"kept/{number}", sizes[0], "uint8", PLACE)
                store.create(f"freed/{number}", sizes[1], "uint8", PLACE)
            store.delete_all("freed")
            start = time.perf_counter()
            moved = store.compact(PLACE).moved_bytes
            ours.values.append(time.perf_counter() - start)
            if not moved:
                raise RuntimeError("Compact moved nothing")
            store.delete_all("kept")
            store.release(PLACE)
            source, target = torch.zeros((2, moved), dtype=torch.uint8, device="cuda")
            copy = _finished(partial(_copy_in_blocks, target, source, block_bytes))
            peer.values.append(take_turns({"copy": copy}, rounds=3)["copy"].median)
            del source, target, copy
    torch.cuda.empty_cache()
    return Row(f"Compact blocks of {block_bytes // MIB} MiB", ours, peer, 0.5)


def _fragmented() -> Row:
    """Blocks of 9 and 1 MiB alternate until the capacity is full, and then the small ones go."""
    pairs, request = CAPACITY // (10 * MIB), CAPACITY // 20
    with _store(CAPACITY) as store:
        for number in range(pairs):
            store.create(f"kept/{number}", 9 * MIB, "uint8", PLACE)
            store.create(f"freed/{number}", MIB, "uint8", PLACE)
        store.delete_all("freed")
        start = time.perf_counter()
        store.create("request", request, "uint8", PLACE)  # A refusal ends the suite.
        ours = Sample("granted in", [time.perf_counter() - start])

    def empty(nbytes: int) -> Any:
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")

    torch.cuda.set_per_process_memory_fraction(CAPACITY / torch.cuda.mem_get_info()[1])
    try:
        empty(pairs * 10 * MIB)  # One cached segment, which the blocks below then share.
        kept = [(empty(9 * MIB - 512), empty(MIB + 512)) for _ in range(pairs - 1)]
        large = [first for first, _ in kept]
        del kept
        outcome, start = "granted", time.perf_counter()
        try:
            empty(request)
        except torch.cuda.OutOfMemoryError:
            outcome = "REFUSED"
        peer = Sample(f"torch {outcome} in", [time.perf_counter() - start])
        del large
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()
    return Row("ask for 5% of a fragmented gpu at 90% fill", ours, peer, None)


def _attach_once(address: str) -> float:
    torch.zeros(1, device="cuda")  # A worker has its context before it asks for weights.
    with tensord.connect(address, transport="local") as store:
        start = time.perf_counter()
        weights = store.fetch_all("weights", framework="torch")
        elapsed = time.perf_counter() - start
        if not all(w.is_cuda and int(w[-1]) == int(key) for key, w in weights.items()):
            raise RuntimeError("the attached weights are wrong")
    return elapsed


def _attach() -> Row:
    ours = Sample("fetch_all", [])
    with _store(CAPACITY) as store:
        for number in range(320):
            weight = torch.full((8 * MIB,), number, dtype=torch.int32, device="cuda")
            store.publish("weights", {str(number): weight}, PLACE, replace=False)
        for _ in range(5):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                ours.values.append(worker.submit(_attach_once, store.address).result())
    return Row("attach 10 GiB in a second process", ours, Sample("limit", [ATTACH_LIMIT_S]), 1)
