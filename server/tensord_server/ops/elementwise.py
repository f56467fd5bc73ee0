"""Arithmetic and comparisons, with NumPy's broadcasting and result dtypes."""

from typing import Any, TypeAlias

import numpy as np

from tensord import dtypes
from tensord.errors import InvalidArgument
from tensord_server.memory.backing import NeedsHost
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, like
from tensord_server.tensors.tensor import DenseTensor

Operand: TypeAlias = DenseTensor | bool | int | float | complex

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


def apply(work: Workspace, name: str, *operands: Operand | None) -> DenseTensor:
    """Runs a function that takes `out`. NumPy's trial on no elements gives the result's dtype."""
    tensors = [x for x in operands if isinstance(x, DenseTensor)]
    if not tensors:
        raise InvalidArgument("an operation needs at least one tensor")
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in tensors)
        raise InvalidArgument(f"the shapes {shapes} do not broadcast together") from None
    trial = [np.empty(0, x.dtype.numpy) if isinstance(x, DenseTensor) else x for x in operands]
    dtype = dtypes.from_numpy(getattr(np, name)(*trial).dtype)
    given = [x.array() if isinstance(x, DenseTensor) else x for x in operands]
    if work.device is not None:
        given = _for_cupy(name, given, trial, dtype)
    out = work.empty(shape, dtype)
    if work.device is not None and name == "clip":  # CuPy's own clip ignores a bound that is NaN.
        work.xp.copyto(out.array(), given[0])
        for bound, function in zip(given[1:], (work.xp.maximum, work.xp.minimum), strict=True):
            if bound is not None:
                function(out.array(), bound, out=out.array())
    else:
        getattr(work.xp, name)(*given, out=out.array())
    return next((like(out, x) for x in tensors if x.shape == shape), out)


def _for_cupy(name: str, given: list[Any], trial: list[Any], result: dtypes.DType) -> list[Any]:
    """The operands, with each scalar in the dtype that NumPy would compute in.

    NumPy has rules of its own for ordering complex numbers and for integers that share no dtype.
    """
    present = [x for x in trial if x is not None]
    common = np.result_type(*present) if result.kind == "b" else result.numpy
    widened = common.kind == "f" and all(np.asarray(x).dtype.kind in "iu" for x in present)
    ordered = common.kind == "c" and name in (*_ORDERINGS, "clip")
    if ordered or (widened and result.kind == "b"):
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


for _name in ("abs", "negative", "exp", "sqrt"):
    _unary(_name)
for _name in ("add", "subtract", "multiply", "divide"):
    _binary(_name)
for _name in ("equal", "not_equal", *_ORDERINGS):
    _binary(_name)


@operation("clip")
def clip(
    work: Workspace, x: DenseTensor, low: Operand | None = None, high: Operand | None = None
) -> DenseTensor:
    return apply(work, "clip", x, low, high)
