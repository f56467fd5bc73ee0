"""Moves bytes into, out of and between blocks, whatever their places."""

from collections.abc import Iterable, Iterator

from tensord._common.dtypes import Array
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder


def copy_block(target: Block, source: Block, nbytes: int) -> None:
    """Copies the leading bytes."""
    copy_range(target, 0, source, 0, nbytes)


def copy_range(target: Block, at: int, source: Block, start: int, nbytes: int) -> None:
    """Copies the source's bytes from `start` on to the target's from `at` on."""
    if nbytes:
        target.backing.take(target.offset + at, source.backing, source.offset + start, nbytes)


def fill(block: Block, at: int, nbytes: int, arrays: Iterable[Array]) -> None:
    """Writes the row-major bytes of host arrays, which are `nbytes` in all."""
    block.backing.fill(block.offset + at, nbytes, arrays)


def zero(block: Block, at: int, nbytes: int) -> None:
    block.backing.zero(block.offset + at, nbytes)


def inlets(holders: Iterable[Holder]) -> Iterator[Array]:
    """Flat uint8 arrays in host memory, to be filled in turn, that make up the holders' bytes.

    Each is valid until the next is asked for, and the bytes have landed once the iterator ends.
    """
    for holder in holders:
        yield from holder.block.backing.inlets(holder.block.offset, holder.nbytes)


def outlets(block: Block, nbytes: int, start: int = 0) -> Iterator[Array]:
    """The bytes from `start` on as flat uint8 arrays in host memory, each valid until the next."""
    return block.backing.outlets(block.offset + start, nbytes)
