"""Makes whole arrays of the deltas in a download, from the values that the caller still has."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensord._common import deltas, dtypes
from tensord._common.digests import digest
from tensord._common.dtypes import Array
from tensord._common.items import array_on
from tensord._common.parallel import run_all, threads_for_coding
from tensord._convert.payloads import to_payload
from tensord._transport.base import Delivery
from tensord.errors import InvalidArgument
from tensord.v1.tensor_service_pb2 import Item


def patch_all(delivery: Delivery, earlier: Mapping[str, Any]) -> bool:
    """Applies a download's deltas. Returns False if a result fails its digest."""
    patched = {at: item for at, item in enumerate(delivery.items) if item.delta_digest}
    jobs, results = [], {}
    try:
        for at, item in patched.items():
            dtype = dtypes.from_code(item.dtype)
            nbytes, width = math.prod(item.shape) * dtype.itemsize, deltas.width_of(dtype)
            if (old := _bytes_of(earlier.get(item.key), item)) is None:
                return False
            new = results[at] = np.empty(nbytes, np.uint8)
            frames = deltas.frames(delivery.arrays[at], nbytes, width)
            for frame, (start, length) in zip(frames, deltas.windows(nbytes), strict=True):
                window = slice(start, start + length)
                jobs.append(partial(deltas.decode, frame, old[window], new[window], width))
        run_all(jobs, threads_for_coding(sum(map(len, results.values()))))
    except (deltas.BadDelta, InvalidArgument):
        return False
    for at, item in patched.items():
        found = digest(dtypes.from_code(item.dtype), tuple(item.shape), [results[at]])
        if found != item.delta_digest:
            return False
        delivery.arrays[at] = array_on(item, results[at], 0, 0)
    return True


def _bytes_of(value: Any, item: Item) -> Array | None:
    payload = to_payload(value)
    if (payload.dtype.code, payload.shape) != (item.dtype, tuple(item.shape)):
        return None
    return np.ascontiguousarray(payload.parts[0]).reshape(-1).view(np.uint8)
