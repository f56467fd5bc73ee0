"""For each target that tensord misses, the least that the work can cost from Python.

No row runs tensord's store. A floor that misses the target shows that no tuning could meet it.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.peers import Peer, peer_server, redis_peer, vineyard_peer
from benchmarks.same_host import both_ways
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord._common.parallel import run_all
from tensord.v1 import local_pb2, tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb
from tensord_server.memory.host import SharedBacking


def run() -> Iterator[Row]:
    large = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    with _messages_peer() as bare, redis_peer() as redis:
        puts, _ = both_ways({"": bare, "Redis": redis}, large[:KIB], repeats=500)
    yield Row("floor: the messages of a 1 KiB feed, to a dict", puts[""], puts["Redis"], 0.7)
    yield from _warm_copies(large)
    yield _new_pages(large)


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


def _warm_copies(source: Array) -> Iterator[Row]:
    target = np.ones_like(source)

    def in_parts(count: int, threads: int) -> None:
        parts = zip(np.split(target, count), np.split(source, count), strict=True)
        run_all([partial(np.copyto, *part) for part in parts], threads)

    cores = os.cpu_count() or 1
    with vineyard_peer() as vineyard:
        samples = take_turns(
            {
                "np.copyto": partial(in_parts, 1, 1),
                "threads": partial(in_parts, 2 * cores, cores),
                "pieces": partial(in_parts, len(source) // MIB, 1),
                "Vineyard": partial(vineyard.put, source),
            },
            between=lambda _: vineyard.tidy(),
        )
    best = min(samples["np.copyto"], samples["threads"], key=lambda sample: sample.median)
    work = "floor: a copy of 256 MiB, on one core or on all"
    yield Row(work, Sample("", best.values), samples["Vineyard"], 1.2)
    work = "floor: 256 copies of 1 MiB"
    yield Row(work, Sample("", samples["pieces"].values), samples["np.copyto"], 0.6)


def _new_pages(array: Array) -> Row:
    backing = SharedBacking(array.nbytes)
    offsets = iter(range(0, backing.span_bytes, array.nbytes))

    def commit_and_copy() -> None:
        backing.commit(offset := next(offsets), array.nbytes)
        np.copyto(backing.view(offset, array.nbytes), array)

    with closing(backing), vineyard_peer() as vineyard:
        samples = take_turns(
            {"": commit_and_copy, "Vineyard": partial(vineyard.put, array)}, rounds=5
        )
    work = "floor: 256 MiB of new huge pages, and a copy"
    return Row(work, samples[""], samples["Vineyard"], 2)
