"""The whole API from the generated stubs alone, on a channel with default options."""

import queue
import struct
import threading
from functools import partial

import grpc
import ml_dtypes
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from harness import MIB, PAGE, proc_status, random_bytes, until
from tensord.limits import (
    MAX_ARGUMENTS,
    MAX_INFOS,
    MAX_LOD_OFFSETS,
    MAX_OPERATIONS,
    MAX_SET_MEMBERS,
)
from tensord.v1 import admin_service_pb2 as admin_pb
from tensord.v1 import tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1.tensor_pb2 import DTYPE_UINT8, Chunk, Value
from tensord_server.rpc.grpc_shell import MAX_STREAMS

CPU = admin_pb.PlaceRequest(place="cpu")
SERVICES = ["tensord.v1.AdminService", "tensord.v1.TensorService"]
FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
LISTS = {
    "bool": ("bools", [True, False]),
    **{f"int{n}": ("ints", [-(2 ** (n - 1)), 2 ** (n - 1) - 1]) for n in (2, 4, 8, 16, 32, 64)},
    **{f"uint{n}": ("ints", [0, 2**n - 1]) for n in (2, 4, 8, 16, 32)},
    "uint64": ("uints", [0, 2**64 - 1]),
    **dict.fromkeys(FLOATS, ("floats", [-1.5, 0.25])),
    **dict.fromkeys(["float8_e4m3fnuz", "float8_e5m2fnuz"], ("floats", [-1.5, 0.25])),
    **dict.fromkeys(["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"], ("floats", [-1.5, 0.5])),
    **dict.fromkeys(["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"], ("floats", [-1.5, 0.5])),
    "float8_e8m0fnu": ("floats", [2.0**100, 0.25]),
    "float4_e2m1fn_x2": ("ints", [0x21, 255]),
    **dict.fromkeys(["complex64", "complex128"], ("floats", [1.0, -2.0, 0.5, 4.0])),
    "string": ("strings", ["é\0", ""]),
    "bytes": ("blobs", [b"\xff", b"a\0"]),
}


def code(dtype):
    return tensor_pb2.DType.Value(f"DTYPE_{dtype.upper()}")


def payload(dtype):
    """The bytes of the dtype's two listed elements."""
    elements = LISTS[dtype][1]
    if dtype in ("string", "bytes"):
        first, second = (e.encode() if dtype == "string" else e for e in elements)
        return struct.pack("<3q", 0, len(first), len(first + second)) + first + second
    parts = {"complex64": "f4", "complex128": "f8", "float4_e2m1fn_x2": "u1"}
    scalar = parts.get(dtype) or getattr(ml_dtypes, dtype, dtype)
    return np.array(elements, scalar).tobytes()


def header(nbytes, name="x"):
    value = Value(dtype=DTYPE_UINT8, shape=[nbytes], streamed_bytes=nbytes)
    return pb.FeedStreamRequest(header=pb.FeedRequest(name=name, value=value))


def chunk(data, offset=None):
    return pb.FeedStreamRequest(chunk=Chunk(data=data, offset=offset))


def download(stream):
    """The first message, the items, and the streamed bytes."""
    messages = list(stream)
    items = [item for message in messages for item in message.items]
    assert len(items) == messages[0].item_count
    return messages[0], items, b"".join(message.chunk.data for message in messages)


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    error = caught.value
    return error.code().name, dict(error.trailing_metadata()).get("tensord-reason"), error.details()


def test_the_lists_cover_every_dtype():
    assert sorted(map(code, LISTS)) == tensor_pb2.DType.values()[1:]


@pytest.mark.parametrize("dtype", LISTS)
def test_lists_and_payloads_agree(tensors, dtype):
    field, elements = LISTS[dtype]
    data, meta = payload(dtype), {"dtype": code(dtype), "shape": [2, 1]}
    listed = Value(**meta, **{field: elements})
    tensors.Feed(pb.FeedRequest(name="listed", value=listed))
    tensors.Feed(pb.FeedRequest(name="whole", value=Value(**meta, data=data)))
    request = pb.FeedRequest(name="streamed", value=Value(**meta, streamed_bytes=len(data)))
    parts = [pb.FeedStreamRequest(header=request), chunk(data[:1]), chunk(b""), chunk(data[1:], 1)]
    tensors.FeedStream(iter(parts))
    for name in ("listed", "whole", "streamed"):
        fetched = tensors.Fetch(pb.FetchRequest(name=name, with_info=True))
        assert (list(fetched.values), fetched.info.name) == ([listed], name)
        _, items, _ = download(tensors.FetchStream(pb.FetchRequest(name=name)))
        (info,) = tensors.Stat(pb.StatRequest(names=[name])).tensors
        assert items == [pb.Item(**meta, data=data, revision=info.revision)]


