"""Parks calls until a name or a prefix changes. A change wakes only the waits that it concerns."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from tensord.errors import InvalidArgument, Timeout, Unavailable
from tensord_server.periodic import Periodic
from tensord_server.store.catalog import Catalog
from tensord_server.store.names import check_prefix, overlap

MAX_WAITS = 1024  # Each parks a thread.
_CALLER_CHECK_S = 0.5  # How soon a wait ends after its caller has gone.


class _Watch:
    """What all the waits on one name share, so that a change costs one look at its members."""

    def __init__(self, catalog: Catalog, name: str) -> None:
        self.callers: list[Callable[[], bool]] = []  # Each says whether its caller is there.
        self.changed = threading.Event()
        self.changed.set()
        self._catalog = catalog
        self._name = name
        self._revision = 0
        self._keys: set[Hashable] = set()

    def revision(self, after: int) -> int:
        """The name's revision. Unless it is above `after`, the next change sets `changed`."""
        if self.changed.is_set():
            catalog, name = self._catalog, self._name
            announced = (at for prefix, at in catalog.shared.items() if overlap(prefix, name))
            self._revision = max([catalog.latest_revision(name), *announced])
            if self._revision > after and len(self.callers) == 1:
                return self._revision
            self.stop()
            self.changed = threading.Event()
            entries = (catalog.entries.get(member) for member in (name, *catalog.under(name)))
            self._keys = {name, *(entry.holder for entry in entries if entry)}
            for key in self._keys:
                catalog.watchers.setdefault(key, set()).add(self.changed)
        return self._revision

    def stop(self) -> None:
        watchers = self._catalog.watchers
        for key in self._keys:
            watchers[key].remove(self.changed)
            if not watchers[key]:
                del watchers[key]


class Waits:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._watches: dict[str, _Watch] = {}
        self._count = 0
        self._closed = False
        self._sweeper = Periodic("check of waits", self._wake_the_deserted, _CALLER_CHECK_S)

    def __len__(self) -> int:
        return self._count

    def wait(
        self, name: str, after: int, timeout_s: float | None, caller_is_there: Callable[[], bool]
    ) -> int:
        name = check_prefix(name)
        if timeout_s is not None and not timeout_s >= 0:
            raise InvalidArgument(f"timeout must be 0 or more seconds, not {timeout_s}")
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        with self._watching(name, caller_is_there) as watch:
            while True:
                with self._catalog.lock:
                    revision, changed = watch.revision(after), watch.changed
                    if revision > after:
                        return revision
                    if self._closed:
                        raise Unavailable(f"the server stopped during the wait for {name!r}")
                if time.monotonic() >= deadline:
                    state = f"still at revision {revision}" if revision else "still absent"
                    raise Timeout(f"{name!r} is {state} after a wait of {timeout_s} s")
                changed.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
                if not caller_is_there():
                    raise Unavailable("the caller has gone")

    def close(self) -> None:
        """Fails the parked waits, and all later ones."""
        with self._catalog.lock:
            self._closed = True
            for watch in self._watches.values():
                watch.changed.set()
        self._sweeper.stop()

    def _wake_the_deserted(self) -> None:
        """One thread looks after them all, so that a parked wait's own thread never wakes."""
        for watch in self._watches.copy().values():
            if not all(is_there() for is_there in watch.callers.copy()):
                with self._catalog.lock:
                    watch.changed.set()

    @contextmanager
    def _watching(self, name: str, caller_is_there: Callable[[], bool]) -> Iterator[_Watch]:
        with self._catalog.lock:
            if self._count >= MAX_WAITS:
                raise Unavailable(f"the server has its limit of {MAX_WAITS} waits; try again later")
            watch = self._watches.setdefault(name, _Watch(self._catalog, name))
            watch.callers.append(caller_is_there)
            self._count += 1
        try:
            yield watch
        finally:
            with self._catalog.lock:
                self._count -= 1
                watch.callers.remove(caller_is_there)
                if not watch.callers:
                    self._watches.pop(name).stop()
