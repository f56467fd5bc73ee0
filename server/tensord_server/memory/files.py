"""The backings of a server whose memory outlives it: files that are there already, and stay."""

import os
from pathlib import Path

from tensord._common.dtypes import Array
from tensord._common.sizes import format_size
from tensord_server.memory.host import MappedFile

_LEAST_FACTOR = 4  # Of addresses. Clients that hold arrays know the file's old size, so it stays.


class FileBacking(MappedFile):
    """A place in a file that has a name, and may have an earlier server's bytes."""

    is_lasting = True

    def __init__(self, capacity_bytes: int, descriptor: int, path: Path) -> None:
        """The descriptor stays the caller's."""
        self._descriptor, self._path = descriptor, path
        self._medium = f"the file system of {path}"
        size = os.fstat(descriptor).st_size
        self._least_bytes = size + -size % self.page_bytes
        is_ample = size >= _LEAST_FACTOR * capacity_bytes
        super().__init__(*(self._least_bytes, 1) if is_ample else (capacity_bytes,))

    def _reserve(self, nbytes: int) -> Array:
        if nbytes < self._least_bytes:
            raise OSError(f"{self._path} has {format_size(self._least_bytes)} of them")
        return super()._reserve(nbytes)


class TmpfsBacking(FileBacking):
    """The `cpu` place, in huge pages where the kernel grants them."""

    wants_huge_pages = True

    def __init__(self, capacity_bytes: int, descriptor: int, path: Path) -> None:
        super().__init__(capacity_bytes, descriptor, path)
        self.fd = descriptor
