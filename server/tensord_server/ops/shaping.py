"""Operations that choose, arrange and copy elements. Most serve both kinds of tensor."""

import math
from dataclasses import replace
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, like
from tensord_server.tensors import geometry, lod
from tensord_server.tensors.tensor import (
    Blank,
    DenseTensor,
    StringTensor,
    Tensor,
    check_numbers,
    zeros,
)

Index: TypeAlias = list[int | slice | EllipsisType | DenseTensor | None]


def locate(work: Workspace, x: Tensor, items: Index) -> tuple[Tensor, Array | None]:
    """An index as a view, and the rows of that view if the index begins with an array."""
    first = items[0] if items else None
    basic = [item for item in items if not isinstance(item, DenseTensor)]
    if len(basic) + isinstance(first, DenseTensor) < len(items):
        raise InvalidArgument("an array can index only the first axis; transpose() the tensor")
    if not isinstance(first, DenseTensor):
        return x.viewed(geometry.index(x.geometry, basic)), None
    view = x.viewed(geometry.index(x.geometry, [slice(None), *basic]))
    return view, work.rows(first, x.shape[0])


def gather(work: Workspace, x: Tensor, rows: Array) -> Tensor:
    """A copy of these rows, which are in range."""
    shape = geometry.check_shape((*rows.shape, *x.shape[1:]), x.dtype.itemsize)
    if isinstance(x, StringTensor):
        return work.take_strings(x.table(), row_positions(work, x, rows), x.dtype)
    assert isinstance(x, DenseTensor)
    out = work.empty(shape, x.dtype)
    if not out.size:
        return out
    if work.device is not None:
        flat = out.viewed(geometry.row_major((rows.size, *x.shape[1:]), x.dtype.itemsize))
        work.xp.take(x.bits(), work.put(rows.reshape(-1)), axis=0, out=flat.bits())
        return out
    source, flat_rows = x.bits(), rows.reshape(-1)
    target = out.bits().reshape(rows.size, *x.shape[1:])
    step = max(1, work.step_size() * rows.size // out.size)
    if not x.is_row_major:  # `take` would copy the whole of a strided table first.
        work.heap(min(step, rows.size) * (out.nbytes // rows.size))
    for start in range(0, rows.size, step):
        work.checkpoint()
        chosen, part = flat_rows[start : start + step], target[start : start + step]
        if x.is_row_major:
            np.take(source, chosen, axis=0, out=part, mode="clip")
        else:
            part[...] = source[chosen]
    return out


def row_positions(work: Workspace, x: StringTensor, rows: Array) -> Array:
    """The positions in `x.table()` of the elements of these rows."""
    shape, strides, offset = x.geometry
    first_row = x.viewed(geometry.Geometry(shape[1:], strides[1:], offset))
    work.heap((first_row.size + 1) * rows.size * x.dtype.itemsize)
    steps = rows * (strides[0] // x.dtype.itemsize)
    return np.asarray(np.add.outer(steps, work.positions(first_row)))


@operation("index")
def index(work: Workspace, x: Tensor, items: Index) -> Tensor:
    view, rows = locate(work, x, items)
    return view if rows is None else gather(work, view, rows)


@operation("transpose")
def transpose(work: Workspace, x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.viewed(geometry.transpose(x.geometry, axes))


@operation("reshape")
def reshape(work: Workspace, x: Tensor, shape: list[int]) -> Tensor:
    itemsize = x.dtype.itemsize
    wanted = geometry.infer_shape(x.shape, shape, itemsize)
    if view := geometry.reshape(x.geometry, wanted, itemsize):
        return x.viewed(view)
    return work.copy(x).viewed(geometry.row_major(wanted, itemsize))


@operation("view")
def view(work: Workspace, x: DenseTensor, dtype: str) -> Tensor:
    wanted = dense_dtype(dtype)
    read = geometry.reinterpret(x.geometry, x.dtype.itemsize, wanted.itemsize)
    return replace(x.viewed(geometry.check_within(read, wanted.itemsize, x.room)), dtype=wanted)


@operation("as_strided")
def as_strided(
    work: Workspace, x: DenseTensor, shape: list[int], strides: list[int], offset: int = 0
) -> Tensor:
    asked = geometry.Geometry(tuple(shape), tuple(strides), x.geometry.offset + offset)
    return x.viewed(geometry.check_within(asked, x.dtype.itemsize, x.room))


@operation("copy")
def copy(work: Workspace, x: Tensor) -> Tensor:
    return work.copy(x)


@operation("to")
def to(work: Workspace, x: Tensor, place: str) -> Tensor:
    return Workspace(work.scope, work.scope.pool.place(place).name).copy(x)


@operation("empty_like")
def empty_like(work: Workspace, x: Tensor) -> Tensor:
    return zeros(work.scope, Blank(x.dtype, x.shape, work.place, x.layout, x.lod))


@operation("astype")
def astype(work: Workspace, x: DenseTensor, dtype: str) -> Tensor:
    return like(work.cast(x, dense_dtype(dtype)), x)


@operation("concat")
def concat(work: Workspace, tensors: list[Tensor], axis: int = 0) -> Tensor:
    if not tensors:
        raise InvalidArgument("there are no tensors to join")
    first = tensors[0]
    if any(x.dtype.is_string for x in tensors):  # An empty list has no dtype to speak of.
        first = max(tensors, key=lambda x: (x.size > 0, x.dtype.is_string))
    axis = geometry.check_axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in tensors:
        if x.shape != (*before, *x.shape[axis : axis + 1], *after) or len(x.shape) <= axis:
            raise InvalidArgument(f"cannot join shapes {first.shape} and {x.shape} on axis {axis}")
        if x.size and x.dtype is not first.dtype and (x.dtype.is_string or first.dtype.is_string):
            raise InvalidArgument(f"cannot join {first.dtype} and {x.dtype}")
    lengths = [x.shape[axis] for x in tensors]
    shape = (*before, sum(lengths), *after)
    if first.dtype.is_string:
        work.need_host()
        texts = [x for x in tensors if isinstance(x, StringTensor) and x.size]
        joined = work.join_strings([work.strings_of(x) for x in texts], first.dtype, shape)
        if len(texts) < 2 or math.prod(before) == 1:
            return joined
        starts = np.cumsum([0, *(x.size for x in texts)])
        work.heap(2 * joined.size * first.dtype.itemsize)
        parts = [np.arange(starts[i], starts[i + 1]).reshape(x.shape) for i, x in enumerate(texts)]
        return work.take_strings(joined.table(), np.concatenate(parts, axis), first.dtype)
    given = dict.fromkeys(x.dtype.numpy for x in tensors if not x.dtype.is_string)
    if len(given) > 1:
        for x in tensors:
            check_numbers(x.dtype)
    out = work.empty(shape, dtypes.from_numpy(np.result_type(*given)))
    for x, part in zip(tensors, geometry.split(out.geometry, axis, lengths), strict=True):
        if isinstance(x, DenseTensor):
            work.assign(out.viewed(part), x)
    if axis:  # The rows are the same ones, only longer.
        return replace(out, lod=next((x.lod for x in tensors if x.lod), ()))
    levels = lod.joined([x.lod for x in tensors if x.lod or x.shape[0]], work.heap)
    return replace(out, lod=lod.charged(work.scope.pool, levels, work.scope.payer))


@operation("stack")
def stack(work: Workspace, tensors: list[Tensor], axis: int = 0) -> Tensor:
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    if len(shapes) > 1:
        raise InvalidArgument(f"cannot stack the shapes {shapes[0]} and {shapes[1]}")
    if shapes:
        axis = geometry.check_axis(axis, len(shapes[0]) + 1)
    items = [*[slice(None)] * axis, None] if shapes else []
    parts = [
        replace(x, geometry=geometry.index(x.geometry, items), lod=x.lod if axis else ())
        for x in tensors
    ]
    return concat(work, parts, axis)


@operation("sequences")
def sequences(work: Workspace, x: DenseTensor, ids: DenseTensor) -> Tensor:
    if not x.lod:
        raise InvalidArgument("sequences needs a tensor with a LoD; give it one with set_lod()")
    if len(ids.shape) > 1:
        raise InvalidArgument(f"sequences takes a flat list of ids, not shape {ids.shape}")
    chosen = work.rows(ids, len(x.lod[0]) - 1, "sequence").reshape(-1)
    levels, starts, lengths = lod.select(x.lod, chosen, work.heap)
    lod.charged(work.scope.pool, levels, work.scope.payer)
    work.heap(2 * (int(lengths.sum()) + len(lengths)) * lengths.itemsize)
    return replace(gather(work, x, lod.spread(starts, lengths)), layout=x.layout, lod=levels)


@operation("pick")
def pick(work: Workspace, results: tuple, position: int) -> Tensor:  # type: ignore[type-arg]
    """Chooses one result of an operation that has several."""
    result: Tensor = results[position]
    return result


def dense_dtype(name: str) -> dtypes.DType:
    dtype = dtypes.parse_dtype(name)
    if dtype.is_string:
        raise InvalidArgument(f"a dense tensor cannot become {dtype}")
    return dtype
