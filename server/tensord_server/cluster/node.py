"""One server's part in a cluster: puts the pieces together, and takes them apart in order."""

import logging
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from tensord.credentials import Tls
from tensord.errors import InvalidArgument
from tensord_server.catalog import Version
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.etcd import Etcd
from tensord_server.cluster.handlers import Handlers
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import Replicas
from tensord_server.cluster.resolver import ClusterResolver
from tensord_server.cluster.serving import Serving
from tensord_server.cluster.view import View
from tensord_server.store.store import Store

_MIN_LEASE_S, _MAX_LEASE_S = 2, 3600  # etcd grants no shorter one.

log = logging.getLogger(__name__)


class Node:
    """A server's part in a cluster. Until `start`, it takes etcd to be out of reach."""

    def __init__(
        self,
        store: Store,
        staged: Sequence[tuple[Version, bool]],
        urls: Sequence[str],
        *,
        name: str,
        lease_s: int,
        etcd_tls: Tls | None,
        peer_token: str | None,
        peer_tls: Tls | None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            raise InvalidArgument(f"a cluster's name is letters, digits and ._-, not {name!r:.80}")
        if not isinstance(lease_s, int) or not _MIN_LEASE_S <= lease_s <= _MAX_LEASE_S:
            raise InvalidArgument(
                f"the lease must be {_MIN_LEASE_S} to {_MAX_LEASE_S} whole seconds, not {lease_s!r}"
            )
        etcd = Etcd(urls, name, etcd_tls)
        self._woken = woken = threading.Event()
        self._peers = peers = Peers(peer_token, peer_tls)
        self.replicas = replicas = Replicas(store, staged)
        self.mirror = mirror = Mirror(etcd, self._on_change)
        self.pulls = pulls = Pulls(store, replicas, mirror, peers, woken.set)
        self._membership = membership = Membership(etcd, mirror, peers, lease_s, woken.set)
        self._reconciler = reconciler = Reconciler(
            etcd, mirror, membership, replicas, pulls, lease_s, woken
        )
        publisher = Publisher(store, etcd, mirror, membership, replicas, peers, reconciler)
        descriptions = Descriptions(mirror, peers)
        store.resolver = ClusterResolver(
            store, mirror, replicas, pulls, descriptions, publisher, reconciler
        )
        self.serving = Serving(store, replicas)
        self.handlers = Handlers(mirror, replicas, pulls, self.serving, reconciler)

    def start(self, address: str, instance: str) -> None:
        """Joins before it returns, if etcd is in reach; otherwise as soon as it is."""
        self._peers.address = address
        self.mirror.start()
        self._membership.start(address, instance)
        self._reconciler.start()

    def set_peer_token(self, token: str | None) -> None:
        self._peers.set_token(token)

    def stop(self) -> None:
        with ExitStack() as steps:
            for step in (self.mirror, self._membership, self._reconciler, self.pulls):
                steps.callback(step.stop)

    def _on_change(self, before: View, view: View) -> None:
        self.replicas.settle(view)
        self._peers.follow(view)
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
            level = logging.INFO if state == "ok" else logging.WARNING
            counts = len(view.replicas(record.version)), record.replicas
            log.log(level, "the set %r is %s, with %d of %d replicas", prefix, state, *counts)
