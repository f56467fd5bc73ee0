"""Remembers failed drafts, so that a rank that arrives after the failure hears of it.

A restarted job may use the same tag, and must not get the old attempt's error. The ages of a
writer's process and client tell the two apart.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_FAILURES = 4096
_REMEMBERED_S = 3600.0


class Arrival(NamedTuple):
    """A writer's rank, and when its process and its client started, on the monotonic clock."""

    rank: int
    process_since: float
    client_since: float


@dataclass(slots=True, eq=False)
class Failure:
    prefix: str
    tag: str
    writers: int
    error: str
    revision: int  # Of the set. Once that changes, the job has moved on.
    first_ranks: set[int]  # Those that took part.
    told: set[int] = field(default_factory=set)
    at: float = field(default_factory=time.monotonic)


class Failures:
    """The caller has a lock."""

    def __init__(self) -> None:
        self._failures: list[Failure] = []  # Oldest first.

    def add(self, failure: Failure) -> None:
        if len(failure.first_ranks) < failure.writers:
            self._failures.append(failure)
            del self._failures[:-_MAX_FAILURES]

    def missed_by(
        self, prefix: str, tag: str, revision: Callable[[], int], writer: Arrival
    ) -> Failure | None:
        """Returns the oldest failure that may be this writer's own, and counts it as told."""
        for failure in [one for one in self._failures if (one.prefix, one.tag) == (prefix, tag)]:
            is_known = writer.rank in failure.first_ranks or writer.rank in failure.told
            started = writer.client_since if is_known else writer.process_since
            is_stale = (
                failure.revision != revision() or time.monotonic() > failure.at + _REMEMBERED_S
            )
            if is_stale or started > failure.at:
                self._failures.remove(failure)
            elif not is_known and writer.rank < failure.writers:
                failure.told.add(writer.rank)
                if len(failure.first_ranks) + len(failure.told) == failure.writers:
                    self._failures.remove(failure)
                return failure
        return None
