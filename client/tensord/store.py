"""The client: `connect`, and the calls that are about names, sets and places."""

from __future__ import annotations

import builtins
import dataclasses
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from tensord._common import dtypes
from tensord._common.addresses import DEFAULT_ADDRESS
from tensord._common.places import DEFAULT_PLACE, parse_place
from tensord._convert import values
from tensord._convert.payloads import Upload, to_payload
from tensord._requests import add_members, build, lod_levels, optional_place
from tensord._transport.link import Link, Options
from tensord.credentials import Tls, parse_tls, token_from_environment
from tensord.errors import InvalidArgument, NotFound
from tensord.expressions import integers
from tensord.handles import Tensor
from tensord.results import (
    ClusterInfo,
    ClusterSet,
    CompactResult,
    PageMap,
    PinInfo,
    PlaceStats,
    ReleaseResult,
    SnapshotResult,
    TensorInfo,
    TensorSet,
    from_message,
    tensor_info,
)
from tensord.v1 import admin_service_pb2 as admin
from tensord.v1 import cluster_service_pb2
from tensord.v1 import tensor_service_pb2 as pb

Lod = Iterable[Iterable[int]]


def connect(
    address: str | None = None,
    *,
    transport: str = "auto",
    token: str | None = None,
    tls: Tls | str | os.PathLike[str] | bool | None = None,
    timeout: float | None = None,
) -> Store:
    """Connects to "HOST:PORT" or "unix:PATH"; by default $TENSORD_ADDRESS, else 127.0.0.1:7465.

    `transport` "auto" uses shared memory where it can and the network where not. "local" insists on
    shared memory, "remote" is gRPC with the direct lane for large payloads, and "grpc" uses gRPC
    alone. `timeout` is how many seconds a call other than `wait` may wait for the server; by
    default, as long as the server is alive.
    `token` defaults to $TENSORD_TOKEN_FILE or $TENSORD_TOKEN. `tls` is True to trust the system's
    authorities, the path of another one's PEM file, or a `Tls`.
    """
    if address is None:
        address = os.environ.get("TENSORD_ADDRESS") or DEFAULT_ADDRESS
    if token is None:
        token = token_from_environment()
    link = Link(Options(str(address), transport, timeout, token, parse_tls(tls)))
    link.transport()
    return Store(link)


