"""The client's side of a lease, which stands for a writer, an open version or a batch.

On the local lane the session keeps it. On gRPC a thread keeps a call parked on it. Either way it
has no timer while this process lives, and ends when the process dies.
"""

import _thread
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import TypeVar

from tensord._transport.link import Link
from tensord.errors import TensordError
from tensord.v1 import version_service_pb2 as pb

T = TypeVar("T")

_FIRST_S = 10.0  # Until the parked call has arrived.


class Lease:
    """A lease, which ends with `end`, with its client, or soon after it has been dropped."""

    def __init__(self, link: Link) -> None:
        self.id = secrets.token_bytes(16)
        self._link = link
        self._pid = os.getpid()
        self._dropped = weakref.finalize(self, _end_later, link, self.id, self._pid)
        self._dropped.atexit = False
        link.before_close[self] = Lease.end

    def obtain(self, ask: Callable[[pb.LeaseRequest], T], grant: Callable[[T], pb.Lease]) -> T:
        """Makes the call that grants it. `grant` finds the lease in the reply."""
        try:
            reply = ask(pb.LeaseRequest(id=self.id, seconds=_FIRST_S))
            if not grant(reply).is_held:
                terms = self._link, self.id
                threading.Thread(
                    target=_hold, args=terms, name="tensord-lease", daemon=True
                ).start()
        except BaseException as error:
            self.end(cause_of(error))
            raise
        return reply

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the lease's holder."""
        return os.getpid() != self._pid

    def forget(self) -> None:
        """Notes that the server has ended the lease, or has never granted it."""
        self._dropped.detach()

    def end(self, cause: str = "its client was closed") -> None:
        """Ends the lease, and never fails. A forked child leaves its parent's lease alone."""
        if self._dropped.detach() and not self.is_inherited:
            Context().run(_end, self._link, self.id, cause)  # A cancelled task must send it too.


def cause_of(error: BaseException) -> str:
    text = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
    return text[:300].encode(errors="replace").decode()


def _hold(link: Link, id: bytes) -> None:
    with suppress(TensordError):  # The lease's next use says so.
        link.call("RenewLease", pb.RenewLeaseRequest(lease=id, seconds=0, hold=True))


def _end(link: Link, id: bytes, cause: str) -> None:
    with suppress(TensordError):  # A server that is out of reach ends it by itself.
        link.call("EndLease", pb.EndLeaseRequest(lease=id, cause=cause))


def _end_later(link: Link, id: bytes, pid: int) -> None:
    """The collector may run this anywhere, even under a lock that a call needs."""
    if os.getpid() == pid:
        with suppress(RuntimeError):
            _thread.start_new_thread(_end, (link, id, "its draft was dropped unfinished"))
