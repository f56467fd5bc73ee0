"""Gives up a set's oldest versions on this server, when its next one does not fit beside them."""

import logging
import time
from collections.abc import Collection, Sequence

from tensord_server.catalog import Version
from tensord_server.cluster.replicas import Replicas
from tensord_server.cluster.view import Record
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Scope
from tensord_server.store.store import Store

_RETRY_S = 0.05

log = logging.getLogger(__name__)


def shed(
    store: Store,
    replicas: Replicas,
    record: Record,
    place: Place,
    reused: Collection[Holder],
    nbytes: int,
) -> bool:
    """Drops as few versions as make room for the bytes, or none if all of them would not.

    The shown version goes last, and never for a draft. Returns whether anything was dropped.
    """
    catalog, prefix = store.catalog, record.prefix
    deadline = time.monotonic() + place.room_wait_s
    while lack := Scope(store.pool, name=prefix).shortfall(place, nbytes):
        with catalog.transaction():
            older = catalog.older(prefix)
            shown = catalog.under(prefix) if catalog.version_at(prefix) else None
        gains = _gains(older, set(shown.holders()) if shown else set(), reused)
        freed = 0
        for count, gain in enumerate(gains[: len(older) + bool(record.revision)], 1):
            if (freed := freed + gain) >= lack:
                log.info("dropping %d versions of %r to make room for its next", count, prefix)
                for version in older[::-1][:count]:
                    with catalog.transaction() as transaction:
                        transaction.forget(version)
                if count > len(older):
                    replicas.drop_replaced(prefix)
                return catalog.older(prefix) != older or not catalog.version_at(prefix)
        if shown is None or time.monotonic() >= deadline:  # Until then, readers may let go.
            break
        time.sleep(_RETRY_S)
    return False


def _gains(older: Sequence[Version], shown: set[Holder], reused: Collection[Holder]) -> list[int]:
    """Returns the bytes that each version's end frees, oldest first, once the older have gone."""
    staying, gains = set(reused), []
    staying.update(holder for one in older if one.users > 1 for holder in one.members.holders())
    for holders in (shown, *(set(one.members.holders()) for one in older)):
        gains.append(sum(h.block.size for h in holders - staying if not h.block.pins))
        staying |= holders
    return gains[::-1]
