"""Moves bytes into, out of and between blocks, whatever their places."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensord._common.chunks import pieces, spread
from tensord._common.dtypes import Array, DType
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.views import STAGE_BYTES, View

_COMPARED_BYTES = 1 << 20


@dataclass(slots=True)
class Section:
    """Some elements of a holder."""

    holder: Holder
    view: View
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.view[0]) * self.dtype.itemsize

    def inlets(self) -> Iterator[Array]:
        block = self.holder.block
        return block.backing.element_inlets(block.offset, block.size, self.view, self.dtype)

    def elements(self) -> Iterator[Array]:
        block = self.holder.block
        return block.backing.elements(block.offset, block.size, self.view, self.dtype)


@dataclass(slots=True)
class Discard:
    """Bytes that are on their way, and that nobody needs."""

    nbytes: int

    def inlets(self) -> Iterator[Array]:
        buffer = np.empty(min(STAGE_BYTES, self.nbytes), np.uint8)
        return (buffer[: self.nbytes - start] for start in range(0, self.nbytes, STAGE_BYTES))


Target: TypeAlias = Holder | Section | Discard  # Where one payload of an upload goes.


def copy_block(target: Block, source: Block, nbytes: int) -> None:
    """Copies the leading bytes."""
    copy_range(target, 0, source, 0, nbytes)


def copy_range(target: Block, at: int, source: Block, start: int, nbytes: int) -> None:
    """Copies the source's bytes from `start` on to the target's from `at` on."""
    if nbytes:
        target.backing.take(target.offset + at, source.backing, source.offset + start, nbytes)


def copy_section(target: Holder | Section, source: Section) -> None:
    """Copies elements in row-major order."""
    spread((piece for array in source.elements() for piece in pieces(array)), target.inlets())


def fill(block: Block, at: int, nbytes: int, arrays: Iterable[Array]) -> None:
    """Writes the row-major bytes of host arrays, which are `nbytes` in all."""
    block.backing.fill(block.offset + at, nbytes, arrays)


def zero(block: Block, at: int, nbytes: int) -> None:
    block.backing.zero(block.offset + at, nbytes)


def are_equal(first: Holder, second: Holder) -> bool:
    """Says whether two claimed holders have the same bytes."""
    if first.nbytes != second.nbytes:
        return False
    for start in range(0, first.nbytes, _COMPARED_BYTES):
        length = min(_COMPARED_BYTES, first.nbytes - start)
        left, right = (
            b.backing.read(b.offset + start, length) for b in (first.block, second.block)
        )
        if left != right:
            return False
    return True


def inlets(targets: Iterable[Target]) -> Iterator[Array]:
    """Flat uint8 arrays in host memory, to be filled in turn, that make up the targets' bytes.

    Each is valid until the next is asked for, and the bytes have landed once the iterator ends.
    """
    for target in targets:
        yield from target.inlets()


def outlets(block: Block, nbytes: int, start: int = 0) -> Iterator[Array]:
    """The bytes from `start` on as flat uint8 arrays in host memory, each valid until the next."""
    return block.backing.outlets(block.offset + start, nbytes)
