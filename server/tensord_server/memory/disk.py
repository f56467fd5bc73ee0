"""The `disk` backing: a sparse file with no name, so new at each boot and never left behind."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from tensord._common.dtypes import Array
from tensord._common.mapping import map_file
from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.memory.host import HostBacking


class DiskBacking(HostBacking):
    def __init__(self, capacity_bytes: int, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  Until `close`.
        except OSError as error:
            raise InvalidArgument(
                f"cannot keep the disk place in {self._folder}: {error.strerror}"
            ) from None
        super().__init__(capacity_bytes)

    def _reserve(self, nbytes: int) -> Array:
        self._file.truncate(nbytes)
        return map_file(self._file.fileno(), 0, nbytes, "write").bytes_at(0, nbytes)

    def commit(self, offset: int, nbytes: int) -> None:
        # Space is reserved before use: a mapped write to a full disk would be SIGBUS.
        try:
            os.posix_fallocate(self._file.fileno(), offset, nbytes)
        except OSError as error:
            with suppress(OSError):
                self.decommit(offset, nbytes)
            raise OutOfMemory(
                f"the disk at {self._folder} refused {format_size(nbytes)}: {error.strerror}"
            ) from error

    def decommit(self, offset: int, nbytes: int) -> None:
        self.punch(self._file.fileno(), offset, nbytes)

    def close(self) -> None:
        super().close()
        self._file.close()
