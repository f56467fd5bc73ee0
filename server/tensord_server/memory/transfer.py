"""Moves bytes into, out of and between blocks, whatever their places."""

from collections.abc import Iterable, Iterator

from tensord.dtypes import Array
from tensord_server.memory.allocator import Block
from tensord_server.memory.holders import Holder


def copy_block(target: Block, source: Block, nbytes: int) -> None:
    """Copies the leading bytes. They have arrived when it returns."""
    target.view(nbytes)[:] = source.view(nbytes)


def inlets(holders: Iterable[Holder]) -> Iterator[Array]:
    """Flat uint8 arrays in host memory, to be filled in turn, that make up the holders' bytes.

    Each is valid until the next is asked for, and the bytes have landed once the iterator ends.
    """
    for holder in holders:
        yield holder.view()


def outlets(block: Block, nbytes: int) -> Iterator[Array]:
    """The leading bytes as flat uint8 arrays in host memory, each valid until the next."""
    yield block.view(nbytes)
