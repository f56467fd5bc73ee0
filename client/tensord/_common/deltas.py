"""The codec of deltas: what turns a tensor's bytes into those of its next version.

It compares bits and never values. A tensor is cut into windows, each of which has a frame that
stands alone. The comment on `Item.delta_digest` in tensor_service.proto specifies the format.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tensord._common.dtypes import Array, DType

WINDOW_BYTES = 2 << 20

_COUNT = struct.Struct("<I")
_RAW = 0xFFFFFFFF  # As a count: the frame has the window's new bytes as they are.
_GAP_PLANES = 3  # A window has under 2 ** 24 elements.


class BadDelta(ValueError):
    """The bytes are not a delta of a tensor of that size."""


def width_of(dtype: DType) -> int:
    """The bytes that are compared as one integer."""
    return min(dtype.itemsize // (2 if dtype.kind == "c" else 1), 8)


def windows(nbytes: int) -> list[tuple[int, int]]:
    """Cuts a tensor's bytes into windows, and returns the start and length of each."""
    return [(at, min(WINDOW_BYTES, nbytes - at)) for at in range(0, nbytes, WINDOW_BYTES)]


def encode(old: Array, new: Array, width: int) -> bytes:
    """The frame of one window, which is given twice as flat uint8."""
    before, after = old.view(f"<i{width}"), new.view(f"<i{width}")
    differs = before != after
    if not (count := int(np.count_nonzero(differs))):
        return _COUNT.pack(0)
    if count * 2 <= len(differs):
        positions = np.flatnonzero(differs)
        steps = after.take(positions)
        steps -= before.take(positions)
        zigzag = (steps << 1) ^ (steps >> (8 * width - 1))  # Small steps have high bytes of 0.
        if len(frame := frame_of(positions, zigzag)) < len(new):
            return frame
    return b"".join([_COUNT.pack(_RAW), new.data])


def frame_of(positions: Array, steps: Array) -> bytes:
    """The frame of a window's changes, which are as `changes` returns them."""
    if not len(positions):
        return _COUNT.pack(0)
    gaps = positions.astype("<u4")
    gaps[1:] -= gaps[:-1] + 1
    planes = _pack([*_planes(gaps)[:_GAP_PLANES], *_planes(steps)])
    return b"".join([struct.pack(f"<{1 + len(planes)}I", len(gaps), *map(len, planes)), *planes])


def _planes(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers.view(np.uint8).reshape(len(numbers), -1).T)


def _pack(planes: Iterable[Array]) -> list[bytes]:
    zstd, packed = pa.Codec("zstd", 1), []
    for plane in planes:
        data = zstd.compress(plane, asbytes=True) if np.count_nonzero(plane) else b""
        packed.append(data if len(data) < len(plane) else plane.tobytes())
    return packed


def frames(delta: Any, nbytes: int, width: int) -> list[memoryview]:
    """Cuts the delta of a tensor of `nbytes` into one frame for each window."""
    rest, found = memoryview(delta), []
    for _, length in windows(nbytes):
        count, sizes, start = _head(rest, length, width)
        if (end := start + (length if count == _RAW else sum(sizes))) > len(rest):
            raise BadDelta("it ends within a frame")
        found.append(rest[:end])
        rest = rest[end:]
    if rest:
        raise BadDelta(f"it has {len(rest)} bytes after its last frame")
    return found


def _head(frame: memoryview, length: int, width: int) -> tuple[int, list[int], int]:
    """The count, the planes' lengths, and where those begin."""
    try:
        if (count := _COUNT.unpack_from(frame)[0]) in (0, _RAW):
            return count, [], _COUNT.size
        sizes = list(struct.unpack_from(f"<{_GAP_PLANES + width}I", frame, _COUNT.size))
    except struct.error:
        raise BadDelta("it ends within a frame's head") from None
    if not max(sizes) <= count <= length // width:
        raise BadDelta(f"a frame changes {count} of {length // width} elements, in planes {sizes}")
    return count, sizes, _COUNT.size * (1 + len(sizes))


def decode(frame: memoryview, old: Array, new: Array, width: int) -> None:
    """Fills `new` from one of `frames`. Its scratch is in proportion to the window at most."""
    if (found := changes(frame, len(new), width)) is None:
        np.copyto(new, raw_bytes(frame))
        return
    np.copyto(new, old)
    (positions, steps), elements = found, new.view(f"<u{width}")
    elements[positions] = elements.take(positions) + differences(steps)


def raw_bytes(frame: memoryview) -> Array:
    """The window's new bytes, from a frame that has no list of changes."""
    return np.frombuffer(frame[_COUNT.size :], np.uint8)


def differences(steps: Array) -> Array:
    """What to add to the changed integers."""
    found: Array = (steps >> 1) ^ -(steps & 1)
    return found


def changes(frame: memoryview, length: int, width: int) -> tuple[Array, Array] | None:
    """The changed integers' positions and their steps in zigzag form, or None for a raw frame."""
    count, sizes, start = _head(frame, length, width)
    if count == _RAW:
        return None
    gaps, zigzag = np.zeros((count, 4), np.uint8), np.zeros((count, width), np.uint8)
    zstd = pa.Codec("zstd")
    for plane, size in zip([*gaps.T[:_GAP_PLANES], *zigzag.T], sizes, strict=bool(count)):
        if size:
            data: Any = frame[start : (start := start + size)]
            try:
                data = data if size == count else zstd.decompress(data, count, asbytes=True)
            except (OSError, pa.ArrowException) as error:
                raise BadDelta(f"a plane is damaged: {error}") from None
            plane[:] = np.frombuffer(data, np.uint8)
    positions = gaps.view("<u4")[:, 0].astype(np.int64)
    positions[1:] += 1
    np.cumsum(positions, out=positions)
    if count and positions[-1] >= length // width:
        raise BadDelta(f"a frame changes element {positions[-1]} of {length // width}")
    return positions, zigzag.view(f"<u{width}")[:, 0]
