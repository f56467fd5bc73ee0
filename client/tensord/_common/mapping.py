"""Maps a descriptor at an address that suits huge pages, without keeping the descriptor.

Python's `mmap` can choose neither the address nor to let go of the descriptor. So it maps anonymous
memory, only to own the addresses and unmap them when the last array dies, and libc then lays the
file over them.
"""

import ctypes
import mmap
import os
from typing import NamedTuple

import numpy as np

from tensord._common.dtypes import Array

HUGE_PAGE_BYTES = 2 << 20
MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_DONTDUMP = getattr(mmap, "MADV_DONTDUMP", mmap.MADV_NORMAL)

# Unlike the mmap module's methods, calls through ctypes let other threads run.
libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Mapping(NamedTuple):
    """The file's byte `offset` is `buffer[offset + shift]`."""

    buffer: mmap.mmap
    shift: int

    def bytes_at(self, offset: int, nbytes: int) -> Array:
        return np.ndarray((nbytes,), np.uint8, self.buffer, offset + self.shift)


def map_file(fd: int, start: int, end: int, access: str) -> Mapping:
    """Maps bytes `start` to `end` to "read", to "write", or "private": writes stay here."""
    start -= start % mmap.PAGESIZE
    length = end - start
    slack = HUGE_PAGE_BYTES if length >= HUGE_PAGE_BYTES else 0
    protection = mmap.PROT_READ | (0 if access == "read" else mmap.PROT_WRITE)
    # Private, writable memory counts against `ulimit -d`, even if it only keeps addresses.
    sharing = mmap.MAP_SHARED if access == "write" else mmap.MAP_PRIVATE
    buffer = mmap.mmap(-1, length + slack, sharing | _MAP_NORESERVE, protection)
    buffer.madvise(_MADV_DONTDUMP)
    address = np.frombuffer(buffer, np.uint8).ctypes.data
    skip = (start - address) % slack if slack else 0
    sharing = mmap.MAP_PRIVATE | _MAP_NORESERVE if access == "private" else mmap.MAP_SHARED
    map_over(address + skip, length, protection, sharing, fd, start)
    return Mapping(buffer, skip - start)


def make_private(mapping: Mapping, fd: int, start: int, end: int) -> None:
    """Turns what `map_file` gave to "write" into what it gives for "private", where it lies."""
    start -= start % mmap.PAGESIZE
    address = mapping.bytes_at(start, 1).ctypes.data
    protection, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    map_over(address, end - start, protection, sharing, fd, start)


def map_over(address: int, length: int, protection: int, flags: int, fd: int, start: int) -> None:
    """Replaces whatever is mapped at those addresses."""
    checked(libc.mmap(address, length, protection, flags | _MAP_FIXED, fd, start))
    keep_out_of_core_dumps(address, length)


def keep_out_of_core_dumps(address: int, length: int) -> None:
    """A dump would read all of a sparse range, and so commit it."""
    libc.madvise(address, length, _MADV_DONTDUMP)


def checked(result: int) -> None:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
