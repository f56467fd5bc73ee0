"""The catalog as the store sees it: transactions, followers and frozen versions."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

from tensord.errors import Conflict, NotFound
from tensord_server.catalog.changes import Change, Contents, Follower
from tensord_server.catalog.frozen import Frozen
from tensord_server.catalog.rewrites import Expiry
from tensord_server.catalog.state import Reader, State
from tensord_server.catalog.transactions import Transaction
from tensord_server.catalog.versions import Version

_REVISIONS_NAMED = 16


class Catalog(State):
    def transaction(self, adding: Version | None = None) -> Transaction:
        """No other change comes between the lookups and the commit in its block, so keep it short.

        To bind a version, name it here. Its holders must be alive.
        """
        return Transaction(self, adding)

    def follow(self, follower: Follower) -> None:
        with self._lock:
            self._followers += (follower,)

    def unfollow(self, follower: Follower) -> None:
        with self._lock:
            self._followers = tuple(other for other in self._followers if other != follower)

    @contextmanager
    def keeping(self, prefix: str) -> Iterator[None]:
        """What is removed under the prefix during the block is freed only at its end."""
        with self._lock:
            self._readers.append(reader := Reader(prefix, self.revision))
        try:
            yield
        finally:
            with self._lock:
                self._readers.remove(reader)
                unread = [change for change in reader.kept if not self._keep(change)]
            self._free([leaf for change in unread for leaf in change.removed])

    def freeze(self, prefix: str, revision: int | None = None) -> Frozen:
        """The newest version under a prefix, or the one at that revision. `thaw` it after use."""
        with self._lock:
            for version in self._freezer.of(prefix):
                if version.revision == revision:
                    return self._freezer.use(version)
            newest = self.newest(prefix)
            if revision not in (None, newest.revision):
                known = [newest.revision, *(version.revision for version in self.older(prefix))]
                more = len(known) > _REVISIONS_NAMED
                raise NotFound(
                    f"{prefix!r} has no version at revision {revision}; this server has "
                    f"{', '.join(map(str, known[:_REVISIONS_NAMED]))}{' and more' * more}. "
                    "Publish with keep=N to retain more"
                )
            return self._freezer.use(self._freezer.newest(prefix, newest))

    def reuse(self, version: Frozen) -> Frozen:
        """Adds a user to a version that has one."""
        with self._lock:
            assert version.users
            return self._freezer.use(version)

    def thaw(self, version: Frozen) -> None:
        with self._lock:
            leaves = self._freezer.leave(version)
        self._freezer.thaw(leaves)

    def announce(self, shared: dict[str, int]) -> None:
        """Sets `shared`. Followers hear of the prefixes that this concerns."""
        with self._lock:
            news = [prefix for prefix, _ in shared.items() ^ self.shared.items()]
            self.shared = shared
            self.revision = max([self.revision, *shared.values()])  # A wait may return any.
            if news:
                self._tell(Change(self.revision, prefixes=news))

    def restore(self, contents: Contents) -> int:
        """Fills an empty catalog, at the revision that it returns. Each name keeps its own."""
        self._ledger.retain(contents.names.holders())
        with self._lock:
            assert not self._table.count
            self.revision = max(time.time_ns() // 1000, contents.revision) + 1
            self._table.replace("", None, contents.names.leaves)
            self._prefixes.removals.update(contents.removals)
            self.spaces = contents.spaces
            for prefix, record in contents.sets.items():
                older = [Frozen(prefix, *version) for version in contents.history.get(prefix, ())]
                self._prefixes.put(prefix, record, record.revision, older)
            self._prefixes.describe_changes(None)
            self._name_bytes = contents.names.heap_bytes
            self._turn_over(Change(self.revision))
            self._lent_bytes = self._name_bytes + self._prefixes.heap_bytes
            self._heap.allocator.lend(self._lent_bytes, force=True)
            self._tell(Change(self.revision, prefixes=[""], expires=self.next_expiry()))
            return self.revision

    def unshare(self) -> None:
        """Makes restored replicas of cluster sets this server's own, for one in no cluster."""
        with self.transaction() as transaction:
            transaction.unshare()

    def next_expiry(self) -> float:
        """On the monotonic clock. It looks at every leaf."""
        with self._lock:
            names: float = min(map(attrgetter("soonest"), self._table.leaves), default=math.inf)
            return min(names, self._prefixes.soonest())

    def expire(self, now: float) -> None:
        """Removes the sets that are due by this time, each whole, and then the names that are."""
        with self._lock:
            due = self._prefixes.due(now)
        for prefix in due:
            with self.transaction() as transaction, suppress(Conflict):  # It has a cluster set.
                if (record := self.record(prefix)) and (record.expires or math.inf) <= now:
                    transaction.drop_all(prefix, itself=False)
        (expiry := Expiry(now)).over(self.under("").leaves)
        with self.transaction() as transaction:
            transaction.expire(expiry)
