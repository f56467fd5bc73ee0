"""The catalog as the store sees it: transactions, followers, and opening a version."""

import math
from operator import attrgetter

from tensord.errors import NotFound
from tensord_server.catalog.changes import Change, Follower
from tensord_server.catalog.lookups import Lookups
from tensord_server.catalog.rewrites import Expiry
from tensord_server.catalog.transactions import Transaction
from tensord_server.catalog.versions import Version

_REVISIONS_NAMED = 16


class Catalog(Lookups):
    def transaction(self, adding: Version | None = None) -> Transaction:
        """Returns a block in which no other change comes between the lookups and the commits.

        To bind a version, name it here. Its holders must be alive.
        """
        return Transaction(self, adding)

    def follow(self, follower: Follower) -> None:
        with self.lock:
            self.followers += (follower,)

    def unfollow(self, follower: Follower) -> None:
        with self.lock:
            self.followers = tuple(other for other in self.followers if other != follower)

    def open(self, prefix: str, revision: int | None = None) -> Version:
        """Acquires the newest version under a prefix, or the one at that revision."""
        with self.lock:
            version = (revision and self.versions.find(prefix, revision)) or self.newest(prefix)
            if revision not in (None, version.revision):
                known = [version.revision, *(older.revision for older in self.older(prefix))]
                more = len(known) > _REVISIONS_NAMED
                raise NotFound(
                    f"{prefix!r} has no version at revision {revision}; this server has "
                    f"{', '.join(map(str, known[:_REVISIONS_NAMED]))}{' and more' * more}. "
                    "Publish with keep=N to retain more"
                )
            return self.versions.acquire(version)

    def announce(self, shared: dict[str, int]) -> None:
        """Sets `shared`, and tells the followers of the prefixes that this concerns."""
        with self.lock:
            news = [prefix for prefix, _ in shared.items() ^ self.shared.items()]
            self.shared = shared
            self.revision = max([self.revision, *shared.values()])  # A wait may return any.
            if news:
                for follower in self.followers:
                    follower(Change(prefixes=news, revision=self.revision))

    def next_expiry(self) -> float:
        """Returns the next deadline on the monotonic clock, from a look at every leaf."""
        with self.lock:
            names: float = min(map(attrgetter("soonest"), self.table.leaves), default=math.inf)
            return min(names, self.prefixes.soonest())

    def expire(self, now: float) -> None:
        """Removes the sets that are due by this time, each whole, and then the names that are."""
        with self.lock:
            due = self.prefixes.due(now)
        for prefix in due:
            with self.transaction() as transaction:
                if (record := self.record(prefix)) and (record.expires or math.inf) <= now:
                    transaction.expire_set(prefix)
        (expiry := Expiry(now)).over(self.under("").leaves)
        with self.transaction() as transaction:
            transaction.expire(expiry)
