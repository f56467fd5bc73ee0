"""The server's side of `tensord.stamps`: a table that it alone can write."""

import fcntl
import itertools
import os
from collections.abc import Iterable

from tensord import stamps
from tensord.mapping import map_file


class StampTable:
    def __init__(self) -> None:
        writable = os.memfd_create("stamps", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.posix_fallocate(writable, 0, stamps.TABLE_BYTES)
            fcntl.fcntl(writable, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
            mapping = map_file(writable, 0, stamps.TABLE_BYTES, "write")
            self.fd = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
            os.fchmod(writable, 0o400)
        finally:
            os.close(writable)
        self._table = mapping.bytes_at(0, stamps.TABLE_BYTES).data.cast("Q")
        self._releases = itertools.count(1)

    def note_names(self, names: Iterable[str], revision: int) -> None:
        for name in names:
            self._table[stamps.slot_of(name)] = revision

    def note_write(self, revision: int) -> None:
        self._table[stamps.WRITES] = revision

    def note_gpu_release(self) -> None:
        self._table[stamps.GPU_RELEASES] = next(self._releases)

    def close(self) -> None:
        os.close(self.fd)
