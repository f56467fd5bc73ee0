"""The table of names. Every change goes through `commit` or `touch`, and gets one revision.

Callers hold `lock` around each use, never for long and never while bytes are copied.
"""

import itertools
import sys
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedDict, SortedList

from tensord.errors import Conflict, NotAllocated, NotFound, OutOfMemory
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool
from tensord_server.store.names import check_name, heap_bytes, overlap, prefixes, span
from tensord_server.store.stamp_table import StampTable
from tensord_server.tensors.tensor import Blank, Tensor

_SPARSE_BYTES = 400  # For each item of a table. A full one takes under a quarter of that.


@dataclass(slots=True, eq=False)
class Entry:
    """What a name is bound to. Once committed it never changes, so `is` detects a rebinding."""

    tensor: Tensor | Blank
    declared: Blank | None = None
    expires: float | None = None  # On the monotonic clock.
    bound: int = 0  # The revision of the commit.

    @property
    def holder(self) -> Holder | None:
        return self.tensor.holder if isinstance(self.tensor, Tensor) else None

    @property
    def revision(self) -> int:
        tensor = self.tensor
        written = tensor.holder.revision if isinstance(tensor, Tensor) else 0
        return written if written > self.bound else self.bound

    def allocated(self, name: str) -> Tensor:
        if isinstance(self.tensor, Blank):
            raise NotAllocated(f"{name!r} has no memory yet; feed it or allocate() it")
        return self.tensor


class Attrs(dict[str, str]):
    """A set's strings. They never change once they are charged."""

    def charge(self, pool: Pool, *, force: bool = False) -> "Attrs":
        """Counts them against the capacity, for as long as they live."""
        texts = itertools.chain(self, self.values())
        pool.charge(self, sys.getsizeof(self) + sum(map(sys.getsizeof, texts)), force=force)
        return self


@dataclass(slots=True, eq=False)
class SetRecord:
    """What a published prefix has besides its members."""

    attrs: Mapping[str, str]
    expires: float | None = None
    revision: int = 0  # Of the last publish.
    version: str = ""  # For this server's copy of a cluster set.


class Status(NamedTuple):
    """A name's entry, and its revision at the moment it was looked at."""

    name: str
    entry: Entry
    revision: int


@dataclass(slots=True)
class Changes:
    """What the catalog has come to hold since some moment. None, or a loss of 0, is a removal."""

    entries: dict[str, Entry | None] = field(default_factory=dict)
    sets: dict[str, SetRecord | None] = field(default_factory=dict)
    losses: dict[str, int] = field(default_factory=dict)
    touched: set[Holder] = field(default_factory=set)


@dataclass(slots=True)
class Contents:
    """All that a catalog knows at one revision."""

    revision: int
    entries: dict[str, Entry]
    sets: dict[str, SetRecord]
    losses: dict[str, int]


