"""In-place writes, each in two steps so that it is all or nothing.

The registered function checks and converts everything, and changes nothing. For a dense tensor it
returns the step that cannot fail, which the store runs once the holder has left its readers. String
elements change length, so there it returns a holder with the new contents, whose block
replaces the old one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape, check_fits
from tensord._common.places import DEFAULT_PLACE
from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.memory.holders import Holder
from tensord_server.ops import gpus, string_batches
from tensord_server.ops.elementwise import Operand
from tensord_server.ops.registry import write
from tensord_server.ops.shaping import Index, gather, locate, row_positions
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.crossing import carry
from tensord_server.tensors.geometry import check_rank
from tensord_server.tensors.tensor import DenseTensor, StringTensor, Tensor, check_numbers


@dataclass(frozen=True, slots=True)
class Assignment:
    """A last step that is safe to repeat."""

    view: DenseTensor  # Its holder may still move.
    rows: Array | None
    source: Array

    def target(self) -> Array:
        return self.view.bits()

    def __call__(self) -> None:
        self.target()[... if self.rows is None else self.rows] = self.source


Prepared: TypeAlias = Callable[[], None] | Holder
_Reader: TypeAlias = Callable[[DenseTensor], Array]

# What CuPy's `add.at` takes. int64 goes as uint64, whose sums have the same bits.
_ATOMIC_DTYPES = ("int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
_ADD_AT_SPEED = 0.25  # Beside the slowest ufunc.
_WIDE_ROW = 16  # Elements. With fewer, sorting the rows costs more than it saves.
_MAX_AT_ONCE_BYTES = 512 << 10  # It makes two such copies, which no place counts.
_MAX_UNSTEPPED = 8  # With no room to add aside, work of so many times its operands is done whole.


@write("assign")
def assign(work: Workspace, x: Tensor, index: Index, value: Operand | StringTensor) -> Prepared:
    view, rows = locate(work, x, index)
    shape = view.shape if rows is None else (*rows.shape, *view.shape[1:])
    if isinstance(view, DenseTensor) and not isinstance(value, StringTensor):
        source = _spread(work.xp, _converted(work, value, view, DenseTensor.bits), shape)
        # The last step cannot be cut short, so repeated rows must not make it long.
        is_long = source.size > max(view.size, work.step_size())
        if rows is not None and (work.device is not None or is_long):
            rows, source = _last_of_each(work, rows, source)
        return Assignment(view, rows, source)
    if isinstance(value, Tensor) and not value.size:  # An empty list has no dtype to speak of.
        _spread(np, np.empty(value.shape), shape)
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
    for dtype in (x.dtype, given):
        check_numbers(dtype)
    if chosen.size and not x.dtype.holds_kind_of(given):
        raise InvalidArgument(f"adding {given} to {x.dtype} would lose part of it; cast it first")
    work.need_host(x.dtype.name not in _ATOMIC_DTYPES)
    read = DenseTensor.bits if x.dtype is dtypes.INT64 else DenseTensor.array
    source = _spread(work.xp, _converted(work, values, x, read), (*chosen.shape, *x.shape[1:]))
    if x.holder.block.backing.is_lasting:  # Half of an addition could not be done again.
        return _add_aside(work, x, chosen, source, read)
    if source.size > work.step_size():
        try:
            return _add_aside(work, x, chosen, source, read)
        except OutOfMemory:
            operands = x.size + chosen.size + getattr(values, "size", 0)
            if source.size > _MAX_UNSTEPPED * operands:
                raise  # Broadcasting has made the work far larger than its operands.
    chosen = work.put(chosen)

    def add() -> None:
        with np.errstate(all="ignore"):
            _add_at(work, read(x), chosen, source)

    return add


def _add_at(work: Workspace, target: Array, rows: Array, source: Array) -> None:
    """`add.at`. The first addition to each row goes in one step, which is several times as fast."""
    is_wide = source.size >= _WIDE_ROW * rows.size > 0 and source.nbytes <= _MAX_AT_ONCE_BYTES
    if work.device is None and rows.ndim == 1 and is_wide:
        distinct, firsts = np.unique(rows, return_index=True)
        target[distinct] += source[firsts]
        if len(distinct) == len(rows):
            return
        (later := np.ones(len(rows), bool))[firsts] = False
        rows, source = rows[later], source[later]
    work.xp.add.at(target, rows, source)


def _add_aside(
    work: Workspace, x: DenseTensor, rows: Array, source: Array, read: _Reader
) -> Callable[[], None]:
    """Adds in steps to a copy of the rows, which leaves one plain copy for the last step."""
    work.heap(4 * rows.nbytes)
    distinct, positions = np.unique(rows, return_inverse=True)
    totals = gather(work, x, distinct)
    assert isinstance(totals, DenseTensor)
    distinct, positions = work.put(distinct), work.put(positions.reshape(rows.shape))
    for box in work.boxes(source.shape, work.step_size(_ADD_AT_SPEED)):
        columns = read(totals)[(slice(None), *box[rows.ndim :])]
        _add_at(work, columns, positions[box[: rows.ndim]], source[box])
    return Assignment(x, distinct, totals.bits())


def _last_of_each(work: Workspace, rows: Array, source: Array) -> tuple[Array, Array]:
    """Keeps only the last value for each row, as NumPy does. A GPU would leave any."""
    work.heap(4 * rows.nbytes)
    distinct, from_end = np.unique(rows.reshape(-1)[::-1], return_index=True)
    if len(distinct) == rows.size:
        return work.put(rows), source
    # What is broadcast stays so.
    source = source[tuple(slice(None) if stride else slice(1) for stride in source.strides)]
    if math.prod(source.shape[: rows.ndim]) == 1:
        return work.put(distinct), source[(0,) * rows.ndim]
    places = np.unravel_index(rows.size - 1 - from_end, rows.shape)
    last = [at % length for at, length in zip(places, source.shape, strict=False)]
    work.temporaries(len(distinct) * math.prod(source.shape[rows.ndim :]) * source.dtype.itemsize)
    return work.put(distinct), source[tuple(map(work.put, last))]


def _converted(work: Workspace, value: Operand, target: DenseTensor, read: _Reader) -> Array:
    """The value in the target's dtype, on memory that the write does not touch."""
    if not isinstance(value, DenseTensor):
        check_numbers(target.dtype)
        check_fits(value, target.dtype)
        scalar = np.empty((), target.dtype.numpy)
        scalar[()] = value
        if work.device is None:
            return scalar
        staged = Workspace(work.scope, DEFAULT_PLACE).empty((), target.dtype)
        staged.array()[()] = scalar
        return read(carry(work.scope, staged, work.place))
    if value.dtype is target.dtype and value.holder is not target.holder:
        return read(value)
    # A run of its own, so that a cast by way of the host does not take the target along.
    return read(gpus.run(work, lambda on, given: on.cast(given[0], target.dtype), [value]))


