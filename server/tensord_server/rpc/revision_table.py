"""The server's side of `tensord._common.revision_table`: a table that it alone can write."""

import fcntl
import itertools
import os

from tensord._common import revision_table
from tensord._common.mapping import map_file
from tensord_server.catalog import Change

_MAX_LEAVES = 32


class RevisionTable:
    def __init__(self, file: int | None = None) -> None:
        """It lies in that file, which stays the caller's, or else in memory with no name."""
        flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        writable = os.memfd_create("revisions", flags) if file is None else os.dup(file)
        try:
            os.posix_fallocate(writable, 0, revision_table.TABLE_BYTES)
            mapping = map_file(writable, 0, revision_table.TABLE_BYTES, "write")
            self.fd = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
            if file is None:
                fcntl.fcntl(writable, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
                os.fchmod(writable, 0o400)
        finally:
            os.close(writable)
        self._table = mapping.bytes_at(0, revision_table.TABLE_BYTES).data.cast("Q")
        self._releases = itertools.count(1)

    def on_change(self, change: Change) -> None:
        """A write in place outdates every name, and so does a change to very many."""
        names = change.names
        if change.written is not None or len(change.added) + len(change.removed) > _MAX_LEAVES:
            last = self._table[revision_table.WRITES]
            self._table[revision_table.WRITES] = max(change.revision, last + 1)
            return
        if change.prefixes:
            names = [name for leaf in (*change.added, *change.removed) for name in leaf.names()]
        for name in names:
            self._table[revision_table.slot_of(name)] = change.revision

    def outdate_all(self) -> None:
        """Call it in a transaction."""
        self._table[revision_table.WRITES] += 1

    def note_gpu_release(self) -> None:
        self._table[revision_table.GPU_RELEASES] = next(self._releases)

    def close(self) -> None:
        os.close(self.fd)
