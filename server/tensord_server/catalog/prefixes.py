"""What the catalog keeps for prefixes: the records of sets, and revisions that no name carries."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from sortedcontainers import SortedDict, SortedList

from tensord_server.catalog.entries import SetRecord
from tensord_server.catalog.frozen import Frozen
from tensord_server.catalog.names import heap_bytes, parent, prefixes, span
from tensord_server.catalog.recorder import Commit
from tensord_server.catalog.table import Table


class Prefixes:
    def __init__(self, table: Table) -> None:
        self.sets = SortedDict()  # Prefix to SetRecord.
        # For a prefix that covers something, the revision of the last removal or publish under it.
        self.removals = SortedDict()
        self.heap_bytes = 0  # What the sets' prefixes count against the capacity.
        self.older: dict[str, Sequence[Frozen]] = {}  # By prefix, newest first.
        # 1 for each older version that has come since the last commit ended, and -1 if it has gone.
        self.turnover: Counter[Frozen] = Counter()
        # For a recorder: the prefixes whose records, and whose removals, have changed since then.
        self.changed_sets: set[str] = set()
        self.changed_removals: set[str] = set()
        self._table = table
        self._deadlines = SortedList()  # (time, prefix)

    def record(self, prefix: str) -> SetRecord | None:
        found: SetRecord | None = self.sets.get(prefix)
        return found

    def sets_under(self, prefix: str) -> list[str]:
        return list(self.sets.irange(*span(prefix), inclusive=(False, False)))

    def revision(self, prefix: str) -> int:
        record = self.record(prefix)
        return max(record.revision if record else 0, int(self.removals.get(prefix, 0)))

    def known_among(self, wanted: set[str]) -> set[str]:
        return (dict.keys(self.sets) & wanted) | (dict.keys(self.removals) & wanted)

    def soonest(self) -> float:
        return float(self._deadlines[0][0]) if self._deadlines else math.inf

    def due(self, now: float) -> list[str]:
        return [prefix for _, prefix in self._deadlines.irange(maximum=(now,))]

    def put(
        self, prefix: str, record: SetRecord, revision: int, older: Sequence[Frozen] = ()
    ) -> None:
        """The prefixes above a set count its publication at this server's `revision`."""
        self.drop(prefix)
        self.sets[prefix] = record
        self.set_older(prefix, older)
        self.heap_bytes += heap_bytes(prefix)
        if record.expires is not None:
            self._deadlines.add((record.expires, prefix))
        for above in prefixes(parent(prefix)):
            self.changed_removals.add(above)
            self.removals[above] = max(revision, self.removals.get(above, 0))

    def renew(self, prefix: str, expires: float) -> None:
        if (record := self.sets[prefix]).expires is not None:
            self._deadlines.remove((record.expires, prefix))
        self.sets[prefix] = record._replace(expires=expires)
        self._deadlines.add((expires, prefix))
        self.changed_sets.add(prefix)

    def set_older(self, prefix: str, older: Sequence[Frozen]) -> None:
        self.changed_sets.add(prefix)
        if older or prefix in self.older:
            self.turnover.subtract(self.older.pop(prefix, ()))
            self.turnover.update(older)
            if older:
                self.older[prefix] = older

    def drop(self, prefix: str) -> None:
        if (record := self.sets.pop(prefix, None)) is not None:
            self.set_older(prefix, ())
            self.heap_bytes -= heap_bytes(prefix)
            if record.expires is not None:
                self._deadlines.remove((record.expires, prefix))

    def clear(self, prefix: str) -> None:
        """Forgets the prefix, and all under it."""
        for nested in (prefix, *self.sets_under(prefix)):
            self.drop(nested)
        for nested in (prefix, *self.removals.irange(*span(prefix), inclusive=(False, False))):
            self.removals.pop(nested, None)
        self.changed_sets.clear()  # A recorder is told of the whole, which comes first in a commit.

    def note_removal(self, parents: Iterable[str], revision: int, *, of_names: bool = True) -> None:
        """A prefix that loses anything has changed, and a set that loses its last name is gone."""
        for prefix in sorted({p for name in parents for p in prefixes(name)}, reverse=True):
            self.changed_removals.add(prefix)
            has_names = self._table.first_between(*span(prefix)) is not None
            if of_names and not has_names:
                self.drop(prefix)
            if has_names or prefix in self.sets or self.has_sets_under(prefix):
                self.removals[prefix] = revision
            else:
                self.removals.pop(prefix, None)

    def describe_changes(self, commit: Commit | None) -> None:
        """Puts them in the commit, and forgets them."""
        if commit is not None:
            commit.removals = {p: self.removals.get(p, 0) for p in self.changed_removals}
            commit.sets = {
                p: (record, [one.revision for one in self.older.get(p, ())])
                if (record := self.record(p))
                else None
                for p in self.changed_sets
            }
        self.changed_sets.clear()
        self.changed_removals.clear()

    def has_sets_under(self, prefix: str) -> bool:
        return any(self.sets.irange(*span(prefix), inclusive=(False, False)))
