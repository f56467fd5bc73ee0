"""The catalog's data with its lock, and the lookups. Each lookup is of one moment."""

import itertools
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from tensord.errors import Conflict, NotFound, OutOfMemory
from tensord_server.catalog.changes import Contents, Follower, Recorder
from tensord_server.catalog.entries import Entry, Status
from tensord_server.catalog.leaves import Names
from tensord_server.catalog.names import check_name, covers, parent, prefixes, span
from tensord_server.catalog.prefixes import Prefixes
from tensord_server.catalog.table import Run, Table
from tensord_server.catalog.versions import SetRecord, Version, Versions
from tensord_server.defaults import QUEUES, SHARDS
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool


class Lookups:
    """No lookup visits the names under a prefix. Only a transaction changes these fields."""

    def __init__(self, pool: Pool, max_tensors: int) -> None:
        self.pool = pool
        self.max_tensors = max_tensors
        self.revision = time.time_ns() // 1000
        # The prefixes of cluster sets, held here or not, each with its newest known revision.
        # The dict is replaced, and never changed.
        self.shared: dict[str, int] = {}
        self.has_queues = False  # Then only they may change what lies under QUEUES.
        self.spaces: dict[str, Policy] = {}  # It too is replaced, and never changed.
        self.lock = threading.RLock()
        self.table = Table()
        self.prefixes = Prefixes(self.table)
        self.versions = Versions(pool.ledger, self.lock)
        self.older_names = 0  # In all older versions.
        self.name_bytes = self.lent_bytes = 0  # Of the heap: for names, and with the sets.
        self.followers: tuple[Follower, ...] = ()
        self.recorder: Recorder | None = None

    def __len__(self) -> int:
        return self.table.count

    def count_all(self) -> int:
        """Counts the names, the sets, and the members of their older versions."""
        return self.table.count + len(self.prefixes.sets) + self.older_names

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Entry | None:
        with self.lock:
            return self.table.get(name)

    def get(self, name: str) -> Entry:
        if (entry := self.find(name)) is not None:
            return entry
        if member := self.first_under(check_name(name)):
            raise NotFound(f"no tensor is named {name!r}; it is the prefix of {member!r}")
        raise NotFound(f"no tensor is named {name!r}; list the store to see its names")

    def rows(self, names: Sequence[str]) -> list[tuple[Entry, Holder | None]]:
        """Returns each name's entry and holder. The entry may be another name's; see `Entry.on`."""
        with self.lock:
            rows = self.table.rows(names)
            if None in rows:
                self.get(names[rows.index(None)])
            return rows  # type: ignore[return-value]

    def runs(self, names: Sequence[str]) -> list[Run]:
        """Returns the leaves in which some sorted names belong. An empty catalog has none."""
        with self.lock:
            return self.table.runs(names)

    def still_has(self, name: str, entry: Entry) -> bool:
        """Says whether the name has not been bound anew, or unbound, since it had that entry."""
        found = self.find(name)
        return found is not None and found.binding is entry.binding

    def status(self, name: str) -> Status:
        with self.lock:
            entry = self.get(name)
            return Status(name, entry, entry.revision)

    def under(self, prefix: str) -> Names:
        """Returns the names below a prefix. The empty prefix is above all names."""
        with self.lock:
            return self.table.between(*span(prefix))

    def covered(self, prefix: str) -> Names:
        """Returns the names under a prefix, and the tensor that has the prefix for its name."""
        with self.lock:
            itself = self.table.between(prefix, prefix + "\0") if prefix in self else Names()
            return (
                Names([*itself.leaves, *self.under(prefix).leaves])
                if itself
                else self.under(prefix)
            )

    def set_over(self, prefix: str) -> str | None:
        """Returns the outermost set that is this prefix, or covers it."""
        if not (sets := self.prefixes.sets):
            return None
        return min((above for above in prefixes(prefix) if above in sets), key=len, default=None)

    def timed_set_over(self, prefix: str) -> str | None:
        """Returns the outermost set with a deadline that is this prefix, or covers it."""
        if self.prefixes.soonest() == math.inf:
            return None
        records = ((above, self.record(above)) for above in reversed(list(prefixes(prefix))))
        return next((above for above, record in records if record and record.expires), None)

    def sets_at(self, prefix: str) -> list[str]:
        """Returns the sets that the prefix covers."""
        with self.lock:
            return [prefix] * (prefix in self.prefixes.sets) + self.prefixes.sets_under(prefix)

    def first_under(self, prefix: str) -> str | None:
        with self.lock:
            return self.table.first_between(*span(prefix))

    def between(self, low: str, high: str | None, most: int) -> Names:
        """Returns the first `most` names from `low` on and below `high`, and perhaps some more."""
        with self.lock:
            return self.table.between(low, high, most)

    def record(self, prefix: str) -> SetRecord | None:
        with self.lock:
            return self.prefixes.record(prefix)

    def older(self, prefix: str) -> tuple[Version, ...]:
        """Returns a set's older versions, newest first."""
        return record.older if (record := self.record(prefix)) else ()

    def retained(self) -> list[Version]:
        """Returns copies of all sets' older versions, by prefix and newest first."""
        with self.lock:
            having = sorted({version.prefix for version in self.versions if version.is_retained})
            return [replace(version) for prefix in having for version in self.older(prefix)]

    def revisions(self, prefix: str) -> list[int]:
        """Returns the revisions of a set's older versions, after that of a shown replica."""
        if (record := self.record(prefix)) is None:
            return []
        return [record.revision] * bool(record.version) + [one.revision for one in record.older]

    def newest(self, prefix: str) -> Version:
        """Returns all that lies under a prefix now. It may have no user once the lock is let go."""
        with self.lock:
            record, names, sets = self.record(prefix), self.under(prefix), self.prefixes.sets
            if not (revision := self.set_revision(prefix, names)):
                hint = "fetch() reads that tensor" if prefix in self else "check its spelling"
                raise NotFound(f"nothing lies under the prefix {prefix!r}; {hint}")
            if known := self.versions.find(prefix, revision):
                return known
            nested = {p: (sets[p].attrs, sets[p].keep) for p in self.prefixes.sets_under(prefix)}
            version = Version(prefix, names, record.attrs if record else {}, revision, nested)
            if self.shared:
                version.digests = self.versions.digests_under(prefix)
            return version

    def name_revision(self, name: str) -> int:
        entry = self.find(name)
        return entry.revision if entry else 0

    def set_revision(self, prefix: str, names: Names | None = None) -> int:
        """Returns the revision of the latest change below a prefix, or 0.

        `names` are those there.
        """
        with self.lock:
            names = self.under(prefix) if names is None else names
            return max(self.prefixes.revision(prefix), names.revision())

    def latest_revision(self, name: str) -> int:
        """Returns the revision of the latest change at or below a name. 0 if there is nothing."""
        with self.lock:
            return max(self.name_revision(name), self.set_revision(name))

    def shared_over(self, prefix: str) -> str | None:
        """Returns the prefix of the cluster set that is this prefix, or covers it."""
        shared = self.shared
        return next((above for above in prefixes(prefix) if above in shared), None)

    def version_at(self, prefix: str) -> str:
        """Returns the version of the cluster set that is bound at this very prefix, if one is."""
        record = self.record(prefix)
        return record.version if record else ""

    def own_name_under(self, prefix: str) -> str | None:
        """Returns a name of this server's own that is in the way of a cluster set."""
        with self.lock:
            return None if self.version_at(prefix) else self.first_under(prefix)

    def check_unshared(self, prefix: str, *, removal: bool = False) -> None:
        """Refuses a change just below a prefix that a cluster set has.

        Local names that lay there before the cluster took the prefix may still be removed.
        """
        if self.has_queues and covers(QUEUES, prefix):
            raise Conflict(f"{QUEUES!r} has the items of queues, which only a queue's calls change")
        if self.shared and (shared := self.shared_over(prefix)):
            if shared == SHARDS:
                raise Conflict(
                    f"{SHARDS!r} has the shards of cluster sets, which cannot be changed"
                )
            if not removal or self.version_at(shared):
                raise Conflict(
                    f"{shared!r} is a cluster set, which can only be replaced whole, with "
                    "replicas=N or `load --replicas N`, or deleted by its own prefix, with "
                    "delete_all or `rm -r`"
                )

    def check_changeable(self, name: str) -> None:
        """Refuses a change to a cluster set's member early, whether or not the set is here."""
        if self.shared or self.has_queues:
            self.check_unshared(parent(check_name(name)), removal=name in self)

    def check_room(self, added: int) -> None:
        held = self.count_all()
        if added > 0 and held + added > self.max_tensors:
            older = f", {self.older_names} in older versions" if self.older_names else ""
            raise OutOfMemory(
                f"the store holds {held} tensors and sets{older}, and its limit is "
                f"{self.max_tensors}; delete some or raise --max-tensors"
            )

    def contents(self) -> Contents:
        """Returns all of the catalog, for which it copies the list of leaves and the sets."""
        with self.lock:
            sets = dict(dict.items(self.prefixes.sets))  # In any order, which is far faster.
            removals = dict(dict.items(self.prefixes.removals))
            for prefix, older in itertools.groupby(self.retained(), attrgetter("prefix")):
                sets[prefix] = sets[prefix]._replace(older=tuple(older))
            names = Names(self.table.leaves.copy())
            return Contents(self.revision, names, sets, removals, self.spaces)
