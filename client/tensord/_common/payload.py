"""A value on its way to the server: a dtype, a shape and arrays that hold its bytes."""

from collections.abc import Iterator, Sequence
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

    def tobytes(self) -> bytes:
        if len(self.parts) == 1 and self.parts[0].dtype.isnative:
            return self.parts[0].tobytes()
        return b"".join(piece.data for part in self.parts for piece in pieces(part))

    def copies_to(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """The copies, each a target and a source, that fill a flat uint8 array of its length."""
        for part in self.parts:
            yield np.ndarray(part.shape, part.dtype.newbyteorder("="), target), part
            target = target[part.nbytes :]

    def on_gpu(self) -> tuple[int, int] | None:
        """Returns the GPU and the address at which its bytes lie ready, for as long as it lives."""
        return None

    def copy_to_gpu(self, gpu: Gpu, address: int) -> None:
        """Fills the payload's length of a GPU's memory."""
        for part in self.parts:
            whole = part.flags.c_contiguous and part.dtype.isnative
            for piece in (part,) if whole else pieces(part):
                if piece.nbytes:
                    with gpu.finishing():
                        gpu.upload(address, piece.ctypes.data, piece.nbytes)
                    address += piece.nbytes
