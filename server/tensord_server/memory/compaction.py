"""Carries out the planner's moves, one block at a time, while requests go on."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Ledger
from tensord_server.memory.planning import Goal, Planner, Step
from tensord_server.memory.rescue import prepare_rescue
from tensord_server.memory.rooms import GrowingAllocator

# A block wastes under two pages, which is within 3% of one this large: Compact need not move it.
LARGE_BLOCK_PAGES = 67
_MAX_PASSES = 8  # Of one plan. Readers and writers can spoil any number of them.
_FIRST_ROOMS = 2  # It takes two partly empty pages to free one.

_size = attrgetter("size")
_Plan = Callable[[Planner, Goal], list[Step]]


class Compaction:
    """One run of Compact. Only one may be under way on a place."""

    def __init__(
        self,
        allocator: GrowingAllocator,
        ledger: Ledger,
        budget_bytes: int | None = None,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        """`checkpoint` is called between moves, and raises to end the run."""
        self.moved_bytes = 0
        self._checkpoint = checkpoint
        self._allocator = allocator
        self._ledger = ledger
        self._budget_bytes = math.inf if budget_bytes is None else budget_bytes

    def tidy(self, slack: float = 1) -> None:
        """Frees every page that is cheap to free, and then as many as the promise needs.

        It leaves the share `slack` of the waste that the promise allows.
        """
        allocator = self._allocator
        page = allocator.page_bytes
        large = LARGE_BLOCK_PAGES * page

        def excess() -> float:
            used = allocator.allocated_bytes
            return allocator.reserved_bytes - used - slack * (0.03 * used + 2 * page)

        allocator.release()
        for _ in self._passes(Planner.evacuate, lambda: math.inf, large):
            pass
        for _ in self._passes(Planner.slide_runs, excess, large):
            pass
        for _ in self._dropping_rooms(excess, large):
            for plan in (Planner.evacuate, Planner.slide_runs):
                for _ in self._passes(plan, excess, large):
                    pass
        if self._plan(Planner.slide_runs, excess(), large):  # Pages could still be won.
            self._run(self._plan(Planner.slide_all, excess(), large))

    def make_room(self, shortfall: Callable[[], int]) -> Iterator[None]:
        """Frees what a request lacks and no more. Yields whenever the request might fit."""
        self._allocator.release()
        yield
        yield from self._passes(Planner.evacuate, shortfall, math.inf)
        yield from self._passes(Planner.slide_runs, shortfall, math.inf)
        for _ in self._dropping_rooms(shortfall, math.inf):
            yield
            yield from self._passes(Planner.evacuate, shortfall, math.inf)
            yield from self._passes(Planner.slide_runs, shortfall, math.inf)
        yield from self._passes(Planner.slide_all, shortfall, math.inf)

    def _dropping_rooms(self, wanted: Callable[[], float], large: float) -> Iterator[None]:
        """Drops idle blocks' rooms for as long as bytes are wanted, and yields after each few.

        Such a block must move to grow again, so the smallest go first.
        """
        blocks = sorted((b for b in self._allocator.rooms() if b.size < large), key=_size)
        count = _FIRST_ROOMS
        while blocks and wanted() > 0:
            for block in blocks[:count]:
                if holder := self._ledger.claim_to_move(block):
                    self._allocator.drop_room(block)
                    self._ledger.unclaim((), (holder,))
            blocks, count = blocks[count:], 2 * count
            yield

    def _passes(self, plan: _Plan, wanted: Callable[[], float], large: float) -> Iterator[None]:
        for _ in range(_MAX_PASSES):
            steps = self._plan(plan, wanted(), large)
            if not steps:
                return
            self._run(steps)
            yield

    def _plan(self, plan: _Plan, wanted_bytes: float, large: float) -> list[Step]:
        if wanted_bytes <= 0:
            return []

        def movable(block: Block) -> bool:
            holder = block.holder
            is_idle = holder is not None and holder.is_idle
            return is_idle and block.size < large and block not in rooms

        page, rooms = self._allocator.page_bytes, self._allocator.rooms()
        goal = Goal(wanted_bytes / page, self._budget_bytes - self.moved_bytes)
        return plan(Planner([*self._allocator.blocks(), *rooms.values()], page, movable), goal)

    def _run(self, steps: list[Step]) -> None:
        allocator = self._allocator
        for step in steps:
            for block, target in step:
                if not self._move(block, target):
                    break
                if allocator.reserved_bytes > allocator.capacity_bytes:
                    allocator.release(allocator.page_bytes)
        allocator.release()

    def _move(self, block: Block, target: int) -> bool:
        self._checkpoint()
        holder = self._ledger.claim_to_move(block)
        if holder is None:
            return block.holder is None and not block.pins  # Freed: the step is no worse for it.
        try:
            rescue = partial(prepare_rescue, holder, self._ledger.accounts)
            moved = self._allocator.move(block, target, rescue)
        finally:
            self._ledger.unclaim((), (holder,))
        self.moved_bytes += block.size * moved
        return moved
