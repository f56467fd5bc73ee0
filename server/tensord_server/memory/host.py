"""The `cpu` backing: a sparse memfd that clients map too, or anonymous memory without one."""

import ctypes
import fcntl
import mmap
import os
from contextlib import suppress
from functools import partial

import numpy as np

from tensord._common.dtypes import Array
from tensord._common.mapping import (
    HUGE_PAGE_BYTES,
    MADV_POPULATE_WRITE,
    checked,
    keep_out_of_core_dumps,
    libc,
    map_file,
    map_over,
)
from tensord._common.parallel import run_all, threads_for
from tensord._common.sizes import format_size
from tensord.errors import OutOfMemory
from tensord_server.memory.backing import ADDRESS_FACTOR, Backing

_COMMIT_STEP_BYTES = 8 << 20  # Zeroing new pages is most of the cost, and threads share it.
MADV_COLLAPSE = 25
_MADV_REMOVE = 9
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it requires.


class HostBacking(Backing):
    """Anonymous memory, which no other process can map."""

    page_bytes = HUGE_PAGE_BYTES
    alignment = 64

    def __init__(self, capacity_bytes: int, factor: int = ADDRESS_FACTOR) -> None:
        pages = capacity_bytes // self.page_bytes
        while True:
            self.span_bytes = pages * factor * self.page_bytes
            try:
                self._bytes = self._reserve(self.span_bytes)
                break
            except (OSError, OverflowError) as error:
                factor //= 2
                if not factor:
                    raise OutOfMemory(
                        f"cannot reserve addresses for {format_size(capacity_bytes)}: {error}"
                    ) from error
        self._address: int = self._bytes.ctypes.data
        keep_out_of_core_dumps(self._address, self.span_bytes)

    def _reserve(self, nbytes: int) -> Array:
        return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)

    def commit(self, offset: int, nbytes: int) -> None:
        self._bytes[offset : offset + nbytes : mmap.PAGESIZE] = 0

    def decommit(self, offset: int, nbytes: int) -> None:
        # Mapping afresh frees pages on every system; what madvise does to them varies.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        map_over(self._address + offset, nbytes, protection, flags, -1, 0)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(self._address + target, self._address + source, nbytes)

    def view(self, offset: int, nbytes: int) -> Array:
        return self._bytes[offset : offset + nbytes]

    def close(self) -> None:
        del self._bytes  # The range is unmapped with its last view.

    def offset_of(self, array: Array) -> int | None:
        """Returns the offset of an array's first element, or None if it lies elsewhere."""
        offset: int = array.__array_interface__["data"][0] - self._address
        return offset if 0 <= offset < self.span_bytes else None

    def _advise(self, offset: int, nbytes: int, advice: int) -> int:
        return int(libc.madvise(self._address + offset, nbytes, advice))


class MappedFile(HostBacking):
    """A sparse file. Committing a page changes none of its bytes, and is never SIGBUS."""

    wants_huge_pages = False
    _descriptor: int
    _medium: str  # What an error says has refused the space.

    def _reserve(self, nbytes: int) -> Array:
        mapping = map_file(self._descriptor, 0, nbytes, "write")
        os.ftruncate(self._descriptor, nbytes)
        return mapping.bytes_at(0, nbytes)

    def commit(self, offset: int, nbytes: int) -> None:
        if self.wants_huge_pages and self._commit_huge(offset, nbytes):
            return
        try:
            os.posix_fallocate(self._descriptor, offset, nbytes)
        except OSError as error:
            with suppress(OSError):
                self.decommit(offset, nbytes)
            raise OutOfMemory(
                f"{self._medium} refused {format_size(nbytes)}: {error.strerror}"
            ) from error
        if self.wants_huge_pages:
            self._advise(offset, nbytes, MADV_POPULATE_WRITE)  # Only saves faults, so it may fail.

    def _commit_huge(self, offset: int, nbytes: int) -> bool:
        """Asks for huge pages, and says whether the kernel has granted them all."""
        refused = []

        def collapse(start: int) -> None:
            # MADV_COLLAPSE makes huge pages even where they are set to `never`, but not empty ones.
            length = min(_COMMIT_STEP_BYTES, offset + nbytes - start)
            for page in range(start, start + length, HUGE_PAGE_BYTES):
                self._advise(page, mmap.PAGESIZE, MADV_POPULATE_WRITE)
            if self._advise(start, length, MADV_COLLAPSE):
                refused.append(start)

        starts = range(offset, offset + nbytes, _COMMIT_STEP_BYTES)
        run_all([partial(collapse, start) for start in starts], threads_for(nbytes))
        return not refused

    def decommit(self, offset: int, nbytes: int) -> None:
        if self._advise(offset, nbytes, _MADV_REMOVE):  # Sandboxes such as gVisor lack one way.
            punch_file(self._descriptor, offset, nbytes)


class SharedBacking(MappedFile):
    """A memfd, in huge pages where the kernel grants them."""

    wants_huge_pages = True
    _medium = "the system"

    def _reserve(self, nbytes: int) -> Array:
        fd = os.memfd_create("tensord", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.fd = self._descriptor = fd
        try:
            memory = super()._reserve(nbytes)
            # A client that could shrink the file would bring SIGBUS on all the others.
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
            os.fchmod(fd, 0o400)  # Or any user could reopen a read-only descriptor to write.
        except BaseException:
            os.close(fd)
            raise
        return memory

    def close(self) -> None:
        super().close()
        os.close(self._descriptor)


def punch_file(fd: int, offset: int, nbytes: int) -> None:
    checked(libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(nbytes)))


def host_backing(capacity_bytes: int) -> HostBacking:
    """The best backing that this system has."""
    return (SharedBacking if hasattr(os, "memfd_create") else HostBacking)(capacity_bytes)
