"""The client: `connect`, and the calls that are about single names."""

from __future__ import annotations

import builtins
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from tensord import _batches
from tensord._admin_calls import AdminCalls
from tensord._common import dtypes
from tensord._common.addresses import DEFAULT_ADDRESS
from tensord._common.places import DEFAULT_PLACE
from tensord._convert import values
from tensord._convert.payloads import Upload, to_payload
from tensord._fleet_calls import FleetCalls
from tensord._requests import Lod, add_rows, build, lod_levels, optional_place
from tensord._set_calls import SetCalls
from tensord._transport.link import Link, Options
from tensord.credentials import Tls, parse_tls, token_from_environment
from tensord.errors import InvalidArgument, NotFound
from tensord.expressions import Operations, integers
from tensord.handles import Tensor, evaluate, stat
from tensord.queues import Queue, delete_queue, open_queue, stats_of
from tensord.results import QueueStats, TensorInfo, tensor_info
from tensord.v1 import tensor_service_pb2 as pb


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


class Store(SetCalls, AdminCalls, FleetCalls):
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

    @property
    def closed(self) -> bool:
        return self._link.is_closed

    def queue(
        self, name: str, *, capacity: int | None = None, producer: str | None = None
    ) -> Queue:
        """Returns the queue of that name, on whichever server has it. It is made here if need be.

        `capacity` is the most items that may be there: at first 4,096, and later as it is.
        `producer` names this client's puts, by default as the host and the process id.
        """
        return open_queue(self._link, name, capacity, producer)

    def queues(self) -> builtins.list[QueueStats]:
        """Lists the queues that live on this server."""
        return stats_of(self._link)

    def delete_queue(self, name: str) -> None:
        """Deletes a queue with its items. If its server has gone, the cluster forgets it."""
        delete_queue(self._link, name)

    def close(self) -> None:
        """Ends the client and its handles. Arrays that it fetched stay valid.

        It first waits for the commit of each draft that it has left with `wait=False`.
        """
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._link.close(waits=kind is None)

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

    def feed_many(
        self, mapping: Mapping[str, Any], place: str | None = None, *, ttl: float | None = None
    ) -> int:
        """As `feed` for each name, at one revision, which it returns. The names may be any."""
        request = build(pb.FeedManyRequest, place=optional_place(place), ttl_seconds=ttl)
        streamed = _batches.add_columns(request, mapping)
        return int(self._link.call("FeedMany", request, streamed).revision)

    def append(
        self, mapping: Mapping[str, Any], *, lod: Mapping[str, Lod] | None = None
    ) -> dict[str, int]:
        """Adds rows to tensors that exist, at one revision. Returns each one's first new index.

        `lod` has, by name, the LoD of the new rows alone.
        """
        if not (isinstance(mapping, Mapping) and isinstance(lod, Mapping | None)):
            raise InvalidArgument("append takes its rows, and any lod, as mappings by name")
        if not mapping:
            return {}
        streamed = add_rows(request := pb.AppendRequest(), mapping, lod or {})
        return dict(
            zip(mapping, self._link.call("Append", request, streamed).first_rows, strict=True)
        )

    def evaluate(
        self, *expressions: Any, copy: bool = False, framework: str = "numpy"
    ) -> tuple[Any, ...]:
        """The values of handles and expressions, all from one moment, in one round trip.

        What they have in common is worked out once. The options are those of `fetch`.
        """
        for one in expressions:
            if not isinstance(one, Operations):
                raise InvalidArgument(
                    f"{one!r:.80} is no handle or expression; pass each by itself"
                )
            if (other := one.link.options.address) != self.address:
                raise InvalidArgument(f"an expression is on {other}, and this is {self.address}")
        sources = [one.source for one in expressions]
        return tuple(evaluate(self._link, sources, framework, copy) if sources else ())

    def fetch_many(
        self, names: Iterable[str], *, copy: bool = False, framework: str = "numpy"
    ) -> builtins.list[Any]:
        """As `fetch` for each name, all from one revision."""
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise InvalidArgument(f"give a list of names, not {names!r:.80}")
        _batches.check_count(len(listed := builtins.list(names)))
        request = build(pb.FetchManyRequest, names=listed)
        delivery = self._link.download("FetchMany", request, values.access_for(framework, copy))
        return _batches.unstack(delivery, len(listed), framework, copy)

    def fetch(self, name: str, *, copy: bool = False, framework: str = "numpy") -> Any:
        """The value as it is now, which never changes afterwards. No copy on the same host.

        It is read-only, unless `copy` asks for an array of one's own. `framework` "torch" gives a
        tensor that is safe to write to, and "arrow" a flat Arrow array. From a GPU that this
        process sees too, "torch" gives a CUDA tensor, which must not be written to unless `copy`.
        """
        if (index := self._link.patiently().index) and type(name) is str:  # noqa: SIM102
            if (found := index.find(name)) and (array := index.value(found)) is not None:
                if framework != "numpy":
                    values.access_for(framework, copy)
                return values.convert(found[2].item, array, framework, copy)
        request = build(pb.FetchRequest, name=name)
        return values.download(self._link, "FetchStream", request, framework, copy)[0]

    def __getitem__(self, name: str) -> Tensor:
        """The handle of a name."""
        return Tensor(self._link, stat(self._link, name))

    def __contains__(self, name: str) -> bool:
        if (index := self._link.patiently().index) and type(name) is str and index.has(name):
            return True
        try:
            self[name]
        except (NotFound, InvalidArgument):  # What cannot be a name is not one of the store's.
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self.list())

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The meta of the names that the prefix covers, sorted by name."""
        pages = self._link.pages("List", build(pb.ListRequest, prefix=prefix))
        return [tensor_info(info) for page in pages for info in page.tensors]

    def delete(self, name: str, *, if_revision: int | None = None) -> None:
        """Unbinds the name. Its memory is freed once no alias and no fetched array has it."""
        self._link.call("Delete", build(pb.DeleteRequest, name=name, if_revision=if_revision))

    def touch(self, name_or_prefix: str, *, ttl: float | None = None) -> int:
        """Counts as a use of all that it covers, and returns how many names those are.

        With `ttl` they are deleted so many seconds from now. No revision changes.
        """
        request = build(pb.TouchRequest, name=name_or_prefix, ttl_seconds=ttl)
        return int(self._link.call("Touch", request).touched)

    def wait(self, name_or_prefix: str, *, after: int = 0, timeout: float | None = None) -> int:
        """Blocks until it exists at a revision above `after`, and returns that revision."""
        request = build(pb.WaitRequest, name=name_or_prefix, after=after, timeout_seconds=timeout)
        return int(self._link.call("Wait", request).revision)
