"""Makes this server do its part of what etcd says, and etcd say what this server holds.

After each change it follows the sets that it has to their newest versions, reports its copies, and
gives the caretaker its turn.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from tensord.errors import Unavailable
from tensord_server.cluster.caretaker import Caretaker
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.view import View, origin_of

_RETRY_LEASES = 2  # After a pull that has failed.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Reconciler:
    _mirror: Mirror
    _membership: Membership
    _marks: Marks
    _copies: Copies
    _pulls: Pulls
    _commits: Commits
    _caretaker: Caretaker
    _lease_s: int
    _woken: threading.Event

    def __post_init__(self) -> None:
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="tensord-reconciler", daemon=True)

    def start(self) -> None:
        with suppress(Unavailable):
            self._marks.report()
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped:
            self._woken.clear()
            try:
                self._copies.trim(self._mirror.view)
                self._mirror.check()
                if self._mirror.view.overdue():
                    self._mirror.sync()
                self._reinstate_what_etcd_has_lost(self._mirror.view)
                self._pull_what_is_due()
                closed = self._marks.take_closed()
                self._marks.report()
                for prefix in closed:
                    self._caretaker.release_opened(prefix)
                self._caretaker.look()
            except Unavailable:
                pass
            except Exception:
                log.exception("the upkeep of the cluster's sets failed")
            if not self._stopped:
                self._woken.wait(
                    min(self._caretaker.pause_s, self._mirror.view.seconds_to_expiry())
                )

    def _pull_what_is_due(self) -> None:
        failed_at, view, copies = self._pulls.failed_at, self._mirror.view, self._copies
        for id, moment in failed_at.copy().items():
            if time.monotonic() - moment > _RETRY_LEASES * self._lease_s:
                failed_at.pop(id, None)
        orders = [
            Order(newest)
            for prefix, replica in copies.replicas.bound().items()
            if (newest := view.sets.get(prefix))
            and replica.follows(newest)
            and not replica.outdates(newest)
        ]
        orders += (
            replace(held.order, record=newest)
            for held in copies.selections.all()
            if held.is_followed and (newest := view.sets.get(held.order.record.prefix))
        )
        for order in orders:
            if view.state(order.record) != "lost" and not copies.has(order):
                self._pulls.follow(order)

    def _reinstate_what_etcd_has_lost(self, view: View) -> None:
        """Names versions the newest again, after a restore of etcd has brought back older ones."""
        for prefix, replica in self._copies.replicas.bound().items():
            if (older := view.sets.get(prefix)) and replica.outdates(older):
                record = replace(
                    older,
                    version=replica.id,
                    publisher=self._membership.address,
                    tensors=len(replica.version.members),
                    nbytes=replica.nbytes,
                    revision=replica.revision,
                    keep=replica.version.keep or older.keep,
                    digest=replica.digest,
                    shards=0,
                    shards_of="",
                )
                self._commits.reinstate(record, view)
        orphans = (shard.record for shard in self._copies.shards.all() if shard.is_orphan)
        for record in sorted(orphans, key=lambda one: one.revision):
            if record.revision and origin_of(record.version) == view.origin.get(""):
                self._commits.reinstate(record, self._mirror.view)
