"""Gives up the copies that a set can spare: when room is needed, or when a user says so."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tensord.errors import Conflict, NotFound, TensordError
from tensord_server.catalog.names import covers
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.replicas import Replica
from tensord_server.cluster.shards import Shard
from tensord_server.cluster.view import Record, View
from tensord_server.memory.holders import Holder
from tensord_server.store.resolver import Spare
from tensord_server.store.store import Store

_DROP_WAIT_S = 2.0
_REPORT_WAIT_S = 1.0  # A server that has just pulled a set may not have told etcd yet.
_RECOUNT_S = 0.2  # A request that waits for room asks far more often than etcd need be.


@dataclass(eq=False)
class Spares:
    _store: Store
    _mirror: Mirror
    _membership: Membership
    _marks: Marks
    _copies: Copies
    _counted: dict[str, tuple[float, bool]] = field(default_factory=dict)  # By the replica's id.

    def find(self, prefix: str) -> Iterator[Spare]:
        """Yields the selections and surplus replicas that nobody pins, longest unused first."""
        catalog, copies = self._store.catalog, self._copies
        found: list[tuple[Spare, Replica | None]] = [
            (
                Spare(
                    held.version.prefix,
                    list(held.version.members.holders()),
                    partial(copies.selections.drop, held),
                ),
                None,
            )
            for held in copies.selections.all()
            if covers(prefix, held.version.prefix)
        ]
        for at, replica in copies.replicas.bound().items():
            if covers(prefix, at) and not (
                self._store.is_spared(at) or copies.replicas.is_being_read(at)
            ):
                members = [
                    catalog.under(at),
                    replica.version.members,
                    *(x.members for x in catalog.older(at)),
                ]
                holders = [holder for some in members for holder in some.holders()]
                found.append((Spare(at, holders, partial(self._evict, replica)), replica))
        for spare, whole in sorted(found, key=lambda pair: _last_use(pair[0].holders)):
            if all(holder.is_idle for holder in spare.holders) and (
                not whole or self._is_surplus(whole)
            ):
                yield spare

    def drop_replica(self, prefix: str) -> None:
        """Gives up all that is here of a set. Of two servers that race, one may be refused."""
        deadline, copies = time.monotonic() + _REPORT_WAIT_S, self._copies
        while True:
            view = self._mirror.sync()
            if (newest := view.sets.get(prefix)) is None:
                raise NotFound(f"there is no cluster set {prefix!r}; see `tensord cluster`")
            replica = copies.replicas.bound_at(prefix)
            shards = [
                x for x in copies.shards.all() if x.record.prefix == prefix and not x.is_orphan
            ]
            shards = [x for x in shards if x.record.revision]
            selections = [x for x in copies.selections.all() if x.version.prefix == prefix]
            if not (replica or shards or selections):
                raise NotFound(f"this server has no copy of {prefix!r}")
            if not (replica or shards) or self._give_up(view, [newest], replica, shards):
                break
            if time.monotonic() >= deadline:
                others = self._marks.holders([newest])[0].without(self._membership.address)
                advice = "" if newest.shards else "read it on another server first, or "
                raise Conflict(
                    f"{prefix!r} must have {newest.replicas} replicas, and has {others.replicas} "
                    f"besides this one; {advice}delete it"
                )
            time.sleep(_RECOUNT_S / 4)
        for held in selections:
            copies.selections.drop(held)

    def _needed(self, replica: Replica, view: View) -> list[Record]:
        """Returns the versions that must have enough replicas elsewhere for this one to go."""
        newest = view.sets.get(replica.prefix)
        if newest is None or replica.is_orphan:
            return []
        return [
            newest,
            *(
                x
                for x in self._copies.replicas.retained(replica.prefix)
                if x.version != newest.version
            ),
        ]

    def _are_held_elsewhere(self, records: Sequence[Record], *, by_shards: bool) -> bool:
        """With `by_shards`, this server's shards do not count either."""
        own = self._membership.address
        found = self._marks.holders(records)
        return all(
            (x.without(own) if by_shards or not x.shards else x).state == "ok" for x in found
        )

    def _is_surplus(self, replica: Replica) -> bool:
        now = time.monotonic()
        self._counted = {id: one for id, one in self._counted.items() if now < one[0]}
        if replica.id not in self._counted:
            is_surplus = False
            with suppress(TensordError):
                needed = self._needed(replica, self._mirror.view)
                is_surplus = bool(needed) and self._are_held_elsewhere(needed, by_shards=False)
            self._counted[replica.id] = now + _RECOUNT_S, is_surplus
        return self._counted[replica.id][1]

    def _evict(self, replica: Replica) -> bool:
        def drop() -> None:
            with suppress(TensordError):
                if needed := self._needed(replica, view := self._mirror.sync()):
                    self._give_up(view, needed, replica, ())

        # It waits for the set's readers, and one of those may be the request that needs the room.
        thread = threading.Thread(target=drop, name="tensord-eviction", daemon=True)
        thread.start()
        thread.join(_DROP_WAIT_S)
        return replica.id not in self._copies.replicas.ids()

    def _give_up(
        self, view: View, needed: Sequence[Record], replica: Replica | None, shards: Sequence[Shard]
    ) -> bool:
        replicas = self._copies.replicas
        ids = [shard.id for shard in shards]
        if replica is not None:
            ids += {replica.id, *(one.version for one in replicas.retained(replica.prefix))}

        def retire() -> None:
            if replica is not None:
                replicas.retire(replica)
            for shard in shards:
                shard.is_leaving = True

        may = partial(self._are_held_elsewhere, needed, by_shards=bool(shards))
        if not self._marks.give_up(needed[0].prefix, view, ids, may, retire):
            return False
        for shard in shards:
            self._copies.shards.drop(shard)
        if replica is not None:  # This waits for its readers, which no report may do.
            replicas.discard(replica)
        return True


def _last_use(holders: Sequence[Holder]) -> int:
    return max((holder.used for holder in holders), default=0)
