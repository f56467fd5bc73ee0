"""TensorService: each handler turns a request into a call on the store."""

from collections.abc import Callable, Sequence

from tensord import dtypes
from tensord.errors import InvalidArgument
from tensord.sizes import format_sizes
from tensord.v1 import local_pb2
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1.tensor_pb2 import TensorInfo
from tensord_server.ops.registry import write as write_operations
from tensord_server.rpc import decode, encode
from tensord_server.rpc.access import Role
from tensord_server.rpc.calls import Caller, handles
from tensord_server.rpc.cluster_handlers import refuse_outside_cluster
from tensord_server.rpc.decode import optional
from tensord_server.store import edits, feeds, reads, writes
from tensord_server.store.names import check_layout, check_prefix
from tensord_server.store.reads import Readings
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.incoming import Receiver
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


@handles("Create", pb.CreateRequest, Role.write)
def create(store: Store, request: pb.CreateRequest, caller: Caller) -> TensorInfo:
    return encode.info(feeds.create(store, request.name, _blank(store, request, free=False)))


@handles("Declare", pb.CreateRequest, Role.write)
def declare(store: Store, request: pb.CreateRequest, caller: Caller) -> TensorInfo:
    return encode.info(feeds.declare(store, request.name, _blank(store, request, free=True)))


@handles("Feed", pb.FeedRequest, Role.write)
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


@handles("FetchStream", pb.FetchRequest, Role.read)
def fetch_stream(store: Store, request: pb.FetchRequest, caller: Caller) -> Readings:
    if request.HasField("expression"):
        program = decode.program(request.expression)
        return reads.evaluate(store, caller.owner, program, caller.is_there)
    return reads.fetch(store, caller.owner, request.name, with_status=request.with_info)


@handles("Fetch", pb.FetchRequest, Role.read)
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


@handles("Stat", pb.StatRequest, Role.read)
def stat(store: Store, request: pb.StatRequest, caller: Caller) -> pb.TensorInfos:
    statuses = reads.stat(store, decode.stat_names(request))
    return pb.TensorInfos(tensors=[encode.info(s, whole_lod=request.whole_lod) for s in statuses])


@handles("List", pb.ListRequest, Role.read)
def list_page(store: Store, request: pb.ListRequest, caller: Caller) -> pb.ListResponse:
    statuses = reads.listing(store, request.prefix, request.page_token, encode.PAGE_NAMES + 1)
    return encode.list_page(map(encode.info, statuses))


@handles("Delete", pb.DeleteRequest, Role.write)
def delete(store: Store, request: pb.DeleteRequest, caller: Caller) -> pb.DeleteResponse:
    if_revision = optional(request, "if_revision")
    if request.recursive:
        return pb.DeleteResponse(deleted=feeds.delete_all(store, request.name, if_revision))
    feeds.delete(store, request.name, if_revision)
    return pb.DeleteResponse(deleted=1)


@handles("Save", pb.SaveRequest, Role.write)
def save(store: Store, request: pb.SaveRequest, caller: Caller) -> TensorInfo:
    program = decode.program(request.expression)
    if_revision = optional(request, "if_revision")
    return encode.info(edits.save(store, request.name, program, if_revision, caller.is_there))


@handles("Write", pb.WriteRequest, Role.write)
def write(store: Store, request: pb.WriteRequest, caller: Caller) -> TensorInfo:
    return apply_write(store, request, caller.receive, caller.is_there)


def apply_write(
    store: Store, request: pb.WriteRequest, receiver: Receiver, is_wanted: Callable[[], bool]
) -> TensorInfo:
    status = writes.write(
        store,
        request.name,
        write_operations.find(request.operation),
        decode.program(request.operands, streamed=True),
        receiver,
        optional(request, "if_revision"),
        is_wanted,
    )
    return encode.info(status)


@handles("MutableData", local_pb2.MutableDataRequest, Role.write)
def mutable_data(store: Store, request: local_pb2.MutableDataRequest, caller: Caller) -> Readings:
    return writes.map_mutable(store, caller.owner, request.name)


@handles("Resize", pb.ResizeRequest, Role.write)
def resize(store: Store, request: pb.ResizeRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.resize(store, request.name, request.shape))


@handles("Allocate", pb.AllocateRequest, Role.write)
def allocate(store: Store, request: pb.AllocateRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.allocate(store, request.name, request.place))


@handles("ShareData", pb.ShareDataRequest, Role.write)
def share_data(store: Store, request: pb.ShareDataRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.share_data(store, request.name, request.source))


@handles("Split", pb.SplitRequest, Role.write)
def split(store: Store, request: pb.SplitRequest, caller: Caller) -> pb.TensorInfos:
    size, chunks = optional(request, "size"), optional(request, "chunks")
    if (size is not None) + (chunks is not None) + bool(request.sizes) != 1:
        raise InvalidArgument("a split needs exactly one of a size, sizes and a number of chunks")
    if chunks is not None and chunks < 1:
        raise InvalidArgument(f"cannot cut into {chunks} chunks; it must be at least 1")

    def lengths(length: int) -> Sequence[int]:
        each = size if chunks is None else max(1, -(-length // chunks))
        return geometry.part_lengths(length, each, request.sizes)

    parts = edits.split(store, request.name, request.into, request.axis, lengths)
    return pb.TensorInfos(tensors=[encode.info(part) for part in parts])


@handles("SetLod", pb.SetLodRequest, Role.write)
def set_lod(store: Store, request: pb.SetLodRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.set_lod(store, request.name, decode.levels(request.lod)))


@handles("Clear", pb.ClearRequest, Role.write)
def clear(store: Store, request: pb.ClearRequest, caller: Caller) -> TensorInfo:
    return encode.info(edits.clear(store, request.name))


@handles("Rename", pb.RenameRequest, Role.write)
def rename(store: Store, request: pb.RenameRequest, caller: Caller) -> TensorInfo:
    return encode.info(
        edits.rename(store, request.name, request.new_name, overwrite=request.replace)
    )


@handles("Publish", pb.PublishRequest, Role.write)
def publish(store: Store, request: pb.PublishRequest, caller: Caller) -> pb.PublishResponse:
    if request.HasField("replicas"):
        refuse_outside_cluster()
    prefix = check_prefix(request.prefix)
    revision = feeds.publish(
        store,
        prefix,
        decode.members(prefix, request),
        caller.receive,
        place=request.place,
        merge=request.merge,
        attrs=dict(request.attrs),
        ttl_s=optional(request, "ttl_seconds"),
        if_revision=optional(request, "if_revision"),
    )
    return pb.PublishResponse(revision=revision)


@handles("FetchAll", pb.FetchAllRequest, Role.read)
def fetch_all(store: Store, request: pb.FetchAllRequest, caller: Caller) -> Readings:
    known = dict(request.known) if request.known_instance in ("", store.instance) else {}
    return reads.fetch_all(store, caller.owner, request.prefix, known, dict(request.known_tags))


@handles("Wait", pb.WaitRequest, Role.read)
def wait(store: Store, request: pb.WaitRequest, caller: Caller) -> pb.WaitResponse:
    timeout_s = optional(request, "timeout_seconds")
    revision = store.waits.wait(request.name, request.after, timeout_s, caller.is_there)
    return pb.WaitResponse(revision=revision)