def _spread(xp: Any, value: Array, shape: Shape) -> Array:
    """Broadcasts as an assignment does, which also drops leading axes of length 1."""
    check_rank(len(shape))
    extra = max(0, value.ndim - len(shape))
    try:
        spread: Array = xp.broadcast_to(value.reshape(value.shape[extra:]), shape)
    except ValueError:
        raise InvalidArgument(f"cannot write shape {value.shape} to shape {shape}") from None
    return spread


def _assign_strings(
    work: Workspace, view: StringTensor, rows: Array | None, value: StringTensor, shape: Shape
) -> Holder:
    if value.dtype is not view.dtype:
        raise InvalidArgument(f"cannot write {value.dtype} to a {view.dtype} tensor")
    targets = work.positions(view) if rows is None else row_positions(work, view, rows)
    old, new = view.table(), work.strings_of(value)
    work.heap((3 * view.slots + 3 * value.size) * view.dtype.itemsize + view.slots)
    choice = np.full(len(old), -1)  # For each slot, the position in `new` of what it gets.
    choice[targets] = _spread(np, np.arange(value.size).reshape(value.shape), shape)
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
        yield from string_batches.empties(old.type, view.slots - len(old))  # For spare slots.

    return work.store_strings(parts(), int(ends[-1:].sum()), view.dtype, (view.slots,)).holder
