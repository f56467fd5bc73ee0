"""Follows a set: each newest version as it comes, through restarts of the server or of etcd."""

from __future__ import annotations

import logging
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any

from typing_extensions import Self

from tensord._convert import values
from tensord._reporter import Reporter
from tensord._requests import Select, build, selection
from tensord._transport.cancel import Cancellation, Cancelled, cancellation, interruptible
from tensord.errors import InvalidArgument, NotFound, Timeout, Unavailable
from tensord.limits import MAX_FOLLOWER_NAME_BYTES
from tensord.results import TensorSet
from tensord.store import Store
from tensord.v1.fleet_service_pb2 import BeginFollowRequest

__all__ = ["Follower", "follow"]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0

log = logging.getLogger("tensord")


def follow(
    store: Store,
    prefix: str,
    *,
    after: int = 0,
    select: Select | None = None,
    framework: str = "numpy",
    copy: bool = False,
    timeout: float | None = None,
    name: str | None = None,
    stale: bool = False,
) -> Follower:
    """Yields each newest version above the revision `after`, as `fetch_all` returns it.

    With `select`, that is only those boxes, which the server then pulls ahead of time.
    Versions that come while the caller is busy are skipped. While the server or etcd is away it
    logs a warning and keeps trying. It raises Timeout if no version comes in `timeout` seconds.

    `Store.followers` lists it under its `name`, by default the host and the process id. With
    `stale`, it begins with the newest version that its server holds, even while etcd is away.
    """
    values.access_for(framework, copy)
    if timeout is not None and not timeout >= 0:
        raise InvalidArgument(f"timeout must be 0 or more seconds, or None, not {timeout}")
    if timeout is not None and timeout > threading.TIMEOUT_MAX:
        timeout = None
    if isinstance(select, Iterable) and not isinstance(
        select, str | bytes
    ):  # It is read each time.
        select = dict(select) if isinstance(select, Mapping) else list(select)
    if select is not None:
        selection(select)  # It refuses a malformed one now, and not at the first version.
    build(BeginFollowRequest, prefix=prefix, revision=after, name=name)  # It checks their types.
    if name is not None and not 1 <= len(name.encode()) <= MAX_FOLLOWER_NAME_BYTES:
        raise InvalidArgument(f"a follower's name has 1 to {MAX_FOLLOWER_NAME_BYTES} bytes")
    return Follower(_Cursor(store, prefix, after, select, framework, copy, name, stale), timeout)


