"""The client's end of the direct lane: a few TCP connections, kept for the next transfer."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tensord import direct
from tensord._common.frames import Connection
from tensord._transport.base import Lost

CONNECT_S = 1.0  # What a blocked port costs.
_STALL_S = 30.0
_MAX_IDLE_CONNECTIONS = 4


class Blocked(Exception):
    """The lane is out of reach. No payload has moved, so the call can go over gRPC instead."""


class DirectLane:
    def __init__(self, host: str) -> None:
        self._host = host
        self._idle: list[tuple[Connection, int, float]] = []  # With its port and its last use.

    @contextmanager
    def transfer(self, ticket: str, timeout_s: float | None) -> Iterator[Connection]:
        """A connection on which the server has accepted the ticket."""
        if ticket == direct.NO_TICKET:
            raise Blocked
        port, secret = ticket.split()
        connection = self._present(int(port), bytes.fromhex(secret))
        try:
            direct.prepare(connection.socket, timeout_s or _STALL_S)
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, BlockingIOError) and timeout_s:
                raise TimeoutError from error
            if isinstance(error, OSError):
                raise Lost(f"the direct lane failed: {error}", sent=True) from error
            raise
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append((connection, int(port), time.monotonic()))

    def close(self) -> None:
        self._idle.clear()

    def _present(self, port: int, secret: bytes) -> Connection:
        try:
            kept, kept_port, used = self._idle.pop()
            fresh = kept_port == port and time.monotonic() - used < direct.IDLE_S / 2
            if fresh and _accepts(kept, secret):
                return kept
        except IndexError:
            pass
        try:
            connection = Connection(socket.create_connection((self._host, port), CONNECT_S))
        except OSError as error:
            raise Blocked from error
        if not _accepts(connection, secret):
            raise Blocked
        return connection


def _accepts(connection: Connection, secret: bytes) -> bool:
    try:
        connection.socket.settimeout(CONNECT_S)
        connection.send_bytes([np.frombuffer(secret, np.uint8)])
        return connection.socket.recv(1) == direct.ACCEPTED
    except OSError:
        return False
