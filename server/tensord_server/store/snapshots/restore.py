"""Fills an empty store from a manifest and its packs. It reads the folder and changes nothing."""

import hashlib
import itertools
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.catalog import Attrs, Contents, Entry, Names, Retained, SetRecord
from tensord_server.catalog.names import sort_order
from tensord_server.memory.holder_map import HolderMap
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool
from tensord_server.memory.transfer import inlets
from tensord_server.store.snapshots import manifest as manifests
from tensord_server.store.snapshots.folder import Folder
from tensord_server.store.snapshots.manifest import Manifest, on_view
from tensord_server.store.snapshots.packs import Extent, PackReader
from tensord_server.store.store import Store
from tensord_server.tensors.lod import Lod, charged

_LARGE_BYTES = 1 << 20  # From this size on, a seek costs little beside the read.


class Restored(NamedTuple):
    packs: dict[int, int]
    extents: HolderMap[Extent]
    same_at: int | None  # The store's revision, unless something has changed already.


class Loaded(NamedTuple):
    contents: Contents
    extents: HolderMap[Extent]
    mapped: dict[Holder, str]  # A name for each holder that was mapped.


def restore(store: Store, folder: Folder, manifest: Manifest) -> Restored:
    catalog, now = store.catalog, time.monotonic()
    with loaded(store, folder, manifest, now) as (contents, extents, mapped):
        # What has expired goes in as blanks and out again, so that its prefixes see the removal.
        revision = catalog.restore(contents)
        catalog.expire(now)
        for holder, name in mapped.items():  # The mapping has ended, which counts as a write.
            with catalog.transaction() as transaction:
                transaction.touch(holder, name)
        return Restored(manifest.packs, extents, revision if catalog.revision == revision else None)


@contextmanager
def loaded(store: Store, folder: Folder, manifest: Manifest, now: float) -> Iterator[Loaded]:
    """Reads the bytes into new holders, which live until the block ends."""
    contents, wanted = manifest.contents, _check_fit(store, folder, manifest, now)
    holders: dict[int, Holder] = {}
    try:
        _load(store.pool, folder, manifest, wanted, holders)
        # Meta is counted last, and whatever it takes: the server that wrote it may not have.
        # A rollback may make an older version's holder an alias of a name that has it now.
        in_history: set[Holder] = set()
        for at, (prefix, saved) in _live_history(manifest, now):
            names, _ = _names(store.pool, manifest, at, holders, now, set())
            older = saved._replace(
                names=names, attrs=Attrs(saved.attrs).charge(store.pool, force=True)
            )
            contents.history.setdefault(prefix, []).append(older)
            in_history.update(names.holders())
        contents.names, mapped = _names(store.pool, manifest, None, holders, now, in_history)
        for prefix, record in contents.sets.items():
            attrs = Attrs(record.attrs).charge(store.pool, force=True)
            contents.sets[prefix] = record._replace(attrs=attrs)
        extents = HolderMap[Extent]()
        for position, holder in holders.items():
            extents[holder] = wanted[position]
        yield Loaded(contents, extents, mapped)
    finally:
        store.pool.ledger.release(holders.values())


def saved_extents(store: Store, manifest: Manifest) -> HolderMap[Extent]:
    """For a store that was filled in another way: the holders whose bytes the snapshot has."""
    extents = HolderMap[Extent]()
    for name, saved, view in manifest.tensors():
        entry = store.catalog.find(name)
        if view and entry and entry.holder and entry.binding.revision == saved.binding.revision:
            extents[entry.holder] = manifest.extents[view.holder]  # It has its own revision.
    return extents


def _names(
    pool: Pool,
    manifest: Manifest,
    version: int | None,
    holders: dict[int, Holder],
    now: float,
    aliased: set[Holder],
) -> tuple[Names, dict[Holder, str]]:
    """The names on their holders, and a name for each holder that was mapped."""
    names: list[str] = []
    entries: list[Entry] = []
    placed: list[Holder | None] = []
    lods: dict[bytes, Lod] = {}  # Aliases share theirs again.
    seen, mapped = bytearray(len(manifest.extents)), {}
    for name, entry, view in manifest.tensors(version):
        if lod := entry.tensor.lod:
            key = hashlib.sha256(repr([len(level) for level in lod]).encode())
            for level in lod:
                key.update(level.data)
            if key.digest() not in lods:
                lods[key.digest()] = charged(pool, lod, force=True)
            entry.tensor.lod = lods[key.digest()]
        holder = None
        if view is not None and _is_live(entry, now):
            holder = holders[view.holder]
            if entry.holder is None:
                entry.tensor = on_view(entry.tensor, view, holder)
            if seen[view.holder]:
                aliased.add(holder)
            seen[view.holder] = True
            if manifest.extents[view.holder].was_mapped:
                mapped[holder] = name
        names.append(name)
        entries.append(entry.untracked())
        placed.append(holder)
    rows = ((names[at], entries[at], placed[at]) for at in sort_order(names))
    return Names.of(rows, aliased), mapped


