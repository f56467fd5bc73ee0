"""Operations that combine many elements into few. Floats under 32 bits go by way of float32."""

from typing import TypeAlias

import numpy as np

from tensord import dtypes
from tensord.dtypes import Shape
from tensord.errors import InvalidArgument
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, accumulator
from tensord_server.tensors import geometry
from tensord_server.tensors.tensor import DenseTensor

Axes: TypeAlias = int | list[int] | None

_BLOCK_ELEMENTS = 1 << 20  # How much of a large operand is converted or sorted at a time.


def _reduced(shape: Shape, axis: Axes, keepdims: bool) -> tuple[Shape, Shape]:
    """The axes that a reduction removes, and the shape that is left."""
    asked = range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = tuple(geometry.check_axis(one, len(shape)) for one in asked)
    left = (
        1 if one in axes else dim for one, dim in enumerate(shape) if keepdims or one not in axes
    )
    return axes, tuple(left)


def _axis_last(x: DenseTensor, axis: int) -> DenseTensor:
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    return x.viewed(geometry.transpose(x.geometry, order))


def _reduction(name: str, *, adds: bool) -> None:
    function = getattr(np, name)

    @operation(name)
    def run(
        work: Workspace, x: DenseTensor, axis: Axes = None, keepdims: bool = False
    ) -> DenseTensor:
        axes, shape = _reduced(x.shape, axis, keepdims)
        dtype = dtypes.from_numpy(function(np.ones(1, x.dtype.numpy)).dtype)
        out = work.empty(shape, accumulator(dtype) if adds else dtype)
        options = {"dtype": out.dtype.numpy} if adds else {}
        if name == "mean" and not x.size:  # NumPy would warn.
            out.array()[...] = np.nan
        else:
            function(x.array(), axis=axes, keepdims=keepdims, out=out.array(), **options)
        return work.packed(out, dtype)


_reduction("sum", adds=True)
_reduction("mean", adds=True)
_reduction("min", adds=False)
_reduction("max", adds=False)


@operation("argmax")
def argmax(
    work: Workspace, x: DenseTensor, axis: int | None = None, keepdims: bool = False
) -> DenseTensor:
    axes, shape = _reduced(x.shape, axis, keepdims)
    # NumPy wants each run contiguous, and would otherwise make this copy on the heap.
    runs = work.packed(x if axis is None else _axis_last(x, axes[0]), accumulator(x.dtype)).array()
    out = work.empty(shape, dtypes.INT64)
    if axis is None:
        runs = runs.reshape(-1)
    np.argmax(runs, axis=-1, out=out.array().reshape(runs.shape[:-1]))
    return out


@operation("topk")
def topk(
    work: Workspace, x: DenseTensor, k: int, axis: int = -1, largest: bool = True
) -> tuple[DenseTensor, DenseTensor]:
    """Values and indices, best first. NaN is the largest value, as in NumPy's sort."""
    axis = geometry.check_axis(axis, len(x.shape))
    length = x.shape[axis]
    if not 0 <= k <= length:
        raise InvalidArgument(f"k is {k}, but axis {axis} has {length} elements")
    if x.dtype.kind == "c":
        raise InvalidArgument(f"topk cannot order {x.dtype}; take abs() first")
    source = work.packed(_axis_last(x, axis), x.dtype)
    values = work.empty((*source.shape[:-1], k), x.dtype)
    indices = work.empty(values.shape, dtypes.INT64)
    if values.size:
        runs = source.array().reshape(-1, length)
        step = max(1, _BLOCK_ELEMENTS // length)
        work.heap(min(step, len(runs)) * (12 * length + 40 * k))
        for start in range(0, len(runs), step):
            block = runs[start : start + step]
            keys = block.astype(accumulator(x.dtype).numpy, copy=False)
            best = np.argpartition(keys, length - k if largest else k - 1)
            # Equal values come in the order of their indices.
            best = np.sort(best[:, -k:])[:, ::-1] if largest else np.sort(best[:, :k])
            order = np.argsort(np.take_along_axis(keys, best, 1), kind="stable")
            best = np.take_along_axis(best, order[:, ::-1] if largest else order, 1)
            indices.array().reshape(-1, k)[start : start + step] = best
            values.array().reshape(-1, k)[start : start + step] = np.take_along_axis(block, best, 1)
    last = len(x.shape) - 1
    back = [*range(axis), last, *range(axis, last)]
    return (
        values.viewed(geometry.transpose(values.geometry, back)),
        indices.viewed(geometry.transpose(indices.geometry, back)),
    )


@operation("matmul")
def matmul(work: Workspace, left: DenseTensor, right: DenseTensor) -> DenseTensor:
    shape = _product_shape(left.shape, right.shape)
    trial = np.empty((0, 0), left.dtype.numpy) @ np.empty((0, 0), right.dtype.numpy)
    dtype = dtypes.from_numpy(trial.dtype)
    wide = accumulator(dtype)
    out = work.empty(shape, wide)

    def ready(x: DenseTensor) -> bool:  # NumPy would copy any other operand on the heap.
        return x.dtype is wide and (x.is_row_major or x.array().flags.f_contiguous)

    second = (right if ready(right) else work.cast(right, wide)).array()
    if ready(left) or len(left.shape) != 2 or len(right.shape) > 2 or not left.size:
        np.matmul((left if ready(left) else work.cast(left, wide)).array(), second, out=out.array())
    else:  # A search of a half-precision table must not need the whole table in float32.
        step = max(1, _BLOCK_ELEMENTS // left.shape[1])
        buffer = work.empty((min(step, left.shape[0]), left.shape[1]), wide).array()
        for start in range(0, left.shape[0], step):
            rows = left.array()[start : start + step]
            buffer[: len(rows)] = rows
            np.matmul(buffer[: len(rows)], second, out=out.array()[start : start + step])
    return work.packed(out, dtype)


def _product_shape(left: Shape, right: Shape) -> Shape:
    mismatch = InvalidArgument(f"cannot multiply matrices of shapes {left} and {right}")
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise mismatch
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise mismatch from None
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
