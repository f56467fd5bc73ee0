"""Values on their way into memory, whichever transport brings their bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensord import strings
from tensord.dtypes import DType, Shape
from tensord.errors import InvalidArgument, OutOfMemory
from tensord.places import DEFAULT_PLACE
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import device_of, fill
from tensord_server.tensors.crossing import copy_holder

# Has the client fill these holders with the payloads that it announced.
Receiver = Callable[[Sequence[Holder]], None]


@dataclass(slots=True, eq=False)
class Incoming:
    """A value whose shape and length agree."""

    dtype: DType
    shape: Shape
    nbytes: int
    data: bytes | None  # None: the bytes are still with the client.


def receive(
    scope: Scope, values: Sequence[tuple[Incoming, str]], receiver: Receiver
) -> list[Holder]:
    """Puts each value in a new holder on the place given with it."""
    holders = _allocate_all(scope, values)
    awaited = []
    for (value, _), holder in zip(values, holders, strict=True):
        if value.data is None:
            awaited.append(holder)
        elif device_of(holder.block):
            fill(holder.block, 0, holder.nbytes, [np.frombuffer(value.data, np.uint8)])
        else:
            holder.view()[:] = np.frombuffer(value.data, np.uint8)
    receiver(awaited)
    for (value, _), holder in zip(values, holders, strict=True):
        if not value.dtype.is_string:
            continue
        if device_of(holder.block):
            _check_strings(value, staged := copy_holder(scope, holder, DEFAULT_PLACE))
            scope.discard([staged])
        else:
            _check_strings(value, holder)
    return holders


@packs_if_need_be
def _allocate_all(scope: Scope, values: Sequence[tuple[Incoming, str]]) -> list[Holder]:
    holders: list[Holder] = []
    try:
        for value, place in values:
            holders.append(scope.allocate(place, value.nbytes))
    except OutOfMemory:
        scope.discard(holders)
        raise
    return holders


def _check_strings(value: Incoming, holder: Holder) -> None:
    count = math.prod(value.shape)
    table_bytes = (count + 1) * value.dtype.itemsize
    offsets = holder.view()[:table_bytes].view(np.int64)
    if offsets[0] != 0 or offsets[-1] != holder.nbytes - table_bytes:
        raise InvalidArgument(
            f"the string offsets run from {offsets[0]} to {offsets[-1]}, but must run from 0 to "
            f"{holder.nbytes - table_bytes}, the number of bytes after them"
        )
    try:
        strings.from_payload(value.dtype, count, holder.view()).validate(full=True)
    except pa.ArrowInvalid as error:
        raise InvalidArgument(
            f"bad strings: {error}. Offsets may not fall, and dtype string must be valid UTF-8"
        ) from None
