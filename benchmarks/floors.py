"""For each target that tensord misses, the least that the work can cost from Python.

No row runs tensord's store. A floor that misses the target shows that no tuning could meet it.
"""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from benchmarks.measure import KIB, MIB, Row, take_turns
from benchmarks.peers import Peer, peer_server, redis_peer
from benchmarks.same_host import both_ways
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord.v1 import local_pb2, tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb


def run() -> Iterator[Row]:
    large = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    with _messages_peer() as bare, redis_peer() as redis:
        puts, _ = both_ways({"": bare, "Redis": redis}, large[:KIB], repeats=500)
    yield Row("floor: the messages of a 1 KiB feed, to a dict", puts[""], puts["Redis"], 0.7)
    yield _pieces(large)


@contextmanager
def _messages_peer() -> Iterator[Peer]:
    with peer_server("messages") as running, closing(socket.socket(socket.AF_UNIX)) as sock:
        sock.connect(f"\0{running.address}")
        connection = Connection(sock)

        def call(method: str, body: bytes) -> bytes:
            connection.send(local_pb2.LocalRequest(method=method, body=body).SerializeToString())
            return local_pb2.LocalReply.FromString(connection.receive()).body

        def put(array: Array) -> object:
            request = pb.FeedRequest(name="x")
            request.value.dtype, request.value.data = tensor_pb2.DTYPE_UINT8, array.tobytes()
            request.value.shape.extend(array.shape)
            return tensor_pb2.TensorInfo.FromString(call("Feed", request.SerializeToString()))

        def get() -> Array:
            body = call("FetchStream", pb.FetchRequest(name="x").SerializeToString())
            item = pb.Download.FromString(body).items[0]
            return np.ndarray(item.shape[:], np.uint8, item.data)

        yield Peer(put, get)


def _pieces(source: Array) -> Row:
    target = np.ones_like(source)

    def in_parts(count: int) -> None:
        for part in zip(np.split(target, count), np.split(source, count), strict=True):
            np.copyto(*part)

    count = len(source) // MIB
    samples = take_turns({"": partial(in_parts, count), "np.copyto": partial(in_parts, 1)})
    return Row("floor: 256 copies of 1 MiB", samples[""], samples["np.copyto"], 0.6)
