"""Plans the moves of a compaction from a list of the blocks. It touches no memory.

There are three plans, from cheap to thorough. Each is a list of steps, and each step frees pages if
all of its moves are made in order. Requests go on meanwhile, so a plan is advice: the allocator
checks every move. Planning takes O(n log n) for n blocks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tensord_server.memory.blocks import Block
from tensord_server.memory.ranges import Ranges

Step = list[tuple[Block, int]]  # Blocks, each with its new offset.
_RUN_PAGES = (1, 2, 3, 4, 8, 16)  # The gains for which a run of neighbours is considered.


class Goal(NamedTuple):
    pages: float  # Stop once this many are freed.
    budget_bytes: float  # Move no more than this.


class Planner:
    def __init__(
        self, blocks: Iterable[Block], page_bytes: int, movable: Callable[[Block], bool]
    ) -> None:
        self._page = page_bytes
        self._blocks = sorted((block for block in blocks if block.size), key=attrgetter("offset"))
        self._fixed = {block for block in self._blocks if not movable(block)}

    def evacuate(self, goal: Goal) -> list[Step]:
        """Empties the pages with the fewest bytes to move into the gaps of other live pages."""
        page_bytes = self._page
        gaps = self._gaps_on_live_pages()
        tenants: defaultdict[int, list[Block]] = defaultdict(list)
        for block in self._blocks:
            for page in {block.offset // page_bytes, (block.offset + block.size - 1) // page_bytes}:
                tenants[page].append(block)
        cost = {page: sum(block.size for block in blocks) for page, blocks in tenants.items()}
        steps: list[Step] = []
        moved: set[Block] = set()
        receivers: set[int] = set()
        budget = goal.budget_bytes
        for page in sorted(tenants, key=lambda page: (cost[page], -page)):
            if len(steps) >= goal.pages or cost[page] > min(budget, gaps.total):
                break
            if page in receivers or not self._fixed.isdisjoint(tenants[page]):
                continue
            own_gaps = gaps.carve(page * page_bytes, (page + 1) * page_bytes)
            leaving = [block for block in tenants[page] if block not in moved]
            step = _rehouse(leaving, gaps)
            if step is None:
                for start, end in own_gaps:
                    gaps.add(start, end)
                continue
            for block, target in step:
                moved.add(block)
                receivers.update((target // page_bytes, (target + block.size - 1) // page_bytes))
                budget -= block.size
            steps.append(step)
        return steps

    def slide_runs(self, goal: Goal) -> list[Step]:
        """Slides down the runs of neighbours that cost the fewest bytes for each page freed."""
        steps = []
        pages, budget = goal
        gap_used = bytearray(len(self._blocks) + 1)  # Gap i lies below block i.
        for first, stop, gain, cost in self._runs_by_merit():
            if pages <= 0:
                break
            if cost <= budget and gap_used.find(1, first, stop + 1) < 0:
                gap_used[first : stop + 1] = b"\1" * (stop + 1 - first)
                below = self._blocks[first - 1] if first else None
                start = self._blocks[0].offset // self._page * self._page
                floor = below.offset + below.size if below else start
                steps.append(_pack(self._blocks[first:stop], floor))
                pages -= gain
                budget -= cost
        return steps

    def slide_all(self, goal: Goal) -> list[Step]:
        """Slides everything as low as it goes, which also gathers the free addresses."""
        steps = []
        run: list[Block] = []
        floor = 0
        for block in self._blocks:
            if block in self._fixed:
                steps.append(_pack(run, floor))
                run, floor = [], block.offset + block.size
            else:
                run.append(block)
        steps = [step for step in (*steps, _pack(run, floor)) if step]
        cost = sum(block.size for step in steps for block, _ in step)
        return steps if cost <= goal.budget_bytes else []

    def _gaps_on_live_pages(self) -> Ranges:
        gaps = Ranges()
        end = 0
        for block in self._blocks:
            if end < block.offset:
                tail = min(end + -end % self._page, block.offset)
                gaps.add(end, tail)
                gaps.add(max(tail, block.offset - block.offset % self._page), block.offset)
            end = block.offset + block.size
        gaps.add(end, end + -end % self._page)
        return gaps

    def _runs_by_merit(self) -> list[list[int]]:
        """Rows of first block, block after the last, pages freed and bytes moved; best first.

        Let waste[i] be the free bytes on live pages below gap i. Sliding blocks first to stop - 1
        gathers waste[stop + 1] - waste[first] just below block `stop`. Less that block's distance
        from the start of its page, this is what can be released. So for each stop and each gain,
        one binary search finds the nearest first.
        """
        page = self._page
        starts = np.array([block.offset for block in self._blocks], np.int64)
        sizes = np.array([block.size for block in self._blocks], np.int64)
        heads = np.append(starts % page, 0)
        ends = np.append(0, starts + sizes)
        gaps = np.minimum(-ends % page + heads, np.append(starts - ends[:-1], page))
        waste = np.append(0, np.cumsum(gaps))
        weight = np.append(0, np.cumsum(sizes))
        fixed = np.append(0, np.cumsum([block in self._fixed for block in self._blocks]))
        # A run is worth ending only at a gap, or at the first block to start on a page.
        stops = np.flatnonzero((gaps > 0) | (heads < np.append(0, sizes)))
        tables = []
        for gain in _RUN_PAGES:
            firsts = np.searchsorted(waste, waste[stops + 1] - heads[stops] - gain * page, "right")
            first, stop = firsts[firsts > 0] - 1, stops[firsts > 0]
            rows = np.stack([first, stop, np.full_like(stop, gain), weight[stop] - weight[first]])
            tables.append(rows[:, (fixed[stop] == fixed[first]) & (first < stop)])
        table = np.concatenate(tables, axis=1)
        return table.T[np.argsort(table[3] / table[2], kind="stable")].tolist()  # type: ignore[no-any-return]


def _rehouse(blocks: list[Block], gaps: Ranges) -> Step | None:
    """Takes a gap for every block, largest first, or for none."""
    step: Step = []
    for block in sorted(blocks, key=attrgetter("size"), reverse=True):
        target = gaps.take(block.size)
        if target is None:
            for placed, start in step:
                gaps.add(start, start + placed.size)
            return None
        step.append((block, target))
    return step


def _pack(blocks: list[Block], floor: int) -> Step:
    step = []
    for block in blocks:
        if block.offset != floor:
            step.append((block, floor))
        floor += block.size
    return step
