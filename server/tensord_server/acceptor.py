"""Accepts connections on a listening socket, and serves each on a thread of its own."""

import errno
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensord._common.frames import Connection

_RETRY_S = 0.1
_STOP_GRACE_S = 2.0

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Listens on the first of the host's addresses that this machine has, IPv4 before IPv6."""
    *others, last = sorted(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    for family, *_, address in others:
        try:
            return _bind(family, address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # Clients would reach its other user.
                raise
    return _bind(last[0], last[4])


def _bind(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:  # Its own text repeats the address.
        raise OSError(error.errno, os.strerror(error.errno or 0)) from None


class Acceptor:
    """`serve` may end with OSError, which means that the client has gone."""

    def __init__(
        self, listener: socket.socket, serve: Callable[[Connection], None], lane: str
    ) -> None:
        self._listener = listener
        self._serve = serve
        self._lane = lane
        self._open: dict[Connection, tuple[threading.Thread, float]] = {}  # Oldest first.
        self._closing = threading.Lock()  # A connection is never closed while it is being cut.
        self._stopping = threading.Event()

    def __len__(self) -> int:
        return len(self._open)

    def start(self) -> None:
        self._stopping.clear()
        self._thread = threading.Thread(target=self._accept, name="tensord-accept", daemon=True)
        self._thread.start()

    def cut(self, *, beyond: int, older_s: float) -> None:
        """Ends the connections that are too old, and the oldest beyond that count."""
        with self._closing:
            since, connections = time.monotonic() - older_s, self._open.copy()
            for position, (connection, (_, began)) in enumerate(connections.items()):
                if began <= since or position < len(connections) - beyond:
                    connection.interrupt()

    def listen_on(self, listener: socket.socket) -> None:
        """Accepts from another socket, and closes the present one."""
        self._stop_accepting()
        self._listener.close()
        self._listener = listener
        self.start()

    def _stop_accepting(self) -> None:
        self._stopping.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def stop(self, grace_s: float = _STOP_GRACE_S) -> None:
        self._stop_accepting()
        remaining = {connection: thread for connection, (thread, _) in self._open.copy().items()}
        for connection in remaining:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RD)  # A call under way can still answer.
        deadline = time.monotonic() + grace_s
        for thread in remaining.values():
            thread.join(deadline - time.monotonic())
        self.cut(beyond=0, older_s=0)
        for thread in remaining.values():
            thread.join()

    def _accept(self) -> None:
        while not self._stopping.is_set():
            try:
                connection = Connection(self._listener.accept()[0])
                thread = threading.Thread(
                    target=self._run, args=(connection,), name=f"tensord-{self._lane}", daemon=True
                )
                self._open[connection] = thread, time.monotonic()
                try:
                    thread.start()
                except RuntimeError:
                    del self._open[connection]
                    connection.close()
                    raise
            except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                if not self._stopping.wait(_RETRY_S):
                    log.warning("cannot accept a client on the %s lane: %s", self._lane, error)

    def _run(self, connection: Connection) -> None:
        try:
            with suppress(OSError):
                self._serve(connection)
        finally:
            with self._closing:
                connection.interrupt()
                connection.close()
                del self._open[connection]
