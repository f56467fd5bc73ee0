"""A set of addresses, kept as maximal ranges and searchable by position and by size in O(log n)."""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from sortedcontainers import SortedList

Range = tuple[int, int]  # The first address, and the one after the last.


class Ranges:
    def __init__(self) -> None:
        self.total = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._ends = SortedList()  # Not the starts, which every allocation would change.
        self._by_size = SortedList()  # (size, start): ties go to the lowest address.

    def __iter__(self) -> Iterator[Range]:
        return ((self._start_of[end], end) for end in self._ends)

    def add(self, start: int, end: int) -> None:
        """Adds addresses that are not in the set, merging them with their neighbours."""
        if start == end:
            return
        if start in self._start_of:
            start = self._start_of[start]
            self._pop(start)
        if end in self._end_of:
            self._move_start(end, start)
        else:
            self._push(start, end)

    def carve(self, start: int, end: int) -> list[Range]:
        """Removes whatever the set has between two addresses, and returns it."""
        if start == end:
            return []
        lows = map(self._start_of.__getitem__, self._ends.irange(start, inclusive=(False, True)))
        taken = []
        for low in list(takewhile(lambda low: low < end, lows)):
            high = self._pop(low)
            self._push(low, start)
            self._push(end, high)
            taken.append((max(low, start), min(high, end)))
        return taken

    def take(self, size: int) -> int | None:
        """Removes `size` addresses from the low end of the best fit, and returns the first."""
        start = self.best_fit(size)
        if start is not None and start + size < self._end_of[start]:
            self._move_start(start, start + size)
        elif start is not None:
            self._pop(start)
        return start

    def best_fit(self, size: int) -> int | None:
        """The start of the smallest range of at least `size`."""
        position = self._by_size.bisect_left((size,))
        return self._by_size[position][1] if position < len(self._by_size) else None

    def at_least(self, size: int) -> list[Range]:
        """The ranges of at least `size`, smallest first."""
        return [(start, start + length) for length, start in self._by_size.irange((size,))]

    def next_above(self, address: int) -> Range | None:
        """The first range that ends above the address."""
        end: int | None = next(self._ends.irange(address, inclusive=(False, True)), None)
        return None if end is None else (self._start_of[end], end)

    def largest(self) -> Range:
        length, start = self._by_size[-1] if self._by_size else (0, 0)
        return start, start + length

    def reach_down(self, end: int) -> int:
        """The start of the range that ends at `end`, or `end` if there is none."""
        return self._start_of.get(end, end)

    def reach_up(self, address: int) -> int:
        """The end of the range that holds `address`, or `address` if there is none."""
        if address in self._end_of:
            return self._end_of[address]
        end: int | None = next(self._ends.irange(address, inclusive=(False, True)), None)
        return end if end is not None and self._start_of[end] <= address else address

    def check(self) -> None:
        """The four indexes agree, and no two ranges touch."""
        ranges = list(self)
        assert all(start < end for start, end in ranges)
        assert all(a[1] < b[0] for a, b in pairwise(ranges))
        assert self._end_of == dict(ranges)
        assert self._start_of == {end: start for start, end in ranges}
        assert list(self._by_size) == sorted((end - start, start) for start, end in ranges)
        assert self.total == sum(end - start for start, end in ranges)

    def _move_start(self, old: int, new: int) -> None:
        end = self._end_of[new] = self._end_of.pop(old)
        self._start_of[end] = new
        self._by_size.remove((end - old, old))
        self._by_size.add((end - new, new))
        self.total += old - new

    def _push(self, start: int, end: int) -> None:
        if start < end:
            self._end_of[start] = end
            self._start_of[end] = start
            self._ends.add(end)
            self._by_size.add((end - start, start))
            self.total += end - start

    def _pop(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        self._ends.remove(end)
        self._by_size.remove((end - start, start))
        self.total -= end - start
        return end
