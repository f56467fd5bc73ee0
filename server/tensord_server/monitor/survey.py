"""Gathers what the page shows, at a cost that a large store does not raise without bound.

A map is computed from ranges, never page by page. The search for the largest tensors goes through
the names in short batches, and in a large store takes up where the last survey stopped.
"""

import heapq
import itertools
import threading
import time
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tensord.results import PlaceStats
from tensord_server.memory.holders import Pin
from tensord_server.memory.place import Place
from tensord_server.memory.ranges import Range
from tensord_server.store.catalog import Catalog
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor

MAX_CELLS = 1024
MAX_ROWS = 20
SCAN_NAMES = 100_000  # Looked at in one survey.
_BATCH_NAMES = 1000  # Looked at in one hold of the catalog's lock.
_PINS_NAMED = 3  # For each process.
_CHEAP_S = 0.05  # A survey that took longer is reused...
_REUSE_FACTOR = 10  # ...for this many times as long, so viewers cost a tenth of a core at most.


class Cell(NamedTuple):
    fill: float
    pinned: bool


@dataclass(frozen=True)
class PlaceView:
    stats: PlaceStats
    cells: list[Cell]
    cell_bytes: int


@dataclass(frozen=True)
class Reader:
    """One process's pins in one place. A block that it pins twice counts once."""

    place: str
    pid: int
    process: str
    blocks: int
    nbytes: int
    deleted_bytes: int
    oldest_s: float
    largest: list[Pin]


@dataclass(frozen=True)
class Survey:
    places: list[PlaceView]
    tensors: int
    waits: int
    largest: list[tuple[str, Tensor]]
    is_partial: bool  # The search saw only some of the names this time.
    readers: list[Reader]
    reader_count: int


class Surveyor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._last: Survey | None = None
        self._reuse_until = 0.0
        self._cursor = ""
        self._leaders: list[str] = []

    def survey(self) -> Survey:
        with self._lock:
            if self._last is not None and time.monotonic() < self._reuse_until:
                return self._last
            start = time.thread_time()
            survey = self._take()
            cost_s = time.thread_time() - start
            self._last = survey if cost_s > _CHEAP_S else None
            self._reuse_until = time.monotonic() + _REUSE_FACTOR * cost_s
            return survey

    def _take(self) -> Survey:
        store = self._store
        places, readers = [], []
        for place in store.pool.places.values():
            pins = place.pins()
            places.append(_view(place, pins))
            readers += _readers(place.name, pins)
        is_partial = len(store.catalog.entries) >= SCAN_NAMES
        if not is_partial:
            self._cursor = ""
        return Survey(
            places,
            tensors=len(store.catalog.entries),
            waits=len(store.waits),
            largest=self._find_largest(store.catalog),
            is_partial=is_partial,
            readers=heapq.nlargest(MAX_ROWS, readers, key=lambda reader: reader.nbytes),
            reader_count=len(readers),
        )

    def _find_largest(self, catalog: Catalog) -> list[tuple[str, Tensor]]:
        best = _largest(catalog, self._leaders)
        for _ in range(SCAN_NAMES // _BATCH_NAMES):
            with catalog.lock:
                names = list(itertools.islice(catalog.under("", self._cursor), _BATCH_NAMES))
            best = _largest(catalog, dict.fromkeys([*best, *names]))
            self._cursor = names[-1] if len(names) == _BATCH_NAMES else ""
            if not self._cursor:
                break
        self._leaders = list(best)
        return list(best.items())


def _largest(catalog: Catalog, names: Iterable[str]) -> dict[str, Tensor]:
    """Needs no lock: each look-up is atomic, and an entry never changes."""
    entries = ((name, catalog.entries.get(name)) for name in names)
    found = ((name, e.tensor) for name, e in entries if e and isinstance(e.tensor, Tensor))
    return dict(heapq.nlargest(MAX_ROWS, found, key=lambda pair: pair[1].nbytes))


def _view(place: Place, pins: list[Pin]) -> PlaceView:
    stats = place.stats()
    blocks = {pin.block for pin in pins}
    pinned = [(block.offset, block.offset + block.size) for block in blocks]
    return PlaceView(stats, *map_cells(*place.allocator.layout(), pinned, stats.page_bytes))


def map_cells(
    runs: list[Range], gaps: list[Range], pinned: list[Range], page_bytes: int
) -> tuple[list[Cell], int]:
    """Lays the runs of committed pages end to end and cuts them into cells; also a cell's size."""
    starts = [start for start, _ in runs]
    positions = [0, *itertools.accumulate(end - start for start, end in runs)]
    total = positions[-1]
    cell_bytes = max(1, -(-total // (page_bytes * MAX_CELLS))) * page_bytes
    sizes = [min(cell_bytes, total - low) for low in range(0, total, cell_bytes)]

    def spread(ranges: list[Range]) -> list[int]:
        counts = [0] * len(sizes)
        for start, end in ranges:
            run = bisect_right(starts, start) - 1
            if run < 0 or end > runs[run][1]:  # A block that has gone since its pin was seen.
                continue
            low = positions[run] + start - starts[run]
            high = low + end - start
            while low < high:
                cell = low // cell_bytes
                edge = min(high, (cell + 1) * cell_bytes)
                counts[cell] += edge - low
                low = edge
        return counts

    figures = zip(sizes, spread(gaps), spread(pinned), strict=True)
    return [Cell(1 - free / size, held > 0) for size, free, held in figures], cell_bytes


def _readers(place: str, pins: list[Pin]) -> list[Reader]:
    by_owner: dict[tuple[int, str], list[Pin]] = {}
    for pin in pins:
        by_owner.setdefault((pin.owner.pid, pin.owner.process), []).append(pin)
    readers = []
    for (pid, process), held in by_owner.items():
        blocks = {pin.block: pin for pin in held}
        readers.append(
            Reader(
                place,
                pid,
                process,
                blocks=len(blocks),
                nbytes=sum(block.size for block in blocks),
                deleted_bytes=sum(block.size for block in blocks if block.holder is None),
                oldest_s=time.monotonic() - held[0].since,
                largest=heapq.nlargest(_PINS_NAMED, blocks.values(), key=lambda p: p.block.size),
            )
        )
    return readers
