"""The backings of a server whose memory outlives it: files that are there already, and stay."""

import mmap
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensord._common.dtypes import Array
from tensord._common.mapping import HUGE_PAGE_BYTES, MADV_POPULATE_WRITE, map_file
from tensord._common.parallel import run_all, threads_for
from tensord._common.sizes import format_size
from tensord.errors import OutOfMemory
from tensord_server.memory.host import COMMIT_STEP_BYTES, MADV_COLLAPSE, HostBacking

_LEAST_FACTOR = 4  # Of addresses. Clients that hold arrays know the file's old size, so it stays.


class FileBacking(HostBacking):
    """Committing a page changes none of its bytes, and a full file system is never SIGBUS."""

    is_lasting = True

    def __init__(self, capacity_bytes: int, descriptor: int, path: Path) -> None:
        """The descriptor stays the caller's."""
        self._descriptor, self._path = descriptor, path
        size = os.fstat(descriptor).st_size
        self._least_bytes = size + -size % self.page_bytes
        is_ample = size >= _LEAST_FACTOR * capacity_bytes
        super().__init__(*(self._least_bytes, 1) if is_ample else (capacity_bytes,))

    def _reserve(self, nbytes: int) -> Array:
        if nbytes < self._least_bytes:
            raise OSError(f"{self._path} has {format_size(self._least_bytes)} of them")
        mapping = map_file(self._descriptor, 0, nbytes, "write")
        os.ftruncate(self._descriptor, nbytes)
        return mapping.bytes_at(0, nbytes)

    def commit(self, offset: int, nbytes: int) -> None:
        try:
            os.posix_fallocate(self._descriptor, offset, nbytes)
        except OSError as error:
            with suppress(OSError):
                self.decommit(offset, nbytes)
            raise OutOfMemory(
                f"the file system of {self._path} refused {format_size(nbytes)}: {error.strerror}"
            ) from error

    def decommit(self, offset: int, nbytes: int) -> None:
        self.punch(self._descriptor, offset, nbytes)


class TmpfsBacking(FileBacking):
    """The `cpu` place, in huge pages where the kernel grants them."""

    def __init__(self, capacity_bytes: int, descriptor: int, path: Path) -> None:
        super().__init__(capacity_bytes, descriptor, path)
        self.fd = descriptor

    def commit(self, offset: int, nbytes: int) -> None:
        refused = []

        def collapse(start: int) -> None:
            length = min(COMMIT_STEP_BYTES, offset + nbytes - start)
            for page in range(start, start + length, HUGE_PAGE_BYTES):
                self._advise(page, mmap.PAGESIZE, MADV_POPULATE_WRITE)  # An empty one stays small.
            if self._advise(start, length, MADV_COLLAPSE):
                refused.append(start)

        starts = range(offset, offset + nbytes, COMMIT_STEP_BYTES)
        run_all([partial(collapse, start) for start in starts], threads_for(nbytes))
        if refused:
            super().commit(offset, nbytes)
            self._advise(offset, nbytes, MADV_POPULATE_WRITE)
