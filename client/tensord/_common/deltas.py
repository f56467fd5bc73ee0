"""The codec of deltas: what turns a tensor's bytes into those of its next version.

It compares bits and never values. A tensor is cut into windows, each of which has a frame that
stands alone. The comment on `Item.delta_digest` in tensor_service.proto specifies the format.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._common import kernels, numpy_codec
from tensord._common.dtypes import Array, DType

WINDOW_BYTES = 2 << 20

_COUNT = struct.Struct("<I")
_RAW = 0xFFFFFFFF  # As a count: the frame has the window's new bytes as they are.
_UNCHANGED = _COUNT.pack(0)

engine: Any = kernels if kernels.best else numpy_codec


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
    return encode_all([(old, new, width)])[0]


def encode_all(given: Sequence[tuple[Array, Array, int]]) -> list[bytes]:
    """Does `encode` for many windows at once, since Python runs slowly in between two."""
    for window in given:
        _check_window(*window)
    return [
        b"".join([_COUNT.pack(_RAW), new.data]) if frame is None else frame or _UNCHANGED
        for frame, (_, new, _) in zip(engine.encode_all(given), given, strict=True)
    ]


def frame_of(positions: Array, steps: Array) -> bytes:
    """The frame of a window's changes, which are as `changes` returns them."""
    return engine.pack(positions, steps) if len(positions) else _UNCHANGED


def chain(deltas: Any, nbytes: int) -> list[list[Array]]:
    """Cuts one or more deltas of a tensor, end to end, into a frame for each window of each."""
    rest, lengths, found = np.frombuffer(deltas, np.uint8), windows(nbytes), list[list[Array]]()
    if not lengths and len(rest):
        raise BadDelta("an empty tensor has no frames")
    while len(rest) or not found:
        found.append(frames := [])
        for _, length in lengths:
            if (end := _length_of(rest, length)) > len(rest):
                raise BadDelta("it ends within a frame")
            frames.append(rest[:end])
            rest = rest[end:]
    return found


def frames(delta: Any, nbytes: int) -> list[Array]:
    """Cuts the delta of a tensor of `nbytes` into one frame for each window."""
    first, *more = chain(delta, nbytes)
    if more:
        raise BadDelta("it has bytes after its last frame")
    return first


def decode(frame: Array, old: Array, new: Array, width: int) -> None:
    """Fills `new` from one of `frames` and `old`, which may be the same array."""
    if decode_all([(frame, old, new, width)]):
        raise BadDelta("a frame is malformed")


def decode_all(given: Sequence[tuple[Array, Array, Array, int]]) -> list[int]:
    """Does `decode` for windows that lie apart. Returns the positions of the malformed frames."""
    listing = {}
    for position, (frame, old, new, width) in enumerate(given):
        _check_window(old, new, width)
        if not new.flags.writeable:
            raise ValueError("the window is read-only")
        if (count := _COUNT.unpack_from(frame.data)[0]) in (0, _RAW):
            np.copyto(new, raw_bytes(frame) if count else old)
        else:
            listing[position] = given[position]
    results = engine.decode_all(list(listing.values()))
    return [position for position, is_sound in zip(listing, results, strict=True) if not is_sound]


def changes(frame: Array, length: int, width: int) -> tuple[Array, Array] | None:
    """The changed integers' positions and their steps in zigzag form, or None for a raw frame."""
    if (count := _COUNT.unpack_from(frame.data)[0]) in (0, _RAW):
        return None if count else (np.empty(0, np.int64), np.empty(0, f"<u{width}"))
    if (found := engine.unpack(frame, length // width, width)) is None:
        raise BadDelta("a frame is malformed")
    return found[0], found[1]


def raw_bytes(frame: Array) -> Array:
    """The window's new bytes, from a frame that has no list of changes."""
    return frame[_COUNT.size :]


def _length_of(frame: Array, window_bytes: int) -> int:
    try:
        if (count := _COUNT.unpack_from(frame.data)[0]) in (0, _RAW):
            return _COUNT.size + (window_bytes if count else 0)
        return int(numpy_codec.HEAD.size + sum(numpy_codec.HEAD.unpack_from(frame.data)[1:3]))
    except struct.error:
        raise BadDelta("it ends within a frame's head") from None


def _check_window(old: Array, new: Array, width: int) -> None:
    """The compiled loops get bare addresses, and rely on this."""
    is_flat = old.strides == new.strides == (1,) or not len(new)
    if not is_flat or old.nbytes != len(new) or width not in (1, 2, 4, 8) or len(new) % width:
        raise ValueError(f"{old.shape} and {new.shape} are no windows of width {width}")
