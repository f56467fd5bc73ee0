"""Operations that combine many elements into few. Floats under 32 bits go by way of float32."""

import math
from typing import Any, TypeAlias

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape
from tensord.errors import InvalidArgument
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, accumulator
from tensord_server.tensors import geometry
from tensord_server.tensors.tensor import DenseTensor, check_numbers

Axes: TypeAlias = int | list[int] | None

# How many times as fast as the slowest ufunc these are, for an element or a multiplication.
_REDUCTION_SPEED, _MATMUL_SPEED, _BLAS_SPEED = 4, 4, 1024


_COMBINERS = {"min": "minimum", "max": "maximum", "any": "logical_or", "all": "logical_and"}


def reduced(shape: Shape, axis: Axes, keepdims: bool) -> tuple[Shape, Shape]:
    """The axes that a reduction removes, and the shape that is left."""
    if not shape and axis in (0, -1):  # NumPy lets a scalar pass for one element.
        axis = None
    asked = range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = tuple(geometry.check_axis(one, len(shape)) for one in asked)
    left = (
        1 if one in axes else dim for one, dim in enumerate(shape) if keepdims or one not in axes
    )
    return axes, tuple(left)


def _axis_last(x: DenseTensor, axis: int) -> DenseTensor:
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    return x.viewed(geometry.transpose(x.geometry, order))


def _runs(work: Workspace, x: DenseTensor, axis: int | None) -> Array:
    """A matrix with a row for each run along the axis. It is a view, if the strides allow one."""
    moved = x if axis is None else _axis_last(x, axis)
    shape = (1, x.size) if axis is None else (math.prod(moved.shape[:-1]), x.shape[axis])
    if view := geometry.reshape(moved.geometry, shape, x.dtype.itemsize):
        return x.viewed(view).array()
    return work.cast(moved, x.dtype).array().reshape(shape)


def _reduction(name: str, *, adds: bool) -> None:
    function = getattr(np, name)

    @operation(name)
    def run(
        work: Workspace, x: DenseTensor, axis: Axes = None, keepdims: bool = False
    ) -> DenseTensor:
        # NumPy's mean, unlike the others, refuses any axis of a scalar.
        asked = [axis] if name == "mean" and isinstance(axis, int) else axis
        axes, shape = reduced(x.shape, asked, keepdims)
        check_numbers(x.dtype)
        dtype = dtypes.from_numpy(function(np.ones(1, x.dtype.numpy)).dtype)
        work.need_host(not x.size or not axes or (x.dtype.kind == "c" and not adds))
        out = work.empty(shape, accumulator(dtype) if adds else dtype)
        options = {"dtype": out.dtype.numpy} if adds else {}
        if name == "mean" and not x.size:  # NumPy would warn.
            out.array()[...] = np.nan
        elif x.size > work.step_size(_REDUCTION_SPEED):
            _reduce_in_steps(work, name, x.array(), axes, out.array(), options)
        else:
            reduce = getattr(work.xp, name)
            reduce(x.array(), axis=axes, keepdims=keepdims, out=out.array(), **options)
        return work.packed(out, dtype)


