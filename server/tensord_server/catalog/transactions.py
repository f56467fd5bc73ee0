"""The catalog's commits. Each takes one revision, and yields one change record.

Whatever takes time in proportion to a set is done before the lock is taken, or after: building its
leaves, taking references on its holders, and letting go of those that it replaces. The exception
is freezing a version, which takes its references at one moment: some 5 ms for 100,000 members.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tensord_server.catalog.changes import Change
from tensord_server.catalog.entries import Entry, SetRecord, Status
from tensord_server.catalog.frozen import Frozen
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.names import common_parent, heap_bytes, parent, span
from tensord_server.catalog.recorder import Commit
from tensord_server.catalog.rewrites import Expiry, Merge, Renewal
from tensord_server.catalog.state import State
from tensord_server.catalog.table import Run
from tensord_server.catalog.versions import Version
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder
from tensord_server.tensors.tensor import Tensor


class Transaction:
    """Each method is one commit, which checks first, and so happens whole or not at all."""

    __slots__ = ("_adding", "_catalog", "_commit", "_thawed", "_unread")

    def __init__(self, catalog: State, adding: Version | None) -> None:
        self._catalog = catalog
        self._adding = adding
        self._unread: list[Leaf] = []  # What it has removed, and no reader needs.
        self._thawed: list[Leaf] = []
        self._commit: Commit | None = None  # The next, as far as it is known, for a recorder.

    def __enter__(self) -> "Transaction":
        if self._adding is not None:
            if recorder := self._catalog.recorder:
                self._commit = Commit(rows=recorder.encode(self._adding.members.leaves))
            self._catalog._ledger.retain(self._adding.members.holders())
        self._catalog._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._catalog._lock.release()
        if self._unread:
            self._catalog._free(self._unread)
        if self._thawed:
            self._catalog._freezer.thaw(self._thawed)
        if self._adding is not None:
            self._catalog._ledger.release(self._adding.members.holders())

    def bind(self, name: str, entry: Entry, *, sources: Collection[str] = ()) -> Status:
        """If other names may be on the entry's holder, `sources` has one of them."""
        return self._rebind(name, entry, sources, None)

    def rename(self, name: str, new_name: str, entry: Entry) -> Status:
        holder = entry.holder  # A call that has it knows it by its old name.
        return self._rebind(new_name, entry, [name] if holder and holder.refs > 1 else (), name)

    def bind_grown(
        self, entries: Mapping[str, Entry], growths: Mapping[Holder, Callable[[], None]]
    ) -> int:
        """Binds present names anew, and calls the steps that lengthen their holders."""
        catalog, table = self._catalog, self._catalog._table
        for name in entries if catalog.shared else ():
            catalog.check_unshared(parent(name))
        added = [Leaf.single(name, entry) for name, entry in entries.items()]
        removed = [Leaf.single(name, catalog.get(name)) for name in entries]
        if (recorder := catalog.recorder) is not None:
            self._commit = commit = Commit(grown=list(growths), lods_kept=(kept := list[str]()))
            rows = []
            for name, entry in entries.items():
                if isinstance(old := catalog.get(name).tensor, Tensor) and old.lod:
                    lod = tuple(
                        x[len(had) :] for x, had in zip(entry.tensor.lod, old.lod, strict=True)
                    )
                    entry = replace(entry, tensor=replace(entry.tensor, lod=lod))
                    kept.append(name)
                rows.append(Leaf.single(name, entry))
            commit.rows = recorder.encode(rows)
        revision = self._begin(0, 0, texts=entries.keys())
        for name, entry in entries.items():
            assert entry.holder is not None
            if entry.holder in growths:
                self._mark_aliased(entry.holder, [name])
                growths[entry.holder]()
            entry.binding.revision = revision
            table.put(name, entry.untracked())
            catalog._ledger.retain((entry.holder,))
        self._end(Change(revision, list(entries), (), added, removed))
        return revision

    def drop(self, name: str) -> None:
        catalog = self._catalog
        old = Leaf.single(name, catalog.get(name))
        catalog.check_unshared(parent(name), removal=True)
        if commit := self._recording():
            commit.dropped.append(name)
        revision = self._begin(0, -heap_bytes(name))
        self._remove(name, revision)
        self._end(Change(revision, (name,), removed=(old,)))

    def touch(self, holder: Holder, name: str, *, resizes: bool = False) -> None:
        """Records a write in place through that name, which all the holder's aliases see."""
        holder.revision = revision = self._begin(0, 0)
        if recorder := self._catalog.recorder:
            recorder.written(holder)
        if leaf := self._catalog._table.leaf_with(name, holder):
            leaf.latest = revision
            if resizes:
                leaf.alias((holder,))
        self._end(Change(revision, (name,), written=holder))

    def renew(self, renewal: Renewal, *, itself: bool = True) -> int:
        """Gives all that the prefix covers the new deadline. Returns how many names those are."""
        catalog, prefix, prefixes = self._catalog, renewal.prefix, self._catalog._prefixes
        catalog.check_unshared(parent(prefix))
        self._check_unshared(prefix, Names(), replacing=True)
        names = catalog.covered(prefix) if itself else catalog.under(prefix)
        leaves, sets = renewal.over(names), catalog.sets_at(prefix)
        pending = self._commit  # That of a version which this transaction is about to bind.
        self._commit = Commit(rows=catalog.recorder.encode(leaves)) if catalog.recorder else None
        revision = self._begin(0, 0, texts=self._attrs_of(sets))
        own = int(itself and prefix in catalog)
        if own:
            catalog._table.replace(prefix, prefix + "\0", leaves[:1])
        if leaves[own:]:
            catalog._table.replace(*span(prefix), leaves[own:])
        for one in sets:
            prefixes.renew(one, renewal.expires)
        self._end(Change(revision, (), [prefix], expires=renewal.expires, renewed=leaves))
        self._commit = pending
        return len(Names(leaves))

    def renew_sets_over(self, names: Iterable[str], expires: float | None) -> None:
        """Gives a deadline that is meant for some names to their sets, which expire whole."""
        catalog = self._catalog
        if expires is not None and catalog._prefixes.soonest() < math.inf:
            for prefix in filter(None, set(map(catalog.timed_set_over, set(map(parent, names))))):
                self.renew(Renewal(prefix, expires), itself=False)

    def set_space(self, prefix: str, policy: Policy | None) -> None:
        """None removes it."""
        catalog = self._catalog
        if commit := self._recording():
            commit.spaces = {prefix: policy}
        revision = self._begin(0, 0, texts=[prefix])
        spaces = {**catalog.spaces, prefix: policy}
        catalog.spaces = {other: one for other, one in spaces.items() if one is not None}
        self._end(Change(revision))

    def detach(self, holder: Holder, copy: Holder) -> None:
        """Gives the frozen versions a copy in place of a holder. The caller has both alone."""
        # A mapped holder has no one value at its revision.
        copy.revision = self._catalog.revision + 1 if holder.mappings else holder.revision
        if recorder := self._catalog.recorder:
            recorder.detach(holder, copy)
        gained, lost = self._catalog._freezer.substitute(holder, copy)
        if gained or holder.mappings:
            self._end(Change(self._begin(0, 0), retained=gained, forgotten=lost))

    def forget(self, version: Frozen) -> None:
        """Takes a version out of its set's history."""
        others = [one for one in self._catalog.older(version.prefix) if one is not version]
        self._recording()
        revision = self._begin(0, 0, texts=self._attrs_of([version.prefix]))
        self._catalog._prefixes.set_older(version.prefix, others)
        self._end(Change(revision))

    def unshare(self) -> None:
        prefixes = self._catalog._prefixes
        shared = {
            p: record._replace(version="") for p, record in prefixes.sets.items() if record.version
        }
        if shared and self._recording():
            revision = self._begin(0, 0, texts=self._attrs_of(shared))
            prefixes.sets.update(shared)
            prefixes.changed_sets.update(shared)
            self._end(Change(revision))
        prefixes.sets.update(shared)

    def replace(self, version: Version) -> int:
        """Puts the version in place of all that lies under its prefix."""
        self._check_unshared(version.prefix, version.members, replacing=True)
        return self._replace(version.prefix, version, None)

    def replace_shared(self, prefix: str, version: Version | None, revision: int = 0) -> None:
        """The same for a cluster set, or for nothing. Its revision may be below this store's."""
        self._catalog.revision = max(self._catalog.revision, revision - 1)
        self._replace(prefix, version, revision)

    def drop_all(self, prefix: str, *, itself: bool = True) -> int:
        """Unbinds the name itself and all under it, and returns how many those were."""
        catalog = self._catalog
        before = len(catalog)
        self._check_unshared(prefix, Names(), replacing=True, removal=True)
        self._replace(prefix, None, None, catalog.find(prefix) if itself else None)
        return before - len(catalog)

    def merge(self, merge: Merge, *, as_set: bool = True, source: str = "") -> int:
        """Without `as_set`, the prefix's record stays as it is. `source` is as for `bind`."""
        catalog, version = self._catalog, merge.version
        prefix, added = version.prefix, version.members
        self._check_unshared(prefix, added, replacing=False)
        outcome = merge.over(present := catalog.under(prefix))
        gone, is_new = Names(outcome.removed), as_set and catalog.record(prefix) is None
        growth = added.heap_bytes - gone.heap_bytes
        keep, older, more = self._succession(version) if as_set else (1, [], 0)
        count = len(added) - len(gone) + is_new + more
        if commit := self._recording():
            commit.dropped += merge.dropped
        revision = self._begin(count, growth, prefix if is_new else "", _texts(version.attrs))
        self._take_up(version, outcome.gaining, revision)
        catalog._table.replace(outcome.low, outcome.high, outcome.leaves)
        if as_set:
            before = catalog.record(prefix)
            # A set that was lasting stays so, unless the merge replaces all that it has.
            is_all = len(present) == len(gone) and bool(gone or not before)
            expires = version.binding.expires if is_all else None
            expires = expires or (before.expires if before else None)
            record = SetRecord(version.attrs, expires, revision, keep=keep)
            catalog._prefixes.put(prefix, record, revision, older)
        for holder in added.aliased() if source else ():
            self._mark_aliased(holder, [source])
        names, expires = [source] if source else (), version.binding.expires
        self._end(Change(revision, names, [prefix], added.leaves, gone.leaves, expires=expires))
        return revision

    def bind_all(self, merge: Merge, runs: Sequence[Run]) -> int:
        """Binds names that lie anywhere, each as `bind` does. The runs are the present ones."""
        catalog, version, added = self._catalog, merge.version, merge.version.members
        for shared in catalog.shared:
            if added.between(*span(shared)):
                catalog.check_unshared(shared)
        outcomes = merge.among(runs)
        gone = Names([leaf for _, outcome in outcomes for leaf in outcome.removed])
        revision = self._begin(len(added) - len(gone), added.heap_bytes - gone.heap_bytes)
        self._take_up(version, [leaf for _, one in outcomes for leaf in one.gaining], revision)
        catalog._table.exchange([(position, one.leaves) for position, one in outcomes])
        scope, expires = common_parent(merge.names[0], merge.names[-1]), version.binding.expires
        self._end(Change(revision, (), [scope], added.leaves, gone.leaves, expires=expires))
        return revision

    def expire(self, expiry: Expiry) -> None:
        table, prefixes = self._catalog._table, self._catalog._prefixes
        outcome, sets = expiry.over(table.leaves), prefixes.due(expiry.now)
        gone, scopes = Names(outcome.removed), list(sets)
        if not (gone or sets):
            return
        if commit := self._recording():
            commit.expired = expiry.now
        texts = (
            [*sets, *sets, *prefixes.known_among(expiry.prefixes), *outcome.losers]
            if commit
            else ()
        )
        revision = self._begin(0, -gone.heap_bytes, texts=texts)
        for prefix in sets:
            prefixes.drop(prefix)
        if gone:
            table.replace(outcome.low, outcome.high, outcome.leaves)
            scopes.append(common_parent(gone.leaves[0].first, gone.leaves[-1].last))
            # Of the prefixes that are now empty, only those with a record need anything done.
            known = (p for p in prefixes.known_among(expiry.prefixes) if gone.between(*span(p)))
            prefixes.note_removal(outcome.losers.union(known), revision)
        prefixes.note_removal(sets, revision, of_names=False)
        self._end(Change(revision, prefixes=scopes, removed=gone.leaves))

    def _rebind(
        self, name: str, entry: Entry, sources: Collection[str], renamed: str | None
    ) -> Status:
        catalog, table = self._catalog, self._catalog._table
        if catalog.shared:
            catalog.check_unshared(parent(name))
        if (timed := catalog.timed_set_over(parent(name))) is not None:
            entry.binding.expires = catalog._prefixes.sets[timed].expires
        added, old = Leaf.single(name, entry), table.get(name)
        removed, growth = ([], heap_bytes(name)) if old is None else ([Leaf.single(name, old)], 0)
        if renamed is not None:
            catalog.check_unshared(parent(renamed), removal=True)
            removed.append(Leaf.single(renamed, catalog.get(renamed)))
            growth -= heap_bytes(renamed)
        if (recorder := catalog.recorder) is not None:
            dropped = [] if renamed is None else [renamed]
            self._commit = Commit(dropped=dropped, rows=recorder.encode((added,)))
        entry.binding.revision = revision = self._begin(1 - len(removed), growth)
        table.put(name, entry.untracked())
        if (holder := added.holders[0]) is not None:
            catalog._ledger.retain((holder,))
            if sources:
                self._mark_aliased(holder, [name, *sources])
        names = [name, *sources]
        if renamed is not None:
            self._remove(renamed, revision)
            names.append(renamed)
        self._end(Change(revision, names, (), (added,), removed, None, entry.binding.expires))
        return Status(name, entry, revision)

    def _replace(
        self,
        prefix: str,
        version: Version | None,
        shared_at: int | None,
        itself: Entry | None = None,
    ) -> int:
        catalog, prefixes = self._catalog, self._catalog._prefixes
        added, under = version.members if version else Names(), catalog.under(prefix)
        gone = Names([*under.leaves, *([Leaf.single(prefix, itself)] if itself else ())])
        is_new = version is not None and catalog.record(prefix) is None
        keep, older, more = self._succession(version) if version else (1, [], 0)
        count = len(added) + is_new + more - len(gone) - len(prefixes.sets_under(prefix))
        growth = added.heap_bytes - under.heap_bytes - (heap_bytes(prefix) if itself else 0)
        if commit := self._recording():
            commit.cleared, commit.bound_at = prefix, shared_at or 0
            commit.dropped += [prefix] * (itself is not None)
        texts = _texts(version.attrs) if version else []
        for nested, (attrs, _) in version.nested.items() if version else ():
            texts += [nested, *_texts(attrs)]
            count += 1
        revision = self._begin(count, growth, prefix if is_new else "", texts)
        if version is not None:
            self._take_up(version, added.leaves, shared_at or revision)
        catalog._table.replace(*span(prefix), added.leaves)
        if itself is not None:
            catalog._table.remove(prefix)
        prefixes.clear(prefix)
        expires = version.binding.expires if version else None
        if version is not None:
            record = SetRecord(version.attrs, expires, shared_at or revision, version.id, keep)
            prefixes.put(prefix, record, revision, older)
            for nested, (attrs, keep) in version.nested.items():
                prefixes.put(nested, SetRecord(attrs, expires, revision, keep=keep), revision)
        if not added:
            prefixes.note_removal([parent(prefix)], revision, of_names=bool(gone))
        self._end(Change(revision, (), [prefix], added.leaves, gone.leaves, expires=expires))
        return revision

    def _succession(self, version: Version) -> tuple[int, list[Frozen], int]:
        """The set's `keep` and older versions once this is its newest, and the names that adds.

        A set that becomes a cluster set starts its history anew.
        """
        catalog, prefix = self._catalog, version.prefix
        record, before = catalog.record(prefix), catalog.older(prefix)
        keep, older = version.keep or (record.keep if record else 1), []
        if keep > 1 and record and bool(record.version) == bool(version.id):
            last = catalog._freezer.newest(prefix, catalog.newest(prefix))
            older = [last, *before[: keep - 2]]
            if (commit := self._recording()) and catalog.recorder:
                commit.retained = last, catalog.recorder.encode(last.names.leaves)
        gained, lost = older[:1], before[max(0, len(older) - 1) :]
        return keep, older, sum(len(v.names) for v in gained) - sum(len(v.names) for v in lost)

    def _remove(self, name: str, revision: int) -> None:
        self._catalog._table.remove(name)
        self._catalog._prefixes.note_removal([parent(name)], revision)

    def _mark_aliased(self, holder: Holder, names: Collection[str]) -> None:
        for name in names:
            if leaf := self._catalog._table.leaf_with(name, holder):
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
        """Gives the version its revision, and the catalog the references on its holders."""
        assert self._adding is not None
        self._adding = None
        version.binding.revision = revision
        for leaf in leaves:
            leaf.latest = revision

    def _recording(self) -> Commit | None:
        if self._commit is None and self._catalog.recorder:
            self._commit = Commit()
        return self._commit

    def _attrs_of(self, prefixes: Iterable[str]) -> list[str]:
        sets = self._catalog._prefixes.sets
        return [text for prefix in prefixes for text in (prefix, *_texts(sets[prefix].attrs))]

    def _begin(
        self, added: int, heap_growth: int, new_set: str = "", texts: Collection[str] = ()
    ) -> int:
        """The last checks. From here on nothing fails. `texts` will be in the sets' records."""
        catalog = self._catalog
        if added > 0:
            catalog.check_room(added)
        if (wanted := heap_growth + (heap_bytes(new_set) if new_set else 0)) > 0:
            catalog._heap.check_free(wanted)
        if (commit := self._commit) is not None and catalog.recorder:
            catalog.recorder.make_room(commit, texts, grows=bool(commit.rows))
        catalog._name_bytes += heap_growth
        catalog.revision += 1
        return catalog.revision

    def _end(self, change: Change) -> None:
        catalog = self._catalog
        commit, self._commit = self._commit, None
        if catalog._prefixes.changed_sets or catalog._prefixes.changed_removals:
            catalog._prefixes.describe_changes(commit)
        if commit is not None and catalog.recorder:
            commit.revision = change.revision
            catalog.recorder.record(commit)
        if catalog._prefixes.turnover:
            self._thawed += catalog._turn_over(change)
        if growth := catalog._name_bytes + catalog._prefixes.heap_bytes - catalog._lent_bytes:
            catalog._lent_bytes += growth
            catalog._heap.allocator.lend(growth, force=True)
        catalog._tell(change)
        if change.removed and not (catalog._readers and catalog._keep(change)):
            self._unread += change.removed


def _texts(attrs: Mapping[str, str]) -> list[str]:
    return [*attrs, *attrs.values()]
