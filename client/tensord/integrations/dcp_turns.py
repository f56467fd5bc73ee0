"""Has the saves of this process commit in the order in which they were called.

`async_save` runs each save on a thread of its own. The save takes its turn on the caller's thread,
before that thread exists, and later waits for the earlier turns with its prefix.
"""

import os
import threading
from typing import Any

# A turn that no thread has taken up by then is that of a save which failed to start.
_START_S = 10.0
_CHECK_S = 0.05

_turns: list["Turn"] = []
_lock = threading.Lock()
os.register_at_fork(after_in_child=_turns.clear)


class Turn:
    """A save's place in line. PyTorch reports no failure, so it also ends with its thread."""

    def __init__(self) -> None:
        self._prefix: str | None = None
        self._thread: threading.Thread | None = None
        self._begun, self._ended = threading.Event(), threading.Event()
        with _lock:
            _turns[:] = [turn for turn in _turns if not turn.is_over()]
            self._earlier = _turns.copy()
            _turns.append(self)

    def begin(self, prefix: str, *, has_own_thread: bool) -> None:
        """Takes the turn up. A save on its caller's thread cannot be overtaken, so none waits."""
        self._prefix, self._thread = prefix, threading.current_thread()
        if not has_own_thread:
            self._ended.set()
        self._begun.set()

    def wait(self) -> None:
        """Returns once the earlier saves with this prefix are over."""
        while self._earlier:
            self._earlier.pop().wait_until_over(self._prefix)

    def wait_until_over(self, prefix: str | None) -> None:
        """Returns once this save is over, or has shown itself to be for another prefix."""
        self.wait_until_begun()
        while self._prefix == prefix and not self.is_over():
            self._ended.wait(_CHECK_S)

    def wait_until_begun(self) -> None:
        if not self._begun.wait(_START_S):
            self.end()

    def end(self) -> None:
        self._ended.set()
        self._begun.set()

    def is_over(self) -> bool:
        thread = self._thread
        is_gone = thread is threading.current_thread() or (thread and not thread.is_alive())
        return self._ended.is_set() or bool(is_gone)


class Handover:
    """Passes one writer's turns from `async_save` to the thread that it starts, one at a time."""

    def __init__(self) -> None:
        self._offered: list[tuple[threading.Thread, Turn]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        for _, turn in self._offered:  # The save goes to another process.
            turn.end()
        return Handover, ()

    def offer(self) -> None:
        self._wait_until_taken()
        self._offered[:] = [(threading.current_thread(), Turn())]

    def take(self, prefix: str) -> Turn:
        """The turn that was offered to this thread, or else a new one."""
        thread = threading.current_thread()
        if any(caller is thread for caller, _ in self._offered):
            self._wait_until_taken()
            self._offered.clear()
        with _lock:
            offered = self._offered.pop()[1] if self._offered else None
        # With a stager of the user's own, `async_save` calls no writer before this thread does.
        is_async = bool(offered) or thread.name.startswith("AsyncCheckpoint")
        (turn := offered or Turn()).begin(prefix, has_own_thread=is_async)
        return turn

    def _wait_until_taken(self) -> None:
        for _, turn in self._offered.copy():
            turn.wait_until_begun()
