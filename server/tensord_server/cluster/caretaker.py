"""Looks after some of the cluster's sets. Each set has one caretaker, so the others need not look.

It counts the replicas of a set's newest version, tells the cluster of a shortage, and has other
servers make up for it. It also lets go of the versions that no reader has open any more.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from tensord._common.threads import ElasticThreads
from tensord.errors import TensordError
from tensord_server.cluster.etcd import Etcd, Put
from tensord_server.cluster.marks import Holders, Marks, open_versions, opens_of
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.recruiting import Recruiter
from tensord_server.cluster.view import Shortage, View, opened_key, set_key, shortage_key, to_json

_DECLINED_LEASES = 2  # A server that could not take a copy is not asked again for so long.
_MAX_PAUSE_S = 2.5


@dataclass(eq=False)
class Caretaker:
    _etcd: Etcd
    _mirror: Mirror
    _membership: Membership
    _marks: Marks
    _recruiter: Recruiter
    _lease_s: int
    _woken: threading.Event

    def __post_init__(self) -> None:
        self.pause_s = min(self._lease_s / 4, _MAX_PAUSE_S)
        self._due = 0.0
        self._servers: object = None  # As they were at the last look.
        self._repairing: set[str] = set()  # The ids of copies, as in the next.
        self._refusals: dict[str, tuple[float, dict[str, TensordError]]] = {}
        self._threads = ElasticThreads("tensord-repair")

    def look(self) -> None:
        """Does its work if that is due, or if a server has come or gone."""
        view, now = self._mirror.view, time.monotonic()
        if now < self._due and view.servers == self._servers:
            return
        self._due, self._servers = now + self.pause_s, view.servers
        self._refusals = {id: one for id, one in self._refusals.items() if now < one[0]}
        prefixes = view.cared_for_by(self._membership.address)
        records = [view.sets[prefix] for prefix in prefixes if prefix in view.sets]
        most = max((one.replicas * (one.shards or 1) for one in records), default=0)
        found = self._marks.holders(records, most)
        doubtful = [one.record for one in found if one.state != "ok"]
        short = {x.record.prefix: x for x in self._marks.holders(doubtful) if x.state != "ok"}
        for prefix in prefixes:
            self._announce(view, prefix, short.get(prefix))
            self.release_opened(prefix)
        for holders in short.values():
            self._repair(holders)

    def release_opened(self, prefix: str) -> None:
        view, key = self._mirror.view, opened_key(prefix)
        if not (listed := view.opened.get(prefix)):
            return
        (opens,) = self._marks.read([opens_of(prefix)])
        versions = open_versions(opens)
        if len(left := [one for one in listed if one.version in versions]) < len(listed):
            unopened = (opens_of(prefix), max((one.revision for one in opens), default=0))
            puts, deletes = ([Put(key, to_json(left))], []) if left else ([], [key])
            with self._mirror.reaching():
                self._etcd.transact([*view.as_it_is(key), unopened], puts, deletes)

    def stop(self) -> None:
        self._threads.shutdown()

    def _announce(self, view: View, prefix: str, short: Holders | None) -> None:
        found = short and Shortage(short.record.version, short.state, short.replicas)
        if found != view.shortages.get(prefix):
            key, lease = shortage_key(prefix), self._membership.lease
            puts, deletes = ([Put(key, to_json(found), lease)], []) if found else ([], [key])
            with self._mirror.reaching():
                self._etcd.transact(view.as_it_is(set_key(prefix)), puts, deletes)

    def _repair(self, holders: Holders) -> None:
        record = holders.record
        each = enumerate(holders.shards) if record.shards else [(None, holders.whole)]
        for shard, having in each:
            order = Order(record, shard)
            is_short = (having or holders.whole) and len(having) < record.replicas
            if is_short and order.id not in self._repairing:
                self._repairing.add(order.id)
                until = time.monotonic() + _DECLINED_LEASES * self._lease_s
                refusals = self._refusals.setdefault(order.id, (until, {}))[1]
                self._threads.submit(self._recruit, order, list(having), refusals)

    def _recruit(self, order: Order, having: list[str], refusals: dict[str, TensordError]) -> None:
        try:
            with suppress(TensordError):
                self._recruiter.recruit(order, having, refusals=refusals)
                self._due = 0.0
                self._woken.set()
        finally:
            self._repairing.remove(order.id)
