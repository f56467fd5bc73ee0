"""An executor with a thread for each call, kept a moment for the next.

A parked wait keeps its thread, so a pool of fixed size would let waits starve other calls. The
standard pool would also keep its peak number of threads for good, and join them at exit.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_Inbox = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

_IDLE_S = 1.0


class ElasticThreads(Executor):
    def __init__(self, name: str) -> None:
        self._name = name
        self._threads: dict[_Inbox, threading.Thread] = {}
        self._idle: list[_Inbox] = []  # Whoever takes an inbox off this list decides its fate.
        self._reserve: _Inbox | None = None

    def keep_reserve(self) -> None:
        """Starts a spare thread, which runs a job when no other thread can be started."""
        self._reserve = self._start(_serve_for_good)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future: Future[R] = Future()
        try:
            inbox = self._idle.pop()
        except IndexError:
            try:
                inbox = self._start(self._serve)
            except RuntimeError:
                if self._reserve is None:
                    raise
                inbox = self._reserve
        inbox.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the threads once their calls are done. Nothing may be submitted any more."""
        threads = self._threads.copy()
        for inbox in threads:
            inbox.put(None)
        if wait:
            for thread in threads.values():
                thread.join()

    def forget(self) -> None:
        """Forgets all threads, as a forked child must."""
        self._threads.clear()
        self._idle.clear()

    def _start(self, serve: Callable[[_Inbox], None]) -> _Inbox:
        inbox: _Inbox = queue.SimpleQueue()
        thread = threading.Thread(target=serve, args=(inbox,), name=self._name, daemon=True)
        thread.start()
        self._threads[inbox] = thread
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                if not _run(inbox.get(timeout=_IDLE_S)):
                    break
                self._idle.append(inbox)
            except queue.Empty:
                with suppress(ValueError):  # If it has just been taken, a job is on its way.
                    self._idle.remove(inbox)
                    break
        self._threads.pop(inbox, None)


def _serve_for_good(inbox: _Inbox) -> None:
    while _run(inbox.get()):
        pass


def _run(job: tuple[Future[R], Callable[[], R]] | None) -> bool:
    if job is None:
        return False
    future, call = job
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, job  # The error's traceback has this frame, and a cycle would hold arrays.
    return True
