"""Fills an empty store from a manifest and its packs. It reads the folder and changes nothing."""

import time
from contextlib import closing
from typing import NamedTuple

from tensord.errors import InvalidArgument, OutOfMemory
from tensord.sizes import format_size
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool
from tensord_server.memory.transfer import inlets
from tensord_server.store.catalog import Entry
from tensord_server.store.snapshots.folder import Folder
from tensord_server.store.snapshots.manifest import Manifest, on_view
from tensord_server.store.snapshots.packs import Extent, PackReader
from tensord_server.store.store import Store

_LARGE_BYTES = 1 << 20  # From this size on, a seek costs little beside the read.


class Restored(NamedTuple):
    extents: dict[Holder, Extent]
    same_at: int | None  # The store's revision, unless expiry has already changed something.


def restore(store: Store, folder: Folder, manifest: Manifest) -> Restored:
    catalog, contents, now = store.catalog, manifest.contents, time.monotonic()
    live = {n: e for n, e in contents.entries.items() if e.expires is None or e.expires >= now}
    sets = sum(record.expires is None or record.expires >= now for record in contents.sets.values())
    if len(live) + sets > catalog.max_tensors:
        raise OutOfMemory(
            f"cannot restore {folder.manifest}: it has {len(live) + sets} tensors and sets, and "
            f"the limit is {catalog.max_tensors}; raise --max-tensors"
        )
    _check_places(store.pool, folder, live)
    views = {name: view for name, view in manifest.views.items() if name in live}
    wanted = {view.holder: manifest.extents[view.holder] for view in views.values()}
    holders: dict[int, Holder] = {}
    try:
        _load(store.pool, folder, manifest, wanted, holders)
        for name, view in views.items():
            live[name].tensor = on_view(live[name].tensor, view, holders[view.holder])
        with catalog.lock:
            # What has expired goes in as blanks and out again, so its prefixes see the loss.
            catalog.restore(contents)
            revision = catalog.revision
            catalog.expire(now)
            same_at = revision if catalog.revision == revision else None
    finally:
        store.pool.ledger.recount((), holders.values())
    return Restored({holder: wanted[position] for position, holder in holders.items()}, same_at)


def _check_places(pool: Pool, folder: Folder, entries: dict[str, Entry]) -> None:
    for name, entry in entries.items():
        for place in (entry.tensor.place, entry.declared and entry.declared.place):
            if place and place not in pool.places:
                raise InvalidArgument(
                    f"cannot restore {folder.manifest}: {name!r} belongs on {place}, a place that "
                    f"this server lacks; add --place {place}=..."
                )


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
