"""Where a tensor's elements lie in its holder, and the views that change only that.

The rules are NumPy's, worked out on numbers alone so that they serve every place and both kinds of
tensor. Strides and offsets are in bytes.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from tensord._common.dtypes import Shape
from tensord._common.strides import is_packed
from tensord.errors import InvalidArgument
from tensord.limits import MAX_INFOS, MAX_RANK

BasicIndex: TypeAlias = int | slice | EllipsisType | None
_MAX_BYTES = 2**62


class Geometry(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidArgument(f"rank {rank} is over the limit of {MAX_RANK}")


def check_shape(dims: Sequence[int], itemsize: int, *, free: bool = False) -> Shape:
    """The shape, if an array can have it. With `free`, -1 is allowed too."""
    check_rank(len(dims))
    shape = tuple(dims[:])  # Protobuf is slow to iterate.
    nbytes = itemsize
    for dim in shape:
        if dim < -free:
            raise InvalidArgument(f"shape {shape} has the negative dimension {dim}")
        nbytes *= max(dim, 1)
    if nbytes > _MAX_BYTES:
        raise InvalidArgument(f"shape {shape} has more elements than any memory can hold")
    return shape


def check_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgument(f"the shapes {listed} do not broadcast together") from None


@functools.lru_cache(1024)  # Tensors of one shape then share one geometry, too.
def row_major(shape: Shape, itemsize: int, offset: int = 0) -> Geometry:
    strides = []
    for dim in reversed(shape):
        strides.append(itemsize)
        itemsize *= dim or 1
    return Geometry(shape, tuple(reversed(strides)), offset)


@functools.lru_cache(1024)
def is_row_major(view: Geometry, itemsize: int) -> bool:
    return is_packed(view.shape, view.strides, itemsize)


def index(view: Geometry, items: Sequence[BasicIndex]) -> Geometry:
    """`view[items]`."""
    rank = len(view.shape)
    named = sum(item is not None and item is not Ellipsis for item in items)
    ellipses = sum(item is Ellipsis for item in items)
    if named > rank:
        raise InvalidArgument(f"{named} indices are too many for shape {view.shape}")
    if ellipses > 1:
        raise InvalidArgument("an index can have only one ellipsis (...)")
    axes: list[tuple[int, int]] = []
    offset, axis = view.offset, 0
    for item in items if ellipses else [*items, Ellipsis]:
        if item is None:
            axes.append((1, 0))
        elif isinstance(item, EllipsisType):
            stop = axis + rank - named
            axes += zip(view.shape[axis:stop], view.strides[axis:stop], strict=True)
            axis = stop
        else:
            dim, stride = view.shape[axis], view.strides[axis]
            if isinstance(item, slice):
                if item.step == 0:
                    raise InvalidArgument("a slice's step cannot be 0")
                chosen = range(dim)[item]
                axes.append((len(chosen), stride * (chosen.step if len(chosen) > 1 else 1)))
                offset += stride * chosen.start
            elif -dim <= item < dim:
                offset += stride * (item % dim)
            else:
                raise InvalidArgument(f"index {item} is out of range for axis {axis} of size {dim}")
            axis += 1
    check_rank(len(axes))
    shape = tuple(dim for dim, _ in axes)
    # An empty view has no first element, and its offset must not leave the holder.
    return Geometry(shape, tuple(s for _, s in axes), view.offset if 0 in shape else offset)


def transpose(view: Geometry, axes: Sequence[int] | None) -> Geometry:
    rank = len(view.shape)
    order = range(rank)[::-1] if axes is None else [check_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise InvalidArgument(f"axes {axes} do not name each of the {rank} axes once")
    return Geometry(
        tuple(view.shape[axis] for axis in order),
        tuple(view.strides[axis] for axis in order),
        view.offset,
    )


def infer_shape(old: Shape, dims: Sequence[int], itemsize: int) -> Shape:
    """`dims` with its -1 worked out, if it has as many elements as `old`."""
    asked = shape = check_shape(dims, itemsize, free=True)
    size = math.prod(old)
    if shape.count(-1) == 1 and 0 not in shape:
        shape = tuple(size // -math.prod(asked) if dim == -1 else dim for dim in asked)
    if -1 in shape or math.prod(shape) != size:
        raise InvalidArgument(f"cannot reshape {old}, with {size} elements, to {asked}")
    return shape


def reshape(view: Geometry, shape: Shape, itemsize: int) -> Geometry | None:
    """Returns the view with another shape, or None if that takes a copy."""
    if is_row_major(view, itemsize):
        return row_major(shape, itemsize, view.offset)
    # Fuse the old axes into evenly spaced runs. No new axis may straddle two of them.
    runs: list[tuple[int, int]] = []
    for dim, stride in zip(view.shape, view.strides, strict=True):
        if runs and runs[-1][1] == dim * stride:
            runs[-1] = (runs[-1][0] * dim, stride)
        elif dim != 1:
            runs.append((dim, stride))
    strides = []
    left, stride = runs.pop()
    for dim in reversed(shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % dim:
            return None
        strides.append(stride)
        left, stride = left // dim, stride * dim
    return Geometry(shape, tuple(reversed(strides)), view.offset)


def reinterpret(view: Geometry, old_itemsize: int, itemsize: int) -> Geometry:
    """Returns the view with items of another size, which changes the last dimension."""
    shape, strides, offset = view
    if itemsize != old_itemsize:
        if not shape or (shape[-1] != 1 and 0 not in shape and strides[-1] != old_itemsize):
            raise InvalidArgument(
                "a view with another item size needs a contiguous last axis; copy() it first"
            )
        length, spare = divmod(shape[-1] * old_itemsize, itemsize)
        if spare:
            raise InvalidArgument(
                f"the last axis has {shape[-1] * old_itemsize} bytes, "
                f"which is no multiple of the new item size, {itemsize}"
            )
        shape, strides = (*shape[:-1], length), (*strides[:-1], itemsize)
    return Geometry(shape, strides, offset)


def check_within(view: Geometry, itemsize: int, holder_bytes: int) -> Geometry:
    """The view, if its elements are aligned, inside the holder, and no more than it can hold."""
    shape, strides, offset = view
    check_shape(shape, itemsize)
    if len(strides) != len(shape):
        raise InvalidArgument(f"strides {strides} do not match shape {shape}")
    spans = [(dim - 1) * stride for dim, stride in zip(shape, strides, strict=True) if dim > 1]
    if any(stride % itemsize for dim, stride in zip(shape, strides, strict=True) if dim > 1) or (
        offset % itemsize
    ):
        raise InvalidArgument(
            f"strides {strides} and offset {offset} are not all multiples of the item size, "
            f"{itemsize}; copy() the tensor first"
        )
    low = offset + sum(span for span in spans if span < 0)
    high = offset + sum(span for span in spans if span > 0) + itemsize
    if 0 in shape:
        low = high = offset
    vast = any(abs(stride) > _MAX_BYTES for stride in strides)
    if vast or low < 0 or max(high, math.prod(shape) * itemsize) > holder_bytes:
        raise InvalidArgument(
            f"shape {shape} with strides {strides} at offset {offset} "
            f"does not fit the holder's {holder_bytes} bytes"
        )
    return row_major(shape, itemsize, offset) if 0 in shape else view


def part_lengths(length: int, size: int | None, sizes: Sequence[int]) -> list[int]:
    """Returns the lengths of `split`'s parts: `size` with a shorter last one, or `sizes`."""
    if size is not None and size < 1:
        raise InvalidArgument(f"cannot split into parts of size {size}; it must be at least 1")
    count = len(sizes) if size is None else -(-length // size)
    if count > MAX_INFOS:
        raise InvalidArgument(f"a split into {count} parts is over the limit of {MAX_INFOS}")
    if size is not None:
        return [min(size, length - start) for start in range(0, length, size)] or [0]
    rest = length - sum(part for part in sizes if part != -1)
    parts = [rest if part == -1 else part for part in sizes]
    if not parts or list(sizes).count(-1) > 1 or min(parts) < 0 or sum(parts) != length:
        raise InvalidArgument(
            f"sizes {list(sizes)!r:.200} do not add up to the length {length}; one may be -1"
        )
    return parts


def split(view: Geometry, axis: int, lengths: Iterable[int]) -> list[Geometry]:
    parts = []
    start = 0
    for length in lengths:
        parts.append(index(view, [*[slice(None)] * axis, slice(start, start + length)]))
        start += length
    return parts
