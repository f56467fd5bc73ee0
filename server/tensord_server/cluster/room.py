"""Gives up a set's oldest versions on this server, when its next one does not fit beside them."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

from tensord_server.catalog import Version
from tensord_server.cluster.replicas import Replicas
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Scope
from tensord_server.store.store import Store

_RETRY_S = 0.05

log = logging.getLogger(__name__)


def shed(
    store: Store,
    replicas: Replicas,
    prefix: str,
    place: Place,
    reused: Collection[Holder],
    nbytes: int,
    may_drop_shown: Callable[[], bool],
    before_shown_goes: Callable[[], None],
) -> bool:
    """Drops as few versions as make room for the bytes, or none if all of them would not.

    The oldest go first. Returns whether anything was dropped.
    """
    catalog, deadline = store.catalog, time.monotonic() + place.room_wait_s
    while lack := Scope(store.pool, name=prefix).shortfall(place, nbytes):
        with catalog.transaction():
            own = [catalog.versions.find(prefix, at) for at in catalog.revisions(prefix)]
            read, older = catalog.versions.being_read(prefix), catalog.older(prefix)
        gains = _gains([version for version in own if version], read, reused)
        freed = 0
        for count, gain in enumerate(gains[: len(older) + may_drop_shown()], 1):
            if (freed := freed + gain) >= lack:
                log.info("dropping %d versions of %r to make room for its next", count, prefix)
                for version in older[::-1][:count]:
                    with catalog.transaction() as transaction:
                        transaction.forget(version)
                if count > len(older):
                    before_shown_goes()
                    replicas.drop_replaced(prefix)
                return catalog.older(prefix) != older or not catalog.version_at(prefix)
        if not own or time.monotonic() >= deadline:  # Until then, readers may let go.
            break
        time.sleep(_RETRY_S)
    return False


def _gains(own: list[Version], read: list[Version], reused: Collection[Holder]) -> list[int]:
    """Returns the bytes that each version's end frees, oldest first, once the older have gone."""
    staying, gains = {*reused, *(holder for one in read for holder in one.members.holders())}, []
    names = Counter(
        holder for one in own if not one.is_retained for holder in one.members.holders()
    )
    for holders in (set(one.members.holders()) for one in own):
        unnamed = (h for h in holders - staying if h.refs - h.read_only_refs <= names[h])
        gains.append(sum(holder.block.size for holder in unnamed if not holder.block.pins))
        staying |= holders
    return gains[::-1]
