"""Pulls whole pieces from several sources at once, so that the fast ones do more.

Each source takes as much as it can send in a tenth of a second, and then more. A *reserve* source
is one to be spared, such as the publisher. It is tried only if the pull is slow, and kept only if
it is several times as fast as the others together.
"""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from tensord._transport.cancel import Cancellation
from tensord.errors import TensordError
from tensord_server.cluster.orders import Piece
from tensord_server.tensors import geometry
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.tensor import Tensor

SLOW_S = 0.5  # A pull is slow if it will take so much longer.
_BATCH_S, _FIRST_BYTES, _MAX_BYTES, _MAX_SLICES = 0.1, 256 << 10, 32 << 20, 4096
_STRAGGLER_S = 0.4  # A batch that has taken so long is taken over by a source that is idle.
_PROBE_SHARE, _MAX_PROBE_BYTES, _RESERVE_FACTOR = 16, 4 << 20, 3
_MAX_SOURCES = 32
_CHANCES = 4  # A source is given up once so many of its batches have been taken over.


class Whole(Protocol):
    piece: Piece
    shard: int
    target: Tensor


W = TypeVar("W", bound=Whole)


class Slice(NamedTuple):
    """All of a piece, or some rows of it."""

    of: Whole
    piece: Piece
    target: Tensor

    def split(self, nbytes: int) -> list["Slice"]:
        """Cuts off about so many bytes, if it can."""
        target, (tile, box) = self.target, self.piece
        axis = next((axis for axis, dim in enumerate(box.shape) if dim > 1), None)
        if axis is None or target.dtype.is_string or target.nbytes <= nbytes:
            return [self]
        middle, parts = max(1, box.shape[axis] * nbytes // target.nbytes), []
        for low, high in ((0, middle), (middle, box.shape[axis])):
            view = target.viewed(
                geometry.index(target.geometry, [*[slice(None)] * axis, slice(low, high)])
            )
            start = (*box.start[:axis], box.start[axis] + low, *box.start[axis + 1 :])
            parts.append(Slice(self.of, Piece(tile, Box(start, view.shape)), view))
        return [*parts[0].split(nbytes), parts[1]] if middle == 1 else parts


@dataclass(slots=True, eq=False)
class _Source:
    address: str
    shards: Collection[int]
    is_reserve: bool
    batch: list[Slice] = field(default_factory=list)  # Under way.
    since: float = 0.0
    is_overtaken: bool = False
    call: Cancellation = field(default_factory=Cancellation)


class Striping(Generic[W]):
    """It does what it can. The caller must get what is then still lacking in another way."""

    def __init__(
        self,
        wanted: Sequence[W],
        download: Callable[[str, Sequence[Slice], Cancellation], None],
        on_filled: Callable[[W, set[str]], None],
    ) -> None:
        """`on_filled` gets each piece once all of it has arrived, with its sources."""
        self._download = download
        self._on_filled = on_filled
        self._changed = threading.Condition()
        self._queues = defaultdict[int, deque[Slice]](deque)  # By shard.
        self._missing: dict[Whole, int] = {one: one.target.nbytes for one in wanted}
        self._senders = defaultdict[Whole, set[str]](set)
        self._sources: list[_Source] = []
        self._taken: Counter[bool] = Counter()  # The bytes asked of each kind, by `is_reserve`.
        self._total = sum(self._missing.values())
        self._began, self._reserve_began = time.monotonic(), math.inf
        for one in wanted:
            self._queues[one.shard].append(Slice(one, one.piece, one.target))

    def run(
        self,
        regular: Mapping[str, Collection[int]],
        reserve: Mapping[str, Collection[int]],
        threads: Executor,
    ) -> None:
        """Each mapping has, for a source's address, the shards that it can send."""
        self._sources = [_Source(*one, is_reserve=False) for one in regular.items()]
        self._sources += (_Source(*one, is_reserve=True) for one in reserve.items())
        first, *others = self._sources = self._sources[:_MAX_SOURCES]
        jobs: list[Future[None]] = []
        try:
            jobs += (threads.submit(self._work, source) for source in others)
            self._work(first)
        finally:
            wait(jobs)  # They write to memory that the caller may free next.
        for job in jobs:
            job.result()

    def _work(self, source: _Source) -> None:
        try:
            for _ in range(_CHANCES):
                with suppress(TensordError):
                    self._pull_from(source)
                if not source.is_overtaken:
                    break
                with self._changed:  # It may only have stumbled. Its rival goes first.
                    self._put_back(source)
                    source.is_overtaken, source.call = False, Cancellation()
                    self._changed.wait_for(lambda: not self._has_work_for(source), _BATCH_S)
        finally:
            with self._changed:
                self._put_back(source)
                self._sources.remove(source)

    def _pull_from(self, source: _Source) -> None:
        nbytes = self._await_turn(source) if source.is_reserve else _FIRST_BYTES
        while nbytes and (taken := self._take(source, nbytes)):
            self._download(source.address, source.batch, source.call)
            seconds = time.monotonic() - source.since
            self._note_arrival(source)
            growth = 2 if seconds > _BATCH_S / 20 else 8  # A link may let a burst through.
            nbytes = int(min(growth * taken, taken * _BATCH_S / seconds, _MAX_BYTES))
            nbytes = max(nbytes, _FIRST_BYTES // 4)
            if source.is_reserve and not self._is_reserve_worth_it():
                nbytes = self._await_turn(source, has_lost=True)

    def _put_back(self, source: _Source) -> None:
        batch, source.batch = source.batch, []
        for one in batch:
            self._queues[one.of.shard].appendleft(one)
            self._taken[source.is_reserve] -= one.target.nbytes
        self._changed.notify_all()

    def _await_turn(self, source: _Source, *, has_lost: bool = False) -> int:
        """Waits until the pull is slow, and returns the bytes of a probe. 0 if it ends first.

        A source that `has_lost` against the others waits until those stand still.
        """
        with self._changed:
            while self._has_work_for(source):
                now, done = time.monotonic(), self._total - sum(self._missing.values())
                elapsed_s, left = now - self._began, self._total - done
                is_slow = elapsed_s > _BATCH_S and left * elapsed_s > SLOW_S * done
                if self._are_others_stuck() or (is_slow and not has_lost):
                    self._reserve_began = min(self._reserve_began, now)
                    count = sum(other.is_reserve for other in self._sources)
                    return max(1, min(left // _PROBE_SHARE, _MAX_PROBE_BYTES) // count)
                self._changed.wait(_BATCH_S / 2)
        return 0

    def _is_reserve_worth_it(self) -> bool:
        with self._changed:
            now = time.monotonic()
            own, others = (
                self._taken[True] / (now - self._reserve_began),
                self._taken[False] / (now - self._began),
            )
            return self._are_others_stuck() or own > _RESERVE_FACTOR * others

    def _are_others_stuck(self) -> bool:
        overdue = time.monotonic() - _STRAGGLER_S
        return all(x.is_reserve or (x.batch and x.since < overdue) for x in self._sources)

    def _has_work_for(self, source: _Source) -> bool:
        return any(self._queues[shard] for shard in source.shards) or bool(self._rivals(source))

    def _rivals(self, source: _Source) -> list[_Source]:
        """Returns the sources with a batch under way that this one could send."""
        busy = (other for other in self._sources if other.batch)
        return [other for other in busy if all(x.of.shard in source.shards for x in other.batch)]

    def _take(self, source: _Source, nbytes: int) -> int:
        """Gives a source its next batch, and returns its size. 0 once there is nothing for it."""
        with self._changed:
            while not (queues := [self._queues[x] for x in source.shards if self._queues[x]]):
                if not (rivals := self._rivals(source)):
                    return 0
                for rival in rivals:
                    if time.monotonic() > rival.since + _STRAGGLER_S:
                        rival.is_overtaken = True
                        rival.call.cancel()
                self._changed.wait(_BATCH_S / 2)
            taken, source.since = 0, time.monotonic()
            while (
                taken < nbytes
                and len(source.batch) < _MAX_SLICES
                and (queue := max(queues, key=len))
            ):
                first, *rest = queue.popleft().split(nbytes - taken)
                queue.extendleft(reversed(rest))
                source.batch.append(first)
                taken += first.target.nbytes
            self._taken[source.is_reserve] += taken
            return max(1, taken)

    def _note_arrival(self, source: _Source) -> None:
        with self._changed:
            batch, source.batch = source.batch, []
            for one in batch:
                self._missing[one.of] -= one.target.nbytes
                self._senders[one.of].add(source.address)
            filled = [one for one in dict.fromkeys(x.of for x in batch) if not self._missing[one]]
            self._changed.notify_all()
        for whole in filled:
            self._on_filled(whole, self._senders[whole])  # type: ignore[arg-type]
