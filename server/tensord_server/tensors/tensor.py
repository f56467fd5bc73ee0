"""Tensors: meta and a shared holder. Meta never changes; a change makes another tensor.

Both kinds have a geometry. A dense tensor's addresses its elements. A string tensor's holder is
`slots + 1` int64 offsets and then the bytes, and its geometry addresses the offsets. So views and
aliases work alike for both. One that has been appended to has spare slots at the end of its table,
whose offsets are `UNUSED`.

Reading or writing a tensor's bytes takes a claim on its holder.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from tensord._common import strings
from tensord._common.dtypes import Array, DType, Shape
from tensord.errors import InvalidArgument
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import outlets, zero
from tensord_server.tensors.geometry import Geometry, check_shape, is_row_major, row_major
from tensord_server.tensors.lod import Lod

DEFAULT_LAYOUT = "NCHW"
UNUSED = (1 << 63) - 1


def check_numbers(dtype: DType) -> None:
    if dtype.kind == "p":
        cause = "has two numbers in each element" if dtype.numpy.names else "has no arithmetic"
        raise InvalidArgument(
            f"{dtype} {cause}, so it can only be stored and moved; "
            'view("uint8", into=...) gives its bytes'
        )


@dataclass(slots=True, eq=False)
class Blank:
    """Meta without memory: a declared or a cleared tensor. -1 is a free dimension."""

    dtype: DType
    shape: Shape
    place: str
    layout: str = DEFAULT_LAYOUT
    lod: Lod = ()

    def admits(self, dtype: DType, shape: Shape) -> bool:
        return (
            dtype is self.dtype
            and len(shape) == len(self.shape)
            and all(want in (-1, dim) for want, dim in zip(self.shape, shape, strict=True))
        )


@dataclass(slots=True, eq=False)
class Tensor:
    dtype: DType
    geometry: Geometry
    holder: Holder
    layout: str = DEFAULT_LAYOUT
    lod: Lod = ()
    # These follow from the geometry, but every read asks for them.
    shape: Shape = field(init=False)
    size: int = field(init=False)
    is_row_major: bool = field(init=False)

    def __post_init__(self) -> None:
        self.shape = self.geometry.shape
        self.size = math.prod(self.shape)
        self.is_row_major = is_row_major(self.geometry, self.dtype.itemsize)

    @property
    def place(self) -> str:
        return self.holder.place

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def room(self) -> int:
        """The bytes of the holder that a geometry may address."""
        return self.holder.nbytes

    @property
    def is_whole(self) -> bool:
        """True if the holder's bytes are exactly this tensor's payload."""
        return self.is_row_major and self.size * self.dtype.itemsize == self.room

    def payload(self, block: Block, nbytes: int) -> Iterator[Array]:
        """Host arrays whose row-major bytes are the payload, each valid until the next.

        The block is the tensor's, or was when it was pinned. A string tensor must be whole.
        """
        return outlets(block, nbytes)

    def payload_bytes(self) -> bytes:
        block, nbytes = self.holder.block, self.nbytes
        if self.is_row_major:
            return block.backing.read(block.offset + self.geometry.offset, nbytes)
        return b"".join([array.tobytes() for array in self.payload(block, nbytes)])

    def on(self, holder: Holder) -> Self:
        """Returns a tensor with the same meta on another holder."""
        twin = object.__new__(type(self))  # Several times as fast as `replace`.
        twin.dtype, twin.geometry, twin.holder = self.dtype, self.geometry, holder
        twin.layout, twin.lod, twin.shape = self.layout, self.lod, self.shape
        twin.size, twin.is_row_major = self.size, self.is_row_major
        return twin

    def viewed(self, geometry: Geometry) -> Self:
        return replace(self, geometry=geometry, lod=())


@dataclass(slots=True, eq=False)
class DenseTensor(Tensor):
    def payload(self, block: Block, nbytes: int) -> Iterator[Array]:
        if self.is_row_major:
            return outlets(block, nbytes, self.geometry.offset)
        return block.backing.elements(block.offset, block.size, self.geometry, self.dtype)

    def array(self) -> Array:
        """The elements: a NumPy array on the host, and a CuPy array on a GPU."""
        check_numbers(self.dtype)
        return self.holder.array(self.geometry, self.dtype, bits=False)

    def bits(self) -> Array:
        """As `array`, but only for moving elements, which a GPU can do with every dtype."""
        return self.holder.array(self.geometry, self.dtype, bits=True)


@dataclass(slots=True, eq=False)
class StringTensor(Tensor):
    slots: int = 0

    @property
    def nbytes(self) -> int:
        return self.holder.nbytes

    @property
    def room(self) -> int:
        return self.slots * self.dtype.itemsize

    def on(self, holder: Holder) -> Self:
        return replace(self, holder=holder)

    @property
    def text_start(self) -> int:
        return (self.slots + 1) * self.dtype.itemsize

    def offset_at(self, slot: int) -> int:
        block, width = self.holder.block, self.dtype.itemsize
        return int.from_bytes(block.backing.read(block.offset + slot * width, width), "little")

    def used_slots(self) -> int:
        """Counts the slots whose strings lie in the holder."""
        length = self.holder.nbytes - self.text_start
        if self.offset_at(self.slots) <= length:
            return self.slots
        return bisect.bisect(range(self.slots), length, key=self.offset_at) - 1

    def erase_strays(self) -> None:
        """Marks as unused the slots that a killed append has written. Nobody may be reading."""
        length = self.holder.nbytes - self.text_start
        if self.offset_at(self.slots) > length:
            offsets = self.holder.view()[: self.text_start].view("<i8")
            spare = offsets[np.argmax(offsets > length) :]
            spare[spare != UNUSED] = UNUSED

    def table(self) -> pa.Array:
        """Returns all the strings of the holder, on its own memory."""
        return strings.from_payload(self.dtype, self.used_slots(), self.holder.view(), self.slots)

    def positions(self) -> Array:
        """Returns each element's position in `table`."""
        shape, strides, offset = self.geometry
        positions = np.full(shape, offset // self.dtype.itemsize, np.int64)
        if positions.size:
            for axis, (dim, stride) in enumerate(zip(shape, strides, strict=True)):
                steps = np.arange(dim) * (stride // self.dtype.itemsize)
                positions += steps.reshape(dim, *[1] * (len(shape) - 1 - axis))
        return positions


def payload_floor(dtype: DType, shape: Shape) -> int:
    """The length of a dense payload, or of a string payload's offsets."""
    return (math.prod(shape) + dtype.is_string) * dtype.itemsize


def check_payload_length(dtype: DType, shape: Shape, nbytes: int) -> None:
    floor = payload_floor(dtype, shape)
    if nbytes < floor or (nbytes > floor and not dtype.is_string):
        raise InvalidArgument(
            f"{dtype} of shape {shape} takes {'at least ' * dtype.is_string}{floor} bytes, "
            f"but the payload has {nbytes}"
        )


def on_holder(
    dtype: DType, shape: Shape, holder: Holder, layout: str = DEFAULT_LAYOUT, lod: Lod = ()
) -> Tensor:
    """The tensor whose payload is all of the holder."""
    geometry = row_major(shape, dtype.itemsize)
    if dtype.is_string:
        return StringTensor(dtype, geometry, holder, layout, lod, math.prod(shape))
    return DenseTensor(dtype, geometry, holder, layout, lod)


def zeros(scope: Scope, blank: Blank) -> Tensor:
    """Zeros, which for strings are all empty."""
    shape = check_shape(blank.shape, blank.dtype.itemsize)
    holder = scope.allocate(blank.place, payload_floor(blank.dtype, shape))
    zero(holder.block, 0, holder.nbytes)
    return on_holder(blank.dtype, shape, holder, blank.layout, blank.lod)
