"""Reads a version: all of it, parts of its members, or their meta.

One claim on very many holders would hold up every other call, so it claims a slice at a time.
"""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tensord.errors import NotFound
from tensord_server.catalog import Entry, Leaf, Names, Status, Version
from tensord_server.catalog.names import check_prefix
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import Scope
from tensord_server.store import copies
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import NOTHING, Wanted
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.geometry import BasicIndex
from tensord_server.tensors.tensor import Blank, Tensor
from tensord_server.untracked import untrack

SLICE_LEAVES = 8
_SLICE_PARTS = 512


def open_version(
    store: Store, prefix: str, revision: int | None, is_wanted: Wanted, *, lasts: bool = True
) -> Version:
    """Returns the newest version or the one at that revision, which the caller must release.

    One that `lasts` beyond a single read gets copies of the members that have live mappings.
    """
    catalog, prefix = store.catalog, check_prefix(prefix)
    is_here = revision in catalog.revisions(prefix)
    with NOTHING if is_here else store.resolver.holding_under(prefix, is_wanted):
        version = catalog.open(prefix, revision)
    try:
        if lasts:
            copies.detach_mapped(store, version)
    except BaseException:
        catalog.versions.release(version)
        raise
    return version


def listing(version: Version, after: str, count: int) -> list[Status]:
    """Returns the first `count` members whose names sort after `after`."""
    items = itertools.islice(version.members.between(after + "\0", None).items(), count)
    return [Status(name, entry, entry.revision) for name, entry in items]


@retry_after_compact
def read_parts(
    store: Store, owner: Owner, version: Version, parts: Sequence[tuple[str, Sequence[BasicIndex]]]
) -> Readings:
    """Reads parts of members, each given as a key and an index."""

    def look_up(some: Sequence[tuple[str, object]]) -> dict[str, Entry]:
        entries = {}
        for key, _ in some:
            if (entry := version.members.get(f"{version.prefix}/{key}")) is None:
                raise NotFound(f"{version.label} has no key {key!r:.200}; see its keys()")
            entries[key] = entry
        return entries

    with Readings(store, owner).filling() as readings:
        for some in (parts[at : at + _SLICE_PARTS] for at in range(0, len(parts), _SLICE_PARTS)):
            with Scope(store.pool, overflow=True) as scope:
                entries, wanted = store.claim(scope, partial(look_up, some)), []
                for key, index in some:
                    tensor = entries[key].allocated(name := f"{version.prefix}/{key}")
                    if index:
                        tensor = tensor.viewed(geometry.index(tensor.geometry, index))
                    wanted.append((Reading(tensor, key, entries[key].revision), name))
                readings.items += [reading for reading, _ in wanted]
                readings.read(scope, wanted)
    return readings


@dataclass(slots=True)
class WholeRead:
    """Reads all of a version but what the caller has, by each key's revision or by its tag."""

    readings: Readings
    version: Version
    known: Mapping[str, int]
    known_tags: Mapping[str, bytes]
    _leaves: Sequence[Leaf] = ()  # The last slice, with its entries.
    _entries: dict[str, Entry] = field(default_factory=dict)
    _aliased: frozenset[Holder] = frozenset()
    _first_on: dict[Holder, int] = field(default_factory=dict)

    def run(self) -> None:
        store, version = self.readings.store, self.version
        self.readings.revision, self.readings.attrs = version.revision, version.attrs
        self._aliased = version.members.aliased()
        for start in range(0, len(version.members.leaves), SLICE_LEAVES):
            with Scope(store.pool, overflow=True) as scope:
                self._slice(start)  # Ahead of the catalog's lock.
                entries = store.claim(scope, partial(self._slice, start), unread=self._is_known)
                self._read(scope, entries)

    def _slice(self, start: int) -> dict[str, Entry]:
        if (leaves := self.version.members.leaves[start : start + SLICE_LEAVES]) != self._leaves:
            self._leaves, self._entries = leaves, dict(Names(leaves).items())
            if not (aliased := Names(leaves).aliased()) <= self._aliased:  # A write made a copy.
                self._aliased |= aliased
        return self._entries

    def _is_known(self, name: str, entry: Entry) -> bool:
        key = name[len(self.version.prefix) + 1 :]
        if (tag := self.known_tags.get(key)) and tag == self._tag(entry.tensor):
            return True
        # In this order, because the end of a mapping raises the revision first.
        is_mapped = entry.holder is not None and entry.holder.mappings
        return not is_mapped and self.known.get(key) == entry.revision

    def _read(self, scope: Scope, entries: Mapping[str, Entry]) -> None:
        items, wanted, start = self.readings.items, [], len(self.version.prefix) + 1
        knows_any, has_tags = bool(self.known or self.known_tags), bool(self.version.digests)
        for name, entry in entries.items():
            tensor = entry.allocated(name)
            items.append(reading := Reading(tensor, name[start:], entry.revision))
            if has_tags:
                reading.tag = self._tag(tensor)
            if knows_any and self._is_known(name, entry):
                continue
            if tensor.holder in self._aliased:
                twin = items[earlier := self._first_on.setdefault(tensor.holder, len(items) - 1)]
                is_same = (
                    twin.tensor.dtype is tensor.dtype and twin.tensor.geometry == tensor.geometry
                )
                if twin is not reading and is_same:
                    reading.same_as = earlier
                    continue
            wanted.append((reading, name))
        self.readings.read(scope, wanted)
        if done := len(items) - len(entries):  # There may be very many.
            for reading in items[done:]:
                for part in filter(None, (reading, reading.tensor, reading.pin)):
                    untrack(part)

    def _tag(self, tensor: Tensor | Blank) -> bytes:
        """Returns what stands for a tensor's value on every server, if it has a digest."""
        if isinstance(tensor, Blank) or not (digest := self.version.digests.get(tensor.holder)):
            return b""
        meta = f"{tensor.place} {tensor.dtype} {tensor.geometry[:]}".encode()
        return hashlib.blake2b(digest + meta, digest_size=16).digest()
