"""Boxes of a tensor: their intersections, and the check that some of them cover it exactly."""

import math
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensord._common.dtypes import Shape
from tensord.errors import InvalidArgument
from tensord_server.tensors import geometry
from tensord_server.tensors.geometry import BasicIndex, Geometry, row_major

_Sides = list[tuple[int, int]]  # Where a box begins and ends on each axis.


class Box(NamedTuple):
    start: Shape
    shape: Shape

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + n}' for at, n in zip(*self, strict=True))}]"

    def within(self, whole: Shape, itemsize: int) -> Geometry:
        """Returns where the box's elements lie in a row-major tensor."""
        strides = row_major(whole, itemsize).strides
        return Geometry(self.shape, strides, sum(map(int.__mul__, self.start, strides)))

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    def slices(self) -> list[BasicIndex]:
        return [slice(at, at + n) for at, n in zip(*self, strict=True)]

    def intersection(self, other: "Box") -> "Box | None":
        """Returns the elements that both have, or None if there are none."""
        start = tuple(map(max, self.start, other.start))
        sides = zip(start, *self, *other, strict=True)
        shape = tuple([min(a + m, b + n) - at for at, a, m, b, n in sides])
        return Box(start, shape) if min(shape, default=1) > 0 else None

    def inside(self, outer: "Box") -> "Box":
        """Returns where it lies in a tensor that is that outer box."""
        return Box(tuple(map(int.__sub__, self.start, outer.start)), self.shape)


def enclosing(shape: Shape, index: Sequence[BasicIndex]) -> tuple[Box, list[BasicIndex]]:
    """Returns the smallest box with all that an index takes, and the index of that in the box."""
    geometry.index(row_major(shape, 1), index)  # It refuses a bad one.
    named = sum(item is not None and item is not Ellipsis for item in index)
    start, dims, rest = list[int](), list[int](), list[BasicIndex]()
    for item in index if Ellipsis in index else [*index, Ellipsis]:
        if item is None:
            rest.append(None)
        elif isinstance(item, int):
            start.append(item % shape[len(dims)])
            dims.append(1)
            rest.append(0)
        elif isinstance(item, slice):
            chosen = range(shape[len(dims)])[item]
            start.append(min(chosen[0], chosen[-1]) if chosen else 0)
            dims.append(abs(chosen[-1] - chosen[0]) + 1 if chosen else 0)
            rest.append(slice(None, None, chosen.step))
        else:
            start += [0] * (len(shape) - named)
            dims += shape[len(dims) :][: len(shape) - named]
            rest.append(Ellipsis)
    is_all = all(item in (Ellipsis, slice(None, None, 1)) for item in rest)
    return Box(tuple(start), tuple(dims)), [] if is_all else rest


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


def find_flaw(boxes: Collection[Box], whole: Shape) -> tuple[Box, ...]:
    """Returns nothing if the boxes tile the shape, else a gap or two boxes that overlap.

    The boxes are distinct, not empty, and within the shape. Each coordinate gets a random number,
    and a box weighs the product of its sides' differences. Weights add up as volumes do, but only
    a true tiling has the weight of the whole, short of a chance of 2**-120.
    """
    numbers = defaultdict[tuple[int, int], int](lambda: secrets.randbits(128))

    def weight(sides: _Sides) -> int:
        return math.prod(numbers[n, end] - numbers[n, at] for n, (at, end) in enumerate(sides))

    def is_tiled(region: _Sides, parts: Mapping[Box, _Sides]) -> bool:
        return sum(map(weight, parts.values())) == weight(region)

    region = [(0, dim) for dim in whole]
    parts = {box: [(at, at + n) for at, n in zip(*box, strict=True)] for box in boxes}
    if is_tiled(region, parts):
        return ()
    # Cut at the boxes' edges, and go on with a flawed half, until every box left covers it.
    for axis in range(len(whole)):
        while edges := sorted({e for x in parts.values() for e in x[axis]} - {*region[axis]}):
            middle, (low, high) = edges[len(edges) // 2], region[axis]
            region[axis] = low, middle
            if is_tiled(region, half := _clipped(parts, axis, low, middle)):
                region[axis], half = (middle, high), _clipped(parts, axis, middle, high)
            parts = half
    gap = Box(tuple(low for low, _ in region), tuple(high - low for low, high in region))
    return tuple(sorted(parts)[:2]) or (gap,)


def _clipped(parts: Mapping[Box, _Sides], axis: int, low: int, high: int) -> dict[Box, _Sides]:
    return {
        box: [*sides[:axis], (max(low, at), min(high, end)), *sides[axis + 1 :]]
        for box, sides in parts.items()
        for at, end in [sides[axis]]
        if at < high and low < end
    }
