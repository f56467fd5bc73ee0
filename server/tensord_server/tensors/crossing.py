"""Copies of tensors on other places."""

from dataclasses import replace
from typing import TypeVar

from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import copy_block, copy_range, fill
from tensord_server.tensors import geometry
from tensord_server.tensors.tensor import DenseTensor, Tensor

T = TypeVar("T", bound=Tensor)


def copy_holder(scope: Scope, holder: Holder, place: str) -> Holder:
    copy = scope.allocate(place, holder.nbytes)
    copy_block(copy.block, holder.block, holder.nbytes)
    return copy


def carry(scope: Scope, x: T, place: str) -> T:
    """Copies a tensor to a new holder: a dense one's elements, or all of a string holder."""
    if not isinstance(x, DenseTensor):
        return replace(x, holder=copy_holder(scope, x.holder, place))
    holder, block = scope.allocate(place, x.nbytes), x.holder.block
    if x.is_row_major:
        copy_range(holder.block, 0, block, x.geometry.offset, x.nbytes)
    else:
        fill(holder.block, 0, x.nbytes, x.payload(block, x.nbytes))
    return replace(x, geometry=geometry.row_major(x.shape, x.dtype.itemsize), holder=holder)
