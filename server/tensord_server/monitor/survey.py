"""Gathers what the page shows, at a cost that a large store does not raise without bound.

A map is computed from ranges, never page by page. The search for the largest tensors goes through
the names in short batches, and in a large store takes up where the last survey stopped.
"""

import heapq
import itertools
import threading
import time
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from tensord.results import DraftInfo, PlaceStats, SpaceInfo, Usage, VersionInfo
from tensord_server.catalog import Catalog, Entry
from tensord_server.memory.holders import Pin
from tensord_server.memory.place import Place
from tensord_server.memory.ranges import Range
from tensord_server.pin_summary import Reader, by_reader
from tensord_server.sets.drafts.draft import open_drafts
from tensord_server.spaces import policies, usage
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor

MAX_CELLS = 1024
MAX_ROWS = 20
SCAN_NAMES = 100_000  # Looked at in one survey.
_BATCH_NAMES = 1000  # Looked at in one hold of the catalog's lock.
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
class Survey:
    places: list[PlaceView]
    tensors: int
    waits: int
    largest: list[tuple[str, Tensor]]
    is_partial: bool  # The search saw only some of the names this time.
    readers: list[Reader]
    reader_count: int
    drafts: list[DraftInfo]
    retained: list[VersionInfo]  # The first rows.
    retained_count: int
    spaces: list[tuple[SpaceInfo, Usage]]  # The fullest.
    space_count: int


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
            places.append(_view(place, usage.place_stats(store, place), pins))
            # A block that one process pins twice counts once, by its oldest pin.
            once = {(pin.owner.pid, pin.owner.process, pin.block): pin for pin in reversed(pins)}
            infos = [pin.info() for pin in reversed(once.values())]
            readers += by_reader(place.name, infos + usage.version_pins(store, place))
        history = store.catalog.retained()
        is_partial = len(store.catalog) >= SCAN_NAMES
        if not is_partial:
            self._cursor = ""
        described = policies.describe_all(store)
        fullest = heapq.nlargest(MAX_ROWS, described, key=lambda space: space.charged_bytes)
        return Survey(
            places,
            tensors=len(store.catalog),
            waits=len(store.waits),
            largest=self._find_largest(store.catalog),
            is_partial=is_partial,
            readers=heapq.nlargest(MAX_ROWS, readers, key=lambda reader: reader.nbytes),
            reader_count=len(readers),
            drafts=[draft.info() for draft in open_drafts(store)],
            retained=[version.info() for version in history[:MAX_ROWS]],
            retained_count=len(history),
            spaces=[(s, usage.usage(store, s.prefix, [s.prefix], 0)) for s in fullest],
            space_count=len(described),
        )

    def _find_largest(self, catalog: Catalog) -> list[tuple[str, Tensor]]:
        best = _largest({name: e for name in self._leaders if (e := catalog.find(name))})
        for _ in range(SCAN_NAMES // _BATCH_NAMES):
            names = catalog.between(self._cursor + "\0", None, _BATCH_NAMES)
            batch = dict(itertools.islice(names.items(), _BATCH_NAMES))
            self._cursor = next(reversed(batch)) if len(batch) == _BATCH_NAMES else ""
            best = _largest({**best, **batch})
            if not self._cursor:
                break
        self._leaders = list(best)
        return [(name, entry.allocated(name)) for name, entry in best.items()]


def _largest(entries: dict[str, Entry]) -> dict[str, Entry]:
    sizes = {name: e.tensor.nbytes for name, e in entries.items() if isinstance(e.tensor, Tensor)}
    return {name: entries[name] for name in heapq.nlargest(MAX_ROWS, sizes, key=sizes.__getitem__)}


def _view(place: Place, stats: PlaceStats, pins: list[Pin]) -> PlaceView:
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
