"""The server's end of the direct lane. A ticket is random, short-lived, and good for one transfer.

The thread of a connection only reads tickets. It lends the connection to the gRPC handler that
issued the ticket, so pins and reservations keep their one owner.
"""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tensord import direct
from tensord._common.frames import Connection
from tensord.errors import InvalidArgument, Unavailable
from tensord_server.acceptor import Acceptor, listen
from tensord_server.rpc import owners

MAX_DIRECT_CONNECTIONS = 1024
TICKET_S = 5.0
_STALL_S = 10.0  # A frozen client is noticed within twice this.
_CALLER_CHECK_S = 0.05


class Ticket:
    def __init__(self, port: int) -> None:
        self.secret = secrets.token_bytes(direct.TICKET_BYTES)
        self.text = f"{port} {self.secret.hex()}"
        self.arrivals: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self.ended = threading.Event()
        self.completed = False
        self._connection: Connection | None = None

    def abort(self) -> None:
        """Cuts the transfer when its call ends, since a reader that has left only looks slow."""
        if self._connection is not None and not self.completed:
            self._connection.interrupt()

    @contextmanager
    def transfer(self, caller_is_there: Callable[[], bool]) -> Iterator[Connection]:
        """Waits for the connection that brings this ticket."""
        deadline = time.monotonic() + TICKET_S
        while True:
            try:
                connection = self.arrivals.get(timeout=_CALLER_CHECK_S)
                break
            except queue.Empty:
                if time.monotonic() > deadline or not caller_is_there():
                    raise Unavailable(f"no connection brought the ticket in {TICKET_S} s") from None
        self._connection = connection
        if not caller_is_there():
            raise Unavailable("the caller has gone")
        try:
            direct.prepare(connection.socket, _STALL_S)
            connection.send_bytes([np.frombuffer(direct.ACCEPTED, np.uint8)])
            yield connection
        except OSError as error:
            raise Unavailable(f"the direct lane failed: {error}") from None
        self.completed = True


class DirectLane:
    def __init__(self, host: str, port: int, is_for_owner: bool = False) -> None:
        self._is_for_owner = is_for_owner
        if not isinstance(port, int) or not 0 <= port <= 65535:
            raise InvalidArgument(f"the direct port must be 0 to 65535, not {port!r}")
        try:
            self._listener = listen(host, port)
        except OSError as error:
            raise Unavailable(
                f"cannot listen on the direct port {port}: {error.strerror}"
            ) from None
        self.port: int = self._listener.getsockname()[1]
        self._tickets: dict[bytes, Ticket] = {}
        self._acceptor = Acceptor(self._listener, self._serve, "direct")
        self._acceptor.start()

    def stop(self) -> None:
        self._acceptor.stop(0)  # gRPC has cancelled the calls by now.
        self._listener.close()

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """A ticket that is good until the block ends."""
        ticket = Ticket(self.port)
        self._tickets[ticket.secret] = ticket
        try:
            yield ticket
        finally:
            self._tickets.pop(ticket.secret, None)
            ticket.ended.set()

    def _serve(self, connection: Connection) -> None:
        if self._is_for_owner and not owners.is_own(connection.socket):
            return
        secret = np.empty(direct.TICKET_BYTES, np.uint8)
        patience_s = TICKET_S  # A stranger gets no longer than a ticket lives.
        while len(self._acceptor) <= MAX_DIRECT_CONNECTIONS:
            direct.prepare(connection.socket, patience_s)
            connection.receive_bytes(secret)
            if (ticket := self._tickets.pop(secret.tobytes(), None)) is None:
                return
            ticket.arrivals.put(connection)
            ticket.ended.wait()
            if not ticket.completed:
                return
            patience_s = direct.IDLE_S
