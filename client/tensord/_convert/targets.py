"""The arrays and tensors that a read fills in place."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, DType, Shape
from tensord._convert import ties
from tensord._convert.loaded import is_torch
from tensord.errors import InvalidArgument


@dataclass(slots=True)
class Target:
    dtype: DType
    shape: Shape
    identity: Hashable
    array: Array | None  # Its memory, if the CPU can store into that as it is.
    tensor: Any  # If it is torch's.

    def narrowed(self, axis: int, start: int, stop: int) -> "Target":
        """Returns the part of it between those positions on an axis."""
        index = (*[slice(None)] * axis, slice(start, stop))
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        array = None if self.array is None else self.array[index]
        tensor = None if self.tensor is None else self.tensor.detach()[index]
        return Target(self.dtype, shape, self.identity, array, tensor)

    def fill(self, source: Array) -> None:
        """Fills the target from a host array of any dtype."""
        if self.tensor is None:
            assert self.array is not None
            with np.errstate(all="ignore"):
                np.copyto(self.array, source, "unsafe")
        else:
            from tensord._convert import torch_arrays

            self.fill_from_torch(torch_arrays.from_numpy(np.require(source, requirements="W")))

    def fill_from_torch(self, source: Any) -> None:
        from tensord._convert.torch_arrays import settled, torch

        with torch.inference_mode(self.tensor.is_inference()):
            settled(settled(self.tensor).detach().copy_(source))

    def note_write(self) -> None:
        """Tells autograd of a write that it has not seen."""
        if self.tensor is not None and not self.tensor.is_inference():
            from tensord._convert.torch_arrays import torch

            torch.autograd.graph.increment_version(self.tensor)


def to_target(value: Any) -> Target:
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            raise InvalidArgument("the array is read-only")
        if value.dtype.kind in "OUST":
            raise InvalidArgument("strings cannot be filled in place; fetch them")
        _check_distinct(value.shape, value.strides)
        return Target(
            dtypes.from_numpy(value.dtype), value.shape, ties.identity(value), value, None
        )
    if not is_torch(value):
        raise InvalidArgument(f"a {type(value).__name__} cannot be filled in place")
    from tensord._convert.torch_arrays import to_numpy, torch

    if value.is_meta or value.layout != torch.strided:
        raise InvalidArgument("a meta or sparse tensor has no memory to fill; see to_empty()")
    _check_distinct(shape := tuple(value.shape), value.stride())
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu
    is_direct = is_plain and not (value.is_conj() or value.is_neg())
    array = to_numpy(value) if is_direct else None
    return Target(dtypes.parse_dtype(value.dtype), shape, ties.identity(value), array, value)


def _check_distinct(shape: Shape, strides: Shape) -> None:
    if 0 in strides and 0 not in shape:  # noqa: SIM102
        if any(dim > 1 and not stride for dim, stride in zip(shape, strides, strict=True)):
            raise InvalidArgument("it is a broadcast view, whose elements share their memory")
