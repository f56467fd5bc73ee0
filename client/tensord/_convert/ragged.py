"""Sequences of different lengths as one value: their rows end to end, and a LoD."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord._convert.loaded import is_torch
from tensord._convert.payloads import Ragged, to_payload
from tensord.errors import InvalidArgument
from tensord.limits import MAX_RANK, check_lod_size


def ragged(sequences: Any, dtype: object = None, *, levels: int | None = None) -> Ragged:
    """A value to feed, publish or append, from nested lists, arrays or a jagged torch tensor.

    Each depth of lists inside the outermost is a level of the LoD, and so is an array's first axis.
    With `levels` there are only so many, and what lies deeper makes up the rows.
    """
    if levels is not None and (type(levels) is not int or not 1 <= levels <= MAX_RANK):
        raise InvalidArgument(f"levels must be 1 to {MAX_RANK}, not {levels!r:.80}")
    items, lod = _outermost(sequences), []
    while True:
        items = [item if isinstance(item, list | tuple) else _array(item) for item in items]
        lod.append(np.cumsum([0, *map(len, items)]))
        check_lod_size(len(lod), sum(map(len, lod)))
        if any(isinstance(item, np.ndarray) for item in items):
            if levels in (None, len(lod)):
                break
        elif len(lod) == levels or not (levels or _has_sequences(items)):
            break
        items = [inner for item in items for inner in item]
    values = _joined(items, None if dtype is None else dtypes.parse_dtype(dtype))
    # A level needs a sequence, so no sequences at all have no LoD.
    return Ragged(values, lod if len(lod[0]) > 1 else [])


def _outermost(sequences: Any) -> Sequence[Any]:
    if is_torch(sequences) and sequences.is_nested:
        parts: Sequence[Any] = sequences.unbind()
        return parts
    try:
        if not isinstance(sequences, str | bytes):
            return list(sequences)
    except TypeError:
        pass
    raise InvalidArgument(f"ragged takes a list of sequences, not {sequences!r:.80}")


def _has_sequences(items: Sequence[Any]) -> bool:
    first = next((item[0] for item in items if item), 0)
    return isinstance(first, list | tuple | range) or getattr(first, "ndim", 0) > 0


def _array(item: Any) -> Array:
    payload = to_payload(item)
    if payload.dtype.is_string:
        raise InvalidArgument("strings cannot be ragged; feed them flat, and the offsets apart")
    if not payload.shape or payload.lod:
        raise InvalidArgument(f"{item!r:.80} stands where a sequence of rows should")
    return payload.parts[0]


def _joined(items: Sequence[Any], dtype: dtypes.DType | None) -> Array:
    if not any(isinstance(item, np.ndarray) for item in items):
        items = [[row for item in items for row in item]]
    # An empty list has no dtype or width to speak of.
    arrays = [_array(x) for x in items if isinstance(x, np.ndarray) or len(x)] or [np.empty(0)]
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise InvalidArgument(f"the rows have more than one shape: {sorted(shapes)[:2]}")
    if dtype is not None and dtype.is_string:
        raise InvalidArgument("strings cannot be ragged; feed them flat, and the offsets apart")
    try:
        values = np.concatenate(arrays)
    except TypeError as error:
        raise InvalidArgument(f"the sequences have no dtype in common: {error}") from None
    if dtype is None:
        return values
    if values.size and values.dtype.kind in "iu":
        for extreme in (values.min(), values.max()):
            dtypes.check_fits(int(extreme), dtype)
    return values.astype(dtype.numpy)
