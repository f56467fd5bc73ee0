"""What versions and drafts hold of a place. The place itself knows only blocks and pins."""

import time
from collections.abc import Iterable
from dataclasses import replace

from tensord.results import PinInfo, PlaceStats
from tensord_server.catalog import Frozen
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import Place
from tensord_server.store.store import Store

_HISTORY = Owner(0, "history")


def place_stats(store: Store, place: Place) -> PlaceStats:
    """It visits every member of the older versions and of the drafts."""
    history_bytes, seen = 0, set[Holder]()
    for version in store.catalog.older():
        for leaf in version.names.leaves:
            own = {h for h in leaf.holders if h and h.is_history and h not in seen}
            history_bytes += _bytes_in(place, own)
            seen.update(holder for holder in own if holder.frozen > 1)
    draft_bytes = sum(_bytes_in(place, draft.holders()) for draft in store.drafts)
    index_bytes = store.index.nbytes if store.index and place.name == "cpu" else 0
    return replace(
        place.stats(), history_bytes=history_bytes, draft_bytes=draft_bytes, index_bytes=index_bytes
    )


def version_pins(store: Store, place: Place) -> list[PinInfo]:
    """One for each older version, and for each reader that has a version open."""
    users = [(_HISTORY, version) for version in store.catalog.older()]
    users += ((lease.owner, version) for lease, version in store.leases.with_subjects(Frozen))
    sizes = {v: _bytes_in(place, v.names.distinct_holders()) for v in {v for _, v in users}}
    return [
        PinInfo(
            *(owner.pid, owner.process, version.label, sizes[version]),
            age_seconds=time.monotonic() - version.since,
            mutable=False,
            deleted=not version.is_retained and all(h.is_history for h in version.names.holders()),
        )
        for owner, version in users
        if sizes[version]
    ]


def _bytes_in(place: Place, holders: Iterable[Holder]) -> int:
    allocator = place.allocator
    return sum([holder.block.size for holder in holders if holder.block.allocator is allocator])
