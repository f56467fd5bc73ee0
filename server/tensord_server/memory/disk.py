"""The `disk` backing: a sparse file with no name, so new at each boot and never left behind."""

import tempfile
from pathlib import Path

from tensord.errors import InvalidArgument
from tensord_server.memory.host import MappedFile


class DiskBacking(MappedFile):
    def __init__(self, capacity_bytes: int, folder: Path | None) -> None:
        folder = folder or Path(tempfile.gettempdir())
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  Until `close`.
        except OSError as error:
            raise InvalidArgument(
                f"cannot keep the disk place in {folder}: {error.strerror}"
            ) from None
        self._descriptor, self._medium = self._file.fileno(), f"the disk at {folder}"
        super().__init__(capacity_bytes)

    def close(self) -> None:
        super().close()
        self._file.close()
