"""The arrays of a download's items."""

from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord.v1.tensor_service_pb2 import Item


def array_on(item: Item, buffer: Any, offset: int, nbytes: int) -> Array:
    """The item's elements in a buffer; for strings, its payload."""
    dtype = dtypes.from_code(item.dtype)
    if dtype.kind == "s":
        return np.ndarray((nbytes,), np.uint8, buffer, offset)
    strides = item.strides
    return np.ndarray(item.shape[:], dtype.numpy, buffer, offset, strides[:] if strides else None)


def own_array(item: Item, awaited: list[Array]) -> Array | None:
    """The array of an item that is not in shared memory. Bytes yet to come go in `awaited`."""
    match item.WhichOneof("payload"):
        case "data":
            data = bytearray(item.data)  # Python shares its shortest `bytes` among all their users.
            return array_on(item, data, 0, len(data))
        case "streamed_bytes":
            awaited.append(np.empty(item.streamed_bytes, np.uint8))
            if item.delta_digest:
                return awaited[-1]
            return array_on(item, awaited[-1], 0, item.streamed_bytes)
    return None
