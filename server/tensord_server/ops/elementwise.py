"""Arithmetic and comparisons, with NumPy's broadcasting and result dtypes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensord import dtypes
from tensord.errors import InvalidArgument
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, like
from tensord_server.tensors.tensor import DenseTensor

Operand: TypeAlias = DenseTensor | bool | int | float | complex


def apply(work: Workspace, function: Callable[..., Any], *operands: Operand | None) -> DenseTensor:
    """Runs a NumPy function that takes `out`. A trial on no elements gives the result's dtype."""
    tensors = [x for x in operands if isinstance(x, DenseTensor)]
    if not tensors:
        raise InvalidArgument("an operation needs at least one tensor")
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in tensors)
        raise InvalidArgument(f"the shapes {shapes} do not broadcast together") from None
    trial = [np.empty(0, x.dtype.numpy) if isinstance(x, DenseTensor) else x for x in operands]
    out = work.empty(shape, dtypes.from_numpy(function(*trial).dtype))
    function(*(x.array() if isinstance(x, DenseTensor) else x for x in operands), out=out.array())
    return next((like(out, x) for x in tensors if x.shape == shape), out)


def _unary(name: str) -> None:
    @operation(name)
    def run(work: Workspace, x: DenseTensor) -> DenseTensor:
        return apply(work, getattr(np, name), x)


def _binary(name: str) -> None:
    @operation(name)
    def run(work: Workspace, left: Operand, right: Operand) -> DenseTensor:
        return apply(work, getattr(np, name), left, right)


for _name in ("abs", "negative", "exp", "sqrt"):
    _unary(_name)
for _name in ("add", "subtract", "multiply", "divide"):
    _binary(_name)
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    _binary(_name)


@operation("clip")
def clip(
    work: Workspace, x: DenseTensor, low: Operand | None = None, high: Operand | None = None
) -> DenseTensor:
    return apply(work, np.clip, x, low, high)
