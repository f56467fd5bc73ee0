"""Ends a call from another thread, which is how an asyncio task cancels the call that it awaits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Lock

_UNINTERRUPTED = nullcontext()


class Cancelled(Exception):
    """The call's asyncio task was cancelled. Nobody waits for this error."""


class Cancellation:
    """Lets another thread end a call, but only where the call merely waits."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._cancelled = False
        self._interrupts: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for interrupt in self._interrupts:
                interrupt()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled("the call was cancelled")

    @contextmanager
    def waiting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Once this is left without an error, `interrupt` has not been called and will not be."""
        with self._lock:
            self._interrupts.append(interrupt)
            if self._cancelled:
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.pop()
                self.check()


cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def interruptible(interrupt: Callable[[], object]) -> AbstractContextManager[None]:
    current = cancellation.get()
    return _UNINTERRUPTED if current is None else current.waiting(interrupt)
