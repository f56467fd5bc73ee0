"""Replays allocations on a real `cpu` place that they fill to 95%, and checks both promises.

    python -m benchmarks.promises [TRACE.csv ...]

A trace has the header `op,id,bytes`, where `op` is `alloc` or `free`. Its capacity is the smallest
at which its peak stays within the first promise. Each block carries a mark at both ends and on
every page, which is checked when it is freed.
"""

import csv
import math
import os
import random
import sys
from collections.abc import Container, Iterator
from pathlib import Path

from benchmarks.measure import GIB, MIB
from tensord import PlaceStats
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool, Scope

PAGE = 2 * MIB
COMPACTIONS = 20
Event = tuple[int, int | None]  # A block's id, and its size or None to free it.


def churn() -> Iterator[Event]:
    rng = random.Random(0)
    live: dict[int, int] = {}
    for number in range(20_000):
        size = int(math.exp(rng.uniform(math.log(64), math.log(200 * MIB))))
        while sum(live.values()) + size > 0.95 * 4 * GIB:
            del live[victim := rng.choice(list(live))]
            yield victim, None
        live[number] = size
        yield number, size


def alternating() -> Iterator[Event]:
    yield from ((number, (5 * MIB, MIB)[number % 2]) for number in range(340))
    yield from ((number, None) for number in range(1, 340, 2))
    yield 340, int(0.97 * 1020 * MIB) - 2 * PAGE - 850 * MIB


def trace(path: str) -> Iterator[Event]:
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            yield int(row["id"]), int(row["bytes"]) if row["op"] == "alloc" else None


def smallest_capacity(events: list[Event]) -> int:
    sizes: dict[int, int] = {}
    live = peak = 0
    for number, size in events:
        if size is not None:
            sizes[number] = size + -size % 64
        live += sizes[number] if size is not None else -sizes[number]
        peak = max(peak, live)
    return math.ceil((peak + 2 * PAGE) / 0.97 / PAGE) * PAGE


def replay(name: str, events: list[Event], capacity: int) -> str:
    """Once with only the automatic Compact, and once with explicit ones along the way."""
    automatic, _ = _play(events, capacity, ())
    _, worst = _play(events, capacity, range(len(events) - 1, 0, -(len(events) // COMPACTIONS)))
    if worst > 1:
        raise RuntimeError(f"{name}: after a Compact the kernel held {worst} times the bound")
    asked = sum(size or 0 for _, size in events)
    fill, moved = automatic.peak_allocated_bytes / capacity, automatic.moved_bytes / asked
    return f"| {name} | {capacity // MIB:,} MiB | {fill:.1%} | {moved:.3f} | {worst:.3f} |"


def _play(
    events: list[Event], capacity: int, compact_at: Container[int]
) -> tuple[PlaceStats, float]:
    """Also returns the most that the kernel held after a Compact, over the second promise's bound.

    A request that fails raises OutOfMemory.
    """
    pool = Pool({"cpu": capacity})
    place = pool.place("cpu")
    descriptor = place.allocator.backing.fd
    assert descriptor is not None
    live: dict[int, Holder] = {}
    worst = 0.0
    for step, (number, size) in enumerate(events, 1):
        mark = number % 251 + 1
        if size is None:
            view = live[number].view()
            if (view[::PAGE] != mark).any() or (view[-1:] != mark).any():
                raise RuntimeError(f"block {number} has changed")
            pool.ledger.release([live.pop(number)])
        else:
            with Scope(pool) as scope:
                live[number] = holder = scope.allocate("cpu", size)
                holder.view()[::PAGE] = holder.view()[-1:] = mark
                pool.ledger.retain([holder])
        if step in compact_at:
            place.compact()
            allowed = 1.03 * place.allocator.allocated_bytes + 2 * PAGE
            worst = max(worst, os.fstat(descriptor).st_blocks * 512 / allowed)
    stats = place.stats()
    pool.close()
    return stats, worst


def main() -> None:
    print("| workload | capacity | peak fill | moved per byte allocated | held over the bound |")
    print("| --- | --- | --- | --- | --- |")
    print(replay("churn, 64 B to 200 MiB", list(churn()), 4 * GIB), flush=True)
    print(replay("5 and 1 MiB, small ones freed", list(alternating()), 1020 * MIB), flush=True)
    for path in sys.argv[1:]:
        events = list(trace(path))
        print(replay(Path(path).stem, events, smallest_capacity(events)), flush=True)


if __name__ == "__main__":
    main()
