"""`norm`, as NumPy's for vectors and Frobenius's for matrices. It squares a block at a time."""

import math
from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape
from tensord.errors import InvalidArgument
from tensord_server.ops.reductions import Axes, reduced
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, accumulator
from tensord_server.tensors.tensor import DenseTensor, check_numbers

_MAX_DOTTED = 8192  # A dot product does not add pairwise, so a longer one would lose digits.


@operation("norm")
def norm(
    work: Workspace,
    x: DenseTensor,
    ord: int | float | str | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> DenseTensor:
    check_numbers(x.dtype)
    axes, shape = reduced(x.shape, [axis] if isinstance(axis, int) else axis, keepdims)
    order = _order(ord, axes, is_flat=axis is None)
    if order == -math.inf and not all(x.shape[one] for one in axes):
        raise InvalidArgument(f"shape {x.shape} has no elements to take the least of")
    work.need_host(not (x.size and x.shape))
    dtype = dtypes.from_numpy(np.linalg.norm(np.ones(1, x.dtype.numpy)).dtype)
    xp, out = work.xp, work.empty(shape, accumulator(dtype))
    given = x.array() if x.shape else x.array().reshape(1)
    totals = out.array().reshape([1 if at in axes else dim for at, dim in enumerate(given.shape)])
    totals[...] = math.inf if order == -math.inf else 0
    combine = {math.inf: xp.maximum, -math.inf: xp.minimum}.get(order, xp.add)
    for box in work.boxes(given.shape, work.block_elements()):
        total = totals[tuple(slice(None) if at in axes else cut for at, cut in enumerate(box))]
        combine(total, _of_block(xp, given[box], order, axes, totals.dtype), out=total)
    if order == 2:
        xp.sqrt(totals, out=totals)
    elif order not in (0, 1, math.inf, -math.inf):
        xp.power(totals, totals.dtype.type(1 / order), out=totals)
    return work.packed(out, dtype)


def _order(ord: float | str | None, axes: Shape, *, is_flat: bool) -> float:
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"the axes {axes} have one twice")
    if (ord is None and is_flat) or (len(axes) == 2 and ord in (None, "fro", "f")):
        return 2
    if len(axes) != 1 or isinstance(ord, str):
        raise InvalidArgument(
            f"norm has no order {ord!r:.80} over {len(axes)} axes: along one axis it takes any "
            'number, and over two only "fro"'
        )
    return 2 if ord is None else ord


def _of_block(xp: Any, part: Array, order: float, axes: Shape, wide: np.dtype[Any]) -> Any:
    if part.dtype.kind != "c":
        part = part.astype(wide, copy=False)
        is_short_rows = axes == (part.ndim - 1,) and part.shape[-1] <= _MAX_DOTTED
        if order == 2 and is_short_rows and xp is np:
            return np.einsum("...i,...i->...", part, part)[..., None]
    sizes = xp.abs(part)
    if math.isinf(order):
        return (xp.max if order > 0 else xp.min)(sizes, axis=axes, keepdims=True)
    if order == 0:
        xp.copyto(sizes, xp.not_equal(sizes, 0))
    elif order == 2:
        xp.multiply(sizes, sizes, out=sizes)
    elif order != 1:
        xp.power(sizes, wide.type(order), out=sizes)
    return xp.sum(sizes, axis=axes, keepdims=True)
