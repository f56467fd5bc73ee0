"""The life of a version: what it is, who uses it, and when its holders are let go.

A version is a set's members and attrs at one moment, and its values never change. Whoever needs it
acquires it: its builder, the set's history, a reader, or a cluster's replica. While it has a user
it has a read-only reference on each holder, and a name that shares one copies it before a write.
"""

import itertools
import threading
import time
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensord.results import VersionInfo
from tensord_server.catalog.entries import Binding, Entry, check_declared
from tensord_server.catalog.leaves import Leaf, Names, Row
from tensord_server.catalog.names import check_name, overlap
from tensord_server.memory.holders import Holder, Ledger
from tensord_server.tensors.deltas import Deltas
from tensord_server.tensors.tensor import Blank, Tensor

_LISTED_MEMBERS = 10_000  # A sealed version of up to so many keeps its `tensors`, often asked for.


@dataclass(slots=True, eq=False)
class Version:
    """Members with one holder are tied. A copy from `replace` has no users."""

    prefix: str
    members: Names  # A holder may be swapped for its copy, so claim holders in a transaction.
    attrs: Mapping[str, str]
    revision: int = 0  # 0 until a commit has bound it in place of all under its prefix.
    nested: Mapping[str, tuple[Mapping[str, str], int]] = field(
        default_factory=dict
    )  # Attrs, keep.
    id: str = ""  # A cluster set's is random, and the same on every server.
    keep: int | None = None  # The set's `keep` from this version on. None inherits it.
    binding: Binding = field(default_factory=Binding)  # Of all members, until it is bound.
    digests: MutableMapping[Holder, bytes] = field(default_factory=dict)  # Those that are known.

    users: int = field(default=0, init=False)
    is_retained: bool = field(default=False, init=False)  # A set's history is among its users.
    is_sealed: bool = field(default=False, init=False)  # No name may write to its holders at all.
    mapped: set[Holder] = field(default_factory=set, init=False)  # They had live mappings.
    box_digests: dict[str, bytes] = field(default_factory=dict, init=False)  # Known, for peers.
    deltas_to: Deltas | None = field(default=None, init=False)  # To a later one, for clients.
    since: float = field(default_factory=time.monotonic, init=False)
    listing: tuple[Names | None, Mapping[str, Tensor]] = field(default=(None, {}), init=False)

    @property
    def label(self) -> str:
        return f"{self.prefix}@{self.revision}"

    def info(self) -> VersionInfo:
        """Describes it, which visits every member."""
        nbytes = sum(holder.nbytes for holder in self.members.distinct_holders())
        return VersionInfo(self.prefix, self.revision, dict(self.attrs), len(self.members), nbytes)

    def has(self, holder: Holder) -> bool:
        return any(holder in leaf.holders for leaf in self.members.leaves)

    def tensors(self, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Returns the members that have memory by key: all in order, or those among `keys`."""
        members, start, (listed, found) = self.members, len(self.prefix) + 1, self.listing
        if listed is not members:
            is_kept = self.is_sealed and len(members) <= _LISTED_MEMBERS
            if keys is None or is_kept:
                entries = ((name[start:], entry) for name, entry in members.items())
            else:
                entries = ((k, e) for k in keys if (e := members.get(f"{self.prefix}/{k}")))
            found = {key: x.tensor for key, x in entries if isinstance(x.tensor, Tensor)}
            if not is_kept:
                return found
            self.listing = members, found
        return dict(found) if keys is None else {key: found[key] for key in keys if key in found}

    def declared(self, declarations: Mapping[str, Blank]) -> "Version":
        """Returns the same, with each member that has a declared name held to its declaration."""
        if not declarations:
            return self

        def fitted(name: str, entry: Entry) -> Entry:
            if (declared := declarations.get(name)) is None:
                return entry
            check_declared(name, declared, entry.tensor)
            return Entry(replace(entry.tensor, layout=declared.layout), declared, entry.binding)

        rows = ((name, fitted(name, entry), holder) for name, entry, holder in self.members.rows())
        return replace(self, members=Names.of(rows, self.members.aliased()))

    def rebound(self, prefix: str, expires: float | None = None) -> "Version":
        """Returns a new version on the same holders, to be bound at this prefix or another."""
        old, binding, entries = self.members, Binding(expires), dict[Entry, Entry]()

        def row(name: str, entry: Entry, holder: Holder | None) -> Row:
            if entry not in entries:
                entries[entry] = Entry(entry.tensor, None, binding).untracked()
            if prefix != self.prefix:
                name = check_name(prefix + name[len(self.prefix) :])
            return name, entries[entry], holder

        # A holder that a live name has may gain an alias at any moment, so it counts as aliased.
        aliased = old.aliased() | {h for h in old.holders() if h.refs > h.read_only_refs}
        members = Names.of(itertools.starmap(row, old.rows()), aliased)
        return Version(prefix, members, self.attrs, nested=self.nested, binding=binding)


class SetRecord(NamedTuple):
    """A set: the terms of the version that its names show, and its older versions."""

    attrs: Mapping[str, str]
    expires: float | None = None
    revision: int = 0  # Of the last publish.
    version: str = ""  # The id of the shown version, for this server's replica of a cluster set.
    keep: int = 1  # How many versions to retain, the newest included.
    older: tuple[Version, ...] = ()  # Newest first.


class Versions:
    """The versions that have users."""

    def __init__(self, ledger: Ledger, lock: threading.RLock) -> None:
        """Takes the catalog's lock, which guards the versions too."""
        self._ledger = ledger
        self._lock = lock
        self._by_prefix: dict[str, list[Version]] = {}

    def __iter__(self) -> Iterator[Version]:
        with self._lock:
            return iter([version for some in self._by_prefix.values() for version in some])

    def find(self, prefix: str, revision: int) -> Version | None:
        """Returns the version at that revision, unless it still awaits copies of mapped holders."""
        with self._lock:
            found = (one for one in self._by_prefix.get(prefix, ()) if one.revision == revision)
            return next((one for one in found if one.is_retained or not one.mapped), None)

    def having(self, holder: Holder) -> list[Version]:
        return [version for version in self if version.has(holder)] if holder.read_only_refs else []

    def digests_under(self, prefix: str) -> MutableMapping[Holder, bytes]:
        """Returns the digests that the replicas at, above and under a prefix have."""
        return ChainMap({}, *(v.digests for v in self if v.is_sealed and overlap(prefix, v.prefix)))

    def acquire(self, version: Version) -> Version:
        """Adds a user. The first must hold the lock, unless it alone can reach the holders."""
        if not version.users:
            version.mapped = self._ledger.retain_read_only(version.members.holders())
        with self._lock:
            if not version.users:
                self._by_prefix.setdefault(version.prefix, []).append(version)
            version.users += 1
        return version

    def release(self, version: Version) -> None:
        """Drops a user. After the last it lets the holders go, so hold no lock if you can."""
        with self._lock:
            version.users -= 1
            if version.users:
                return
            self._by_prefix[version.prefix].remove(version)
            if not self._by_prefix[version.prefix]:
                del self._by_prefix[version.prefix]
            leaves, version.members = list(version.members.leaves), Names()
            version.listing = None, {}
            version.deltas_to = None
            version.digests.clear()
        while leaves:  # One at a time, since Python frees all that a leaf has with it.
            self._ledger.release_read_only(list(filter(None, leaves.pop().holders)))

    def retain(self, version: Version) -> Version:
        """Adds a set's history as a user. The caller holds the lock."""
        version.is_retained = True
        return self.acquire(version)

    def hold(self, version: Version) -> None:
        """Adds a replica as a user, which seals the version."""
        self.acquire(version).is_sealed = True

    def unhold(self, version: Version) -> None:
        """Ends a replica's use. Aliases of its holders may then be written to, after a copy."""
        version.is_sealed = False
        self.release(version)

    def being_read(self, prefix: str) -> list[Version]:
        """Returns the versions around a prefix that have users besides history and a replica."""
        near = (version for version in self if overlap(prefix, version.prefix))
        return [x for x in near if x.users > x.is_retained + (x.is_sealed and x.revision > 0)]

    def detach(self, holder: Holder, copy: Holder) -> tuple[list[Leaf], list[Leaf]]:
        """Substitutes a copy in all versions but the replicas, whose names keep the holder."""
        return self.substitute({holder: copy}, (x for x in self if not (x.is_sealed and x.digests)))

    @contextmanager
    def releasing(self, version: Version) -> Iterator[Version]:
        """Ends a use of a version with the block."""
        try:
            yield version
        finally:
            self.release(version)

    def substitute(
        self, copies: Mapping[Holder, Holder], among: Iterable[Version]
    ) -> tuple[list[Leaf], list[Leaf]]:
        """Swaps holders for their copies. Returns the leaves that history has gained and lost.

        The caller holds the lock.
        """
        gained, lost = [], []
        for version in among:
            leaves = list(version.members.leaves)
            for at, old in enumerate(leaves):
                if copies.keys().isdisjoint(old.holders):
                    continue
                gone = [holder for holder in old.holders if holder and holder in copies]
                holders = [holder and copies.get(holder, holder) for holder in old.holders]
                new = [copies[holder] for holder in gone]
                leaves[at] = Leaf.of(old.names(), old.entries, holders, old.aliased.union(new))
                for holder in gone:
                    if digest := version.digests.pop(holder, None):
                        version.digests[copies[holder]] = digest
                self._ledger.retain_read_only(new)
                self._ledger.release_read_only(gone)
                if version.is_retained:
                    gained.append(leaves[at])
                    lost.append(old)
            if leaves != version.members.leaves:
                version.members = Names(leaves)
        return gained, lost
