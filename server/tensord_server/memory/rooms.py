"""An allocator whose blocks can grow in place.

A growing block has a *room*: the addresses right after it, up to a page's end, which no other block
gets. They cost nothing until they are committed, a page at a time. A block with a room stays put.
The caller of a method that takes a block has that block to itself.
"""

from dataclasses import dataclass

from tensord.errors import OutOfMemory
from tensord_server.memory.allocator import Allocator, Rescue
from tensord_server.memory.backing import Backing
from tensord_server.memory.blocks import Block
from tensord_server.memory.ranges import Range

MIGRATION_PAGES = 2  # The source's first page may be shared, so the copy must be this far ahead.
_SHARE = 8  # A room takes one in so many of the free addresses, unless its block needs more.


@dataclass(slots=True)
class _Room:
    committed: int  # The address up to which it has memory.
    end: int


class GrowingAllocator(Allocator):
    def __init__(self, place: str, backing: Backing, capacity_bytes: int) -> None:
        super().__init__(place, backing, capacity_bytes)
        self._rooms: dict[Block, _Room] = {}

    def reach(self, block: Block) -> int:
        """The size to which it can grow where it lies."""
        return room.end - block.offset if (room := self._rooms.get(block)) else block.size

    def take_room(self, block: Block) -> int:
        """Gives it the free addresses that follow it, or its room. Returns its `reach`."""
        with self._lock:
            start = end = block.offset + self.reach(block)
            limit = block.offset + self._room_bytes(block.size, self._cold.total)
            while end < limit and (higher := self._cold.reach_up(self._warm.reach_up(end))) > end:
                end = higher
            end = min(end, limit) // self.page_bytes * self.page_bytes
            if end <= start or not block.size:
                return self.reach(block)
            self._warm.carve(start, first := self._page_up(start))
            room = self._rooms.setdefault(block, _Room(first, first))
            cold, cached = self._cold.carve(first, end), self._warm.carve(first, end)
        try:
            while cached:
                self.backing.decommit(cached[-1][0], cached[-1][1] - cached[-1][0])
                cold.append(run := cached.pop())
                with self._lock:
                    self._count_reserved(run[0] - run[1])
        except OSError:
            with self._lock:
                for gaps, runs in ((self._cold, cold), (self._warm, cached)):
                    for run in runs:
                        gaps.add(*run)
        else:
            room.end = end
        return self.reach(block)

    def open_site(self, size: int) -> Block | None:
        """An empty block, with room for at least that size, far above the ordinary ones."""
        with self._lock:
            low, high = self._cold.largest()
            if high - low < size:
                return None
            start = max(low, high - self._page_up(self._room_bytes(size, high - low)))
            self._cold.carve(start, high)
            self._rooms[block := self._register(start, 0)] = _Room(start, high)
            return block

    def room_lack(self, block: Block, size: int) -> int:
        """The bytes that must be committed before it can grow to a size within its reach."""
        room = self._rooms.get(block)
        return max(0, self._page_up(block.offset + size) - room.committed) if room else 0

    def commit_room(self, block: Block, size: int) -> bool:
        """Commits a block's room up to a size. Returns False if the capacity does not allow it."""
        room, lack = self._rooms[block], self.room_lack(block, size)
        with self._lock:
            if self._excess(lack):
                return False
            self._count_reserved(lack)
        try:
            self.backing.commit(room.committed, lack)
        except BaseException:
            with self._lock:
                self._count_reserved(-lack)
            raise
        room.committed += lack
        return True

    def resize(self, block: Block, size: int) -> None:
        """Over what is committed. If the block is pinned, the ledger's lock must be held."""
        with self._lock:
            assert size <= self.reach(block)
            assert not self.room_lack(block, size)
            if block not in self._rooms:
                self._warm.add(block.offset + size, block.offset + block.size)
            self.allocated_bytes += size - block.size
            self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
            block.size = size

    def drop_room(self, block: Block) -> None:
        with self._lock:
            if (room := self._rooms.pop(block, None)) is not None:
                self._warm.add(block.offset + block.size, room.committed)
                self._cold.add(room.committed, room.end)

    def rooms(self) -> dict[Block, Block]:
        """Returns each growing block's room, in the form of a block with no holder."""
        with self._lock:
            ends = ((block, block.offset + block.size, r.end) for block, r in self._rooms.items())
            return {block: Block(self, start, end - start) for block, start, end in ends}

    def migrate(self, block: Block, site: Block, rescue: Rescue) -> None:
        """Moves an unpinned block to a site, trading a page that it has left for each new one.

        The site has `MIGRATION_PAGES` committed, and gives the block its room. If the system
        refuses a page halfway, the block is rescued and freed, and OutOfMemory is raised.
        """
        source, size, target, step = block.offset, block.size, site.offset, self.page_bytes
        way_out, room, holder = rescue(), self._rooms[site], block.holder
        self.drop_room(block)
        committed, spare = set(self._pages(source, source + size)), self._page_up(source)
        for done in range(0, size, step):
            if target + done == room.committed:
                try:
                    self._trade(spare, target + done, committed)
                except (OutOfMemory, OSError) as error:
                    way_out([(target, target + done), (source + done, source + size)])
                    self._give_up(block, holder, source, committed)
                    raise OutOfMemory(
                        f"a table could not be moved, and no tensor is lost: {error}"
                    ) from error
                spare, room.committed = spare + step, room.committed + step
            self.observer.slide(block, target, done, min(step, size - done), is_far=True)
        with self._lock:
            block.offset, self._rooms[block] = target, self._rooms.pop(site)
        self.observer.moved(self, holder)
        self._hand_back(source, source + size, committed)

    def free(self, *blocks: Block) -> None:
        if self._rooms:
            for block in filter(self._rooms.__contains__, blocks):
                self.drop_room(block)
        super().free(*blocks)

    def move(self, block: Block, target: int, rescue: Rescue) -> bool:
        return block not in self._rooms and super().move(block, target, rescue)

    def _all_gaps(self) -> tuple[list[Range], list[Range]]:
        (warm, cold), rooms = super()._all_gaps(), self._rooms.items()
        warm += ((block.offset + block.size, room.committed) for block, room in rooms)
        cold += ((room.committed, room.end) for _, room in rooms)
        return sorted(x for x in warm if x[0] < x[1]), sorted(x for x in cold if x[0] < x[1])

    def _room_bytes(self, size: int, free_addresses: int) -> int:
        return max(2 * size + self.page_bytes, min(self.capacity_bytes, free_addresses // _SHARE))
