"""Values on their way into memory, whichever transport brings their bytes."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensord._common import strings
from tensord._common.dtypes import DType, Shape
from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.memory.accounts import Account
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import Target
from tensord_server.tensors.crossing import copy_holder
from tensord_server.untracked import untrack

# Has the client fill these targets with the payloads that it announced.
Receiver = Callable[[Sequence[Target]], None]


@dataclass(slots=True, eq=False)
class Incoming:
    """A value whose shape and length agree."""

    dtype: DType
    shape: Shape
    nbytes: int
    data: bytes | memoryview | None  # None: the bytes are still with the client.


def receive(
    scope: Scope,
    values: Sequence[Incoming],
    places: Sequence[str],
    receiver: Receiver,
    names: Sequence[str] = (),
) -> list[Holder]:
    """Puts each value in a new holder, on the place that has its position."""
    holders = allocate_all(scope, values, places, names)
    awaited = []
    for value, holder in zip(values, holders, strict=True):
        if value.data is None:
            awaited.append(holder)
        else:
            block = holder.block
            block.allocator.backing.write(block.offset, value.data)
    receiver(awaited)
    for value, holder in zip(values, holders, strict=True):
        if value.dtype.kind == "s":
            check_strings(scope, value, holder)
    return holders


@retry_after_compact
def allocate_all(
    scope: Scope, values: Sequence[Incoming], places: Sequence[str], names: Sequence[str] = ()
) -> list[Holder]:
    """A new holder for each value, with nothing in it yet. `names` say whose each is."""
    if len(values) == 1 and not names:
        return [scope.allocate(places[0], values[0].nbytes)]
    accounts, own_name = scope.pool.accounts, scope.name
    payers = list(map(accounts.of, names)) if names else [None] * len(values)
    if names and not scope.uncharged_bytes:
        totals: Counter[Account] = Counter()
        for value, payer in zip(values, payers, strict=True):
            if payer:
                for account in payer.chain():
                    totals[account] += value.nbytes
        for account, nbytes in totals.items():
            accounts.check_fits(account, nbytes)
    holders: list[Holder] = []
    untrack(holders)
    try:
        for (place, _), run in itertools.groupby(zip(places, payers, strict=True)):
            scope.name = names[len(holders)] if names else own_name
            same = values[len(holders) : len(holders) + sum(1 for _ in run)]
            for made in scope.allocate_all(place, [value.nbytes for value in same]):
                holders += made
    except OutOfMemory:
        scope.discard(holders)
        raise
    finally:
        scope.name = own_name
    return holders


def check_strings(scope: Scope, value: Incoming, holder: Holder) -> None:
    """Refuses a payload that has arrived in the holder, unless it is well formed."""
    host = scope.pool.place(holder.place).host
    readable = holder if host == holder.place else copy_holder(scope, holder, host)
    _check_strings(value, readable)
    scope.discard({readable} - {holder})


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
