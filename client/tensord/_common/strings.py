"""Strings between Python, Arrow and a payload: int64 offsets, and then the bytes.

This module loads pyarrow, so the client imports it only when it meets strings.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensord._common.dtypes import BYTES, STRING, Array, DType
from tensord.errors import InvalidArgument

_ARROW_TYPES = {STRING: pa.large_string(), BYTES: pa.large_binary()}


def from_payload(dtype: DType, count: int, payload: Array, slots: int = 0) -> pa.Array:
    """A flat Arrow array on the payload's own memory, whose table may have more `slots`."""
    buffer = pa.py_buffer(payload)
    split = (max(count, slots) + 1) * dtype.itemsize
    return pa.Array.from_buffers(_ARROW_TYPES[dtype], count, [None, buffer[:split], buffer[split:]])


def to_payload(array: pa.Array) -> tuple[Array, Array]:
    """The two parts of the payload of a large_string or large_binary array."""
    if not len(array):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, table, data = array.buffers()
    offsets = np.frombuffer(table, np.int64, len(array) + 1, array.offset * 8)
    text = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0] if offsets[0] else offsets, text


def from_objects(items: Sequence[Any], when_empty: DType) -> tuple[DType, pa.Array]:
    """Makes an Arrow array of a flat list of str, or of bytes."""
    kinds = set(map(type, items))
    if not kinds:
        dtype = when_empty
    elif all(issubclass(kind, str) for kind in kinds):
        dtype = STRING
    elif all(issubclass(kind, bytes | bytearray) for kind in kinds):
        dtype = BYTES
    else:
        raise InvalidArgument(
            f"the value holds {' and '.join(sorted(kind.__name__ for kind in kinds))} objects; "
            "it must be numbers in a numeric dtype, all str or all bytes, in rows of one length"
        )
    try:
        return dtype, pa.array(items, _ARROW_TYPES[dtype])
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{error.object!r:.80} is not valid Unicode ({error.reason}); feed it as bytes"
        ) from None


def from_arrow(array: pa.Array | pa.ChunkedArray) -> tuple[DType, pa.Array] | None:
    """Converts an Arrow array of any string or binary type. Returns None for other types."""
    if array.null_count:
        raise InvalidArgument(f"the Arrow array has {array.null_count} nulls; fill_null() them")
    if pa.types.is_dictionary(array.type):
        return from_arrow(array.cast(array.type.value_type))
    name = str(array.type)
    if pa.types.is_nested(array.type) or not ("string" in name or "binary" in name):
        return None
    dtype = STRING if "string" in name else BYTES
    large = array.cast(_ARROW_TYPES[dtype])
    return dtype, large.combine_chunks() if isinstance(large, pa.ChunkedArray) else large
