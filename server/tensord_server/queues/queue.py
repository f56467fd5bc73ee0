"""One queue: which items wait, which are taken, and the commits that add and finish them."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensord.errors import Conflict, InvalidArgument, NotFound, OutOfMemory, Stopping, Timeout
from tensord.limits import MAX_PUT_ITEMS, MAX_TAKE_ITEMS
from tensord.results import QueueStats
from tensord_server.catalog import Version
from tensord_server.defaults import QUEUES
from tensord_server.queues.log import Log, State, digest_of
from tensord_server.queues.segments import FINISHED, RETURNS, Form, Labels, Segment
from tensord_server.store.leases import REPEATED, STOPPING, UNGRANTED
from tensord_server.store.store import Store

_PRODUCERS = 64  # So many of the latest are known.
_PRODUCERS_NAMED = 12
_CALLER_CHECK_S = 1.0

log = logging.getLogger(__name__)

Item = int  # Its segment's number times MAX_PUT_ITEMS, plus its position. The lowest is the oldest.


class Refusal(NamedTuple):
    """Why a put has added nothing."""

    known: list[int]
    room: int


@dataclass(slots=True, eq=False)
class Batch:
    """The items under one lease."""

    queue: "Queue"
    runs: list[tuple[Segment, int, int]]  # Each with the bounds of its positions.
    items: list[Item]  # Empty once they are finished or given back.


def root_of(name: str) -> str:
    return f"{QUEUES}/{name}/+"


class Queue:
    """Its lock comes before the catalog's."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self._store = store
        self._lock = threading.Lock()
        self._log = Log(store, f"{root_of(name)}/log")
        self._state = State(0)
        self._segments: dict[int, Segment] = {}
        self._unsaved: set[Segment] = set()  # Their marks are newer than their sets'.
        self._next_number = 0
        self._forms: dict[str, Form] = {}  # Of the items that are there.
        self._ids: set[str] = set()  # Likewise.
        self._waiting: list[Item] = []  # A heap, as is the next.
        self._aside: list[Item] = []
        self._arriving = 0  # The items whose bytes are on their way.
        self._nbytes = 0
        self._producers: dict[str, float] = {}  # When each last put an item, the latest last.
        self._waits: dict[threading.Event, Callable[[], bool]] = {}
        self._end: Exception | None = None

    def restore(
        self,
        pages: Mapping[int, Mapping[str, str]],
        segments: Sequence[Segment],
        forms: dict[str, Form],
    ) -> None:
        """Takes up what is stored. The items that were taken are waiting again."""
        self._state, self._forms = self._log.restore(pages), forms
        numbers = [*map(int, self._state.marks), *(segment.number for segment in segments)]
        self._next_number = max(numbers, default=-1) + 1
        for segment in segments:
            if marks := self._state.marks.get(str(segment.number)):
                segment.marks[:] = bytes(map(max, segment.marks, marks.encode()))
                self._unsaved.add(segment)
            self._add(segment)
        self._save()

    @property
    def capacity(self) -> int:
        return self._state.capacity

    def set_capacity(self, capacity: int) -> None:
        with self._changing():
            if capacity != self.capacity:
                self._commit(replace(self._state, capacity=capacity), {}, [])

    def put(
        self,
        labels: Labels,
        forms: dict[str, Form],
        producer: str,
        build: Callable[[str], Version],
    ) -> Refusal | None:
        """Adds all of some items, or none. `build` receives their tensors, given their prefix."""
        digests, count, catalog = (
            list(map(digest_of, labels.ids)),
            len(labels.ids),
            self._store.catalog,
        )
        with self._changing():
            if (known := self._known(labels, digests)) or count > self._room():
                return Refusal(known, self._room())
            self._check_forms(forms)
            self._arriving += count
            number, self._next_number = self._next_number, self._next_number + 1
        try:
            version = build(f"{root_of(self.name)}/items/{number:012}")
            nbytes = sum(holder.nbytes for holder in version.members.holders())
            segment = Segment(number, version.prefix, labels, version.attrs, nbytes)
            with catalog.versions.releasing(version), self._changing():
                self._arriving, count = self._arriving - count, 0
                if known := self._known(labels, digests):  # A retry has overtaken it.
                    return Refusal(known, self._room())
                self._check_forms(forms)
                with catalog.transaction(version) as transaction:
                    transaction.replace_shared(version.prefix, version)
                self._forms = forms
                self._add(segment)
                self._producers.pop(producer, None)
                self._producers[producer] = time.monotonic()
                if len(self._producers) > _PRODUCERS:
                    del self._producers[next(iter(self._producers))]
        finally:
            if count:
                with self._lock:
                    self._arriving -= count
                    self._wake()
        return None

    def take(self, count: int, min_step: int | None, *, aside: bool) -> Batch | None:
        """Takes the oldest items, if there are so many. It drops the stale ones that it meets."""
        with self._changing():
            self._check_count(count)
            heap, fresh, stale = self._aside if aside else self._waiting, list[Item](), list[Item]()
            try:
                while heap and len(fresh) < count:
                    number, position = divmod(item := heapq.heappop(heap), MAX_PUT_ITEMS)
                    step = self._segments[number].labels.steps[position]
                    (stale if min_step and 0 <= step < min_step else fresh).append(item)
                    if len(stale) == MAX_TAKE_ITEMS:
                        self._finish(stale, None)
                self._finish(stale, None)
                if len(fresh) < count:
                    return None
                batch, fresh = Batch(self, self._runs(fresh), fresh), []
                return batch
            finally:
                for item in (*fresh, *stale):
                    heapq.heappush(heap, item)

    def acknowledge(self, batch: Batch | None, id: bytes) -> None:
        """Finishes the batch of that lease, unless that has been done."""
        digest = digest_of(f"\0{id.hex()}")
        with self._changing():
            if batch is not None and batch.queue is self and batch.items:
                self._finish(batch.items, digest)
            elif batch is not None and batch.queue is not self:
                raise NotFound(f"this batch is from a queue {self.name!r} that has been deleted")
            elif digest not in self._log.digests:
                raise Conflict(
                    f"this batch of {self.name!r} was not acknowledged, and its items have gone "
                    "back to the queue: the connection was lost, or the server has restarted"
                )

    def give_back(self, batch: Batch, cause: str) -> None:
        with self._lock:
            items, batch.items = batch.items, []
            if self._end is not None or not items:
                return
            was_aside = len(self._aside)
            for item in items:
                segment = self._segments[item // MAX_PUT_ITEMS]
                if cause not in (REPEATED, STOPPING, UNGRANTED):  # No consumer is to blame.
                    segment.note_return(item % MAX_PUT_ITEMS)
                    self._unsaved.add(segment)
                self._offer(segment, item % MAX_PUT_ITEMS)
            self._save()
            self._wake()
            count = len(self._aside) - was_aside
        if count:
            text = "%d items of %r have come back %d times, and are set aside. The last time, %r"
            log.warning(text, count, self.name, RETURNS, cause)

    def wait(
        self, count: int, deadline: float, is_wanted: Callable[[], bool], *, aside: bool
    ) -> None:
        """Waits for so many items, or with 0 for room."""

        def is_over() -> bool:
            if self._end is not None or count > self.capacity:
                return True
            return (
                len(self._aside if aside else self._waiting) >= count if count else self._room() > 0
            )

        with self._changing():
            self._waits[event := threading.Event()] = is_over
        try:
            self._store.leases.park(event, is_wanted, deadline, _CALLER_CHECK_S)
        finally:
            with self._lock:
                self._waits.pop(event, None)
        with self._changing():
            self._check_count(count or 1)
        if not event.is_set():
            raise Timeout(self._why_not(count))

    def stats(self) -> QueueStats:
        with self._lock:
            state, now, count = self._state, time.monotonic(), len(self._ids)
            return QueueStats(
                self.name,
                state.capacity,
                put=count + state.acknowledged + state.stale,
                waiting=len(self._waiting),
                taken=count - len(self._waiting) - len(self._aside),
                set_aside=len(self._aside),
                acknowledged=state.acknowledged,
                stale=state.stale,
                nbytes=self._nbytes,
                producers={name: now - at for name, at in reversed(self._producers.items())},
            )

    def delete(self) -> None:
        with self._changing(), self._store.catalog.transaction() as transaction:
            transaction.replace_shared(root_of(self.name), None)
            self._end = NotFound(f"the queue {self.name!r} has been deleted")

    def close(self) -> None:
        """Ends the waits, and refuses all later calls."""
        with self._lock:
            self._end = self._end or Stopping(STOPPING)
            self._wake()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            if self._end is not None:
                raise type(self._end)(*self._end.args)
            try:
                yield
            finally:
                self._wake()

    def _wake(self) -> None:
        for event in [event for event, is_over in self._waits.items() if is_over()]:
            del self._waits[event]
            event.set()

    def _room(self) -> int:
        return max(0, self.capacity - len(self._ids) - self._arriving)

    def _known(self, labels: Labels, digests: Sequence[str]) -> list[int]:
        pairs = enumerate(zip(labels.ids, digests, strict=True))
        return [at for at, (id, digest) in pairs if id in self._ids or digest in self._log.digests]

    def _check_count(self, count: int) -> None:
        if not 1 <= count <= min(self.capacity, MAX_TAKE_ITEMS):
            raise InvalidArgument(
                f"cannot take {count} items at once: {self.name!r} has a capacity of "
                f"{self.capacity}, and a batch has 1 to the limit of {MAX_TAKE_ITEMS}"
            )

    def _check_forms(self, forms: Mapping[str, Form]) -> None:
        if self._ids and forms != self._forms:
            key = min(k for k in {*forms, *self._forms} if forms.get(k) != self._forms.get(k))
            raise InvalidArgument(
                f"under {key!r:.200} this item has {forms.get(key, 'nothing')}, but those in "
                f"{self.name!r} have {self._forms.get(key, 'nothing')}"
            )

    def _add(self, segment: Segment) -> None:
        self._segments[segment.number] = segment
        self._nbytes += segment.nbytes
        for position, id in enumerate(segment.labels.ids):
            if segment.marks[position] != FINISHED:
                self._ids.add(id)
                self._offer(segment, position)

    def _offer(self, segment: Segment, position: int) -> None:
        heap = self._aside if segment.is_aside(position) else self._waiting
        heapq.heappush(heap, segment.number * MAX_PUT_ITEMS + position)

    def _runs(self, items: Iterable[Item]) -> list[tuple[Segment, int, int]]:
        runs: list[list[int]] = []
        for item in items:
            if runs and runs[-1][1] == item and item % MAX_PUT_ITEMS:
                runs[-1][1] += 1
            else:
                runs.append([item, item + 1])
        return [
            (self._segments[low // MAX_PUT_ITEMS], at := low % MAX_PUT_ITEMS, at + high - low)
            for low, high in runs
        ]

    def _finish(self, items: list[Item], batch_digest: str | None) -> None:
        """Removes items, as a batch or else as stale, and empties the list. Or it does nothing."""
        if not items:
            return
        marks, ids = dict[Segment, bytearray](), list[str]()
        for segment, low, high in self._runs(items):
            marks.setdefault(segment, segment.marks.copy())[low:high] = [FINISHED] * (high - low)
            ids += segment.labels.ids[low:high]
        state, digests = self._state, list(map(digest_of, ids))
        if batch_digest is None:
            state = replace(state, stale=state.stale + len(ids))
        else:
            state = replace(state, acknowledged=state.acknowledged + len(ids))
            digests.append(batch_digest)
        self._commit(state, marks, digests)
        self._ids.difference_update(ids)
        items.clear()

    def _commit(self, state: State, marks: Mapping[Segment, bytearray], digests: list[str]) -> None:
        pending = {**{segment: segment.marks for segment in self._unsaved}, **marks}
        state.marks = {str(segment.number): found.decode() for segment, found in pending.items()}
        self._log.commit(state, digests)
        self._state = state
        for segment, found in marks.items():
            segment.marks = found
            self._unsaved.add(segment)
        self._save()

    def _save(self) -> None:
        """Brings the segments' sets up to date. The log has what a full journal refuses."""
        with suppress(OutOfMemory), self._store.catalog.transaction() as transaction:
            for segment in list(self._unsaved):
                if segment.is_finished:
                    transaction.replace_shared(segment.prefix, None)
                    self._nbytes -= self._segments.pop(segment.number).nbytes
                else:
                    transaction.set_attrs(segment.prefix, segment.marked_attrs())
                self._unsaved.remove(segment)

    def _why_not(self, count: int) -> str:
        stats = self.stats()
        text = f"{stats.waiting} waiting, {stats.taken} taken and {stats.set_aside} set aside"
        if not count:
            return f"{self.name!r} is still full, with {text}; is a consumer running?"
        text = f"{self.name!r} still has too few for a batch of {count}, with {text}"
        named = list(stats.producers.items())
        if len(named) > _PRODUCERS_NAMED:  # The oldest are those that may have died.
            half = _PRODUCERS_NAMED // 2
            named = named[:half] + named[-half:]
        ages = ", ".join(f"{name!r:.80} {age:.1f} s ago" for name, age in named)
        return f"{text}. " + (
            f"Last puts: {ages}" if ages else "Nobody has put one since its server started"
        )
