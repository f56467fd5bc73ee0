"""A client's hold on a server's memory: its mappings, its pins, and the connection that keeps them.

Every array on shared memory refers to its session, and so does the transport until it is closed.
The session's own connection closes when the last of them goes. No call runs on it, so
a call that is interrupted can drop its connection without dropping the pins.

An array's death only queues its pin, and runs no Python code: it can happen anywhere, and Ctrl-C
would be lost there. The unpins go ahead of the next request, or from the session's thread after
a moment, and are forgotten once answered. Each step on the way is safe to repeat. A pin on a GPU
is queued only once this process's queued work there is over.

A fork asks nothing of the server. The child starts out on its parent's pins, and gets copies of
them in the background. Until it closes a pipe to say so, or ends, the parent drops none of them.

If the server has a memory folder, the next one still has the pins. The session then serves no more
calls, but it joins that server to end them as its arrays die.
"""

import logging
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord._common.index_layout import IS_ORDERED
from tensord._common.items import array_on
from tensord._common.mapping import Mapping, map_file
from tensord._common.rpcs import PROTOCOL, RELEASES_BYTES, check_protocol
from tensord._gpu.windows import GpuMapping, Gpus, Window
from tensord._shared.index import SharedIndex
from tensord._shared.regions import Extent, Region, discard_writes
from tensord.errors import TensordError, from_reason
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_pb2 import Reason
from tensord.v1.tensor_service_pb2 import Item

_FLUSH_DELAY_S = 0.05
_WATCH_S = 0.5
_MAX_UNPINS = 50_000  # In one request.

log = logging.getLogger("tensord")

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
# Held across a fork, and while the sets above or a session's arrays grow.
_fork_lock = threading.RLock()


def open_connection(
    path: str, instance: str, join: pb.Join, timeout_s: float | None
) -> tuple[Connection, pb.Joined, list[int]]:
    """Connects and joins. A server other than `instance`, if one is given, is told nothing."""
    with _fork_lock:
        connection = Connection(socket.socket(socket.AF_UNIX))
        _connections.add(connection)
    try:
        connection.socket.settimeout(timeout_s)
        connection.socket.connect(path)
        greeting = pb.Greeting.FromString(connection.receive())
        if instance and greeting.instance != instance:
            raise ConnectionRefusedError(f"another server listens on {path}")
        if not join.session:
            check_protocol(client=PROTOCOL, server=greeting.protocol)
        connection.send(join.SerializeToString())
        descriptors = connection.receive_descriptors()
        joined = pb.Joined.FromString(read_reply(connection).body)
        connection.socket.settimeout(None)
    except BaseException:
        connection.close()
        raise
    return connection, joined, descriptors


def read_reply(connection: Connection) -> pb.LocalReply:
    reply = pb.LocalReply.FromString(connection.receive())
    if reply.HasField("error"):
        raise server_error(reply)
    return reply


def server_error(reply: pb.LocalReply) -> TensordError:
    known = reply.error.reason in Reason.values()
    reason = Reason.Name(reply.error.reason).removeprefix("REASON_") if known else ""
    return from_reason(reason, reply.error.message)


class _Watch(weakref.ref[Any]):
    """Notices the death of an array or a GPU mapping, and keeps its session until then."""

    __slots__ = ("bell", "extent", "pin", "session", "where")
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    bell: weakref.ref[Any]
    extent: Extent
    pin: int
    session: "Session"
    where: Window | Mapping | None  # What must let go of the extent before the pin ends.


_watches: set[_Watch] = set()


class _Child:
    """A fork that relies on these pins for as long as it keeps the pipe open."""

    def __init__(self, pins: Iterable[int]) -> None:
        self.pins = frozenset(pins)
        self.parents_end: Connection | None
        self.childs_end: Connection | None
        try:
            self.parents_end, self.childs_end = map(Connection, socket.socketpair())
        except OSError:  # With no descriptor to spare, the pins last as long as the session.
            self.parents_end = self.childs_end = None

    def has_let_go(self) -> bool:
        return self.parents_end is not None and not self.parents_end.is_open()