class _Cursor:
    """A follower's position. Its thread holds only this, so the follower can be collected."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        after: int,
        select: Select | None,
        framework: str,
        copy: bool,
        name: str | None,
        stale: bool,
    ) -> None:
        self.store, self.prefix = store, prefix
        self.given = after  # The newest revision that the caller has had.
        self.is_closed = False
        self._select, self._framework, self._copy = select, framework, copy
        self._name, self._may_be_stale = name, stale
        self._begin()

    def _begin(self) -> None:
        self.changed = threading.Condition()
        self.ready: TensorSet | Exception | None = None  # What the thread has for the caller.
        self.is_polled = False
        self._after = self.given
        self._last: TensorSet | None = None
        self._cancellation = Cancellation()
        self._pid = os.getpid()
        name = self._name or f"{socket.gethostname()}:{self._pid}"
        self.reporter = Reporter(self.store._link, self.prefix, name, self.given)  # noqa: SLF001
        if self.is_closed:
            self.reporter.close()

    def here(self) -> Self:
        """A forked child begins anew, since the thread, its locks and its call are the parent's."""
        if self._pid != os.getpid():
            self._begin()
        return self

    def advance(self, timeout_s: float | None) -> TensorSet | None:
        """The next version, or None as soon as another thread has closed the cursor."""
        outer = cancellation.set(self._cancellation)
        try:
            with suppress(Cancelled):
                found = self._retry(timeout_s)
                self._cancellation.check()
                return found
            self._last = None
            return None
        finally:
            cancellation.reset(outer)

    def _retry(self, timeout_s: float | None) -> TensorSet:
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        pause_s = _FIRST_PAUSE_S
        while True:
            left_s = None if timeout_s is None else max(0.0, deadline - time.monotonic())
            try:
                if (found := self._try(left_s)) is not None:
                    return found
            except (Unavailable, Timeout) as error:
                if self.store.closed:
                    raise
                if time.monotonic() >= deadline:
                    cause = f": {error}" if isinstance(error, Unavailable) else ""
                    raise Timeout(f"no new {self.prefix!r} in {timeout_s} s{cause}") from None
                if pause_s == _FIRST_PAUSE_S:
                    log.warning("cannot follow %r just now, and will retry: %s", self.prefix, error)
                with interruptible((woken := threading.Event()).set):
                    woken.wait(min(pause_s, deadline - time.monotonic()))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _try(self, timeout_s: float | None) -> TensorSet | None:
        store, after = self.store, self._after
        if self._may_be_stale:
            revision = after
        else:
            revision = store.wait(self.prefix, after=after, timeout=timeout_s)
        with suppress(NotFound):  # It has been deleted meanwhile.
            found, last = self._fetch()
            self._may_be_stale = False
            if found.revision > after:
                self._after, self._last = found.revision, last
                return found
        self._after, self._may_be_stale = revision, False
        return None

    def _fetch(self) -> tuple[TensorSet, TensorSet | None]:
        """The newest version, and what the next may build on, which the caller cannot change.

        A torch tensor can be written to, and a JAX array donated. So each version has its own:
        a new mapping on the server's host, and elsewhere a copy of a read-only array.
        """
        store, prefix, framework = self.store, self.prefix, self._framework
        is_mutable = framework in ("torch", "jax")
        if self._copy or (is_mutable and store.transport == "local"):
            return store.fetch_all(
                prefix,
                select=self._select,
                framework=framework,
                copy=self._copy,
                stale=self._may_be_stale,
            ), None
        kept_as = "numpy" if is_mutable else framework
        found = store.fetch_all(
            prefix,
            select=self._select,
            since=self._last,
            framework=kept_as,
            stale=self._may_be_stale,
        )
        vars(given := TensorSet(found)).update(vars(found))
        given.attrs, given.revisions = dict(found.attrs), dict(found.revisions)
        if is_mutable:
            made: dict[int, Any] = {}  # Tied keys have one object.
            for key, array in found.items():
                if id(array) not in made:
                    made[id(array)] = values.from_read_only(key, array, framework)
                given[key] = made[id(array)]
            given.form = framework, False
        return given, found

    def run(self) -> None:
        while not self.is_closed:
            try:
                self._offer(self.advance(None))
            except Exception as error:
                self._wait_until_taken()  # Or it would hide a version that is waiting.
                if not self.is_closed:
                    self._offer(error)
                    self._wait_until_taken()
        self._last = self.ready = None

    def _wait_until_taken(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.ready is None or self.is_closed)

    def _offer(self, news: TensorSet | Exception | None) -> None:
        with self.changed:
            skipped, self.ready = self.ready, news
            self.changed.notify_all()
        del skipped  # With no lock held, since it may unmap a whole model.

    def close(self) -> None:
        with self.here().changed:
            self.is_closed, self._last, self.ready = True, None, None
            self.changed.notify_all()
        self._cancellation.cancel()
        self.reporter.close()


class Follower:
    """An iterator of versions. It pins the newest that it has fetched, until it is closed."""

    def __init__(self, cursor: _Cursor, timeout_s: float | None) -> None:
        self._cursor = cursor
        self._timeout_s = timeout_s
        self._close = weakref.finalize(self, cursor.close)
        self._close.atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorSet:
        cursor = self._cursor.here()
        get = self._take if cursor.is_polled or cursor.is_closed else cursor.advance
        if (found := self._give(get(self._timeout_s))) is not None:
            return found
        if cursor.is_closed:
            raise StopIteration
        raise Timeout(f"no new {cursor.prefix!r} in {self._timeout_s} s")

    def poll(self) -> TensorSet | None:
        """The next version if it has arrived, and otherwise None. It never waits.

        From its first call on, a thread fetches each version as soon as there is one.
        """
        if not (cursor := self._cursor.here()).is_polled:
            cursor.is_polled, run = True, cursor.run
            threading.Thread(None, Context().run, "tensord-follow", [run], daemon=True).start()
        return self._give(self._take(0))

    def _give(self, found: TensorSet | None) -> TensorSet | None:
        if found is not None:
            self._cursor.given = found.revision
            self._cursor.reporter.report(found.revision)
        return found

    def _take(self, timeout_s: float | None) -> TensorSet | None:
        cursor = self._cursor
        with cursor.changed:
            cursor.changed.wait_for(lambda: cursor.ready is not None or cursor.is_closed, timeout_s)
            news, cursor.ready = cursor.ready, None
            cursor.changed.notify_all()
        if isinstance(news, Exception):
            raise news
        return news

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