class Store:
    """A client. It is thread-safe, can be pickled, survives a fork and reconnects by itself."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def address(self) -> str:
        return self._link.options.address

    @property
    def transport(self) -> str:
        """The transport in use."""
        return self._link.transport().name

    def close(self) -> None:
        """Ends the client and its handles. Arrays that it fetched stay valid."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensord.Store at {self.address}>"

    def create(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: object,
        place: str = DEFAULT_PLACE,
        *,
        layout: str | None = None,
    ) -> Tensor:
        """Zeros, or empty strings. Raises AlreadyExists if the name is taken."""
        return self._make("Create", name, shape, dtype, place, layout)

    def declare(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: object,
        place: str | None = None,
        *,
        layout: str | None = None,
    ) -> Tensor:
        """Meta without memory; -1 is a free dimension. Later feeds must match, and land there."""
        return self._make("Declare", name, shape, dtype, place, layout)

    def _make(
        self,
        method: str,
        name: str,
        shape: Any,
        dtype: object,
        place: str | None,
        layout: str | None,
    ) -> Tensor:
        request = build(
            pb.CreateRequest,
            name=name,
            shape=integers(shape, "a dimension"),
            dtype=dtypes.parse_dtype(dtype).code,
            place=optional_place(place),
            layout=layout,
        )
        return Tensor(self._link, self._link.call(method, request))

    def feed(
        self,
        name: str,
        value: Any,
        place: str | None = None,
        *,
        lod: Lod | None = None,
        layout: str | None = None,
        ttl: float | None = None,
        if_revision: int | None = None,
    ) -> Tensor:
        """Stores an array, a tensor, a nested list, a scalar or strings under the name.

        It goes to `place`, else to the name's present place, else to cpu. The name is deleted after
        `ttl` seconds. Unless the name is at `if_revision` (0: absent), Conflict is raised.
        """
        payload = to_payload(value)
        request = build(
            pb.FeedRequest,
            name=name,
            place=optional_place(place),
            lod=lod_levels(lod, payload),
            layout=layout,
            ttl_seconds=ttl,
            if_revision=if_revision,
        )
        upload = Upload()
        upload.put(request.value, payload)
        return Tensor(self._link, self._link.call("Feed", request, upload.streamed))

    def fetch(self, name: str, *, copy: bool = False, framework: str = "numpy") -> Any:
        """The value as it is now, which never changes afterwards. No copy on the same host.

        It is read-only, unless `copy` asks for an array of one's own. `framework` "torch" gives a
        tensor that is safe to write to, and "arrow" a flat Arrow array. From a GPU that this
        process sees too, "torch" gives a CUDA tensor, which must not be written to unless `copy`.
        """
        is_plain = framework == "numpy" and not copy and isinstance(name, str)
        if fetch_cache := self._link.transport().fetch_cache if is_plain else None:
            revision = fetch_cache.revision(name)
            if (current := fetch_cache.get(name, revision)) is not None:
                return current
        request = build(pb.FetchRequest, name=name)
        delivery = self._link.download("FetchStream", request, values.access_for(framework, copy))
        (value,), (item,) = values.convert_all(delivery, framework, copy), delivery.items
        is_dense = value is delivery.arrays[0]
        is_mapped = is_dense and isinstance(value.base, mmap.mmap)
        if fetch_cache and is_dense and item.revision and (is_mapped or item.HasField("data")):
            return fetch_cache.keep(name, revision, value, pinned=is_mapped)
        return value

    def __getitem__(self, name: str) -> Tensor:
        """The handle of a name."""
        infos = self._link.call("Stat", build(pb.StatRequest, names=[name]))
        return Tensor(self._link, infos.tensors[0])

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except (NotFound, InvalidArgument):  # What cannot be a name is not one of the store's.
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self.list())

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The meta of the names that the prefix covers, sorted by name."""
        infos: builtins.list[TensorInfo] = []
        request = build(pb.ListRequest, prefix=prefix)
        while True:
            page = self._link.call("List", request)
            infos += map(tensor_info, page.tensors)
            if not page.next_page_token:
                return infos
            request.page_token = page.next_page_token

    def delete(self, name: str, *, if_revision: int | None = None) -> None:
        """Unbinds the name. Its memory is freed once no alias and no fetched array has it."""
        self._link.call("Delete", build(pb.DeleteRequest, name=name, if_revision=if_revision))

    def delete_all(self, prefix: str, *, if_revision: int | None = None) -> int:
        """Unbinds all that the prefix covers, at one revision, and returns how many names."""
        request = build(pb.DeleteRequest, name=prefix, if_revision=if_revision, recursive=True)
        return int(self._link.call("Delete", request).deleted)

    def publish(
        self,
        prefix: str,
        mapping: Mapping[str, Any],
        place: str | None = None,
        *,
        replace: bool = True,
        attrs: Mapping[str, str] | None = None,
        lod: Mapping[str, Lod] | None = None,
        ttl: float | None = None,
        if_revision: int | None = None,
        replicas: int | None = None,
    ) -> int:
        """Binds every `prefix`/key at one revision, which it returns.

        `replace` drops the prefix's other names and attrs. Identical views, such as tied weights,
        are stored once. `attrs` are strings that come back with `fetch_all`; `lod` is by key.
        With `replicas`, every server of the cluster shows the set and none can change it. The call
        then returns once so many servers hold it.
        """
        request = build(
            pb.PublishRequest,
            prefix=prefix,
            place=optional_place(place),
            merge=not replace,
            attrs=dict(_mapping(attrs, "attrs")),
            ttl_seconds=ttl,
            if_revision=if_revision,
            replicas=replicas,
        )
        streamed = add_members(request, mapping, _mapping(lod, "lod"))
        return int(self._link.call("Publish", request, streamed).revision)

    def fetch_all(
        self,
        prefix: str,
        *,
        since: TensorSet | None = None,
        copy: bool = False,
        framework: str = "numpy",
    ) -> TensorSet:
        """Every tensor under the prefix by key, all from one revision. Options are `fetch`'s.

        With `since`, an earlier result, a tensor that has not changed is not sent again: the new
        result has the very object that `since` has.
        """
        request = build(pb.FetchAllRequest, prefix=prefix)
        prefix, form = request.prefix.removesuffix("/"), (framework, bool(copy))
        earlier: dict[str, Any] = {}
        if since is not None:
            if not isinstance(since, TensorSet) or (since.prefix, since.form) != (prefix, form):
                raise InvalidArgument(
                    f"since must be a result of fetch_all({prefix!r}) with the same options"
                )
            earlier = dict(since)
            request.known.update({k: r for k, r in since.revisions.items() if k in earlier})
            request.known_instance = since._origin or "unknown"
            request.known_tags.update({k: tag for k, tag in since._tags.items() if k in earlier})
        delivery = self._link.download("FetchAll", request, values.access_for(framework, copy))
        result = TensorSet()
        result._origin = delivery.first.instance or self.address
        if since and not delivery.first.instance and since._origin != result._origin:
            # A server of the first release takes any revisions for its own.
            return self.fetch_all(prefix, copy=copy, framework=framework)
        result._tags = {item.key: item.tag for item in delivery.items if item.tag}
        result.prefix, result.form, result.revisions, result.lod = prefix, form, {}, {}
        result.revision, result.attrs = delivery.first.revision, dict(delivery.first.attrs)
        fetched = values.convert_all(delivery, framework, copy)
        for item, value in zip(delivery.items, fetched, strict=True):
            key = item.key
            result[key] = earlier[key] if value is None else value
            result.revisions[key] = item.revision
            if item.lod:
                result.lod[key] = [level.offsets[:] for level in item.lod]
        return result

    def wait(self, name_or_prefix: str, *, after: int = 0, timeout: float | None = None) -> int:
        """Blocks until it exists at a revision above `after`, and returns that revision."""
        request = build(pb.WaitRequest, name=name_or_prefix, after=after, timeout_seconds=timeout)
        return int(self._link.call("Wait", request).revision)

    def places(self) -> builtins.list[str]:
        """The names of the server's places."""
        return [stats.place for stats in self._link.call("Places", admin.PlacesRequest()).places]

    def stats(self, place: str = DEFAULT_PLACE) -> PlaceStats:
        return from_message(PlaceStats, self._link.call("Stats", _place_request(place)))

    def pins(self, place: str = DEFAULT_PLACE) -> builtins.list[PinInfo]:
        """Who holds what, oldest first."""
        pins: builtins.list[PinInfo] = []
        request = admin.PinsRequest(place=parse_place(place))
        while True:
            page = self._link.call("Pins", request)
            pins += (from_message(PinInfo, pin) for pin in page.pins)
            if not page.next_page_token:
                return pins
            request.page_token = page.next_page_token

    def page_map(self, place: str = DEFAULT_PLACE) -> PageMap:
        """What each committed page holds."""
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

    def snapshot(self) -> SnapshotResult:
        """Writes the store to the server's data folder, and returns once that is durable."""
        return from_message(SnapshotResult, self._link.call("Snapshot", admin.SnapshotRequest()))

    def cluster(self) -> ClusterInfo:
        """The servers and the sets of the server's cluster."""
        found = self._link.call("Cluster", cluster_service_pb2.ClusterRequest())
        sets = (
            dataclasses.replace(from_message(ClusterSet, s), holders=tuple(s.holders))
            for s in found.sets
        )
        return ClusterInfo(tuple(found.servers), tuple(sets))

    def drop_replica(self, prefix: str) -> None:
        """Has the server give up its copy of a cluster set. Conflict if the set needs that copy."""
        self._link.call("DropReplica", build(cluster_service_pb2.DropReplicaRequest, prefix=prefix))


def _place_request(place: str) -> admin.PlaceRequest:
    return admin.PlaceRequest(place=parse_place(place))


def _mapping(given: Mapping[str, Any] | None, what: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument(f"a set's {what} must be a mapping by key, not {given!r:.80}")
    return given or {}
