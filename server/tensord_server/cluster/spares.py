"""Gives up the copies that a set can spare: when room is needed, or when a user says so."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice

from tensord.errors import Conflict, NotFound, TensordError
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.catalog.names import covers
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.replicas import Replica
from tensord_server.cluster.shards import Shard
from tensord_server.cluster.view import Record, View
from tensord_server.memory.holders import Holder
from tensord_server.store.resolver import Spare
from tensord_server.store.store import Store

_DROP_WAIT_S = 2.0
_REPORT_WAIT_S = 1.0  # A server that has just pulled a set may not have told etcd yet.
_CONFIRM_S, _MAX_SILENT = 0.5, 2
_RECOUNT_S = 0.2  # A request that waits for room asks far more often than etcd need be.


@dataclass(eq=False)
class Spares:
    _store: Store
    _mirror: Mirror
    _peers: Peers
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
            if covers(prefix, held.version.prefix) and held.version.users == 1
        ]
        found += (
            (
                Spare(
                    version.prefix,
                    list(version.members.holders()),
                    partial(copies.replicas.close, id),
                ),
                None,
            )
            for id, version in copies.replicas.opened_caches().items()
            if covers(prefix, version.prefix) and version.users == 1
        )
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
            has_any, shards = (
                bool(shards),
                [  # That of an older version stays, unless that version can spare it too.
                    x
                    for x in shards
                    if x.record.content == newest.content
                    or (x.record.revision and self._is_spare([x.record], by_shards=True))
                ],
            )
            selections = [x for x in copies.selections.all() if x.version.prefix == prefix]
            if not (replica or shards or selections):
                if has_any:
                    raise Conflict(
                        f"older versions of {prefix!r} need the shards that this server has"
                    )
                raise NotFound(f"this server has no copy of {prefix!r}")
            if not (replica or shards) or self._give_up(view, [newest], replica, shards):
                break
            if time.monotonic() >= deadline:
                others = self._marks.holders([newest])[0].without(self._peers.address)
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

    def _is_spare(self, records: Sequence[Record], *, by_shards: bool, ask: bool = True) -> bool:
        """Says whether versions have enough replicas without this server's.

        With `by_shards`, its shards do not count either. Marks outlive a dead server by a lease, so
        with `ask` only the servers that answer count.
        """
        needs: list[tuple[str, int, list[str]]] = []  # A copy's id, its replicas, and its holders.
        for found in self._marks.holders(records):
            found = found.without(self._peers.address) if by_shards or not found.shards else found
            each = enumerate(found.shards) if found.shards else [(None, found.whole)]
            needs += ((Order(found.record, n).id, found.record.replicas, list(x)) for n, x in each)
        if not ask or any(len(having) < count for _, count, having in needs):
            return all(len(having) >= count for _, count, having in needs)
        held = cache(partial(self._confirmed, [id for id, _, _ in needs]))
        for id, count, having in needs:
            sure = (address for address in having[: count + _MAX_SILENT] if id in held(address))
            if len(list(islice(sure, count))) < count:
                return False
        return True

    def _confirmed(self, ids: list[str], address: str) -> set[str]:
        self._mirror.knowing([address])
        with suppress(TensordError), self._peers.calling(address) as link:
            return set(link.call("Confirm", pb.Copies(ids=ids), timeout_s=_CONFIRM_S).ids)
        return set()

    def _is_surplus(self, replica: Replica) -> bool:
        now = time.monotonic()
        self._counted = {id: one for id, one in self._counted.items() if now < one[0]}
        if replica.id not in self._counted:
            is_surplus = False
            with suppress(TensordError):
                needed = self._needed(replica, self._mirror.view)
                is_surplus = bool(needed) and self._is_spare(needed, by_shards=False, ask=False)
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
        self._counted[replica.id] = time.monotonic() + _RECOUNT_S, False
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

        may = partial(self._is_spare, needed, by_shards=bool(shards))
        if not self._marks.give_up(needed[0].prefix, view, ids, may, retire):
            return False
        for shard in shards:
            self._copies.shards.drop(shard)
        if replica is not None:  # This waits for its readers, which no report may do.
            replicas.discard(replica)
        return True


def _last_use(holders: Sequence[Holder]) -> int:
    return max((holder.used for holder in holders), default=0)
