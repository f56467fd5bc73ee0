"""The local lane: calls on a Unix socket, payloads in shared memory. See local.proto."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tensord._common.chunks import pieces
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord._common.items import own_array
from tensord._common.parallel import copy_all
from tensord._common.payload import Payload
from tensord._common.rpcs import RPCS
from tensord._gpu.downloads import Copy, download_all
from tensord._gpu.windows import Exporter, GpuMapping, Window
from tensord._shared.regions import Region
from tensord._shared.session import Session, extent, open_connection, server_error
from tensord._transport.base import Delivery, Lost, serialize
from tensord._transport.cancel import interruptible
from tensord.errors import TensordError, Unavailable
from tensord.limits import INLINE_BYTES
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_service_pb2 import Download, Item

_MAX_IDLE_CONNECTIONS = 8
_LAST_WORD_S = 0.5
_PARKING = {name for name, rpc in RPCS.items() if rpc.parks}

log = logging.getLogger("tensord")


class _NoGpu(Exception):
    """A value is on a GPU that this process turns out to lack. Ask again, for a host copy."""


class _NoMapping(Exception):
    """The call must end, though its connection has not failed."""


class LocalTransport:
    """The client's end of the local lane: a connection for each call, all in one session."""

    name = "local"

    def __init__(
        self, path: str, instance: str, token: str | None, timeout_s: float, *, may_copy: bool
    ) -> None:
        """Starts a session. With `may_copy`, what the system refuses to map is copied."""
        self._may_copy = may_copy
        self._has_warned = False
        self.path = path
        self.instance = instance
        self._idle: list[Connection] = []
        self._waiting: set[Connection] = set()  # Those with a parked wait, which `close` ends.
        self._calls = itertools.count(1)
        self._session: Session | None = Session(path, instance, token, timeout_s, self.close)
        self.outlives_server = self._session.outlives_server
        self.index = self._session.index

    def call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        def finish(session: Session, connection: Connection, reply: pb.LocalReply) -> Any:
            if reply.HasField("reservation"):
                # Not interruptible: the server frees the slots as soon as the connection ends.
                on_gpus, from_gpus = [], []
                copies: list[tuple[Array, Array]] = []
                for slot, payload in zip(reply.reservation.slots, streamed, strict=True):
                    if slot.HasField("region") and not slot.strides and payload.on_gpu():
                        from_gpus.append((session.regions[slot.region], slot, payload))
                    elif slot.HasField("region"):
                        copies += self._copies(session.regions[slot.region], slot, payload)
                    elif slot.HasField("gpu"):
                        on_gpus.append((slot, payload))
                    elif not slot.skip:
                        connection.send_bytes(payload.parts)
                if from_gpus and not _download(from_gpus):
                    copies += (copy for one in from_gpus for copy in self._copies(*one))
                copy_all(copies)
                if on_gpus:
                    _fill_gpus(session, on_gpus, partial(self._export, timeout_s))
                with interruptible(connection.interrupt):
                    connection.send(b"")
                reply = _receive(connection)
            return (
                reply if reply.HasField("error") else RPCS[method].response.FromString(reply.body)
            )

        session = self._session
        gpus = session.gpus.for_feed() if streamed and session and session.gpus else ()
        return self._exchange(method, request, timeout_s, finish, gpus=gpus)

    def download(
        self, method: str, request: Message, timeout_s: float | None, access: str
    ) -> Delivery:
        def finish(session: Session, connection: Connection, reply: pb.LocalReply) -> Any:
            if reply.HasField("error"):
                return reply
            first = Download.FromString(reply.body)
            items[:] = first.items[:]
            while reply.more:
                reply = _receive(connection)
                items.extend(Download.FromString(reply.body).items)
            awaited: list[Array] = []
            windows = _windows(session, items) if gpus else None
            pinned = [i for i in items if i.pin and not (windows and i.HasField("gpu"))]
            mapped = iter(self._arrays(session, pinned, mapping) if pinned else ())
            arrays = [
                next(mapped)
                if i.pin and not (windows and i.HasField("gpu"))
                else own_array(i, awaited)
                for i in items
            ]
            for buffer in awaited:
                with interruptible(connection.interrupt):
                    connection.receive_bytes(buffer)
            if not windows:
                return Delivery(first, items, arrays)
            export = partial(self._export, timeout_s)
            return Delivery(first, items, arrays, _map_all(session, items, windows, export))

        items: list[Item] = []
        mapping = "read" if access == "clone" else access
        while True:
            session = self._session
            offered = session.gpus if session else None
            gpus = offered.for_fetch() if offered and access in ("private", "clone") else ()
            try:
                delivery: Delivery = self._exchange(
                    method, request, timeout_s, finish, pinned=items, gpus=gpus
                )
            except _NoGpu:
                continue
            return delivery

    def close(self) -> None:
        """The session lives on in the arrays that were fetched."""
        session, self._session, self.index = self._session, None, None
        if session is not None and session.add_reads(last := pb.LocalRequest()):
            with suppress(Lost, OSError, TensordError):  # It waits for no reply.
                self._connection(session, _LAST_WORD_S).send(last.SerializeToString())
        self._idle.clear()
        for connection in list(self._waiting):
            connection.interrupt()

    def _arrays(self, session: Session, items: Sequence[Item], access: str) -> list[Array]:
        try:
            return session.arrays(items, access)
        except OSError as error:
            self._refused(error, can_copy=access not in ("write", "fill"))
        return [session.copy(item) for item in items]

    def _copies(
        self, region: Region, slot: pb.Slot, payload: Payload
    ) -> Iterable[tuple[Array, Array]]:
        """Stores a payload in its slot, or returns the copies that will, for threads to make."""
        if not (nbytes := payload.nbytes):
            return ()
        offset = slot.offset
        if slot.strides:
            return self._box_copies(region, offset, slot.strides[:], payload.parts[0])
        try:
            mapping = region.shared(offset, offset + nbytes, "write")
            part, start = payload.parts[0], offset + mapping.shift
            if (
                part.nbytes == nbytes < INLINE_BYTES
                and part.flags.c_contiguous
                and part.dtype.isnative
            ):
                mapping.buffer[start : start + nbytes] = part  # type: ignore[call-overload]
                return ()
            return payload.copies_to(mapping.bytes_at(offset, nbytes))
        except OSError as error:
            self._refused(error, can_copy=True)
        for piece in (piece for part in payload.parts for piece in pieces(part)):
            region.write(offset, piece)
            offset += len(piece)
        return ()

    def _box_copies(
        self, region: Region, offset: int, strides: list[int], box: Array
    ) -> Iterable[tuple[Array, Array]]:
        dtype = box.dtype.newbyteorder("=")
        last = offset + sum((dim - 1) * step for dim, step in zip(box.shape, strides, strict=True))
        try:
            mapping = region.shared(offset, last + box.itemsize, "write")
            return [
                (np.ndarray(box.shape, dtype, mapping.buffer, offset + mapping.shift, strides), box)
            ]
        except OSError as error:
            self._refused(error, can_copy=True)
        for row in np.ndindex(box.shape[:-1]):
            at = offset + sum(map(int.__mul__, row, strides))
            region.write(at, np.ascontiguousarray(box[row], dtype).view(np.uint8))
        return ()

    def _refused(self, error: OSError, *, can_copy: bool) -> None:
        if error.errno is None:  # No errno, so a signal handler raised it.
            raise error
        cause = (
            f"the system refused to map the server's memory ({error.strerror}); "
            "see `ulimit -v`, `ulimit -d` and vm.max_map_count"
        )
        if not (can_copy and self._may_copy):
            raise _NoMapping(cause) from error
        if not self._has_warned:
            self._has_warned = True
            log.warning("tensord is copying, because %s", cause)

    def _export(self, timeout_s: float | None, gpu: int, pages: Sequence[int]) -> list[int]:
        descriptors: list[int] = []

        def finish(session: Session, connection: Connection, reply: pb.LocalReply) -> Any:
            return reply if reply.HasField("error") else None

        request = pb.ExportPagesRequest(gpu=gpu, pages=pages)
        try:
            self._exchange("ExportPages", request, timeout_s, finish, descriptors=descriptors)
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        return descriptors

    def _exchange(
        self,
        method: str,
        request: Message,
        timeout_s: float | None,
        finish: Callable[[Session, Connection, pb.LocalReply], Any],
        *,
        pinned: Sequence[Item] | None = None,
        gpus: Sequence[int] = (),
        descriptors: list[int] | None = None,
    ) -> Any:
        """Sends a request, and has `finish` read the rest. That returns the result or an error."""
        session = self._session
        if session is None:
            raise Lost("the connection was closed", sent=False)
        envelope = pb.LocalRequest(method=method, body=serialize(request), call=next(self._calls))
        if gpus:
            envelope.gpus.extend(gpus)
        # An export runs under a window's lock, which settling the unpins would need.
        has_unpins = descriptors is None and session.add_unpins(envelope)
        session.add_reads(envelope)
        connection = self._connection(session, timeout_s)
        sent = False
        try:
            if method in _PARKING:
                self._waiting.add(connection)
                if self._session is None:
                    connection.interrupt()
            if connection.socket.gettimeout() != timeout_s:
                connection.socket.settimeout(timeout_s)
            connection.send(envelope.SerializeToString())
            sent = True
            if descriptors is not None:
                descriptors += connection.receive_descriptors()
            result = finish(session, connection, _receive(connection))
        except BaseException as error:
            connection.close()
            if pinned is not None or (sent and session.outlives_server):  # An upload's slots too.
                session.abandon(envelope.call, pinned or ())
            if isinstance(error, _NoMapping):
                raise Unavailable(str(error)) from error.__cause__
            if isinstance(error, ConnectionError):
                raise Lost(error, sent=sent) from error
            raise
        finally:
            self._waiting.discard(connection)
        if has_unpins:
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


