"""Fills an empty store from a manifest and its packs. It reads the folder and changes nothing."""

import hashlib
import time
from contextlib import closing
from typing import NamedTuple

from tensord.errors import InvalidArgument, OutOfMemory
from tensord.sizes import format_size
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool
from tensord_server.memory.transfer import inlets
from tensord_server.store.catalog import Attrs, Entry, SetRecord
from tensord_server.store.snapshots import manifest as manifests
from tensord_server.store.snapshots.folder import Folder
from tensord_server.store.snapshots.manifest import Manifest, on_view
from tensord_server.store.snapshots.packs import Extent, PackReader
from tensord_server.store.store import Store
from tensord_server.tensors.lod import Lod, charged

_LARGE_BYTES = 1 << 20  # From this size on, a seek costs little beside the read.


class Restored(NamedTuple):
    packs: dict[int, int]
    extents: dict[Holder, Extent]
    same_at: int | None  # The store's revision, unless something has changed already.


def restore(store: Store, folder: Folder) -> Restored:
    manifest = manifests.read(folder.manifest)
    catalog, contents, now = store.catalog, manifest.contents, time.monotonic()
    wanted = _check_fit(store, folder, manifest, now)
    holders: dict[int, Holder] = {}
    try:
        _load(store.pool, folder, manifest, wanted, holders)
        # Meta is counted last, and whatever it takes: the server that wrote it may not have.
        lods: dict[bytes, Lod] = {}  # Aliases share theirs again.
        for name, entry, view in manifest.tensors():
            if lod := entry.tensor.lod:
                key = hashlib.sha256(repr([len(level) for level in lod]).encode())
                for level in lod:
                    key.update(level.data)
                if key.digest() not in lods:
                    lods[key.digest()] = charged(store.pool, lod, force=True)
                entry.tensor.lod = lods[key.digest()]
            if view is not None and _is_live(entry, now):
                entry.tensor = on_view(entry.tensor, view, holders[view.holder])
            contents.entries[name] = entry
        for record in contents.sets.values():
            record.attrs = Attrs(record.attrs).charge(store.pool, force=True)
        with catalog.lock:
            # What has expired goes in as blanks and out again, so its prefixes see the loss.
            catalog.restore(contents)
            revision = catalog.revision
            catalog.expire(now)
            for position, holder in holders.items():
                if wanted[position].was_mapped:  # The mapping has ended, which counts as a write.
                    catalog.touch(holder)
            same_at = revision if catalog.revision == revision else None
    finally:
        store.pool.ledger.recount((), holders.values())
    extents = {holder: wanted[position] for position, holder in holders.items()}
    return Restored(manifest.packs, extents, same_at)


def _is_live(mortal: Entry | SetRecord, now: float) -> bool:
    return mortal.expires is None or mortal.expires >= now


def _check_fit(store: Store, folder: Folder, manifest: Manifest, now: float) -> dict[int, Extent]:
    """Refuses too many names, and a place that is missing. Returns the extents that are needed."""
    count = sum(_is_live(record, now) for record in manifest.contents.sets.values())
    wanted: dict[int, Extent] = {}
    places: dict[str, str] = {}  # Each with a name that belongs there.
    with manifests.well_formed(folder.manifest):
        for name, entry, view in manifest.tensors():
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
                pool.ledger.recount((holder,), ())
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