def _live_history(manifest: Manifest, now: float) -> list[tuple[int, tuple[str, Retained]]]:
    """The older versions of the sets that have not expired, each with its position."""
    sets = manifest.contents.sets
    older = enumerate(manifest.older)
    return [(at, one) for at, one in older if one[0] in sets and _is_live(sets[one[0]], now)]


def _is_live(mortal: Entry | SetRecord, now: float) -> bool:
    return mortal.expires is None or mortal.expires >= now


def _check_fit(store: Store, folder: Folder, manifest: Manifest, now: float) -> dict[int, Extent]:
    """Refuses too many names, and a place that is missing. Returns the extents that are needed."""
    count = sum(_is_live(record, now) for record in manifest.contents.sets.values())
    wanted: dict[int, Extent] = {}
    places: dict[str, str] = {}  # Each with a name that belongs there.
    with manifests.well_formed(folder.manifest):
        versions = [None, *(at for at, _ in _live_history(manifest, now))]
        for name, entry, view in itertools.chain(*map(manifest.tensors, versions)):
            if _is_live(entry, now):
                count += 1
                for meta in filter(None, (entry.tensor, entry.declared)):
                    places.setdefault(meta.place, name)
                if view is not None:
                    wanted[view.holder] = manifest.extents[view.holder]
    if count > store.catalog.max_tensors:
        raise OutOfMemory(
            f"cannot restore {folder.manifest}: it has {count} tensors and sets, and "
            f"the limit is {store.catalog.max_tensors}; raise --max-tensors"
        )
    for place, name in places.items():
        if place and place not in store.pool.places:
            raise InvalidArgument(
                f"cannot restore {folder.manifest}: {name!r} belongs on {place}, a place that "
                f"this server lacks; add --place {place}=..."
            )
    return wanted


def _load(
    pool: Pool,
    folder: Folder,
    manifest: Manifest,
    wanted: dict[int, Extent],
    holders: dict[int, Holder],
) -> None:
    """Adds to `holders` one for each extent, with a reference that the caller must drop."""

    def turn(position: int) -> tuple[bool, int, int, int]:
        """Those with the least choice of room go first, and small ones in the files' order."""
        pack, offset, nbytes, _, place, *_ = wanted[position]
        on_disk = place == "disk" or position in manifest.spilled
        return not on_disk, -nbytes if nbytes >= _LARGE_BYTES else 0, pack, offset

    with closing(PackReader(folder)) as reader:
        reader.check_sizes(manifest.packs)
        for position in sorted(wanted, key=turn):
            extent = wanted[position]
            try:
                holder = _landing(pool, extent, position in manifest.spilled).allocate(
                    extent.nbytes
                )
            except OutOfMemory as error:
                total = sum(e.nbytes for e in wanted.values() if e.place == extent.place)
                raise OutOfMemory(
                    f"cannot restore {folder.manifest}: its {format_size(total)} on "
                    f"{extent.place} no longer fit: {error}"
                ) from None
            try:
                reader.read(extent, inlets((holder,)))
                holder.place, holder.revision = extent.place, extent.revision
                pool.ledger.retain((holder,))
                holders[position] = holder
            finally:
                pool.ledger.unclaim((), (holder,))


def _landing(pool: Pool, extent: Extent, was_spilled: bool) -> Place:
    """Where it was, so the same capacities always suffice; but the disk rather than a full home."""
    home, disk = pool.places[extent.place], pool.places.get("disk")
    if disk is None or not 0 < disk.allocator.aligned(extent.nbytes) <= disk.free_bytes:
        return home
    is_full = home.allocator.allocated_bytes + extent.nbytes > home.sure_bytes
    return disk if was_spilled or is_full else home
