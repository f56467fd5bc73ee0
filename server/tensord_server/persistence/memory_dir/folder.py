"""The memory folder: its lock, its files, and the errors that name them."""

import ctypes
import errno
import fcntl
import os
import stat
from collections.abc import Callable
from pathlib import Path

from tensord._common.mapping import libc
from tensord.errors import InvalidArgument, OutOfMemory

JOURNAL, NEW_JOURNAL = "journal", "journal.new"
FILES = "cpu", "holders", "pins", "writes", "slides", "revisions"
CPU, HOLDERS, PINS, WRITES, SLIDES, REVISIONS = FILES
DISK_STEM = "tensord-disk-"

_TMPFS_MAGIC = 0x01021994
_STATFS_WORDS = 32


class Folder:
    """Locked from its making until `close`. Opening it changes nothing in it."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool) -> None:
        self.path = Path(path).absolute()
        self.release: Callable[[], int] = lambda: 0  # Gives back pages that hold nothing.
        self.files: dict[Path, int] = {}
        self._is_served = create  # Root may free any user's folder, but serves only its own.
        try:
            if create:
                self._check_tmpfs()
            if create and not self.path.exists():
                self.path.mkdir(parents=True)
                self.path.chmod(0o711)  # The socket lies here, and its own mode decides.
            self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InvalidArgument(
                f"cannot use {self.path} as the memory folder: {error.strerror}"
            ) from None
        if create and os.fstat(self.fd).st_uid not in (0, os.geteuid()):
            os.close(self.fd)  # Its owner could replace the files, and the socket.
            raise InvalidArgument(f"the memory folder {self.path} belongs to another user")
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self.fd)
            raise InvalidArgument(
                f"the memory folder {self.path} is in use by another server; stop that one first"
            ) from None

    def has(self, name: str | Path) -> bool:
        return os.path.lexists(self.path / name)

    def size(self, name: str | Path) -> int:
        return os.fstat(self.file(name)).st_size if self.has(name) else 0

    def file(self, name: str | Path) -> int:
        """Returns a descriptor that lasts until `close`. The file is made if it is not there."""
        if (path := self.path / name) not in self.files:
            self.files[path] = self.open(path)
        return self.files[path]

    def open(self, name: str | Path) -> int:
        """Returns a descriptor that the caller closes, of a file that only this user can open."""
        path = self.path / name
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise self.full() from None
            raise InvalidArgument(f"cannot open {path}: {error.strerror}") from None
        found = os.fstat(fd)
        is_own = found.st_uid == os.geteuid() or not (self._is_served or os.geteuid())
        if not (is_own and stat.S_ISREG(found.st_mode)):
            os.close(fd)
            raise InvalidArgument(f"{path} is not a file of this user's; run as its owner")
        return fd

    def read(self, name: str) -> bytes:
        if not self.has(name):
            return b""
        with open(self.open(name), "rb") as file:
            return file.read()

    def reserve(self, fd: int, nbytes: int) -> None:
        """Makes sure that writing the first `nbytes` of a file cannot fail."""
        start = os.fstat(fd).st_size
        while start < nbytes:
            try:
                return os.posix_fallocate(fd, start, nbytes - start)
            except OSError as error:
                if not self.release():
                    raise self.full() from error
        return None

    def full(self) -> OutOfMemory:
        return OutOfMemory(
            f"the file system of the memory folder {self.path} is full; delete tensors, or give "
            "it a larger size"
        )

    def refusal(self, name: str | Path, cause: str) -> InvalidArgument:
        return InvalidArgument(
            f"cannot adopt {self.path / name}: {cause}. Nothing has been changed; to give the "
            f"folder's tensors up, run `tensord free {self.path}`"
        )

    def close(self) -> None:
        while self.files:
            os.close(self.files.popitem()[1])
        fcntl.flock(self.fd, fcntl.LOCK_UN)  # Closing is not enough if a forked child lives on.
        os.close(self.fd)

    def _check_tmpfs(self) -> None:
        there = next(path for path in (self.path, *self.path.parents) if path.exists())
        found = (ctypes.c_long * _STATFS_WORDS)()
        if libc.statfs(os.fsencode(there), found) or found[0] & 0xFFFFFFFF != _TMPFS_MAGIC:
            raise InvalidArgument(
                f"the memory folder {self.path} is not on a tmpfs, so its files would outlive the "
                "host without being synced; choose one under /dev/shm or /run, or use --data-dir"
            )
