"""What the catalog keeps for prefixes: the records of sets, and revisions that no name carries."""

import math
from collections.abc import Iterable

from sortedcontainers import SortedDict, SortedList

from tensord_server.catalog.names import heap_bytes, parent, prefixes, span
from tensord_server.catalog.table import Table
from tensord_server.catalog.versions import SetRecord


class Prefixes:
    def __init__(self, table: Table) -> None:
        self.sets = SortedDict()  # Prefix to SetRecord.
        # For a prefix that covers something, the revision of the last removal or publish under it.
        self.removals = SortedDict()
        self.heap_bytes = 0  # What the sets' prefixes count against the capacity.
        # What the commit under way has changed: the sets with their old records, and the removals.
        self.changed_sets: dict[str, SetRecord | None] = {}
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

    def put(self, prefix: str, record: SetRecord | None) -> None:
        """Replaces a set's record. With None it is no set any more."""
        if (old := self.sets.pop(prefix, None)) is not None:
            self.heap_bytes -= heap_bytes(prefix)
            if old.expires is not None:
                self._deadlines.remove((old.expires, prefix))
        if record is not None:
            self.sets[prefix] = record
            self.heap_bytes += heap_bytes(prefix)
            if record.expires is not None:
                self._deadlines.add((record.expires, prefix))
        if old or record:
            self.changed_sets.setdefault(prefix, old)

    def publish(self, prefix: str, record: SetRecord, revision: int) -> None:
        """Replaces a set's record, and raises the prefixes above it to this server's revision."""
        self.put(prefix, record)
        for above in prefixes(parent(prefix)):
            self.changed_removals.add(above)
            self.removals[above] = max(revision, self.removals.get(above, 0))

    def clear(self, prefix: str) -> None:
        """Forgets the prefix, and all under it."""
        for nested in (prefix, *self.sets_under(prefix)):
            self.put(nested, None)
        for nested in (prefix, *self.removals.irange(*span(prefix), inclusive=(False, False))):
            self.removals.pop(nested, None)

    def note_removal(self, parents: Iterable[str], revision: int, *, of_names: bool = True) -> None:
        """Raises the revisions above removed names, and drops each set that has lost its last."""
        for prefix in sorted({p for name in parents for p in prefixes(name)}, reverse=True):
            self.changed_removals.add(prefix)
            has_names = self._table.first_between(*span(prefix)) is not None
            if of_names and not has_names:
                self.put(prefix, None)
            if has_names or prefix in self.sets or self.has_sets_under(prefix):
                self.removals[prefix] = revision
            else:
                self.removals.pop(prefix, None)

    def has_sets_under(self, prefix: str) -> bool:
        return any(self.sets.irange(*span(prefix), inclusive=(False, False)))