def _reduce_in_steps(
    work: Workspace, name: str, x: Array, axes: Shape, out: Array, options: dict[str, Any]
) -> None:
    xp, most = work.xp, work.step_size(_REDUCTION_SPEED)
    reduce = getattr(xp, "sum" if name == "mean" else name)
    combine = getattr(xp, _COMBINERS.get(name, "add"))
    out = out.reshape([1 if axis in axes else dim for axis, dim in enumerate(x.shape)])
    scratch = None
    for box in work.boxes(x.shape, most):
        total = out[tuple(slice(None) if axis in axes else cut for axis, cut in enumerate(box))]
        if not any(box[axis].start for axis in axes):
            reduce(x[box], axis=axes, keepdims=True, out=total, **options)
            continue
        if scratch is None or scratch.size < total.size:
            scratch = work.empty((total.size,), dtypes.from_numpy(out.dtype)).array()
        part = scratch[: total.size].reshape(total.shape)
        combine(total, reduce(x[box], axis=axes, keepdims=True, out=part, **options), out=total)
    if name == "mean":
        xp.divide(out, x.size // out.size, out=out)


_reduction("sum", adds=True)
_reduction("mean", adds=True)
_reduction("min", adds=False)
_reduction("max", adds=False)
_reduction("any", adds=False)
_reduction("all", adds=False)


@operation("argmax")
def argmax(
    work: Workspace, x: DenseTensor, axis: int | None = None, keepdims: bool = False
) -> DenseTensor:
    axes, shape = reduced(x.shape, axis, keepdims)
    if not all(x.shape[one] for one in axes):
        raise InvalidArgument(f"shape {x.shape} has no elements to take the argmax of")
    work.need_host(x.dtype.kind == "c")
    out = work.empty(shape, dtypes.INT64)
    if not out.size:
        return out
    runs, wide = _runs(work, x, axes[0] if len(axes) == 1 else None), accumulator(x.dtype).numpy
    found = out.array().reshape(-1)
    block = work.block_elements()
    step = max(1, block // runs.shape[1])
    # In blocks, since NumPy copies to the heap all of an operand that is not contiguous.
    for start in range(0, len(runs), step):
        rows = runs[start : start + step]
        places = []
        for left in range(0, rows.shape[1], block):
            work.checkpoint()
            keys = rows[:, left : left + block].astype(wide, copy=False)
            places.append(_first_max(work, keys) + left)
        if len(places) > 1:  # One long run: the best of its blocks' best.
            best = rows[0, work.xp.concatenate(places)].astype(wide).reshape(1, -1)
            places = [places[int(_first_max(work, best)[0])]]
        found[start : start + step] = places[0]
    return out


def _first_max(work: Workspace, rows: Array) -> Array:
    """Returns each row's argmax. Of several NaNs it takes the first, where CuPy takes any."""
    found: Array = rows.argmax(1)
    if work.device is not None and rows.dtype.kind == "f":
        nan = work.xp.isnan(rows)
        found = work.xp.where(nan.any(1), nan.argmax(1), found)
    return found


@operation("topk")
def topk(
    work: Workspace, x: DenseTensor, k: int, axis: int = -1, largest: bool = True
) -> tuple[DenseTensor, DenseTensor]:
    """Values and indices, best first. NaN is the largest, and of equals the earlier is better."""
    axis = geometry.check_axis(axis, len(x.shape))
    length = x.shape[axis]
    if not 0 <= k <= length:
        raise InvalidArgument(f"k is {k}, but axis {axis} has {length} elements")
    if x.dtype.kind == "c":
        raise InvalidArgument(f"topk cannot order {x.dtype}; take abs() first")
    values = work.empty((*_axis_last(x, axis).shape[:-1], k), x.dtype)
    indices = work.empty(values.shape, dtypes.INT64)
    if values.size:
        runs, wide = _runs(work, x, axis), accumulator(x.dtype).numpy
        xp, block = work.xp, work.block_elements()
        step, width = max(1, block // length), max(k, block)
        work.temporaries(min(step, len(runs)) * (32 * min(length, k + width) + 48 * k))
        for start in range(0, len(runs), step):
            work.checkpoint()
            rows = runs[start : start + step]
            best = _select(xp, rows[:, :width].astype(wide, copy=False), k, largest)
            for left in range(width, length, width):  # One long run: the best so far compete.
                work.checkpoint()
                keys = xp.append(rows[0, best[0]], rows[0, left : left + width])
                chosen = _select(xp, keys.astype(wide, copy=False)[None], k, largest)[0]
                best = xp.append(best[0, chosen[chosen < k]], chosen[chosen >= k] + left - k)[None]
            way = -1 if largest else 1
            best = best[:, ::way]
            order = xp.take_along_axis(rows, best, 1).astype(wide).argsort(kind="stable")
            best = xp.take_along_axis(best, order[:, ::way], 1)
            indices.array().reshape(-1, k)[start : start + step] = best
            values.array().reshape(-1, k)[start : start + step] = xp.take_along_axis(rows, best, 1)
    last = len(x.shape) - 1
    back = [*range(axis), last, *range(axis, last)]
    return (
        values.viewed(geometry.transpose(values.geometry, back)),
        indices.viewed(geometry.transpose(indices.geometry, back)),
    )


def _select(xp: Any, keys: Array, k: int, largest: bool) -> Array:
    """Returns the positions of each row's k best, in rising order."""
    rank = keys.shape[1] - k if largest else k - 1
    # Only CuPy's sort, not its partition, is sure to put NaN last.
    cut = (np.partition(keys, rank) if xp is np else xp.sort(keys))[:, rank, None]
    better, tied = keys > cut if largest else keys < cut, keys == cut
    if keys.dtype.kind == "f" and (nan := xp.isnan(keys)).any():
        better |= nan & ~xp.isnan(cut) if largest else ~nan & xp.isnan(cut)
        tied |= nan & xp.isnan(cut)
    if xp.count_nonzero(better) + xp.count_nonzero(tied) > k * len(keys):
        tied &= tied.cumsum(1) <= k - better.sum(1, keepdims=True)
    positions: Array = xp.flatnonzero(better | tied) % keys.shape[1]
    return positions.reshape(-1, k)


@operation("matmul")
def matmul(work: Workspace, left: DenseTensor, right: DenseTensor) -> DenseTensor:
    shape = product_shape(left.shape, right.shape)
    for x in (left, right):
        check_numbers(x.dtype)
    trial = np.empty((0, 0), left.dtype.numpy) @ np.empty((0, 0), right.dtype.numpy)
    dtype = dtypes.from_numpy(trial.dtype)
    if 0 in shape:  # NumPy would still step through the batch, however long.
        return work.empty(shape, dtype)
    work.need_host(not left.size)
    wide = accumulator(dtype)
    out = work.empty(shape, wide)

    def ready(x: DenseTensor) -> bool:  # NumPy would copy any other operand on the heap.
        return x.dtype is wide and (x.is_row_major or x.array().flags.f_contiguous)

    second = (right if ready(right) else work.cast(right, wide)).array()
    if ready(left) or len(left.shape) != 2 or len(right.shape) > 2 or not left.size:
        first = (left if ready(left) else work.cast(left, wide)).array()
        _multiply(work, first, second, out.array())
    else:  # A search of a half-precision table must not need the whole table in float32.
        step = max(1, work.block_elements() // left.shape[1])
        buffer = work.empty((min(step, left.shape[0]), left.shape[1]), wide).array()
        for start in range(0, left.shape[0], step):
            rows = left.array()[start : start + step]
            buffer[: len(rows)] = rows
            _multiply(work, buffer[: len(rows)], second, out.array()[start : start + step])
    return work.packed(out, dtype)


def _multiply(work: Workspace, left: Array, right: Array, out: Array) -> None:
    """Multiplies matrices in tiles of the result. Each element is one whole dot product."""
    matmul = work.xp.matmul if work.device is None else work.device.matmul
    speed = _BLAS_SPEED if out.dtype.kind in "fc" else _MATMUL_SPEED
    most = work.step_size(speed) // max(1, left.shape[-1])
    work.checkpoint()
    if out.size <= max(most, 1):
        matmul(left, right, out=out)
        return
    if right.ndim == 1:
        right, out = right[:, None], out[..., None]
    if left.ndim == 1:
        left, out = left[None], out[..., None, :]
    left, right = (work.xp.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (left, right))
    for *batch, rows, columns in work.boxes(out.shape, most, square=True):
        factors = left[(*batch, rows)], right[(*batch, slice(None), columns)]
        matmul(*factors, out=out[(*batch, rows, columns)])


def product_shape(left: Shape, right: Shape) -> Shape:
    mismatch = InvalidArgument(f"cannot multiply matrices of shapes {left} and {right}")
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise mismatch
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise mismatch from None
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
