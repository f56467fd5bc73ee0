"""Arithmetic, logic and comparisons, with NumPy's broadcasting and result dtypes."""

from typing import Any, TypeAlias

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument
from tensord_server.memory.backing import NeedsHost
from tensord_server.ops import text
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, accumulator, like
from tensord_server.tensors.geometry import broadcast
from tensord_server.tensors.tensor import DenseTensor, StringTensor, Tensor, check_numbers

Operand: TypeAlias = DenseTensor | bool | int | float | complex

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")
_UNARY = ("abs", "negative", "exp", "log", "sqrt", "invert")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_BINARY = ("add", "subtract", "multiply", "divide", "power", *_BITWISE)
_COMPARISONS = ("equal", "not_equal", *_ORDERINGS)
ELEMENTWISE = frozenset([*_UNARY, *_BINARY, *_COMPARISONS, "clip", "where"])


def apply(work: Workspace, name: str, *operands: Operand | None) -> DenseTensor:
    """Runs a function that takes `out`. NumPy's trial on no elements gives the result's dtype."""
    tensors = [x for x in operands if isinstance(x, DenseTensor)]
    if not tensors:
        raise InvalidArgument("an operation needs at least one tensor")
    shape = broadcast([x.shape for x in tensors])
    for x in tensors:
        check_numbers(x.dtype)
    trial = [np.empty(0, x.dtype.numpy) if isinstance(x, DenseTensor) else x for x in operands]
    dtype = dtypes.from_numpy(getattr(np, name)(*trial).dtype)
    given = [_with_an_axis(x) if isinstance(x, DenseTensor) else x for x in operands]
    if work.device is not None:
        given = _for_cupy(name, given, trial, dtype)
    out = work.empty(shape, dtype)

    def run(part: Array, *parts: Any) -> None:
        if name == "where":  # It takes no `out`.
            work.xp.copyto(part, work.xp.where(*parts))
            return
        if work.device is None or name != "clip":
            getattr(work.xp, name)(*parts, out=part)
            return
        work.xp.copyto(part, parts[0])  # CuPy's own clip ignores a bound that is NaN.
        for bound, function in zip(parts[1:], (work.xp.maximum, work.xp.minimum), strict=True):
            if bound is not None:
                function(part, bound, out=part)

    most = work.block_elements() if name == "where" else 0
    work.elementwise(run, _with_an_axis(out), *given, most=most)
    return next((like(out, x) for x in tensors if x.shape == shape), out)


def _with_an_axis(x: DenseTensor) -> Array:
    """NumPy 1 takes an array with none for a scalar, and picks a dtype that suits its value."""
    return x.array() if x.shape else x.array().reshape(1)


def _for_cupy(name: str, given: list[Any], trial: list[Any], result: dtypes.DType) -> list[Any]:
    """The operands, with each scalar in the dtype that NumPy would compute in.

    NumPy has rules of its own for ordering complex numbers and for integers that share no dtype.
    """
    present = [x for x in trial if x is not None]
    common = np.result_type(*present) if result.kind == "b" else result.numpy
    widened = common.kind == "f" and all(np.asarray(x).dtype.kind in "iu" for x in present)
    ordered = common.kind == "c" and name in (*_ORDERINGS, "clip")
    # NumPy refuses an integer's negative power, where CuPy gives 0.
    unchecked = name == "power" and result.kind == "i"
    unchecked = unchecked and not (isinstance(given[1], int) and given[1] >= 0)
    if ordered or unchecked or (widened and result.kind == "b"):
        raise NeedsHost
    try:
        return [common.type(x) if isinstance(x, int | float | complex) else x for x in given]
    except OverflowError:
        raise NeedsHost from None


def _unary(name: str) -> None:
    @operation(name)
    def run(work: Workspace, x: DenseTensor) -> DenseTensor:
        return apply(work, name, x)


def _binary(name: str) -> None:
    @operation(name)
    def run(work: Workspace, left: Operand, right: Operand) -> DenseTensor:
        return apply(work, name, left, right)


def _comparison(name: str) -> None:
    @operation(name)
    def run(
        work: Workspace, left: Operand | StringTensor, right: Operand | StringTensor
    ) -> DenseTensor:
        if isinstance(left, StringTensor) or isinstance(right, StringTensor):
            return text.compare(work, name, left, right)
        return apply(work, name, left, right)


for _name in _UNARY:
    _unary(_name)
for _name in _BINARY:
    _binary(_name)
for _name in _COMPARISONS:
    _comparison(_name)


@operation("where")
def where(work: Workspace, condition: DenseTensor, x: Operand, y: Operand) -> DenseTensor:
    return apply(work, "where", condition, x, y)


@operation("isin")
def isin(work: Workspace, x: Tensor, values: Tensor, invert: bool = False) -> DenseTensor:
    work.need_host()
    out = work.empty(x.shape, dtypes.parse_dtype("bool"))
    found = _with_an_axis(out)
    if not (values.size and x.size):  # An empty list has no dtype to speak of.
        found[...] = False
    elif isinstance(x, DenseTensor) and isinstance(values, DenseTensor):
        work.heap(4 * values.size * dtypes.INT64.itemsize)
        distinct = np.unique(values.array().astype(accumulator(values.dtype).numpy))
        given, wide = _with_an_axis(x), accumulator(x.dtype).numpy
        most = max(work.block_elements(), distinct.size)  # NumPy sorts the values for each block.
        work.heap(6 * (min(most, x.size) + distinct.size) * dtypes.INT64.itemsize)
        for box in work.boxes(given.shape, most):
            found[box] = np.isin(given[box].astype(wide, copy=False), distinct)
    else:
        found.reshape(-1)[:] = text.is_in(work, x, values)
    if invert:
        np.logical_not(found, out=found)
    return like(out, x)


@operation("clip")
def clip(
    work: Workspace, x: DenseTensor, low: Operand | None = None, high: Operand | None = None
) -> DenseTensor:
    return apply(work, "clip", x, low, high)
