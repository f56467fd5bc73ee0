"""Keeps a `View` of etcd current with a watch, and lets a call make sure that it is.

While etcd is out of reach, calls fail at once and only the watch's thread tries again.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from tensord.errors import Unavailable
from tensord_server.cluster.etcd import Compacted, Etcd, Put, Refused, Stored
from tensord_server.cluster.view import CLOCK, View

RETRY_S = 0.25
_NOT_YET = "this server has yet to reach etcd"
_WATCH_LAG_S = 0.05  # A watch that is further behind than this is passed by with a fresh read.

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, etcd: Etcd, on_change: Callable[[View, View], None]) -> None:
        """Has `on_change` get the old view and the new, ahead of the calls that wait for it."""
        self.view = View()
        self.failure = _NOT_YET  # Empty while it can.
        self.resumed_at = 0  # The clock when etcd was last found anew, perhaps after a restore.
        self.resumptions = 0  # How often that has been.
        self._etcd = etcd
        self._on_change = on_change
        self._changed = threading.Condition()
        self._reading = threading.RLock()
        self._synced_at = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensord-watch", daemon=True)

    def start(self) -> None:
        self._reconnect()
        self._thread.start()

    def stop(self) -> None:
        """Ends the watch, and closes the connection to etcd."""
        self._stopped.set()
        self.failure = "this server is stopping"
        self._etcd.close()
        if self._thread.is_alive():
            self._thread.join()

    def sync(self) -> View:
        """Gives the view every publish and delete that has returned by now, on any server."""
        asked_at = time.monotonic()
        self.check()
        with self._reading, self.reaching():
            if self._synced_at <= asked_at:  # Calls that wait together share one read.
                started_at = time.monotonic()
                known = self.view.changed.get(CLOCK, 0)
                clock = self._etcd.revision_of(CLOCK)
                if clock < known or self.catch_up(clock).changed.get(CLOCK, 0) < clock:
                    self._read()  # etcd's history is no longer the one that the view has.
                self._synced_at = started_at
            self._expire()
        return self.view

    def refresh(self) -> View:
        """Reads all keys anew, and returns the view."""
        self.check()
        with self._reading, self.reaching():
            self._read()
            self._expire()
        return self.view

    def clock_puts(self, view: View, clock: int, issued: int) -> list[Put]:
        """Returns the writes that raise the clock and issue a revision.

        The first commit since etcd was found anew notes a gap, because a restore may have lost
        versions in it. A server that holds one then knows that nobody has deleted it.
        """
        is_first = view.last_revision == self.resumed_at
        puts = [Put(CLOCK, str(clock))]
        if is_first or issued != clock:
            puts.append(view.gaps_after(clock if is_first else None, issued))
        return puts

    def catch_up(self, revision: int) -> View:
        """Returns a view at this revision, of a change to a watched key, or later."""
        with self._changed:
            if self._changed.wait_for(lambda: self.view.revision >= revision, _WATCH_LAG_S):
                return self.view
        return self.refresh()

    def knowing(self, addresses: Iterable[str]) -> View:
        """Returns a view that has these servers, if they have joined by now."""
        return self.view if self.view.servers.keys() >= set(addresses) else self.refresh()

    def check(self) -> None:
        if failure := self.failure:
            raise Unavailable(failure)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Wraps calls to etcd, so that one that fails spares later ones the wait."""
        self.check()
        try:
            yield
        except Refused:
            raise
        except Unavailable as error:
            self.distrust(str(error))
            raise

    def distrust(self, cause: str) -> None:
        """Has calls fail until the view has been read anew."""
        if not self.failure:
            log.warning("%s", cause)
            self.failure = cause
            self._etcd.end_watch()

    def _read(self, *, is_anew: bool = False) -> None:
        """Reads all keys. A revision that has fallen means that etcd was wiped or restored."""
        known, clock = self.view.revision, self.view.last_revision
        revision, keys = self._etcd.read_all()
        view = View().after(keys, revision)
        with self._changed:
            if is_anew or revision < known or view.last_revision < clock:
                self.resumed_at = view.last_revision
                self.resumptions += 1
            is_overtaken = known <= revision < self.view.revision  # By the watch, meanwhile.
            if not is_overtaken and view != self.view:
                self._set(view)
        if revision < known:
            self._etcd.end_watch()

    def _expire(self) -> None:
        """Ends the sets whose time is up, if etcd has yet to."""
        if overdue := self.view.overdue():
            for record in overdue:
                self._etcd.revoke(record.lease)
            self._read()

    def _apply(self, changes: list[Stored]) -> None:
        with self._changed:
            if news := [change for change in changes if change.revision > self.view.revision]:
                self._set(self.view.after(news, news[-1].revision))

    def _set(self, view: View) -> None:
        before, self.view = self.view, view
        self._on_change(before, view)
        self._changed.notify_all()

    def _reconnect(self) -> bool:
        try:
            with self._reading:
                self._read(is_anew=True)
        except Unavailable as error:
            if self.failure in ("", _NOT_YET):
                log.warning("%s; until it is back, this server serves only its own tensors", error)
            self.failure = str(error)
            return False
        if self.failure and not self._stopped.is_set():
            log.info("etcd is in reach")
            self.failure = ""
        return True

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                if not self.failure or self._reconnect():
                    self._follow()
            except Exception:
                log.exception("the watch on etcd failed")
                self.failure = "the watch on etcd failed; see the server's log"
            if self.failure:
                self._stopped.wait(RETRY_S)

    def _follow(self) -> None:
        """Applies changes until the watch ends, and reconnects if it has failed."""
        try:
            for changes in self._etcd.watch(self.view.revision):
                if self.failure:  # It came while the watch was opening, and so did not end it.
                    return
                self._apply(changes)
            with suppress(Unavailable):
                self.sync()
            return
        except Compacted:
            log.info("etcd has compacted what this server missed; reading it all again")
        except Unavailable as error:
            log.debug("%s", error)
        if not self._stopped.is_set() and self._reconnect():
            self._stopped.wait(RETRY_S)
