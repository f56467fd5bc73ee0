"""Owns the local lane's socket file. Its permissions are the boundary of the shared memory."""

import fcntl
import grp
import logging
import os
import secrets
import shutil
import socket
import stat
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tensord.errors import InvalidArgument, Unavailable

_MAX_PATH_BYTES = 107

log = logging.getLogger(__name__)


class UnixListener:
    def __init__(
        self, path: str | os.PathLike[str] | None, mode: int | None, group: str | int | None
    ) -> None:
        """Listens at a path, or with None in a folder of its own, so that servers never collide.

        Without a mode the socket is for its owner, and for the group if one is given.
        """
        self._gid = -1 if group is None else _group_id(group)
        self._mode = (0o600 if group is None else 0o660) if mode is None else mode
        if not 0 <= self._mode <= 0o777:
            raise InvalidArgument(f"the socket's mode must be octal, such as 660, not {mode:o}")
        self._given = None if path is None else Path(path).absolute()
        self._cleanup = ExitStack()
        self._failure = ""
        try:
            self._open()
        except OSError as error:
            raise Unavailable(
                f"cannot listen on the socket {path or 'in a temporary folder'}: "
                f"{error.strerror or error}; choose another with --socket"
            ) from None

    def renew(self) -> bool:
        """Makes a new `socket` if the file is no longer this one's. The caller closes the old."""
        with suppress(OSError):
            if os.path.samestat(self.path.stat(), self._file):
                return False
        gone = self.path
        self._cleanup.close()
        try:
            self._open(gone)
        except OSError as error:
            if self._failure != (failure := str(error.strerror or error)):
                log.warning("the socket %s is gone, and cannot be made again: %s", gone, failure)
                self._failure = failure
            return False
        log.warning("the socket %s was removed; listening again on %s", gone, self.path)
        return True

    def _open(self, before: Path | None = None) -> None:
        """The temporary folder may be too deep for a socket, read-only, or unable to hold one."""
        if self._given is not None:
            folder = self._given.parent
            if before is not None and not folder.exists():
                # Its permissions may be what keeps others out. So may those above it, but a
                # folder that was there stays as it is, and one that was not is not made.
                folder.mkdir(0o700)
                os.chown(folder, -1, self._folder.st_gid)
                folder.chmod(stat.S_IMODE(self._folder.st_mode))
            self._folder: os.stat_result = folder.stat()
            return self._open_in(None)
        *others, last = [before and before.parent, *map(_unused_name, _temporary_folders())]
        for other in filter(None, others):
            with suppress(OSError):
                return self._open_in(other)
        return self._open_in(last)

    def _open_in(self, folder: Path | None) -> None:
        with ExitStack() as cleanup:
            path = self._given or Path(folder or "", "socket")
            if folder is not None:
                folder.mkdir(0o700)
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                folder.chmod(0o711)  # The socket's own mode decides.
                held = os.open(folder, os.O_RDONLY)
                cleanup.callback(os.close, held)
                with suppress(OSError):  # systemd-tmpfiles passes over a folder that is locked.
                    fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self.socket, self.path = self._listen(path, cleanup), path
            self._file = path.stat()
            self._cleanup = cleanup.pop_all()

    def _listen(self, path: Path, cleanup: ExitStack) -> socket.socket:
        if len(os.fsencode(path)) > _MAX_PATH_BYTES:
            raise OSError(f"its path is too long, at over {_MAX_PATH_BYTES} bytes")
        # The lock tells a live server's socket from one that a killed server left. The lock file
        # stays: with it removed, two servers could each lock a file of that name.
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another server is using it") from None
        cleanup.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child has the file open too.
        if path.is_socket():
            path.unlink()
        elif path.exists():
            raise OSError("a file of that name is in the way")
        with ExitStack() as failing:
            listener = failing.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            cleanup.callback(_remove_own, path, path.stat())
            try:
                os.chown(path, -1, self._gid)
            except PermissionError:
                raise OSError(f"the server's user is not in the group {self._gid}") from None
            path.chmod(self._mode)  # Nobody can connect before `listen`.
            listener.listen(socket.SOMAXCONN)
            failing.pop_all()
        return listener

    def close(self) -> None:
        self.socket.close()
        self._cleanup.close()


def _temporary_folders() -> list[str]:
    folders = ["/tmp", "/dev/shm"]
    with suppress(OSError):
        folders.insert(0, tempfile.gettempdir())
    return folders


def _unused_name(parent: str) -> Path:
    return Path(parent, f"tensord-{secrets.token_hex(4)}").absolute()


def _remove_own(path: Path, own: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(path.stat(), own):
            path.unlink()


def _group_id(group: str | int) -> int:
    try:
        return int(group) if str(group).isdecimal() else grp.getgrnam(str(group)).gr_gid
    except KeyError:
        raise InvalidArgument(f"there is no group {group!r}; give its name or its number") from None
