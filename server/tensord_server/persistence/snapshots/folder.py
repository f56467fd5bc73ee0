"""The data folder: its lock, the names of its files, and the errors that name them."""

import errno
import fcntl
import logging
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tensord.errors import InvalidArgument, OutOfMemory, TensordError

_PACK = re.compile(r"data-([0-9]{8,})\.bin")
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_BUFFER_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Folder:
    """Locked from its making until `close`. The lock is on the directory, so it takes no file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "manifest"
        self.new_manifest = path / "manifest.new"
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InvalidArgument(f"cannot open the data folder {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._fd)
            if isinstance(error, BlockingIOError):
                raise InvalidArgument(
                    f"the data folder {path} is in use by another server; "
                    "stop that one, or give another --data-dir"
                ) from None
            raise InvalidArgument(f"cannot lock the data folder {path}: {error.strerror}") from None

    def pack(self, number: int) -> Path:
        return self.path / f"data-{number:08}.bin"

    def packs(self) -> list[int]:
        """Returns the numbers of the packs that are there, whether or not a manifest names them."""
        return [int(found[1]) for name in os.listdir(self.path) if (found := _PACK.fullmatch(name))]

    def has_pack(self, number: int, nbytes: int) -> bool:
        try:
            return self.pack(number).stat().st_size == nbytes
        except OSError:
            return False

    def sync(self) -> None:
        os.fsync(self._fd)

    def sync_parent(self) -> None:
        """Makes the folder's own name durable, unless the parent is closed to this user."""
        with suppress(PermissionError):
            fd = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def sweep(self, keep: Collection[int]) -> None:
        """Removes an unfinished manifest and all other packs, and leaves every other file."""
        remove([self.new_manifest, *(self.pack(n) for n in self.packs() if n not in keep)])

    def close(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)  # Closing is not enough if a forked child lives on.
        os.close(self._fd)


def create(path: Path) -> BinaryIO:
    """Creates an empty file that only its owner may read."""
    return open(path, "wb", _BUFFER_BYTES, opener=lambda name, flags: os.open(name, flags, 0o600))


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def remove(paths: Iterable[Path]) -> None:
    """Removes files. One that stays does no harm, and the next sweep tries again."""
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove %s: %s", path, error.strerror)


def unreadable(path: Path, cause: str) -> InvalidArgument:
    return InvalidArgument(
        f"cannot restore {path}: {cause}; put back a copy of the folder, "
        "or move it away to start empty"
    )


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def unwritable(folder: Path, error: OSError) -> TensordError:
    message = f"cannot write a snapshot to {folder}: {error.strerror}"
    if is_full(error):
        return OutOfMemory(f"{message}. The last one is whole; free space there or delete tensors")
    return TensordError(message)