@pytest.mark.parametrize(
    ("dtype", "number"), [("int4", 8), ("int2", -3), ("uint4", -1), ("uint8", 256)]
)
def test_a_listed_integer_must_fit(tensors, dtype, number):
    request = pb.FeedRequest(name="x", value=Value(dtype=code(dtype), ints=[number]))
    assert f"{number} is out of bounds for {dtype}" in refusal(partial(tensors.Feed, request))[2]


def test_a_large_value_streams_both_ways(tensors):
    data = random_bytes(9 * MIB + 1).tobytes()
    parts = [chunk(data[at : at + 999_999], at) for at in range(0, len(data), 999_999)]
    assert tensors.FeedStream(iter([header(len(data)), *parts])).nbytes == len(data)
    _, (item,), streamed = download(tensors.FetchStream(pb.FetchRequest(name="x")))
    assert (item.streamed_bytes, streamed) == (len(data), data)


@pytest.mark.parametrize("count", [MIB, 5 * MIB])  # As doubles, the first grows past 4 MiB.
def test_unary_fetch_points_to_the_stream(tensors, count):
    tensors.Create(pb.CreateRequest(name="x", dtype=code("float16"), shape=[count]))
    status, _, text = refusal(lambda: tensors.Fetch(pb.FetchRequest(name="x")))
    assert (status, "use FetchStream" in text) == ("INVALID_ARGUMENT", True)


def test_publish_and_fetch_all(tensors):
    data = random_bytes(5 * MIB).tobytes()

    def member(key, nbytes):
        return pb.Member(
            key=key, value=Value(dtype=DTYPE_UINT8, shape=[nbytes], streamed_bytes=nbytes)
        )

    members = [member("a", 3 * MIB), member("b", 2 * MIB), pb.Member(key="c", same_as=0)]
    request = pb.PublishRequest(prefix="set", members=members, attrs={"step": "7"})
    parts = [pb.PublishStreamRequest(header=request)] + [
        pb.PublishStreamRequest(chunk=Chunk(data=data[at : at + PAGE]))
        for at in range(0, len(data), PAGE)
    ]
    revision = tensors.Publish(iter(parts)).revision
    assert tensors.Wait(pb.WaitRequest(name="set")).revision == revision
    first, items, streamed = download(tensors.FetchAll(pb.FetchAllRequest(prefix="set")))
    assert (first.revision, dict(first.attrs), streamed) == (revision, {"step": "7"}, data)
    assert [item.WhichOneof("payload") for item in items] == ["streamed_bytes"] * 2 + ["same_as"]
    known = pb.FetchAllRequest(prefix="set", known={"a": revision, "c": revision})
    _, items, streamed = download(tensors.FetchAll(known))
    assert ([item.unchanged for item in items], streamed) == ([True, False, True], data[3 * MIB :])


def test_listings_and_sets_come_in_pages_that_fit(tensors):
    keys = [f"{number:04}".ljust(1000, "k") for number in range(4500)]
    value = Value(dtype=DTYPE_UINT8, shape=[1000], data=bytes(1000))
    request = pb.PublishRequest(prefix="p", members=[pb.Member(key=k, value=value) for k in keys])
    tensors.Publish(iter([pb.PublishStreamRequest(header=request)]))
    pages = [tensors.List(pb.ListRequest())]
    while token := pages[-1].next_page_token:
        pages.append(tensors.List(pb.ListRequest(page_token=token)))
    assert [info.name[2:] for page in pages for info in page.tensors] == keys
    _, items, _ = download(tensors.FetchAll(pb.FetchAllRequest(prefix="p")))
    assert [item.key for item in items] == keys


def test_admin_calls(tensors, admin):
    admin.Release(CPU)
    for number in range(16):
        tensors.Create(pb.CreateRequest(name=f"t{number}", dtype=DTYPE_UINT8, shape=[MIB]))
    for number in (0, 1, *range(2, 16, 2)):
        tensors.Delete(pb.DeleteRequest(name=f"t{number}"))
    stats = admin.Stats(CPU)
    assert list(admin.Places(admin_pb.PlacesRequest()).places) == [stats]
    assert (stats.allocated_bytes, stats.releasable_bytes) == (7 * MIB, PAGE)
    assert sorted(admin.Map(CPU).live_bytes) == [0] + [MIB] * 7
    assert not admin.Pins(admin_pb.PinsRequest()).pins
    assert admin.Release(CPU).released_bytes == PAGE
    compacted = admin.Compact(admin_pb.CompactRequest())
    assert compacted.released_bytes == 7 * PAGE - admin.Stats(CPU).reserved_bytes >= 2 * PAGE


