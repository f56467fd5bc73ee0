"""Hands out blocks of one backing, within a capacity that counts committed pages.

Every address is in a block, in a warm gap (free, on committed pages) or in a cold one (whole pages
with no memory). A request takes the best-fitting warm gap, because writing there is about ten times
faster. Failing that, it commits cold pages, and starts in the warm gap just below them if there is
one. Each step is O(log n). What to do when a request does not fit is `Place`'s business.

The lock guards the books alone. A thread that commits, decommits or copies first takes the
addresses out of the gaps, and so has them to itself while it works.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from tensord.errors import OutOfMemory
from tensord_server.memory.backing import Backing
from tensord_server.memory.blocks import Block, Blocks
from tensord_server.memory.observer import NO_OBSERVER
from tensord_server.memory.ranges import Range, Ranges

OVERSHOOT_PAGES = 2  # How far past the capacity a slide may go.
_COMMIT_RETRY_S = 0.1
_COMMIT_TRIES = 20  # For a half-moved block. Local clients let go of a GPU's pages within a second.

log = logging.getLogger(__name__)


# It raises OutOfMemory, or returns a function that cannot. That one moves a block's holder to a
# copy outside this place, given the ranges where its bytes now lie.
Rescue = Callable[[], Callable[[list[Range]], None]]


class Usage(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    releasable_bytes: int
    blocks: int


class _Site(NamedTuple):
    """A position for a block, once the pages from `cold_start` to `cold_end` are committed."""

    cold_bytes: int
    start: int
    cold_start: int
    cold_end: int


class Allocator:
    def __init__(self, place: str, backing: Backing, capacity_bytes: int) -> None:
        self.place = place
        self.backing = backing
        self.page_bytes = backing.page_bytes
        self.capacity_bytes = capacity_bytes - capacity_bytes % self.page_bytes
        self._peak_capacity_bytes = self.capacity_bytes
        self.allocated_bytes = self.peak_allocated_bytes = 0
        self.reserved_bytes = self.peak_reserved_bytes = 0
        self.pinned_bytes = 0  # The `Ledger` keeps it.
        self.last_freed: dict[int, float] | None = None  # By page, if `release_idle` is in use.
        self.observer = NO_OBSERVER
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._lent_bytes = 0
        self._repaid: deque[int] = deque()  # Not yet taken off `_lent_bytes`.
        self._has_warned = False
        self._blocks = Blocks()
        self._warm = Ranges()
        self._cold = Ranges()
        self._cold.add(0, backing.span_bytes)

    def aligned(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.backing.alignment

    def allocate(self, nbytes: int, *, grow: bool = True) -> Block | None:
        """A block, or None if there is no room as things lie. Without `grow`, no page is added."""
        size = self.aligned(nbytes)
        with self._lock:
            start = self._warm.take(size) if size else 0
            if start is not None:
                return self._register(start, size)
            site = self._find_site(size) if grow else None
            if site is None or self._excess(site.cold_bytes):
                return None
            self._warm.carve(site.start, site.cold_start)
            self._cold.carve(site.cold_start, site.cold_end)
            self._count_reserved(site.cold_bytes)
        try:
            self.backing.commit(site.cold_start, site.cold_bytes)
        except BaseException:
            with self._lock:
                self._warm.add(site.start, site.cold_start)
                self._cold.add(site.cold_start, site.cold_end)
                self._count_reserved(-site.cold_bytes)
            raise
        with self._lock:
            self._warm.add(site.start + size, site.cold_end)
            return self._register(site.start, size)

    def adopt(self, extents: Sequence[Range]) -> list[Block]:
        """Makes a new allocator's blocks of the backing's sorted extents, and frees all else."""
        page, gaps, reached = self.page_bytes, [], 0
        for start, end in (*extents, (self.backing.span_bytes,) * 2):
            if start > reached:
                gaps.append((reached, start))
            reached = max(reached, end)
        self._cold = Ranges()
        self._count_reserved(self.backing.span_bytes)
        empty = []
        for start, end in gaps:
            if (low := self._page_up(start)) < (high := end - end % page):
                empty.append((low, high))
                self._warm.add(start, low)
                start = high
            self._warm.add(start, end)
        for low, high in empty:  # They may be half committed, so none counts as warm.
            self.backing.decommit(low, high - low)
            self._cold.add(low, high)
            self.reserved_bytes -= high - low
        self._blocks.add_all(blocks := [Block(self, start, end - start) for start, end in extents])
        self.peak_allocated_bytes = self.allocated_bytes = sum(block.size for block in blocks)
        self.peak_reserved_bytes = self.reserved_bytes
        return blocks

    def split(self, block: Block, sizes: Sequence[int]) -> list[Block]:
        """Cuts a new block into blocks of these aligned sizes, which add up to its own."""
        offsets = itertools.accumulate(sizes, initial=block.offset)
        parts = [Block(self, offset, size) for offset, size in zip(offsets, sizes, strict=False)]
        with self._lock:
            self._blocks.remove(block)
            self._blocks.add_all(parts)
        return parts

    def free(self, *blocks: Block) -> None:
        with self._lock:
            for start, end in _runs(blocks):
                self._warm.add(start, end)
                self.allocated_bytes -= end - start
                if self.last_freed is not None:
                    self.last_freed.update(dict.fromkeys(self._pages(start, end), time.monotonic()))
            for block in blocks:
                self._blocks.remove(block)
            self._freed.notify_all()

    def lend(self, nbytes: int, *, force: bool = False) -> bool:
        """Sets capacity aside for memory on the heap, if there is room."""
        with self._lock:
            if self._excess(nbytes) and not force:
                return False
            self._lent_bytes += nbytes
            return True

    def repay(self, nbytes: int) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._repaid.append(nbytes)

    def set_capacity(self, capacity_bytes: int) -> None:
        """Sets the capacity, in whole pages. Before it shrinks, the difference must be lent."""
        with self._lock:
            self._lent_bytes -= max(0, self.capacity_bytes - capacity_bytes)
            self.capacity_bytes = capacity_bytes
            self._peak_capacity_bytes = max(self._peak_capacity_bytes, capacity_bytes)

    @property
    def lent_bytes(self) -> int:
        with self._lock:
            return self._lent()

    def block_shortfall(self, nbytes: int) -> int:
        """Returns how many reserved bytes must go before `allocate` can succeed."""
        size = self.aligned(nbytes)
        with self._lock:
            if self._warm.best_fit(size) is not None:
                return 0
            site = self._find_site(size)
            # With no addresses left, only packing everything helps.
            return self._excess(site.cold_bytes) if site else self.capacity_bytes

    def loan_shortfall(self, nbytes: int) -> int:
        """Returns how many reserved bytes must go before `lend` can succeed."""
        with self._lock:
            return self._excess(nbytes)

    def wait_for_free(self, timeout_s: float) -> None:
        with self._lock:
            self._freed.wait(timeout_s)

    def release(self, wanted_bytes: int | None = None) -> int:
        """Decommits pages with no live byte: all, or `wanted_bytes` of them, small gaps first."""
        wanted = self.backing.span_bytes if wanted_bytes is None else self._page_up(wanted_bytes)
        released = 0
        runs = []
        with self._lock:
            for start, end in self._free_pages():
                start = max(start, end - (wanted - released))
                runs += self._warm.carve(start, end)
                released += end - start
        return self._decommit(runs)

    def punch_cold(self) -> None:
        """A client that reads with no pin may have touched cold pages, which gives them memory."""
        address = 0
        while self.backing.fd is not None:
            with self._lock, suppress(OSError):  # They are holes as a rule, so it is quick.
                if (gap := self._cold.next_above(address)) is None:
                    return
                address = gap[1]
                self.backing.decommit(gap[0], gap[1] - gap[0])

    def release_idle(self, idle_s: float) -> int:
        """Decommits the pages that have had no live byte for this long."""
        assert self.last_freed is not None
        since = time.monotonic() - idle_s
        idle = Ranges()
        with self._lock:
            self.last_freed = {page: at for page, at in self.last_freed.items() if at > since}
            for page in (page for run in self._free_pages() for page in self._pages(*run)):
                if page not in self.last_freed:
                    idle.add(page, page + self.page_bytes)
            runs = [taken for run in idle for taken in self._warm.carve(*run)]
        return self._decommit(runs)

    def move(self, block: Block, target: int, rescue: Rescue) -> bool:
        """Moves a block that the caller has to itself, or returns False if the way is not free.

        The target is in a warm gap, or lies below the block with only free space between. If the
        system refuses a page halfway, the block is rescued and freed, and OutOfMemory is raised.
        """
        source, size = block.offset, block.size
        with self._lock:
            direct = self._warm.reach_up(target) >= target + size
            if direct:
                self._warm.carve(target, target + size)
            way = None if direct else self._clear_way(target, block)
        if not direct:
            return way is not None and self._slide(block, target, way, rescue)
        self.backing.copy(target, source, size)
        with self._lock:
            block.offset = target
        self.observer.moved(self, block.holder)
        with self._lock:
            self._warm.add(source, source + size)
        return True

    def blocks(self) -> list[Block]:
        with self._lock:
            return list(self._blocks)

    def usage(self) -> Usage:
        with self._lock:
            releasable = sum(end - start for start, end in self._free_pages())
            return Usage(self.allocated_bytes, self.reserved_bytes, releasable, len(self._blocks))

    def layout(self) -> tuple[list[Range], list[Range]]:
        """The runs of committed pages, and the warm gaps within them."""
        with self._lock:
            warm, cold = self._all_gaps()
            edges = [0, *(edge for gap in cold for edge in gap), self.backing.span_bytes]
            runs = zip(edges[::2], edges[1::2], strict=True)
            return [(start, end) for start, end in runs if start < end], warm

    def close(self) -> None:
        """Returns all pages but those that last, and the pinned ones, which their readers keep."""
        blocks = self.blocks()
        if not self.backing.is_lasting:
            self.free(*(block for block in blocks if not block.pins))
        for block in blocks:  # No collector sees these cycles.
            block.holder = None
        self.observer = NO_OBSERVER  # It leads to the catalog, and so back to the blocks that last.
        self._blocks.close()
        self.release()
        self.backing.close()

    def check(self) -> None:
        """Blocks and gaps tile the range, and the counters match. Only for an idle allocator."""
        with self._lock:
            self._warm.check()
            self._cold.check()
            used = [(b.offset, b.offset + b.size) for b in self._blocks if b.size]
            span, (warm, cold) = self.backing.span_bytes, self._all_gaps()
            tiles = [(0, 0), *sorted([*used, *warm, *cold]), (span, span)]
            assert all(a[1] == b[0] for a, b in pairwise(tiles))
            assert all(edge % self.backing.alignment == 0 for tile in used for edge in tile)
            assert all(edge % self.page_bytes == 0 for gap in cold for edge in gap)
            assert self.allocated_bytes == sum(end - start for start, end in used)
            assert self.reserved_bytes == span - sum(end - start for start, end in cold)
            ceiling = self._peak_capacity_bytes + OVERSHOOT_PAGES * self.page_bytes
            assert self.reserved_bytes <= self.peak_reserved_bytes <= ceiling

    def _all_gaps(self) -> tuple[list[Range], list[Range]]:
        """The warm and the cold ones, in order."""
        return list(self._warm), list(self._cold)

    def _register(self, start: int, size: int) -> Block:
        block = Block(self, start, size)
        self._blocks.add_all((block,))
        self.allocated_bytes += size
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
        return block

    def _decommit(self, runs: list[Range]) -> int:
        """Returns the bytes that the system took. The other pages stay counted and usable."""
        released = 0
        for start, end in runs:
            try:
                self.backing.decommit(start, end - start)
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("%s: the system does not take pages back: %s", self.place, error)
                with self._lock:
                    self._warm.add(start, end)
                continue
            released += end - start
            with self._lock:
                self._cold.add(start, end)
                self._count_reserved(start - end)
                self._freed.notify_all()
        return released

    def _count_reserved(self, change: int) -> None:
        self.reserved_bytes += change
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)

    def _lent(self) -> int:
        while self._repaid:
            self._lent_bytes -= self._repaid.pop()
        return self._lent_bytes

    def _excess(self, nbytes: int) -> int:
        return max(0, self.reserved_bytes + self._lent() + nbytes - self.capacity_bytes)

    def _page_up(self, address: int) -> int:
        return address + -address % self.page_bytes

    def _free_pages(self) -> list[Range]:
        page = self.page_bytes
        runs = ((self._page_up(a), b - b % page) for a, b in self._warm.at_least(page))
        return [(start, end) for start, end in runs if start < end]

    def _find_site(self, size: int) -> _Site | None:
        """The cheaper of the best-fitting cold gap and the one above the largest warm gap."""
        sites = []
        for cold_start in (self._cold.best_fit(self._page_up(size)), self._warm.largest()[1]):
            if cold_start is not None:
                start = self._warm.reach_down(cold_start)
                cold_end = self._page_up(start + size)
                if self._cold.reach_up(cold_start) >= cold_end:
                    sites.append(_Site(cold_end - cold_start, start, cold_start, cold_end))
        return min(sites, default=None)

    def _clear_way(self, target: int, block: Block) -> list[Range] | None:
        """Takes the gaps from `target` up to the block, and returns the warm ones."""
        floor = block.offset
        while floor > target:
            if (lower := self._cold.reach_down(self._warm.reach_down(floor))) == floor:
                return None
            floor = lower
        starts_cold = self._cold.reach_up(target) > target
        if target >= block.offset or (starts_cold and target % self.page_bytes):
            return None
        self._cold.carve(target, block.offset)
        return self._warm.carve(target, block.offset)

    def _pages(self, start: int, end: int) -> range:
        """The addresses of the pages that a range touches."""
        return range(start - start % self.page_bytes, end, self.page_bytes)

    def _slide(self, block: Block, target: int, warm: list[Range], rescue: Rescue) -> bool:
        """Copies a page at a time, trading a page already left behind for each cold one ahead.

        With a page's worth of warm gap below the block, there is always such a page to trade.
        Otherwise one is added first, while the slide can still be called off.
        """
        source, size, step = block.offset, block.size, self.page_bytes
        committed = {p for gap in (*warm, (source, source + size)) for p in self._pages(*gap)}
        path = self._pages(target, target + size)
        first_cold = next((page for page in path if page not in committed), None)
        if first_cold is not None:
            try:
                way_out = rescue()
                if sum(end - start for start, end in warm) < step:
                    self._overshoot(first_cold)
                    committed.add(first_cold)
            except OutOfMemory:
                self._hand_back(target, source, committed)
                return False
        vacated = sorted(page for page in committed if page + step <= source)
        next_vacated = source - source % step
        for page in path:
            start, end = max(page, target), min(page + step, target + size)
            done = start - target
            while next_vacated + step <= source + done:
                vacated.append(next_vacated)
                next_vacated += step
            if page not in committed:
                spare = vacated.pop()
                assert spare > page
                try:
                    self._trade(spare, page, committed)
                except (OutOfMemory, OSError) as error:
                    holder = block.holder
                    way_out([(target, start), (source + done, source + size)])
                    self._give_up(block, holder, target, committed)
                    raise OutOfMemory(
                        f"{self.place} could not be compacted, and no tensor is lost: {error}"
                    ) from error
            self.observer.slide(block, target, done, end - start)
        with self._lock:
            block.offset = target
        self.observer.moved(self, block.holder)
        self._hand_back(target + size, source + size, committed)
        return True

    def _give_up(self, block: Block, holder: object, start: int, committed: set[int]) -> None:
        """Frees a block whose holder has been rescued, and the addresses from `start` up to it."""
        self.observer.moved(self, holder)
        with self._lock:
            self._blocks.remove(block)
            self.allocated_bytes -= block.size
        self._hand_back(start, block.offset + block.size, committed)

    def _overshoot(self, page: int) -> None:
        """Commits a page even if the capacity is used up, as far as a slide may."""
        with self._lock:
            if self.reserved_bytes >= self.capacity_bytes + OVERSHOOT_PAGES * self.page_bytes:
                raise OutOfMemory(f"{self.place} is past its capacity already")
            self._count_reserved(self.page_bytes)
        try:
            self.backing.commit(page, self.page_bytes)
        except OutOfMemory:
            with self._lock:
                self._count_reserved(-self.page_bytes)
            raise

    def _trade(self, spare: int, page: int, committed: set[int]) -> None:
        """Commits a page in place of another. Should another program take the memory, it waits."""
        self.backing.decommit(spare, self.page_bytes)
        committed.remove(spare)
        for tries_left in reversed(range(_COMMIT_TRIES)):
            try:
                self.backing.commit(page, self.page_bytes)
                return committed.add(page)
            except OutOfMemory:
                if not tries_left:
                    with self._lock:
                        self._count_reserved(-self.page_bytes)
                    raise
                time.sleep(_COMMIT_RETRY_S)
        return None

    def _hand_back(self, start: int, end: int, committed: set[int]) -> None:
        """Returns addresses to the warm or the cold gaps, page by page."""
        with self._lock:
            for page in sorted(committed):
                low, high = max(page, start), min(page + self.page_bytes, end)
                if low < high:
                    self._cold.add(start, low)
                    self._warm.add(low, high)
                    start = high
            self._cold.add(start, end)


def _runs(blocks: Iterable[Block]) -> list[list[int]]:
    """The blocks' ranges, with neighbours joined where they come in order."""
    runs = [[0, 0]]
    for block in blocks:
        if block.offset == runs[-1][1]:
            runs[-1][1] += block.size
        else:
            runs.append([block.offset, block.offset + block.size])
    return runs if runs[0][1] else runs[1:]