class Catalog:
    def __init__(self, pool: Pool, max_tensors: int) -> None:
        self.lock = threading.Lock()
        self.revision = time.time_ns() // 1000
        self.entries: dict[str, Entry] = {}
        self.sets = SortedDict()  # Prefix to SetRecord.
        self.deadlines = SortedList()  # (time, name, whether it is a set's record)
        self.deadline_added = threading.Condition(self.lock)
        # Events to set when a name under a prefix is bound, or when a holder is written to.
        self.watchers: dict[Hashable, set[threading.Event]] = {}
        self.changes: Changes | None = None  # Kept while a snapshot follows the catalog.
        self.stamps: StampTable | None = None  # Kept while there is a local lane.
        # The prefixes of cluster sets, held here or not, each with its newest known revision.
        self.shared: dict[str, int] = {}
        self._ledger = pool.ledger
        self._heap = pool.heap
        self.max_tensors = max_tensors
        self._order = SortedList()
        # For each prefix that still covers something, the revision of its last loss.
        self._losses: dict[str, int] = {}

    def get(self, name: str) -> Entry:
        if (entry := self.entries.get(name)) is not None:
            return entry
        check_name(name)
        if member := next(self.under(name), None):
            raise NotFound(f"no tensor is named {name!r}; it is the prefix of {member!r}")
        raise NotFound(f"no tensor is named {name!r}; list the store to see its names")

    def status(self, name: str) -> Status:
        entry = self.get(name)
        return Status(name, entry, entry.revision)

    def under(self, prefix: str, after: str = "") -> Iterator[str]:
        """The names below a prefix that sort after `after`, in order. "" is above all names."""
        low, high = span(prefix) if prefix else ("", None)
        names: Iterator[str] = self._order.irange(max(low, after), high, inclusive=(False, False))
        return names

    def sets_under(self, prefix: str) -> list[str]:
        return list(self.sets.irange(*span(prefix), inclusive=(False, False)))

    def set_revision(self, prefix: str) -> int:
        """The revision of the latest change below a prefix. 0 if there is nothing."""
        records = (self.sets.get(name) for name in (prefix, *self.sets_under(prefix)))
        latest = max((record.revision for record in records if record), default=0)
        latest = max(latest, self._losses.get(prefix, 0))
        return max([latest, *[self.entries[name].revision for name in self.under(prefix)]])

    def name_revision(self, name: str) -> int:
        entry = self.entries.get(name)
        return entry.revision if entry else 0

    def latest_revision(self, name: str) -> int:
        """The revision of the latest change at or below a name. 0 if there is nothing."""
        return max(self.name_revision(name), self.set_revision(name))

    def shared_over(self, prefix: str) -> str | None:
        """The prefix of the cluster set that is this prefix, or covers it."""
        return next((above for above in prefixes(prefix) if above in self.shared), None)

    def version_at(self, prefix: str) -> str:
        """The version of the cluster set that is bound at this very prefix, if one is."""
        record = self.sets.get(prefix)
        return record.version if record else ""

    def own_name_under(self, prefix: str) -> str | None:
        """A name of this server's own that lies where a cluster set belongs, and keeps it out."""
        return None if self.version_at(prefix) else next(self.under(prefix), None)

    def check_unshared(self, prefix: str, *, removal: bool = False) -> None:
        """Refuses a change just below a prefix that a cluster set has.

        Local names that lay there before the cluster took the prefix may still be removed.
        """
        if (shared := self.shared_over(prefix)) and (not removal or self.version_at(shared)):
            raise Conflict(
                f"{shared!r} is a cluster set, which can only be replaced whole, with replicas=N "
                "or `load --replicas N`, or deleted by its own prefix, with delete_all or `rm -r`"
            )

    def check_room(self, added: int) -> None:
        if added > 0 and len(self.entries) + len(self.sets) + added > self.max_tensors:
            raise OutOfMemory(
                f"the store holds {len(self.entries) + len(self.sets)} tensors and sets, and its "
                f"limit is {self.max_tensors}; delete some or raise --max-tensors"
            )

    def commit(
        self,
        bind: Mapping[str, Entry],
        drop: Collection[str] = (),
        sets: Mapping[str, SetRecord | None] | None = None,
    ) -> int:
        """Binds new entries, drops other names, and writes or (None) removes sets' records."""
        if self.shared:
            for names, removal in ((bind, False), (drop, True)):
                for parent in {name.rpartition("/")[0] for name in names}:
                    self.check_unshared(parent, removal=removal)
            for prefix, record in (sets or {}).items():
                self.check_unshared(prefix, removal=record is None)
        return self._commit(bind, drop, sets)

    def commit_shared(
        self, prefix: str, bind: Mapping[str, Entry], record: SetRecord | None
    ) -> None:
        """Puts a cluster set, or nothing, in place of all that lies under a prefix.

        The set keeps the record's revision, which may be below this store's. So the prefixes above
        it, which have local revisions, count the change as they would a loss.
        """
        revision = record.revision if record else 0
        self.revision = max(self.revision, revision - 1)
        stale = [name for name in self.under(prefix) if name not in bind]
        self._commit(bind, stale, {**dict.fromkeys(self.sets_under(prefix)), prefix: record})
        if record is None:
            return
        record.revision = revision
        for entry in bind.values():
            entry.bound = revision
        losses = {name: 0 for name in self._losses if overlap(name, prefix)}
        losses.update(dict.fromkeys(prefixes(prefix.rpartition("/")[0]), self.revision))
        for name, loss in losses.items():
            if loss:
                self._losses[name] = loss
            else:
                del self._losses[name]
        if self.changes is not None:
            self.changes.losses.update(losses)

    def unshare(self) -> None:
        """Makes restored copies of cluster sets this server's own, for a server in no cluster."""
        for record in self.sets.values():
            record.version = ""

    def announce(self, shared: dict[str, int]) -> None:
        """Sets `shared`, and wakes the waits that this concerns."""
        news = [prefix for prefix, _ in shared.items() ^ self.shared.items()]
        self.shared = shared
        self.revision = max([self.revision, *shared.values()])  # A wait may return any of these.
        names = (key for key in self.watchers if isinstance(key, str)) if news else ()
        self._wake([name for name in names if any(overlap(name, prefix) for prefix in news)])

    def _commit(
        self,
        bind: Mapping[str, Entry],
        drop: Collection[str],
        sets: Mapping[str, SetRecord | None] | None,
    ) -> int:
        new, gone = [name for name in bind if name not in self.entries], list(drop)
        for prefix, record in (sets or {}).items():
            if (record is None) == (prefix in self.sets):
                (gone if record is None else new).append(prefix)
        self.check_room(len(new) - len(gone))
        if (growth := sum(map(heap_bytes, new)) - sum(map(heap_bytes, gone))) > 0:
            self._heap.lend_now(growth)
        elif growth:
            self._heap.allocator.repay(-growth)
        self.revision += 1
        if self.stamps is not None:
            self.stamps.note_names(itertools.chain(bind, drop), self.revision)
        old = [self._unbind(name) for name in drop]
        for name, entry in bind.items():
            if (previous := self.entries.get(name)) is None:
                self._order.add(name)
            else:
                old.append(previous)
                self._unschedule(previous.expires, name, False)
            entry.bound = self.revision
            self.entries[name] = entry
            self._schedule(entry.expires, name, False)
        if self.changes is not None:
            self.changes.entries.update(dict.fromkeys(drop))
            self.changes.entries.update(bind)
        if drop or sets:
            self._update_sets(drop, sets or {})
        self._ledger.recount(_holders(bind.values()), _holders(old))
        if self.watchers:
            self._wake({p for name in (*bind, *drop, *(sets or ())) for p in prefixes(name)})
        return self.revision

    def bind(self, name: str, entry: Entry) -> Status:
        return Status(name, entry, self.commit({name: entry}))

    def touch(self, holder: Holder) -> None:
        """Records a write in place, which all the holder's aliases see."""
        self.revision += 1
        if self.stamps is not None:
            self.stamps.note_write(self.revision)
        holder.revision = self.revision
        if self.changes is not None:
            self.changes.touched.add(holder)
        self._wake((holder,))

    def shrink(self) -> None:
        """Python's tables keep the size of their peak."""
        if sys.getsizeof(self.entries) > _SPARSE_BYTES * len(self.entries):
            self.entries = dict(self.entries.items())

    def contents(self) -> Contents:
        """Shallow copies, which is enough: nothing changes once it is committed."""
        sets = dict(dict.items(self.sets))  # In any order, which is several times faster.
        return Contents(self.revision, self.entries.copy(), sets, self._losses.copy())

    def restore(self, contents: Contents) -> None:
        """Fills an empty catalog. Everything keeps its revision, and later changes are above it."""
        assert not self.entries
        assert not self.sets
        self.revision = max(time.time_ns() // 1000, contents.revision) + 1
        self.entries.update(contents.entries)
        self._order.update(contents.entries)
        self.sets.update(contents.sets)
        self._losses.update(contents.losses)
        names = itertools.chain(contents.entries, contents.sets)
        self._heap.allocator.lend(sum(map(heap_bytes, names)), force=True)
        for name, entry in contents.entries.items():
            self._schedule(entry.expires, name, False)
        for prefix, record in contents.sets.items():
            self._schedule(record.expires, prefix, True)
        self._ledger.recount(_holders(contents.entries.values()), ())

    def expire(self, now: float) -> None:
        """Removes what is due by this time on the monotonic clock, at one revision."""
        if due := list(self.deadlines.irange(maximum=(now,))):
            names = [name for _, name, is_set in due if not is_set]
            self.commit({}, names, {name: None for _, name, is_set in due if is_set})

    def _unbind(self, name: str) -> Entry:
        entry = self.entries.pop(name)
        self._order.remove(name)
        self._unschedule(entry.expires, name, False)
        return entry

    def _update_sets(self, dropped: Iterable[str], sets: Mapping[str, SetRecord | None]) -> None:
        """A prefix that loses anything has changed, and a set that loses its last name is gone."""
        changes = dict(sets)
        parents = {name.rpartition("/")[0] for name in dropped}
        losers = {p for parent in parents for p in prefixes(parent)}
        for prefix in losers:
            if prefix in self.sets and prefix not in changes and not any(self.under(prefix)):
                changes[prefix] = None
                self._heap.allocator.repay(heap_bytes(prefix))
        for prefix, record in changes.items():
            if (previous := self.sets.pop(prefix, None)) is not None:
                self._unschedule(previous.expires, prefix, True)
                if record is None:
                    losers.update(prefixes(prefix))
            if record is not None:
                record.revision = self.revision
                self.sets[prefix] = record
                self._schedule(record.expires, prefix, True)
        for prefix in losers:
            if any(self.under(prefix)) or prefix in self.sets or self.sets_under(prefix):
                self._losses[prefix] = self.revision
            else:
                self._losses.pop(prefix, None)
        if self.changes is not None:
            self.changes.sets.update(changes)
            self.changes.losses.update({prefix: self._losses.get(prefix, 0) for prefix in losers})

    def _schedule(self, expires: float | None, name: str, is_set: bool) -> None:
        if expires is not None:
            if not self.deadlines or expires < self.deadlines[0][0]:
                self.deadline_added.notify()
            self.deadlines.add((expires, name, is_set))

    def _unschedule(self, expires: float | None, name: str, is_set: bool) -> None:
        if expires is not None:
            self.deadlines.remove((expires, name, is_set))

    def _wake(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            for event in self.watchers.get(key, ()):
                event.set()


def check_revision(name: str, actual: int, expected: int | None) -> None:
    if expected is not None and actual != expected:
        found = f"is at revision {actual}" if actual else "is absent"
        wanted = f"revision {expected}" if expected else "it to be absent"
        raise Conflict(f"{name!r} {found}, but if_revision asks for {wanted}; read it again")


def _holders(entries: Iterable[Entry]) -> list[Holder]:
    return [entry.tensor.holder for entry in entries if isinstance(entry.tensor, Tensor)]
