"""Sorted names in immutable leaves. Work on a whole set moves leaves, and visits no name.

A leaf keeps its names in one string, between line ends, which no name can contain. Names with equal
meta share one entry, beside a holder each. So a set's member costs its text and two references.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter

from tensord_server.catalog.entries import Entry
from tensord_server.catalog.names import heap_bytes
from tensord_server.memory.holders import Holder
from tensord_server.tensors.tensor import Blank
from tensord_server.untracked import untrack

LEAF_NAMES = 64  # A change to one name copies its leaf.

Row = tuple[str, Entry, Holder | None]  # The entry may be another name's; see `Entry.on`.

_NONE: frozenset[Holder] = frozenset()
_bound, _revision, _nbytes = map(attrgetter, ("binding.revision", "revision", "nbytes"))


class Leaf:
    """Some names, with a summary of them. Only the summary ever changes, under the catalog's lock.

    A write through one name raises the revision of its aliases too, wherever they lie. So holders
    that have other names are listed in `aliased`, and are asked each time. So are those whose size
    may change.
    """

    __slots__ = (
        "aliased",
        "count",
        "entries",
        "has_declared",
        "heap_bytes",
        "holders",
        "latest",
        "nbytes",
        "soonest",
        "text",
    )

    def __init__(
        self, text: str, entries: tuple[Entry, ...], holders: tuple[Holder | None, ...]
    ) -> None:
        self.text, self.entries, self.holders = text, entries, holders
        self.count = len(entries)  # A sum over all leaves then touches no other object.
        self.latest = 0  # The highest revision, but for writes through other names.
        self.soonest = math.inf  # The first expiry.
        self.nbytes = 0  # Of the holders that are not `aliased`.
        self.heap_bytes = 0
        self.has_declared = False
        self.aliased = _NONE

    @staticmethod
    def of(
        names: Sequence[str],
        entries: Iterable[Entry],
        holders: Iterable[Holder | None],
        aliased: Collection[Holder] = (),
    ) -> "Leaf":
        leaf = Leaf(_text(names), tuple(entries), tuple(holders))
        leaf.heap_bytes = heap_bytes(*names)
        return leaf._summarized(aliased)

    @staticmethod
    def single(name: str, entry: Entry) -> "Leaf":
        """Returns a leaf of one name for a change record, with no summary."""
        return Leaf(f"\n{name}\n", (entry,), (entry.holder,))

    def __len__(self) -> int:
        return self.count

    @property
    def first(self) -> str:
        return self.text[1 : self.text.index("\n", 1)]

    @property
    def last(self) -> str:
        return self.text[self.text.rindex("\n", 0, -1) + 1 : -1]

    def names(self) -> list[str]:
        return self.text[1:-1].split("\n")

    def rows(self) -> Iterator[Row]:
        return zip(self.names(), self.entries, self.holders, strict=True)

    def find(self, name: str) -> int | None:
        at = -1 if "\n" in name else self.text.find(f"\n{name}\n")
        return None if at < 0 else self.text.count("\n", 0, at)

    def entry(self, at: int) -> Entry:
        return self.entries[at].on(self.holders[at])

    def state(self) -> tuple[object, ...]:
        """Returns what must be equal, beside the text, for work on one leaf to hold for another."""
        return self.entries, self.holders, self.latest, self.aliased

    def between(self, low: str, high: str | None) -> "Leaf | None":
        """Returns the names from `low` on and below `high`, if there are any."""
        last = self.last
        if last < low or (low <= self.first and (high is None or last < high)):
            return None if last < low else self
        names = self.names()
        start = bisect.bisect_left(names, low)
        end = len(names) if high is None else bisect.bisect_left(names, high)
        if start >= end:
            return None
        cut = slice(start, end)
        return Leaf.of(names[cut], self.entries[cut], self.holders[cut], self.aliased)

    def with_entry(self, name: str, entry: Entry, at: int | None) -> "Leaf":
        """Binds a name, which is at that position or is new. The entry has the latest revision."""
        if at is None:
            names = self.names()
            names.insert(start := bisect.bisect_left(names, name), name)
            text, end, heap = _text(names), start, self.heap_bytes + heap_bytes(name)
        else:
            text, start, end, heap = self.text, at, at + 1, self.heap_bytes
        entries, holders = list(self.entries), list(self.holders)
        entries[start:end], holders[start:end] = (entry,), (entry.holder,)
        leaf = Leaf(text, tuple(entries), tuple(holders))
        leaf.heap_bytes = heap
        if self.aliased or (at is not None and self.entries[at].binding.expires == self.soonest):
            return leaf._summarized(self.aliased)
        leaf.latest = entry.binding.revision
        new, old = holders[start], None if at is None else self.holders[at]
        leaf.nbytes = self.nbytes + (new.nbytes if new else 0) - (old.nbytes if old else 0)
        leaf.soonest = min(self.soonest, entry.binding.expires or math.inf)
        leaf.has_declared = self.has_declared or entry.declared is not None
        return leaf.untracked()

    def without(self, name: str, at: int) -> "Leaf | None":
        if len(self) == 1:
            return None
        entries = self.entries[:at] + self.entries[at + 1 :]
        holders = self.holders[:at] + self.holders[at + 1 :]
        leaf = Leaf(self.text.replace(f"\n{name}\n", "\n"), entries, holders)
        leaf.heap_bytes = self.heap_bytes - heap_bytes(name)
        binding, old = self.entries[at].binding, self.holders[at]
        is_latest = max(binding.revision, old.revision if old else 0) >= self.latest
        if self.aliased or self.has_declared or is_latest or binding.expires == self.soonest:
            return leaf._summarized(self.aliased)
        leaf.latest, leaf.soonest = self.latest, self.soonest
        leaf.nbytes = self.nbytes - (old.nbytes if old else 0)
        return leaf.untracked()

    def are_small(self, after: "Leaf") -> bool:
        """Says whether two neighbours should be joined."""
        return len(self.entries) + len(after.entries) <= LEAF_NAMES // 2

    def joined(self, after: "Leaf") -> "Leaf":
        text = self.text + after.text[1:]
        leaf = Leaf(text, self.entries + after.entries, self.holders + after.holders)
        leaf.latest, leaf.soonest = max(self.latest, after.latest), min(self.soonest, after.soonest)
        leaf.heap_bytes = self.heap_bytes + after.heap_bytes
        leaf.has_declared = self.has_declared or after.has_declared
        leaf.nbytes = self.nbytes + after.nbytes
        if self.aliased or after.aliased:
            leaf.alias(self.aliased | after.aliased)
        return leaf.untracked()

    def alias(self, holders: Collection[Holder]) -> None:
        """Adds its own among these to `aliased`."""
        own = list(filter(None, self.holders))
        self.aliased = (self.aliased | frozenset(filter(holders.__contains__, own))) or _NONE
        self.nbytes = sum([holder.nbytes for holder in own if holder not in self.aliased])

    def untracked(self) -> "Leaf":
        untrack(self)
        untrack(self.entries)
        untrack(self.holders)
        return self

    def _summarized(self, aliased: Collection[Holder]) -> "Leaf":
        distinct, holders = set(self.entries), list(filter(None, self.holders))
        self.latest = max(max(map(_bound, distinct)), max(map(_revision, holders), default=0))
        self.soonest = min([entry.binding.expires or math.inf for entry in distinct])
        self.has_declared = any([entry.declared for entry in distinct])  # noqa: C419  It is faster.
        if aliased:
            self.alias(aliased)
        else:
            self.nbytes = sum(map(_nbytes, holders))
        return self.untracked()


class Names:
    """Names in order, with their entries, as they were at one moment. It keeps no holder alive."""

    def __init__(self, leaves: Sequence[Leaf] = ()) -> None:
        self.leaves = leaves

    @staticmethod
    def of(rows: Iterable[Row], aliased: Collection[Holder] = (), count: int = 0) -> "Names":
        """Makes leaves of rows that are sorted by name, and even ones if it has their count."""
        size = math.ceil(count / math.ceil(count / LEAF_NAMES)) if count else LEAF_NAMES
        remaining, leaves = iter(rows), []
        while batch := list(itertools.islice(remaining, size)):
            names, entries, holders = zip(*batch, strict=True)
            leaves.append(Leaf.of(names, entries, holders, aliased))
        return Names(leaves)

    def __len__(self) -> int:
        return sum(map(attrgetter("count"), self.leaves))

    def __bool__(self) -> bool:
        return bool(self.leaves)

    def __iter__(self) -> Iterator[str]:
        return (name for leaf in self.leaves for name in leaf.names())

    def rows(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(leaf.rows() for leaf in self.leaves)

    def items(self) -> Iterator[tuple[str, Entry]]:
        return ((name, entry.on(holder)) for name, entry, holder in self.rows())

    def holders(self) -> Iterator[Holder]:
        """Yields the holder of each name that has memory."""
        return (holder for leaf in self.leaves for holder in leaf.holders if holder is not None)

    def distinct_holders(self) -> Iterator[Holder]:
        aliased = self.aliased()
        yield from aliased
        yield from (holder for holder in self.holders() if holder not in aliased)

    def get(self, name: str) -> Entry | None:
        index = bisect.bisect_right(self.leaves, name, key=attrgetter("first")) - 1
        at = self.leaves[index].find(name) if index >= 0 else None
        return None if at is None else self.leaves[index].entry(at)

    def between(self, low: str, high: str | None) -> "Names":
        first = attrgetter("first")
        start = max(0, bisect.bisect_right(self.leaves, low, key=first) - 1)
        end = None if high is None else bisect.bisect_left(self.leaves, high, key=first)
        return Names(trimmed(list(self.leaves[start:end]), low, high))

    def parts(self, leaves: int) -> Iterator["Names"]:
        return (Names(self.leaves[at : at + leaves]) for at in range(0, len(self.leaves), leaves))

    @property
    def heap_bytes(self) -> int:
        return sum(map(attrgetter("heap_bytes"), self.leaves))

    def aliased(self) -> frozenset[Holder]:
        return _NONE.union(*filter(None, map(attrgetter("aliased"), self.leaves)))

    def revision(self) -> int:
        """Returns the highest revision that one of the names has now."""
        latest: int = max(map(attrgetter("latest"), self.leaves), default=0)
        aliased = itertools.chain.from_iterable(map(attrgetter("aliased"), self.leaves))
        return max(latest, max(map(_revision, aliased), default=0))

    def declarations(self) -> dict[str, Blank]:
        rows = (row for leaf in self.leaves if leaf.has_declared for row in leaf.rows())
        return {name: entry.declared for name, entry, _ in rows if entry.declared is not None}


def trimmed(leaves: list[Leaf], low: str, high: str | None) -> list[Leaf]:
    """Cuts what lies outside the bounds off the first and the last leaf."""
    if leaves:
        for end in sorted({0, len(leaves) - 1}, reverse=True):
            leaves[end : end + 1] = filter(None, [leaves[end].between(low, high)])
    return leaves


def _text(names: Iterable[str]) -> str:
    return "\n" + "\n".join(names) + "\n"
