"""TensorService: each handler turns a request into a call on the store."""

import heapq
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from tensord._common import dtypes
from tensord._common.sizes import format_sizes
from tensord.errors import InvalidArgument, PermissionDenied
from tensord.v1 import local_pb2
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1.tensor_pb2 import TensorInfo
from tensord_server.calls import appends, batches, edits, feeds, reads, writes
from tensord_server.catalog.names import check_layout, check_prefix
from tensord_server.memory.pool import Scope
from tensord_server.ops.registry import write as write_operations
from tensord_server.rpc import decode, encode
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.sets import publishing
from tensord_server.sets import reads as set_reads
from tensord_server.sets.deltas import send_deltas
from tensord_server.store.readings import Readings
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.tensor import DEFAULT_LAYOUT, Blank

_UNARY_FETCH_BYTES = 4 << 20  # What a stock client accepts.


def _blank(store: Store, request: pb.CreateRequest, *, free: bool) -> Blank:
    dtype = dtypes.from_code(request.dtype)
    return Blank(
        dtype,
        geometry.check_shape(request.shape, dtype.itemsize, free=free),
        store.pool.place(request.place).name,
        check_layout(request.layout) or DEFAULT_LAYOUT,
    )


def create(store: Store, request: pb.CreateRequest, caller: Caller) -> TensorInfo:
    return encode.info(feeds.create(store, request.name, _blank(store, request, free=False)))


def declare(store: Store, request: pb.CreateRequest, caller: Caller) -> TensorInfo:
    return encode.info(feeds.declare(store, request.name, _blank(store, request, free=True)))


def feed(store: Store, request: pb.FeedRequest, caller: Caller) -> TensorInfo:
    status = feeds.feed(
        store,
        decode.feed(request),
        caller.receive,
        place=request.place,
        ttl_s=optional(request, "ttl_seconds"),
        if_revision=optional(request, "if_revision"),
    )
    return encode.info(status)


def feed_many(store: Store, request: pb.FeedManyRequest, caller: Caller) -> pb.PublishResponse:
    columns, ttl_s = decode.columns(request), optional(request, "ttl_seconds")
    revision = batches.feed_many(store, columns, caller.receive, request.place, ttl_s)
    return pb.PublishResponse(revision=revision)


def fetch_many(store: Store, request: pb.FetchManyRequest, caller: Caller) -> Readings:
    decode.check_batch(len(request.names))
    return batches.fetch_many(store, caller.owner, request.names[:], caller.is_there)


def fetch_stream(store: Store, request: pb.FetchRequest, caller: Caller) -> Readings:
    if request.HasField("expression"):
        program = decode.program(request.expression)
        return reads.evaluate(store, caller.owner, program, caller.is_there, caller.grant.may_write)
    return reads.fetch(
        store, caller.owner, request.name, caller.is_there, with_status=request.with_info
    )


def fetch(store: Store, request: pb.FetchRequest, caller: Caller) -> pb.FetchResponse:
    with fetch_stream(store, request, caller) as readings:
        nbytes = sum(reading.nbytes for reading in readings.items)
        if nbytes <= _UNARY_FETCH_BYTES:
            response = pb.FetchResponse(
                values=[encode.listed_value(reading) for reading in readings.items],
                info=readings.status and encode.info(readings.status),
            )
            if (nbytes := response.ByteSize()) <= _UNARY_FETCH_BYTES:
                return response
    size, limit = format_sizes(nbytes, _UNARY_FETCH_BYTES)
    raise InvalidArgument(
        f"the value takes {size}, over the {limit} that Fetch returns; use FetchStream"
    )


def stat(store: Store, request: pb.StatRequest, caller: Caller) -> pb.TensorInfos:
    statuses = reads.stat(store, decode.stat_names(request))
    return pb.TensorInfos(tensors=[encode.info(s, whole_lod=request.whole_lod) for s in statuses])


def list_page(store: Store, request: pb.ListRequest, caller: Caller) -> pb.ListResponse:
    roots = caller.grant.roots(request.prefix and check_prefix(request.prefix))
    parts = (
        reads.listing(store, root, request.page_token, encode.PAGE_NAMES + 1) for root in roots
    )
    return encode.list_page(map(encode.info, heapq.merge(*parts, key=attrgetter("name"))))


