"""The local lane: calls on a Unix socket, payloads in shared memory. See local.proto."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message

from tensord.dtypes import Array
from tensord.frames import Connection
from tensord.payloads import Payload
from tensord.transports.base import RESPONSES, Delivery, Lost, own_array, serialize
from tensord.transports.cancel import interruptible
from tensord.transports.session import Session, open_connection, server_error
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_service_pb2 import Download

_MAX_IDLE_CONNECTIONS = 8


class LocalTransport:
    """Each call in progress has a connection of its own, and all of them join one session."""

    name = "local"

    def __init__(self, path: str, instance: str, token: str | None, timeout_s: float) -> None:
        self.path = path
        self.instance = instance
        self._session: Session | None = Session(path, instance, token, timeout_s)
        self._idle: list[Connection] = []
        self._waiting: set[Connection] = set()  # Those with a parked wait, which `close` ends.
        self._calls = itertools.count(1)

    def call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        def finish(session: Session, connection: Connection, reply: pb.LocalReply) -> Any:
            if reply.HasField("reservation"):
                # Not interruptible: the server frees the slots as soon as the connection ends.
                for slot, payload in zip(reply.reservation.slots, streamed, strict=True):
                    if slot.HasField("region"):
                        mapping = session.mapping(slot.region, "write")
                        payload.copy_to(mapping.bytes_at(slot.offset, payload.nbytes))
                    else:
                        connection.send_bytes(payload.parts)
                with interruptible(connection.interrupt):
                    connection.send(b"")
                reply = _receive(connection)
            return reply if reply.HasField("error") else RESPONSES[method].FromString(reply.body)

        return self._exchange(method, request, timeout_s, finish, pins=False)

    def download(
        self, method: str, request: Message, timeout_s: float | None, access: str
    ) -> Delivery:
        def finish(session: Session, connection: Connection, reply: pb.LocalReply) -> Any:
            if reply.HasField("error"):
                return reply
            first = Download.FromString(reply.body)
            items = first.items[:]
            while reply.more:
                reply = _receive(connection)
                items += Download.FromString(reply.body).items
            awaited: list[Array] = []
            arrays = [session.array(i, access) if i.pin else own_array(i, awaited) for i in items]
            for buffer in awaited:
                with interruptible(connection.interrupt):
                    connection.receive_bytes(buffer)
            return Delivery(first, items, arrays)

        delivery: Delivery = self._exchange(method, request, timeout_s, finish, pins=True)
        return delivery

    def close(self) -> None:
        """The session lives on in the arrays that were fetched."""
        self._session = None
        self._idle.clear()
        for connection in list(self._waiting):
            connection.interrupt()

    def _exchange(
        self,
        method: str,
        request: Message,
        timeout_s: float | None,
        finish: Callable[[Session, Connection, pb.LocalReply], Any],
        *,
        pins: bool,
    ) -> Any:
        """Sends a request, and has `finish` read the rest. That returns the result or an error."""
        session = self._session
        if session is None:
            raise Lost("the connection was closed", sent=False)
        envelope = pb.LocalRequest(method=method, body=serialize(request), call=next(self._calls))
        noted = session.note(envelope)
        connection = self._connection(session, timeout_s)
        sent = False
        try:
            if method == "Wait":
                self._waiting.add(connection)
                if self._session is None:
                    connection.interrupt()
            if connection.socket.gettimeout() != timeout_s:
                connection.socket.settimeout(timeout_s)
            connection.send(envelope.SerializeToString())
            sent = True
            result = finish(session, connection, _receive(connection))
        except BaseException as error:
            connection.close()
            if pins:
                session.abandon(envelope.call)
            if isinstance(error, ConnectionError):
                raise Lost(error, sent=sent) from error
            raise
        finally:
            self._waiting.discard(connection)
        if noted:
            session.answered(envelope)
        if self._session is not None and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        if isinstance(result, pb.LocalReply):
            raise server_error(result)
        return result

    def _connection(self, session: Session, timeout_s: float | None) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            join = pb.Join(session=session.id)
            return open_connection(self.path, self.instance, join, timeout_s)[0]
        except TimeoutError:
            raise  # The server is slow, not gone, so the session is worth keeping.
        except OSError as error:
            raise Lost(error, sent=False) from error


def _receive(connection: Connection) -> pb.LocalReply:
    with interruptible(connection.interrupt):
        return pb.LocalReply.FromString(connection.receive())
