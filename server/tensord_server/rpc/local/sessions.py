"""Local clients' pins and leases. A session has no timer: it lasts while it has a connection.

One that an earlier server began, on a memory folder, is an orphan. It lasts while its client keeps
its lock, and the client may come back to end its pins, but can do nothing else with it.
"""

import secrets
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tensord.errors import OutOfMemory, Unavailable
from tensord_server.crash_points import reach
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.transfer import Section, Target
from tensord_server.persistence.memory_dir import MemoryDir
from tensord_server.persistence.memory_dir.pins import CALLS, Client
from tensord_server.rpc import clients
from tensord_server.store.leases import GONE, Lease
from tensord_server.store.store import Store

_ABANDONED_CALLS = 4096  # How many are remembered, in case they have yet to make their pins.


class Session:
    def __init__(self, owner: Owner, key: bytes, parent: "Session | None" = None) -> None:
        """`key` is its token's digest."""
        self.id = secrets.token_bytes(16)
        self.lock: int = parent.lock if parent else secrets.randbits(62)
        self.is_orphan: bool = parent is not None and parent.is_orphan
        self.owner = owner
        self.key = key
        self.has_descriptors: bool = parent is not None and parent.has_descriptors
        self.may_map_writable: bool = parent is not None and parent.may_map_writable
        self.traffic = clients.Client(owner, "local")
        self.connections = 0
        self.dropping = threading.Lock()
        self.pins: dict[int, Pin] = {}  # By the client's number.
        self.abandoned: deque[int] = deque(maxlen=_ABANDONED_CALLS)
        # For each call, the blocks on GPUs that the client is filling.
        self.reserved: dict[object, Collection[Block]] = {}
        self.leases: list[Lease] = []

    @property
    def client(self) -> Client:
        return Client(self.id, self.lock, self.owner.pid)


class Sessions:
    def __init__(
        self, store: Store, memory_dir: MemoryDir | None, connected: set[clients.Client]
    ) -> None:
        self._connected = connected
        self.listed = memory_dir.pins if memory_dir else None
        self._store = store
        self._lock = threading.Lock()
        self._sessions: dict[bytes, Session] = {}
        self._frozen = False
        self._orphans: list[Session] = []
        while memory_dir and memory_dir.orphans:
            client, pins = (orphan := memory_dir.orphans.pop()).client, orphan.pins
            session = Session(Owner(client.pid, ""), b"")
            session.id, session.lock, session.pins = client.session, client.lock, pins
            session.is_orphan = True
            self._orphans.append(session)
            self._sessions[session.id] = session

    def end_deserted(self) -> None:
        """Ends the orphans whose clients have gone, or have dropped their last arrays."""
        for session in self._orphans.copy():
            if self.listed and not self.listed.is_alive(session.lock):
                with session.dropping:
                    with self._lock:
                        if self._frozen:
                            return
                        self._orphans.remove(session)
                        del self._sessions[session.id]
                        pins, session.pins = list(session.pins.values()), {}
                    self._store.unpin(pins)

    def start(self, owner: Owner, key: bytes) -> Session:
        with self._lock:
            session = self._enter(Session(owner, key))
            self._connected.add(session.traffic)
            return session

    def join(self, session_id: bytes, inherit: Collection[int], owner: Owner) -> Session:
        """Knowing a session's id is proof enough of its token."""
        with self._lock:
            session = self._sessions.get(session_id)
            if session is None:
                raise Unavailable("that session has ended")
            if inherit:
                parent = session
                session = Session(Owner(owner.pid, f"fork of {owner.process}"), parent.key, parent)
                for number in parent.pins.keys() & inherit:
                    pin = parent.pins[number]
                    session.pins[number] = self._store.pool.ledger.duplicate(pin, session.owner)
                try:
                    self.list_pins(session, 0, list(session.pins.items()))
                except OutOfMemory:  # The child goes on relying on its parent.
                    self._store.pool.ledger.unpin(list(session.pins.values()))
                    raise
                self._orphans += [session] * session.is_orphan
            return self._enter(session)

    def list_pins(self, session: Session, call: int, pins: Sequence[tuple[int, Pin]]) -> None:
        """Has them outlive this server, if its memory does. It may raise OutOfMemory."""
        if self.listed is not None:
            self.listed.list_pins(session.client, call, pins)

    @contextmanager
    def reserving(self, session: Session, call: int, targets: Sequence[Target]) -> Iterator[None]:
        """Records for a `with` block that the client fills the targets, or raises OutOfMemory.

        If the upload breaks off and that is the server's doing, the client may still be copying. So
        those blocks are pinned for good, and no call that is still running can be given them.
        """
        listed, cells = self.listed, []
        if listed is not None:
            blocks = (holder.block for holder in _holders(targets))
            cells = listed.list_reservation(session.client, call, blocks)
            reach("feed.reserved")
        try:
            yield
        except BaseException:
            if self._frozen:
                self._store.pool.ledger.pin_all(((h, "") for h in _holders(targets)), session.owner)
                cells = []
            raise
        finally:
            if listed is not None:
                reach("feed.filled")
                listed.erase(cells)

    def leave(self, session: Session) -> None:
        with self._lock:
            session.connections -= 1
            if session.connections or self._frozen or session.is_orphan:
                return
            del self._sessions[session.id]
            self._connected.discard(session.traffic)
        for lease in session.leases:
            self._store.leases.revoke(lease, GONE)
        self._store.unpin(list(session.pins.values()))

    def watch(self, session: Session, lease: Lease) -> None:
        self._store.leases.watch(lease)
        with self._lock:
            session.leases = [*(one for one in session.leases if not one.ended.is_set()), lease]

    def keep(self, session: Session, call: int, pins: Collection[Pin]) -> None:
        """Takes over the pins of a reply that is about to be sent."""
        numbered = {}
        for pin in pins:
            pin.call, numbered[pin.id] = call, pin
        with self._lock:
            if not (session.abandoned and call in session.abandoned):
                return session.pins.update(numbered)
        return self._store.unpin(pins)

    def drop(self, session: Session, numbers: Collection[int], calls: Collection[int]) -> None:
        """Ends pins, and returns once they have ended, even if another thread had them first."""
        with session.dropping:
            with self._lock:
                held = session.pins
                pins = [held.pop(number) for number in numbers if number in held]
                if calls:
                    session.abandoned.extend(lost := set(calls))
                    lost = {call % CALLS for call in lost} if session.is_orphan else lost
                    pins += [held.pop(n) for n, pin in list(held.items()) if pin.call in lost]
            self._store.unpin(pins)

    def blocks(self, session: Session) -> list[Block]:
        """Returns the blocks that the session has pinned or reserved."""
        with self._lock:
            reserved = (block for some in list(session.reserved.values()) for block in some)
            return [*(pin.block for pin in session.pins.values()), *reserved]

    def freeze(self) -> None:
        """Keeps all sessions from now on: the server is stopping, and their clients still read."""
        with self._lock:
            self._frozen = True

    def _enter(self, session: Session) -> Session:
        session.connections += 1
        self._sessions[session.id] = session
        return session


def _holders(targets: Sequence[Target]) -> Iterator[Holder]:
    found = (target.holder if isinstance(target, Section) else target for target in targets)
    return (holder for holder in found if isinstance(holder, Holder))