def delete(store: Store, request: pb.DeleteRequest, caller: Caller) -> pb.DeleteResponse:
    if_revision = optional(request, "if_revision")
    if request.recursive:
        return pb.DeleteResponse(deleted=publishing.delete_all(store, request.name, if_revision))
    feeds.delete(store, request.name, if_revision)
    return pb.DeleteResponse(deleted=1)


def save(store: Store, request: pb.SaveRequest, caller: Caller) -> TensorInfo:
    program = decode.program(request.expression)
    may_alias = partial(caller.grant.may_alias, name=request.name)
    terms = optional(request, "if_revision"), caller.is_there, may_alias
    return encode.info(edits.save(store, request.name, program, *terms))


def write(store: Store, request: pb.WriteRequest, caller: Caller) -> TensorInfo:
    status = writes.write(
        store,
        request.name,
        write_operations.find(request.operation),
        decode.program(request.operands, streamed=True),
        caller.receive,
        optional(request, "if_revision"),
        caller.is_there,
    )
    return encode.info(status)


def append(store: Store, request: pb.AppendRequest, caller: Caller) -> pb.AppendResponse:
    done = appends.append(store, decode.appended(request), caller.receive, caller.is_there)
    infos = [encode.info(one.status) for one in done]
    return pb.AppendResponse(first_rows=[one.first_row for one in done], tensors=infos)


def mutable_data(store: Store, request: local_pb2.MutableDataRequest, caller: Caller) -> Readings:
    if not caller.maps_writable:
        raise PermissionDenied("this token could not write when it connected; connect again")
    return writes.map_mutable(store, caller.owner, request.name)


def resize(store: Store, request: pb.ResizeRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.resize(store, request.name, request.shape))


def allocate(store: Store, request: pb.AllocateRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.allocate(store, request.name, request.place))


def share_data(store: Store, request: pb.ShareDataRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.share_data(store, request.name, request.source, caller.is_there))


def split(store: Store, request: pb.SplitRequest, caller: Caller) -> pb.TensorInfos:
    size, chunks = optional(request, "size"), optional(request, "chunks")
    if (size is not None) + (chunks is not None) + bool(request.sizes) != 1:
        raise InvalidArgument("a split needs exactly one of a size, sizes and a number of chunks")
    if chunks is not None and chunks < 1:
        raise InvalidArgument(f"cannot cut into {chunks} chunks; it must be at least 1")

    def lengths(length: int) -> Sequence[int]:
        each = size if chunks is None else max(1, -(-length // chunks))
        return geometry.part_lengths(length, each, request.sizes)

    parts = edits.split(store, request.name, request.into, request.axis, lengths, caller.is_there)
    return pb.TensorInfos(tensors=[encode.info(part) for part in parts])


def set_lod(store: Store, request: pb.SetLodRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.set_lod(store, request.name, decode.levels(request.lod)))


def clear(store: Store, request: pb.ClearRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.clear(store, request.name))


def rename(store: Store, request: pb.RenameRequest, caller: Caller) -> TensorInfo:
    return encode.info(
        edits.rename(store, request.name, request.new_name, overwrite=request.replace)
    )


def publish(store: Store, request: pb.PublishRequest, caller: Caller) -> pb.PublishResponse:
    members = decode.members(check_prefix(request.prefix), request)
    options = decode.publish_options(request)
    return pb.PublishResponse(revision=publishing.publish(store, members, caller.receive, options))


def fetch_all(store: Store, request: pb.FetchAllRequest, caller: Caller) -> Readings:
    revisions = request.known if request.known_instance in ("", store.instance) else {}
    select = None
    if request.HasField("select"):
        select = set_reads.check_selection(decode.parts(request.select.boxes))
    asked = request.prefix, optional(request, "revision"), select
    with (
        Scope(store.pool, caller.is_there) as scope,
        Readings(store, caller.owner).filling() as readings,
    ):
        known = set_reads.Known(revisions, request.known_tags)
        whole = set_reads.read_all(readings, scope, *asked, known, stale=request.stale)
        if whole is not None and request.deltas_from and caller.lane != "local":
            send_deltas(store, readings, whole, request.deltas_from, request.known)
    return readings


def wait(store: Store, request: pb.WaitRequest, caller: Caller) -> pb.WaitResponse:
    terms = request.name, request.after, optional(request, "timeout_seconds"), caller.is_there
    return pb.WaitResponse(revision=store.resolver.wait(*terms) or store.waits.wait(*terms))
