"""Owns the local lane's socket file. Its permissions are the boundary of the shared memory."""

import fcntl
import grp
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tensord.errors import InvalidArgument, Unavailable


class UnixListener:
    def __init__(
        self, path: str | os.PathLike[str] | None, mode: int | None, group: str | int | None
    ) -> None:
        """With no path, it makes a folder of its own, so that servers never collide.

        Without a mode the socket is for its owner, and for the group if one is given.
        """
        self._gid = -1 if group is None else _group_id(group)
        self._mode = (0o600 if group is None else 0o660) if mode is None else mode
        if not 0 <= self._mode <= 0o777:
            raise InvalidArgument(f"the socket's mode must be octal, such as 660, not {mode:o}")
        with ExitStack() as cleanup:
            try:
                if path is None:
                    folder = tempfile.mkdtemp(prefix="tensord-")
                    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                    os.chmod(folder, 0o711)  # The socket's own mode decides.
                    path = Path(folder, "socket")
                self.path = Path(path).absolute()
                self.socket = self._listen(cleanup)
            except OSError as error:
                raise Unavailable(
                    f"cannot listen on the socket {path}: {error.strerror or error}; "
                    "choose another with --socket"
                ) from None
            self._cleanup = cleanup.pop_all()

    def _listen(self, cleanup: ExitStack) -> socket.socket:
        # The lock tells a live server's socket from one that a killed server left. The lock file
        # stays: with it removed, two servers could each lock a file of that name.
        lock = os.open(f"{self.path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another server is using it") from None
        cleanup.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child has the file open too.
        if self.path.is_socket():
            self.path.unlink()
        elif self.path.exists():
            raise OSError("a file of that name is in the way")
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self.path))
        cleanup.callback(self.path.unlink, missing_ok=True)
        try:
            os.chown(self.path, -1, self._gid)
        except PermissionError:
            raise OSError(f"the server's user is not in the group {self._gid}") from None
        self.path.chmod(self._mode)  # Nobody can connect before `listen`.
        listener.listen(socket.SOMAXCONN)
        return listener

    def close(self) -> None:
        self._cleanup.close()


def _group_id(group: str | int) -> int:
    try:
        return int(group) if str(group).isdecimal() else grp.getgrnam(str(group)).gr_gid
    except KeyError:
        raise InvalidArgument(f"there is no group {group!r}; give its name or its number") from None
