"""Finds the cluster sets that a call reads, and keeps their newest versions bound while it runs.

Finding them asks etcd, so the call sees every publish that has returned, on whichever server. A
call on the server's own names and sets does not ask.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensord.errors import Timeout, Unavailable
from tensord_server.cluster.descriptions import Description, Descriptions
from tensord_server.cluster.holdings import Holdings
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.sources import Unwanted
from tensord_server.store.names import check_name, check_prefix, overlap
from tensord_server.store.store import Store


class Reader:
    def __init__(
        self,
        store: Store,
        mirror: Mirror,
        holdings: Holdings,
        pulls: Pulls,
        descriptions: Descriptions,
    ) -> None:
        self._descriptions = descriptions
        self._store = store
        self._catalog = store.catalog
        self._mirror = mirror
        self._holdings = holdings
        self._pulls = pulls

    def sets_with(self, names: Collection[str]) -> set[str]:
        """With etcd out of reach, a name that is in no known set is absent, if any were known."""
        catalog = self._catalog
        parents = {name: check_name(name).rpartition("/")[0] for name in names}

        def find() -> set[str]:
            found = ((name, catalog.shared_over(parent)) for name, parent in parents.items())
            return {
                p
                for name, p in found
                if p and (catalog.version_at(p) or name not in catalog.entries)
            }

        is_own = all(name in catalog.entries or not parent for name, parent in parents.items())
        return self._now(find, is_own=is_own, must_know=not self._mirror.view.revision)

    def sets_touching(self, prefix: str, *, must_know: bool = False) -> set[str]:
        """With `must_know`, a prefix that has nothing here needs etcd's word to be absent."""
        catalog, prefix = self._catalog, check_prefix(prefix)
        with catalog.lock:
            is_own = prefix in catalog.entries or prefix in catalog.sets
            must_know = must_know and not any(catalog.under(prefix))
        return self._now(
            lambda: {s for s in catalog.shared if overlap(s, prefix)},
            is_own=is_own,
            must_know=must_know,
        )

    def set_to_list(self, prefix: str) -> set[str]:
        """The set that the prefix is, or lies in, unless this server's own tensors are there."""
        must_know = not self._mirror.view.revision
        touching = self.sets_touching(prefix, must_know=must_know) if prefix else ()
        with self._catalog.lock:
            return {
                s for s in touching if len(s) <= len(prefix) and not self._catalog.own_name_under(s)
            }

    @contextmanager
    def reading(self, prefixes: Collection[str], is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Pulls what is not here, for as long as it `is_wanted`.

        In sorted order, because a pull may wait for the calls that have entered its set.
        """
        with ExitStack() as entered:
            for prefix in sorted(prefixes):
                wanted = self._catalog.shared.get(prefix, 0)
                while not self._holdings.enter(prefix, wanted):
                    if record := self._mirror.view.sets.get(prefix):
                        self._pulls.finish(record, "read", is_wanted)
                entered.callback(self._holdings.leave, prefix)
            yield

    @contextmanager
    def describing(self, prefixes: Collection[str]) -> Iterator[list[Description]]:
        """As `reading`, but of the sets that are not here it gives the meta, and pulls nothing."""
        absent: dict[str, Description] = {}
        with ExitStack() as entered:
            for prefix in sorted(prefixes):
                wanted = self._catalog.shared.get(prefix, 0)
                while prefix not in absent:
                    if self._holdings.enter(prefix, wanted):
                        entered.callback(self._holdings.leave, prefix)
                        break
                    if record := self._mirror.view.sets.get(prefix):
                        with suppress(Unwanted):
                            absent[prefix] = self._descriptions.of(record)
            yield list(absent.values())

    def wait(
        self, name: str, after: int, timeout_s: float | None, caller_is_there: Callable[[], bool]
    ) -> int:
        """etcd's word ends a wait on a set. Only one on a name inside it needs the set here."""
        catalog, name = self._catalog, check_prefix(name)
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)

        def is_wanted() -> bool:
            if time.monotonic() > deadline:
                raise Timeout(f"the set of {name!r} is still on its way after {timeout_s} s")
            return caller_is_there()

        self.sets_touching(name)
        seen, left_s = after, timeout_s
        while True:
            seen = self._store.waits.wait(name, seen, left_s, caller_is_there)
            with catalog.lock:
                above = catalog.shared_over(name.rpartition("/")[0])
            if above is None:
                return seen
            with self.reading({above}, is_wanted), catalog.lock:
                revision = catalog.latest_revision(name)
            if revision > after:
                return revision
            if timeout_s is not None:
                left_s = max(0.0, round(deadline - time.monotonic(), 3))

    def _now(
        self, find: Callable[[], set[str]], *, is_own: bool, must_know: bool = False
    ) -> set[str]:
        with self._catalog.lock:
            known = find()
        if is_own and not known:
            return known
        try:
            self._mirror.sync()
        except Unavailable:
            if known or must_know:
                raise
        with self._catalog.lock:
            return find()
