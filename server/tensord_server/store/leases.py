"""Leases: what a client has on the server for as long as it lives, whichever lane it uses.

A lease lasts while something holds it, and for its seconds after that. A call that uses it holds
it, and so do a local session and a parked call, each of which ends with the client's process.
"""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensord.errors import Conflict, InvalidArgument, Stopping, Unavailable
from tensord.limits import MAX_LEASE_S, MAX_LEASES
from tensord_server.memory.holders import Owner
from tensord_server.periodic import Periodic

T = TypeVar("T")

CALLER_CHECK_S = 0.1  # How soon a parked call notices that its caller has gone.
MAX_PARKED = 2 * MAX_LEASES  # A writer may hold its lease, and wait for the commit.
GONE = "its process has died, or has lost its connection"
REPEATED, STOPPING = "it has come again", "the server is stopping"
UNGRANTED = "its first call failed"
_DEFAULT_S = 60.0
_CHECKS_PER_S = 500  # Of all parked calls together.
_ID_BYTES = 16
_SWEEP_S = 0.25


@dataclass(slots=True, eq=False)
class Lease:
    id: bytes
    owner: Owner
    seconds: float
    deadline: float = 0.0
    holds: int = 1
    serial: int = 0
    is_watched: bool = False  # The server learns of its client's death.
    subject: Any = None
    on_end: Callable[[str], None] = lambda cause: None
    ended: threading.Event = field(default_factory=threading.Event)


class Leases:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[bytes, Lease] = {}
        self._parked = 0
        self._closed = False
        self._sweeper = Periodic("check of leases", self._sweep, _SWEEP_S)

    def with_subjects(self, kind: type[T]) -> list[tuple[Lease, T]]:
        with self._lock:
            return [(x, x.subject) for x in self._leases.values() if isinstance(x.subject, kind)]

    def subject_of(self, id: bytes) -> object:
        lease = self._leases.get(id)
        return lease and lease.subject

    @contextmanager
    def granting(self, id: bytes, seconds: float | None, owner: Owner) -> Iterator[Lease]:
        """Gives a new lease to `attach` a subject to, and ends it if the block fails."""
        lease = Lease(_checked_id(id or secrets.token_bytes(_ID_BYTES)), owner, _checked(seconds))
        self.end(lease.id, REPEATED)
        with self._lock:
            self._check_open()
            if len(self._leases) >= MAX_LEASES or lease.id in self._leases:
                raise Unavailable(
                    f"the server has its limit of {MAX_LEASES} writers, open versions, "
                    "batches and followers; close some, or try again later"
                )
            self._leases[lease.id] = lease
        try:
            yield lease
        except BaseException:
            self.revoke(lease, UNGRANTED)
            raise
        self.let_go(lease)

    def attach(self, lease: Lease, subject: object, on_end: Callable[[str], None]) -> None:
        """Gives a lease its subject. `on_end` is called once, with the cause and no lock held."""
        with self._lock:
            if not lease.ended.is_set():
                lease.subject, lease.on_end = subject, on_end
                return
        on_end(GONE)

    @contextmanager
    def using(self, id: bytes, kind: type[T]) -> Iterator[tuple[Lease, T]]:
        """Holds a lease whose subject is of that kind. It may still be ended meanwhile."""
        with self._lock:
            self._check_open()
            lease = self._leases.get(_checked_id(id))
            if lease is None or not isinstance(lease.subject, kind):
                raise Conflict(
                    "the lease of this draft or open version has ended: it was closed, it ran "
                    "out, the connection was lost, or the server has restarted. A draft whose "
                    "writers had all finished may have been committed"
                )
            lease.holds += 1
        try:
            yield lease, lease.subject
        finally:
            self.let_go(lease)

    def watch(self, lease: Lease) -> None:
        """Holds a lease for something that ends with its client, and will `revoke` it then."""
        with self._lock:
            lease.holds += 1
            lease.seconds, lease.is_watched = 0.0, True

    def let_go(self, lease: Lease) -> None:
        with self._lock:
            lease.holds -= 1
            lease.deadline = time.monotonic() + lease.seconds
            is_over = not (lease.holds or lease.seconds)
        if is_over:
            self.revoke(lease, GONE)

    def renew(
        self, id: bytes, seconds: float, serial: int, hold_while: Callable[[], bool] | None
    ) -> None:
        seconds = _checked(seconds)
        with self.using(id, object) as (lease, _):
            with self._lock:
                if serial >= lease.serial:
                    lease.seconds, lease.serial = seconds, serial
                lease.is_watched |= hold_while is not None
            if hold_while is not None:
                self.park(lease.ended, hold_while)

    def park(
        self,
        event: threading.Event,
        is_wanted: Callable[[], bool],
        deadline: float = math.inf,
        check_s: float = CALLER_CHECK_S,
    ) -> None:
        """Waits for an event while the caller does. The more calls wait, the rarer each looks."""
        with self._lock:
            if self._parked >= MAX_PARKED:
                raise Unavailable(
                    f"the server has its limit of {MAX_PARKED} calls that wait on leases"
                )
            self._parked += 1
        try:
            while is_wanted() and (left_s := deadline - time.monotonic()) > 0:
                if event.wait(min(left_s, max(check_s, self._parked / _CHECKS_PER_S))):
                    return
        finally:
            with self._lock:
                self._parked -= 1

    def end(self, id: bytes, cause: str) -> None:
        if (lease := self._leases.get(id)) is not None:
            self.revoke(lease, cause)

    def close(self) -> None:
        """Ends all leases, and refuses later ones."""
        with self._lock:
            self._closed = True
            leases = list(self._leases.values())
        self._sweeper.stop()
        for lease in leases:
            self.revoke(lease, STOPPING)

    def _check_open(self) -> None:
        if self._closed:
            raise Stopping("the server is stopping")

    def revoke(self, lease: Lease, cause: str) -> None:
        with self._lock:
            if lease.ended.is_set():
                return
            del self._leases[lease.id]
            lease.ended.set()
        lease.on_end(cause)

    def _sweep(self) -> None:
        with self._lock:
            now = time.monotonic()
            due = [x for x in self._leases.values() if not x.holds and x.deadline <= now]
        for lease in due:
            self.revoke(lease, f"it made no call for {lease.seconds:g} s")


def _checked_id(id: bytes) -> bytes:
    if len(id) != _ID_BYTES:
        raise InvalidArgument(f"a lease's id has {_ID_BYTES} bytes, not {len(id)}")
    return id


def _checked(seconds: float | None) -> float:
    if seconds is not None and not 0 <= seconds <= MAX_LEASE_S:
        raise InvalidArgument(f"a lease lasts 0 to {MAX_LEASE_S} seconds, not {seconds}")
    return _DEFAULT_S if seconds is None else seconds
