"""The compiled loops of kernels.c, if the package was built with a compiler.

They are a plain shared library and no extension module. So one build serves every Python, needs no
headers of Python's, and can be fuzzed by itself. ctypes releases the GIL for each call.
"""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_ssize_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from tensord._common.dtypes import Array

INSTRUCTIONS = "avx512", "avx2", "neon", "plain"  # The best first.

_PATH = Path(__file__).with_name("libkernels.so")
_SPARE_BYTES = 16  # Past a frame's end.


def _load() -> Any:
    library: Any = ctypes.CDLL(str(_PATH))
    at, size = c_void_p, c_size_t
    library.tensord_use.argtypes = [c_char_p]
    for function, arguments, result in (
        (library.tensord_copy, [at, size], None),
        (library.tensord_pack, [at, at, size, at, size], c_ssize_t),
        (library.tensord_unpack, [at, size, size, size, at, at], c_ssize_t),
        (library.tensord_encode_all, [at, size, at, at, at], None),
        (library.tensord_decode_all, [at, size], None),
    ):
        function.argtypes, function.restype = arguments, result
    return library


_library: Any = _load() if _PATH.exists() else None


def use(instructions: str) -> bool:
    """Uses one of INSTRUCTIONS from now on. Returns False if this CPU or this build lacks it."""
    return bool(_library and _library.tensord_use(instructions.encode()))


best = next(filter(use, INSTRUCTIONS), "")  # Empty if nothing was compiled.


class _Scratch(threading.local):
    """A thread's room for a window's changes. Only what is used of it takes memory."""

    elements, frames = -1, np.empty(0, np.uint8)

    def for_frames(self, nbytes: int) -> Array:
        if nbytes + _SPARE_BYTES > len(self.frames):
            self.frames = np.empty(nbytes + _SPARE_BYTES, np.uint8)
        return self.frames

    def for_window(self, nbytes: int) -> "_Scratch":
        if nbytes > self.elements:
            self.elements = nbytes
            self.positions, self.steps = np.empty(nbytes, np.uint32), np.empty(nbytes, np.uint64)
            self.changes = address_of(self.positions), address_of(self.steps)
        return self


_scratch = _Scratch()


def address_of(array: Array) -> int:
    return array.ctypes.data


def copy(copies: Sequence[tuple[int, int, int]]) -> None:
    """Makes copies, each given as the target's address, the source's, and the length."""
    listed = np.array(copies, np.uintp)
    _library.tensord_copy(address_of(listed), len(copies))


# The functions below do as those of numpy_codec do.


def pack(positions: Array, steps: Array) -> bytes:
    positions, steps = (
        np.ascontiguousarray(positions, np.uint32),
        np.ascontiguousarray(steps, np.uint64),
    )
    most = 14 + 25 * len(steps)  # A gap takes at most 65 bits, and a step 129.
    frame = np.empty(most + _SPARE_BYTES, np.uint8)
    given = address_of(positions), address_of(steps), len(steps)
    return frame[: _library.tensord_pack(*given, address_of(frame), most)].tobytes()


def unpack(frame: Array, elements: int, width: int) -> tuple[Array, Array] | None:
    scratch = _scratch.for_window(elements)
    count = _library.tensord_unpack(
        address_of(frame), len(frame), elements, width, *scratch.changes
    )
    if count < 0:
        return None
    return scratch.positions[:count].astype(np.int64), scratch.steps[:count].astype(f"<u{width}")


def encode_all(windows: Sequence[tuple[Array, Array, int]]) -> list[bytes | None]:
    given = [(address_of(old), address_of(new), len(new), width, 0) for old, new, width in windows]
    listed, lengths = np.array(given, np.intp).reshape(-1, 5), [row[2] for row in given]
    changes = _scratch.for_window(max(lengths, default=0)).changes
    frames, found = _scratch.for_frames(sum(lengths)), list[bytes | None]()
    _library.tensord_encode_all(address_of(listed), len(given), *changes, address_of(frames))
    rest = frames.data
    for length in listed[:, -1].tolist():
        found.append(bytes(rest[:length]) if length >= 0 else None)
        rest = rest[max(length, 0) :]
    return found


def decode_all(windows: Sequence[tuple[Array, Array, Array, int]]) -> list[bool]:
    given = [
        (address_of(frame), len(frame), address_of(old), address_of(new), len(new), width, 0)
        for frame, old, new, width in windows
    ]
    listed = np.array(given, np.intp).reshape(-1, 7)
    _library.tensord_decode_all(address_of(listed), len(given))
    return [not result for result in listed[:, -1].tolist()]
