"""The frames that list a window's changes, in NumPy. It is kernels.c's model and stand-in.

A *step* is the zigzag code of new minus old. The comment on `Item.delta_digest` in
tensor_service.proto specifies a frame, with its *classes* and *orders*.
"""

import struct
from collections.abc import Sequence

import numpy as np

from tensord._common.dtypes import Array

HEAD = struct.Struct("<IIIBB")  # The count, the lengths of the two streams, and the two orders.

_POWERS = np.uint64(1) << np.arange(64, dtype=np.uint64)
_LOW_BITS = np.append(_POWERS - np.uint64(1), np.uint64(2**64 - 1))  # By their count.
_TOP_BITS = np.append(np.uint64(0), _POWERS)  # By the length of the number.
_ONE, _WORD = np.uint64(1), np.uint64(63)


def encode(old: Array, new: Array, width: int) -> bytes | None:
    """Returns a window's frame: empty if nothing has changed, and None if it is not worth one."""
    before, after = old.view(f"<i{width}"), new.view(f"<i{width}")
    differs = before != after
    if not 0 < 2 * (count := int(np.count_nonzero(differs))) <= len(differs):
        return None if count else b""
    positions = np.flatnonzero(differs)
    steps = after.take(positions) - before.take(positions)
    frame = pack(positions, ((steps << 1) ^ (steps >> (8 * width - 1))).view(f"<u{width}"))
    return frame if len(frame) < len(new) else None


def decode(frame: Array, old: Array, new: Array, width: int) -> bool:
    """Fills `new` from `old`, which may be the same. Returns False for a malformed frame."""
    if (found := unpack(frame, len(new) // width, width)) is None:
        return False
    np.copyto(new, old)
    (positions, steps), elements = found, new.view(f"<u{width}")
    elements[positions] = elements.take(positions) + differences(steps)
    return True


def encode_all(windows: Sequence[tuple[Array, Array, int]]) -> list[bytes | None]:
    return [encode(*window) for window in windows]


def decode_all(windows: Sequence[tuple[Array, Array, Array, int]]) -> list[bool]:
    return [decode(*window) for window in windows]


def differences(steps: Array) -> Array:
    """Returns what to add to the changed elements."""
    found: Array = (steps >> 1) ^ -(steps & 1)
    return found


def pack(positions: Array, steps: Array) -> bytes:
    """Returns the frame of some changes, of which there is at least one."""
    numbers = np.empty((len(steps), 2), np.uint64)
    numbers[:, 0], numbers[:, 1] = np.diff(positions, prepend=-1), steps
    numbers -= _ONE
    lengths = _bit_lengths(numbers)
    orders = np.array([_best_order(lengths[:, 0]), _best_order(lengths[:, 1])])
    classes, counts = (
        np.maximum(lengths - orders, 0).ravel(),
        np.maximum(lengths - 1, orders).ravel(),
    )
    ends = np.cumsum(classes + 1)
    ones = np.zeros(ends[-1], bool)
    ones[ends - 1] = True
    streams = np.packbits(ones, bitorder="little").tobytes(), _joined(numbers.ravel(), counts)
    return b"".join([HEAD.pack(len(steps), *map(len, streams), *orders), *streams])


def unpack(frame: Array, elements: int, width: int) -> tuple[Array, Array] | None:
    """Returns a frame's positions and steps, or None if it is malformed."""
    if len(frame) < HEAD.size:
        return None
    count, class_bytes, other_bytes, *orders = HEAD.unpack_from(frame.data)
    is_short = 0 < count <= elements and class_bytes <= 13 * count  # 98 bits for each at most.
    if not is_short or HEAD.size + class_bytes + other_bytes != len(frame):
        return None
    ones = np.unpackbits(frame[HEAD.size :][:class_bytes], bitorder="little").view(bool)
    if len(ends := np.flatnonzero(ones)) != 2 * count or ends[-1] // 8 + 1 != class_bytes:
        return None
    classes = np.diff(ends, prepend=-1).reshape(-1, 2) - 1
    lengths, is_long = classes + orders, classes > 0
    counts = (lengths - is_long).ravel()
    if lengths[:, 0].max() > 32 or lengths[:, 1].max() > 8 * width:
        return None
    if (counts.sum() + 7) // 8 != other_bytes:
        return None
    numbers = _split(frame[HEAD.size + class_bytes :], counts).reshape(-1, 2)
    numbers = (numbers | _TOP_BITS[lengths * is_long]) + _ONE
    positions = np.cumsum(numbers[:, 0].astype(np.int64)) - 1
    return (positions, numbers[:, 1].astype(f"<u{width}")) if positions[-1] < elements else None


def _bit_lengths(numbers: Array) -> Array:
    if numbers.max() < 2**53:  # A float has so many bits.
        exponents: Array = np.frexp(numbers.view(np.int64).astype(np.float64))[1]
        return exponents.astype(np.int64)
    return np.searchsorted(_POWERS, numbers, side="right")


def _best_order(lengths: Array) -> int:
    counts = np.bincount(lengths)
    length, order = np.arange(len(counts)), np.arange(len(counts))[:, None]
    return int((np.where(length > order, 2 * length - order, order + 1) @ counts).argmin())


def _joined(numbers: Array, counts: Array) -> bytes:
    """Returns so many low bits of each number, end to end."""
    ends, values = np.cumsum(counts), numbers & _LOW_BITS[counts]
    words, shifts = (ends - counts) >> 6, ((ends - counts) & 63).view(np.uint64)
    joined = np.zeros(ends[-1] // 64 + 2, "<u8")
    np.add.at(joined, words, values << shifts)
    np.add.at(joined, words + 1, values >> _ONE >> (_WORD - shifts))
    return joined.tobytes()[: (ends[-1] + 7) // 8]


def _split(stream: Array, counts: Array) -> Array:
    """The inverse of `_joined`."""
    starts, joined = np.cumsum(counts) - counts, np.zeros(len(stream) // 8 + 2, "<u8")
    joined.view(np.uint8)[: len(stream)] = stream
    words, shifts = starts >> 6, (starts & 63).view(np.uint64)
    values: Array = joined[words] >> shifts | joined[words + 1] << _ONE << (_WORD - shifts)
    return values & _LOW_BITS[counts]
