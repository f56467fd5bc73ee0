"""A value on its way to the server: a dtype, a shape and arrays that hold its bytes."""

import ctypes
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensord._common.chunks import pieces
from tensord._common.cuda import Gpu
from tensord._common.dtypes import Array, DType, Shape


@dataclass(slots=True)
class Payload:
    """The payload is the parts' elements, row-major. They may have any strides or byte order."""

    dtype: DType
    shape: Shape
    parts: tuple[Array, ...]
    lod: Sequence[Array] = ()  # That of a ragged value.

    @property
    def nbytes(self) -> int:
        parts = self.parts
        return parts[0].nbytes if len(parts) == 1 else sum([part.nbytes for part in parts])

    @property
    def address(self) -> int:
        """It is quick to get, and equal for payloads of equal `identity`."""
        array = self.parts[0]
        flags = array.flags
        if flags.c_contiguous and flags.writeable and array.dtype.isbuiltin == 1 and array.size:
            return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # Five times as fast.
        return int(array.__array_interface__["data"][0])

    @property
    def identity(self) -> Hashable | None:
        """Equal for the same view of the same memory, for as long as both payloads live."""
        array = self.parts[0]
        if self.dtype.kind == "s" or not array.size:
            return None
        return self.address, array.shape, array.strides, array.dtype

    def tobytes(self) -> bytes:
        if len(self.parts) == 1 and self.parts[0].dtype.isnative:
            return self.parts[0].tobytes()
        return b"".join(piece.data for part in self.parts for piece in pieces(part))

    def copies_to(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """The copies, each a target and a source, that fill a flat uint8 array of its length."""
        for part in self.parts:
            yield np.ndarray(part.shape, part.dtype.newbyteorder("="), target), part
            target = target[part.nbytes :]

    def copy_to_gpu(self, gpu: Gpu, address: int) -> None:
        """Fills the payload's length of a GPU's memory."""
        for part in self.parts:
            whole = part.flags.c_contiguous and part.dtype.isnative
            for piece in (part,) if whole else pieces(part):
                if piece.nbytes:
                    with gpu.finishing():
                        gpu.upload(address, piece.ctypes.data, piece.nbytes)
                    address += piece.nbytes
