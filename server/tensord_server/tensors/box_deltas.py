"""Deltas of a box of a tensor. They need neither version's bytes beyond the box."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._common import deltas as codec
from tensord._common.dtypes import Array, DType, Shape
from tensord._common.numpy_codec import differences
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.tensor import Tensor


def cut(deltas: Any, dtype: DType, shape: Shape, box: Box) -> list[bytes] | None:
    """Makes the frames of a box's deltas from its tensor's. None if a raw frame is in the way."""
    found: list[bytes] = []
    for frames in codec.chain(deltas, math.prod(shape) * dtype.itemsize):
        if (made := _cut_one(frames, dtype, shape, box)) is None:
            return None
        found += made
    return found


def _cut_one(frames: Sequence[Array], dtype: DType, shape: Shape, box: Box) -> list[bytes] | None:
    width = codec.width_of(dtype)
    if (parts := dtype.itemsize // width) > 1:  # The codec sees a complex number as two integers.
        shape, box = (*shape, parts), Box((*box.start, 0), (*box.shape, parts))
    per_window, count = codec.WINDOW_BYTES // width, math.prod(box.shape)
    first = np.ravel_multi_index(box.start, shape)
    last = np.ravel_multi_index([at + n - 1 for at, n in zip(*box, strict=True)], shape)
    made: list[bytes] = []
    positions, steps = np.empty(0, np.int64), np.empty(0, f"<u{width}")  # Not yet in a frame.

    def close_window() -> None:
        nonlocal positions, steps
        end = np.searchsorted(positions, (len(made) + 1) * per_window)
        made.append(codec.frame_of(positions[:end] - len(made) * per_window, steps[:end]))
        positions, steps = positions[end:], steps[end:]

    windows = codec.windows(math.prod(shape) * width)
    for number in range(first // per_window, last // per_window + 1):
        if (found := codec.changes(frames[number], windows[number][1], width)) is None:
            return None
        kept, inner = _within(found[0] + number * per_window, shape, box)
        positions, steps = np.append(positions, inner), np.append(steps, found[1][kept])
        while len(positions) and positions[-1] >= (len(made) + 1) * per_window:
            close_window()
    while len(made) * per_window < count:
        close_window()
    return made


def _within(positions: Array, shape: Shape, box: Box) -> tuple[Array, Array]:
    """Returns which of a tensor's flat positions lie in the box, and their flat positions there."""
    kept, inner = np.ones(len(positions), bool), np.zeros_like(positions)
    for coordinates, at, n in zip(np.unravel_index(positions, shape), *box, strict=True):
        kept &= (coordinates >= at) & (coordinates < at + n)
        inner = inner * n + (coordinates - at)
    return kept, inner[kept]


def patch_strided(old: Tensor, new: Tensor, deltas: Any) -> None:
    """Fills a box that is not row-major from its old values. Both are claimed, and on the host."""
    width = codec.width_of(new.dtype)
    source, target = (
        x.holder.array(x.geometry, x.dtype, bits=True)[..., None].view(f"<u{width}")
        for x in (old, new)
    )
    np.copyto(target, source)
    for frames in codec.chain(deltas, new.nbytes):
        for frame, (start, length) in zip(frames, codec.windows(new.nbytes), strict=True):
            if (found := codec.changes(frame, length, width)) is None:
                values = codec.raw_bytes(frame).view(target.dtype)
                target.flat[start // width : (start + length) // width] = values
            else:
                where = np.unravel_index(found[0] + start // width, target.shape)
                target[where] += differences(found[1])
