"""A client's hold on a server's memory: its mappings, its pins, and the connection that keeps them.

Every array on shared memory refers to its session, and so does the transport until it is closed.
The session's own connection, its anchor, closes when the last of them goes. No call runs on it, so
a call that is interrupted can drop its connection without dropping the pins.

An array's death only notes its pin, since that can happen anywhere. The notes go ahead of the next
request, or from a thread of the session's after a moment, and are forgotten once answered.
A pin on a card is noted only once this process's queued work there is over.
"""

import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from tensord import dtypes
from tensord.dtypes import Array
from tensord.errors import TensordError, from_reason
from tensord.frames import Connection
from tensord.mapping import Mapping, map_file
from tensord.transports.base import CONNECT_TIMEOUT_S, array_on
from tensord.transports.cards import Cards, Extent, Lease, Window
from tensord.transports.recent import Recent
from tensord.v1 import local_pb2 as pb
from tensord.v1.tensor_pb2 import Reason
from tensord.v1.tensor_service_pb2 import Item

_FLUSH_DELAY_S = 0.05
_WATCH_S = 0.5
_MAX_NOTES = 50_000  # In one request.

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


class _Heir(NamedTuple):
    """The session that a parent makes for its child, with copies of its pins."""

    anchor: Connection
    id: bytes
    pins: list[int]


class _Watch(weakref.ref[Array]):
    """Notices an array's death, at a fifth of the cost of `weakref.finalize`."""

    __slots__ = ("pin", "session")
    pin: int
    session: "Session"


_watches: dict[int, _Watch] = {}  # They keep their sessions alive.


def _array_died(watch: _Watch) -> None:
    del _watches[id(watch)]
    watch.session._drop(watch.pin)


class _CardWatch(weakref.ref[Lease]):
    """Keeps the session, and so the pin, until the lease's pages are unmapped."""

    __slots__ = ("extent", "pin", "session", "window")
    extent: Extent
    pin: int
    session: "Session"
    window: Window


_card_watches: dict[int, _CardWatch] = {}


