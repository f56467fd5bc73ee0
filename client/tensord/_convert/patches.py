"""Makes whole arrays of the deltas in a download, from the values that the caller still has."""

from collections.abc import Callable, Iterator, Mapping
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
    patches: dict[int, tuple[Item, Array, Array]] = {}
    try:
        for at, item in enumerate(delivery.items):
            if item.delta_digest:
                if (old := _bytes_of(earlier.get(item.key), item)) is None:
                    return False
                patches[at] = item, old, np.empty_like(old)
        threads = threads_for_coding(sum(len(old) for _, old, _ in patches.values()))
        run_all(
            [job for at, one in patches.items() for job in _jobs(delivery.arrays[at], *one)],
            threads,
        )
        run_all([partial(_check, item, new) for item, _, new in patches.values()], threads)
    except (deltas.BadDelta, InvalidArgument):
        return False
    for at, (item, _, new) in patches.items():
        delivery.arrays[at] = array_on(item, new, 0, 0)
    return True


def _jobs(delta: Any, item: Item, old: Array, new: Array) -> Iterator[Callable[[], None]]:
    width = deltas.width_of(dtypes.from_code(item.dtype))
    for frame, (at, length) in zip(
        deltas.frames(delta, len(new)), deltas.windows(len(new)), strict=True
    ):
        yield partial(deltas.decode, frame, old[at : at + length], new[at : at + length], width)


def _check(item: Item, new: Array) -> None:
    if digest(dtypes.from_code(item.dtype), tuple(item.shape), [new]) != item.delta_digest:
        raise deltas.BadDelta("its result fails its digest")


def _bytes_of(value: Any, item: Item) -> Array | None:
    payload = to_payload(value)
    if (payload.dtype.code, payload.shape) != (item.dtype, tuple(item.shape)):
        return None
    return np.ascontiguousarray(payload.parts[0]).reshape(-1).view(np.uint8)
