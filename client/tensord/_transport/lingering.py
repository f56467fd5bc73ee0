"""Keeps a writer that has left its draft alive until the commit. A clean exit waits for that."""

import os
import sys
import threading
from collections.abc import Callable

from tensord._transport.link import Link

_lock = threading.Lock()
_threads: set[threading.Thread] = set()
_has_guard = False


def linger(link: Link, wait: Callable[[], None]) -> None:
    """Runs `wait` on a thread, which closing the link or leaving the process waits for."""
    global _has_guard

    def run() -> None:
        try:
            wait()
        finally:
            link.lingering.discard(thread)
            _threads.discard(thread)

    thread = threading.Thread(target=run, name="tensord-commit", daemon=True)
    with _lock:
        link.lingering.add(thread)
        _threads.add(thread)
        thread.start()
        if not _has_guard:  # Unlike `atexit`, this also runs in the children of multiprocessing.
            threading.Thread(target=_guard_exit, name="tensord-exit", daemon=False).start()
            _has_guard = True


def _guard_exit() -> None:
    threading.main_thread().join()
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if not has_crashed:
        for thread in list(_threads):
            thread.join()


def _after_fork_in_child() -> None:
    global _lock, _has_guard
    _lock, _has_guard = threading.Lock(), False
    _threads.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
