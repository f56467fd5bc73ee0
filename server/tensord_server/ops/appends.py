"""Adds rows to one tensor: in its own holder if it ends where that does, and else in a new one.

Nothing that a name can reach changes here. The steps that are returned do that, and cannot fail.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, check_fits
from tensord.errors import Conflict, InvalidArgument
from tensord_server.memory.blocks import Block
from tensord_server.memory.growth import growing
from tensord_server.memory.transfer import copy_range, fill, zero
from tensord_server.ops import gpus
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.crossing import carry
from tensord_server.tensors.geometry import check_shape, row_major
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import (
    UNUSED,
    Blank,
    DenseTensor,
    StringTensor,
    Tensor,
    check_numbers,
)

_WIDTH = dtypes.STRING.itemsize
_SPARE_SHARE = 4  # The spare slots take as much as the used ones, or a fourth of the whole if more.
_PIECE_SLOTS = 1 << 17


class Longer(NamedTuple):
    tensor: Tensor
    finish: Callable[[], None] | None  # If it is still on its old holder.


def check_rows(name: str, x: Tensor | Blank, rows: Tensor | Incoming) -> None:
    """As for `scatter_add`, the rows may have another dtype, but not one of a higher kind."""
    if not x.shape:
        raise InvalidArgument(f"{name!r} is a scalar, and so has no rows to add to")
    if rows.shape == (0,):  # An empty list has no dtype or width to speak of.
        return
    pairs = zip(x.shape[1:], rows.shape[1:], strict=False)
    if len(rows.shape) != len(x.shape) or any(want not in (-1, dim) for want, dim in pairs):
        wanted = ", ".join(["n", *map(str, x.shape[1:])]) + "," * (len(x.shape) == 1)
        raise InvalidArgument(f"{name!r} takes rows of shape ({wanted}), not {rows.shape}")
    if rows.dtype is not x.dtype and rows.shape[0]:
        if x.dtype.is_string or rows.dtype.is_string:
            raise InvalidArgument(f"cannot append {rows.dtype} to {name!r}, which is {x.dtype}")
        for dtype in (x.dtype, rows.dtype):
            check_numbers(dtype)
        if not x.dtype.holds_kind_of(rows.dtype):
            raise InvalidArgument(
                f"appending {rows.dtype} to {name!r}, which is {x.dtype}, would lose part of it; "
                "cast it first"
            )


def added_bytes(x: Tensor, rows: Incoming) -> int:
    """Estimates by how much an append would grow the holder in place. 0: it would not."""
    if isinstance(x, StringTensor):
        return rows.nbytes if x.size < x.slots else 0
    return rows.nbytes // rows.dtype.itemsize * x.dtype.itemsize if _ends_its_holder(x) else 0


def _ends_its_holder(x: Tensor) -> bool:
    return x.is_row_major and x.geometry.offset + x.nbytes == x.holder.nbytes


def lengthened(
    work: Workspace, stack: ExitStack, x: Tensor, rows: Tensor, may_grow: bool
) -> Longer:
    """The scope has the holder alone. What the steps need lasts as long as the stack."""
    shape = check_shape((x.shape[0] + rows.shape[0], *x.shape[1:]), x.dtype.itemsize)
    if isinstance(x, StringTensor):
        assert isinstance(rows, StringTensor)
        longer, finish = _strings(work, stack, x, rows, may_grow)
    else:
        longer, finish = _dense(work, stack, x, _cast(work, rows, x), may_grow)
    geometry = row_major(shape, x.dtype.itemsize, longer.geometry.offset)
    return Longer(replace(longer, geometry=geometry, layout=x.layout), finish)


def _cast(work: Workspace, rows: Tensor, x: Tensor) -> Tensor:
    if rows.dtype is x.dtype:
        return rows
    if rows.place != work.place:
        rows = carry(work.scope, rows, work.place)
    if x.dtype.kind in "iu" and rows.size:
        for extreme in ("min", "max"):
            found = gpus.run(work, operation.find(extreme), [rows])
            check_fits(int(np.frombuffer(found.payload_bytes(), rows.dtype.numpy)[0]), x.dtype)
    cast: Tensor = gpus.run(work, operation.find("astype"), [rows, x.dtype.name])
    return cast


def _dense(work: Workspace, stack: ExitStack, x: Tensor, rows: Tensor, may_grow: bool) -> Longer:
    finish = None
    if may_grow and _ends_its_holder(x):
        finish = stack.enter_context(growing(work.scope, x.holder, x.holder.nbytes + rows.nbytes))
    elif x.holder.mappings:
        raise Conflict("a table that mutable_data() maps cannot move to grow; drop that array")
    else:
        holder = work.scope.allocate(x.place, x.nbytes + rows.nbytes)
        fill(holder.block, 0, x.nbytes, x.payload(x.holder.block, x.nbytes))
        x = DenseTensor(x.dtype, row_major(x.shape, x.dtype.itemsize), holder)
    copy_range(x.holder.block, x.geometry.offset + x.nbytes, rows.holder.block, 0, rows.nbytes)
    return Longer(x, finish)


def _strings(
    work: Workspace, stack: ExitStack, x: StringTensor, rows: StringTensor, may_grow: bool
) -> Longer:
    """Appends strings. One slot stays unused, so the holder never passes for a plain payload."""
    if not x.is_row_major or x.geometry.offset:
        x, may_grow = gpus.run(work, operation.find("copy"), [x]), False
    end, length, grow = x.offset_at(x.size), rows.nbytes - rows.text_start, None
    # Only a snapshot can pin it, and that must not see the offsets change.
    may_grow = may_grow and not x.holder.block.pins and x.size + rows.size < x.slots
    if may_grow and x.used_slots() == x.size:
        # Empty strings add a byte too, which is how a snapshot can tell that they have come.
        nbytes = max(x.text_start + end + length, x.holder.nbytes + 1)
        grow = stack.enter_context(growing(work.scope, x.holder, nbytes))
        zero(x.holder.block, x.holder.nbytes, 1)
    else:
        x = _with_spare_slots(work, x, x.size + rows.size, length)
    copy_range(x.holder.block, x.text_start + end, rows.holder.block, rows.text_start, length)

    def finish() -> None:
        for start in range(0, rows.size, _PIECE_SLOTS):
            offsets = _offsets(rows.holder.block, start + 1, min(_PIECE_SLOTS, rows.size - start))
            fill(x.holder.block, (x.size + start + 1) * _WIDTH, offsets.nbytes, [offsets + end])
        if grow is not None:
            grow()

    if grow is None:
        finish()
    return Longer(x, grow and finish)


def _offsets(block: Block, first: int, count: int) -> Array:
    return np.frombuffer(block.backing.read(block.offset + first * _WIDTH, count * _WIDTH), "<i8")


def _with_spare_slots(work: Workspace, x: StringTensor, count: int, more: int) -> StringTensor:
    """A copy whose holder has `more` bytes of text, and slots for `count` strings and beyond."""
    end, old = x.offset_at(x.size), x.holder.block
    slots = count + 1 + max(count, (count * _WIDTH + end + more) // (_SPARE_SHARE * _WIDTH))
    holder = work.scope.allocate(x.place, (slots + 1) * _WIDTH + end + more)
    new = replace(x, holder=holder, slots=slots)
    copy_range(holder.block, 0, old, 0, used := (x.size + 1) * _WIDTH)
    fill(holder.block, used, new.text_start - used, [np.broadcast_to(UNUSED, slots - x.size)])
    copy_range(holder.block, new.text_start, old, x.text_start, end)
    return new