class Session:
    def __init__(
        self,
        path: str,
        instance: str,
        token: str | None,
        timeout_s: float,
        on_loss: Callable[[], None],
    ) -> None:
        """`on_loss`, a method whose object it does not keep, is called if the server goes."""
        self.path = path
        self._instance = instance
        self._on_loss = weakref.WeakMethod(on_loss)
        join = pb.Join(token=token, index=IS_ORDERED, protocol=PROTOCOL)
        self._connection, joined, descriptors = open_connection(path, instance, join, timeout_s)
        try:
            has_index = joined.HasField("index_region")
            if len(descriptors) != len(joined.regions) + (not joined.is_limited) + has_index:
                raise OSError("the shared memory did not arrive; raise `ulimit -n`")
            self.gpus: Gpus | None = None
            if not joined.is_limited:
                # With a memory folder this mapping holds the session's lock, so it is always made.
                counter = map_file(descriptors[len(joined.regions)], 0, RELEASES_BYTES, "read")
                self._releases = counter.bytes_at(0, RELEASES_BYTES).data.cast("Q")
                self.gpus = Gpus(joined.gpus, self._releases) if joined.gpus else None
            self.regions = [Region.adopt(descriptors.pop(0), r.nbytes) for r in joined.regions]
            self.index: SharedIndex | None = None
            with suppress(OSError):  # With too few addresses for it, every read asks the server.
                if has_index:
                    region = self.regions[joined.index_region]
                    self.index = SharedIndex(  # A memory folder's tmpfs may be full.
                        descriptors[-1], region, self._connection, may_fault=joined.outlives_server
                    )
                    self.index.epoch = joined.index_epoch
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self.id = joined.session
        self.outlives_server = joined.outlives_server
        self._asked_at = joined.index_epoch
        self._tells_reads = True
        self._wake: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._settling = threading.RLock()
        self._live: set[int] = set()
        self._ended: set[_Watch] = set()
        self._dead: set[int] = set()
        self._abandoned: set[int] = set()
        self._children: set[_Child] = set()
        self._forking: _Child | None = None
        self._borrowed: list[Connection | None] = []  # The pipes of those whose pins it relies on.
        with _fork_lock:
            _sessions.add(self)
            self._start_flushing()

    def arrays(self, items: Sequence[Item], access: str) -> list[Array]:
        """The arrays of pinned items. Each pin ends when its array and the views have died."""
        private: dict[int, Mapping] = {}
        if access == "private":
            for number in {item.region for item in items}:
                own = [at for at, item in enumerate(items) if item.region == number]
                mappings = self.regions[number].private([extent(items[at]) for at in own])
                private.update(zip(own, mappings, strict=True))
        if access == "fill":
            private = {at: self.regions[i.region].filling(*extent(i)) for at, i in enumerate(items)}
        placed = []
        for at, item in enumerate(items):  # All are mapped first, since that may fail.
            span = extent(item)
            mapping = private[at] if private else self.regions[item.region].shared(*span, access)
            # NumPy makes every view refer to this array, because its own base is not an array.
            array = array_on(item, mapping.buffer, item.offset + mapping.shift, item.nbytes)
            placed.append((array, item.pin, span, mapping if access == "private" else None))
        with _fork_lock:
            for watched in placed:
                self._watch(*watched)
                self._live.add(watched[1])
        return [watched[0] for watched in placed]

    def copy(self, item: Item) -> Array:
        """The value of a pinned item, with no mapping. Its pin ends."""
        low, high = extent(item)
        memory = self.regions[item.region].read(low, high)
        self._dead.add(item.pin)
        self._wake.put(True)
        return array_on(item, memory, item.offset - low, item.nbytes)

    def _watch(self, value: object, pin: int, span: Extent, where: Window | Mapping | None) -> None:
        watch = _Watch(value, self._ended.add)
        watch.bell = weakref.ref(value, self._wake.put)
        watch.session, watch.pin, watch.extent, watch.where = self, pin, span, where
        _watches.add(watch)

    def gpu_mapping(self, item: Item, window: Window) -> GpuMapping:
        """Returns a pinned item's bytes on a GPU. Their death unmaps them, and ends the pin."""
        mapping = GpuMapping(window, extent(item))
        with _fork_lock:
            self._watch(mapping, item.pin, extent(item), window)
        return mapping

    def add_unpins(self, request: pb.LocalRequest) -> bool:
        """Adds the pending unpins to a request. If there are any, call `answered` afterwards."""
        abandoned = list(self._abandoned)
        if self._ended and not self._settle():
            abandoned = []  # Their pages may still be mapped.
        if not self._dead and not abandoned:
            return False
        dead = self._dead.copy()
        for child in self._children.copy():
            if child.has_let_go():
                self._children.discard(child)
            else:
                dead -= child.pins
        request.unpin.extend(list(dead)[:_MAX_UNPINS])
        if abandoned:
            request.abandon.extend(abandoned)
        return bool(dead or abandoned)

    def add_reads(self, request: pb.LocalRequest) -> bool:
        """Adds the reads that made no call. They are told once, and lost if the request is."""
        return self.index is not None and self.index.report(request)

    def answered(self, request: pb.LocalRequest) -> None:
        self._dead.difference_update(request.unpin[:])
        if self._abandoned:
            self._abandoned.difference_update(request.abandon[:])

    def abandon(self, call: int, items: Iterable[Item]) -> None:
        """Drops the pins of a call whose values, those read so far, will never reach the user."""
        if pins := {item.pin for item in items if item.HasField("gpu")}:
            self._ended.update(w for w in _watches.copy() if w.session is self and w.pin in pins)
        self._abandoned.add(call)
        self._wake.put(True)

    def _settle(self) -> bool:
        """Queues the pins of what has died, once its pages are let go. Says if all could be."""
        with self._settling:
            on_gpus: dict[Window, list[_Watch]] = {}
            for watch in self._ended.copy():
                if watch not in _watches:  # It was abandoned before it died, or is a parent's.
                    self._ended.discard(watch)
                elif isinstance(watch.where, Window):
                    on_gpus.setdefault(watch.where, []).append(watch)
                else:
                    if watch.where is not None:
                        discard_writes(watch.where, watch.extent)
                    self._drop(watch)
            is_done = True
            for window, watches in on_gpus.items():
                if window.let_go({watch.pin: watch.extent for watch in watches}):
                    for watch in watches:
                        self._drop(watch)
                else:
                    is_done = False
            return is_done

    def _drop(self, watch: _Watch) -> None:
        self._live.discard(watch.pin)
        self._dead.add(watch.pin)
        _watches.discard(watch)
        self._ended.discard(watch)

    def _start_flushing(self) -> None:
        arguments = weakref.ref(self, self._wake.put), self._wake
        threading.Thread(target=_flush, args=arguments, name="tensord-unpin", daemon=True).start()

    def look_after(self) -> None:
        """Sends pending unpins and reads, and notices a lost server. Its own thread calls it."""
        if self._borrowed and not self._inherit():
            return
        # An idle client must not keep a dead server's memory.
        if not self._connection.is_open() and (on_loss := self._on_loss()) is not None:
            on_loss()
        while self.add_unpins(request := pb.LocalRequest()) and self._send_unpins(request):
            self.answered(request)
        if self._tells_reads and self.add_reads(request := pb.LocalRequest()):
            self._send_unpins(request)
        if self._tells_reads and self.index and self.index.servers_epoch != self._asked_at:
            self._ask_to_read(self.index)
        self._children -= {child for child in self._children.copy() if child.has_let_go()}
        if self.gpus is not None:
            self.gpus.drop_stale_imports()

    def _ask_to_read(self, index: SharedIndex) -> None:
        """The server's tokens have changed."""
        self._asked_at = index.servers_epoch
        with suppress(OSError, TensordError):
            self._connection.send(b"")
            if read_reply(self._connection).may_read_all:
                index.epoch = self._asked_at

    def _send_unpins(self, request: pb.LocalRequest) -> bool:
        """Sends a request on the session's connection. False: it must wait for the next server."""
        try:
            if self.outlives_server and not self._connection.is_open():
                self._connection = self._rejoin(pb.Join(session=self.id))[0]
            self._connection.send(request.SerializeToString())
            self._connection.receive()
        except TensordError:  # That server knows nothing of them.
            self.outlives_server = False
        except OSError:
            return not self.outlives_server
        return True

    def _rejoin(self, join: pb.Join) -> tuple[Connection, pb.Joined]:
        instance = "" if self.outlives_server else self._instance
        return open_connection(self.path, instance, join, None)[:2]

    def _inherit(self) -> bool:
        """Moves a forked child from its parent's pins to copies of them."""
        self._settle()
        if (live := list(self._live)) and (self.outlives_server or self._connection.is_open()):
            try:
                connection, joined = self._rejoin(pb.Join(session=self.id, inherit=live))
            except (OSError, TensordError):
                return False
        else:  # Nothing is left to keep, and the parent's connection is not this process's to use.
            connection, joined = _closed_connection(), pb.Joined()
            self.outlives_server = False
        with _fork_lock:
            self._connection.close()
            self._connection, self.id, self._borrowed = connection, joined.session, []
        return True

    @property
    def inherited_connection(self) -> Connection | None:
        """The connection that a child must keep open during a fork, if it inherits arrays."""
        return self._connection if self._forking else None

    def before_fork(self) -> None:
        if self._live:
            self._forking = _Child(self._live.copy())
            self._children.add(self._forking)

    def after_fork_in_parent(self) -> None:
        if self._forking is not None:
            self._forking.childs_end = None
            self._forking = None

    def after_fork_in_child(self) -> None:
        """Reduces a child's copy of the session to keeping its inherited arrays valid."""
        self._settling = threading.RLock()
        self._dead, self._abandoned, self._children, self.gpus = set(), set(), set(), None
        self._tells_reads = False  # They are the parent's.
        if self._forking is not None:
            self._borrowed.append(self._forking.childs_end)
            self._forking = None
            self._start_flushing()
            self._wake.put(True)
        else:
            self._borrowed = []


