"""Builds string tensors from Arrow arrays, a small batch at a time.

Arrow's kernels put their results on the heap. On a batch that is a few hundred KiB, which stay in
the cache until they are copied to the place, so no result is ever whole on the heap.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord._common.dtypes import STRING, Array
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope

_BATCH_BYTES = 256 << 10
_BATCH_STRINGS = 16 << 10


def offsets_of(array: pa.Array) -> Array:
    """Returns the offsets of an array's strings in its buffer. The first need not be 0."""
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def text_bytes(array: pa.Array) -> int:
    offsets = offsets_of(array)
    return int(offsets[-1] - offsets[0])


def lengths_at(array: pa.Array, positions: Array) -> Array:
    offsets = offsets_of(array)
    lengths: Array = offsets[1:][positions]
    lengths -= offsets[positions]
    return lengths


def batches(ends: Array, origin: int = 0) -> Iterator[slice]:
    """Cuts strings that end at these offsets into runs: small ones, or of one long string."""
    start = 0
    while start < len(ends):
        window = ends[start : start + _BATCH_STRINGS]
        stop = start + max(1, int(window.searchsorted(origin + _BATCH_BYTES, "right")))
        yield slice(start, stop)
        start, origin = stop, int(ends[stop - 1])


def take(array: pa.Array, positions: Array) -> pa.Array:
    """Takes one batch of strings. A single string, which may be long, is not copied."""
    if len(positions) == 1:
        return array.slice(int(positions[0]), 1)
    return pc.take(array, positions, boundscheck=False)


def empties(kind: pa.DataType, count: int) -> Iterator[pa.Array]:
    batch = pa.repeat(pa.scalar("", kind), min(count, _BATCH_STRINGS))
    return (batch[: count - start] for start in range(0, count, _BATCH_STRINGS))


def build(scope: Scope, place: str, parts: Iterable[pa.Array], count: int, nbytes: int) -> Holder:
    """The payload of the parts' `count` strings. If `nbytes` is not their length, it is copied."""
    table_bytes = (count + 1) * STRING.itemsize
    holder = scope.allocate(place, table_bytes + nbytes)
    holder.view()[: STRING.itemsize] = 0
    done, end = 0, table_bytes

    def resized(size: int) -> Holder:
        other = scope.allocate(place, size)
        other.view()[:end] = holder.view()[:end]
        scope.made.remove(holder)
        scope.pool.ledger.unclaim((), (holder,))
        return other

    for part in parts:
        scope.checkpoint()
        offsets = offsets_of(part)
        length = int(offsets[-1] - offsets[0])
        if end + length > holder.nbytes:
            holder = resized((end + length) * 5 // 4)
        payload = holder.view()
        table = payload[:table_bytes].view(np.int64)[done + 1 : done + len(offsets)]
        np.add(offsets[1:], end - table_bytes - offsets[0], out=table)
        if length:
            text = np.frombuffer(part.buffers()[2], np.uint8, length, int(offsets[0]))
            payload[end : end + length] = text
        done, end = done + len(part), end + length
    assert done == count
    return holder if end == holder.nbytes else resized(end)
