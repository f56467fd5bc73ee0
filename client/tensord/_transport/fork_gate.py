"""Keeps this process's gRPC calls out of the way of a fork.

If another thread is in a gRPC call at the moment of a fork, gRPC's own handler hangs the child
before `fork` has even returned there. So a fork holds new calls back and lets those under way
finish. Calls that park would never finish: they are ended, and their callers send them again.
"""

# These two take a lock before a fork, and a server in this process needs it to finish our calls.
# Loaded by now, they take it after the gate has closed.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_DRAIN_S = 60.0  # Twice what it takes a call to notice a vanished server.


class Displaced(Exception):
    """A fork ended the wait. Send it again."""


@dataclass(slots=True, eq=False)
class Passage:
    """A gRPC call under way, which a fork must wait for or displace."""

    thread: int
    interrupt: Callable[[], object] | None = None

    def give_way(self, interrupt: Callable[[], object]) -> None:
        """Lets a fork end the call."""
        with _gate.changed:
            self.interrupt = interrupt
            if _gate.forks:
                self.displace()

    def displace(self) -> None:
        if self.interrupt is not None:
            self.interrupt()


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.passages: set[Passage] = set()
        self.forks: set[int] = set()  # The threads that are forking.

    def close(self) -> None:
        thread = threading.get_ident()  # A signal handler may fork in the middle of a call.
        with self.changed:
            self.forks.add(thread)
            for passage in self.passages:
                passage.displace()
            self.changed.wait_for(lambda: all(p.thread == thread for p in self.passages), _DRAIN_S)

    def open(self) -> None:
        with self.changed:
            self.forks.discard(threading.get_ident())
            self.changed.notify_all()


_gate = _Gate()


@contextmanager
def no_fork() -> Iterator[Passage]:
    gate, passage = _gate, Passage(threading.get_ident())
    try:
        with gate.changed:
            gate.changed.wait_for(lambda: not gate.forks)
            gate.passages.add(passage)
        yield passage
    finally:
        with gate.changed:
            gate.passages.discard(passage)
            if gate.forks:
                gate.changed.notify_all()


def _renew() -> None:
    global _gate
    _gate = _Gate()


os.register_at_fork(after_in_child=_renew)


@functools.cache
def guard_forks() -> None:
    """Call it once a channel exists.

    gRPC registers its fork handler with its first channel, and that handler pauses the threads
    which calls need to finish. The handler registered last runs first, so ours must come later.
    """
    os.register_at_fork(before=lambda: _gate.close(), after_in_parent=lambda: _gate.open())
