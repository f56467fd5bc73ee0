"""Finds the cluster sets that a call reads, and keeps their newest versions bound while it runs.

Finding them asks etcd, so the call sees every publish that has returned, on whichever server. A
call on the server's own names and sets does not ask.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tensord.errors import TensordError, Timeout, Unavailable
from tensord_server.catalog import Version
from tensord_server.catalog.names import check_name, check_prefix, overlap
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import Replicas
from tensord_server.cluster.sources import Unwanted
from tensord_server.store.resolver import PublishOptions, Resolver, Wanted
from tensord_server.store.store import Store

_DROP_WAIT_S = 2.0


@dataclass(eq=False)
class ClusterResolver(Resolver):
    _store: Store
    _mirror: Mirror
    _replicas: Replicas
    _pulls: Pulls
    _descriptions: Descriptions
    _publisher: Publisher
    _reconciler: Reconciler

    def __post_init__(self) -> None:
        self._catalog = self._store.catalog

    def holding(self, names: Collection[str], is_wanted: Wanted) -> AbstractContextManager[None]:
        return self._reading(self._sets_with(names), is_wanted)

    def holding_under(self, prefix: str, is_wanted: Wanted) -> AbstractContextManager[None]:
        return self._reading(self._sets_touching(prefix, must_know=True), is_wanted)

    def describing(self, names: Collection[str]) -> AbstractContextManager[list[Version]]:
        return self._describing(self._sets_with(names))

    def describing_under(self, prefix: str) -> AbstractContextManager[list[Version]]:
        """Describes the covering set, unless this server has tensors of its own there."""
        must_know = not self._mirror.view.revision
        touching = self._sets_touching(prefix, must_know=must_know) if prefix else ()
        own_name_under = self._catalog.own_name_under
        return self._describing(
            {s for s in touching if len(s) <= len(prefix) and not own_name_under(s)}
        )

    def place_for(self, prefix: str, options: PublishOptions) -> str:
        return self._publisher.place_for(prefix, options)

    def options_of(self, prefix: str) -> PublishOptions | None:
        if not self._catalog.version_at(prefix):
            return None
        if (record := self._mirror.refresh().sets.get(prefix)) is None:
            return None
        ttl_s = max(1.0, record.expires - time.time()) if record.expires else None
        return PublishOptions("", False, {}, ttl_s, None, record.replicas)

    def commit(self, version: Version, options: PublishOptions) -> int:
        return self._publisher.publish(version, options)

    def is_surplus(self, prefix: str) -> bool:
        record = (view := self._mirror.view).sets.get(prefix)
        if record is None or record.version != self._catalog.version_at(prefix):
            return False
        return len(view.replicas(record.version)) > record.replicas

    def drop_surplus(self, prefix: str) -> bool:
        def drop() -> None:
            with suppress(TensordError):
                self._reconciler.drop_replica(prefix)

        # It waits for the set's readers, and one of those may be the request that needs the room.
        thread = threading.Thread(target=drop, name="tensord-eviction", daemon=True)
        thread.start()
        thread.join(_DROP_WAIT_S)
        return not self._catalog.version_at(prefix)

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        for shared in self._sets_touching(prefix, must_know=True):
            # The server's own tensors under a set's prefix go first, and the set stays.
            if not self._catalog.own_name_under(shared):
                if shared != prefix:
                    self._catalog.check_unshared(shared)
                return self._publisher.delete(prefix, if_revision)
        return None

    def _sets_with(self, names: Collection[str]) -> set[str]:
        """Returns the sets that have the names. Without etcd, it goes by those that it knew."""
        catalog = self._catalog
        parents = {name: check_name(name).rpartition("/")[0] for name in names}

        def find() -> set[str]:
            found = ((name, catalog.shared_over(parent)) for name, parent in parents.items())
            return {p for name, p in found if p and (catalog.version_at(p) or name not in catalog)}

        is_own = all(not parent or name in catalog for name, parent in parents.items())
        return self._now(find, is_own=is_own, must_know=not self._mirror.view.revision)

    def _sets_touching(self, prefix: str, *, must_know: bool = False) -> set[str]:
        """Returns the sets that overlap a prefix. With `must_know`, only etcd can say "none"."""
        catalog, prefix = self._catalog, check_prefix(prefix)
        is_own = prefix in catalog or catalog.record(prefix) is not None
        must_know = must_know and not catalog.first_under(prefix)
        return self._now(
            lambda: {s for s in catalog.shared if overlap(s, prefix)},
            is_own=is_own,
            must_know=must_know,
        )

    @contextmanager
    def _reading(self, prefixes: Collection[str], is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Pulls what is not here, for as long as it `is_wanted`.

        In sorted order, because a pull may wait for the calls that have entered its set.
        """
        with ExitStack() as entered:
            for prefix in sorted(prefixes):
                wanted = self._catalog.shared.get(prefix, 0)
                while not self._replicas.enter(prefix, wanted):
                    if record := self._mirror.view.sets.get(prefix):
                        self._pulls.finish(record, "read", is_wanted)
                entered.callback(self._replicas.leave, prefix)
            yield

    @contextmanager
    def _describing(self, prefixes: Collection[str]) -> Iterator[list[Version]]:
        absent: dict[str, Version] = {}
        with ExitStack() as entered:
            for prefix in sorted(prefixes):
                wanted = self._catalog.shared.get(prefix, 0)
                while prefix not in absent:
                    if self._replicas.enter(prefix, wanted):
                        entered.callback(self._replicas.leave, prefix)
                        break
                    if record := self._mirror.view.sets.get(prefix):
                        with suppress(Unwanted):
                            absent[prefix] = self._descriptions.of(record)
            yield list(absent.values())

    def wait(
        self, name: str, after: int, timeout_s: float | None, caller_is_there: Callable[[], bool]
    ) -> int:
        """Waits for etcd's word on a set, and pulls it only for a name inside."""
        catalog, name = self._catalog, check_prefix(name)
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)

        def is_wanted() -> bool:
            if time.monotonic() > deadline:
                raise Timeout(f"the set of {name!r} is still on its way after {timeout_s} s")
            return caller_is_there()

        self._sets_touching(name)
        seen, left_s = after, timeout_s
        while True:
            seen = self._store.waits.wait(name, seen, left_s, caller_is_there)
            if (above := catalog.shared_over(name.rpartition("/")[0])) is None:
                return seen
            with self._reading({above}, is_wanted):
                revision = catalog.latest_revision(name)
            if revision > after:
                return revision
            if timeout_s is not None:
                left_s = max(0.0, round(deadline - time.monotonic(), 3))

    def _now(
        self, find: Callable[[], set[str]], *, is_own: bool, must_know: bool = False
    ) -> set[str]:
        known = find()
        if is_own and not known:
            return known
        try:
            self._mirror.sync()
        except Unavailable:
            if known or must_know:
                raise
        return find()
