"""A socket that carries length-prefixed messages, and bare bytes between them."""

import socket
import struct
from collections.abc import Iterable, Sequence
from typing import NoReturn

from tensord._common.chunks import pieces
from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument
from tensord.limits import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_MAX_READ_BYTES = 1 << 20  # Memory is taken as bytes arrive, never on a frame's word alone.
MAX_DESCRIPTORS = 253  # The most that one message can carry.
_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # A program may have restored SIGPIPE.


class Connection:
    """Raises OSError when the other side has gone. One thread uses it at a time."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = bytearray()

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        frame = _LENGTH.pack(len(message)) + message
        sent = 0
        if descriptors:  # Not `socket.send_fds`, which ignores its flags.
            packed = struct.pack(f"{len(descriptors)}i", *descriptors)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, packed
            sent = self.socket.sendmsg([frame], [rights], _NO_SIGNAL)
        if sent < len(frame):
            self.socket.sendall(frame[sent:], _NO_SIGNAL)

    def receive(self) -> bytes:
        buffer = self._buffer
        if not buffer:
            data = self.socket.recv(_READ_BYTES) or _closed()
            if int.from_bytes(data[:4], "little") == len(data) - 4:  # As a rule, one whole frame.
                return data[4:]
            buffer += data
        self._fill(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(buffer)
        if length > MAX_MESSAGE_BYTES:
            raise InvalidArgument(
                f"a frame of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}"
            )
        end = _LENGTH.size + length
        self._fill(end)
        message = bytes(buffer[_LENGTH.size : end])
        del buffer[:end]
        return message

    def receive_descriptors(self) -> list[int]:
        """The descriptors that come with the next frame, which is left for `receive`."""
        size = socket.CMSG_SPACE(MAX_DESCRIPTORS * 4)
        data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, size, socket.MSG_CMSG_CLOEXEC)
        self._buffer += data
        return [fd for _, _, packed in ancillary for (fd,) in struct.iter_unpack("i", packed)]

    def send_bytes(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            for piece in pieces(array):
                self.socket.sendall(piece.data, _NO_SIGNAL)

    def receive_bytes(self, target: Array) -> None:
        """Fills a flat uint8 array."""
        view = target.data
        done = min(len(self._buffer), len(view))
        view[:done] = self._buffer[:done]
        del self._buffer[:done]
        while done < len(view):
            done += self.socket.recv_into(view[done:], 0, socket.MSG_WAITALL) or _closed()

    def is_open(self) -> bool:
        """Says whether the other side is still there. Any thread may ask: no byte is taken."""
        try:
            return bool(self.socket.recv(1, _PEEK))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def interrupt(self) -> None:
        """Ends the connection from any thread, and wakes the one that is blocked on it."""
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return  # It had ended already.

    def close(self) -> None:
        self.socket.close()

    __del__ = close

    def _fill(self, nbytes: int) -> None:
        buffer = self._buffer
        while len(buffer) < nbytes:
            wanted = min(max(nbytes - len(buffer), _READ_BYTES), _MAX_READ_BYTES)
            buffer += self.socket.recv(wanted) or _closed()


def _closed() -> NoReturn:
    raise ConnectionResetError("the connection was closed")
