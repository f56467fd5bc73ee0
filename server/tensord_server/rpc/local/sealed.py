"""Memory that the server writes, and that its local clients can only read."""

import fcntl
import os

from tensord._common.dtypes import Array
from tensord._common.mapping import map_file


class SealedMemory:
    """A mapped file with a descriptor for the server, `writable`, and one for clients, `fd`."""

    def __init__(self, name: str, nbytes: int, file: int | None = None) -> None:
        """Uses `file`, which stays the caller's, or else makes a memfd with that name."""
        flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        self.writable = writable = os.memfd_create(name, flags) if file is None else os.dup(file)
        try:
            if file is None:
                os.ftruncate(writable, nbytes)
            self.bytes: Array = map_file(writable, 0, nbytes, "write").bytes_at(0, nbytes)
            self.fd = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
            if file is None:
                fcntl.fcntl(writable, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
                os.fchmod(writable, 0o400)
        except BaseException:
            os.close(writable)
            raise

    def close(self) -> None:
        os.close(self.fd)
        os.close(self.writable)
