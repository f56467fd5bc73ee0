"""From rows and their offsets back to sequences: as nested lists, or padded to one length."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._common.dtypes import Array
from tensord._convert.loaded import is_torch
from tensord._convert.payloads import Ragged
from tensord.errors import InvalidArgument


def unragged(values: Any, lod: Sequence[Sequence[int]] | None = None) -> list[Any]:
    """The inverse of `ragged`: a list for each level of the LoD, around views of the values."""
    values, levels = _checked(values, lod)
    for level in reversed(levels):
        values = [values[low:high] for low, high in itertools.pairwise(level.tolist())]
    return list(values)


def padded(
    values: Any,
    lod: Sequence[Sequence[int]] | None = None,
    *,
    fill: Any = 0,
    length: int | None = None,
    side: str = "right",
) -> tuple[Any, Any]:
    """Returns the innermost sequences padded to one length, and a mask that is True where not.

    Both are torch tensors if the values are. `length` is by default that of the longest.
    """
    values, levels = _checked(values, lod)
    lengths = np.diff(levels[-1])
    longest = int(lengths.max(initial=0))
    if side not in ("left", "right"):
        raise InvalidArgument(f'side is "left" or "right", not {side!r:.80}')
    if length is not None and length < longest:
        raise InvalidArgument(f"a sequence of {longest} rows does not fit a length of {length}")
    mask: Any = np.arange(longest if length is None else length) < lengths[:, None]
    mask = mask[:, ::-1].copy() if side == "left" else mask
    shape = *mask.shape, *values.shape[1:]
    if is_torch(values):
        from tensord._convert.torch_arrays import torch

        result, mask = values.new_full(shape, fill), torch.from_numpy(mask).to(values.device)
    else:
        result = np.full(shape, fill, values.dtype)
    result[mask] = values
    return result, mask


def _checked(values: Any, lod: Sequence[Sequence[int]] | None) -> tuple[Any, list[Array]]:
    given: Any = lod
    if type(values) is Ragged and lod is None:
        values, given = values.values, values.lod or [[0]]
    if not hasattr(values, "shape") or not values.shape or given is None or not len(given):
        raise InvalidArgument("give an array of rows and its LoD, or what tensord.ragged returns")
    levels = [np.asarray(level) for level in given]
    if any(level.ndim != 1 or level.dtype.kind not in "iu" or not len(level) for level in levels):
        raise InvalidArgument(f"a LoD is a list of levels, such as [[0, 2, 5]], not {lod!r:.80}")
    ends = [*(len(level) - 1 for level in levels[1:]), len(values)]
    for number, (level, end) in enumerate(zip(levels, ends, strict=True)):
        if level[0] != 0 or level[-1] != end or (level[1:] < level[:-1]).any():
            raise InvalidArgument(f"LoD level {number} must rise from 0 to {end}")
    return values, [level.astype(np.int64) for level in levels]
