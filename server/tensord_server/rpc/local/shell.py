"""Carries calls from a Unix socket to the handlers, one thread a connection. See local.proto."""

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensord._common.frames import Connection
from tensord._common.index_layout import CELLS, IS_ORDERED
from tensord._common.rpcs import RELEASES_BYTES, Role, check_protocol
from tensord._common.strides import is_packed
from tensord.errors import InvalidArgument, OutOfMemory, PermissionDenied, TensordError, Unavailable
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_service_pb2 import Download, FetchRequest, Item
from tensord_server.acceptor import Acceptor
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.transfer import Section, Target, inlets
from tensord_server.periodic import Periodic
from tensord_server.persistence.memory_dir import MemoryDir
from tensord_server.persistence.memory_dir.pins import locked_copy
from tensord_server.rpc import encode
from tensord_server.rpc.access import Grant, digest
from tensord_server.rpc.calls import failure
from tensord_server.rpc.local.gpus import LocalGpus, gpu_of, is_mappable
from tensord_server.rpc.local.sealed import SealedMemory
from tensord_server.rpc.local.sessions import Session, Sessions
from tensord_server.rpc.local.shared_index import SharedIndex
from tensord_server.rpc.local.unix_listener import UnixListener
from tensord_server.rpc.parsing import parse
from tensord_server.rpc.service import Service
from tensord_server.store.leases import Lease
from tensord_server.store.readings import Reading, Readings

MAX_CONNECTIONS = 4096
LANE = "local"
_JOIN_TIMEOUT_S = 30.0
_SOCKET_CHECK_S = 1.0
_SLOTS_AT_ONCE = 4096
_WRITABLE = ("MutableData", "MapDraft")
_REFUSAL_TIMEOUT_S = 1.0  # For a connection past the limit, which is only told so.


def _indexed(request: FetchRequest) -> str:
    """The name of which the shared index would have served a part, or none."""
    steps = request.expression.operations
    is_part = len(steps) == 1 and steps[0].name == "index" and steps[0].arguments
    return str(steps[0].arguments[0].tensor) if is_part else ""


_LOOKUPS: dict[str, Callable[[Any], str]] = {
    "FetchStream": _indexed,
    "Stat": lambda request: request.names[0] if len(request.names) == 1 else "",
}


class _Broken(Exception):
    """The two sides are out of step, so the connection must end."""


