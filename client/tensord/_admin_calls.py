"""The calls of `Store` that are about places, spaces, snapshots and the cluster."""

from __future__ import annotations

from numbers import Integral

from tensord._common.places import DEFAULT_PLACE, parse_place
from tensord._common.sizes import parse_size
from tensord._requests import build
from tensord._transport.link import Link
from tensord.errors import InvalidArgument
from tensord.results import (
    ClusterInfo,
    ClusterSet,
    CompactResult,
    PageMap,
    PinInfo,
    PlaceStats,
    ReleaseResult,
    SnapshotResult,
    SpaceInfo,
    Traffic,
    Usage,
    from_message,
    pull_info,
)
from tensord.v1 import admin_service_pb2 as admin
from tensord.v1 import cluster_service_pb2


class AdminCalls:
    _link: Link

    def places(self) -> list[str]:
        """The names of the server's places."""
        return [stats.place for stats in self._link.call("Places", admin.PlacesRequest()).places]

    def stats(self, place: str = DEFAULT_PLACE) -> PlaceStats:
        return from_message(PlaceStats, self._link.call("Stats", _place_request(place)))

    def pins(self, place: str = DEFAULT_PLACE) -> list[PinInfo]:
        """Lists which process pins which block, oldest first."""
        pages = self._link.pages("Pins", admin.PinsRequest(place=parse_place(place)))
        return [from_message(PinInfo, pin) for page in pages for pin in page.pins]

    def page_map(self, place: str = DEFAULT_PLACE) -> PageMap:
        """Returns the live and the pinned bytes of each committed page."""
        found = self._link.call("Map", _place_request(place))
        lists = (found.pages, found.live_bytes, found.pinned_bytes)
        return PageMap(from_message(PlaceStats, found.stats), *map(tuple, lists))

    def release(self, place: str = DEFAULT_PLACE) -> ReleaseResult:
        """Gives the pages with no live byte back to the system. Nothing moves."""
        return from_message(ReleaseResult, self._link.call("Release", _place_request(place)))

    def compact(self, place: str = DEFAULT_PLACE, *, max_bytes: int | None = None) -> CompactResult:
        """Packs blocks, moving at most `max_bytes`, and then releases."""
        request = build(admin.CompactRequest, place=parse_place(place), max_bytes=max_bytes)
        return from_message(CompactResult, self._link.call("Compact", request))

    def set_capacity(self, place: str, size: int | str) -> PlaceStats:
        """Grows or shrinks a place, until the server stops. If the rest does not fit, it stays."""
        fields = {"place": parse_place(place), "capacity_bytes": parse_size(size)}
        reply = self._link.call("SetCapacity", build(admin.SetCapacityRequest, **fields))
        return from_message(PlaceStats, reply)

    def usage(self, prefix: str = "", *, max_children: int | None = None) -> Usage:
        """Returns the memory that a prefix holds, and that of its children: 500 by default."""
        request = build(admin.UsageRequest, prefix=prefix, max_children=max_children)
        found = self._link.call("Usage", request)
        apart = found.history_bytes, found.draft_bytes, found.deleted_bytes
        columns = (
            column[:] for column in (found.prefixes, found.tensors, found.held_bytes, *apart)
        )
        total, *children = map(Usage, *columns)
        return total._replace(children={x.prefix: x for x in children}, has_more=found.has_more)

    def set_space(
        self, prefix: str, *, quota: int | str | None = None, evict: bool = False
    ) -> SpaceInfo:
        """Gives a prefix this policy, in place of any other.

        Past `quota` a request gets OutOfMemory. With `evict`, the least recently used tensors and
        sets are deleted instead, and so they are when the place is full.
        """
        nbytes = None if quota is None else parse_size(quota)
        lacks_unit = not isinstance(quota, Integral) and str(quota).strip()[-1].isdigit()
        if lacks_unit and nbytes and nbytes < 1 << 20:  # It would empty a cache at once.
            raise InvalidArgument(f"the quota {quota} has no unit; write it like {quota}GiB")
        request = build(admin.SetSpaceRequest, prefix=prefix, quota=nbytes, evict=evict)
        return _space(self._link.call("SetSpace", request))

    def spaces(self) -> list[SpaceInfo]:
        return list(map(_space, self._link.call("Spaces", admin.SpacesRequest()).spaces))

    def remove_space(self, prefix: str) -> None:
        """Ends a prefix's policy. Its tensors stay."""
        self._link.call("RemoveSpace", build(admin.RemoveSpaceRequest, prefix=prefix))

    def snapshot(self) -> SnapshotResult:
        """Writes the store to the server's data folder, and returns once that is durable."""
        return from_message(SnapshotResult, self._link.call("Snapshot", admin.SnapshotRequest()))

    def cluster(self) -> ClusterInfo:
        """The servers and the sets of the server's cluster."""
        found = self._link.call("Cluster", cluster_service_pb2.ClusterRequest())
        sets = (
            from_message(
                ClusterSet, one, holders=tuple(one.holders), held_bytes=tuple(one.held_bytes)
            )
            for one in found.sets
        )
        traffic, pulls = from_message(Traffic, found.traffic), tuple(map(pull_info, found.pulls))
        return ClusterInfo(tuple(found.servers), tuple(sets), traffic, pulls)

    def drop_replica(self, prefix: str) -> None:
        """Has the server give up its copy of a cluster set. Conflict if the set needs that copy."""
        self._link.call("DropReplica", build(cluster_service_pb2.DropReplicaRequest, prefix=prefix))


def _space(message: admin.SpaceInfo) -> SpaceInfo:
    quota = message.quota if message.HasField("quota") else None
    return from_message(SpaceInfo, message, quota=quota)


def _place_request(place: str) -> admin.PlaceRequest:
    return admin.PlaceRequest(place=parse_place(place))
