"""Reduces a deferred value across its rows: each block by itself, and then with the total."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensord._common import dtypes
from tensord.errors import InvalidArgument
from tensord_server.ops import gpus
from tensord_server.ops.blockwise import Deferred, axes_of, block_rows, each_block
from tensord_server.ops.reductions import reduced
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, accumulator
from tensord_server.tensors.geometry import row_major
from tensord_server.tensors.tensor import Blank, DenseTensor, zeros

_Total = Sequence[DenseTensor]


def fold(work: Workspace, name: str, arguments: list[Any]) -> Any:
    """Reduces a recipe along axes that include the first. None: it needs the whole value."""
    x: Deferred = arguments[0]
    axes = axes_of(name, arguments)
    if name == "topk":
        _, k, _, largest = arguments
        if not 0 <= k <= x.shape[0]:
            raise InvalidArgument(f"k is {k}, but axis 0 has {x.shape[0]} elements")
        return tuple(_best(work, x, k, largest, False)) if k <= block_rows(work, x) else None
    if name == "argmax":
        if x.dtype.kind == "c":
            return None
        total = _best(work, x, 1, True, arguments[1] is None)[1]
    elif name == "norm" and arguments[1] == 0:
        return None
    else:
        total = _total(work, name, x, arguments[1:-1], math.prod(x.shape[at] for at in axes))
    return total.viewed(row_major(reduced(x.shape, axes, arguments[-1])[1], total.dtype.itemsize))


def _do(work: Workspace, name: str, *arguments: Any) -> Any:
    return gpus.run(work, operation.find(name), arguments)


def _folded(
    work: Workspace, x: Deferred, add: Callable[[Workspace, int, Any, _Total], _Total]
) -> _Total:
    total: _Total = ()

    def use(inner: Workspace, start: int, block: DenseTensor) -> None:
        nonlocal total
        old, total = total, [_do(work, "copy", one) for one in add(inner, start, block, total)]
        work.scope.discard(one.holder for one in old)

    each_block(work, x, use)
    return total


def _total(work: Workspace, name: str, x: Deferred, options: list[Any], count: int) -> DenseTensor:
    """`options` are the axis, and for a norm its order before that."""
    sample = zeros(work.scope, Blank(x.dtype, (1,) * len(x.shape), work.place))
    dtype = _do(work, name, sample, *options, True).dtype
    partial = "sum" if name == "mean" else name
    order = [None if isinstance(one, str) else one for one in options[:-1]]
    wide = accumulator(dtype) if name == "mean" or x.dtype.kind == "f" else x.dtype

    def add(inner: Workspace, _: int, block: DenseTensor, total: _Total) -> _Total:
        if partial in ("sum", "norm") and block.dtype is not wide:
            block = _do(inner, "astype", block, wide.name)
        part = _do(inner, partial, block, *options, True)
        if total:
            part = _do(inner, partial, _do(inner, "concat", [*total, part], 0), *order, 0, True)
        return [part]

    (total,) = _folded(work, x, add)
    if name == "mean":
        total = _do(work, "divide", total, float(count))
    return total if total.dtype is dtype else _do(work, "astype", total, dtype.name)


def _best(work: Workspace, x: Deferred, k: int, largest: bool, is_flat: bool) -> _Total:
    """The values and the indices. The total comes first, so of equals the earlier stays."""
    width = math.prod(x.shape[1:]) if is_flat else 1

    def add(inner: Workspace, start: int, block: DenseTensor, total: _Total) -> _Total:
        block = _do(inner, "reshape", block, [-1]) if is_flat else block
        values, indices = _do(inner, "topk", block, min(k, block.shape[0]), 0, largest)
        indices = _do(inner, "add", indices, start * width)
        if not total:
            return values, indices
        values, chosen = _do(
            inner, "topk", _do(inner, "concat", [total[0], values], 0), k, 0, largest
        )
        both = _do(inner, "concat", [total[1], indices], 0)
        return values, gpus.run(inner, _take_along_rows, [both, chosen])

    return _folded(work, x, add)


def _take_along_rows(work: Workspace, given: Sequence[DenseTensor]) -> DenseTensor:
    source, positions = given
    out = work.empty(positions.shape, dtypes.INT64)
    if out.size:
        work.temporaries(out.nbytes)
        out.array()[...] = work.xp.take_along_axis(source.array(), positions.array(), 0)
    return out
