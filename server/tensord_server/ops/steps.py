"""Cuts long work into steps, between which a call can find that nobody waits for it any more."""

import itertools
import math
from collections.abc import Iterator

from tensord._common.dtypes import Shape

Box = tuple[slice, ...]

STEP_ELEMENTS = 1 << 24  # Under a second for the slowest elementwise work.


def boxes(shape: Shape, most: int, *, square: bool = False) -> Iterator[Box]:
    """Parts of at most `most` elements that tile a shape.

    They are runs in row-major order or, with `square`, about as long on each axis as on the others.
    """
    tile = list(shape)
    while math.prod(tile) > max(most, 1):
        axis = tile.index(max(tile) if square else next(dim for dim in tile if dim > 1))
        tile[axis] = -(-tile[axis] // 2)
    cuts = (
        [slice(start, start + step) for start in range(0, dim, step or 1)]
        for dim, step in zip(shape, tile, strict=True)
    )
    return itertools.product(*cuts)
