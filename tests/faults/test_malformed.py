"""10,000 generated messages, half on each lane: no crash, no hang, no internal error, no leak."""

import contextlib
import random
import socket
from collections import Counter

import grpc
import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

import tensord
from harness import ServerProcess, footprint, settle, until
from tensord._common.frames import Connection
from tensord._common.rpcs import METHODS as RPCS
from tensord._common.rpcs import PROTOCOL
from tensord.errors import REASON_METADATA
from tensord.v1 import local_pb2, message_class, tensor_pb2, version_service_pb2
from tensord_server.ops.registry import operation

MESSAGES = 5000
NAMES = ["dense", "text", "blank", "set", "set/a", "new", "", "a//b", "\x1b[0m", "é" * 600]
TEXTS = {
    "name": NAMES,
    "place": ["", "", "", "cpu", "gpu:9", "moon"],
    "operation": ["assign", "scatter_add", "nothing"],
    "text": ["float16", "string", "cpu", "V9", "i4,i4"],
}
NUMBERS = [0, 0, 1, 1, 2, 3, 4, 6, 8, 24, -1, -2, 2**31 - 1, 2**40, 2**62, 2**63 - 1, -(2**63)]
WAITS = {"Wait", "FinishDraft", "RenewLease"}
REALS = [0.0, 0.001, -1.5, float("nan"), float("-inf"), -1e300]


def scalar(rng, field):
    if field.type == Field.TYPE_STRING:
        is_operation = field.containing_type.name == "Operation"
        return rng.choice(
            sorted(operation._operations) if is_operation else TEXTS.get(field.name, NAMES)
        )
    if field.type == Field.TYPE_BYTES:
        return rng.choice([bytes, rng.randbytes])(rng.choice([0, 1, 4, 8, 16, 24]))
    if field.type == Field.TYPE_ENUM:
        return rng.randrange(22)
    if field.type == Field.TYPE_DOUBLE:
        return rng.choice(REALS)
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.5
    number = rng.choice(NUMBERS)
    if field.type == Field.TYPE_UINT32:
        return number % 2**32
    return number % 2**64 if field.type == Field.TYPE_UINT64 else number


def fill(rng, message, depth=0):
    """Sets fields to values that are well formed, near enough to right to get past first checks."""
    fields = list(message.DESCRIPTOR.fields)
    for field in rng.sample(fields, len(fields)):
        held = getattr(message, field.name)
        is_rare = field.containing_oneof or field.name in (
            "lod",
            "floats",
            "ints",
            "uints",
            "bools",
            "strings",
            "blobs",
        )
        if rng.random() < (0.7 if is_rare else 0.1) or (field.message_type and depth > 5):
            continue
        if field.name == "tensor":
            message.tensor = rng.choice(NAMES[:3])
        elif hasattr(held, "items") and hasattr(held, "keys"):
            held[rng.choice(NAMES)] = scalar(rng, field.message_type.fields_by_name["value"])
        elif hasattr(held, "add"):
            for _ in range(rng.randrange(4)):
                fill(rng, held.add(), depth + 1)
        elif hasattr(held, "extend"):
            held.extend(scalar(rng, field) for _ in range(rng.randrange(3)))
        elif field.message_type:
            held.SetInParent()
            fill(rng, held, depth + 1)
        else:
            setattr(message, field.name, scalar(rng, field))
    if hasattr(message, "timeout_seconds"):
        message.timeout_seconds = rng.choice(REALS)
    return message


def damage(rng, data):
    data = bytearray(data)
    match rng.randrange(8):
        case 0:
            del data[rng.randrange(len(data) + 1) :]
        case 1 if data:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        case 2:
            data[rng.randrange(len(data) + 1) : 0] = rng.randbytes(rng.randrange(1, 9))
    return bytes(data)


def request_for(rng, descriptor):
    return damage(rng, fill(rng, message_class(descriptor)()).SerializeToString())


def patience(method):
    """A damaged wait can be a valid one with no end, which its caller is free to give up."""
    return 0.2 if method in WAITS else 60


