"""Keeps Ctrl-C out of gRPC, whose Python code hangs if an exception strikes between two lines.

Only the main thread runs signal handlers. So its calls run on another thread, while it waits on a
bare lock. All that it does here is single calls into C, which an exception cannot split.
"""

import _thread
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from tensord._transport.cancel import Cancellation, cancellation, interruptible

T = TypeVar("T")

_IDLE_S = 1.0

_idle: "list[_Worker]" = []
os.register_at_fork(after_in_child=_idle.clear)


class _Call:
    """A function and its outcome. It runs once, however many threads are given it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function: Callable[[], Any] | None = function
        self.token = Cancellation()
        self.outcome: list[Any] = []
        self.failed = False
        self.running, self.done = threading.Lock(), threading.Lock()
        self.done.acquire()

    def run(self, before_done: Callable[[], object]) -> None:
        with self.running:
            function, self.function = self.function, None
            if function is None:
                before_done()
                return
            try:
                cancellation.set(self.token)
                self.outcome.append(function())
            except BaseException as error:
                self.failed = True
                self.outcome.append(error)
            del function
            before_done()
            self.done.release()


class _Worker:
    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self.is_retiring = False

    def start(self) -> None:
        """Starts the worker. Call it on a bare thread: `Thread.start` is unsafe on the main one."""
        try:
            threading.Thread(target=self._serve, name="tensord-call", daemon=True).start()
        except RuntimeError:
            self._serve()

    def _serve(self) -> None:
        while not (self.is_retiring and self.inbox.empty()):
            try:
                call = self.inbox.get(timeout=_IDLE_S)
            except queue.Empty:
                self.is_retiring = True
                self._leave()
            else:
                self._leave()
                Context().run(call.run, self._offer)
                del call

    def _offer(self) -> None:
        if not self.is_retiring:
            _idle.append(self)

    def _leave(self) -> None:
        with suppress(ValueError):
            _idle.remove(self)


def shielded(function: Callable[[], T]) -> T:
    """Runs a function where no signal handler can strike. If one raises, the call is ended."""
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return function()
    call, pid = _Call(function), os.getpid()
    try:
        for worker in _idle[-1:]:
            worker.inbox.put(call)
            if not worker.is_retiring:
                break
        else:
            (worker := _Worker()).inbox.put(call)
            if not _start(worker.start):
                Context().run(call.run, lambda: None)
        with interruptible(call.token.cancel):
            call.done.acquire()
    except BaseException:
        call.function = None
        if os.getpid() == pid:
            if not _start(call.token.cancel):
                call.token.cancel()
            with call.running:  # It may be reading the caller's arrays.
                call.outcome.clear()
        raise
    if call.failed:
        raise call.outcome.pop()
    result: T = call.outcome.pop()
    return result


def _start(function: Callable[..., object], *arguments: object) -> bool:
    """Starts a bare thread. Returns False if it cannot, as while the interpreter exits."""
    try:
        _thread.start_new_thread(function, arguments)
    except RuntimeError:
        return False
    return True
