"""One place: its allocator, what happens when a request does not fit, and its figures.

Such a request triggers Release, then as much Compact as it needs, then spill if there is a disk
place, then a short wait for frees.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensord.errors import OutOfMemory
from tensord.results import CompactResult, PageMap, PlaceStats
from tensord.sizes import format_size
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.backing import Backing
from tensord_server.memory.compaction import Compaction
from tensord_server.memory.holders import Holder, Ledger, Pin
from tensord_server.memory.ranges import Range

ROOM_WAIT_S = 1.0  # Long enough for the pins of arrays that have just died to end.
_RETRY_S = 0.05  # A block that becomes movable signals nothing, so a waiting request looks again.

T = TypeVar("T")


class Place:
    def __init__(self, name: str, backing: Backing, capacity_bytes: int, ledger: Ledger) -> None:
        self.name = name
        self.allocator = Allocator(name, backing, capacity_bytes)
        self.room_wait_s = ROOM_WAIT_S
        self.moved_bytes = 0
        self.copied_bytes = 0
        self.spilled_bytes = 0
        # Given the bytes wanted and the bytes needed, spills some and says whether it did.
        self.evict: Callable[[Place, int, int], bool] | None = None
        self._ledger = ledger
        self._compacting = threading.Lock()
        self._starved = False  # A request is compacting: the pages that it frees are its own.

    def allocate(self, nbytes: int) -> Holder:
        """A holder of unwritten bytes, which the caller has alone."""
        allocator = self.allocator
        block = allocator.allocate(nbytes, grow=not self._starved) or self._make_room(
            allocator.aligned(nbytes), allocator.allocate, allocator.block_shortfall
        )
        return self._ledger.adopt(block, nbytes)

    def lend(self, nbytes: int) -> None:
        """Sets capacity aside until `allocator.repay`."""
        allocator = self.allocator
        self._make_room(nbytes, lambda n: allocator.lend(n) or None, allocator.loan_shortfall)

    def check_fits(self, nbytes: int) -> None:
        """Refuses at once what no amount of freeing could make room for."""
        if nbytes > self.allocator.capacity_bytes:
            raise OutOfMemory(
                f"{self.name} needs {format_size(nbytes)} but its whole capacity is "
                f"{format_size(self.allocator.capacity_bytes)}; raise --place {self.name}=..."
            )

    def release(self) -> int:
        return self.allocator.release()

    def compact(self, max_bytes: int | None = None) -> CompactResult:
        with self._compacting:
            before = self.allocator.reserved_bytes
            compaction = Compaction(self.allocator, self._ledger, max_bytes)
            compaction.tidy()
            self.moved_bytes += compaction.moved_bytes
            return CompactResult(
                moved_bytes=compaction.moved_bytes,
                released_bytes=max(0, before - self.allocator.reserved_bytes),
                pinned_bytes=self._ledger.pinned_bytes[self.allocator],
            )

    def pins(self) -> list[Pin]:
        return self._ledger.pins(self.allocator)

    def stats(self) -> PlaceStats:
        allocator = self.allocator
        usage = allocator.usage()
        return PlaceStats(
            place=self.name,
            capacity_bytes=allocator.capacity_bytes,
            pinned_bytes=self._ledger.pinned_bytes[allocator],
            fragmented_bytes=usage.reserved_bytes - usage.allocated_bytes - usage.releasable_bytes,
            peak_allocated_bytes=allocator.peak_allocated_bytes,
            peak_reserved_bytes=allocator.peak_reserved_bytes,
            page_bytes=allocator.page_bytes,
            moved_bytes=self.moved_bytes,
            copied_bytes=self.copied_bytes,
            spilled_bytes=self.spilled_bytes,
            **usage._asdict(),
        )

    def page_map(self) -> PageMap:
        size = self.allocator.page_bytes
        runs, gaps = self.allocator.layout()
        pages = tuple(page for start, end in runs for page in range(start // size, end // size))
        free = _bytes_by_page(gaps, size)
        blocks = {pin.block for pin in self.pins()}
        pinned = _bytes_by_page(((b.offset, b.offset + b.size) for b in blocks), size)
        live = tuple(size - free[page] for page in pages)
        held = tuple(min(pinned[page], most) for page, most in zip(pages, live, strict=True))
        return PageMap(self.stats(), pages, live, held)

    def _make_room(
        self, nbytes: int, attempt: Callable[[int], T | None], shortfall: Callable[[int], int]
    ) -> T:
        self.check_fits(nbytes)
        allocator = self.allocator
        deadline = None
        while True:
            while not self._starved:
                if (result := attempt(nbytes)) is not None:
                    return result
                if not allocator.release(shortfall(nbytes)):
                    break
            if self._spill_for(nbytes):
                continue
            if nbytes <= self.free_bytes:
                result = self._compact_for(lambda: attempt(nbytes), lambda: shortfall(nbytes))
                if result is not None:
                    return result
            # The clock starts after the first round, which may have moved a great deal.
            deadline = deadline or time.monotonic() + self.room_wait_s
            if time.monotonic() >= deadline:
                raise self._out_of_memory(nbytes)
            allocator.wait_for_free(_RETRY_S)

    def _compact_for(
        self, attempt: Callable[[], T | None], shortfall: Callable[[], int]
    ) -> T | None:
        with self._compacting:
            compaction = Compaction(self.allocator, self._ledger, None)
            self._starved = True
            try:
                for _ in compaction.make_room(shortfall):
                    if (result := attempt()) is not None:
                        return result
                return attempt()
            finally:
                self._starved = False
                self.moved_bytes += compaction.moved_bytes

    def _spill_for(self, nbytes: int) -> bool:
        """Spills down to the fill up to which Compact is cheap and sure; past it, it is neither."""
        allocator = self.allocator
        slack = 0.03 * allocator.capacity_bytes + 2 * allocator.page_bytes
        needed = nbytes - self.free_bytes
        if self.evict is None or needed + slack <= 0:
            return False
        return self.evict(self, int(needed + slack), needed)

    @property
    def free_bytes(self) -> int:
        allocator = self.allocator
        return allocator.capacity_bytes - allocator.allocated_bytes - allocator.lent_bytes

    def _out_of_memory(self, nbytes: int) -> OutOfMemory:
        free = max(0, self.free_bytes)
        message = (
            f"{self.name} needs {format_size(nbytes)} but {format_size(free)} of "
            f"{format_size(self.allocator.capacity_bytes)} are free"
        )
        pins = self.pins()
        orphans = [pin for pin in pins if pin.block.holder is None]
        remedy = "delete tensors"
        if orphans:
            message += f". {_describe(orphans, 'deleted but still pinned')}"
            remedy = "drop those arrays"
        elif nbytes <= free:
            message += ", on pages that Compact cannot empty while their blocks are in use"
            if pins:
                message += f". {_describe(pins, 'pinned')}"
                remedy = "drop those arrays"
        if self.evict is not None:
            message += ". Nothing more can be spilled to disk"
        return OutOfMemory(f"{message}; {remedy} or raise --place {self.name}=...")


def _describe(pins: list[Pin], state: str) -> str:
    nbytes = sum(block.size for block in {pin.block for pin in pins})
    owners = list(dict.fromkeys(str(pin.owner) for pin in pins))
    others = f" and {len(owners) - 3} more" if len(owners) > 3 else ""
    return f"{format_size(nbytes)} are {state} by {', '.join(owners[:3])}{others}"


def _bytes_by_page(ranges: Iterable[Range], page_bytes: int) -> Counter[int]:
    counts: Counter[int] = Counter()
    for start, end in ranges:
        for page in range(start // page_bytes, -(-end // page_bytes)):
            counts[page] += min(end, (page + 1) * page_bytes) - max(start, page * page_bytes)
    return counts
