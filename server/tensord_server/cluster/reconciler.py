"""Makes this server do its part of what etcd says, and etcd say what this server holds.

After each change it follows the sets that it holds to their newest versions, and pulls those whose
repair falls to it. A server that failed to pull a version marks it as declined for a while, which
passes the repair to the next.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from tensord.errors import Conflict, NotFound, Unavailable
from tensord_server.cluster.etcd import MAX_TRANSACTION_ITEMS, Etcd, Put
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.replicas import Replica, Replicas
from tensord_server.cluster.view import (
    CLOCK,
    DECLINED,
    HELD,
    View,
    proposal_key,
    server_key,
    set_key,
    state_key,
    to_json,
)

_DECLINED_LEASES = 2
_REPORT_WAIT_S = 1.0  # A server that has just pulled a set may not have told etcd yet.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Reconciler:
    _etcd: Etcd
    _mirror: Mirror
    _membership: Membership
    _replicas: Replicas
    _pulls: Pulls
    _lease_s: int
    _woken: threading.Event

    def __post_init__(self) -> None:
        self.proposals: set[str] = set()  # The versions that calls on this server are publishing.
        self._reporting = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="tensord-reconciler", daemon=True)

    def start(self) -> None:
        with suppress(Unavailable):
            self.report()
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def report(self) -> None:
        """Brings this server's marks up to date, and removes the proposals that it gave up."""
        address = self._membership.address
        with self._reporting:
            # The view comes first: whatever it has of this server's is older than the lines below.
            view, lease = self._mirror.view, self._membership.lease
            states = dict.fromkeys(self._pulls.failed_at.copy(), DECLINED)
            states.update(dict.fromkeys(self._replicas.ids(leaving=False), HELD))
            puts = [
                Put(state_key(version, address), state, lease)
                for version, state in states.items()
                if view.replica_state(version, address) != state
            ]
            known = (key.partition("/") for key in view.marks)
            deletes = [state_key(v, a) for v, _, a in known if a == address and v not in states]
            deletes += (
                proposal_key(version)
                for version, proposal in view.proposals.items()
                if proposal.publisher == address and version not in self.proposals
            )
            step = MAX_TRANSACTION_ITEMS // 2
            for start in range(0, max(len(puts), len(deletes)), step):
                batch = puts[start : start + step], deletes[start : start + step]
                with self._mirror.reaching():
                    revision = self._etcd.transact(view.as_it_is(server_key(address)), *batch)
                if revision is None:
                    raise Unavailable(f"{address} has lost its lease in etcd; try again")
                self._mirror.catch_up(revision)

    def drop_replica(self, prefix: str) -> None:
        """Gives up a copy that the set can spare. Of two servers that race, one may be refused."""
        address, deadline = self._membership.address, time.monotonic() + _REPORT_WAIT_S
        with self._reporting:
            while True:
                view = self._mirror.refresh()
                if (record := view.sets.get(prefix)) is None:
                    raise NotFound(f"there is no cluster set {prefix!r}; see `tensord cluster`")
                if record.version not in self._replicas.ids():
                    raise NotFound(f"this server has no copy of the newest {prefix!r}")
                others = [other for other in view.replicas(record.version) if other != address]
                if len(others) < record.replicas:
                    if (left_s := deadline - time.monotonic()) > 0:
                        self._mirror.wait_for_change(view, left_s)
                        continue
                    raise Conflict(
                        f"{prefix!r} must have {record.replicas} replicas, and has {len(others)} "
                        "besides this one; read it on another server first, or delete it"
                    )
                states = (state_key(record.version, other) for other in others[: record.replicas])
                unchanged = view.as_it_is(set_key(prefix), *states)
                own = state_key(record.version, address)
                with self._mirror.reaching():
                    if (revision := self._etcd.transact(unchanged, (), [own])) is not None:
                        break
            leaving = self._replicas.retire(record.version)
            self._mirror.catch_up(revision)
        if leaving is not None:  # This waits for its readers, which no report may do.
            self._replicas.discard(leaving)

    def _run(self) -> None:
        while not self._stopped:
            self._woken.clear()
            try:
                self._mirror.check()
                if self._mirror.view.overdue():
                    self._mirror.sync()
                self._pull_what_is_due()
                self.report()
            except Unavailable:
                pass
            except Exception:
                log.exception("the upkeep of the cluster's sets failed")
            if not self._stopped:
                self._woken.wait(min(self._lease_s / 4, self._mirror.view.seconds_to_expiry()))

    def _pull_what_is_due(self) -> None:
        failed_at, view = self._pulls.failed_at, self._mirror.view
        for version, moment in failed_at.copy().items():
            if time.monotonic() - moment > _DECLINED_LEASES * self._lease_s:
                del failed_at[version]
        bound, held = self._replicas.bound(), self._replicas.ids()
        for prefix, record in view.sets.items():
            if prefix in bound and bound[prefix].outdates(record):
                self._reinstate(bound[prefix], view)
                continue
            if record.version in held or record.version in failed_at:
                continue
            if not view.replicas(record.version):
                continue
            if prefix in bound:
                self._pulls.start(record, "follow")
            elif self._membership.address in view.repairers(record):
                self._pulls.start(record, "repair")

    def _reinstate(self, replica: Replica, view: View) -> None:
        """Names a version the newest again, after a restore of etcd has brought back an older."""
        version, older = replica.version, view.sets[replica.prefix]
        record = replace(
            older,
            version=version.id,
            publisher=self._membership.address,
            tensors=len(version.members),
            nbytes=version.info().nbytes,
            revision=replica.revision,
            keep=version.keep or older.keep,
            digest=replica.digest,
            base="",
            lease=0,
            expires=0.0,
        )
        clock = max(view.last_revision, record.revision, time.time_ns() // 1000) + 1
        key = set_key(record.prefix)
        puts = [Put(key, to_json(record)), *self._mirror.clock_puts(view, clock, record.revision)]
        self.report()
        with self._mirror.reaching():
            revision = self._etcd.transact(view.as_it_is(CLOCK, key), puts)
        if revision is not None:
            log.warning("etcd had lost the newest %r, which is now reinstated", record.prefix)
            self._mirror.catch_up(revision)
