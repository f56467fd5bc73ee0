"""Reads all that lies under a prefix, as it was at one revision.

One claim on very many holders would hold up every other call. So a set is read a slice at a
time, and only if a write in place gets in between is it read again under one claim.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from tensord_server.catalog import Entry, Frozen, Names
from tensord_server.catalog.names import check_prefix
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.pool import Scope
from tensord_server.store import versions
from tensord_server.store.reads import Reading, Readings
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Blank, Tensor
from tensord_server.untracked import untrack

SLICE_LEAVES = 8


def fetch_all(
    store: Store,
    owner: Owner,
    prefix: str,
    revision: int | None,
    known: Mapping[str, int],
    known_tags: Mapping[str, bytes],
    is_wanted: Wanted,
) -> Readings:
    """`known` has the caller's revision of each key, and `known_tags` its tag."""
    prefix, readings = check_prefix(prefix), Readings(store, owner)
    reader = partial(_SetReader, store, readings, prefix, known, known_tags)
    try:
        if revision is not None:
            with versions.frozen(store, prefix, revision, is_wanted) as version:
                reader().read_frozen(version)
            return readings
        with store.resolver.holding_under(prefix, is_wanted):
            if not reader().read_in_slices():
                readings.clear()
                reader().read_whole()
    except BaseException:
        readings.clear()
        raise
    return readings


@dataclass(slots=True)
class _SetReader:
    store: Store
    readings: Readings
    prefix: str
    known: Mapping[str, int]
    known_tags: Mapping[str, bytes]
    aliased: frozenset[Holder] = frozenset()
    first_on: dict[Holder, int] = field(default_factory=dict)

    def read_whole(self) -> None:
        with Scope(self.store.pool, overflow=True) as scope:
            entries = self.store.claim(scope, lambda: _entries(self._look()), unread=self._is_known)
            self._read(scope, entries)

    def read_frozen(self, version: Frozen) -> None:
        def look_up(start: int) -> dict[str, Entry]:
            part = Names(version.names.leaves[start : start + SLICE_LEAVES])
            self.aliased |= part.aliased()
            return _entries(part)

        self.readings.revision, self.readings.attrs = version.revision, version.attrs
        for start in range(0, len(version.names.leaves), SLICE_LEAVES):
            with Scope(self.store.pool, overflow=True) as scope:
                entries = self.store.claim(scope, partial(look_up, start), unread=self._is_known)
                self._read(scope, entries)

    def read_in_slices(self) -> bool:
        """False if a member has been written to since the moment that is being read."""
        store, catalog = self.store, self.store.catalog
        with catalog.keeping(self.prefix):
            with catalog.transaction():
                names, moment = self._look(), catalog.revision
            for part in names.parts(SLICE_LEAVES):
                entries = _entries(part)
                with Scope(store.pool, overflow=True) as scope:
                    store.claim(scope, entries.copy, unread=self._is_known)
                    if any(holder.revision > moment for holder in part.holders()):
                        return False
                    self._read(scope, entries)
            del names
        return True

    def _look(self) -> Names:
        readings = self.readings
        readings.revision, names, readings.attrs, _ = self.store.catalog.newest(self.prefix)
        self.aliased = names.aliased()
        return names

    def _is_known(self, name: str, entry: Entry) -> bool:
        key = name[len(self.prefix) + 1 :]
        if (tag := self.known_tags.get(key)) and tag == _tag(entry.tensor):
            return True
        # In this order, because the end of a mapping raises the revision first.
        is_mapped = entry.holder is not None and entry.holder.mappings
        return not is_mapped and self.known.get(key) == entry.revision

    def _read(self, scope: Scope, entries: Mapping[str, Entry]) -> None:
        items, wanted, start = self.readings.items, [], len(self.prefix) + 1
        knows_any = bool(self.known or self.known_tags)
        for name, entry in entries.items():
            tensor = entry.allocated(name)
            reading = Reading(tensor, name[start:], entry.revision)
            if tensor.holder.digest:
                reading.tag = _tag(tensor)
            items.append(reading)
            if knows_any and self._is_known(name, entry):
                continue
            if tensor.holder in self.aliased:
                twin = items[earlier := self.first_on.setdefault(tensor.holder, len(items) - 1)]
                is_same = (
                    twin.tensor.dtype is tensor.dtype and twin.tensor.geometry == tensor.geometry
                )
                if twin is not reading and is_same:
                    reading.same_as = earlier
                    continue
            wanted.append((reading, name))
        self.readings.read(scope, wanted)
        if done := len(items) - len(entries):  # There may be very many.
            _untrack_all(items[done:])


def _untrack_all(readings: list[Reading]) -> None:
    for reading in readings:
        for part in filter(None, (reading, reading.tensor, reading.pin)):
            untrack(part)


def _entries(names: Names) -> dict[str, Entry]:
    return dict(names.items())


def _tag(tensor: Tensor | Blank) -> bytes:
    """Stands for the value of a tensor whose bytes have a digest, and so never change."""
    if isinstance(tensor, Blank) or not (digest := tensor.holder.digest):
        return b""
    meta = f"{tensor.place} {tensor.dtype} {tensor.geometry[:]}".encode()
    return hashlib.blake2b(digest + meta, digest_size=16).digest()
