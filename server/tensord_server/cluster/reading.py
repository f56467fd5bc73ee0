"""Makes the catalog current for a call that reads a cluster set, and leaves other calls alone.

Such a call asks etcd first. So it sees every publish that has returned, on whichever server.
"""

import time
from collections.abc import Callable, Collection

from tensord.errors import Unavailable
from tensord_server.cluster.holdings import Holdings
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.pulls import Pulls
from tensord_server.rpc.calls import Caller
from tensord_server.store.names import check_name, check_prefix, overlap
from tensord_server.store.store import Store

_Find = Callable[[], tuple[set[str], bool]]  # The sets that a call needs, and if a name is absent.


class Reader:
    def __init__(self, store: Store, mirror: Mirror, holdings: Holdings, pulls: Pulls) -> None:
        self._store = store
        self._catalog = store.catalog
        self._mirror = mirror
        self._holdings = holdings
        self._pulls = pulls

    def bring_names(self, names: Collection[str], caller: Caller) -> None:
        """With etcd out of reach, a name that is in no known set is simply absent."""
        catalog = self._catalog
        parents = {name: check_name(name).rpartition("/")[0] for name in names}

        def find() -> tuple[set[str], bool]:
            sets, absent = set(), False
            for name, parent in parents.items():
                prefix = catalog.shared_over(parent)
                if prefix and (catalog.version_at(prefix) or name not in catalog.entries):
                    sets.add(prefix)
                absent = absent or name not in catalog.entries
            return sets, absent

        self._bring(self._sets_now(find), caller)

    def bring_prefix(self, prefix: str, caller: Caller) -> None:
        """Every set that has a name under the prefix."""
        self._bring(self._sets_now(lambda: self._touching(prefix), must_know=True), caller)

    def bring_covering(self, prefix: str, caller: Caller) -> None:
        """The set that the prefix is, or lies in, unless this server's own tensors are there."""
        covering = [shared for shared in self.touching(prefix) if len(shared) <= len(prefix)]
        with self._catalog.lock:
            covering = [shared for shared in covering if not self._catalog.own_name_under(shared)]
        self._bring(covering, caller)

    def touching(self, prefix: str) -> set[str]:
        """The sets that overlap a prefix, as etcd has them now."""
        return self._sets_now(lambda: self._touching(prefix))

    def _sets_now(self, find: _Find, *, must_know: bool = False) -> set[str]:
        with self._catalog.lock:
            sets, absent = find()
        if not sets and not absent:
            return sets
        try:
            self._mirror.sync()
        except Unavailable:
            if sets or must_know:
                raise
        with self._catalog.lock:
            return find()[0]

    def wait(self, name: str, after: int, timeout_s: float | None, caller: Caller) -> int:
        """etcd's word ends a wait on a set. Only one on a name inside it needs the set here."""
        catalog, name, started = self._catalog, check_prefix(name), time.monotonic()
        self.touching(name)
        seen, left_s = after, timeout_s
        while True:
            seen = self._store.waits.wait(name, seen, left_s, caller.is_there)
            with catalog.lock:
                above = catalog.shared_over(name.rpartition("/")[0])
            if above is None:
                return seen
            self._bring({above}, caller)
            with catalog.lock:
                revision = max(catalog.name_revision(name), catalog.set_revision(name))
            if revision > after:
                return revision
            if timeout_s is not None:
                left_s = max(0.0, round(timeout_s - (time.monotonic() - started), 3))

    def _touching(self, prefix: str) -> tuple[set[str], bool]:
        catalog = self._catalog
        exists = prefix in catalog.entries or prefix in catalog.sets or any(catalog.under(prefix))
        return {shared for shared in catalog.shared if overlap(shared, prefix)}, not exists

    def _bring(self, prefixes: Collection[str], caller: Caller) -> None:
        for prefix in prefixes:
            wanted = self._catalog.shared.get(prefix, 0)
            while not self._holdings.shows(prefix, wanted):
                if record := self._mirror.view.sets.get(prefix):
                    self._pulls.finish(record, "read", caller.is_there)
