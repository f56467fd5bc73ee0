"""Fills an empty store from a manifest and its packs. It reads the folder and changes nothing."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import msgspec

from tensord._common.sizes import format_size
from tensord.errors import OutOfMemory
from tensord_server.catalog import Contents
from tensord_server.memory.holder_map import HolderMap
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool
from tensord_server.memory.transfer import inlets
from tensord_server.persistence.loading import Loader
from tensord_server.persistence.replay import State
from tensord_server.persistence.snapshots.folder import Folder
from tensord_server.persistence.snapshots.manifest import Manifest
from tensord_server.persistence.snapshots.packs import Extent, PackReader
from tensord_server.store.store import Store

_LARGE_BYTES = 1 << 20  # From this size on, a seek costs little beside the read.


class Restored(NamedTuple):
    packs: dict[int, int]
    extents: HolderMap[Extent]
    same_at: int | None  # The store's revision, unless something has changed already.


def restore(store: Store, folder: Folder, manifest: Manifest) -> Restored:
    catalog, state, extents = store.catalog, manifest.state(), HolderMap[Extent]()
    with loaded(store, folder, manifest, state) as (contents, holders):
        with catalog.transaction() as transaction:
            revision = transaction.restore(contents)
        catalog.expire(time.monotonic())
        for slot, holder in holders.items():
            extents[holder] = manifest.extents[slot - 1]
        mapped = {slot for slot, holder in holders.items() if extents[holder].was_mapped}
        for slot, name in {slot: name for name, _, slot in state.rows if slot in mapped}.items():
            with catalog.transaction() as transaction:  # The end of a mapping counts as a write.
                transaction.touch(holders[slot], name)
        return Restored(manifest.packs, extents, revision if catalog.revision == revision else None)


@contextmanager
def loaded(
    store: Store, folder: Folder, manifest: Manifest, state: State
) -> Iterator[tuple[Contents, dict[int, Holder]]]:
    """Reads the bytes of a manifest's state into new holders, which live until the block ends."""
    expired = _take_expired(state)
    wanted = {slot: manifest.extents[slot - 1] for _, form, slot in state.all_rows() if form.view}
    needed = {extent.place: slot for slot, extent in wanted.items()}
    state.check_fit(
        f"cannot restore {folder.manifest}",
        store.pool.places,
        needed,
        store.catalog.max_tensors + expired,
    )
    holders: dict[int, Holder] = {}
    try:
        _load(store.pool, folder, manifest, wanted, holders)
        yield Loader(store.pool, state, holders).contents(manifest.revision), holders
    finally:
        store.pool.ledger.release(holders.values())


def saved_extents(store: Store, manifest: Manifest) -> HolderMap[Extent]:
    """Returns the holders whose bytes the snapshot has, for a store filled in another way."""
    extents = HolderMap[Extent]()
    for name, form, slot in manifest.state().rows:
        entry = store.catalog.find(name)
        if form.view and entry and entry.holder and entry.binding.revision == form.revision:
            extents[entry.holder] = manifest.extents[slot - 1]  # It has its own revision.
    return extents


def _take_expired(state: State) -> int:
    """Makes blanks of what has expired, and returns their count. Its prefixes see the removal."""
    now = time.time()
    gone = [prefix for prefix, found in state.sets.items() if (found.expires or now) < now]
    for prefix in gone:
        state.history.pop(prefix, None)
    forms = [form for _, form, _ in state.rows if (form.expires or now) < now]
    for form in forms:
        form.view, form.declared, form.meta = (
            None,
            None,
            msgspec.structs.replace(form.meta, place=""),
        )
    return len(gone) + len(forms)


def _load(
    pool: Pool,
    folder: Folder,
    manifest: Manifest,
    wanted: dict[int, Extent],
    holders: dict[int, Holder],
) -> None:
    """Adds to `holders` one for each extent, with a reference that the caller must drop."""

    def turn(slot: int) -> tuple[bool, int, int, int]:
        """Puts holders with the least choice of room first, and small ones as in the files."""
        pack, offset, nbytes, _, place, *_ = wanted[slot]
        on_disk = place == "disk" or slot - 1 in manifest.spilled
        return not on_disk, -nbytes if nbytes >= _LARGE_BYTES else 0, pack, offset

    with closing(PackReader(folder)) as reader:
        reader.check_sizes(manifest.packs)
        for slot in sorted(wanted, key=turn):
            extent = wanted[slot]
            try:
                holder = _landing(pool, extent, slot - 1 in manifest.spilled).allocate(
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
                holder.place, holder.revision = pool.places[extent.place].name, extent.revision
                pool.ledger.retain((holder,))
                holders[slot] = holder
            finally:
                pool.ledger.unclaim((), (holder,))


def _landing(pool: Pool, extent: Extent, was_spilled: bool) -> Place:
    """Returns the place where a holder was, so that the capacities suffice, or else the disk."""
    home, disk = pool.places[extent.place], pool.places.get("disk")
    if disk is None or not 0 < disk.allocator.aligned(extent.nbytes) <= disk.free_bytes:
        return home
    is_full = home.allocator.allocated_bytes + extent.nbytes > home.guaranteed_bytes
    return disk if was_spilled or is_full else home
