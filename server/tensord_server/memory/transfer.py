"""Moves bytes into, out of and between blocks, whatever their places.

The bytes have arrived when a function returns. Between a card and `gpu_pinned` they go directly,
and between a card and any other place through its staging buffers.
"""

from collections.abc import Iterable, Iterator

from tensord.chunks import pieces
from tensord.dtypes import Array
from tensord_server.memory.allocator import Block
from tensord_server.memory.device import DeviceBacking
from tensord_server.memory.holders import Holder
from tensord_server.memory.pinned import PinnedBacking


def device_of(block: Block) -> DeviceBacking | None:
    """The block's backing, if that is a card's."""
    backing = block.allocator.backing
    return backing if isinstance(backing, DeviceBacking) else None


def copy_block(target: Block, source: Block, nbytes: int) -> None:
    """Copies the leading bytes."""
    copy_range(target, 0, source, 0, nbytes)


def copy_range(target: Block, at: int, source: Block, start: int, nbytes: int) -> None:
    """Copies the source's bytes from `start` on to the target's from `at` on."""
    if not nbytes:
        return
    to, of = target.allocator.backing, source.allocator.backing
    there, here = target.offset + at, source.offset + start
    if device_of(target) is None and device_of(source) is None:
        to.view(there, nbytes)[:] = of.view(here, nbytes)
    elif to is of:
        to.copy(there, here, nbytes)
    elif isinstance(to, DeviceBacking) and isinstance(of, PinnedBacking):
        with to.card.finishing():
            for host, done, length in of.pieces(here, nbytes):
                to.card.upload(to.address + there + done, host, length)
    elif isinstance(to, PinnedBacking) and isinstance(of, DeviceBacking):
        with of.card.finishing():
            for host, done, length in to.pieces(there, nbytes):
                of.card.download(host, of.address + here + done, length)
    else:
        fill(target, at, nbytes, outlets(source, nbytes, start))


def fill(block: Block, at: int, nbytes: int, arrays: Iterable[Array]) -> None:
    """Writes the row-major bytes of host arrays, which are `nbytes` in all."""
    buffers = _inlets(block, at, nbytes)
    room = None
    for data in (piece for array in arrays for piece in pieces(array)):
        while len(data):
            if room is None or not len(room):
                room = next(buffers)
            count = min(len(room), len(data))
            room[:count] = data[:count]
            room, data = room[count:], data[count:]
    for _ in buffers:  # The last one lands when the next is asked for.
        pass


def zero(block: Block, at: int, nbytes: int) -> None:
    if (device := device_of(block)) is None:
        block.view(at + nbytes)[at:].fill(0)
    elif nbytes:
        with device.card.finishing():
            device.card.zero(device.address + block.offset + at, nbytes)


def inlets(holders: Iterable[Holder]) -> Iterator[Array]:
    """Flat uint8 arrays in host memory, to be filled in turn, that make up the holders' bytes.

    Each is valid until the next is asked for, and the bytes have landed once the iterator ends.
    """
    for holder in holders:
        yield from _inlets(holder.block, 0, holder.nbytes)


def outlets(block: Block, nbytes: int, start: int = 0) -> Iterator[Array]:
    """The bytes from `start` on as flat uint8 arrays in host memory, each valid until the next."""
    if (device := device_of(block)) is None:
        yield block.view(start + nbytes)[start:]
    else:
        yield from device.staging.outlets(device.address + block.offset + start, nbytes)


def _inlets(block: Block, at: int, nbytes: int) -> Iterator[Array]:
    if (device := device_of(block)) is None:
        yield block.view(at + nbytes)[at:]
    else:
        yield from device.staging.inlets(device.address + block.offset + at, nbytes)
