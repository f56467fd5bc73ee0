"""One server's part in a cluster: puts the pieces together, and takes them apart in order."""

import logging
import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tensord.credentials import Tls
from tensord.errors import InvalidArgument, Unavailable
from tensord.results import ClusterInfo, DrainResult
from tensord_server.catalog import Version
from tensord_server.cluster.absent import PartReader
from tensord_server.cluster.caretaker import Caretaker
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.drafts import ClusterDrafts
from tensord_server.cluster.drafts.chairs import Chairs
from tensord_server.cluster.drafts.member import Cluster
from tensord_server.cluster.drafts.strays import Strays
from tensord_server.cluster.draining import Drainer
from tensord_server.cluster.etcd import Etcd
from tensord_server.cluster.fleet import ClusterFleet
from tensord_server.cluster.handlers import Handlers, summary
from tensord_server.cluster.head import Head
from tensord_server.cluster.history import History
from tensord_server.cluster.homes import ClusterHomes
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.recruiting import Recruiter
from tensord_server.cluster.referrals import Referrals
from tensord_server.cluster.relay import Relay, RelayedEtcd
from tensord_server.cluster.resolver import ClusterResolver
from tensord_server.cluster.serving import Serving
from tensord_server.cluster.spares import Spares
from tensord_server.cluster.view import View
from tensord_server.defaults import QUEUES, SHARDS
from tensord_server.periodic import Periodic
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store

_SUMMARY_S = 1.0  # The page asks etcd no more often.
_LAG_CHECK_S = 10.0
_MIN_LEASE_S, _MAX_LEASE_S = 2, 3600  # etcd grants no shorter one.

log = logging.getLogger(__name__)


