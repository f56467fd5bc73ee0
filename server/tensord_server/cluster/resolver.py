"""Finds the cluster sets that a call reads, and keeps their newest versions bound while it runs.

Finding them asks etcd, so the call sees every publish that has returned, on whichever server. A
call on the server's own names and sets does not ask.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from tensord._common.parallel import run_all
from tensord.errors import InvalidArgument, NotFound, TensordError, Timeout, Unavailable
from tensord.results import VersionInfo
from tensord_server.catalog import Entry, Version
from tensord_server.catalog.names import check_name, check_prefix, covers, overlap, span
from tensord_server.cluster.absent import OpenVersion, PartReader
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.history import History, at_revision, options_of
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.sources import Unwanted
from tensord_server.cluster.spares import Spares
from tensord_server.cluster.view import Record
from tensord_server.defaults import SHARDS
from tensord_server.memory.pool import Scope
from tensord_server.sets.reads import member, selected
from tensord_server.store.resolver import (
    Absent,
    Index,
    Parts,
    PublishOptions,
    Pulled,
    Resolver,
    Spare,
    Wanted,
)
from tensord_server.store.store import Store

_DESCRIBED_AT_ONCE = 16


@dataclass(eq=False)
class ClusterResolver(Resolver):
    _store: Store
    _mirror: Mirror
    _marks: Marks
    _copies: Copies
    _pulls: Pulls
    _parts: PartReader
    _publisher: Publisher
    _commits: Commits
    _history: History
    _spares: Spares

    def __post_init__(self) -> None:
        self._catalog, self._replicas = self._store.catalog, self._copies.replicas

    def holding(self, names: Collection[str], is_wanted: Wanted) -> AbstractContextManager[None]:
        return self._reading(self._sets_with(names), is_wanted)

    def holding_under(self, prefix: str, is_wanted: Wanted) -> AbstractContextManager[None]:
        return self._reading(self._sets_touching(prefix, must_know=True), is_wanted)

    def holding_parts(
        self, scope: Scope, names: Collection[str], index_of: Callable[[str], Index]
    ) -> Pulled:
        pulled: dict[str, tuple[Entry, Index]] = {}
        for prefix in sorted(self._sets_with(names)):
            inside = [name for name in dict.fromkeys(names) if name.startswith(f"{prefix}/")]
            while record := self._unless_followed(prefix):
                with suppress(Unwanted):
                    meta = self._parts.meta(record)
                    if name := next((x for x in inside if meta.members.get(x) is None), None):
                        raise NotFound(f"no tensor is named {name!r}; list {prefix!r} to see them")
                    parts = [(name[len(prefix) + 1 :], index_of(name)) for name in inside]
                    version, rests = scope.enter(
                        self._parts.reading(record, meta, parts, scope.is_wanted)
                    )
                    pulled |= {
                        f"{prefix}/{key}": (member(version, key), rest) for key, rest in rests
                    }
                    break
            else:
                scope.enter(self._reading([prefix], scope.is_wanted))
        return pulled

    def open_absent(self, prefix: str, revision: int | None, *, whole: bool) -> Absent | None:
        while record := self._absent(prefix, revision):
            view = self._mirror.view
            may_expire = record.expires and not record.shards  # Its holders would not keep it.
            if (whole or may_expire) and view.is_newest(record.prefix, record.version):
                return None
            if view.find(record.prefix, record.version) and self._marks.open(record, view):
                close = partial(self._marks.close, record)
                with suppress(Unwanted), ExitStack() as undo:
                    undo.callback(close)
                    version = OpenVersion(self._parts, record, prefix, close)
                    undo.pop_all()
                    return version
            self._mirror.refresh()
        return None

    def select_absent(
        self, scope: Scope, prefix: str, revision: int | None, select: Parts | None
    ) -> tuple[Version, Parts | None] | None:
        if select is None and revision is None and self._catalog.shared_over(prefix) == prefix:
            return None
        while record := self._absent(prefix, revision):
            is_newest = self._mirror.view.is_newest(record.prefix, record.version)
            if select is None and is_newest and (prefix == record.prefix or not record.shards):
                return None
            with suppress(Unwanted):
                meta = self._parts.meta(record, prefix)
                for key, index in select or ():
                    selected(meta, key, index)
                parts = [(key, ()) for key in meta.tensors()] if select is None else select
                reading = self._parts.reading(
                    record, meta, parts, scope.is_wanted, follow=revision is None
                )
                version, rests = scope.enter(reading)
                return version, rests if any(rest for _, rest in rests) else None
        return None

    def select_held(
        self, scope: Scope, prefix: str, revision: int | None, select: Parts
    ) -> tuple[Version, Parts | None] | None:
        above = self._catalog.shared_over(prefix)
        here = {
            held.order.record.revision: held
            for held in self._copies.selections.all()
            if held.order.record.prefix == above and revision in (None, held.order.record.revision)
        }
        for _, held in sorted(here.items(), reverse=True):
            with suppress(
                Unwanted, InvalidArgument, NotFound
            ):  # Another version may have the keys.
                meta = self._parts.meta(record := held.order.record, prefix, held.description)
                for key, index in select:
                    selected(meta, key, index)
                reading = self._parts.reading(record, meta, select, None, follow=revision is None)
                version, rests = scope.enter(reading)
                return version, rests if any(rest for _, rest in rests) else None
        return None

    def history(self, prefix: str) -> list[VersionInfo] | None:
        while newest := self._newest(prefix):
            if found := self._history.versions(newest):
                return found
        return None

    def rollback(self, prefix: str, revision: int, if_revision: int | None) -> int | None:
        newest = self._newest(prefix)
        return self._history.rollback(newest, revision, if_revision) if newest else None

    def describing(self, names: Collection[str]) -> AbstractContextManager[list[Version]]:
        return self._describing(self._sets_with(names))

    @contextmanager
    def describing_under(self, prefix: str) -> Iterator[list[Version]]:
        """Describes the covering set, or else those under the prefix that can be described.

        It leaves out a set under which this server has tensors of its own.
        """
        catalog, must_know = self._catalog, not self._mirror.view.revision
        touching: Collection[str] = ()
        if prefix:
            touching = self._sets_touching(prefix, must_know=must_know)
        else:
            with suppress(Unavailable):
                touching = self._mirror.sync().sets
        free = {one for one in touching if not catalog.own_name_under(one)}
        view, under = self._mirror.view, list[Version]()

        def describe(record: Record) -> None:
            with suppress(Unwanted, TensordError):
                under.append(self._parts.meta(record))

        jobs = [
            partial(describe, record)
            for one in free
            if len(one) > len(prefix) and (record := view.sets.get(one))
            if not catalog.version_at(one) and view.state(record) != "lost"
        ]
        if jobs:
            run_all(jobs, min(len(jobs), _DESCRIBED_AT_ONCE))
        with self._describing({one for one in free if len(one) <= len(prefix)}) as covering:
            yield covering + under

    def place_for(self, prefix: str, options: PublishOptions) -> str:
        return self._publisher.place_for(prefix, options)

    def options_of(self, prefix: str) -> PublishOptions | None:
        if not self._catalog.version_at(prefix):
            return None
        record = self._mirror.sync().sets.get(prefix)
        return options_of(record) if record else None

    def commit(self, version: Version, options: PublishOptions) -> int:
        return self._publisher.publish(version, options)

    def has_copies(self) -> bool:
        return bool(self._copies)

    def spares(self, prefix: str) -> Iterator[Spare]:
        return self._spares.find(prefix)

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        if covers(SHARDS, prefix):
            return self._copies.shards.delete(prefix)
        for shared in self._sets_touching(prefix, must_know=True):
            # The server's own tensors under a set's prefix go first, and the set stays.
            if not self._catalog.own_name_under(shared):
                if shared != prefix:
                    self._catalog.check_unshared(shared)
                count = self._commits.delete(prefix, if_revision)
                return self._replicas.delete_orphan(prefix, if_revision) if count is None else count
        return None

    def _newest(self, prefix: str) -> Record | None:
        """Returns the record of the set with this very prefix, unless it cannot be read here."""
        if prefix not in self._sets_touching(prefix, must_know=True):
            return None
        record, replica = self._mirror.view.sets.get(prefix), self._replicas.bound_at(prefix)
        is_blocked = self._catalog.own_name_under(prefix) or (replica and replica.is_orphan)
        return None if is_blocked else record

    def _unless_followed(self, prefix: str) -> Record | None:
        """Returns a set's newest version, unless this server is to read that whole."""
        record, replica = self._mirror.view.sets.get(prefix), self._replicas.bound_at(prefix)
        if record is None or self._catalog.own_name_under(prefix):
            return None
        if replica is None:
            return record
        is_coming = replica.follows(record) and record.version not in self._pulls.failed_at
        return None if replica.is_orphan or replica.id == record.version or is_coming else record

    def _absent(self, prefix: str, revision: int | None) -> Record | None:
        """Returns the version that covers a prefix, unless this server is to read that whole."""
        catalog = self._catalog
        if revision is not None and catalog.versions.find(prefix, revision):
            return None
        if (above := catalog.shared_over(prefix)) is None:
            if catalog.latest_revision(prefix):
                return None
        elif revision is None and not self._unless_followed(above):
            return None
        self._sets_touching(prefix)
        view, above = self._mirror.view, catalog.shared_over(prefix) or ""
        if (newest := view.sets.get(above)) is None or revision in (None, newest.revision):
            return self._unless_followed(above)
        return (
            None
            if catalog.own_name_under(above)
            else at_revision(view, newest, revision or 0, or_open=True)
        )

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
                        self._pulls.finish(Order(record), "read", is_wanted)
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
                            absent[prefix] = self._parts.meta(record)
            yield list(absent.values())

    def wait(
        self, name: str, after: int, timeout_s: float | None, caller_is_there: Callable[[], bool]
    ) -> int:
        """Waits for etcd's word on a set, and looks at its members only for a name inside."""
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
            if (record := self._mirror.view.sets.get(above)) and record.shards:
                with self._describing({above}) as absent:
                    found = [
                        x for x in absent if x.members.get(name) or x.members.between(*span(name))
                    ]
                    revision = (
                        found[0].revision
                        if found
                        else 0
                        if absent
                        else catalog.latest_revision(name)
                    )
            else:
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
