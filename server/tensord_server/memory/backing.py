"""A place's raw memory. What differs between places is a method here, and not a branch above."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tensord._common.chunks import pieces, spread
from tensord._common.dtypes import Array, DType
from tensord._common.strides import is_packed
from tensord_server.memory.views import STAGE_BYTES, View, slabs

# Capacity limits committed pages, not addresses. With this many addresses to spare, a large request
# need not wait for a large gap: free pages are decommitted where they lie and committed elsewhere.
ADDRESS_FACTOR = 64


class NeedsHost(Exception):
    """Raised for work that a GPU's memory does not allow. `ops.gpus` then does it on the host."""


class Backing(ABC):
    """A reserved address range. Threads call it at once, but never for the same bytes.

    The methods that have a body are right for any memory that the CPU can address. Bytes have
    arrived when a method returns.
    """

    page_bytes: int
    alignment: int
    span_bytes: int  # The length of the range, in whole pages.
    fd: int | None = None  # A descriptor through which another process can map the range.
    is_lasting = False  # Its bytes outlive the server.
    device: Any = None  # The `DeviceBacking` itself, for operations and the local lane.

    @abstractmethod
    def commit(self, offset: int, nbytes: int) -> None:
        """Puts memory behind whole pages: behind all of them, or none and raises OutOfMemory."""

    @abstractmethod
    def decommit(self, offset: int, nbytes: int) -> None:
        """Gives whole committed pages back to the system, or keeps them and raises OSError."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies committed bytes. The two ranges may overlap."""

    @abstractmethod
    def view(self, offset: int, nbytes: int) -> Array:
        """Committed bytes as a writable uint8 array. A GPU's backing raises NeedsHost."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the range. Pages that other processes map stay theirs."""

    def inlets(self, offset: int, nbytes: int) -> Iterator[Array]:
        """Flat uint8 host arrays to fill in turn. Each lands when the next is asked for."""
        yield self.view(offset, nbytes)

    def outlets(self, offset: int, nbytes: int) -> Iterator[Array]:
        """The bytes as flat uint8 host arrays, each valid until the next."""
        yield self.view(offset, nbytes)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self.view(offset, nbytes).tobytes()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.view(offset, len(data)).data[:] = data

    def window(self, offset: int, nbytes: int) -> Array:
        """A few bytes to read, as one flat uint8 host array. It may be a copy."""
        return self.view(offset, nbytes)

    def new_window(self, offset: int, nbytes: int) -> AbstractContextManager[Array]:
        """Gives a flat uint8 host array to fill, whose bytes land when the `with` block ends."""
        return nullcontext(self.view(offset, nbytes))

    def fill(self, offset: int, nbytes: int, arrays: Iterable[Array]) -> None:
        """Writes the row-major bytes of host arrays, which are `nbytes` in all."""
        spread((piece for array in arrays for piece in pieces(array)), self.inlets(offset, nbytes))

    def zero(self, offset: int, nbytes: int) -> None:
        self.view(offset, nbytes).fill(0)

    def take(self, offset: int, source: "Backing", start: int, nbytes: int) -> None:
        """Copies from any backing, this one included."""
        source.give(start, self, offset, nbytes)

    def give(self, start: int, target: "Backing", offset: int, nbytes: int) -> None:
        """Copies to a backing that the CPU can address."""
        target.view(offset, nbytes)[:] = self.view(start, nbytes)

    def pinned_pieces(self, offset: int, nbytes: int) -> Iterable[tuple[int, int, int]] | None:
        """Returns each piece's address, distance and length, if a GPU can copy them directly."""
        return None

    def array(self, offset: int, nbytes: int, view: View, dtype: DType, *, bits: bool) -> Array:
        """A view of those bytes. With `bits`, its elements will be moved and not computed with."""
        shape, strides, start = view
        return np.ndarray(shape, dtype.numpy, self.view(offset, nbytes), start, strides)

    def elements(self, offset: int, nbytes: int, view: View, dtype: DType) -> Iterator[Array]:
        """Host arrays whose row-major bytes are a view's, each valid until the next."""
        yield self.array(offset, nbytes, view, dtype, bits=True)

    def element_inlets(self, offset: int, nbytes: int, view: View, dtype: DType) -> Iterator[Array]:
        """As `inlets`, for the row-major bytes of a view."""
        buffer = np.empty(min(STAGE_BYTES, math.prod(view[0]) * dtype.itemsize), np.uint8)
        for shape, strides, start in slabs(view, dtype.itemsize):
            length = math.prod(shape) * dtype.itemsize
            if is_packed(shape, strides, dtype.itemsize):
                yield from self.inlets(offset + start, length)
            else:
                yield buffer[:length]
                self.scatter(offset, nbytes, (shape, strides, start), dtype, buffer[:length])

    def scatter(self, offset: int, nbytes: int, view: View, dtype: DType, data: Array) -> None:
        """Writes a view's row-major bytes, which fit a staging buffer."""
        target = self.array(offset, nbytes, view, dtype, bits=True)
        np.copyto(target, data.view(dtype.numpy).reshape(target.shape))
