"""Raw frames on the local socket, as local.proto describes them."""

import mmap
import os
import socket
import struct

import pytest

import tensord
from harness import MIB, until
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1 import admin_service_pb2 as admin_pb
from tensord.v1 import local_pb2 as local
from tensord.v1 import tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb
from tensord_server import Server
from tensord_server.rpc.local import shell as local_shell

CPU = admin_pb.PlaceRequest()
FEED = pb.FeedRequest(
    name="x", value=tensor_pb2.Value(dtype=tensor_pb2.DTYPE_UINT8, shape=[MIB], streamed_bytes=MIB)
)


def frame(body):
    return struct.pack("<I", len(body)) + body


class Lane:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        self.socket.connect(path)
        self.descriptors = []
        self.greeting = local.Greeting.FromString(self.receive())

    def read(self, nbytes):
        data = b""
        while len(data) < nbytes:
            more, descriptors, _, _ = socket.recv_fds(self.socket, nbytes - len(data), 8)
            assert more, "the connection ended"
            self.descriptors += descriptors
            data += more
        return data

    def receive(self):
        return self.read(*struct.unpack("<I", self.read(4)))

    def exchange(self, data):
        self.socket.sendall(data)
        return local.LocalReply.FromString(self.receive())

    def join(self, **fields):
        fields.setdefault("protocol", self.greeting.protocol)
        return self.exchange(frame(local.Join(**fields).SerializeToString()))

    def call(self, method, request=b"", **fields):
        body = request if isinstance(request, bytes) else request.SerializeToString()
        envelope = local.LocalRequest(method=method, body=body, **fields)
        return self.exchange(frame(envelope.SerializeToString()))

    def close(self):
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


@pytest.fixture
def connect(server, channel):
    lanes = []

    def open_lane(path=server.socket_path):
        lanes.append(Lane(path))
        return lanes[-1]

    yield open_lane
    for lane in lanes:
        lane.close()


@pytest.fixture
def lane(connect):
    lane = connect()
    lane.joined = local.Joined.FromString(lane.join().body)
    return lane


def assert_invalid(reply, cause):
    assert reply.error.reason == tensor_pb2.REASON_INVALID_ARGUMENT
    assert cause in reply.error.message


def test_feed_and_fetch_through_the_descriptor(lane, tensors, admin):
    assert lane.greeting.instance == tensors.Hello(pb.HelloRequest()).instance
    assert [region.place for region in lane.joined.regions] == ["cpu"]
    fd, releases = lane.descriptors
    assert os.pread(releases, 16, 0) == bytes(8)
    (slot,) = lane.call("Feed", FEED).reservation.slots
    with mmap.mmap(fd, lane.joined.regions[slot.region].nbytes) as memory:
        memory[slot.offset : slot.offset + MIB] = b"z" * MIB
        assert tensor_pb2.TensorInfo.FromString(lane.exchange(frame(b"")).body).nbytes == MIB
        reply = lane.call("FetchStream", pb.FetchRequest(name="x"))
        (item,) = pb.Download.FromString(reply.body).items
        assert memory[item.offset : item.offset + item.nbytes] == b"z" * MIB
    assert admin.Stats(CPU).pinned_bytes == MIB
    lane.call("", unpin=[item.pin, item.pin, 2**60])
    assert admin.Stats(CPU).pinned_bytes == 0


@pytest.mark.parametrize("joined", [False, True], ids=["at join", "at call"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (frame(b"\xff\xff\xff"), "not a valid"),
        (struct.pack("<I", MAX_MESSAGE_BYTES + 1), str(MAX_MESSAGE_BYTES)),
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
    ],
    ids=["broken", "oversized", "http"],
)
def test_a_bad_frame_gets_an_error_and_ends_the_connection(connect, joined, data, cause):
    lane = connect()
    if joined:
        lane.join()
    assert_invalid(lane.exchange(data), cause)
    assert lane.socket.recv(1) == b""
    assert connect().join().HasField("body")


@pytest.mark.parametrize("data", [b"\x09", frame(bytes(100))[:50]], ids=["length", "message"])
def test_a_truncated_frame_ends_the_session(lane, tensors, admin, data):
    tensors.Create(pb.CreateRequest(name="x", dtype=tensor_pb2.DTYPE_UINT8, shape=[MIB]))
    lane.call("FetchStream", pb.FetchRequest(name="x"))
    lane.socket.sendall(data)
    lane.socket.shutdown(socket.SHUT_WR)
    assert lane.socket.recv(1) == b""
    assert admin.Stats(CPU).pinned_bytes == 0


def test_a_bad_call_leaves_the_connection_in_step(lane):
    assert_invalid(lane.call("Explode"), "Explode")
    assert_invalid(lane.call("語" * MIB), "no method")
    assert_invalid(lane.call("Stat", b"\xff\xff"), "StatRequest")
    for byte in frame(local.LocalRequest(method="Stats").SerializeToString()):
        lane.socket.sendall(bytes([byte]))
    reply = lane.exchange(b"")
    assert admin_pb.PlaceStats.FromString(reply.body).place == "cpu"


@pytest.mark.parametrize("ending", ["dropped", "not empty", "oversized"])
def test_an_unfinished_reservation_is_freed(lane, tensors, admin, ending):
    assert lane.call("Feed", FEED).reservation.slots
    assert admin.Stats(CPU).allocated_bytes == MIB
    if ending == "not empty":
        assert_invalid(lane.exchange(frame(b"a")), "empty frame")
    elif ending == "oversized":
        assert_invalid(lane.exchange(b"\xff" * 4), "over the limit")
    lane.close()
    until(lambda: admin.Stats(CPU).allocated_bytes == 0)
    assert not tensors.List(pb.ListRequest()).tensors


def test_pins_last_until_the_last_connection_of_their_session(connect, lane, tensors, admin):
    tensors.Create(pb.CreateRequest(name="x", dtype=tensor_pb2.DTYPE_UINT8, shape=[MIB]))
    second = connect()
    second.join(session=lane.joined.session)
    reply = second.call("FetchStream", pb.FetchRequest(name="x"))
    second.socket.shutdown(socket.SHUT_WR)
    assert second.socket.recv(1) == b""
    stranger = connect()
    stranger.join()
    stranger.call("", unpin=[pb.Download.FromString(reply.body).items[0].pin])
    assert admin.Stats(CPU).pinned_bytes == MIB
    lane.close()
    until(lambda: admin.Stats(CPU).pinned_bytes == 0)
    assert connect().join(session=lane.joined.session).error.reason == tensor_pb2.REASON_UNAVAILABLE


@pytest.mark.parametrize("early", [False, True], ids=["after", "before"])
def test_an_abandoned_call_keeps_no_pin(lane, tensors, admin, early):
    tensors.Create(pb.CreateRequest(name="x", dtype=tensor_pb2.DTYPE_UINT8, shape=[MIB]))
    lane.call("FetchStream", pb.FetchRequest(name="x"), call=7, abandon=[7] * early)
    if not early:
        lane.call("", abandon=[7])
    assert admin.Stats(CPU).pinned_bytes == 0


def test_connections_past_the_limit_are_refused(connect, monkeypatch):
    monkeypatch.setattr(local_shell, "MAX_CONNECTIONS", 2)
    with Server({"cpu": "8MiB"}) as server:
        for _ in range(2):
            assert connect(server.socket_path).join().HasField("body")
        with pytest.raises(tensord.Unavailable, match="limit of 2 local connections"):
            tensord.connect(f"unix:{server.socket_path}")