def over_grpc(rng, channel, method, leases):
    """`leases` gets those that the call is granted."""
    rpc = RPCS[method]
    count = rng.randrange(4) if "header" in rpc.input_type.fields_by_name else 1
    requests = [request_for(rng, rpc.input_type) for _ in range(count)]
    call = channel.stream_stream(f"/{rpc.containing_service.full_name}/{method}")
    replies = call(iter(requests), timeout=patience(method))
    with contextlib.suppress(grpc.RpcError):
        for reply in list(replies):
            if method in ("BeginDraft", "OpenVersion"):
                granted = message_class(rpc.output_type).FromString(reply)
                leases.append(getattr(granted, "lease", granted).id)
        return "OK"
    assert replies.code() is not grpc.StatusCode.INTERNAL, (method, requests, replies.details())
    gave_up = method in WAITS and replies.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return "TIMEOUT" if gave_up else dict(replies.trailing_metadata())[REASON_METADATA]


class RawLocalClient:
    def __init__(self, path):
        self.path, self.connection = path, None

    def open(self):
        self.connection = Connection(socket.socket(socket.AF_UNIX))
        self.connection.socket.connect(self.path)
        self.connection.receive()
        self.connection.send(local_pb2.Join(protocol=PROTOCOL).SerializeToString())
        assert not local_pb2.LocalReply.FromString(self.connection.receive()).HasField("error")

    def send(self, rng, method):
        if self.connection is None:
            self.open()
        descriptor = RPCS[method].input_type
        if header := descriptor.fields_by_name.get("header"):
            method, descriptor = method.removesuffix("Stream"), header.message_type
        elif method == "Clear" and rng.random() < 0.5:
            method = "MutableData"
        envelope = local_pb2.LocalRequest(method=method, body=request_for(rng, descriptor))
        frame = envelope.SerializeToString()
        self.connection.socket.settimeout(patience(method))
        if rng.random() < 0.05:  # The frame itself is broken, and then the connection.
            self.connection.socket.sendall(
                rng.choice([rng.randbytes(12), b"\x09\0\0\0" + frame[:9]])
            )
            self.connection = None
            return "DROPPED"
        self.connection.send(frame)
        try:
            reply = local_pb2.LocalReply.FromString(self.connection.receive())
        except TimeoutError:
            assert method in WAITS
            self.connection = None
            return "TIMEOUT"
        if reply.HasField("reservation") or reply.more:
            self.connection.send(rng.choice([b"", b"junk"]))
            self.connection = None
        assert reply.error.reason != tensor_pb2.REASON_INTERNAL, (envelope, reply.error.message)
        return (
            tensor_pb2.Reason.Name(reply.error.reason)
            .removeprefix("REASON_")
            .replace("UNSPECIFIED", "OK")
        )


def clear(store):
    for top in {name.partition("/")[0] for name in store}:
        store.delete_all(top)
    for space in store.spaces():
        store.remove_space(space.prefix)
    store.set_capacity("cpu", "64MiB")


def reset(store):
    clear(store)
    store.feed("dense", np.arange(24.0).reshape(4, 6), lod=[[0, 1, 4]])
    store.feed("text", [["a", "é"], ["", "Zz"]])
    store.declare("blank", (-1, 2), "int8")
    store.publish("set", {"a": np.zeros(20_000)})


def test_malformed_messages():
    rng, outcomes, leases = random.Random(0), Counter(), []
    methods = [*RPCS, *["Save", "Write", "FetchStream", "Fetch"] * 3]
    with (
        ServerProcess("--log-level", "warning", capacity="64MiB") as server,
        tensord.connect(server.address) as store,
    ):
        store.stats()
        baseline = footprint(server.pid)
        local = RawLocalClient(server.socket_path)
        with grpc.insecure_channel(server.address) as channel:
            for number in range(MESSAGES):
                if number % 50 == 0:
                    reset(store)
                outcomes[over_grpc(rng, channel, rng.choice(methods), leases)] += 1
                outcomes[local.send(rng, rng.choice(methods))] += 1
        for lease in leases:  # Over gRPC they would keep their versions until they run out.
            store._link.call("EndLease", version_service_pb2.EndLeaseRequest(lease=lease))
        del local
        assert min(outcomes[kind] for kind in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")) > 300
        settle(server.pid, baseline)
        clear(store)
        until(lambda: store.stats().allocated_bytes == 0)
        assert store.feed("x", [1, 2]).sum().fetch() == 3
