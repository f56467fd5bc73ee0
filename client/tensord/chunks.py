"""Cuts arrays into a stream of bytes, and pours such a stream into buffers.

Neither direction holds more than about one chunk, whatever the size or the strides of the arrays.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tensord.dtypes import Array
from tensord.errors import InvalidArgument
from tensord.limits import CHUNK_BYTES
from tensord.v1 import tensor_pb2


def pieces(array: Array) -> Iterator[Array]:
    """The array's little-endian, row-major bytes, as flat uint8 arrays of at most a chunk."""
    if array.flags.c_contiguous and array.dtype.isnative:
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), CHUNK_BYTES):
            yield flat[start : start + CHUNK_BYTES]
    elif array.nbytes <= CHUNK_BYTES:
        yield from pieces(array.astype(array.dtype.newbyteorder("="), order="C"))
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from pieces(array[start : start + rows])
    else:
        for row in array:
            yield from pieces(row)


def cut(arrays: Iterable[Array]) -> Iterator[tensor_pb2.Chunk]:
    """The arrays' bytes end to end. Small arrays share a chunk."""
    batch: list[bytes] = []  # Copies, since an array need not outlast the request for the next.
    offset = size = 0
    for array in arrays:
        for piece in pieces(array):
            if size + len(piece) > CHUNK_BYTES:
                yield tensor_pb2.Chunk(data=b"".join(batch), offset=offset)
                batch, offset, size = [], offset + size, 0
            batch.append(piece.tobytes())
            size += len(piece)
    if batch:
        yield tensor_pb2.Chunk(data=b"".join(batch), offset=offset)


def pour(chunks: Iterable[tensor_pb2.Chunk], buffers: Iterable[Array], expected: int) -> None:
    """Fills flat uint8 buffers in order. The chunks must hold exactly their `expected` bytes."""
    waiting = iter(buffers)
    room: Array = np.empty(0, np.uint8)
    received = 0
    for chunk in chunks:
        if chunk.HasField("offset") and chunk.offset != received:
            raise InvalidArgument(
                f"a chunk has offset {chunk.offset} where {received} is due; send them in order"
            )
        data = np.frombuffer(chunk.data, np.uint8)
        received += len(data)
        if received > expected:
            raise InvalidArgument(f"the chunks hold more than the {expected} bytes announced")
        while len(data):
            while not len(room):
                room = next(waiting)
            count = min(len(room), len(data))
            room[:count] = data[:count]
            room, data = room[count:], data[count:]
    if received < expected:
        raise InvalidArgument(f"the stream ended after {received} of {expected} bytes")
    for (
        _
    ) in waiting:  # Only empty ones are left, but a staged buffer lands when the next is asked for.
        pass