class Node:
    """A server's part in a cluster. Until `start`, it takes etcd to be out of reach."""

    def __init__(
        self,
        store: Store,
        staged: Sequence[tuple[Version, bool]],
        source: Head | str | Sequence[str],
        *,
        name: str,
        lease_s: int,
        etcd_tls: Tls | None,
        peer_token: str | None,
        peer_tls: Tls | None,
    ) -> None:
        """`source` is this server's own etcd, the address of a server to join, or etcd's URLs."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            raise InvalidArgument(f"a cluster's name is letters, digits and ._-, not {name!r:.80}")
        if not isinstance(lease_s, int) or not _MIN_LEASE_S <= lease_s <= _MAX_LEASE_S:
            raise InvalidArgument(
                f"the lease must be {_MIN_LEASE_S} to {_MAX_LEASE_S} whole seconds, not {lease_s!r}"
            )
        self._store, self._woken = store, (woken := threading.Event())
        self._peers = peers = Peers(peer_token, peer_tls)

        def connect() -> Etcd:
            if isinstance(source, Head):
                return source.connect(name)
            return (
                RelayedEtcd(source, peers)
                if isinstance(source, str)
                else Etcd(source, name, etcd_tls)
            )

        self._etcd = etcd = connect()
        self._relay = Relay(etcd, connect)
        self.copies = copies = Copies(store, staged)
        self._descriptions = descriptions = Descriptions(copies)
        self.mirror = mirror = Mirror(etcd, self._on_change)
        self._membership = membership = Membership(etcd, mirror, peers, lease_s, woken.set)
        self._marks = marks = Marks(etcd, mirror, membership, copies.offered, woken.set)
        self.pulls = pulls = Pulls(store, copies, descriptions, mirror, marks, peers, woken.set)
        self.serving = serving = Serving(store, mirror, copies, descriptions, pulls)
        commits, recruiter = (
            Commits(store.catalog, etcd, mirror, membership, marks),
            Recruiter(mirror, peers),
        )
        self._publisher = publisher = Publisher(
            store, mirror, membership, marks, copies, descriptions, recruiter, commits
        )
        self._caretaker = caretaker = Caretaker(
            etcd, mirror, membership, marks, recruiter, lease_s, woken
        )
        self._reconciler = Reconciler(
            mirror, membership, marks, copies, pulls, commits, caretaker, lease_s, woken
        )
        spares, parts = (
            Spares(store, mirror, peers, marks, copies),
            PartReader(copies, descriptions, pulls),
        )
        history = History(store.catalog, mirror, marks, peers, descriptions, pulls, commits)
        store.resolver = ClusterResolver(
            store,
            mirror,
            marks,
            copies,
            pulls,
            parts,
            publisher,
            commits,
            history,
            spares,
        )
        cluster = Cluster(mirror, peers, descriptions, publisher, commits, lease_s)
        self.drafts = drafts = ClusterDrafts(
            store, cluster, Chairs(etcd, mirror, membership), Strays(marks, membership)
        )
        self.homes = ClusterHomes(etcd, mirror, membership)
        self.fleet = ClusterFleet(store, mirror, membership, peers, copies, descriptions, pulls)
        self._drainer = Drainer(mirror, membership, marks, copies, recruiter)
        self._lag_check: Periodic | None = None
        self.handlers = Handlers(
            mirror,
            marks,
            copies,
            descriptions,
            pulls,
            serving,
            Referrals(),
            spares,
            drafts,
            membership,
            self._relay,
            self.drain,
        )
        self._summary, self._summary_due = ClusterInfo((), ()), 0.0

    def start(self, address: str, instance: str) -> None:
        """Joins before it returns, if etcd is in reach; otherwise as soon as it is."""
        self._peers.address = address
        if isinstance(self._etcd, RelayedEtcd):  # With copies, it has workers to serve meanwhile.
            self._etcd.check(may_be_away=bool(self.copies))
        self.mirror.start()
        self._membership.start(address, instance)
        self._reconciler.start()
        self._lag_check = Periodic("check of the lag", self.fleet.warn_of_lag, _LAG_CHECK_S)

    @property
    def is_draining(self) -> bool:
        return self._membership.is_draining

    def drain(self, is_wanted: Wanted, undo: bool = False) -> DrainResult:
        if undo:
            self._drainer.undo()
            return DrainResult((), ())
        done, catalog = self._drainer.drain(is_wanted), self._store.catalog
        queues, shared = len(catalog.under(QUEUES)), [SHARDS, *self.copies.replicas.bound()]
        own = len(catalog) - queues - sum(len(catalog.under(prefix)) for prefix in shared)
        left = [*done.left, *["its queues"] * bool(catalog.sets_at(QUEUES))]
        return replace(done, left=(*left, *[f"its local tensors, {own:,} in all"] * (own > 0)))

    def set_peer_token(self, token: str | None) -> None:
        self._peers.set_token(token)

    def recent_summary(self) -> ClusterInfo:
        """Returns the servers and the sets, as last seen if etcd is out of reach."""
        if time.monotonic() >= self._summary_due:
            with suppress(Unavailable):
                self._summary = summary(self.mirror.view, self._marks)
            self._summary_due = time.monotonic() + _SUMMARY_S
        return self._summary

    def stop(self) -> None:
        if self._lag_check is not None:
            self._lag_check.stop()
        with ExitStack() as steps:
            for step in (
                self._relay,
                self.mirror,
                self._membership,
                self._publisher,
                self._caretaker,
                self._reconciler,
                self.pulls,
            ):
                steps.callback(step.stop)

    def _on_change(self, before: View, view: View) -> None:
        self.copies.settle(view)
        self._descriptions.settle(view)
        if view.shortages != before.shortages:  # A holder may have come back.
            self.pulls.failed_at.clear()
        self._peers.follow(view)
        self.fleet.hear(view)
        self._woken.set()
        _log_news(before, view)


def _log_news(before: View, view: View) -> None:
    for address in before.servers.keys() - view.servers.keys():
        if before.servers[address].is_leaving:
            log.info("%s has left the cluster", address)
        else:
            log.warning("%s has left the cluster, since its lease has ended", address)
    for prefix, record in view.sets.items():
        was = before.state(before.sets[prefix]) if prefix in before.sets else "ok"
        if (state := view.state(record)) != was:
            if state == "ok":
                log.info("the set %r is ok", prefix)
            else:
                counts = view.shortages[prefix].replicas, record.replicas
                log.warning("the set %r is %s, with %d of %d replicas", prefix, state, *counts)
