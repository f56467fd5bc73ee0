"""A queue's items on their way to the server. Those of one request travel joined, key by key."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tensord._common import lods
from tensord._common.payload import Payload
from tensord._convert.payloads import Upload, to_payload
from tensord._requests import build, lod_levels
from tensord.errors import InvalidArgument
from tensord.limits import MAX_ITEM_ATTRS_BYTES, MAX_ITEM_ID_BYTES, MAX_PUT_ITEMS
from tensord.v1.queue_service_pb2 import PutItemsRequest

_REQUEST_BYTES = 64 << 20  # Of tensors, which the server frees only together.
_LABEL_BYTES = 256 << 10  # They must fit a set's attrs, where JSON makes them longer.
_REQUEST_OFFSETS = 1 << 20


@dataclass(slots=True)
class Item:
    id: str
    step: int
    attrs: str
    values: dict[str, Payload]


def item_of(values: Any, id: Any, step: Any, attrs: Any) -> Item:
    """Checks an item as the user has given it."""
    if not isinstance(values, Mapping) or not values:
        raise InvalidArgument(f"an item is a mapping with at least one key, not {values!r:.80}")
    if not isinstance(id, str) or not 0 < len(id.encode(errors="replace")) <= MAX_ITEM_ID_BYTES:
        raise InvalidArgument(f"{id!r:.80} is no id: a str of 1 to {MAX_ITEM_ID_BYTES} bytes")
    if step is not None and (not isinstance(step, int | Integral) or not 0 <= int(step) < 1 << 63):
        raise InvalidArgument(f"a step is a whole number from 0 on, not {step!r:.80}")
    payloads = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise InvalidArgument(f"key cannot be {key!r:.80}: it must be a str")
        try:
            payloads[key] = to_payload(value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r:.200}: {error}") from None
    return Item(id, -1 if step is None else int(step), _text_of(attrs) if attrs else "", payloads)


def _text_of(attrs: Any) -> str:
    if not isinstance(attrs, Mapping) or not all(
        isinstance(x, str) for y in attrs.items() for x in y
    ):
        raise InvalidArgument(f"an item's attrs map strings to strings, not {attrs!r:.80}")
    text = json.dumps(dict(attrs), ensure_ascii=False)
    if len(text.encode(errors="replace")) > MAX_ITEM_ATTRS_BYTES:
        raise InvalidArgument(
            f"an item's attrs are over the limit of {MAX_ITEM_ATTRS_BYTES} bytes; put long text "
            "under a key"
        )
    return text


def check_alike(items: Sequence[Item]) -> None:
    def forms(item: Item) -> dict[str, object]:
        return {k: (x.dtype, x.shape[1:], not x.shape, len(x.lod)) for k, x in item.values.items()}

    first = forms(items[0]) if items else {}
    for position, item in enumerate(items[1:], 1):
        if (found := forms(item)) != first:
            key = min(key for key in {*found, *first} if found.get(key) != first.get(key))
            raise InvalidArgument(
                f"item {position} differs from the first under {key!r:.200}; all need the same "
                "keys, dtypes and shapes of rows"
            )


def first_request(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Returns the first items, as many as go in one request, and no more than `most`."""
    items, nbytes, label_bytes, offsets = items[: min(most, MAX_PUT_ITEMS)], 0, 0, 0
    for count, item in enumerate(items):
        label_bytes += 3 * (len(item.id) + len(item.attrs)) + 8 * len(item.values)
        for value in item.values.values():
            nbytes += value.nbytes
            offsets += sum(map(len, value.lod)) if value.lod else 0
        if count and (
            nbytes > _REQUEST_BYTES or label_bytes > _LABEL_BYTES or offsets > _REQUEST_OFFSETS
        ):
            return items[:count]
    return items


def add_items(request: PutItemsRequest, items: Sequence[Item]) -> list[Payload]:
    """Returns the payloads that the request announces."""
    labels, upload = request.labels, Upload()
    try:
        labels.ids.extend([item.id for item in items])
        labels.attrs.extend([item.attrs for item in items])
    except ValueError as error:
        raise InvalidArgument(f"an id or an attr is no text: {error}") from None
    labels.steps.extend([item.step for item in items])
    for key, first in items[0].values.items():
        values = [item.values[key] for item in items]
        labels.lengths.extend(_lengths(values))
        joined = _joined(values)
        upload.put(build(request.members.add, key=key, lod=lod_levels(None, joined)).value, joined)
        if not first.shape:
            request.scalars.append(key)
    return upload.streamed


def _lengths(values: Sequence[Payload]) -> Iterator[int]:
    return (len(x.lod[0]) - 1 if x.lod else x.shape[0] if x.shape else 1 for x in values)


def _joined(values: Sequence[Payload]) -> Payload:
    first = values[0]
    if len(values) == 1 and first.shape:
        return first
    shape = sum([x.shape[0] if x.shape else 1 for x in values]), *first.shape[1:]
    if first.dtype.is_string:  # Each has its offsets, and then its bytes.
        offsets = [np.frombuffer(x.parts[0].tobytes(), np.int64) for x in values]
        parts = (*lods.join([[one] for one in offsets]), *(y for x in values for y in x.parts[1:]))
        return Payload(first.dtype, shape, parts)
    parts = tuple([part for value in values for part in value.parts])
    return Payload(
        first.dtype, shape, parts, lods.join([x.lod for x in values]) if first.lod else ()
    )
