"""The catalog's commits. Each takes one revision, and yields one change record.

Whatever takes time in proportion to a set is done before the lock is taken, or after: building its
leaves, taking references on its holders, and letting go of those that it replaces. The exception
is acquiring a present version, which takes its references at one moment: 5 ms for 100,000 members.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from tensord.errors import Conflict, InvalidArgument
from tensord_server.catalog.changes import Change, Contents
from tensord_server.catalog.entries import Entry, Status
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.lookups import Lookups
from tensord_server.catalog.names import common_parent, heap_bytes, parent, span
from tensord_server.catalog.rewrites import Expiry, Merge, Renewal
from tensord_server.catalog.table import Run
from tensord_server.catalog.versions import SetRecord, Version
from tensord_server.defaults import QUEUES
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder

_ROUNDING_S = 0.001  # Of a deadline that has been stored on the wall clock.


class Transaction:
    """A hold on the catalog's lock.

    Each method is one commit, which happens whole or not at all.
    """

    __slots__ = ("_adding", "_catalog", "_forgotten", "_removed", "_rows")

    def __init__(self, catalog: Lookups, adding: Version | None) -> None:
        self._catalog = catalog
        self._adding = adding and adding.members  # Its references are ours until it is bound.
        self._rows: Any = None  # The same, as the recorder has encoded them.
        self._removed: list[Leaf] = []  # To let go of after the lock, as are the next.
        self._forgotten: list[Version] = []

    def __enter__(self) -> "Transaction":
        if self._adding:
            if recorder := self._catalog.recorder:
                self._rows = recorder.encode(self._adding.leaves)
            self._catalog.pool.ledger.retain(self._adding.holders())
        self._catalog.lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        catalog = self._catalog
        catalog.lock.release()
        self._removed.reverse()
        while self._removed:  # One at a time, since Python frees all that a leaf has with it.
            catalog.pool.ledger.release(list(filter(None, self._removed.pop().holders)))
        while self._forgotten:
            catalog.versions.release(self._forgotten.pop())
        if self._adding:
            catalog.pool.ledger.release(self._adding.holders())

    def restore(self, contents: Contents) -> int:
        """Fills an empty catalog, at the revision that it returns. Each name keeps its own."""
        catalog = self._catalog
        assert not catalog.table.count
        catalog.pool.ledger.retain(contents.names.holders())
        catalog.revision = max(time.time_ns() // 1000, contents.revision) + 1
        catalog.table.replace("", None, contents.names.leaves)
        catalog.prefixes.removals.update(contents.removals)
        catalog.spaces, catalog.name_bytes = contents.spaces, contents.names.heap_bytes
        for prefix, record in contents.sets.items():
            catalog.prefixes.publish(prefix, record, record.revision)
        self._end(Change(prefixes=[""], expires=0.0, revision=catalog.revision))
        return catalog.revision

    def bind(self, name: str, entry: Entry, *, sources: Collection[str] = ()) -> Status:
        """Binds a name. If other names may be on the entry's holder, `sources` has one of them."""
        return self._rebind(name, entry, sources, ())

    def rename(self, name: str, new_name: str, entry: Entry) -> Status:
        holder = entry.holder  # A call that has it knows it by its old name.
        return self._rebind(new_name, entry, [name] if holder and holder.refs > 1 else (), [name])

    def bind_grown(
        self, entries: Mapping[str, Entry], growths: Mapping[Holder, Callable[[], None]]
    ) -> int:
        """Binds present names anew, and calls the steps that lengthen their holders."""
        catalog = self._catalog
        for name in entries:
            catalog.check_unshared(parent(name))
        added = [Leaf.single(name, entry) for name, entry in entries.items()]
        removed = [Leaf.single(name, catalog.get(name)) for name in entries]
        change = Change(list(entries), (), added, removed, grown=growths.keys())
        revision = self._begin(change, texts=entries.keys())
        for name, entry in entries.items():
            assert entry.holder is not None
            if entry.holder in growths:
                self._mark_aliased(entry.holder, [name])
                growths[entry.holder]()
            entry.binding.revision = revision
            catalog.table.put(name, entry.untracked())
            catalog.pool.ledger.retain((entry.holder,))
        return self._end(change)

    def drop(self, name: str) -> None:
        old = Leaf.single(name, self._catalog.get(name))
        self._catalog.check_unshared(parent(name), removal=True)
        change = Change((name,), removed=(old,), dropped=(name,))
        self._remove(name, self._begin(change, 0, -heap_bytes(name)))
        self._end(change)

    def touch(self, holder: Holder, name: str, *, resizes: bool = False) -> None:
        """Records a write in place through that name, which all the holder's aliases see."""
        holder.revision = revision = self._begin(change := Change((name,), written=holder))
        if leaf := self._catalog.table.leaf_with(name, holder):
            leaf.latest = revision
            if resizes:
                leaf.alias((holder,))
        self._end(change)

    def renew(self, renewal: Renewal, *, itself: bool = True) -> int:
        """Gives all that the prefix covers the new deadline. Returns how many names those are."""
        catalog, prefix, prefixes = self._catalog, renewal.prefix, self._catalog.prefixes
        catalog.check_unshared(parent(prefix))
        self._check_unshared(prefix, Names(), replacing=True)
        own = int(itself and prefix in catalog)
        leaves = renewal.over(catalog.covered(prefix) if own else catalog.under(prefix))
        sets = {
            p: prefixes.sets[p]._replace(expires=renewal.expires) for p in catalog.sets_at(prefix)
        }
        change = Change((), [prefix], expires=renewal.expires, renewed=leaves)
        self._begin(change, sets=sets)
        if own:
            catalog.table.replace(prefix, prefix + "\0", leaves[:1])
        if leaves[own:]:
            catalog.table.replace(*span(prefix), leaves[own:])
        self._end(change)
        return len(Names(leaves))

    @contextmanager
    def timing(self, names: Iterable[str], expires: float | None) -> Iterator[None]:
        """Wraps a commit that gives names a deadline, so that no set loses only some members.

        A member's deadline extends its set's, and is refused if the set has none. A name that is
        new in a set, or that was already due before it, is free to expire by itself.
        """
        catalog, deadlines = self._catalog, dict[str, float]()
        if expires is not None and catalog.prefixes.sets:
            for above, group in itertools.groupby(names, parent):
                if (prefix := catalog.timed_set_over(above) or catalog.set_over(above)) is None:
                    continue
                due = catalog.prefixes.sets[prefix].expires or math.inf
                entries = filter(None, map(catalog.find, group))
                if any((entry.expires or math.inf) >= due - _ROUNDING_S for entry in entries):
                    if due == math.inf:
                        raise InvalidArgument(
                            f"the set {prefix!r} has no ttl, and would lose only some members; "
                            f"give all of it one with touch({prefix!r}, ttl=...)"
                        )
                    deadlines[prefix] = max(due, expires)
        yield
        for prefix, due in deadlines.items():
            self.renew(Renewal(prefix, due), itself=False)

    def set_space(self, prefix: str, policy: Policy | None) -> None:
        """Sets a space's policy, or with None removes the space."""
        self._begin(change := Change(spaces={prefix: policy}), texts=[prefix])
        spaces = {**self._catalog.spaces, prefix: policy}
        self._catalog.spaces = {other: one for other, one in spaces.items() if one is not None}
        self._end(change)

    def detach(self, holder: Holder, copy: Holder) -> None:
        """Gives the versions a copy in place of a holder. The caller has both alone."""
        catalog = self._catalog
        # A mapped holder has no one value at its revision.
        copy.revision = catalog.revision + 1 if holder.mappings else holder.revision
        if catalog.recorder:
            catalog.recorder.detach(holder, copy)
        gained, lost = catalog.versions.detach(holder, copy)
        if gained or holder.mappings:
            self._begin(change := Change(retained=gained, forgotten=lost))
            self._end(change)

    def forget(self, version: Version) -> None:
        """Takes a version out of its set's history, if it is still there."""
        if version.is_retained and (record := self._catalog.record(version.prefix)):
            others = tuple(one for one in record.older if one is not version)
            self._begin(change := Change(), sets={version.prefix: record._replace(older=others)})
            self._end(change)

    def set_attrs(self, prefix: str, attrs: Mapping[str, str]) -> None:
        """Replaces the attrs in a set's record, and leaves its revision as it is."""
        if record := self._catalog.record(prefix):
            self._begin(change := Change(), sets={prefix: record._replace(attrs=attrs)})
            self._end(change)

    def unshare(self) -> None:
        """Makes restored replicas of cluster sets this server's own, for one in no cluster."""
        records = self._catalog.prefixes.sets.items()
        if shared := {p: record._replace(version="") for p, record in records if record.version}:
            self._begin(change := Change(), sets=shared)
            self._end(change)

    def replace(self, version: Version) -> int:
        """Puts the version in place of all that lies under its prefix."""
        self._check_unshared(version.prefix, version.members, replacing=True)
        return self._replace(version.prefix, version)

    def replace_shared(self, prefix: str, version: Version | None, revision: int = 0) -> None:
        """Does the same for a cluster or a queue. A cluster's revision may be below ours."""
        self._catalog.revision = max(self._catalog.revision, revision - 1)
        self._replace(prefix, version, revision)

    def drop_all(self, prefix: str, *, itself: bool = True) -> int:
        """Unbinds the name itself and all under it, and returns how many those were."""
        before = len(self._catalog)
        self._check_unshared(prefix, Names(), replacing=True, removal=True)
        self._replace(prefix, None, own=self._catalog.find(prefix) if itself else None)
        return before - len(self._catalog)

    def merge(self, merge: Merge, *, as_set: bool = True, source: str = "") -> int:
        """Adds a version to the names under its prefix. `source` is as for `bind`.

        Without `as_set`, the prefix's record stays as it is.
        """
        catalog, version = self._catalog, merge.version
        prefix, added, expires = version.prefix, version.members, version.binding.expires
        self._check_unshared(prefix, added, replacing=False)
        outcome = merge.over(present := catalog.under(prefix))
        gone, before = Names(outcome.removed), catalog.record(prefix)
        change = Change([source] if source else (), [prefix], added.leaves, gone.leaves, expires)
        change.dropped = merge.dropped
        count, growth = len(added) - len(gone), added.heap_bytes - gone.heap_bytes
        sets = {}
        if as_set:  # A set that was lasting stays so, unless the merge replaces all that it has.
            is_all = len(present) == len(gone) and bool(gone or not before)
            expires = (expires if is_all else None) or (before.expires if before else None)
            sets[prefix] = self._next_record(version, change)._replace(expires=expires)
        revision = self._begin(change, count, growth, sets=sets, publishes=True)
        self._take_up(version, outcome.gaining, revision)
        catalog.table.replace(outcome.low, outcome.high, outcome.leaves)
        if source:
            for holder in added.aliased():
                self._mark_aliased(holder, [source])
        return self._end(change)

    def bind_all(self, merge: Merge, runs: Sequence[Run]) -> int:
        """Binds names that lie anywhere, each as `bind` does. The runs are the present ones."""
        catalog, version, added = self._catalog, merge.version, merge.version.members
        for shared in (*catalog.shared, *[QUEUES] * catalog.has_queues):
            if added.between(*span(shared)):
                catalog.check_unshared(shared)
        outcomes = merge.among(runs)
        gone = Names([leaf for _, outcome in outcomes for leaf in outcome.removed])
        scope = common_parent(merge.names[0], merge.names[-1])
        change = Change((), [scope], added.leaves, gone.leaves, version.binding.expires)
        revision = self._begin(change, len(added) - len(gone), added.heap_bytes - gone.heap_bytes)
        self._take_up(version, [leaf for _, one in outcomes for leaf in one.gaining], revision)
        catalog.table.exchange([(position, one.leaves) for position, one in outcomes])
        return self._end(change)

    def expire(self, expiry: Expiry) -> None:
        table, prefixes = self._catalog.table, self._catalog.prefixes
        if not (gone := Names((outcome := expiry.over(table.leaves)).removed)):
            return
        # Of the prefixes that are now empty, only those with a record need anything done.
        known = [p for p in prefixes.known_among(expiry.prefixes) if gone.between(*span(p))]
        scope = common_parent(gone.leaves[0].first, gone.leaves[-1].last)
        change = Change(prefixes=[scope], removed=gone.leaves, expired=expiry.now)
        revision = self._begin(change, 0, -gone.heap_bytes, losers := outcome.losers.union(known))
        table.replace(outcome.low, outcome.high, outcome.leaves)
        prefixes.note_removal(losers, revision)
        self._end(change)

    def expire_set(self, prefix: str) -> None:
        """Removes a set with all under it, or only its record if a cluster set lies inside."""
        try:
            self.drop_all(prefix, itself=False)
        except Conflict:
            revision = self._begin(change := Change(prefixes=[prefix]), sets={prefix: None})
            self._catalog.prefixes.note_removal([prefix], revision, of_names=False)
            self._end(change)

    def _rebind(
        self, name: str, entry: Entry, sources: Collection[str], renamed: Sequence[str]
    ) -> Status:
        catalog, table = self._catalog, self._catalog.table
        if catalog.shared or catalog.has_queues:
            catalog.check_unshared(parent(name))
        if entry.expires is None and (timed := catalog.timed_set_over(parent(name))) is not None:
            entry.binding.expires = catalog.prefixes.sets[timed].expires
        added, old = Leaf.single(name, entry), table.get(name)
        removed, growth = ([], heap_bytes(name)) if old is None else ([Leaf.single(name, old)], 0)
        for other in renamed:
            catalog.check_unshared(parent(other), removal=True)
            removed.append(Leaf.single(other, catalog.get(other)))
            growth -= heap_bytes(other)
        change = Change([name, *sources, *renamed], (), (added,), removed, entry.binding.expires)
        change.dropped = renamed
        entry.binding.revision = revision = self._begin(change, 1 - len(removed), growth)
        table.put(name, entry.untracked())
        if (holder := added.holders[0]) is not None:
            catalog.pool.ledger.retain((holder,))
            if sources:
                self._mark_aliased(holder, [name, *sources])
        for other in renamed:
            self._remove(other, revision)
        return Status(name, entry, self._end(change))

    def _replace(
        self, prefix: str, version: Version | None, bound_at: int = 0, own: Entry | None = None
    ) -> int:
        """Replaces all under a prefix. `own` is the prefix's own entry, if that goes too."""
        catalog, prefixes = self._catalog, self._catalog.prefixes
        added, under = version.members if version else Names(), catalog.under(prefix)
        gone = Names([*under.leaves, *([Leaf.single(prefix, own)] if own else ())])
        change = Change((), [prefix], added.leaves, gone.leaves, cleared=prefix, bound_at=bound_at)
        change.dropped = [prefix] * (own is not None)
        sets: dict[str, SetRecord] = {}
        if version is not None:
            change.expires = expires = version.binding.expires
            sets[prefix] = self._next_record(version, change)
            for nested, (attrs, keep) in version.nested.items():
                sets[nested] = SetRecord(attrs, expires, keep=keep)
        count = len(added) - len(gone) - len(set(prefixes.sets_under(prefix)) - sets.keys())
        growth = added.heap_bytes - under.heap_bytes - (heap_bytes(prefix) if own else 0)
        revision = self._begin(change, count, growth, sets=sets, publishes=True)
        if version is not None:
            self._take_up(version, added.leaves, bound_at or revision)
            version.revision = version.binding.revision
        catalog.table.replace(*span(prefix), added.leaves)
        if own is not None:
            catalog.table.remove(prefix)
        if not added:
            prefixes.note_removal([parent(prefix)], revision, of_names=bool(gone))
        return self._end(change)

    def _next_record(self, version: Version, change: Change) -> SetRecord:
        """Returns the set's record once this is its newest version, with no revision yet.

        A set that becomes a cluster set starts its history anew.
        """
        record, older = self._catalog.record(version.prefix), []
        keep = version.keep or (record.keep if record else 1)
        if keep > 1 and record and bool(record.version) == bool(version.id):
            change.older = self._catalog.newest(version.prefix)
            older = [change.older, *record.older[: keep - 2]]
        return SetRecord(version.attrs, version.binding.expires, 0, version.id, keep, tuple(older))

    def _remove(self, name: str, revision: int) -> None:
        self._catalog.table.remove(name)
        self._catalog.prefixes.note_removal([parent(name)], revision)

    def _mark_aliased(self, holder: Holder, names: Collection[str]) -> None:
        for name in names:
            if leaf := self._catalog.table.leaf_with(name, holder):
                leaf.alias((holder,))

    def _check_unshared(
        self, prefix: str, added: Names, *, replacing: bool, removal: bool = False
    ) -> None:
        catalog = self._catalog
        catalog.check_unshared(prefix, removal=removal)
        for shared in catalog.shared:
            if shared.startswith(f"{prefix}/"):
                if added.between(*span(shared)):
                    catalog.check_unshared(shared)
                if replacing:
                    catalog.check_unshared(shared, removal=True)

    def _take_up(self, version: Version, leaves: Sequence[Leaf], revision: int) -> None:
        """Gives the version's names their revision, and the catalog the references on them."""
        self._adding = None
        version.binding.revision = revision
        for leaf in leaves:
            leaf.latest = revision

    def _begin(
        self,
        change: Change,
        count: int = 0,
        heap_growth: int = 0,
        texts: Collection[str] = (),
        sets: Mapping[str, SetRecord | None] = MappingProxyType({}),
        *,
        publishes: bool = False,
    ) -> int:
        """Makes the last checks, takes a revision, and gives `sets` their new records.

        From here on nothing fails. `count` and `heap_growth` are what the names grow by, and
        `texts` are other strings that the commit's record may have.
        """
        catalog, prefixes, wanted = self._catalog, self._catalog.prefixes, heap_growth
        for prefix, record in sets.items():
            old = prefixes.record(prefix)
            count += _name_count(record) - _name_count(old)
            wanted += 0 if old else heap_bytes(prefix)
        if count > 0:
            catalog.check_room(count)
        if wanted > 0:
            catalog.pool.heap.check_free(wanted)
        if catalog.recorder:
            change.sets = sets or None
            catalog.recorder.prepare(change, self._rows if change.added else None, texts)
        catalog.name_bytes += heap_growth
        catalog.revision = change.revision = revision = catalog.revision + 1
        if change.cleared is not None:
            prefixes.clear(change.cleared)
        for prefix, record in sets.items():
            if publishes and record:
                prefixes.publish(
                    prefix, record._replace(revision=change.bound_at or revision), revision
                )
            else:
                prefixes.put(prefix, record)
        return revision

    def _end(self, change: Change) -> int:
        """Completes the change record, and gives it to the recorder and the followers."""
        catalog, prefixes = self._catalog, self._catalog.prefixes
        if prefixes.changed_sets or prefixes.changed_removals:
            self._note_sets(change)
        if catalog.recorder:
            catalog.recorder.record(change)
        if growth := catalog.name_bytes + prefixes.heap_bytes - catalog.lent_bytes:
            catalog.lent_bytes += growth
            catalog.pool.heap.allocator.lend(growth, force=True)
        for follower in catalog.followers:
            follower(change)
        self._removed += change.removed
        return change.revision

    def _note_sets(self, change: Change) -> None:
        """Adds the changed sets to the record, and has their histories acquire and release."""
        catalog, prefixes = self._catalog, self._catalog.prefixes
        change.sets = {prefix: prefixes.record(prefix) for prefix in prefixes.changed_sets}
        change.removals = {p: prefixes.removals.get(p, 0) for p in prefixes.changed_removals}
        before = {v for record in prefixes.changed_sets.values() if record for v in record.older}
        after = {v for record in change.sets.values() if record for v in record.older}
        for version in before ^ after:
            version.is_retained, sign = False, 1 if version in after else -1
            catalog.older_names += sign * len(version.members)
            catalog.name_bytes += sign * version.members.heap_bytes
        gained = list(map(catalog.versions.retain, after - before))
        change.retained = [leaf for version in gained for leaf in version.members.leaves]
        change.forgotten = [leaf for version in before - after for leaf in version.members.leaves]
        self._forgotten += before - after
        prefixes.changed_sets.clear()
        prefixes.changed_removals.clear()


def _name_count(record: SetRecord | None) -> int:
    """Returns what a set counts against the limit on names, besides its present members."""
    return 1 + sum(len(version.members) for version in record.older) if record else 0