def _closed_connection() -> Connection:
    connection = Connection(socket.socket(socket.AF_UNIX))
    connection.close()
    return connection


def _flush(session: "weakref.ref[Session]", wake: "queue.SimpleQueue[object]") -> None:
    while session() is not None:
        with suppress(queue.Empty):
            wake.get(timeout=_WATCH_S)
            time.sleep(_FLUSH_DELAY_S)  # Most unpins leave with a request in this time.
            while True:
                wake.get_nowait()
        if (alive := session()) is not None:
            try:
                alive.look_after()
            except Exception:
                log.exception("the upkeep of the pins failed, and will run again")
        del alive


def extent(item: Item) -> tuple[int, int]:
    """The bytes of the region that an item's elements span."""
    if not item.strides:
        return item.offset, item.offset + (item.nbytes or 1)
    spans = [(dim - 1) * stride for dim, stride in zip(item.shape, item.strides, strict=True)]
    last = item.offset + sum(span for span in spans if span > 0)
    itemsize = dtypes.from_code(item.dtype).itemsize
    return item.offset + sum(span for span in spans if span < 0), last + itemsize


def _before_fork() -> None:
    for session in list(_sessions):
        session.before_fork()


def _after_fork_in_parent() -> None:
    for session in list(_sessions):
        session.after_fork_in_parent()


def _after_fork_in_child() -> None:
    sessions = list(_sessions)
    _watches.difference_update([watch for watch in _watches if isinstance(watch.where, Window)])
    for connection in set(_connections) - {session.inherited_connection for session in sessions}:
        connection.close()
    for session in sessions:
        session.after_fork_in_child()


# The lock's own methods are hooks by themselves, since Ctrl-C could skip a line of a Python one.
# Hooks run before a fork in the reverse of this order, and after it in this order.
os.register_at_fork(after_in_child=_fork_lock._at_fork_reinit)  # type: ignore[attr-defined]  # noqa: SLF001
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
os.register_at_fork(before=_fork_lock.acquire, after_in_parent=_fork_lock.release)
