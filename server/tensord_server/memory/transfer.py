"""Moves bytes into, out of and between blocks, whatever their places."""

from collections.abc import Iterator

from tensord.dtypes import Array
from tensord_server.memory.allocator import Block


def copy_block(target: Block, source: Block, nbytes: int) -> None:
    """Copies the leading bytes. They have arrived when it returns."""
    target.view(nbytes)[:] = source.view(nbytes)


def inlets(block: Block, nbytes: int) -> Iterator[Array]:
    """Flat uint8 arrays in host memory, to be filled in turn, that make up the leading bytes.

    Each is valid until the next is asked for, and the block has the bytes once the iterator ends.
    """
    yield block.view(nbytes)


def outlets(block: Block, nbytes: int) -> Iterator[Array]:
    """The leading bytes as flat uint8 arrays in host memory, each valid until the next."""
    yield block.view(nbytes)