def _lease_died(watch: _CardWatch) -> None:
    if id(watch) in _card_watches:  # Those that a child inherits are its parent's business.
        watch.session._ended[watch.pin] = watch
        watch.session._wake_flusher()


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
        self._on_loss = weakref.WeakMethod(on_loss)
        self._anchor, joined, self._descriptors = open_connection(
            path, instance, pb.Join(token=token, stamps=True), timeout_s
        )
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        weakref.finalize(self, _close_descriptors, self._descriptors).atexit = False
        if len(self._descriptors) != len(joined.regions) + 1:
            raise OSError("the shared memory did not arrive; raise `ulimit -n`")
        self.recent = Recent(self._descriptors[-1], self._anchor)
        os.close(self._descriptors.pop())
        self.id = joined.session
        self._spans = [region.nbytes for region in joined.regions]
        self._shared: dict[tuple[int, str], Mapping] = {}
        for region in range(len(self._spans)):
            self.mapping(region, "read")
        self.cards = Cards(joined.cards) if joined.cards else None
        self._ended: dict[int, _CardWatch] = {}  # By pin.
        self._settling = threading.Lock()
        self._live: set[int] = set()
        self._dead: set[int] = set()
        self._abandoned: set[int] = set()
        self._kept: set[int] = set()  # Never to be dropped: a child relies on these very pins.
        self._heir: _Heir | None = None
        self._woken = False
        with _fork_lock:
            _sessions.add(self)
            self._start_flushing()

    def mapping(self, region: int, access: str) -> Mapping:
        """The whole region, to "read" or to "write". It is kept, since page tables are dear."""
        if (mapping := self._shared.get((region, access))) is None:
            mapping = map_file(self._descriptors[region], 0, self._spans[region], access)
            self._shared[region, access] = mapping
        return mapping

    def array(self, item: Item, access: str) -> Array:
        """The array of a pinned item, whose pin ends when the array and its views have died."""
        if access == "private":
            low, high = extent(item)
            buffer, shift = map_file(self._descriptors[item.region], low, high, access)
        else:
            buffer, shift = self.mapping(item.region, access)
        # NumPy makes every view refer to this array, because its own base is not an array.
        array = array_on(item, buffer, item.offset + shift, item.nbytes)
        watch = _Watch(array, _array_died)
        watch.session, watch.pin = self, item.pin
        with _fork_lock:
            _watches[id(watch)] = watch
            self._live.add(watch.pin)
        return array

    def lease(self, item: Item, window: Window) -> Lease:
        """The bytes of a pinned item. The lease's end ends the window's hold, and then the pin."""
        lease = Lease(window, extent(item))
        watch = _CardWatch(lease, _lease_died)
        watch.session, watch.pin, watch.window, watch.extent = self, item.pin, window, extent(item)
        with _fork_lock:
            _card_watches[id(watch)] = watch
        return lease

    def note(self, request: pb.LocalRequest) -> bool:
        """Adds the pending notes to a request. If there are any, call `answered` afterwards."""
        abandoned = list(self._abandoned)
        if self._ended:
            self._settle()
            abandoned = [] if self._ended else abandoned  # Their pages may still be mapped.
        if not self._dead and not abandoned:
            return False
        request.unpin.extend(list(self._dead)[:_MAX_NOTES])
        request.abandon.extend(abandoned)
        return True

    def answered(self, request: pb.LocalRequest) -> None:
        self._dead.difference_update(request.unpin[:])
        self._abandoned.difference_update(request.abandon[:])

    def abandon(self, call: int, items: Iterable[Item]) -> None:
        """Drops the pins of a call whose values, those read so far, will never reach the user."""
        pins = {item.pin for item in items}
        for watch in list(_card_watches.values()):
            if watch.session is self and watch.pin in pins:
                self._ended[watch.pin] = watch
        self._abandoned.add(call)
        self._wake.put(True)

    def _drop(self, pin: int) -> None:
        self._live.discard(pin)
        if pin not in self._kept:
            self._dead.add(pin)
            self._wake_flusher()

    def _wake_flusher(self) -> None:
        if not self._woken:
            self._woken = True
            self._wake.put(True)

    def _settle(self) -> None:
        """Unmaps the pages of the leases that have ended, and only then notes their pins."""
        with self._settling:
            for window in {watch.window for watch in self._ended.copy().values()}:
                ended = [w for w in self._ended.copy().values() if w.window is window]
                if window.let_go({watch.pin: watch.extent for watch in ended}):
                    for watch in ended:
                        self._dead.add(watch.pin)
                        _card_watches.pop(id(watch), None)
                        del self._ended[watch.pin]

    def _start_flushing(self) -> None:
        wake = self._wake
        session = weakref.ref(self, lambda _: wake.put(False))
        threading.Thread(
            target=_flush, args=(session, wake), name="tensord-unpin", daemon=True
        ).start()

    def _send_notes(self) -> None:
        self._woken = False
        while self.note(request := pb.LocalRequest()):
            with suppress(OSError):  # A server that has gone keeps no pins.
                self._anchor.send(request.SerializeToString())
                self._anchor.receive()
            self.answered(request)

    def _check_server(self) -> None:
        """An idle client must not keep a dead server's memory."""
        if not self._anchor.is_open() and (on_loss := self._on_loss()) is not None:
            on_loss()

    def _prepare_heir(self) -> None:
        if live := list(self._live):
            try:
                join = pb.Join(session=self.id, inherit=live)
                connection, joined, _ = open_connection(self.path, "", join, CONNECT_TIMEOUT_S)
                self._heir = _Heir(connection, joined.session, live)
            except (OSError, TensordError):
                # The child keeps this session open instead, and neither side drops these pins.
                self._kept.update(live)

    def _become_heir(self) -> None:
        """In the child. Only inherited arrays use this session from here on."""
        self._wake = queue.SimpleQueue()
        self._dead, self._abandoned, self._ended = set(), set(), {}
        self._woken = False
        if self._heir is not None:
            (self._anchor, self.id, pins), self._heir, self._kept = self._heir, None, set()
            for pin in set(pins) - self._live:  # Their arrays died as the heir was being made.
                self._drop(pin)
            self._start_flushing()


def _flush(session: "weakref.ref[Session]", wake: "queue.SimpleQueue[bool]") -> None:
    while True:
        with suppress(queue.Empty):
            if not wake.get(timeout=_WATCH_S):
                return
            time.sleep(_FLUSH_DELAY_S)  # Most notes leave with a request in this time.
        if (alive := session()) is not None:
            alive._send_notes()
            alive._check_server()
        del alive


def extent(item: Item) -> tuple[int, int]:
    """The bytes of the region that an item's elements span."""
    spans = [(dim - 1) * stride for dim, stride in zip(item.shape, item.strides, strict=False)]
    if not spans:
        return item.offset, item.offset + max(item.nbytes, 1)
    last = item.offset + sum(span for span in spans if span > 0)
    itemsize = dtypes.from_code(item.dtype).itemsize
    return item.offset + sum(span for span in spans if span < 0), last + itemsize


def _close_descriptors(descriptors: list[int]) -> None:
    for fd in descriptors:
        os.close(fd)


def _before_fork() -> None:
    _fork_lock.acquire()
    for session in list(_sessions):
        session._prepare_heir()


def _after_fork_in_parent() -> None:
    for session in list(_sessions):
        if session._heir is not None:
            session._heir.anchor.close()
            session._heir = None
    _fork_lock.release()


def _after_fork_in_child() -> None:
    global _fork_lock
    _fork_lock = threading.RLock()
    sessions = list(_sessions)
    _card_watches.clear()
    needed = {s._heir.anchor if s._heir else s._anchor for s in sessions if s._heir or s._live}
    for connection in set(_connections) - needed:
        connection.close()
    for session in sessions:
        session._become_heir()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