def _windows(session: Session, items: Sequence[Item]) -> dict[int, Window]:
    """The GPUs that the items are on, by number."""
    assert session.gpus is not None
    windows = {}
    for number in {item.gpu for item in items if item.HasField("gpu")}:
        if (window := session.gpus.reading(number)) is None:
            raise _NoGpu
        windows[number] = window
    return windows


def _map_all(
    session: Session, items: Sequence[Item], windows: dict[int, Window], export: Exporter
) -> dict[int, tuple[int, GpuMapping | None]]:
    """Maps the items on GPUs. Each is watched first, so no failure leaves a page past its pin."""
    placed = {at: item for at, item in enumerate(items) if item.HasField("gpu")}
    mappings = {
        at: (windows[i.gpu].gpu.ordinal, session.gpu_mapping(i, windows[i.gpu]) if i.pin else None)
        for at, i in placed.items()
    }
    for number, window in windows.items():
        window.hold(
            {i.pin: extent(i) for i in placed.values() if i.pin and i.gpu == number}, export
        )
    return mappings


def _download(slots: Sequence[tuple[Region, pb.Slot, Payload]]) -> bool:
    """Has GPUs fill slots. Returns False if CUDA or the system refuses, as for a disk's pages."""
    by_gpu, targets = dict[int, list[Copy]](), list[Array]()
    try:
        for region, slot, payload in slots:
            if (found := payload.on_gpu()) and (nbytes := payload.nbytes):
                mapping = region.shared(slot.offset, slot.offset + nbytes, "write")
                targets.append(mapping.bytes_at(slot.offset, nbytes))  # It keeps the mapping.
                copy = Copy(targets[-1].ctypes.data, found[1], nbytes)
                by_gpu.setdefault(found[0], []).append(copy)
        for ordinal, copies in by_gpu.items():
            download_all(ordinal, copies)
    except (TensordError, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:  # A signal handler raised it.
            raise
        log.debug("tensors come off the GPU through a second copy: %s", error)
        return False
    return True


def _fill_gpus(
    session: Session, slots: Sequence[tuple[pb.Slot, Payload]], export: Exporter
) -> None:
    assert session.gpus is not None
    for number in {slot.gpu for slot, _ in slots}:
        parts = [(slot.offset, payload) for slot, payload in slots if slot.gpu == number]
        extents = [(offset, offset + payload.nbytes) for offset, payload in parts]
        with session.gpus.writing(number, extents, export) as window:
            for offset, payload in parts:
                payload.copy_to_gpu(window.gpu, window.origin + offset)


def _receive(connection: Connection) -> pb.LocalReply:
    with interruptible(connection.interrupt):
        return pb.LocalReply.FromString(connection.receive())
