"""Local clients' pins and leases. A session has no timer: it lasts while it has a connection."""

import secrets
import threading
from collections import deque
from collections.abc import Collection, Iterable

from tensord._common.rpcs import Role
from tensord.errors import Unavailable
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.transfer import Section, Target
from tensord_server.store.leases import GONE, Lease
from tensord_server.store.store import Store

_ABANDONED_CALLS = 4096  # How many are remembered, in case they have yet to make their pins.


class Session:
    def __init__(self, owner: Owner, role: Role) -> None:
        self.id = secrets.token_bytes(16)
        self.owner = owner
        self.role = role
        self.connections = 0
        self.dropping = threading.Lock()
        self.pins: dict[int, Pin] = {}  # By the client's number.
        self.abandoned: deque[int] = deque(maxlen=_ABANDONED_CALLS)
        # For each call, the blocks on GPUs that the client is filling.
        self.reserved: dict[object, Collection[Block]] = {}
        self.leases: list[Lease] = []


class Sessions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._sessions: dict[bytes, Session] = {}
        self._frozen = False

    def start(self, owner: Owner, role: Role) -> Session:
        with self._lock:
            return self._enter(Session(owner, role))

    def join(self, session_id: bytes, inherit: Collection[int], owner: Owner) -> Session:
        """Knowing a session's id is proof enough of its role."""
        with self._lock:
            session = self._sessions.get(session_id)
            if session is None:
                raise Unavailable("that session has ended")
            if inherit:
                parent = session
                session = Session(Owner(owner.pid, f"fork of {owner.process}"), parent.role)
                for number in parent.pins.keys() & inherit:
                    pin = parent.pins[number]
                    session.pins[number] = self._store.pool.ledger.duplicate(pin, session.owner)
            return self._enter(session)

    def leave(self, session: Session) -> None:
        with self._lock:
            session.connections -= 1
            if session.connections or self._frozen:
                return
            del self._sessions[session.id]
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
        """When it returns the pins have ended, even if another thread was told of them first."""
        with session.dropping:
            with self._lock:
                held = session.pins
                pins = [held.pop(number) for number in numbers if number in held]
                if calls:
                    session.abandoned.extend(lost := set(calls))
                    pins += [held.pop(n) for n, pin in list(held.items()) if pin.call in lost]
            self._store.unpin(pins)

    def blocks(self, session: Session) -> list[Block]:
        """Those that the session has pinned or reserved."""
        with self._lock:
            reserved = (block for some in list(session.reserved.values()) for block in some)
            return [*(pin.block for pin in session.pins.values()), *reserved]

    def freeze(self) -> None:
        """From now on a closed connection is the server's doing, and its client still reads."""
        with self._lock:
            self._frozen = True

    def keep_reserved(self, session: Session, reserved: Iterable[Target]) -> None:
        """An upload has broken off. If that is the server's doing, its client may still be copying.

        So those blocks are pinned for good, and no call that is still running can be given them.
        """
        if self._frozen:
            holders = (x.holder if isinstance(x, Section) else x for x in reserved)
            labelled = ((holder, "") for holder in holders if isinstance(holder, Holder))
            self._store.pool.ledger.pin_all(labelled, session.owner)

    def _enter(self, session: Session) -> Session:
        session.connections += 1
        self._sessions[session.id] = session
        return session
