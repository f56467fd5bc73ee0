"""The present leaves, in order. It knows nothing of revisions or locks."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from tensord_server.catalog.entries import Entry
from tensord_server.catalog.leaves import LEAF_NAMES, Leaf, Names, trimmed
from tensord_server.memory.holders import Holder


class Run(NamedTuple):
    """A slice of some sorted names, which belongs in the leaf at `position`."""

    position: int
    leaf: Leaf
    start: int
    end: int


class Table:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.count = 0
        self._firsts: list[str] = []
        # A call looks one name up several times. This is where the last was, until a name moves.
        self._last_name: str | None = None
        self._last_place: tuple[int, int | None] = 0, None

    def get(self, name: str) -> Entry | None:
        index, at = self._find(name)
        return None if at is None else self.leaves[index].entry(at)

    def rows(self, names: Sequence[str]) -> list[tuple[Entry, Holder | None] | None]:
        """Returns each name's entry and holder, or None. The entry may be another name's."""
        leaves, firsts, positions, rows = self.leaves, self._firsts, dict[str, int](), []
        leaf = last = None
        for name in names:
            if (at := positions.get(name)) is None and (index := bisect.bisect(firsts, name)):
                if leaves[index - 1] is last:  # Names often come in order.
                    assert last is not None
                    positions, leaf = dict(zip(last.names(), range(len(last)), strict=True)), last
                    at = positions.get(name)
                else:
                    leaf = last = leaves[index - 1]
                    positions, at = {}, leaf.find(name)
            rows.append(
                None if at is None or leaf is None else (leaf.entries[at], leaf.holders[at])
            )
        return rows

    def runs(self, names: Sequence[str]) -> list[Run]:
        runs, start, firsts = [], 0, self._firsts
        while self.leaves and start < len(names):
            index = self._index(names[start])
            is_last = index + 1 == len(firsts)
            end = len(names) if is_last else bisect.bisect_left(names, firsts[index + 1], start)
            runs.append(Run(index, self.leaves[index], start, end))
            start = end
        return runs

    def exchange(self, changes: Sequence[tuple[int, Sequence[Leaf]]]) -> None:
        """Puts leaves in place of those at some positions, which are in order."""
        for position, leaves in reversed(changes):
            self._splice(position, position + 1, leaves)

    def leaf_with(self, name: str, holder: Holder) -> Leaf | None:
        """Returns the name's leaf, if the name is on that holder."""
        index, at = self._find(name)
        return (
            None
            if at is None or self.leaves[index].holders[at] is not holder
            else self.leaves[index]
        )

    def between(self, low: str, high: str | None, most: int | None = None) -> Names:
        """Returns the names from `low` on and below `high`.

        With `most`, perhaps no more than so many.
        """
        start = self._index(low)
        end = len(self.leaves) if high is None else bisect.bisect_left(self._firsts, high)
        if most is not None:
            stop = start + 1
            while stop < end and most > 0:
                most -= len(self.leaves[stop])
                stop += 1
            end = min(end, stop)
        return Names(trimmed(self.leaves[start:end], low, high))

    def first_between(self, low: str, high: str | None) -> str | None:
        index = self._index(low)
        if self.count and (first := self._firsts[index]) >= low:
            return first if high is None or first < high else None
        names = (
            [*self.leaves[index].names(), *self._firsts[index + 1 : index + 2]]
            if self.count
            else []
        )
        found = names[bisect.bisect_left(names, low) :]
        return found[0] if found and (high is None or found[0] < high) else None

    def put(self, name: str, entry: Entry) -> None:
        index, at = self._find(name)
        if not self.leaves:
            return self._splice(0, 0, [Leaf.of([name], [entry], [entry.holder])])
        leaf = self.leaves[index] = self.leaves[index].with_entry(name, entry, at)
        if at is None:
            self._last_name = None
            self.count += 1
            self._firsts[index] = min(name, self._firsts[index])
            if len(leaf) > LEAF_NAMES:
                self._cut(leaf.names()[len(leaf) // 2])
        return None

    def remove(self, name: str) -> None:
        index, at = self._find(name)
        assert at is not None
        if (leaf := self.leaves[index].without(name, at)) is None:
            self._splice(index, index + 1, [])
        else:
            self.leaves[index], self._firsts[index], self._last_name = leaf, leaf.first, None
            self.count -= 1
        self._join(index + 1)
        self._join(index)

    def replace(self, low: str, high: str | None, leaves: Sequence[Leaf]) -> None:
        """Puts these in place of all that lies from `low` on and below `high`."""
        start = self._cut(low)
        self._splice(start, len(self.leaves) if high is None else self._cut(high), leaves)
        self._join(start + len(leaves))
        self._join(start)

    def _index(self, name: str) -> int:
        """Returns the position of the leaf where the name is, or belongs."""
        return max(0, bisect.bisect_right(self._firsts, name) - 1)

    def _find(self, name: str) -> tuple[int, int | None]:
        if name != self._last_name:
            index = bisect.bisect_right(self._firsts, name) - 1
            self._last_place = (0, None) if index < 0 else (index, self.leaves[index].find(name))
            self._last_name = name
        return self._last_place

    def _cut(self, name: str) -> int:
        """Has a leaf end just below the name, and returns the index of the next."""
        index = bisect.bisect_left(self._firsts, name)
        if index and (above := self.leaves[index - 1].between(name, None)):
            below = self.leaves[index - 1].between("", name)
            assert below is not None
            self._splice(index - 1, index, [below, above])
        return index

    def _join(self, index: int) -> None:
        """Makes one of a leaf and the one before it, if both are small."""
        if 0 < index < len(self.leaves):
            before, after = self.leaves[index - 1 : index + 1]
            if before.are_small(after):
                self._splice(index - 1, index + 1, [before.joined(after)])

    def _splice(self, start: int, end: int, leaves: Sequence[Leaf]) -> None:
        self._last_name = None
        self.count += len(Names(leaves)) - len(Names(self.leaves[start:end]))
        self.leaves[start:end] = leaves
        self._firsts[start:end] = [leaf.first for leaf in leaves]