BAD_STREAMS = {
    "empty": ([], "header"),
    "no header": ([chunk(b"ab")], "header"),
    "header twice": ([header(2), header(2), chunk(b"ab")], "only chunks"),
    "header after the bytes": ([header(2), chunk(b"ab"), header(2)], "only chunks"),
    "blank message": ([header(2), pb.FeedStreamRequest()], "only chunks"),
    "out of order": ([header(4), chunk(b"cd", 2), chunk(b"ab", 0)], "offset 2"),
    "repeated": ([header(4), chunk(b"ab", 0), chunk(b"ab", 0)], "offset 0"),
    "short": ([header(MIB), chunk(b"ab")], f"2 of {MIB}"),
    "long": ([header(2), chunk(b"ab"), chunk(b"c")], "more than the 2"),
    "bytes for an empty value": ([header(0), chunk(b"a")], "more than the 0"),
}


@pytest.mark.parametrize("case", BAD_STREAMS)
def test_a_bad_stream_changes_nothing(tensors, admin, case):
    parts, cause = BAD_STREAMS[case]
    info = tensors.FeedStream(iter([header(1), chunk(b"k")]))
    status, reason, text = refusal(lambda: tensors.FeedStream(iter(parts)))
    assert status == reason == "INVALID_ARGUMENT"
    assert cause in text
    assert list(tensors.List(pb.ListRequest()).tensors) == [info]
    assert admin.Stats(CPU).blocks == 1