class LocalShell:
    def __init__(
        self, service: Service, listener: UnixListener, memory_dir: MemoryDir | None = None
    ) -> None:
        self.service = service
        self.sessions = Sessions(service.store, memory_dir, service.clients.local)
        self.sessions.end_deserted()
        allocators = (place.allocator for place in service.store.pool.places.values())
        mappable = [allocator for allocator in allocators if allocator.backing.fd is not None]
        self.regions: dict[Allocator, int] = {a: number for number, a in enumerate(mappable)}
        lock_file = memory_dir.lock_file(RELEASES_BYTES) if memory_dir else None
        self._releases = SealedMemory("releases", RELEASES_BYTES, lock_file)
        self.gpus = LocalGpus(service.store.pool, self._releases)
        cpu = next((a for a in mappable if a.place == "cpu" and IS_ORDERED), None)
        self.index = SharedIndex(service.store, cpu) if cpu else None
        self._counting = threading.Lock()
        self._acceptor = Acceptor(listener.socket, self._serve, LANE)
        self._acceptor.start()
        self._listener = listener
        self._mending = threading.Lock()
        self._stopped = False
        self._upkeep = Periodic("check of the socket", self._look_after, _SOCKET_CHECK_S)

    def _look_after(self) -> None:
        self.sessions.end_deserted()
        self.mend_socket()

    def mend_socket(self) -> None:
        """Listens anew if the socket's file has been removed. Open connections go on."""
        with self._mending:
            if not self._stopped and self._listener.renew():
                self._acceptor.listen_on(self._listener.socket)
                self.service.hello.socket_path = str(self._listener.path)

    def stop(self) -> None:
        """Ends the connections but not their pins, since the clients still map the pages."""
        with self._mending:
            self._stopped = True
        self._upkeep.stop()
        self.sessions.freeze()
        self._acceptor.stop()
        self._releases.close()
        if self.index is not None:
            self.index.close()

    def note_new_tokens(self) -> None:
        """Has every client ask the server before its next read, which it may no longer make."""
        if self.index is not None:
            with self.service.store.catalog.transaction():
                self.index.raise_epoch()

    def note_reads(self, request: pb.LocalRequest) -> None:
        """Counts the reads that a client has made with no round trip, as uses too."""
        store = self.service.store
        with self._counting:
            store.direct_reads += request.reads
        if self.index is not None:
            self.index.note_reads(request.read_cells[:CELLS])
            if request.touched_freed_page:
                self.index.allocator.punch_cold()

    def _serve(self, connection: Connection) -> None:
        hello = self.service.hello
        greeting = pb.Greeting(instance=hello.instance, protocol=hello.protocol)
        connection.send(greeting.SerializeToString())
        try:
            self._converse(connection)
        except (TensordError, _Broken) as error:
            cause = error.__cause__ if isinstance(error, _Broken) else error
            if isinstance(cause, TensordError):
                _send_error(connection, "a frame", cause)

    def _converse(self, connection: Connection) -> None:
        is_over = len(self._acceptor) > MAX_CONNECTIONS
        connection.socket.settimeout(_REFUSAL_TIMEOUT_S if is_over else _JOIN_TIMEOUT_S)
        join = parse(pb.Join, connection.receive())
        connection.socket.settimeout(None)
        if is_over:
            raise Unavailable(f"the server has its limit of {MAX_CONNECTIONS} local connections")
        owner = _peer(connection.socket)
        epoch, grant = self.index.epoch if self.index else 0, None  # In this order.
        if join.session:
            session = self.sessions.join(join.session, join.inherit, owner)
        else:
            check_protocol(client=join.protocol, server=self.service.hello.protocol)
            grant = self.service.authenticate(key := digest(join.token), LANE)
            session = self.sessions.start(owner, key)
        try:
            self._welcome(connection, session, join, grant, epoch)
            conversation = _Conversation(self, connection, session)
            while True:
                conversation.answer(parse(pb.LocalRequest, connection.receive()))
        finally:
            self.sessions.leave(session)

    def _welcome(
        self,
        connection: Connection,
        session: Session,
        join: pb.Join,
        grant: Grant | None,
        epoch: int,
    ) -> None:
        """The grant is that of a session that starts afresh."""
        lasts = self.sessions.listed is not None
        joined = pb.Joined(session=session.id, outlives_server=lasts)
        if grant is not None and grant.is_limited:
            joined.is_limited, session.traffic.transport = True, "local, copied"
        if grant is None or grant.is_limited:
            reply = pb.LocalReply(body=joined.SerializeToString())
            return connection.send(reply.SerializeToString())
        session.has_descriptors = True
        joined.gpus.extend(self.gpus.describe(grant.role))
        descriptors = []
        with ExitStack() as opened:
            for allocator in self.regions:
                joined.regions.add(place=allocator.place, nbytes=allocator.backing.span_bytes)
                fd = allocator.backing.fd
                assert fd is not None
                if grant.role < Role.write:
                    opened.callback(os.close, fd := os.open(f"/proc/self/fd/{fd}", os.O_RDONLY))
                descriptors.append(fd)
            fd = self._releases.fd
            if lasts:
                opened.callback(os.close, fd := locked_copy(fd, session.lock))
            descriptors.append(fd)
            session.may_map_writable = grant.role >= Role.write
            if join.index and self.index is not None:
                joined.index_epoch = epoch
                self.index.has_readers = True
                joined.index_region = self.regions[self.index.allocator]
                descriptors.append(self.index.fd)
            reply = pb.LocalReply(body=joined.SerializeToString())
            return connection.send(reply.SerializeToString(), descriptors)


