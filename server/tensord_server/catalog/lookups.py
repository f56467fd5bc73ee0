"""The catalog's data with its lock, and the lookups. Each lookup is of one moment."""

import math
import threading
import time
from collections.abc import Sequence

from tensord.errors import Conflict, NotFound, OutOfMemory
from tensord_server.catalog.changes import Contents
from tensord_server.catalog.entries import Entry, SetRecord, Status
from tensord_server.catalog.frozen import Frozen, Retained
from tensord_server.catalog.leaves import Names
from tensord_server.catalog.names import check_name, parent, prefixes, span
from tensord_server.catalog.prefixes import Prefixes
from tensord_server.catalog.table import Run, Table
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder


class Lookups:
    """None visits the names under a prefix. A transaction makes several of one moment."""

    def __init__(self, max_tensors: int) -> None:
        self.max_tensors = max_tensors
        self.revision = time.time_ns() // 1000
        # The prefixes of cluster sets, held here or not, each with its newest known revision.
        # The dict is replaced, and never changed.
        self.shared: dict[str, int] = {}
        self.spaces: dict[str, Policy] = {}  # It too is replaced, and never changed.
        self._lock = threading.RLock()
        self._table = Table()
        self._prefixes = Prefixes(self._table)
        self._older_names = 0  # In all older versions.

    def __len__(self) -> int:
        return self._table.count

    def count_all(self) -> int:
        """The names, the sets, and the members of their older versions."""
        return self._table.count + len(self._prefixes.sets) + self._older_names

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Entry | None:
        with self._lock:
            return self._table.get(name)

    def get(self, name: str) -> Entry:
        if (entry := self.find(name)) is not None:
            return entry
        if member := self.first_under(check_name(name)):
            raise NotFound(f"no tensor is named {name!r}; it is the prefix of {member!r}")
        raise NotFound(f"no tensor is named {name!r}; list the store to see its names")

    def rows(self, names: Sequence[str]) -> list[tuple[Entry, Holder | None]]:
        """As `get` for each, but an entry may be another name's; see `Entry.on`."""
        with self._lock:
            rows = self._table.rows(names)
            if None in rows:
                self.get(names[rows.index(None)])
            return rows  # type: ignore[return-value]

    def runs(self, names: Sequence[str]) -> list[Run]:
        """The leaves in which some sorted names belong. An empty catalog has none."""
        with self._lock:
            return self._table.runs(names)

    def still_has(self, name: str, entry: Entry) -> bool:
        """Whether the name has not been bound anew, or unbound, since it had that entry."""
        found = self.find(name)
        return found is not None and found.binding is entry.binding

    def status(self, name: str) -> Status:
        with self._lock:
            entry = self.get(name)
            return Status(name, entry, entry.revision)

    def under(self, prefix: str) -> Names:
        """The names below a prefix. The empty prefix is above all names."""
        with self._lock:
            return self._table.between(*span(prefix))

    def covered(self, prefix: str) -> Names:
        """`under`, and the tensor that has the prefix itself for a name."""
        with self._lock:
            itself = self._table.between(prefix, prefix + "\0") if prefix in self else Names()
            return (
                Names([*itself.leaves, *self.under(prefix).leaves])
                if itself
                else self.under(prefix)
            )

    def set_over(self, prefix: str) -> str | None:
        """The outermost set that is this prefix, or covers it."""
        sets, found = self._prefixes.sets, None
        for above in prefixes(prefix) if sets else ():
            found = above if above in sets else found
        return found

    def timed_set_over(self, prefix: str) -> str | None:
        """Returns the outermost set with a deadline that is this prefix, or covers it."""
        if self._prefixes.soonest() == math.inf:
            return None
        records = ((above, self.record(above)) for above in reversed(list(prefixes(prefix))))
        return next((above for above, record in records if record and record.expires), None)

    def sets_at(self, prefix: str) -> list[str]:
        """Those that the prefix covers."""
        with self._lock:
            return [prefix] * (prefix in self._prefixes.sets) + self._prefixes.sets_under(prefix)

    def first_under(self, prefix: str) -> str | None:
        with self._lock:
            return self._table.first_between(*span(prefix))

    def between(self, low: str, high: str | None, most: int) -> Names:
        """The first `most` names from `low` on and below `high`, and perhaps some more."""
        with self._lock:
            return self._table.between(low, high, most)

    def record(self, prefix: str) -> SetRecord | None:
        with self._lock:
            return self._prefixes.record(prefix)

    def older(self, prefix: str | None = None) -> list[Frozen]:
        """The older versions of a set, or of all in the order of their prefixes. Newest first."""
        with self._lock:
            older = self._prefixes.older
            wanted = sorted(older) if prefix is None else [prefix]
            return [version for one in wanted for version in older.get(one, ())]

    def revisions(self, prefix: str) -> list[int]:
        """Returns those of a set's versions that no change can amend, newest first."""
        with self._lock:
            record, older = self.record(prefix), [one.revision for one in self.older(prefix)]
            return [record.revision, *older] if record and record.version else older

    def history(self) -> list[tuple[str, Retained]]:
        """`older` for all sets, as they are now."""
        with self._lock:
            return [(version.prefix, version.now()) for version in self.older()]

    def newest(self, prefix: str) -> Retained:
        """All that lies under a prefix now."""
        with self._lock:
            record, names = self.record(prefix), self.under(prefix)
            if not (revision := self.set_revision(prefix, names)):
                hint = "fetch() reads that tensor" if prefix in self else "check its spelling"
                raise NotFound(f"nothing lies under the prefix {prefix!r}; {hint}")
            sets = self._prefixes.sets
            nested = {p: (sets[p].attrs, sets[p].keep) for p in self._prefixes.sets_under(prefix)}
            return Retained(revision, names, record.attrs if record else {}, nested)

    def name_revision(self, name: str) -> int:
        entry = self.find(name)
        return entry.revision if entry else 0

    def set_revision(self, prefix: str, names: Names | None = None) -> int:
        """The revision of the latest change below a prefix, or 0. A caller may have its `names`."""
        with self._lock:
            names = self.under(prefix) if names is None else names
            return max(self._prefixes.revision(prefix), names.revision())

    def latest_revision(self, name: str) -> int:
        """The revision of the latest change at or below a name. 0 if there is nothing."""
        with self._lock:
            return max(self.name_revision(name), self.set_revision(name))

    def shared_over(self, prefix: str) -> str | None:
        """The prefix of the cluster set that is this prefix, or covers it."""
        shared = self.shared
        return next((above for above in prefixes(prefix) if above in shared), None)

    def version_at(self, prefix: str) -> str:
        """The version of the cluster set that is bound at this very prefix, if one is."""
        record = self.record(prefix)
        return record.version if record else ""

    def own_name_under(self, prefix: str) -> str | None:
        """A name of this server's own that lies where a cluster set belongs, and keeps it out."""
        with self._lock:
            return None if self.version_at(prefix) else self.first_under(prefix)

    def check_unshared(self, prefix: str, *, removal: bool = False) -> None:
        """Refuses a change just below a prefix that a cluster set has.

        Local names that lay there before the cluster took the prefix may still be removed.
        """
        if self.shared and (shared := self.shared_over(prefix)):  # noqa: SIM102
            if not removal or self.version_at(shared):
                raise Conflict(
                    f"{shared!r} is a cluster set, which can only be replaced whole, with "
                    "replicas=N or `load --replicas N`, or deleted by its own prefix, with "
                    "delete_all or `rm -r`"
                )

    def check_changeable(self, name: str) -> None:
        """Refuses a change to a cluster set's member early, whether or not the set is here."""
        if self.shared:
            self.check_unshared(parent(check_name(name)), removal=name in self)

    def check_room(self, added: int) -> None:
        held = self._table.count + len(self._prefixes.sets) + self._older_names
        if added > 0 and held + added > self.max_tensors:
            older = f", {self._older_names} in older versions" if self._older_names else ""
            raise OutOfMemory(
                f"the store holds {held} tensors and sets{older}, and its limit is "
                f"{self.max_tensors}; delete some or raise --max-tensors"
            )

    def contents(self) -> Contents:
        """It copies the list of leaves, and the sets' records."""
        with self._lock:
            sets = dict(dict.items(self._prefixes.sets))  # In any order, which is far faster.
            removals = dict(dict.items(self._prefixes.removals))
            history = {p: list(map(Frozen.now, old)) for p, old in self._prefixes.older.items()}
            names = Names(self._table.leaves.copy())
            return Contents(self.revision, names, sets, removals, history, self.spaces)
