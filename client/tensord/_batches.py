"""Carries many small values in columns, one for each dtype and shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensord._common.payload import Payload
from tensord._convert import values
from tensord._convert.payloads import to_payload
from tensord._requests import build, lod_levels
from tensord._transport.base import Delivery
from tensord.errors import InvalidArgument
from tensord.limits import INLINE_BYTES, MAX_BATCH
from tensord.v1.tensor_service_pb2 import FeedManyRequest

_INLINE_BUDGET_BYTES = 16 << 20  # Of one request. Past it, small payloads are streamed too.


def check_count(count: int) -> None:
    if count > MAX_BATCH:
        raise InvalidArgument(f"a batch of {count} names is over the limit of {MAX_BATCH}")


def add_columns(request: FeedManyRequest, mapping: Mapping[str, Any]) -> list[Payload]:
    """Returns the payloads that the columns announce."""
    if not isinstance(mapping, Mapping):
        raise InvalidArgument(f"give a mapping of names and values, not {type(mapping)}")
    check_count(len(mapping))
    groups: dict[object, tuple[list[str], list[Any]]] = {}
    for name, value in mapping.items():
        if type(value) is np.ndarray and value.dtype.kind not in "OUST":
            form: object = value.dtype, value.shape
        else:
            value = _payload(name, value)
            form = object() if value.lod else (value.dtype, value.shape, value.nbytes)
        if (group := groups.get(form)) is None:
            group = groups[form] = [], []
        group[0].append(name)
        group[1].append(value)
    streamed: list[Payload] = []
    budget = _INLINE_BUDGET_BYTES
    for names, members in groups.values():
        is_plain = type(members[0]) is np.ndarray
        first = _payload(names[0], members[0]) if is_plain else members[0]
        column = build(request.columns.add, names=names, lod=lod_levels(None, first))
        column.value.dtype = first.dtype.code
        column.value.shape.extend(first.shape)
        if first.nbytes >= INLINE_BYTES or first.nbytes * len(names) > budget:
            column.value.streamed_bytes = first.nbytes
            streamed += map(to_payload, members) if is_plain else members
            continue
        budget -= first.nbytes * len(names)
        if is_plain and not members[0].dtype.isnative:
            members = list(map(to_payload, members))
        column.value.data = b"".join([member.tobytes() for member in members])
    return streamed


def unstack(delivery: Delivery, count: int, framework: str, copy: bool) -> list[Any]:
    """The values in the order of their names."""
    found: list[Any] = [None] * count
    singles = Delivery(delivery.first, delivery.items, list(delivery.arrays), delivery.on_gpus)
    for at, item in enumerate(delivery.items):
        if item.is_stack:
            stack, singles.arrays[at] = delivery.arrays[at], None
            assert stack is not None
            if framework == "numpy" and not copy:
                stack.setflags(write=False)
            rows = list(stack) if stack.ndim > 1 else [stack[n, ...] for n in range(len(stack))]
            if framework != "numpy":
                rows = [values.convert(item, row, framework, copy) for row in rows]
            for position, row in zip(item.positions, rows, strict=True):
                found[position] = row
    for item, value in zip(
        delivery.items, values.convert_all(singles, framework, copy), strict=True
    ):
        if not item.is_stack:
            found[item.positions[0]] = value
    return found


def _payload(name: str, value: Any) -> Payload:
    try:
        return to_payload(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name!r:.200}: {error}") from None
