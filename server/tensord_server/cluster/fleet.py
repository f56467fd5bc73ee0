"""Finds out which version each server and follower has, by asking them all. It never asks much of
etcd, and works from the last view while that is away.
"""

import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from tensord._common.parallel import run_all
from tensord.errors import NotFound, TensordError, Unavailable
from tensord.v1 import fleet_service_pb2 as pb
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.view import View
from tensord_server.rpc.fleet_handlers import MAX_VERSIONS, Fleet, brief
from tensord_server.store.store import Store

_ANSWER_S = 1.0
_AT_ONCE = 64
_REMEMBERED = 256  # Versions of each set.
_WARNING_LAG_S = 60.0

log = logging.getLogger(__name__)


class Lag(NamedTuple):
    versions: int
    seconds: float


class _Heard(NamedTuple):
    revision: int
    tag: str
    at: float  # On the monotonic clock.


class ClusterFleet(Fleet):
    def __init__(
        self,
        store: Store,
        mirror: Mirror,
        membership: Membership,
        peers: Peers,
        copies: Copies,
        descriptions: Descriptions,
        pulls: Pulls,
    ) -> None:
        super().__init__(store)
        self._mirror = mirror
        self._membership = membership
        self._peers = peers
        self._copies = copies
        self._descriptions = descriptions
        self._pulls = pulls
        self._heard: dict[str, deque[_Heard]] = {}  # By prefix, oldest first.
        self._warned: set[str] = set()

    def hear(self, view: View) -> None:
        """Notes when each version has become known here."""
        for prefix in self._heard.keys() - view.sets.keys():
            del self._heard[prefix]
        for prefix, newest in view.sets.items():
            if (heard := self._heard.get(prefix)) is None:
                heard = self._heard[prefix] = deque(maxlen=_REMEMBERED)
            if heard and heard[-1].revision > newest.revision:  # etcd has been restored.
                heard.clear()
            if (last := heard[-1].revision if heard else 0) < newest.revision:
                news = [one for one in reversed(newest.versions.values()) if one.revision > last]
                heard.extend([_Heard(one.revision, one.tag, time.monotonic()) for one in news])

    def lag(self, prefix: str, revision: int) -> Lag:
        later = [one for one in list(self._heard.get(prefix, ())) if one.revision > revision]
        return Lag(len(later), time.monotonic() - later[0].at if later else 0.0)

    def held(self) -> dict[str, int]:
        """Returns by prefix the newest revision of which this server keeps a copy up to date."""
        sets, copies = self._mirror.view.sets, self._copies
        found = [
            (prefix, one.revision)
            for prefix, one in copies.replicas.bound().items()
            if prefix in sets and one.follows(sets[prefix])
        ]
        found += (
            (x.order.record.prefix, x.order.record.revision)
            for x in copies.selections.all()
            if x.is_followed
        )
        for record in (shard.record for shard in copies.shards.all()):
            if (newest := sets.get(record.prefix)) and newest.content == record.content:
                found.append((record.prefix, newest.revision))
        return {prefix: revision for prefix, revision in sorted(found) if prefix in sets}

    def warn_of_lag(self) -> None:
        lags = {prefix: self.lag(prefix, revision) for prefix, revision in self.held().items()}
        behind = {prefix for prefix, lag in lags.items() if lag.seconds > _WARNING_LAG_S}
        for prefix in behind - self._warned:
            text = (
                "this server has been behind on %r for %.0f s, by %d versions; see `tensord status`"
            )
            log.warning(text, prefix, lags[prefix].seconds, lags[prefix].versions)
        self._warned = behind

    def prefixes(self) -> list[str]:
        """Returns those that are followed here, and then the cluster's, the latest first."""
        latest = sorted(self._mirror.view.sets.values(), key=lambda one: -one.revision)
        return list(dict.fromkeys([*super().prefixes(), *(one.prefix for one in latest)]))

    def own_part(self, request: pb.StatusRequest) -> pb.SetStatus:
        found, prefix = super().own_part(request), request.prefix
        host = found.hosts[0]
        host.address, host.is_draining = self._peers.address, self._membership.is_draining
        for follower in found.followers:
            follower.server = host.address
        if not request.followers_only:
            host.revision = self.held().get(prefix, 0)
            host.pulls.extend(pb.PullInfo(**asdict(one)) for one in self._pulls.infos(prefix))
            newest = self._mirror.view.sets.get(prefix)
            for record in newest.versions.values() if newest else ():
                if record.revision in request.revisions:
                    with suppress(NotFound):
                        attrs = brief(self._descriptions.attrs_here(record))
                        found.versions.add(revision=record.revision, attrs=attrs)
        return found

    def survey(self, request: pb.StatusRequest) -> pb.SetStatus:
        prefix, catalog = request.prefix, self._store.catalog
        with suppress(Unavailable):
            self._mirror.sync()
        view = self._mirror.view
        is_shared = any(f"{one}/".startswith(f"{prefix}/") for one in view.sets)
        if catalog.latest_revision(prefix) and not (is_shared or catalog.shared_over(prefix)):
            return super().survey(request)
        newest = view.sets.get(catalog.shared_over(prefix) or prefix)
        found = pb.SetStatus(prefix=prefix, notice=self._mirror.failure)
        found.state = view.state(newest) if newest else "absent"
        retained = {x.revision: x for x in newest.versions.values()} if newest else {}
        owner = newest.prefix if newest else prefix
        if not request.followers_only:
            tags = {one.revision: one.tag for one in list(self._heard.get(owner, ()))}
            for revision in sorted(tags, reverse=True)[:MAX_VERSIONS]:
                nbytes = retained[revision].nbytes if revision in retained else 0
                kept = revision in retained
                found.versions.add(
                    revision=revision, tag=tags[revision], nbytes=nbytes, is_kept=kept
                )
        request.is_local = True
        request.revisions[:] = [one.revision for one in found.versions if one.is_kept]
        for part in self._ask_all(request, view):
            host = part.hosts[0]
            if host.revision or host.error or host.pulls or part.followers:
                found.hosts.append(host)
            found.followers.extend(part.followers)
            attrs = {one.revision: one.attrs for one in part.versions}
            for version in found.versions:
                version.attrs.update(attrs.get(version.revision, {}))
        for host in found.hosts:
            if host.revision or any(pull.is_running for pull in host.pulls):
                host.lag_versions, host.lag_seconds = self.lag(owner, host.revision)
        for follower in found.followers:
            follower.lag_versions, follower.lag_seconds = self.lag(owner, follower.revision)
        return found

    def _ask_all(self, request: pb.StatusRequest, view: View) -> list[pb.SetStatus]:
        parts = {self._peers.address: self.own_part(request)}

        def ask(address: str) -> None:
            try:
                with self._peers.calling(address) as link:
                    parts[address] = link.call("Status", request, timeout_s=_ANSWER_S)
            except TensordError as error:
                parts[address] = pb.SetStatus(
                    hosts=[pb.HostStatus(address=address, error=str(error))]
                )

        if others := view.servers.keys() - parts.keys():
            run_all([partial(ask, address) for address in others], min(len(others), _AT_ONCE))
        return [parts[address] for address in sorted(parts)]
