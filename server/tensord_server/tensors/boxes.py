"""Boxes of a tensor, and the check that some of them cover it exactly."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tensord._common.dtypes import Array, Shape
from tensord.errors import InvalidArgument
from tensord_server.tensors.geometry import Geometry, row_major


class Box(NamedTuple):
    start: Shape
    shape: Shape

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + n}' for at, n in zip(*self, strict=True))}]"

    def within(self, whole: Shape, itemsize: int) -> Geometry:
        """Where its elements lie in a row-major tensor."""
        strides = row_major(whole, itemsize).strides
        return Geometry(self.shape, strides, sum(map(int.__mul__, self.start, strides)))


def check_box(start: Shape, shape: Shape, whole: Shape) -> Box:
    """An empty box may begin anywhere, as an uneven split leaves it."""
    if not len(start) == len(shape) == len(whole):
        raise InvalidArgument(
            f"a box of shape {shape} at offset {start} lacks the rank of its tensor's shape {whole}"
        )
    box = Box(start, shape)
    beyond = any(at + n > dim for at, n, dim in zip(start, shape, whole, strict=True))
    if min(start, default=0) < 0 or (beyond and 0 not in shape):
        raise InvalidArgument(f"the box {box} does not lie within the shape {whole}")
    return box


def find_overlap(boxes: Collection[Box]) -> tuple[Box, Box] | None:
    """Two of these distinct, non-empty boxes that share an element."""
    if len(boxes) < 2:
        return None
    listed = list(boxes)
    lows, highs = _bounds(listed)
    # Sorted along the axis with the most cuts, each need only meet those that begin within it.
    axis = max(range(lows.shape[1]), key=lambda axis: len(set(lows[:, axis].tolist())))
    order = np.argsort(lows[:, axis], kind="stable")
    lows, highs = lows[order], highs[order]
    ends = np.searchsorted(lows[:, axis], highs[:, axis])
    for at in np.flatnonzero(ends > np.arange(1, len(listed) + 1)):
        later = slice(at + 1, ends[at])
        meets = ((lows[later] < highs[at]) & (lows[at] < highs[later])).all(axis=1)
        if meets.any():
            return listed[order[at]], listed[order[at + 1 + meets.argmax()]]
    return None


def find_gap(boxes: Collection[Box], whole: Shape) -> Box | None:
    """A box that none of these touches. They lie within the shape, and do not overlap."""
    if sum(math.prod(box.shape) for box in boxes) == math.prod(whole):
        return None
    if not boxes:
        return Box((0,) * len(whole), whole)
    lows, highs = _bounds(list(boxes))
    low, high = np.zeros(len(whole), np.int64), np.array(whole, np.int64)

    def covered(low: Array, high: Array) -> Array:
        sides = np.minimum(highs, high) - np.maximum(lows, low)
        volumes: Array = sides.clip(0).prod(axis=1)
        return volumes

    # Cut at the boxes' edges, and go on with a half that is not full, until it has no box.
    while (inside := covered(low, high) > 0).any():
        for axis in range(len(whole)):
            edges = np.union1d(lows[inside, axis], highs[inside, axis])
            if len(edges := edges[(low[axis] < edges) & (edges < high[axis])]):
                middle = high.copy()
                middle[axis] = edges[len(edges) // 2]
                if covered(low, middle).sum() < (middle - low).prod():
                    high = middle
                else:
                    low[axis] = middle[axis]
                break
    return Box(tuple(low.tolist()), tuple((high - low).tolist()))


def _bounds(boxes: list[Box]) -> tuple[Array, Array]:
    both = np.array(boxes, np.int64)
    return both[:, 0], both[:, 0] + both[:, 1]
