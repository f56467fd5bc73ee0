"""Reads a version: all of it, parts of its members, or their meta.

One claim on very many holders would hold up every other call, so it claims a slice at a time.
"""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from tensord._common.dtypes import DType
from tensord.errors import InvalidArgument, NotFound
from tensord.limits import MAX_SET_MEMBERS
from tensord_server.catalog import Entry, Leaf, Names, Status, Version
from tensord_server.catalog.names import check_prefix
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import Scope
from tensord_server.store import copies
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import NOTHING, Index, Parts, Wanted
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.boxes import Box, enclosing
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.tensor import Blank, Tensor
from tensord_server.untracked import untrack

SLICE_LEAVES = 8
_SLICE_PARTS = 512


def open_version(
    store: Store,
    prefix: str,
    revision: int | None,
    is_wanted: Wanted,
    *,
    lasts: bool = True,
    stale: bool = False,
) -> Version:
    """Returns the newest version or the one at that revision, which the caller must release.

    One that `lasts` beyond a single read gets copies of the members that have live mappings.
    """
    catalog, prefix = store.catalog, check_prefix(prefix)
    is_here = revision in catalog.revisions(prefix) or (stale and is_held(store, prefix, revision))
    with NOTHING if is_here else store.resolver.holding_under(prefix, is_wanted):
        version = catalog.open(prefix, revision)
    try:
        if lasts:
            copies.detach_mapped(store, version)
    except BaseException:
        catalog.versions.release(version)
        raise
    return version


def is_held(store: Store, prefix: str, revision: int | None) -> bool:
    """Says whether a read of the newest version finds some version of a cluster set here whole."""
    above = store.catalog.shared_over(prefix) if revision is None else None
    return bool(above and store.catalog.version_at(above))


def read_all(
    readings: Readings,
    scope: Scope,
    prefix: str,
    revision: int | None,
    select: Parts | None,
    known: "Known",
    *,
    stale: bool = False,
) -> Version | None:
    """Reads a version or a selection from it. Returns the version for the scope, if it is whole."""
    store, prefix = readings.store, check_prefix(prefix)
    absent = None
    if not (stale and is_held(store, prefix, revision)):
        if select is not None and (stale or revision is not None):
            absent = store.resolver.select_held(scope, prefix, revision, select)
        absent = absent or store.resolver.select_absent(scope, prefix, revision, select)
    if absent is not None:
        WholeRead(readings, absent[0], known, absent[1]).run()
        return None
    version = open_version(store, prefix, revision, scope.is_wanted, lasts=False, stale=stale)
    scope.on_exit(partial(store.catalog.versions.release, version))
    WholeRead(readings, version, known, select).run()
    return version


def check_selection(select: Parts) -> Parts:
    """Refuses all but boxes of distinct keys, and returns those in order."""
    if len(select) > MAX_SET_MEMBERS:
        raise InvalidArgument(f"a selection is over the limit of {MAX_SET_MEMBERS} keys")
    for key, index in select:
        if not all(x is Ellipsis or (type(x) is slice and x.step in (None, 1)) for x in index):
            raise InvalidArgument(
                f"cannot select from {key!r:.200}: a box has only slices of step 1, and `...`"
            )
    ordered = sorted(select, key=itemgetter(0))
    for (key, _), (other, _) in itertools.pairwise(ordered):
        if key == other:
            raise InvalidArgument(f"the selection has {key!r:.200} twice")
    return ordered


def selected(version: Version, key: str, index: Index) -> tuple[Entry, Box]:
    """Returns a member and the box that a selection names, or refuses that."""
    try:
        if (entry := version.members.get(f"{version.prefix}/{key}")) is None:
            raise InvalidArgument(f"{version.label} has no such key")
        return entry, enclosing(entry.allocated(key).shape, index)[0]
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot select from {key!r:.200}: {error}") from None


def member(version: Version, key: str) -> Entry:
    if (entry := version.members.get(f"{version.prefix}/{key}")) is None:
        raise NotFound(f"{version.label} has no key {key!r:.200}; see its keys()")
    return entry


