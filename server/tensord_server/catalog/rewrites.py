"""Changes to some of the names in many leaves: a merge, and expiry.

Each is worked out once with no lock held, and remembers what it made of every leaf. Under the lock
it runs again, which costs a lookup for each leaf that has not changed meanwhile.
"""

import bisect
import heapq
from collections.abc import Collection, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from tensord_server.catalog.leaves import Leaf, Names, Row
from tensord_server.catalog.versions import Version


class Outcome(NamedTuple):
    leaves: list[Leaf]  # All of them afterwards.
    rewritten: list[Leaf]  # Those among them that are new.
    removed: list[Leaf]  # The rows that have gone.


class _Rewrite:
    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[object, Sequence[Leaf], Sequence[Leaf]]] = {}

    def _add(self, outcome: Outcome, leaf: Leaf, start: int = 0, end: int = 0) -> None:
        done = self._done.get(key := (leaf.text, start, end))
        if done is None or done[0] != leaf.state():
            done = self._done[key] = (leaf.state(), *self._rewrite(leaf, start, end))
        outcome.leaves.extend(done[1])
        outcome.rewritten.extend(done[1])
        outcome.removed.extend(done[2])

    def _rewrite(self, leaf: Leaf, start: int, end: int) -> tuple[Sequence[Leaf], Sequence[Leaf]]:
        """What takes the leaf's place, and what it loses."""
        raise NotImplementedError


class Merge(_Rewrite):
    """Adds a version's members to the names under its prefix, and drops the names in `drop`."""

    def __init__(self, version: Version, drop: Collection[str] = ()) -> None:
        super().__init__()
        self.version = version
        self._names = sorted([*version.members, *drop]) if drop else list(version.members)

    def over(self, present: Names) -> Outcome:
        if not present:
            return Outcome(list(self.version.members.leaves), list(self.version.members.leaves), [])
        outcome, start = Outcome([], [], []), 0
        for index, leaf in enumerate(present.leaves, 1):
            end = len(self._names)
            if index < len(present.leaves) and start < end:
                end = bisect.bisect_left(self._names, present.leaves[index].first, start)
            if start < end:
                self._add(outcome, leaf, start, end)
            else:
                outcome.leaves.append(leaf)
            start = end
        return outcome

    def _rewrite(self, leaf: Leaf, start: int, end: int) -> tuple[Sequence[Leaf], Sequence[Leaf]]:
        new = self.version.members.between(self._names[start], self._names[end - 1] + "\0")
        names = set(self._names[start:end])
        kept, gone = _parted(leaf, (name in names for name in leaf.names()))
        rows = heapq.merge(kept, new.rows(), key=itemgetter(0))
        return Names.of(rows, leaf.aliased | new.aliased()).leaves, Names.of(gone).leaves


class Expiry(_Rewrite):
    """Drops the names that are due by a time on the monotonic clock."""

    def __init__(self, now: float) -> None:
        super().__init__()
        self.now = now

    def over(self, present: Names) -> Outcome:
        outcome = Outcome([], [], [])
        for leaf in present.leaves:
            if leaf.soonest <= self.now:
                self._add(outcome, leaf)
            else:
                outcome.leaves.append(leaf)
        return outcome

    def _rewrite(self, leaf: Leaf, start: int, end: int) -> tuple[Sequence[Leaf], Sequence[Leaf]]:
        due = (e.expires is not None and e.expires <= self.now for e in leaf.entries)
        kept, gone = _parted(leaf, due)
        return Names.of(kept, leaf.aliased).leaves, Names.of(gone).leaves if kept else [leaf]


def _parted(leaf: Leaf, goes: Iterable[bool]) -> tuple[list[Row], list[Row]]:
    parts: tuple[list[Row], list[Row]] = [], []
    for row, is_gone in zip(leaf.rows(), goes, strict=True):
        parts[is_gone].append(row)
    return parts
