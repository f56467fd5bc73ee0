"""The drafts by prefix and tag, and the failed ones that some rank has yet to hear of.

A restarted job may use the same tag, and must not get the old attempt's error. The ages of a
writer's process and client tell a late rank from a restarted one.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tensord.errors import Conflict, Stopping, TensordError
from tensord.limits import MAX_WRITERS
from tensord_server.periodic import Periodic
from tensord_server.sets.building import check_attrs
from tensord_server.sets.drafts.draft import Draft, Writer, explained
from tensord_server.sets.drafts.meeting import Arrival, Terms
from tensord_server.sets.publishing import plan
from tensord_server.store.store import Store

_SWEEP_S = 0.25
_MAX_FAILURES, _REMEMBERED_S = 4096, 3600.0
_RESTART_S = 2.0  # For the failed ranks to come back, where a rank may be late or restarted.


@dataclass(slots=True, eq=False)
class _Failure:
    terms: Terms
    error: str
    revision: int  # Of the set. Once that changes, the job has moved on.
    ranks: set[int]  # Those that took part.
    told: set[int] = field(default_factory=set)
    at: float = field(default_factory=time.monotonic)

    def error_for(self, rank: int) -> Conflict:
        return Conflict(f"rank {rank} has come too late: {self.error}")


class Drafts:
    def __init__(self, store: Store) -> None:
        self.lock = threading.RLock()
        self._store = store
        self._drafts: dict[object, Draft] = {}
        self._failures: list[_Failure] = []  # Oldest first.
        # Writers that may have missed a failure, each with that and the time for its ranks to come.
        self._doubts: list[tuple[Writer, _Failure, float]] = []
        self._sweeper = Periodic("check of drafts", self._sweep, _SWEEP_S)

    def begin(self, given: Terms, arrival: Arrival, timeout_s: float | None) -> Writer:
        """Joins a draft. What would fail its commit fails now, if it can be known."""
        terms, writer = replace(given, options=replace(given.options, attrs={})), None
        key = (terms.prefix, terms.tag) if terms.tag else object()
        try:
            terms.check(arrival.rank, timeout_s)
            if (known := self._drafts.get(key)) and known.is_open and known.terms == terms:
                check_attrs(given.options.attrs)
                place_of = known.place_of_name  # Its first writer has checked the rest.
            else:
                _, place_of = plan(self._store, terms.prefix, given.options)
        except TensordError as error:
            self._refuse(terms, arrival, error)
            raise
        with self.lock:
            missed = self._missed_by(terms, arrival)
            if missed and arrival.client_since <= missed.at:
                raise missed.error_for(arrival.rank)
            while writer is None:
                if (draft := self._drafts.get(key)) is None or not draft.is_open:
                    draft = self._drafts[key] = self._new_draft(terms, place_of)
                writer = draft.join(terms, arrival, timeout_s or math.inf)
            if missed:
                self._doubts.append((writer, missed, time.monotonic() + _RESTART_S))
        writer.draft.add_attrs(arrival.rank, given.options.attrs)
        return writer

    def note_failure(self, terms: Terms, ranks: set[int], error: TensordError) -> None:
        if terms.tag and len(ranks) < terms.writers:
            revision = self._revision_of(terms.prefix)
            self._failures.append(_Failure(terms, str(error), revision, ranks))
            del self._failures[:-_MAX_FAILURES]

    def check_room(self) -> None:
        """Counts the drafts' keys against the limit on names, but for those that they replace."""
        catalog, keys = self._store.catalog, Counter[str]()
        for draft in self._open():
            keys[draft.terms.prefix] += len(draft.layout.tensors)
        if catalog.count_all() + keys.total() > catalog.max_tensors:
            catalog.check_room(sum(max(0, n - len(catalog.under(p))) for p, n in keys.items()))

    def close(self) -> None:
        self._sweeper.stop()
        for draft in self._open():
            draft.fail(Stopping(f"{draft.terms} has ended: the server is stopping"))

    def _new_draft(self, terms: Terms, place_of: Callable[[str], str]) -> Draft:
        return Draft(self, self._store, terms, place_of)

    def _revision_of(self, prefix: str) -> int:
        catalog = self._store.catalog
        return catalog.shared.get(prefix) or catalog.set_revision(prefix)

    def _remembered(self) -> set[tuple[str, str]]:
        """Returns the prefixes and tags of the failures that a late rank may still come to."""
        with self.lock:
            self._failures = [x for x in self._failures if time.monotonic() < x.at + _REMEMBERED_S]
            return {(failure.terms.prefix, failure.terms.tag) for failure in self._failures}

    def _open(self) -> list[Draft]:
        with self.lock:
            self._drafts = {key: draft for key, draft in self._drafts.items() if draft.is_open}
            return list(self._drafts.values())

    def _refuse(self, terms: Terms, arrival: Arrival, error: TensordError) -> None:
        """Ends the draft that a writer could not join, or the others would wait for it."""
        rank, ending = (
            arrival.rank,
            explained(terms, error, f"rank {arrival.rank} could not join it: "),
        )
        with self.lock:
            if self._missed_by(terms, arrival):
                return
            if (draft := self._drafts.get((terms.prefix, terms.tag))) and draft.is_open:
                draft.fail(ending, rank)
            elif rank < terms.writers <= MAX_WRITERS:
                self.note_failure(terms, {rank}, ending)

    def _missed_by(self, terms: Terms, writer: Arrival) -> _Failure | None:
        """Returns the oldest failure that may be this writer's own, and counts it as told."""
        key, rank = (terms.prefix, terms.tag), writer.rank
        for failure in [x for x in self._failures if (x.terms.prefix, x.terms.tag) == key]:
            is_known = rank in failure.ranks or rank in failure.told
            is_restart = (writer.client_since if is_known else writer.process_since) > failure.at
            has_moved_on = failure.revision != self._revision_of(terms.prefix)
            if is_restart or has_moved_on or time.monotonic() > failure.at + _REMEMBERED_S:
                self._failures.remove(failure)
            elif not is_known and rank < failure.terms.writers:
                failure.told.add(rank)
                if len(failure.ranks) + len(failure.told) == failure.terms.writers:
                    self._failures.remove(failure)
                return failure
        return None

    def _sweep(self) -> None:
        with self.lock:
            while self._doubts and self._doubts[0][2] < time.monotonic():
                writer, failure, _ = self._doubts.pop(0)
                if failure.ranks.isdisjoint(writer.draft.meeting.joined):
                    writer.draft.fail(failure.error_for(writer.rank), is_news=False)
        for draft in self._open():
            draft.check_deadline()
