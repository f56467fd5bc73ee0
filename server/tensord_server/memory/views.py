"""Strided views of a block's bytes, and how they are cut up to pass through a buffer."""

import math
from collections.abc import Iterator

from tensord._common.dtypes import Shape
from tensord._common.strides import is_packed

View = tuple[Shape, Shape, int]  # A shape, its strides, and the offset of its first element.

STAGE_BYTES = 4 << 20


def slabs(view: View, itemsize: int) -> Iterator[View]:
    """The view in row-major order, in parts that are packed or fit a staging buffer."""
    shape, strides, offset = view
    nbytes = math.prod(shape) * itemsize
    if nbytes <= STAGE_BYTES or is_packed(shape, strides, itemsize):
        yield view
    elif rows := STAGE_BYTES // (nbytes // shape[0]):
        for row in range(0, shape[0], rows):
            yield (min(rows, shape[0] - row), *shape[1:]), strides, offset + row * strides[0]
    else:
        for row in range(shape[0]):
            yield from slabs((shape[1:], strides[1:], offset + row * strides[0]), itemsize)