def listing(version: Version, after: str, count: int) -> list[Status]:
    """Returns the first `count` members whose names sort after `after`."""
    items = itertools.islice(version.members.between(after + "\0", None).items(), count)
    return [Status(name, entry, entry.revision) for name, entry in items]


@retry_after_compact
def read_parts(store: Store, owner: Owner, version: Version, parts: Parts) -> Readings:
    """Reads parts of members, each given as a key and an index."""

    def look_up(some: Parts) -> dict[str, Entry]:
        return {key: member(version, key) for key, _ in some}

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


class Known(NamedTuple):
    """What a caller has, by key."""

    revisions: Mapping[str, int]
    tags: Mapping[str, bytes]


@dataclass(slots=True)
class WholeRead:
    """Reads all of a version or of a selection from it, but for what the caller has."""

    readings: Readings
    version: Version
    known: Known
    select: Parts | None = None
    _leaves: Sequence[Leaf] = ()  # The last slice, with its entries.
    _entries: dict[str, Entry] = field(default_factory=dict)
    _aliased: frozenset[Holder] = frozenset()
    _first_on: dict[tuple[Holder, DType, Geometry], int] = field(default_factory=dict)

    def run(self) -> None:
        store, version = self.readings.store, self.version
        self.readings.revision, self.readings.attrs = version.revision, version.attrs
        self._aliased = version.members.aliased()
        for look_up in self._look_ups():
            with Scope(store.pool, overflow=True) as scope:
                look_up()  # Ahead of the catalog's lock.
                self._read(scope, store.claim(scope, look_up, unread=self._is_known))

    def _look_ups(self) -> list[Callable[[], dict[str, Entry]]]:
        if (select := self.select) is None:
            starts = range(0, len(self.version.members.leaves), SLICE_LEAVES)
            return [partial(self._slice, start) for start in starts]
        starts = range(0, len(select), _SLICE_PARTS)
        return [partial(self._boxes, select[at : at + _SLICE_PARTS]) for at in starts]

    def _boxes(self, some: Parts) -> dict[str, Entry]:
        entries = {}
        for key, index in some:
            entry, box = selected(self.version, key, index)
            if box.shape != (tensor := entry.allocated(key)).shape:
                view = tensor.viewed(geometry.index(tensor.geometry, index))
                entry = Entry(view, None, entry.binding)
            entries[f"{self.version.prefix}/{key}"] = entry
        return entries

    def _slice(self, start: int) -> dict[str, Entry]:
        if (leaves := self.version.members.leaves[start : start + SLICE_LEAVES]) != self._leaves:
            self._leaves, self._entries = leaves, dict(Names(leaves).items())
            if not (aliased := Names(leaves).aliased()) <= self._aliased:  # A write made a copy.
                self._aliased |= aliased
        return self._entries

    def _is_known(self, name: str, entry: Entry) -> bool:
        key = name[len(self.version.prefix) + 1 :]
        if (tag := self.known.tags.get(key)) and tag == self._tag(entry.tensor):
            return True
        # In this order, because the end of a mapping raises the revision first.
        is_mapped = entry.holder is not None and entry.holder.mappings
        return not is_mapped and self.known.revisions.get(key) == entry.revision

    def _read(self, scope: Scope, entries: Mapping[str, Entry]) -> None:
        items, wanted, start = self.readings.items, [], len(self.version.prefix) + 1
        knows_any, has_tags = any(self.known), bool(self.version.digests)
        for name, entry in entries.items():
            tensor = entry.allocated(name)
            items.append(reading := Reading(tensor, name[start:], entry.revision))
            if has_tags:
                reading.tag = self._tag(tensor)
            if knows_any and self._is_known(name, entry):
                continue
            if tensor.holder in self._aliased:
                view = tensor.holder, tensor.dtype, tensor.geometry
                if (earlier := self._first_on.setdefault(view, len(items) - 1)) < len(items) - 1:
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
