"""A TCP or TLS port on which no client can hold up another.

Each connection has a thread, which also does its handshake, and a deadline for all that it does.
When the port is full the oldest connection makes way, so idle ones cannot lock out a probe.
"""

import logging
import socket
import ssl
from collections.abc import Callable

from tensord._common.addresses import join_address, split_address
from tensord._common.frames import Connection
from tensord.errors import Unavailable
from tensord_server import acceptor
from tensord_server.periodic import Periodic

MAX_CONNECTIONS = 64
CONNECTION_S = 10.0  # From the accept to the reply's last byte.
_CHECK_S = 0.5

log = logging.getLogger(__name__)


class Listener:
    """`serve` may end with OSError, which means that the client has gone or was cut off."""

    def __init__(
        self, listen: str, context: ssl.SSLContext | None, serve: Callable[[socket.socket], None]
    ) -> None:
        host, port = split_address(listen)
        try:
            self._socket = acceptor.listen(host, port)
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {listen}: {error.strerror}; choose another with --http"
            ) from None
        self.ip, port = self._socket.getsockname()[:2]
        self.address = join_address(host, port)
        self._context = context
        self._serve = serve
        self._acceptor = acceptor.Acceptor(self._socket, self._work, "http")

    def start(self) -> None:
        self._acceptor.start()
        self._upkeep = Periodic("check of HTTP connections", self._cut, _CHECK_S)

    def stop(self) -> None:
        self._upkeep.stop()
        self._acceptor.stop(grace_s=0)
        self._socket.close()

    def _cut(self) -> None:
        self._acceptor.cut(beyond=MAX_CONNECTIONS, older_s=CONNECTION_S)

    def _work(self, connection: Connection) -> None:
        self._cut()
        try:
            if self._context is None:
                self._serve(connection.socket)
            else:  # On a duplicate, since wrapping would take the socket from the acceptor.
                with self._context.wrap_socket(connection.socket.dup(), server_side=True) as secure:
                    self._serve(secure)
        except OSError:
            raise
        except Exception:
            log.exception("an HTTP request failed")
