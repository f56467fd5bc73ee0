"""Versions that no change alters any more: those that a set retains, and those that are open.

A frozen version shares its holders with the names that still have them. Before one of those is
written in place, the version is given a copy.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.results import VersionInfo
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.memory.holders import Holder, Ledger

Nested = Mapping[str, tuple[Mapping[str, str], int]]  # The attrs and `keep` of the sets inside one.


class Retained(NamedTuple):
    """A version at one moment. It keeps no holder alive."""

    revision: int
    names: Names
    attrs: Mapping[str, str]
    nested: Nested = {}  # noqa: RUF012  It never changes.

    def info(self, prefix: str) -> VersionInfo:
        """It visits every member."""
        nbytes = sum(holder.nbytes for holder in self.names.distinct_holders())
        return VersionInfo(prefix, self.revision, dict(self.attrs), len(self.names), nbytes)


@dataclass(slots=True, eq=False)
class Frozen:
    """Its holders live while it has users. Read `names` in a transaction, as a live name is."""

    prefix: str
    revision: int
    names: Names  # A copy replaces holders in it, but every name keeps its leaf and its position.
    attrs: Mapping[str, str]
    nested: Nested = field(default_factory=dict)
    users: int = 0  # A set's history is one, and so is each reader.
    is_retained: bool = False
    # Those that had a live mapping when it froze. Whoever froze it must give it copies.
    mapped: set[Holder] = field(default_factory=set)
    since: float = field(default_factory=time.monotonic)
    cache: object = None  # What the store has derived from it, and keeps while it lives.

    @property
    def label(self) -> str:
        return f"{self.prefix}@{self.revision}"

    def now(self) -> Retained:
        return Retained(self.revision, self.names, self.attrs, self.nested)

    def has(self, holder: Holder) -> bool:
        return any(holder in leaf.holders for leaf in self.names.leaves)


class Freezer:
    """All of a catalog's frozen versions. The catalog's lock guards it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_prefix: dict[str, list[Frozen]] = {}

    def __iter__(self) -> Iterator[Frozen]:
        return (version for versions in self._by_prefix.values() for version in versions)

    def of(self, prefix: str) -> list[Frozen]:
        return self._by_prefix.get(prefix, [])

    def newest(self, prefix: str, present: Retained) -> Frozen:
        """The version that these present names make, for `use`."""
        for version in self.of(prefix):
            if version.revision == present.revision and not version.mapped:
                return version
        return Frozen(prefix, *present)

    def use(self, version: Frozen) -> Frozen:
        """For its first user this visits every holder, and they must all be alive."""
        if not version.users:
            version.mapped = self._ledger.freeze(version.names.holders())
            self._by_prefix.setdefault(version.prefix, []).append(version)
        version.users += 1
        return version

    def leave(self, version: Frozen) -> list[Leaf]:
        """Returns what to `thaw`, with no lock held."""
        version.users -= 1
        if version.users:
            return []
        self._by_prefix[version.prefix].remove(version)
        if not self._by_prefix[version.prefix]:
            del self._by_prefix[version.prefix]
        leaves, version.names, version.cache = list(version.names.leaves), Names(), None
        return leaves

    def thaw(self, leaves: list[Leaf]) -> None:
        while leaves:  # One at a time, since Python frees all that a leaf has with it.
            self._ledger.thaw(list(filter(None, leaves.pop().holders)))

    def substitute(self, holder: Holder, copy: Holder) -> tuple[list[Leaf], list[Leaf]]:
        """Puts the copy in every version. Returns the leaves that history has gained and lost."""
        gained, lost = [], []
        counts: Counter[Holder] = Counter()
        for version in self:
            leaves = list(version.names.leaves)
            for at in [at for at, leaf in enumerate(leaves) if holder in leaf.holders]:
                old = leaves[at]
                holders = [copy if other is holder else other for other in old.holders]
                leaves[at] = Leaf.of(old.names(), old.entries, holders, old.aliased | {copy})
                version.names = Names(leaves)
                counts[holder] += old.holders.count(holder)
                if version.is_retained:
                    gained.append(leaves[at])
                    lost.append(old)
        self._ledger.freeze([copy] * counts[holder])
        self._ledger.thaw(list(counts.elements()))
        return gained, lost
