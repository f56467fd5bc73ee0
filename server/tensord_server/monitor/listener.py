"""A TCP or TLS port on which no client can hold up another.

Each connection has a thread, which also does its handshake, and a deadline for all that it does.
When the port is full the oldest connection makes way, so idle ones cannot lock out a probe.
"""

import logging
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tensord.addresses import join_address, split_address
from tensord.errors import Unavailable

MAX_CONNECTIONS = 64
CONNECTION_S = 10.0  # From the accept to the reply's last byte.
_RETRY_S = 0.1

log = logging.getLogger(__name__)


class Listener:
    """`serve` may end with OSError, which means that the client has gone or was cut off."""

    def __init__(
        self, listen: str, context: ssl.SSLContext | None, serve: Callable[[socket.socket], None]
    ) -> None:
        host, port = split_address(listen)
        try:
            self._socket = _bind(host, port)
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {listen}: {error.strerror}; choose another with --http"
            ) from None
        self.ip, port = self._socket.getsockname()[:2]
        self.address = join_address(host, port)
        self._context = context
        self._serve = serve
        self._lock = threading.Lock()  # A connection is never closed while it is being cut.
        self._deadlines: dict[socket.socket, float] = {}  # Oldest first.
        self._workers: set[threading.Thread] = set()
        self._stopping = threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="tensord-http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        self._bell.send(b"!")
        self._thread.join()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child has it open too.
        for own in (self._socket, self._alarm, self._bell):
            own.close()
        self._cut_down_to(0)
        for worker in self._workers.copy():
            worker.join()

    def _run(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._alarm, selectors.EVENT_READ)
            while not self._stopping.is_set():
                selector.select(self._cut_down_to(MAX_CONNECTIONS))
                try:
                    with suppress(BlockingIOError, ConnectionError, ssl.SSLError):
                        self._accept()
                except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                    if not self._stopping.wait(_RETRY_S):
                        log.warning("cannot accept an HTTP client: %s", error)

    def _accept(self) -> None:
        connection = self._socket.accept()[0]
        if len(self._workers) >= 2 * MAX_CONNECTIONS:  # Those cut off have yet to notice.
            connection.close()
            return
        connection.setblocking(True)
        if self._context is not None:
            connection = self._context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        worker = threading.Thread(
            target=self._work, args=(connection,), name="tensord-http", daemon=True
        )
        with self._lock:
            try:
                worker.start()
            except RuntimeError:
                connection.close()
                raise
            self._deadlines[connection] = time.monotonic() + CONNECTION_S
            self._workers.add(worker)

    def _work(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):
                if isinstance(connection, ssl.SSLSocket):
                    connection.do_handshake()
                self._serve(connection)
        except Exception:
            log.exception("an HTTP request failed")
        finally:
            with self._lock:
                self._deadlines.pop(connection, None)
                self._workers.remove(threading.current_thread())
                _cut(connection, socket.SHUT_WR)
                connection.close()

    def _cut_down_to(self, count: int) -> float | None:
        """Ends the overdue connections and the oldest. Returns the seconds to the next deadline."""
        with self._lock:
            for connection, deadline in list(self._deadlines.items()):
                left_s = deadline - time.monotonic()
                if left_s > 0 and len(self._deadlines) <= count:
                    return left_s
                del self._deadlines[connection]
                _cut(connection, socket.SHUT_RDWR)
        return None


def _bind(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda one: one[0])  # IPv4, where a name has both.
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener


def _cut(connection: socket.socket, how: int) -> None:
    with suppress(OSError):
        # SSLSocket's own `shutdown` drops the TLS state that another thread is using.
        socket.socket.shutdown(connection, how)
