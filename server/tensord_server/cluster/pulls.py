"""Brings a version here from its replicas: once, however many ask, and only what has changed.

Every byte is checked against the publisher's digests, whether it arrives or is here already.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from tensord._common.places import DEFAULT_PLACE
from tensord._common.sizes import format_size
from tensord._common.threads import ElasticThreads
from tensord.errors import NotFound, OutOfMemory, TensordError, Unavailable
from tensord_server.cluster.manifests import digests_in
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.replicas import Replica, Replicas
from tensord_server.cluster.room import shed
from tensord_server.cluster.sources import Sources, Unwanted
from tensord_server.cluster.transfers import Transfer
from tensord_server.cluster.view import Record
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Fragmented, Place
from tensord_server.memory.transfer import Target
from tensord_server.rpc import decode
from tensord_server.sets.building import build, check_attrs
from tensord_server.sets.claims import claimed
from tensord_server.store.store import Store
from tensord_server.tensors.deltas import Deltas
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import on_holder

CAUSES = ("read", "replica", "follow", "repair")
_CALLER_CHECK_S = 0.25
_REVISIONS_NAMED = 16

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Pulls:
    _store: Store
    _replicas: Replicas
    _mirror: Mirror
    _peers: Peers
    _on_end: Callable[[], None]

    def __post_init__(self) -> None:
        self.completed: Counter[str] = Counter()  # By cause, as is the next.
        self.failed: Counter[str] = Counter()
        self.pulled_bytes = self.pulled_for_bytes = self.reused_bytes = self.mismatches = 0
        self.seconds = 0.0
        self.failed_at: dict[str, float] = {}  # By version, on the monotonic clock.
        self._pool = self._store.pool
        self._changed = threading.Condition()
        self._jobs: dict[str, Future[None]] = {}  # By version.
        self._causes: dict[str, str] = {}
        self._busy: set[str] = set()  # A prefix has one pull at a time, so each builds on the last.
        self._threads = ElasticThreads("tensord-pull")
        self._patchers = ElasticThreads("tensord-patch")
        self._stopped = False

    def start(self, record: Record, cause: str) -> Future[None]:
        """Starts a pull, which succeeds once the version is staged or is no longer wanted."""
        with self._changed:
            if self._stopped:
                raise Unavailable("this server is stopping")
            if record.version not in self._jobs:
                self._jobs[record.version] = self._threads.submit(self._run, record, cause)
                self._causes[record.version] = cause
            return self._jobs[record.version]

    def finish(self, record: Record, cause: str, caller_is_there: Callable[[], bool]) -> None:
        """Starts a pull and waits for it. It goes on if the caller leaves."""
        with self._changed:
            is_others = self._causes.get(record.version) == "follow"
            job = self.start(record, cause)
        while not wait([job], _CALLER_CHECK_S).done:
            if not caller_is_there():
                raise Unavailable("the caller has gone")
        if is_others and isinstance(job.exception(), OutOfMemory):  # A reader may drop more.
            self.finish(record, cause, caller_is_there)
        elif (error := job.exception()) is not None:
            kind = type(error) if isinstance(error, TensordError) else TensordError
            left = self._store.catalog.revisions(record.prefix)[:_REVISIONS_NAMED]
            rest = (
                f". This server still has the revisions {', '.join(map(str, left))}; read one "
                "with revision=, or roll back to it"
            )
            raise kind(f"cannot pull {record.prefix!r}: {error}" + (rest if left else ""))

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
        self._peers.close()
        self._threads.shutdown()
        self._patchers.shutdown()

    def _run(self, record: Record, cause: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: record.prefix not in self._busy)
            self._busy.add(record.prefix)
        try:
            if record.version not in self._replicas.ids():
                self._pull(record, cause)
        except Unwanted:
            pass
        except Exception as error:
            is_ours = not isinstance(error, TensordError)
            log.warning("cannot pull %r: %s", record.prefix, error, exc_info=is_ours)
            with self._changed:
                self.failed[cause] += 1
                if not self._mirror.failure:  # An outage of etcd says nothing of the next try.
                    self.failed_at[record.version] = time.monotonic()
            raise
        finally:
            with self._changed:
                del self._jobs[record.version], self._causes[record.version]
                self._busy.remove(record.prefix)
                self._changed.notify_all()
            self._on_end()

    def _pull(self, record: Record, cause: str) -> None:
        started, prefix = time.monotonic(), record.prefix
        self._replicas.check_free(prefix)
        catalog = self._store.catalog
        catalog.check_room(
            record.tensors + (not catalog.record(prefix)) - len(catalog.under(prefix))
        )
        place = self._pool.place(
            record.place if record.place in self._pool.places else DEFAULT_PLACE
        )
        place.check_fits(record.nbytes)
        sources = Sources(self._mirror, self._peers, record)
        with self._store.request(uses=[prefix]):
            while (nbytes := self._try(record, place, sources, cause, started)) is None:
                continue
        sizes = format_size(nbytes), format_size(record.nbytes)
        level = logging.INFO if cause == "repair" else logging.DEBUG
        log.log(level, "pulled %r (%s), transferring %s of %s", prefix, cause, *sizes)

    def _try(
        self, record: Record, place: Place, sources: Sources, cause: str, started: float
    ) -> int | None:
        """Returns the bytes transferred, or None if it must start over."""
        prefix, (described_by, manifest) = record.prefix, sources.manifest()
        failed_before, deltas = sources.failures.copy(), Deltas(self._pool)
        members = decode.members(prefix, manifest.set)
        attrs, keys = check_attrs(manifest.set.attrs), members.first_keys()
        digests, versions = digests_in(manifest), self._store.catalog.versions
        with self._replicas.unchanged(prefix, place.name, digests) as kept:
            reused = {number: kept[key] for number, key in enumerate(keys) if key in kept}
            lacking = {k: v for k, v in zip(keys, members.values, strict=True) if k not in kept}
            nbytes = sum(value.nbytes for value in lacking.values())
            sizes = [place.allocator.aligned(value.nbytes) for value in lacking.values()]
            # The last version here goes only for a reader, or if the next cannot be lost as easily.
            is_safe = cause != "follow" or len(self._mirror.view.replicas(record.version)) > 1
            given = self._store, self._replicas, prefix, place, set(kept.values())
            make_room = partial(shed, *given, shown_too=is_safe and record.revision > 0)
            make_room(sum(sizes))
            place.warm_up(nbytes)
            transfer = Transfer(record, sources, digests, deltas, self._count_mismatch)
            fill, places = (
                partial(self._fill, record, transfer, lacking),
                [place.name] * len(lacking),
            )
            try:
                version = build(self._store, members, attrs, places, fill, reused=reused)
            except Fragmented:  # Readers' pins keep Compact from filling the place.
                spare_bytes = int(place.allocator.capacity_bytes - place.guaranteed_bytes)
                if make_room(place.free_bytes + spare_bytes):
                    return None
                raise
            with versions.releasing(version):
                version.id, version.keep, version.deltas_from = record.version, record.keep, deltas
                version.digests = {x.holder: digests[k] for k, x in version.tensors(keys).items()}
                replica = Replica(version)
                if record.digest not in ("", replica.digest):
                    sources.failures = failed_before  # The others were held to wrong digests.
                    sources.failures[described_by] = transfer.mismatch(described_by, "the set")
                    return None
                if transfer.has_bad_patch:  # A damaged base must not stay on as history.
                    with suppress(NotFound):
                        self._replicas.verify(record.base)
                with self._changed:
                    self.completed[cause] += 1
                    self.pulled_bytes += transfer.nbytes
                    self.pulled_for_bytes += nbytes
                    self.reused_bytes += record.nbytes - nbytes
                    self.seconds += time.monotonic() - started
                self._replicas.stage(replica, record.revision)
        return transfer.nbytes

    def _count_mismatch(self) -> None:
        with self._changed:
            self.mismatches += 1

    def _fill(
        self,
        record: Record,
        transfer: Transfer,
        values: dict[str, Incoming],
        targets: Sequence[Target],
    ) -> None:
        pairs = zip(values.items(), cast(Sequence[Holder], targets), strict=True)
        transfer.want({key: on_holder(v.dtype, v.shape, holder) for (key, v), holder in pairs})
        with (
            suppress(NotFound),
            self._replicas.using(record.base) as base,
            claimed(self._store, base, keys=values) as (bases,),
        ):
            transfer.patch(bases, self._patchers)
        transfer.finish()