BAD_VALUES = {
    "no dtype": (Value(), "dtype"),
    "unknown dtype": (Value(dtype=99), "99"),
    "short data": (Value(dtype=code("int32"), shape=[2], data=bytes(7)), "7"),
    "long data": (Value(dtype=code("int32"), shape=[2], data=bytes(9)), "9"),
    "short list": (Value(dtype=code("int32"), shape=[2], ints=[1]), "2 entries"),
    "wrong list": (Value(dtype=code("int32"), shape=[1], floats=[1]), "floats"),
    "list and data": (Value(dtype=DTYPE_UINT8, shape=[1], ints=[1], data=b"a"), "ints"),
    "out of range": (Value(dtype=DTYPE_UINT8, shape=[1], ints=[256]), "256"),
    "negative": (Value(dtype=DTYPE_UINT8, shape=[-2, 3]), "-2"),
    "huge": (Value(dtype=DTYPE_UINT8, shape=[2**40, 2**40]), str(2**40)),
    "streamed": (Value(dtype=DTYPE_UINT8, shape=[1], streamed_bytes=1), "streaming"),
    "offsets": (Value(dtype=code("bytes"), shape=[1], data=struct.pack("<2q", 0, 9)), "offset"),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_a_bad_value_is_refused(tensors, admin, case):
    value, cause = BAD_VALUES[case]
    status, reason, text = refusal(lambda: tensors.Feed(pb.FeedRequest(name="x", value=value)))
    assert status == reason == "INVALID_ARGUMENT"
    assert cause in text
    assert not tensors.List(pb.ListRequest()).tensors
    assert admin.Stats(CPU).blocks == 0


def test_each_error_has_its_status_and_reason(tensors):
    meta = pb.CreateRequest(name="x", dtype=DTYPE_UINT8, shape=[1])
    huge = pb.CreateRequest(name="y", dtype=DTYPE_UINT8, shape=[2**40])
    tensors.Declare(meta)
    calls = {
        ("NOT_FOUND", "NOT_FOUND"): lambda: list(tensors.FetchStream(pb.FetchRequest(name="y"))),
        ("ALREADY_EXISTS", "ALREADY_EXISTS"): lambda: tensors.Create(meta),
        ("INVALID_ARGUMENT", "INVALID_ARGUMENT"): lambda: tensors.Create(pb.CreateRequest()),
        ("FAILED_PRECONDITION", "NOT_ALLOCATED"): lambda: tensors.Fetch(pb.FetchRequest(name="x")),
        ("ABORTED", "CONFLICT"): lambda: tensors.Delete(pb.DeleteRequest(name="x", if_revision=1)),
        ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"): lambda: tensors.Create(huge),
        ("DEADLINE_EXCEEDED", "TIMEOUT"): lambda: tensors.Wait(
            pb.WaitRequest(name="y", timeout_seconds=0)
        ),
    }
    assert [refusal(call)[:2] for call in calls.values()] == list(calls)


def test_bytes_that_are_no_message_get_a_reason(channel):
    path = "/tensord.v1.TensorService/"
    for call in (
        lambda: channel.unary_unary(path + "Feed")(b"\xff\xff"),
        lambda: channel.unary_unary(path + "Fetch")(b"\x0a\x01\xff"),  # A name that is not UTF-8.
        lambda: channel.stream_unary(path + "FeedStream")(iter([b"\xff\xff"])),
        lambda: list(channel.unary_stream(path + "FetchStream")(b"\xff\xff")),
    ):
        assert refusal(call)[:2] == ("INVALID_ARGUMENT", "INVALID_ARGUMENT")


def test_a_message_over_the_limit_is_refused_by_grpc(tensors):
    value = Value(dtype=DTYPE_UINT8, shape=[64 * MIB], data=bytes(64 * MIB))
    request = pb.FeedRequest(name="x", value=value)
    assert refusal(lambda: tensors.Feed(request))[:2] == ("RESOURCE_EXHAUSTED", None)


def test_counts_past_their_limits_are_refused(tensors):
    tensors.Create(pb.CreateRequest(name="x", dtype=DTYPE_UINT8, shape=[MAX_INFOS + 1]))
    before = tensors.List(pb.ListRequest())

    def fetch(**expression):
        return partial(tensors.Fetch, pb.FetchRequest(expression=expression))

    lod = [{"offsets": [0] * MAX_LOD_OFFSETS + [MAX_INFOS + 1]}]
    members = pb.PublishRequest(prefix="p", members=[{}] * (MAX_SET_MEMBERS + 1))
    for limit, call in (
        (MAX_INFOS, partial(tensors.Stat, pb.StatRequest(names=["x"] * (MAX_INFOS + 1)))),
        (MAX_INFOS, partial(tensors.Split, pb.SplitRequest(name="x", into="p", size=1))),
        (MAX_LOD_OFFSETS, partial(tensors.SetLod, pb.SetLodRequest(name="x", lod=lod))),
        (
            MAX_SET_MEMBERS,
            partial(tensors.Publish, iter([pb.PublishStreamRequest(header=members)])),
        ),
        (MAX_OPERATIONS, fetch(operations=[{"name": "abs"}] * (MAX_OPERATIONS + 1))),
        (MAX_ARGUMENTS, fetch(results=[{"tensor": "x"}] * (MAX_ARGUMENTS + 1))),
    ):
        status, reason, text = refusal(call)
        assert status == reason == "INVALID_ARGUMENT"
        assert str(limit) in text
    assert tensors.List(pb.ListRequest()) == before


def test_long_non_ascii_error_text_arrives(tensors):
    for name in ("語" * 341, "\U000e0001" * 256, "語" * 100_000):
        for _ in range(20):  # gRPC drops oversized metadata at random.
            request = pb.FetchRequest(name=name)
            status, reason, text = refusal(lambda request=request: tensors.Fetch(request))
            assert status == reason
            assert repr(name)[:30] in text


def test_cancelled_streams_leave_nothing(server, tensors, admin):
    tensors.Create(pb.CreateRequest(name="big", dtype=DTYPE_UINT8, shape=[32 * MIB]))

    def cancel(uploads, downloads):
        for _ in range(uploads):
            parts = queue.SimpleQueue()
            call = tensors.FeedStream.future(iter(parts.get, None))
            parts.put(header(MIB))
            parts.put(chunk(bytes(1000)))
            while admin.Stats(CPU).blocks < 2:
                assert not call.done()
            call.cancel()
            parts.put(None)
        for _ in range(downloads):
            stream = tensors.FetchStream(pb.FetchRequest(name="big"))
            next(stream)
            stream.cancel()
        until(lambda: admin.Stats(CPU).blocks == 1 and not admin.Stats(CPU).pinned_bytes)
        return proc_status(server.pid, "RssAnon")

    warm = cancel(200, 200)
    assert cancel(1000, 1000) < warm + 100 * MIB
    assert [info.name for info in tensors.List(pb.ListRequest()).tensors] == ["big"]


def test_streams_past_the_limit_are_refused_and_other_calls_answer(tensors, admin):
    go = threading.Event()

    def slow(name):
        yield header(1, name)
        go.wait()
        yield chunk(b"a")

    calls = [tensors.FeedStream.future(slow(f"s/{n}")) for n in range(MAX_STREAMS)]
    try:
        until(lambda: admin.Stats(CPU).blocks == MAX_STREAMS)
        status, reason, text = refusal(lambda: tensors.FeedStream(iter([header(0)])))
    finally:
        go.set()
    assert status == reason == "UNAVAILABLE"
    assert str(MAX_STREAMS) in text
    assert all(call.result().initialized for call in calls)


@pytest.mark.parametrize("service", ["", *SERVICES])
def test_health(channel, service):
    reply = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection(channel):
    ask = reflection_pb2.ServerReflectionRequest
    requests = [ask(list_services=""), *(ask(file_containing_symbol=name) for name in SERVICES)]
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    listed, *files = stub.ServerReflectionInfo(iter(requests))
    assert {service.name for service in listed.list_services_response.service} >= set(SERVICES)
    for reply, module in zip(files, (admin_pb, pb), strict=True):
        found = reply.file_descriptor_response.file_descriptor_proto
        assert module.DESCRIPTOR.serialized_pb in found
