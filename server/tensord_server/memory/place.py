"""One place: its allocator, what happens when a request does not fit, and its figures.

Such a request triggers Release, and then drops caches. If the place is nearly full, it evicts, and
then spills if there is a disk place. Last come as much Compact as it needs, and a short wait.
"""

import bisect
import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import ParamSpec, TypeVar

from tensord._common.places import DEFAULT_PLACE, gpu_ordinal
from tensord._common.sizes import format_size, format_sizes
from tensord.errors import InvalidArgument, OutOfMemory
from tensord.results import CompactResult, PageMap, PlaceStats
from tensord_server.defaults import PACKED
from tensord_server.memory.backing import Backing
from tensord_server.memory.backings import check_capacity
from tensord_server.memory.blocks import Block
from tensord_server.memory.caches import Caches
from tensord_server.memory.compaction import Compaction
from tensord_server.memory.holders import Holder, Ledger, Pin
from tensord_server.memory.ladder import make_room
from tensord_server.memory.ranges import Range
from tensord_server.memory.rescue import prepare_rescue
from tensord_server.memory.rooms import MIGRATION_PAGES, GrowingAllocator

ROOM_WAIT_S = 1.0  # Long enough for the pins of arrays that have just died to end.
_RETRY_S = 0.05  # A block that becomes movable signals nothing, so a waiting request looks again.
_SHRINK_TRIES = 4  # Requests go on meanwhile, and may take what has been freed.
_RUN_BYTES, _RUN_BLOCKS = 1 << 20, 256  # Small blocks are found room for together, up to these.

P = ParamSpec("P")
T = TypeVar("T")


class Fragmented(OutOfMemory):
    """The bytes are free, but blocks that cannot move are in the way."""

    def __init__(self, message: str, place: "Place") -> None:
        super().__init__(message)
        self.place = place


def retry_after_compact(action: Callable[P, T]) -> Callable[P, T]:
    """Makes an action that finds a place fragmented run once more, after packing that place.

    Compact cannot move what a request has claimed, so a request with many operands can be in its
    own way. The action must hold nothing, and have changed nothing, when it fails.
    """

    @functools.wraps(action)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return action(*args, **kwargs)
        except Fragmented as error:
            error.place.pack()
        return action(*args, **kwargs)

    return run


