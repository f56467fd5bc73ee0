"""Parks calls until a name or a prefix changes. A change wakes only the waits that it concerns."""

import math
import threading
import time
from collections.abc import Callable, Hashable

from tensord.errors import InvalidArgument, Timeout, Unavailable
from tensord_server.store.catalog import Catalog
from tensord_server.store.names import check_prefix

MAX_WAITS = 1024  # Each parks a thread.
_CALLER_CHECK_S = 0.25  # How soon a wait ends after its caller has gone.


class Waits:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._parked: set[threading.Event] = set()
        self._closed = False

    def __len__(self) -> int:
        return len(self._parked)

    def wait(
        self, name: str, after: int, timeout_s: float | None, caller_is_there: Callable[[], bool]
    ) -> int:
        name = check_prefix(name)
        if timeout_s is not None and not timeout_s >= 0:
            raise InvalidArgument(f"timeout must be 0 or more seconds, not {timeout_s}")
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        catalog = self._catalog
        event = threading.Event()
        while True:
            with catalog.lock:
                revision = max(catalog.name_revision(name), catalog.set_revision(name))
                if revision > after:
                    return revision
                if time.monotonic() >= deadline:
                    state = f"still at revision {revision}" if revision else "still absent"
                    raise Timeout(f"{name!r} is {state} after a wait of {timeout_s} s")
                keys = self._park(event, name)
            try:
                while not event.wait(min(_CALLER_CHECK_S, deadline - time.monotonic())):
                    if not caller_is_there():
                        raise Unavailable("the caller has gone")
                    if time.monotonic() >= deadline:
                        break
            finally:
                with catalog.lock:
                    self._unpark(event, keys)

    def close(self) -> None:
        """Fails the parked waits, and all later ones."""
        with self._catalog.lock:
            self._closed = True
            for event in self._parked:
                event.set()

    def _park(self, event: threading.Event, name: str) -> set[Hashable]:
        if self._closed:
            raise Unavailable(f"the server stopped during the wait for {name!r}")
        if len(self._parked) >= MAX_WAITS:
            raise Unavailable(f"the server has its limit of {MAX_WAITS} waits; try again later")
        catalog = self._catalog
        entries = (catalog.entries.get(member) for member in (name, *catalog.under(name)))
        keys: set[Hashable] = {name, *(entry.holder for entry in entries if entry)}
        for key in keys:
            catalog.watchers.setdefault(key, set()).add(event)
        self._parked.add(event)
        event.clear()
        return keys

    def _unpark(self, event: threading.Event, keys: set[Hashable]) -> None:
        self._parked.remove(event)
        watchers = self._catalog.watchers
        for key in keys:
            watchers[key].remove(event)
            if not watchers[key]:
                del watchers[key]
