"""Parks calls until a name or a prefix changes. A change wakes only the waits that it concerns."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensord.errors import InvalidArgument, Stopping, Timeout, Unavailable
from tensord_server.catalog import Catalog, Change
from tensord_server.catalog.names import check_prefix, overlap, prefixes
from tensord_server.memory.holders import Holder
from tensord_server.periodic import Periodic

MAX_WAITS = 1024  # Each parks a thread.
_CALLER_CHECK_S = 0.5  # How soon a wait ends after its caller has gone.


@dataclass(slots=True, eq=False)
class _Wait:
    name: str
    caller_is_there: Callable[[], bool]
    changed: threading.Event = field(default_factory=threading.Event)
    bound_at: int = 0  # The revision of the last change that concerned it, if that bound a name.


class Waits:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._by_name: dict[str, set[_Wait]] = {}
        # The holders that a write through some other name would change for that wait.
        self._aliased: dict[_Wait, Collection[Holder]] = {}
        self._count = 0
        self._closed = False
        catalog.follow(self._on_change)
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
        with self._parked(_Wait(name, caller_is_there)) as wait:
            while (revision := self._look(wait)) <= after:
                if self._closed:
                    raise Stopping(f"the server stopped during the wait for {name!r}")
                if time.monotonic() >= deadline:
                    state = f"still at revision {revision}" if revision else "still absent"
                    raise Timeout(f"{name!r} is {state} after a wait of {timeout_s} s")
                wait.changed.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
                if not caller_is_there():
                    raise Unavailable("the caller has gone")
                if (revision := wait.bound_at) > after:  # This spares a look at every leaf.
                    with self._catalog.transaction():  # Which ends once all followers have heard.
                        break
            return revision

    def close(self) -> None:
        """Fails the parked waits, and all later ones."""
        self._closed = True
        for wait in self._all():
            wait.changed.set()
        self._sweeper.stop()

    def _look(self, wait: _Wait) -> int:
        """Returns the name's revision. The next change that concerns it sets `changed`."""
        catalog, name = self._catalog, wait.name
        with catalog.transaction():
            wait.changed.clear()
            names, itself = catalog.under(name), catalog.find(name)
            aliased = names.aliased()
            if itself and itself.holder:
                aliased |= {itself.holder}
            with self._lock:
                self._aliased.pop(wait, None)
                if aliased:
                    self._aliased[wait] = aliased
            announced = (at for prefix, at in catalog.shared.items() if overlap(prefix, name))
            return max(catalog.set_revision(name, names), catalog.name_revision(name), *announced)

    def _on_change(self, change: Change) -> None:
        if not self._count:
            return
        with self._lock:
            names = {above for name in change.names for above in prefixes(name)}
            if change.prefixes:
                names.update(filter(change.concerns, self._by_name))
            woken = [wait for name in names for wait in self._by_name.get(name, ())]
            if change.written is not None:
                woken += (wait for wait, on in self._aliased.items() if change.written in on)
        bound = set(prefixes(change.names[0])) if change.added and not change.prefixes else set()
        for wait in woken:
            wait.bound_at = change.revision if wait.name in bound else 0
            wait.changed.set()

    def _all(self) -> list[_Wait]:
        with self._lock:
            return [wait for waits in self._by_name.values() for wait in waits]

    def _wake_the_deserted(self) -> None:
        """Wakes the waits whose callers have gone, so that no parked thread need poll."""
        for wait in self._all():
            if not wait.caller_is_there():
                wait.changed.set()

    @contextmanager
    def _parked(self, wait: _Wait) -> Iterator[_Wait]:
        with self._lock:
            if self._count >= MAX_WAITS:
                raise Unavailable(f"the server has its limit of {MAX_WAITS} waits; try again later")
            self._by_name.setdefault(wait.name, set()).add(wait)
            self._count += 1
        try:
            yield wait
        finally:
            with self._lock:
                self._count -= 1
                self._aliased.pop(wait, None)
                self._by_name[wait.name].remove(wait)
                if not self._by_name[wait.name]:
                    del self._by_name[wait.name]