class _Conversation:
    """The calls of one connection. To the handlers it is the `Caller`."""

    def __init__(self, shell: LocalShell, connection: Connection, session: Session) -> None:
        self.lane = LANE
        self.owner = session.owner
        self.grant = Grant(Role.read)  # Each call looks its own up.
        self.client = session.traffic
        self._regions: dict[Allocator, int] = {}  # Those that the present call may use.
        self._role_on_gpus = Role.read
        self.maps_writable = False
        self._shell = shell
        self._connection = connection
        self._session = session
        self._call = 0
        self._gpus: dict[str, int] = {}  # Those that the present call names, by place.

    def answer(self, request: pb.LocalRequest) -> None:
        service, name = self._shell.service, request.method
        if request.unpin or request.abandon:
            self._shell.sessions.drop(self._session, request.unpin, request.abandon)
        if (request.reads or request.touched_freed_page) and self._session.has_descriptors:
            self._shell.note_reads(request)
        if not name:
            reply = pb.LocalReply(body=b"")
            with suppress(PermissionDenied):
                reply.may_read_all = not service.access.grant_of(self._session.key).is_limited
            return self._connection.send(reply.SerializeToString())
        self._call = request.call
        try:
            if self._session.is_orphan:
                raise Unavailable("this session is an earlier server's; start another")
            if (grant := service.authenticate(self._session.key, LANE)) is not self.grant:
                self._take_up(grant)
            if request.gpus or self._gpus:
                self._gpus = self._shell.gpus.chosen(self._role_on_gpus, request.gpus)
            if name == "ExportPages":
                return self._export(parse(pb.ExportPagesRequest, request.body))
            self.client.received_bytes += len(data := request.body)
            message = parse(service.method(name).request, data)
            result = service.call(name, message, self)
            if name in _LOOKUPS:
                self._offer(_LOOKUPS[name](message))
            if isinstance(result, Readings):
                self._download(result, request.call, name in _WRITABLE)
            else:
                body = _bounded(result.SerializeToString())
                self.client.sent_bytes += len(body)
        except _Broken:
            raise
        except Exception as error:
            return _send_error(self._connection, name, error)
        if not isinstance(result, Readings):
            self._connection.send(pb.LocalReply(body=body).SerializeToString())
        elif name == "FetchStream":  # Whole values are listed while the client reads the reply.
            self._offer(message.name)
        return None

    def _offer(self, name: str) -> None:
        if name and self._regions and (index := self._shell.index) and index.has_readers:
            index.offer(name)

    def _take_up(self, grant: Grant) -> None:
        """Tokens may have changed since the session got its descriptors, or got none."""
        may_map = self._session.has_descriptors and not grant.is_limited
        self.grant, self._regions = grant, self._shell.regions if may_map else {}
        self.maps_writable = may_map and self._session.may_map_writable
        self._role_on_gpus = grant.role if self.maps_writable else Role.read

    def watch(self, lease: Lease) -> bool:
        self._shell.sessions.watch(self._session, lease)
        return True

    def receive(self, targets: Sequence[Target]) -> None:
        if not targets:
            return
        parts = []  # Messages end to end are one, and protobuf holds the GIL for a long one.
        unmapped: list[Target] = []
        on_gpus: dict[Block, int] = {}
        for start in range(0, len(targets), _SLOTS_AT_ONCE):
            reply = pb.LocalReply()
            add_slot = reply.reservation.slots.add
            for target in targets[start : start + _SLOTS_AT_ONCE]:
                if not self._locate(target, add_slot(), on_gpus):
                    unmapped.append(target)
            parts.append(reply.SerializeToString())
        if on_gpus:
            self._shell.gpus.settle(set(on_gpus.values()))
            self._session.reserved[self] = on_gpus
        nbytes, since = sum([target.nbytes for target in targets]), time.monotonic()
        try:
            with self._shell.sessions.reserving(self._session, self._call, targets):
                self._await_upload(b"".join(parts), unmapped)
            self.client.received_bytes += nbytes
            self.client.note_stream(nbytes, since)
        finally:
            self._session.reserved.pop(self, None)

    def _await_upload(self, reservation: bytes, unmapped: Sequence[Target]) -> None:
        try:
            self._connection.send(reservation)
            for buffer in inlets(unmapped):
                self._connection.receive_bytes(buffer)
            if self._connection.receive():
                raise InvalidArgument("an upload must end with an empty frame")
        except (OSError, TensordError) as error:
            raise _Broken from error

    def _locate(self, target: Target, slot: pb.Slot, on_gpus: dict[Block, int]) -> bool:
        """Says where the client is to copy a payload. False if it must send the bytes."""
        is_strided = False
        if isinstance(target, Holder):
            block = target.block
            slot.offset = block.offset  # Setting fields is faster than passing them as keywords.
        elif isinstance(target, Section):
            block, (shape, strides, start) = target.holder.block, target.view
            slot.offset = block.offset + start
            if is_strided := not is_packed(shape, strides, target.dtype.itemsize):
                slot.strides.extend(strides)
        else:
            slot.skip = True
            return True
        if self.maps_writable and (region := self._regions.get(block.allocator)) is not None:
            slot.region = region
        elif block.allocator.place in self._gpus and target.nbytes and not is_strided:
            on_gpus[block] = slot.gpu = self._gpus[block.allocator.place]
        else:
            return False
        return True

    def is_there(self) -> bool:
        poll = select.poll()
        try:
            poll.register(self._connection.socket, select.POLLHUP)
        except ValueError:  # It has been closed.
            return False
        return not poll.poll(0)

    def _export(self, request: pb.ExportPagesRequest) -> None:
        held = self._shell.sessions.blocks(self._session)
        with self._shell.gpus.export(self._role_on_gpus, request, held) as descriptors:
            try:
                self._connection.send(pb.LocalReply(body=b"").SerializeToString(), descriptors)
            except OSError as error:
                raise _Broken from error

    def _marked(self, pages: Iterable[Download], readings: Readings) -> Iterator[Download]:
        """Says which of the call's GPUs each value belongs on."""
        remaining = iter(readings.items)
        for page in pages:
            for item, reading in zip(page.items, remaining, strict=False):
                sent = item.WhichOneof("payload") not in ("same_as", "unchanged")
                if sent and (gpu := gpu_of(reading, self._gpus)) is not None:
                    item.gpu = gpu
            yield page

    def _download(self, readings: Readings, call: int, is_writable: bool) -> None:
        regions = self._regions
        mapped: list[Pin] = []

        def locate(reading: Reading, item: Item) -> bool:
            pin, tensor = reading.pin, reading.tensor
            assert pin is not None
            if (region := regions.get(pin.block.allocator)) is not None:
                item.region = region
            elif not is_mappable(reading, self._gpus):
                return False
            item.pin, item.nbytes = pin.id, reading.nbytes
            item.offset = pin.block.offset + tensor.geometry.offset
            if not tensor.is_row_major:
                item.strides.extend(tensor.geometry.strides)
            mapped.append(pin)
            return True

        streamed: list[Reading] = []
        with readings:
            if readings.pins and regions and self._shell.sessions.listed:
                try:
                    numbered = [(pin.id, pin) for pin in readings.pins]
                    self._shell.sessions.list_pins(self._session, call, numbered)
                except OutOfMemory:  # With the memory folder full, a read still gets copies.
                    if is_writable:
                        raise
                    regions = {}
            messages = encode.download(readings, streamed, locate)
            if self._gpus:
                messages = self._marked(messages, readings)
            pages = [_bounded(page.SerializeToString()) for page in messages]
            if mapped:
                everything = len(mapped) == len(readings.pins)
                readings.pins = [] if everything else list(set(readings.pins).difference(mapped))
                self._shell.sessions.keep(self._session, call, mapped)
            try:
                for number, page in enumerate(pages, 1):
                    reply = pb.LocalReply(body=page, more=number < len(pages))
                    self._connection.send(reply.SerializeToString())
                if streamed:
                    since = time.monotonic()
                    self._connection.send_bytes(encode.payloads(streamed))
                    self.client.note_stream(sum(reading.nbytes for reading in streamed), since)
                self.client.sent_bytes += sum([reading.nbytes for reading in readings.items])
            except OSError as error:
                raise _Broken from error
            except TensordError as error:  # A GPU failed, and an error would pass for bytes.
                self._connection.interrupt()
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
