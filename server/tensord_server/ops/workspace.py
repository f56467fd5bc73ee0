"""The memory in which an operation works. All of it counts against the capacity of one place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord import dtypes, strings
from tensord.dtypes import Array, DType, Shape
from tensord.errors import InvalidArgument
from tensord_server.memory.pool import Scope
from tensord_server.tensors.geometry import check_shape, row_major
from tensord_server.tensors.tensor import (
    DenseTensor,
    StringTensor,
    Tensor,
    on_holder,
    payload_floor,
)

T = TypeVar("T", bound=Tensor)

_POSITION_BYTES = 32  # Heap for each string chosen: its position, its length and two offsets.


class Workspace:
    def __init__(self, scope: Scope, place: str) -> None:
        self.scope = scope
        self.place = place

    def empty(self, shape: Sequence[int], dtype: DType) -> DenseTensor:
        """A tensor whose every element the caller goes on to write."""
        checked = check_shape(shape, dtype.itemsize)
        holder = self.scope.allocate(self.place, payload_floor(dtype, checked))
        return DenseTensor(dtype, row_major(checked, dtype.itemsize), holder)

    def heap(self, nbytes: int) -> None:
        """Announces memory that a library takes for itself until the operation returns."""
        self.scope.borrow(self.place, int(nbytes))

    def cast(self, x: DenseTensor, dtype: DType) -> DenseTensor:
        """A row-major copy, in this dtype."""
        out = self.empty(x.shape, dtype)
        assign(out.array(), x.array(), x.dtype, dtype)
        return out

    def packed(self, x: DenseTensor, dtype: DType) -> DenseTensor:
        """The tensor itself if it is row-major and of this dtype, else such a copy."""
        return x if x.dtype is dtype and x.is_row_major else self.cast(x, dtype)

    def copy(self, x: Tensor) -> Tensor:
        """A whole tensor with the same value, layout and LoD."""
        if isinstance(x, DenseTensor):
            return like(self.cast(x, x.dtype), x)
        assert isinstance(x, StringTensor)
        return like(self.store_strings(self.strings_of(x), x.dtype, x.shape), x)

    def rows(self, x: DenseTensor, count: int, what: str = "row") -> Array:
        """An integer tensor as positions among `count`, none of them negative."""
        if x.dtype.kind not in "iu":
            raise InvalidArgument(f"{what}s must be chosen by integers, not by {x.dtype}")
        given = x.array()
        low, high = (int(given.min()), int(given.max())) if given.size else (0, -1)
        if low < -count or high >= count:
            wrong = low if low < -count else high
            raise InvalidArgument(f"{what} {wrong} is out of range: there are {count}")
        # Always a copy, since a live mapping or the write itself could change the original.
        rows = self.cast(x, dtypes.INT64).array()
        return np.remainder(rows, count, out=rows) if low < 0 else rows

    def positions(self, x: StringTensor) -> Array:
        self.heap(x.size * _POSITION_BYTES)
        return x.positions()

    def strings_of(self, x: StringTensor) -> pa.Array:
        """The elements as a flat Arrow array, on the holder's memory where they lie in order."""
        if x.is_row_major:
            return x.table().slice(x.geometry.offset // x.dtype.itemsize, x.size)
        return self.take_strings([x.table()], self.positions(x))

    def take_strings(self, tables: Sequence[pa.Array], positions: Array) -> pa.Array:
        """The strings at these positions of the tables laid end to end."""
        self.heap(positions.size * _POSITION_BYTES)
        if len(tables) > 1:
            self.heap(sum(table.nbytes for table in tables))
        table = pa.concat_arrays(tables) if len(tables) > 1 else tables[0]
        flat = positions.reshape(-1)
        if not len(flat):
            return table.slice(0, 0)
        offsets = np.frombuffer(table.buffers()[1], np.int64, len(table) + 1, table.offset * 8)
        # Arrow doubles its buffer as the result grows, and holds the old one while it copies.
        self.heap(3 * int((offsets[flat + 1] - offsets[flat]).sum()))
        return pc.take(table, flat, boundscheck=False)

    def string_parts(self, array: pa.Array) -> tuple[Array, Array]:
        """The offsets and the bytes of the array's payload."""
        self.heap(len(array) * dtypes.STRING.itemsize if array.offset else 0)
        return strings.to_payload(array)

    def store_strings(self, array: pa.Array, dtype: DType, shape: Shape) -> Tensor:
        offsets, text = self.string_parts(array)
        holder = self.scope.allocate(self.place, offsets.nbytes + text.nbytes)
        payload = holder.view()
        payload[: offsets.nbytes] = offsets.view(np.uint8)
        payload[offsets.nbytes :] = text
        return on_holder(dtype, check_shape(shape, dtype.itemsize), holder)


def like(result: T, source: Tensor) -> T:
    """The result with the layout and LoD of the tensor whose rows it has."""
    return replace(result, layout=source.layout, lod=source.lod)


def assign(out: Array, source: Array, given: DType, wanted: DType) -> None:
    """Copies with broadcasting, and casts as `astype` does."""
    if given.kind == "c" and wanted.kind not in "cb":
        source = source.real  # What NumPy does too, with a warning.
    np.copyto(out, source, casting="unsafe")


def accumulator(dtype: DType) -> DType:
    """Floats under 32 bits are added up and compared in float32."""
    return dtypes.FLOAT32 if dtype.kind == "f" and dtype.itemsize < 4 else dtype
