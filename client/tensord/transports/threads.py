"""Threads for the blocking calls of asyncio tasks: one for each call, kept a moment for the next.

A parked wait keeps its thread, so a pool of fixed size would let waits starve other calls. The
standard pool would also keep its peak number of threads for good, and join them at exit.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

R = TypeVar("R")
_Job = tuple[Future[Any], Callable[[], Any]]

_IDLE_S = 1.0
# The inboxes of the idle threads. Whoever takes one off the list decides its fate.
_idle: list[queue.SimpleQueue[_Job]] = []
os.register_at_fork(after_in_child=_idle.clear)


def submit(call: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="tensord-aio", daemon=True).start()
    inbox.put((future, call))
    return future


def _serve(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(*inbox.get(timeout=_IDLE_S))
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # It has just been taken, and a job is on its way.
            return
        _idle.append(inbox)


def _run(future: Future[R], call: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback has this frame, and a cycle would hold arrays.
