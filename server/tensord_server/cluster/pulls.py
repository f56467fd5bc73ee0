"""The pulls under way: one for each copy, however many ask, and their counts."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

from tensord._common.sizes import format_size
from tensord._common.threads import ElasticThreads
from tensord.errors import OutOfMemory, TensordError, Unavailable
from tensord.results import PullInfo
from tensord_server.catalog import Catalog
from tensord_server.cluster.assembly import Assembly, Pulled
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.progress import Progress
from tensord_server.cluster.sources import Sources, Unwanted
from tensord_server.cluster.transfers import LARGE_BYTES
from tensord_server.memory.accounts import reworded
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store

CAUSES = ("read", "replica", "follow", "repair")
_CALLER_CHECK_S = 0.25
_REVISIONS_NAMED = 16
_MAX_BEHIND = 4096
_MAX_DESCRIBED = 16
_WHOLE_RUN = 8  # So many large pulls in a row with no delta are worth a warning.
_MAX_FOLLOWING = 8  # The selections that are pulled unasked at once.

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Job:
    order: Order
    cause: str
    done: Future[None] = field(init=False)
    progress: Progress = field(default_factory=Progress)
    position: int | None = None  # In its tree, once it has asked for one.
    joining: threading.Lock = field(default_factory=threading.Lock)  # It is held while it asks.


@dataclass(eq=False)
class Pulls:
    _store: Store
    _copies: Copies
    _descriptions: Descriptions
    _mirror: Mirror
    _marks: Marks
    _peers: Peers
    _on_end: Callable[[], None]

    def __post_init__(self) -> None:
        self.completed: Counter[str] = Counter()  # By cause, as is the next.
        self.failed: Counter[str] = Counter()
        self.pulled_bytes = self.pulled_for_bytes = self.reused_bytes = self.mismatches = 0
        self.seconds = 0.0
        self.failed_at: dict[str, float] = {}  # By the copy's id, on the monotonic clock.
        self._changed = threading.Condition()
        self._jobs: dict[str, _Job] = {}  # By the copy's id.
        self._busy: set[object] = (
            set()
        )  # A series has one pull at a time, so each builds on the last.
        self._behind: set[object] = set()  # The series whose last pull lost its version.
        self._threads = ElasticThreads("tensord-pull")
        self._patchers = ElasticThreads("tensord-patch")
        self._stopped = False
        self._last: dict[str, _Job] = {}  # By prefix, the last pull that has ended.
        self._whole_runs: Counter[str] = Counter()  # By prefix, the pulls in a row with no delta.

    def sources(self, order: Order) -> Sources:
        return Sources(self._mirror, self._marks, self._peers, order, Progress())

    def running(self) -> list[PullInfo]:
        return list(map(self._info, self._jobs.copy().values()))

    def infos(self, prefix: str) -> list[PullInfo]:
        """Describes a set's pulls that are under way, and then the last that has ended."""
        last = [self._info(job)] if (job := self._last.get(prefix)) else []
        return [one for one in self.running() if one.prefix == prefix][:_MAX_DESCRIBED] + last

    def abandon(self, prefix: str) -> None:
        """Has the pulls of a set that nobody has asked for keep nothing."""
        for job in self._jobs.copy().values():
            if job.cause == "follow" and job.order.record.prefix == prefix:
                job.progress.is_abandoned = True

    def _info(self, job: _Job) -> PullInfo:
        record = job.order.record
        named = self._mirror.view.find(record.prefix, record.version) or record
        return job.progress.info(record.prefix, named.revision, job.cause)

    def _note_end(self, job: _Job, error: str) -> None:
        job.progress.end(error)
        prefix, sets = job.order.record.prefix, self._mirror.view.sets
        ended = _Job(
            Order(job.order.record), job.cause, job.progress
        )  # It holds no error's frames.
        with self._changed:
            self._last = {at: one for at, one in self._last.items() if at in sets} | {prefix: ended}
            self._whole_runs = Counter({at: n for at, n in self._whole_runs.items() if at in sets})
            info = self._info(job)
            is_whole = all(not one.is_delta for one in info.sources)
            if is_whole and sum(one.nbytes for one in info.sources) >= LARGE_BYTES:
                self._whole_runs[prefix] += 1
                if self._whole_runs[prefix] == _WHOLE_RUN:
                    text = "the last %d pulls of %r have been whole, because %s"
                    log.warning(text, _WHOLE_RUN, prefix, info.why_whole)
            elif not is_whole:
                del self._whole_runs[prefix]

    def follow(self, order: Order) -> None:
        """Starts a pull that nobody waits for, unless it has just failed or many are under way."""
        with self._changed:
            count = sum(
                x.cause == "follow" and bool(x.order.selection) for x in self._jobs.values()
            )
            if order.id not in self.failed_at and not (order.selection and count >= _MAX_FOLLOWING):
                self.start(order, "follow")

    def start(self, order: Order, cause: str) -> _Job:
        """Starts a pull, which succeeds once the copy is here. It may raise `Unwanted`."""
        with self._changed:
            if self._stopped:
                raise Unavailable("this server is stopping")
            if (job := self._jobs.get(order.id)) is None:
                job = _Job(order, cause)
                job.done = self._threads.submit(self._run, job)
                self._jobs[order.id] = job
            return job

    def finish(self, order: Order, cause: str, caller_is_there: Wanted) -> bool:
        """Starts a pull and waits for it. It goes on if the caller leaves.

        Returns False if the version has gone, or is no longer the newest.
        """
        job = self.start(order, cause)
        _await(job, caller_is_there)
        if (error := job.done.exception()) is None or isinstance(error, Unwanted):
            return error is None
        if job.cause == "follow" and isinstance(error, OutOfMemory):  # A reader may drop more.
            return self.finish(order, cause, caller_is_there)
        prefix = order.record.prefix
        left = revisions_left(self._store.catalog, prefix)
        raise reworded(error, f"cannot pull {prefix!r}: {error}{left}")

    def await_own(self, copy: str, position: int, caller_is_there: Wanted) -> None:
        """Waits for this server's pull of a copy, if it is ahead of that position in the tree.

        So no two servers ever wait for each other.
        """
        if (job := self._jobs.get(copy)) is not None:
            with job.joining:
                is_ahead = job.position is not None and job.position < position
            if is_ahead:
                _await(job, caller_is_there)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
        self._peers.close()
        self._threads.shutdown()
        self._patchers.shutdown()

    def _run(self, job: _Job) -> None:
        order, record = job.order, job.order.record
        with self._changed:
            self._changed.wait_for(lambda: order.series not in self._busy)
            self._busy.add(order.series)
        try:
            is_read = order.selection is not None and job.cause == "read"
            if not (is_read or self._mirror.view.wants(record.prefix, record.version)):
                raise Unwanted
            if not self._copies.has(order):
                self._pull(job)
                self._note_end(job, "")
                self._behind.discard(order.series)
        except Unwanted:
            if record.prefix in self._mirror.view.sets and len(self._behind) < _MAX_BEHIND:
                self._behind.add(order.series)
            raise
        except Exception as error:
            is_ours = not isinstance(error, TensordError)
            self._note_end(job, str(error))
            log.warning("cannot pull %r: %s", record.prefix, error, exc_info=is_ours)
            with self._changed:
                self.failed[job.cause] += 1
                if not self._mirror.failure:  # An outage of etcd says nothing of the next try.
                    self.failed_at[order.id] = time.monotonic()
            raise
        finally:
            with self._changed:
                del self._jobs[order.id]
                self._busy.remove(order.series)
                self._changed.notify_all()
            self._on_end()

    def _pull(self, job: _Job) -> None:
        sources = Sources(self._mirror, self._marks, self._peers, job.order, job.progress)

        def join_tree() -> None:
            with job.joining:
                job.position = sources.join_tree()

        Assembly(
            self._store,
            self._mirror,
            self._marks,
            self._copies,
            self._descriptions,
            sources,
            self._patchers,
            job.order,
            job.cause,
            job.order.series in self._behind,
            join_tree,
            self._count_mismatch,
            partial(self._count, job, time.monotonic()),
        ).run()

    def _count(self, job: _Job, started: float, pulled: Pulled) -> None:
        with self._changed:
            self.completed[job.cause] += 1
            self.pulled_bytes += pulled.transferred
            self.pulled_for_bytes += pulled.changed
            self.reused_bytes += pulled.reused
            self.seconds += time.monotonic() - started
        sizes = format_size(pulled.transferred), format_size(pulled.changed + pulled.reused)
        level = logging.INFO if job.cause == "repair" else logging.DEBUG
        log.log(
            level,
            "pulled %r (%s), transferring %s of %s",
            job.order.record.prefix,
            job.cause,
            *sizes,
        )

    def _count_mismatch(self) -> None:
        with self._changed:
            self.mismatches += 1


def revisions_left(catalog: Catalog, prefix: str) -> str:
    """Returns a sentence for the error of a read that has failed, if there are any."""
    if not (left := catalog.revisions(prefix)[:_REVISIONS_NAMED]):
        return ""
    return (
        f". This server still has the revisions {', '.join(map(str, left))}; read one with "
        "revision=, or roll back to it"
    )


def _await(job: _Job, caller_is_there: Wanted) -> None:
    while not wait([job.done], _CALLER_CHECK_S).done:
        if not caller_is_there():
            raise Unavailable("the caller has gone")
