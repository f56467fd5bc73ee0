"""FleetService, as a server that stands alone answers it. A cluster has a subclass."""

import time
from collections.abc import Collection, Mapping
from itertools import islice

from tensord.errors import InvalidArgument
from tensord.limits import MAX_FOLLOWER_NAME_BYTES
from tensord.v1 import fleet_service_pb2 as pb
from tensord.v1.version_service_pb2 import Lease
from tensord_server.catalog.names import check_prefix
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.version_handlers import granting
from tensord_server.store.followers import Follower, followers_by_prefix
from tensord_server.store.store import Store

MAX_VERSIONS = 16
_MAX_ATTRS, _ATTR_CHARS = 16, 200


class Fleet:
    def __init__(self, store: Store) -> None:
        self._store = store

    def begin_follow(self, store: Store, request: pb.BeginFollowRequest, caller: Caller) -> Lease:
        if not 1 <= len(request.name.encode()) <= MAX_FOLLOWER_NAME_BYTES:
            raise InvalidArgument(f"a follower's name has 1 to {MAX_FOLLOWER_NAME_BYTES} bytes")
        follower = Follower(check_prefix(request.prefix), request.name, request.revision)
        with granting(store, request.lease, caller) as (lease, reply):
            store.leases.attach(lease, follower, lambda _: None)
        return reply

    def report_follow(
        self, store: Store, request: pb.FollowReport, _: Caller
    ) -> pb.FollowReportResponse:
        with store.leases.using(request.lease, Follower) as (_lease, follower):
            follower.note(request.revision)
        return pb.FollowReportResponse()

    def status(self, _: Store, request: pb.StatusRequest, __: Caller) -> pb.SetStatus:
        request.prefix = check_prefix(request.prefix)
        return self.own_part(request) if request.is_local else self.survey(request)

    def prefixes(self) -> list[str]:
        """Returns the sets that are worth showing, the most followed first."""
        followed = followers_by_prefix(self._store.leases)
        return sorted(followed, key=lambda prefix: (-len(followed[prefix]), prefix))

    def survey(self, request: pb.StatusRequest) -> pb.SetStatus:
        catalog, found = self._store.catalog, self.own_part(request)
        newest = catalog.latest_revision(request.prefix)
        revisions = [newest] * bool(newest) + catalog.revisions(request.prefix)
        found.state = "local" if newest else "absent"
        if not request.followers_only:
            found.versions.extend(self._versions(request.prefix, revisions[:MAX_VERSIONS]))
        found.hosts[0].revision = newest
        for follower in found.followers:
            follower.lag_versions = sum(one > follower.revision for one in revisions)
        return found

    def own_part(self, request: pb.StatusRequest) -> pb.SetStatus:
        """Returns what this server knows of itself, with no lag."""
        followers = followers_by_prefix(self._store.leases).get(request.prefix, [])
        now = time.monotonic()
        return pb.SetStatus(
            prefix=request.prefix,
            versions=self._versions(request.prefix, request.revisions[:MAX_VERSIONS]),
            hosts=[pb.HostStatus()],
            followers=[
                pb.FollowerInfo(name=one.name, revision=one.revision, seconds=now - one.since)
                for one in sorted(followers, key=lambda one: one.name)
            ],
        )

    def _versions(self, prefix: str, revisions: Collection[int]) -> list[pb.VersionStatus]:
        if not revisions:
            return []
        with (catalog := self._store.catalog).transaction():
            here = (
                [catalog.newest(prefix), *catalog.older(prefix)]
                if catalog.first_under(prefix)
                else []
            )
            infos = [version.info() for version in here if version.revision in revisions]
        return [
            pb.VersionStatus(
                revision=x.revision, attrs=brief(x.attrs), nbytes=x.nbytes, is_kept=True
            )
            for x in infos
        ]


def brief(attrs: Mapping[str, str]) -> dict[str, str]:
    """Returns the first few of a user's own attrs, cut short."""
    keys = islice((key for key in sorted(attrs) if not key.startswith("tensord.")), _MAX_ATTRS)
    return {key[:_ATTR_CHARS]: attrs[key][:_ATTR_CHARS] for key in keys}
