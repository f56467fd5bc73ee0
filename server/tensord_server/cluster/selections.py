"""This server's selections: boxes of versions that it has pulled for its readers. They are a cache.

One that is *followed* gets each later version unasked. That is so for a `select=`, and for any
other that has been read in two versions.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensord_server.catalog import Version
from tensord_server.cluster.manifests import Description
from tensord_server.cluster.orders import Order, Piece, Spot
from tensord_server.cluster.view import View
from tensord_server.store.store import Store
from tensord_server.tensors.boxes import Box

IDLE_S = 600.0  # One that nobody has read or pinned for so long is dropped.
_GRACE_S = 2.0  # For the reader that has asked for it to take it.
_MAX_COUNT = 4096


@dataclass(slots=True, eq=False)
class Held:
    order: Order
    version: Version  # It has no revision, or the catalog would take it for all of the version.
    description: Description
    spots: dict[Piece, Spot]
    nbytes: int
    is_followed: bool = False
    is_awaited: bool = False  # A reader has yet to take it.
    used_at: float = field(default_factory=time.monotonic)

    def locate(self, piece: Piece) -> Spot | None:
        """Finds one of its own pieces, or a part of one."""
        if found := self.spots.get(piece):
            return found
        for own, (key, box) in self.spots.items():
            if own.tile == piece.tile and own.box.intersection(piece.box) == piece.box:
                start = map(int.__add__, box.start, piece.box.inside(own.box).start)
                return Spot(key, Box(tuple(start), piece.box.shape))
        return None

    @property
    def is_pinned(self) -> bool:
        return any(holder.block.pins for holder in self.version.members.holders())


class Selections:
    def __init__(self, store: Store) -> None:
        self._catalog = store.catalog
        self._lock = threading.Lock()
        self._held: dict[str, Held] = {}  # By id, the least recently used first.
        self._series: dict[object, list[Held]] = {}
        self._names = 0

    def all(self) -> list[Held]:
        with self._lock:
            return list(self._held.values())

    def __contains__(self, id: str) -> bool:
        return id in self._held

    def __len__(self) -> int:
        return len(self._held)

    @contextmanager
    def using(
        self, id: str, *, is_read: bool = False, follow: bool = False
    ) -> Iterator[Held | None]:
        """Uses a selection for the block, if it is here."""
        with self._lock:
            if (held := self._held.get(id)) is not None:
                self._catalog.versions.acquire(held.version)
                if is_read:
                    self._held[id] = self._held.pop(id)
                    held.used_at, held.is_awaited = time.monotonic(), False
                    held.is_followed |= follow
        if held is None:
            yield None
        else:
            with self._catalog.versions.releasing(held.version):
                yield held

    def like(self, order: Order) -> list[str]:
        """Returns the ids of the same selection from the set's other versions, newest first."""
        with self._lock:
            found = sorted(
                self._series.get(order.series, ()), key=lambda x: -x.order.record.revision
            )
            return [held.order.id for held in found]

    def add(self, held: Held, view: View) -> None:
        """Keeps a selection, whose sealed version the caller uses. The newest replaces the rest."""
        record = held.order.record
        with self._lock:
            self._catalog.versions.hold(held.version)
            others = self._series.get(held.order.series, [])
            earlier = [x for x in others if x.order.record.revision < record.revision]
            if earlier and view.is_newest(record.prefix, record.version):
                held.is_followed = True
            elif any(x.is_followed for x in earlier):
                held.is_followed = record.revision >= max(x.order.record.revision for x in others)
            if earlier and not held.is_awaited:
                held.used_at = max(x.used_at for x in earlier)
            self._held[held.order.id] = held
            self._series[held.order.series] = [*others, held]
            self._names += len(held.version.members)
            for old in earlier if held.is_followed else ():
                old.is_followed = False
                if not old.is_awaited:
                    self._drop(old)
            while len(self._held) > _MAX_COUNT or self._names > self._catalog.max_tensors:
                if (oldest := next(iter(self._held.values()))) is held:
                    break
                self._drop(oldest)

    def drop(self, held: Held) -> bool:
        with self._lock:
            if is_held := self._held.get(held.order.id) is held:
                self._drop(held)
            return is_held

    def settle(self, view: View) -> None:
        """Drops those that are idle, or that can be neither read nor the base of a delta."""
        now = time.monotonic()
        with self._lock:
            for held in list(self._held.values()):
                record, idle_s = held.order.record, now - held.used_at
                if idle_s > IDLE_S and held.is_pinned:
                    held.used_at, idle_s = now, 0
                newest = view.sets.get(record.prefix)
                is_base = newest and (
                    newest.base == record.version
                    or (held.is_followed and record.revision >= newest.since)
                )
                is_useful = is_base or view.find(record.prefix, record.version)
                if idle_s > IDLE_S or not (is_useful or (held.is_awaited and idle_s < _GRACE_S)):
                    self._drop(held)

    def _drop(self, held: Held) -> None:
        del self._held[held.order.id]
        self._series[series := held.order.series].remove(held)
        if not self._series[series]:
            del self._series[series]
        self._names -= len(held.version.members)
        self._catalog.versions.unhold(held.version)
