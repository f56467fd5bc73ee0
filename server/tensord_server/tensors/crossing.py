"""Tensors across the boundary of a card: their payloads read on the host, and copies elsewhere."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from tensord.dtypes import Array
from tensord_server.memory.allocator import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.memory.staging import STAGE_BYTES
from tensord_server.memory.transfer import copy_block, copy_range, device_of, fill, outlets
from tensord_server.tensors import geometry
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.tensor import DenseTensor, Tensor, carrier

T = TypeVar("T", bound=Tensor)


def payload(x: Tensor, block: Block, nbytes: int) -> Iterator[Array]:
    """Host arrays whose row-major bytes are the payload, each valid until the next.

    The block is the tensor's, or was when it was pinned. A string tensor must be whole.
    """
    if not isinstance(x, DenseTensor):
        yield from outlets(block, nbytes)
    elif (device := device_of(block)) is None:
        yield x.payload_on(block.view(block.size))
    elif x.is_row_major:
        yield from outlets(block, nbytes, x.geometry.offset)
    else:
        itemsize = x.dtype.itemsize
        for slab in _slabs(x.geometry, itemsize):
            shape, strides, offset = slab
            if geometry.is_row_major(slab, itemsize):
                yield from outlets(block, math.prod(shape) * itemsize, offset)
            else:
                yield from device.gather(block.offset + offset, shape, strides, carrier(x.dtype))


def _slabs(view: Geometry, itemsize: int) -> Iterator[Geometry]:
    """The view in row-major order, in parts that fit a staging buffer."""
    nbytes = math.prod(view.shape) * itemsize
    if nbytes <= STAGE_BYTES:
        yield view
    elif rows := STAGE_BYTES // (nbytes // view.shape[0]):
        for start in range(0, view.shape[0], rows):
            yield geometry.index(view, [slice(start, start + rows)])
    else:
        for row in range(view.shape[0]):
            yield from _slabs(geometry.index(view, [row]), itemsize)


def copy_holder(scope: Scope, holder: Holder, place: str) -> Holder:
    copy = scope.allocate(place, holder.nbytes)
    copy_block(copy.block, holder.block, holder.nbytes)
    return copy


def carry(scope: Scope, x: T, place: str) -> T:
    """The same value on a new holder: of a dense tensor its elements, of strings all the holder."""
    if not isinstance(x, DenseTensor):
        return replace(x, holder=copy_holder(scope, x.holder, place))
    holder, block = scope.allocate(place, x.nbytes), x.holder.block
    if x.is_row_major:
        copy_range(holder.block, 0, block, x.geometry.offset, x.nbytes)
    else:
        fill(holder.block, 0, x.nbytes, payload(x, block, x.nbytes))
    return replace(x, geometry=geometry.row_major(x.shape, x.dtype.itemsize), holder=holder)
