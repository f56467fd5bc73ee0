"""The memory in which an operation works, all of it counted, and the library that it works with."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tensord._common import dtypes
from tensord._common.dtypes import Array, DType, Shape
from tensord._common.places import DEFAULT_PLACE
from tensord.errors import InvalidArgument
from tensord.limits import INLINE_BYTES
from tensord_server.memory.backing import NeedsHost
from tensord_server.memory.device import DeviceBacking
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import fill
from tensord_server.ops import steps, string_batches
from tensord_server.tensors.crossing import carry
from tensord_server.tensors.geometry import check_shape, row_major
from tensord_server.tensors.tensor import DenseTensor, StringTensor, Tensor, payload_floor

T = TypeVar("T", bound=Tensor)

_BLOCK_ELEMENTS, _MAX_GPU_BLOCK_ELEMENTS = 1 << 18, 1 << 24
_DEVICE_SPEEDUP = 256  # A step on a GPU is so much larger.


class Workspace:
    def __init__(self, scope: Scope, place: str) -> None:
        self.scope = scope
        self.place = place
        self.device: DeviceBacking | None = scope.pool.place(place).allocator.backing.device
        self.xp: Any = np if self.device is None else self.device.cupy

    def need_host(self, when: bool = True) -> None:
        """Restarts the operation on copies in host memory, if it is running on a GPU."""
        if when and self.device is not None:
            raise NeedsHost

    def step_size(self, factor: float = 1) -> int:
        """The elements in a step of work that is `factor` times as fast as the slowest ufunc."""
        return int(steps.STEP_ELEMENTS * factor * (1 if self.device is None else _DEVICE_SPEEDUP))

    def block_elements(self) -> int:
        """Returns how many elements to convert at a time. A GPU needs more to be busy."""
        if self.device is None:
            return _BLOCK_ELEMENTS
        share = self.scope.pool.place(self.place).allocator.capacity_bytes >> 12
        return min(max(share, _BLOCK_ELEMENTS), _MAX_GPU_BLOCK_ELEMENTS)

    def boxes(self, shape: Shape, most: int, *, square: bool = False) -> Iterator[steps.Box]:
        """The parts of a shape, for as long as the caller waits."""
        for box in steps.boxes(shape, most, square=square):
            self.checkpoint()
            yield box

    def checkpoint(self) -> None:
        if self.device is not None:
            self.device.gpu.synchronize()  # Or all the steps would be queued at once.
        self.scope.checkpoint()

    def elementwise(
        self, function: Callable[..., object], out: Array, *operands: Any, most: int = 0
    ) -> None:
        """Calls `function(out, *operands)` in steps. The arrays among them broadcast to `out`."""
        if out.size <= (most := most or self.step_size()):
            function(out, *operands)
            return
        kind = type(out)
        spread = [self.xp.broadcast_to(x, out.shape) if type(x) is kind else x for x in operands]
        for box in self.boxes(out.shape, most):
            function(out[box], *(x[box] if type(x) is kind else x for x in spread))

    def put(self, positions: Array) -> Array:
        """A host array of positions, as one that can index this place's arrays."""
        if self.device is None:
            return positions
        out = self.empty(positions.shape, dtypes.INT64)
        fill(out.holder.block, 0, out.nbytes, [positions.astype(np.int64, copy=False)])
        return out.array()

    def empty(self, shape: Sequence[int], dtype: DType) -> DenseTensor:
        """A tensor whose every element the caller goes on to write."""
        checked = check_shape(shape, dtype.itemsize)
        holder = self.scope.allocate(self.place, payload_floor(dtype, checked))
        return DenseTensor(dtype, row_major(checked, dtype.itemsize), holder)

    def heap(self, nbytes: int) -> None:
        """Announces memory that a library takes for itself until the operation returns."""
        self.scope.borrow(self.place, int(nbytes))

    def temporaries(self, nbytes: int) -> None:
        """Announces the arrays that `xp` makes. CuPy's are blocks, and so are counted already."""
        if self.device is None:
            self.heap(nbytes)

    def assign(self, out: DenseTensor, x: DenseTensor) -> None:
        """Copies with broadcasting, and casts as `astype` does."""
        if x.dtype is out.dtype:
            self.elementwise(self.xp.copyto, out.bits(), x.bits())
            return
        source = x.array()
        if x.dtype.kind == "c" and out.dtype.kind not in "cb":
            source = source.real  # What NumPy does too, with a warning.
        self.elementwise(partial(self.xp.copyto, casting="unsafe"), out.array(), source)

    def cast(self, x: DenseTensor, dtype: DType) -> DenseTensor:
        """A row-major copy, in this dtype."""
        out = self.empty(x.shape, dtype)
        self.assign(out, x)
        return out

    def packed(self, x: DenseTensor, dtype: DType) -> DenseTensor:
        """The tensor itself if it is row-major and of this dtype, else such a copy."""
        return x if x.dtype is dtype and x.is_row_major else self.cast(x, dtype)

    def copy(self, x: Tensor) -> Tensor:
        """A whole tensor with the same value, layout and LoD, from any place."""
        source = x.holder.block.backing.device
        if isinstance(x, DenseTensor):
            if source is not self.device or x.holder.is_spilled:
                return carry(self.scope, x, self.place)
            return like(self.cast(x, x.dtype), x)
        if source or self.device:
            if x.is_whole:
                return carry(self.scope, x, self.place)
            staged = carry(self.scope, x, DEFAULT_PLACE) if source else x
            if self.device is None:
                return self.copy(staged)
            return self.copy(Workspace(self.scope, DEFAULT_PLACE).copy(staged))
        assert isinstance(x, StringTensor)
        if x.is_row_major:
            return like(self.join_strings([self.strings_of(x)], x.dtype, x.shape), x)
        return like(self.take_strings(x.table(), self.positions(x), x.dtype), x)

    def rows(self, x: DenseTensor, count: int, what: str = "row") -> Array:
        """Integers or a mask as positions among `count`, none negative, and on the host."""
        if self.device is not None:
            host = Workspace(self.scope, DEFAULT_PLACE)
            return host.rows(carry(self.scope, x, DEFAULT_PLACE), count, what)
        if x.dtype.kind == "b":
            if x.shape != (count,):
                raise InvalidArgument(
                    f"a mask of {what}s must have shape ({count},), not {x.shape}"
                )
            mask = self.cast(x, x.dtype).array()  # NumPy looks twice, and a mapping may change.
            self.heap(int(np.count_nonzero(mask)) * dtypes.INT64.itemsize)
            return np.flatnonzero(mask)
        if x.dtype.kind not in "iu":
            raise InvalidArgument(f"{what}s must be chosen by integers or a mask, not by {x.dtype}")
        # Always a copy, and before the check: a live mapping or the write itself could change it.
        is_few = x.size * dtypes.INT64.itemsize < INLINE_BYTES
        wide = dtypes.parse_dtype("uint64") if x.dtype.kind == "u" else dtypes.INT64
        given = x.array().astype(wide.numpy, order="C") if is_few else self.cast(x, wide).array()
        low, high = (int(given.min()), int(given.max())) if given.size else (0, -1)
        if low < -count or high >= count:
            wrong = low if low < -count else high
            raise InvalidArgument(f"{what} {wrong} is out of range: there are {count}")
        rows = given.view(np.int64)
        return np.remainder(rows, count, out=rows) if low < 0 else rows

    def positions(self, x: StringTensor) -> Array:
        self.need_host()
        self.heap(2 * x.size * dtypes.INT64.itemsize)
        return x.positions()

    def strings_of(self, x: StringTensor) -> pa.Array:
        """The elements as a flat Arrow array, on the holder's memory where they lie in order."""
        self.need_host()
        if x.is_row_major:
            return x.table().slice(x.geometry.offset // x.dtype.itemsize, x.size)
        return self.take_strings(x.table(), self.positions(x), x.dtype).table()

    def take_strings(self, table: pa.Array, positions: Array, dtype: DType) -> StringTensor:
        """The strings at these positions of the table, in the shape of the positions."""
        self.heap(2 * positions.nbytes)
        flat = positions.reshape(-1)
        ends = string_batches.lengths_at(table, flat).cumsum()
        parts = (string_batches.take(table, flat[run]) for run in string_batches.batches(ends))
        return self.store_strings(parts, int(ends[-1:].sum()), dtype, positions.shape)

    def join_strings(self, tables: Sequence[pa.Array], dtype: DType, shape: Shape) -> StringTensor:
        return self.store_strings(tables, sum(map(string_batches.text_bytes, tables)), dtype, shape)

    def store_strings(
        self, parts: Iterable[pa.Array], nbytes: int, dtype: DType, shape: Shape
    ) -> StringTensor:
        """The parts end to end. `nbytes` is the length of their text, or a guess at it."""
        count = math.prod(check_shape(shape, dtype.itemsize))
        holder = string_batches.build(self.scope, self.place, parts, count, nbytes)
        return StringTensor(dtype, row_major(shape, dtype.itemsize), holder, slots=count)


def like(result: T, source: Tensor) -> T:
    """The result with the layout and LoD of the tensor whose rows it has."""
    return replace(result, layout=source.layout, lod=source.lod)


def accumulator(dtype: DType) -> DType:
    """Floats under 32 bits are added up and compared in float32."""
    return dtypes.FLOAT32 if dtype.kind == "f" and dtype.itemsize < 4 else dtype
