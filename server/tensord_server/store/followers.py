"""The followers of this server's sets. Each is the subject of a lease, and ends with it."""

import time
from dataclasses import dataclass, field

from tensord_server.store.leases import Leases


@dataclass(slots=True, eq=False)
class Follower:
    prefix: str
    name: str
    revision: int
    since: float = field(default_factory=time.monotonic)

    def note(self, revision: int) -> None:
        if revision != self.revision:
            self.revision, self.since = revision, time.monotonic()


def followers_by_prefix(leases: Leases) -> dict[str, list[Follower]]:
    found: dict[str, list[Follower]] = {}
    for _, follower in leases.with_subjects(Follower):
        found.setdefault(follower.prefix, []).append(follower)
    return found