class Place:
    def __init__(self, name: str, backing: Backing, capacity_bytes: int, ledger: Ledger) -> None:
        self.name = name
        # Where the work is done that needs the CPU, or the heap, for this place's tensors.
        self.host = name if gpu_ordinal(name) is None else DEFAULT_PLACE
        self.allocator = GrowingAllocator(name, backing, capacity_bytes)
        self.caches = Caches(self.allocator)
        self.room_wait_s = ROOM_WAIT_S
        self.moved_bytes = 0
        self.copied_bytes = 0
        self.spilled_bytes = 0
        self.disk: Place | None = None  # Where it spills to.
        # Given the bytes wanted and the bytes needed, each frees some and says whether it did.
        self.evict: Callable[[Place, int, int, Callable[[Holder], int]], bool] = lambda *_: False
        self.can_evict: Callable[[int, Callable[[Holder], int]], bool] = lambda *_: False
        self.has_evictable: Callable[[], bool] = lambda: False  # It may be wrong in saying so.
        self.spill: Callable[[Place, int, int], bool] = lambda *_: False
        self._resizing = threading.Lock()
        self._ledger = ledger
        self._compacting = threading.Lock()
        self._awaiting: list[None] = []  # One for each thread that waits for that lock.
        self._starved = False  # A request is compacting: the pages that it frees are its own.

    def allocate(self, nbytes: int, *, wait: bool = True) -> Holder:
        """Returns a holder of unwritten bytes, which the caller has alone."""
        allocator = self.allocator
        self.check_fits(nbytes)
        try:
            block = allocator.allocate(nbytes, grow=not self._starved)
        except OutOfMemory:  # The system's memory, or its disk, is full. Our empty pages may help.
            if not allocator.release():
                raise
            block = None
        block = block or self._make_room(
            allocator.aligned(nbytes), allocator.allocate, allocator.block_shortfall, wait=wait
        )
        return self._ledger.adopt(block, nbytes)

    def allocate_all(self, sizes: Sequence[int]) -> Iterator[list[Holder]]:
        """Allocates for each size, and yields the holders in order, some at a time."""
        allocator, start = self.allocator, 0
        aligned = {nbytes: allocator.aligned(nbytes) for nbytes in set(sizes)}
        ends = [0, *itertools.accumulate(map(aligned.__getitem__, sizes))]
        while start < len(sizes):
            fitting = bisect.bisect(ends, ends[start] + _RUN_BYTES) - 1 - start
            count = max(1, min(fitting, _RUN_BLOCKS))
            wanted, run = sizes[start : start + count], None
            if count > 1:
                with suppress(OutOfMemory):
                    run = allocator.allocate(
                        ends[start + count] - ends[start], grow=not self._starved
                    )
            if run is None:
                yield from ([self.allocate(nbytes)] for nbytes in wanted)
            else:
                rooms = [aligned[nbytes] for nbytes in wanted]
                yield self._ledger.adopt_all(allocator.split(run, rooms), wanted)
            start += count

    def warm_up(self, nbytes: int) -> None:
        """Commits at one go, and so on all threads, the pages that many blocks will need."""
        allocator = self.allocator
        lacking = allocator.allocated_bytes + nbytes - allocator.reserved_bytes
        if lacking > 0 and (block := allocator.allocate(lacking, grow=not self._starved)):
            allocator.free(block)

    def lend(self, nbytes: int, *, wait: bool = True) -> None:
        """Sets capacity aside for memory on the heap, until `allocator.repay`."""
        allocator = self.allocator
        self.check_fits(nbytes)
        self._make_room(
            nbytes, lambda n: allocator.lend(n) or None, allocator.loan_shortfall, wait=wait
        )

    def commit_room(self, block: Block, size: int) -> None:
        """Puts memory behind a block's room, so that it can grow to that size."""
        allocator = self.allocator
        if lack := allocator.room_lack(block, size):
            self.check_fits(size)
            self._make_room(
                lack, lambda _: allocator.commit_room(block, size) or None, allocator.loan_shortfall
            )

    def migrate(self, holder: Holder, site: Block) -> None:
        """Moves an unpinned holder, which the caller has alone, with no room for a copy of it."""
        self.commit_room(site, MIGRATION_PAGES * self.allocator.page_bytes)
        with self._turn_to_compact():
            rescue = functools.partial(prepare_rescue, holder, self._ledger.accounts)
            self.allocator.migrate(holder.block, site, rescue)

    def charge(self, owner: object, nbytes: int, *, force: bool = False) -> None:
        """Counts an object's memory against the capacity until it dies. `force` never fails."""
        if force:
            self.allocator.lend(nbytes, force=True)
        else:
            self.lend(nbytes)
        weakref.finalize(owner, self.allocator.repay, nbytes).atexit = False

    def check_free(self, nbytes: int) -> None:
        """Refuses bytes that are not free. It never waits, so its caller may hold a lock."""
        refusal = functools.partial(self._out_of_memory, nbytes, "")
        make_room(lambda: nbytes <= self.free_bytes or None, [self.caches.drop_one], 0, refusal)

    def shortfall(self, nbytes: int) -> int:
        """Returns how many of these bytes would find no room, even after eviction and spill."""
        while (lack := nbytes - self.free_bytes - self._spillable_bytes) > 0:
            if not self.caches.drop_one():
                return 0 if self.can_evict(lack, self._bytes_of) else lack
        return 0

    def check_reachable(self, nbytes: int) -> None:
        """Refuses bytes for which no eviction or spill could make room. It evicts nothing."""
        self.check_fits(nbytes)
        refusal = functools.partial(self._out_of_memory, nbytes, "")
        make_room(lambda: not self.shortfall(nbytes) or None, (), self.room_wait_s, refusal)

    def check_fits(self, nbytes: int) -> None:
        """Refuses at once what no amount of freeing could make room for."""
        if nbytes > self.allocator.capacity_bytes:
            needed, capacity = format_sizes(nbytes, self.allocator.capacity_bytes)
            raise OutOfMemory(
                f"{self.name} needs {needed} but its whole capacity is {capacity}; "
                f"raise it with `tensord set-capacity` or --place {self.name}=..."
            )

    def set_capacity(self, capacity_bytes: int) -> None:
        """Changes the capacity while requests go on. A smaller one holds once the rest fits it."""
        allocator = self.allocator
        check_capacity(self.name, capacity_bytes, allocator.page_bytes)
        capacity_bytes -= capacity_bytes % allocator.page_bytes
        with self._resizing:
            most = max(allocator.backing.span_bytes // 2, allocator.capacity_bytes)
            if capacity_bytes > most:
                wanted, limit = format_sizes(capacity_bytes, most)
                raise InvalidArgument(
                    f"{self.name} has addresses for {limit}, not for {wanted}; restart the server "
                    f"with --place {self.name}=..."
                )
            if capacity_bytes < allocator.capacity_bytes:
                self._shrink(capacity_bytes)
            allocator.set_capacity(capacity_bytes)

    def _shrink(self, capacity_bytes: int) -> None:
        """Lends the difference, which no request can then have."""
        allocator, cut = self.allocator, self.allocator.capacity_bytes - capacity_bytes
        lack = functools.partial(allocator.loan_shortfall, cut)
        pinned_bytes = len(self._pinned_pages()) * allocator.page_bytes
        if pinned_bytes <= capacity_bytes:
            self.release()
            while lack() and self.caches.drop_one():
                continue
            if lack():
                self.compact()  # Unlike the one below, it keeps no request waiting.
            for tries_left in reversed(range(_SHRINK_TRIES)):
                if cut <= self.free_bytes and self._compact_for(
                    lambda: allocator.lend(cut) or None, lack
                ):
                    return
                wanted = (needed := lack()) + allocator.page_bytes
                if tries_left and not self._evict_past_pins(wanted, needed - self._spillable_bytes):
                    self.spill(self, wanted, needed)
        size, held = format_sizes(capacity_bytes, allocator.capacity_bytes - self.free_bytes)
        pinned = f", and pins keep {format_size(pinned_bytes)} of pages" * bool(pinned_bytes)
        remedy = "drop those arrays" if pinned_bytes > capacity_bytes else "delete tensors"
        raise OutOfMemory(
            f"{self.name} cannot shrink to {size}: it holds {held}{pinned}. Its capacity stays "
            f"{format_size(allocator.capacity_bytes)}; {remedy} first"
        )

    def release(self) -> int:
        self.allocator.punch_cold()
        return self.allocator.release()

    @property
    def is_compact_awaited(self) -> bool:
        return bool(self._awaiting)

    @contextmanager
    def _turn_to_compact(self) -> Iterator[None]:
        self._awaiting.append(None)
        with self._compacting:
            self._awaiting.pop()
            yield

    def compact(
        self,
        max_bytes: int | None = None,
        checkpoint: Callable[[], None] = lambda: None,
        slack: float = 1,
    ) -> CompactResult:
        with self._turn_to_compact():
            before = self.allocator.reserved_bytes
            compaction = Compaction(self.allocator, self._ledger, max_bytes, checkpoint)
            try:
                compaction.tidy(slack)
            finally:
                self.moved_bytes += compaction.moved_bytes
            return CompactResult(
                moved_bytes=compaction.moved_bytes,
                released_bytes=max(0, before - self.allocator.reserved_bytes),
                pinned_bytes=self.allocator.pinned_bytes,
            )

    def pack(self) -> None:
        """Compacts until under a page is wasted, however much that moves."""
        allocator = self.allocator

        def waste() -> int:
            return allocator.reserved_bytes - allocator.allocated_bytes - allocator.page_bytes + 1

        self._compact_for(lambda: None, waste)

    def pins(self, after: int = 0, count: int | None = None) -> list[Pin]:
        """Returns pins, oldest first: up to `count` of those whose id is above `after`."""
        pins = self._ledger.pins()
        later = itertools.islice(pins, bisect.bisect(pins, after, key=attrgetter("id")), None)
        mine = (pin for pin in later if pin.block.allocator is self.allocator)
        return list(itertools.islice(mine, count))

    def stats(self) -> PlaceStats:
        allocator = self.allocator
        usage = allocator.usage()
        return PlaceStats(
            place=self.name,
            capacity_bytes=allocator.capacity_bytes,
            pinned_bytes=allocator.pinned_bytes,
            fragmented_bytes=usage.reserved_bytes - usage.allocated_bytes - usage.releasable_bytes,
            peak_allocated_bytes=allocator.peak_allocated_bytes,
            peak_reserved_bytes=allocator.peak_reserved_bytes,
            page_bytes=allocator.page_bytes,
            moved_bytes=self.moved_bytes,
            copied_bytes=self.copied_bytes,
            spilled_bytes=self.spilled_bytes,
            heap_bytes=allocator.lent_bytes,
            **usage._asdict(),
        )

    def page_map(self, stats: PlaceStats) -> PageMap:
        size = self.allocator.page_bytes
        runs, gaps = self.allocator.layout()
        pages = tuple(page for start, end in runs for page in range(start // size, end // size))
        free = _bytes_by_page(gaps, size)
        pinned = self._pinned_pages()
        live = tuple(size - free[page] for page in pages)
        held = tuple(min(pinned[page], most) for page, most in zip(pages, live, strict=True))
        return PageMap(stats, pages, live, held)

    def _make_room(
        self,
        nbytes: int,
        attempt: Callable[[int], T | None],
        shortfall: Callable[[int], int],
        *,
        wait: bool = True,
    ) -> T:
        allocator, found = self.allocator, list[T]()  # Compact makes its own attempts.
        failure = ["Nothing more can be spilled to disk" if self.disk else ""]

        def give_way() -> bool:
            try:
                return self._give_way(nbytes)
            except OutOfMemory as error:
                failure[0] = f"A spill failed: {error}"
                return False

        def compact() -> bool:
            if nbytes > self.free_bytes:
                return False
            found.extend(
                filter(
                    None, [self._compact_for(lambda: attempt(nbytes), lambda: shortfall(nbytes))]
                )
            )
            return bool(found) or self._evict_past_pins(lack := shortfall(nbytes), lack)

        return make_room(
            lambda: found[0] if found else None if self._starved else attempt(nbytes),
            [
                lambda: not self._starved and allocator.release(shortfall(nbytes)),
                lambda: not self._starved and self.caches.drop_one(),
                give_way,
                compact,
            ],
            self.room_wait_s * wait,
            lambda: self._out_of_memory(nbytes, failure[0]),
            lambda _: allocator.wait_for_free(_RETRY_S),
        )

    def _compact_for(
        self, attempt: Callable[[], T | None], shortfall: Callable[[], int]
    ) -> T | None:
        with self._turn_to_compact():
            compaction = Compaction(self.allocator, self._ledger)
            self._starved = True
            try:
                for _ in compaction.make_room(shortfall):
                    if (result := attempt()) is not None:
                        return result
                return attempt()
            finally:
                self._starved = False
                self.moved_bytes += compaction.moved_bytes

    def _give_way(self, nbytes: int) -> bool:
        """Evicts, or else spills, down to the fill up to which Compact is cheap and sure."""
        allocator, needed = self.allocator, nbytes - self.free_bytes
        if (wanted := int(needed + allocator.capacity_bytes - self.guaranteed_bytes)) <= 0:
            return False
        if needed > allocator.allocated_bytes - allocator.pinned_bytes:
            return False
        if (
            self.disk is None
        ):  # What is evicted is lost, so Compact may as well try a little harder.
            wanted -= 2 * allocator.page_bytes
        least = needed - self._spillable_bytes
        if wanted <= 0 or not self.has_evictable():
            is_evicted = False
        elif allocator.pinned_bytes and nbytes > 2 * allocator.page_bytes:  # It fits no gap there.
            free = _bytes_by_page(allocator.layout()[1], allocator.page_bytes)
            stuck = sum(free[page] for page in self._pinned_pages())
            is_evicted = self._evict_past_pins(wanted + stuck, least + stuck)
        else:
            is_evicted = self.evict(self, wanted, least, self._bytes_of)
        return is_evicted or self.spill(self, wanted, needed)

    def _evict_past_pins(self, wanted: int, needed: int) -> bool:
        """Evicts from a packed place, but not what lies on pages that pins keep anyway."""
        page, pinned = self.allocator.page_bytes, functools.cache(self._pinned_pages)

        def gain(holder: Holder) -> int:
            start = holder.block.offset
            shares = _bytes_by_page([(start, start + self._bytes_of(holder))], page)
            return sum(nbytes for number, nbytes in shares.items() if number not in pinned())

        return wanted > 0 and self.evict(self, wanted, needed, gain)

    def _bytes_of(self, holder: Holder) -> int:
        return holder.block.size if holder.block.allocator is self.allocator else 0

    def _pinned_pages(self) -> Counter[int]:
        """Returns the bytes that are pinned on each page, by its number."""
        ranges = ((b.offset, b.offset + b.size) for b in {pin.block for pin in self.pins()})
        return _bytes_by_page(ranges, self.allocator.page_bytes)

    @property
    def _spillable_bytes(self) -> int:
        movable = self.allocator.allocated_bytes - self.allocator.pinned_bytes
        return min(self.disk.free_bytes, movable) if self.disk else 0

    @property
    def guaranteed_bytes(self) -> float:
        """Up to this fill, with nothing pinned, there is room for any request."""
        return PACKED * self.allocator.capacity_bytes - 2 * self.allocator.page_bytes

    @property
    def free_bytes(self) -> int:
        allocator = self.allocator
        return allocator.capacity_bytes - allocator.allocated_bytes - allocator.lent_bytes

    def _out_of_memory(self, nbytes: int, spill_failure: str) -> OutOfMemory:
        free = max(0, self.free_bytes)
        needed, left, capacity = format_sizes(nbytes, free, self.allocator.capacity_bytes)
        message = f"{self.name} needs {needed} but {left} of {capacity} are free"
        if lent := self.allocator.lent_bytes:
            message += f". LoDs, attrs, long names and scratch space take {format_size(lent)}"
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
        if spill_failure:
            message += f". {spill_failure}"
        message += f"; {remedy} or raise --place {self.name}=... (live: `tensord set-capacity`)"
        return Fragmented(message, self) if nbytes <= free else OutOfMemory(message)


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
