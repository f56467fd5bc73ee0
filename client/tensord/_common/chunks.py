"""Cuts arrays into a stream of bytes, and pours such a stream into buffers.

Neither direction holds more than about one chunk, whatever the size or the strides of the arrays.
The messages are framed here, because protobuf would copy each chunk three more times to send it
and twice more to receive it. Every stream's message has its `Chunk` as field 2.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument
from tensord.limits import CHUNK_BYTES

Parser = Callable[[bytes], Any]  # Parses a message of the stream.

_CHUNK, _DATA, _OFFSET = b"\x12", b"\x0a", b"\x10"  # The fields' tags.
_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
_HEAD = re.compile(_CHUNK + _VARINT + _DATA + _VARINT)


class Truncated(InvalidArgument):
    """A stream has ended early. On a server, grpcio may report a sender's death as just that."""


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


def cut(arrays: Iterable[Array]) -> Iterator[bytes]:
    """The arrays' bytes end to end, as messages with a chunk each. Small arrays share one."""
    batch: list[bytes | memoryview] = []
    offset = size = 0
    for array in arrays:
        for piece in pieces(array):
            if size + len(piece) > CHUNK_BYTES:
                yield _message(batch, offset, size)
                batch, offset, size = [], offset + size, 0
            size += len(piece)
            if size == CHUNK_BYTES:
                yield _message([*batch, piece.data], offset, size)
                batch, offset, size = [], offset + size, 0
            else:  # A copy, since an array need not outlast the request for the next.
                batch.append(piece.tobytes())
    if batch:
        yield _message(batch, offset, size)


def _message(parts: Sequence[bytes | memoryview], offset: int, size: int) -> bytes:
    head, tail = _DATA + _varint(size), _OFFSET + _varint(offset)
    return b"".join([_CHUNK, _varint(len(head) + size + len(tail)), head, *parts, tail])


def _varint(number: int) -> bytes:
    septets = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(septet | 0x80 for septet in septets[:-1]), septets[-1]])


def _data_of(message: bytes, offset: int, parse: Parser) -> bytes | memoryview:
    """A message that is just as `cut` would write it is read in place; protobuf reads the rest."""
    tail = _OFFSET + _varint(offset)
    if (found := _HEAD.match(message)) and message.endswith(tail):
        data = memoryview(message)[found.end() : -len(tail)]
        lengths = len(message) - found.end(1), len(message) - len(tail) - found.end()
        if lengths[1] >= 0 and found.groups() == tuple(map(_varint, lengths)):
            return data
    parsed = parse(message)
    if not parsed.HasField("chunk"):
        raise InvalidArgument("after its header, a stream may have only chunks")
    if parsed.chunk.HasField("offset") and parsed.chunk.offset != offset:
        raise InvalidArgument(
            f"a chunk has offset {parsed.chunk.offset} where {offset} is due; send them in order"
        )
    return bytes(parsed.chunk.data)


def pour(messages: Iterable[bytes], parse: Parser, buffers: Iterable[Array], expected: int) -> None:
    """Fills flat uint8 buffers in order. The chunks must hold exactly their `expected` bytes."""

    def checked() -> Iterator[Array]:
        received = 0
        for message in messages:
            data = np.frombuffer(_data_of(message, received, parse), np.uint8)
            received += len(data)
            if received > expected:
                raise InvalidArgument(f"the chunks hold more than the {expected} bytes announced")
            yield data
        if received < expected:
            raise Truncated(f"the stream ended after {received} of {expected} bytes")

    spread(checked(), buffers)


def spread(sources: Iterable[Array], buffers: Iterable[Array]) -> None:
    """Copies flat uint8 arrays end to end into others, which are as long in all."""
    waiting = iter(buffers)
    room: Array = np.empty(0, np.uint8)
    for data in sources:
        while len(data):
            while not len(room):
                room = next(waiting)
            count = min(len(room), len(data))
            room[:count] = data[:count]
            room, data = room[count:], data[count:]
    # Only empty buffers are left, but a staged one lands when the next is asked for.
    for _ in waiting:
        pass
