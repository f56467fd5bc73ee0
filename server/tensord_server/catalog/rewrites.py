"""Changes to some of the names in many leaves: a merge, a renewal, and expiry.

Each is worked out once with no lock held, and remembers what it made of every leaf. Under the lock
it runs again, which costs a lookup for each leaf that has not changed meanwhile.
"""

import bisect
import functools
import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter

from tensord_server.catalog.entries import Binding, Entry
from tensord_server.catalog.leaves import Leaf, Names, Row
from tensord_server.catalog.names import parent, prefixes, span
from tensord_server.catalog.table import Run
from tensord_server.catalog.versions import Version

_first = attrgetter("first")


@dataclass(slots=True)
class Outcome:
    """The `leaves` take the place of all that lies from `low` on and below `high`."""

    low: str = ""
    high: str | None = None
    leaves: list[Leaf] = field(default_factory=list)
    gaining: list[Leaf] = field(default_factory=list)  # Those among them that have new entries.
    removed: list[Leaf] = field(default_factory=list)  # The rows that have gone.
    # Prefixes that lose a name. With those above them, they include all that still cover one.
    losers: set[str] = field(default_factory=set)

    def extend(self, other: "Outcome") -> None:
        self.leaves += other.leaves
        self.gaining += other.gaining
        self.removed += other.removed
        self.losers |= other.losers


class _Memory:
    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[object, Outcome]] = {}

    def of(self, leaf: Leaf, key: Hashable, work: Callable[[], Outcome]) -> Outcome:
        done = self._done.get((leaf.text, key))
        if done is None or done[0] != leaf.state():
            done = self._done[leaf.text, key] = leaf.state(), work()
        return done[1]


class Merge:
    """Adds a version's members to the names under its prefix, and drops the names in `drop`."""

    def __init__(self, version: Version, drop: Sequence[str] = ()) -> None:
        self.version, self.dropped = version, drop
        self.names = sorted([*version.members, *drop]) if drop else list(version.members)
        self._memory = _Memory()

    def over(self, present: Names) -> Outcome:
        """Works out the merge into all the names that lie under the prefix now."""
        outcome, names, leaves = Outcome(*span(self.version.prefix)), self.names, present.leaves
        if not (names and leaves):
            outcome.leaves = [*leaves, *self.version.members.leaves]
            outcome.gaining = list(self.version.members.leaves)
            return outcome
        low, high = (max(1, bisect.bisect(leaves, names[end], key=_first)) for end in (0, -1))
        if low > 1:
            outcome.low = leaves[low - 1].first
        if high < len(leaves):
            outcome.high = leaves[high].first
        start = 0
        for after, leaf in enumerate(leaves[low - 1 : high], low):
            end = len(names) if after == high else bisect.bisect_left(names, leaves[after].first)
            if start < end:
                work = partial(self._rewrite, leaf, start, end)
                outcome.extend(self._memory.of(leaf, (start, end), work))
            else:
                outcome.leaves.append(leaf)
            start = end
        return outcome

    def among(self, runs: Sequence[Run]) -> list[tuple[int, Outcome]]:
        """Works out what becomes of each run's leaf, for names that lie anywhere."""
        return [
            (at, self._memory.of(leaf, (start, end), partial(self._rewrite, leaf, start, end)))
            for at, leaf, start, end in runs
        ] or [(0, Outcome(leaves=(own := list(self.version.members.leaves)), gaining=own))]

    def _rewrite(self, leaf: Leaf, start: int, end: int) -> Outcome:
        binding, names = self.version.binding, set(self.names[start:end])
        new = self.version.members.between(self.names[start], self.names[end - 1] + "\0")
        if len(names) == len(leaf) == len(new) and names.issuperset(leaf.names()):
            whole = functools.reduce(Leaf.joined, new.leaves)
            return Outcome(leaves=[whole], gaining=[whole], removed=[leaf])
        kept, gone = _parted(leaf, (name in names for name in leaf.names()))
        rows = heapq.merge(kept, new.rows(), key=itemgetter(0))
        leaves = list(Names.of(rows, leaf.aliased | new.aliased(), len(kept) + len(new)).leaves)
        gaining = [one for one in leaves if any(e.binding is binding for e in one.entries)]
        return Outcome(leaves=leaves, gaining=gaining, removed=list(Names.of(gone).leaves))


class Renewal:
    """Gives names a new deadline. They keep their revisions."""

    def __init__(self, prefix: str, expires: float) -> None:
        self.prefix, self.expires = prefix, expires
        self._entries: dict[Entry, Entry] = {}
        self._memory = _Memory()

    def over(self, present: Names) -> list[Leaf]:
        outcomes = (
            self._memory.of(one, None, partial(self._rewrite, one)) for one in present.leaves
        )
        return [outcome.leaves[0] for outcome in outcomes]

    def _rewrite(self, leaf: Leaf) -> Outcome:
        for old in set(leaf.entries) - self._entries.keys():
            binding = Binding(self.expires, old.binding.revision)
            self._entries[old] = Entry(old.tensor, old.declared, binding).untracked()
        entries = map(self._entries.__getitem__, leaf.entries)
        return Outcome(leaves=[Leaf.of(leaf.names(), entries, leaf.holders, leaf.aliased)])


class Expiry:
    """Drops the names that are due by a time on the monotonic clock."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.prefixes: set[str] = set()  # Of every name that it has found to be due.
        self._memory = _Memory()

    def over(self, leaves: Sequence[Leaf]) -> Outcome:
        due = [at for at, leaf in enumerate(leaves) if leaf.soonest <= self.now]
        if not due:
            return Outcome("", "")
        outcome = Outcome(leaves[due[0]].first, leaves[due[-1]].last + "\0")
        run: list[Leaf] = []  # Neighbours that go whole. Only at its ends can a prefix live on.
        for leaf in leaves[due[0] : due[-1] + 1]:
            part = Outcome(leaves=[leaf])
            if leaf.soonest <= self.now:
                part = self._memory.of(leaf, None, partial(self._rewrite, leaf))
            if not part.leaves:
                run.append(leaf)
            elif run:
                outcome.losers.update(_ends(run))
                run = []
            outcome.extend(part)
            if len(outcome.leaves) > 1 and part.leaves and Leaf.are_small(*outcome.leaves[-2:]):
                outcome.leaves[-2:] = [Leaf.joined(*outcome.leaves[-2:])]
        outcome.losers.update(_ends(run))
        return outcome

    def _rewrite(self, leaf: Leaf) -> Outcome:
        due = (e.expires is not None and e.expires <= self.now for e in leaf.entries)
        kept, gone = _parted(leaf, due)
        self.prefixes |= (losers := _prefixes_of(name for name, _, _ in gone))
        if not kept:
            return Outcome(removed=[leaf])
        losers &= _prefixes_of([leaf.first, leaf.last, *(name for name, _, _ in kept)])
        leaves, removed = Names.of(kept, leaf.aliased).leaves, Names.of(gone).leaves
        return Outcome(leaves=list(leaves), removed=list(removed), losers=losers)


def _ends(run: list[Leaf]) -> list[str]:
    return [parent(run[0].first), parent(run[-1].last)] if run else []


def _prefixes_of(names: Iterable[str]) -> set[str]:
    return {prefix for above in set(map(parent, names)) for prefix in prefixes(above)}


def _parted(leaf: Leaf, goes: Iterable[bool]) -> tuple[list[Row], list[Row]]:
    parts: tuple[list[Row], list[Row]] = [], []
    for row, is_gone in zip(leaf.rows(), goes, strict=True):
        parts[is_gone].append(row)
    return parts
