"""In-place writes, each in two steps so that it is all or nothing.

The registered function checks and converts everything, and changes nothing. For a dense tensor it
returns the step that cannot fail, which the store runs once the holder has left its readers. String
elements change length, so there it returns a holder with the new contents, whose block
replaces the old one.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tensord import dtypes
from tensord.dtypes import Array, Shape
from tensord.errors import InvalidArgument
from tensord_server.memory.holders import Holder
from tensord_server.ops import string_batches
from tensord_server.ops.elementwise import Operand
from tensord_server.ops.registry import write
from tensord_server.ops.shaping import Index, locate, row_positions
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.geometry import check_rank
from tensord_server.tensors.tensor import DenseTensor, StringTensor, Tensor

Prepared: TypeAlias = Callable[[], None] | Holder


@write("assign")
def assign(work: Workspace, x: Tensor, index: Index, value: Operand | StringTensor) -> Prepared:
    view, rows = locate(work, x, index)
    shape = view.shape if rows is None else (*rows.shape, *view.shape[1:])
    if isinstance(view, DenseTensor) and not isinstance(value, StringTensor):
        source = _spread(_converted(work, value, view), shape)
        return lambda: view.array().__setitem__(... if rows is None else rows, source)
    if isinstance(value, Tensor) and not value.size:  # An empty list has no dtype to speak of.
        _spread(np.empty(value.shape), shape)
        return lambda: None
    if isinstance(view, StringTensor) and isinstance(value, StringTensor):
        return _assign_strings(work, view, rows, value, shape)
    given = value.dtype if isinstance(value, Tensor) else type(value).__name__
    raise InvalidArgument(f"cannot write {given} to a {x.dtype} tensor")


@write("scatter_add")
def scatter_add(work: Workspace, x: DenseTensor, rows: DenseTensor, values: Operand) -> Prepared:
    if not x.shape:
        raise InvalidArgument("a scalar has no rows to add to")
    chosen = work.rows(rows, x.shape[0])
    given = values.dtype if isinstance(values, Tensor) else dtypes.parse_dtype(type(values))
    if chosen.size and "bifc".index(given.kind.replace("u", "i")) > "bifc".index(
        x.dtype.kind.replace("u", "i")
    ):
        raise InvalidArgument(f"adding {given} to {x.dtype} would lose part of it; cast it first")
    source = _spread(_converted(work, values, x), (*chosen.shape, *x.shape[1:]))

    def add() -> None:
        with np.errstate(all="ignore"):
            np.add.at(x.array(), chosen, source)

    return add


def _converted(work: Workspace, value: Operand, target: DenseTensor) -> Array:
    """The value in the target's dtype, on memory that the write does not touch."""
    if not isinstance(value, DenseTensor):
        scalar = np.empty((), target.dtype.numpy)
        scalar[()] = value
        return scalar
    if value.dtype is target.dtype and value.holder is not target.holder:
        return value.array()
    return work.cast(value, target.dtype).array()


def _spread(value: Array, shape: Shape) -> Array:
    """Broadcasts as an assignment does, which also drops leading axes of length 1."""
    check_rank(len(shape))
    extra = max(0, value.ndim - len(shape))
    try:
        return np.broadcast_to(value.reshape(value.shape[extra:]), shape)
    except ValueError:
        raise InvalidArgument(f"cannot write shape {value.shape} to shape {shape}") from None


def _assign_strings(
    work: Workspace, view: StringTensor, rows: Array | None, value: StringTensor, shape: Shape
) -> Holder:
    if value.dtype is not view.dtype:
        raise InvalidArgument(f"cannot write {value.dtype} to a {view.dtype} tensor")
    targets = work.positions(view) if rows is None else row_positions(work, view, rows)
    old, new = view.table(), work.strings_of(value)
    work.heap((3 * view.slots + 3 * value.size) * view.dtype.itemsize + view.slots)
    choice = np.full(view.slots, -1)  # For each slot, the position in `new` of what it gets.
    choice[targets] = _spread(np.arange(value.size).reshape(value.shape), shape)
    written = choice >= 0
    ends = np.diff(string_batches.offsets_of(old))
    if value.size:
        np.copyto(ends, np.diff(string_batches.offsets_of(new))[choice], where=written)
    np.cumsum(ends, out=ends)

    def parts() -> Iterator[pa.Array]:
        for run in string_batches.batches(ends):
            mask = written[run]
            if not mask.any():
                yield old[run]
            elif mask.all():
                yield string_batches.take(new, choice[run])
            else:
                kept = string_batches.take(old[run], np.flatnonzero(~mask))
                both = pa.concat_arrays([kept, string_batches.take(new, choice[run][mask])])
                order = np.where(mask, len(kept) + mask.cumsum(), (~mask).cumsum()) - 1
                yield string_batches.take(both, order)

    return work.store_strings(parts(), int(ends[-1:].sum()), view.dtype, (view.slots,)).holder
