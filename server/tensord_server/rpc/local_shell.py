"""Carries calls from a Unix socket to the handlers, one thread a connection. See local.proto."""

import logging
import os
import select
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensord.dtypes import Array
from tensord.errors import InvalidArgument, TensordError, Unavailable
from tensord.frames import Connection
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_service_pb2 import Item
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.rpc import encode
from tensord_server.rpc.calls import failure, parse
from tensord_server.rpc.service import Service
from tensord_server.rpc.sessions import Session, Sessions
from tensord_server.rpc.unix_listener import UnixListener
from tensord_server.store.reads import Reading, Readings

MAX_CONNECTIONS = 4096
_ACCEPT_RETRY_S = 0.1
_STOP_GRACE_S = 2.0

log = logging.getLogger(__name__)


class _Broken(Exception):
    """The two sides are out of step, so the connection must end."""


class LocalShell:
    def __init__(self, service: Service, path: str | os.PathLike[str] | None) -> None:
        self.service = service
        self.sessions = Sessions(service.store)
        allocators = (place.allocator for place in service.store.pool.places.values())
        mappable = [allocator for allocator in allocators if allocator.backing.fd is not None]
        self.regions: dict[Allocator, int] = {a: number for number, a in enumerate(mappable)}
        self._listener = UnixListener(path)
        self.path = str(self._listener.path)
        self._open: dict[Connection, threading.Thread] = {}
        self._stopping = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="tensord-accept", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        """Ends the connections but not their pins, since the clients still map the pages."""
        self._stopping.set()
        self.sessions.freeze()
        self._listener.socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        remaining = self._open.copy()
        for connection in remaining:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RD)  # A call under way can still answer.
        for connection, thread in remaining.items():
            thread.join(_STOP_GRACE_S)
            connection.interrupt()
            thread.join()

    def _accept(self) -> None:
        while not self._stopping.is_set():
            try:
                connection = Connection(self._listener.socket.accept()[0])
                thread = threading.Thread(
                    target=self._serve, args=(connection,), name="tensord-local", daemon=True
                )
                self._open[connection] = thread
                try:
                    thread.start()
                except RuntimeError:
                    del self._open[connection]
                    connection.close()
                    raise
            except (OSError, RuntimeError) as error:  # Out of descriptors, or of threads.
                if not self._stopping.wait(_ACCEPT_RETRY_S):
                    log.warning("cannot accept a local client: %s", error)

    def _serve(self, connection: Connection) -> None:
        try:
            connection.send(pb.Greeting(instance=self.service.hello.instance).SerializeToString())
            try:
                self._converse(connection)
            except (TensordError, _Broken) as error:
                cause = error.__cause__ if isinstance(error, _Broken) else error
                if isinstance(cause, TensordError):
                    _send_error(connection, "a frame", cause)
        except OSError:
            pass  # The client has gone.
        finally:
            connection.interrupt()
            connection.close()
            del self._open[connection]

    def _converse(self, connection: Connection) -> None:
        join = parse(pb.Join, connection.receive())
        if len(self._open) > MAX_CONNECTIONS:
            raise Unavailable(f"the server has its limit of {MAX_CONNECTIONS} local connections")
        session = self.sessions.join(join.session, join.inherit, _peer(connection.socket))
        try:
            joined = pb.Joined(session=session.id)
            descriptors = []
            for allocator in () if join.session else self.regions:
                joined.regions.add(place=allocator.place, nbytes=allocator.backing.span_bytes)
                assert allocator.backing.fd is not None
                descriptors.append(allocator.backing.fd)
            reply = pb.LocalReply(body=joined.SerializeToString())
            connection.send(reply.SerializeToString(), descriptors)
            conversation = _Conversation(self, connection, session)
            while True:
                conversation.answer(parse(pb.LocalRequest, connection.receive()))
        finally:
            self.sessions.leave(session)


class _Conversation:
    """The calls of one connection. To the handlers it is the `Caller`."""

    def __init__(self, shell: LocalShell, connection: Connection, session: Session) -> None:
        self.owner = session.owner
        self._shell = shell
        self._connection = connection
        self._session = session

    def answer(self, request: pb.LocalRequest) -> None:
        service, name = self._shell.service, request.method
        if request.unpin or request.abandon:
            self._shell.sessions.drop(self._session, request.unpin, request.abandon)
        body = b""
        try:
            if name:
                result = service.call(name, parse(service.method(name).request, request.body), self)
                if isinstance(result, Readings):
                    return self._download(result, request.call)
                body = _bounded(result.SerializeToString())
        except _Broken:
            raise
        except Exception as error:
            return _send_error(self._connection, name, error)
        return self._connection.send(pb.LocalReply(body=body).SerializeToString())

    def receive(self, holders: Sequence[Holder]) -> None:
        if not holders:
            return
        reply = pb.LocalReply()
        unmapped = []
        for holder in holders:
            region = self._shell.regions.get(holder.block.allocator)
            reply.reservation.slots.add(region=region, offset=holder.block.offset)
            if region is None:
                unmapped.append(holder)
        try:
            self._connection.send(reply.SerializeToString())
            for holder in unmapped:
                self._connection.receive_bytes(holder.view())
            if self._connection.receive():
                raise InvalidArgument("an upload must end with an empty frame")
        except (OSError, InvalidArgument) as error:
            raise _Broken from error

    def is_there(self) -> bool:
        poll = select.poll()
        poll.register(self._connection.socket, select.POLLRDHUP)
        return not poll.poll(0)

    def _download(self, readings: Readings, call: int) -> None:
        regions = self._shell.regions
        mapped: list[Pin] = []

        def locate(reading: Reading, item: Item) -> bool:
            pin, tensor = reading.pin, reading.tensor
            assert pin is not None
            if (region := regions.get(pin.block.allocator)) is None:
                return False
            item.pin, item.region, item.nbytes = pin.id, region, reading.nbytes
            item.offset = pin.block.offset + tensor.geometry.offset
            if not tensor.is_row_major:
                item.strides.extend(tensor.geometry.strides)
            mapped.append(pin)
            return True

        streamed: list[Array] = []
        with readings:
            pages = [
                _bounded(page.SerializeToString())
                for page in encode.download(readings, streamed, locate)
            ]
            if mapped:
                readings.pins = list(set(readings.pins).difference(mapped))
                self._shell.sessions.keep(self._session, call, mapped)
            try:
                for number, page in enumerate(pages, 1):
                    reply = pb.LocalReply(body=page, more=number < len(pages))
                    self._connection.send(reply.SerializeToString())
                self._connection.send_bytes(streamed)
            except OSError as error:
                raise _Broken from error


def _bounded(body: bytes) -> bytes:
    if len(body) > MAX_MESSAGE_BYTES - 64:
        raise InvalidArgument(f"the reply would be over the limit of {MAX_MESSAGE_BYTES} bytes")
    return body


def _send_error(connection: Connection, method: str, error: Exception) -> None:
    kind, text = failure(method, error)
    reply = pb.LocalReply(error=pb.Error(reason=f"REASON_{kind.reason}", message=text))
    connection.send(reply.SerializeToString())


def _peer(sock: socket.socket) -> Owner:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, uid, _ = struct.unpack("3i", credentials)
    try:
        return Owner(pid, Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
    except OSError:  # It lives in another container.
        return Owner(pid, f"a process of uid {uid}")
