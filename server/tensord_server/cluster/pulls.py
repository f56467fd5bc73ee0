"""Brings a version here from its holders: once, however many ask, and only what has changed.

Every byte is checked against the publisher's digests, whether it arrives or is here already.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from tensord.dtypes import Array
from tensord.errors import OutOfMemory, TensordError, Unavailable
from tensord.places import DEFAULT_PLACE
from tensord.sizes import format_size
from tensord.threads import ElasticThreads
from tensord.transports.link import Link
from tensord.v1 import cluster_service_pb2 as pb
from tensord.v1.tensor_service_pb2 import Item
from tensord_server.cluster.digests import mismatches, seal
from tensord_server.cluster.holdings import Holdings
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.sources import Sources, Unwanted
from tensord_server.cluster.versions import Version, first_keys, members_on
from tensord_server.cluster.view import Record
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import inlets
from tensord_server.rpc import decode
from tensord_server.store import feeds
from tensord_server.tensors.incoming import Incoming, receive
from tensord_server.tensors.tensor import on_holder

CAUSES = ("read", "replica", "follow", "repair")
_CALLER_CHECK_S = 0.25

log = logging.getLogger(__name__)


class Pulls:
    def __init__(
        self,
        pool: Pool,
        holdings: Holdings,
        mirror: Mirror,
        peers: Peers,
        on_end: Callable[[], None],
    ) -> None:
        self.completed: Counter[str] = Counter()  # By cause, as is the next.
        self.failed: Counter[str] = Counter()
        self.pulled_bytes = self.reused_bytes = self.mismatches = 0
        self.seconds = 0.0
        self.failed_at: dict[str, float] = {}  # By version, on the monotonic clock.
        self._pool = pool
        self._holdings = holdings
        self._mirror = mirror
        self._peers = peers
        self._on_end = on_end
        self._changed = threading.Condition()
        self._jobs: dict[str, Future[None]] = {}  # By version.
        self._busy: set[str] = set()  # A prefix has one pull at a time, so each builds on the last.
        self._threads = ElasticThreads("tensord-pull")
        self._stopped = False

    def start(self, record: Record, cause: str) -> Future[None]:
        """The job ends well once the version is staged, or is no longer wanted."""
        with self._changed:
            if self._stopped:
                raise Unavailable("this server is stopping")
            if record.version not in self._jobs:
                self._jobs[record.version] = self._threads.submit(self._run, record, cause)
            return self._jobs[record.version]

    def finish(self, record: Record, cause: str, caller_is_there: Callable[[], bool]) -> None:
        """`start`, and waits. The pull goes on if the caller leaves."""
        job = self.start(record, cause)
        while not wait([job], _CALLER_CHECK_S).done:
            if not caller_is_there():
                raise Unavailable("the caller has gone")
        if (error := job.exception()) is not None:
            kind = type(error) if isinstance(error, TensordError) else TensordError
            raise kind(f"cannot pull {record.prefix!r}: {error}")

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
        self._peers.close()
        self._threads.shutdown()

    def _run(self, record: Record, cause: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: record.prefix not in self._busy)
            self._busy.add(record.prefix)
        try:
            if record.version not in self._holdings.ids():
                self._pull(record, cause)
        except Unwanted:
            pass
        except Exception as error:
            is_ours = not isinstance(error, TensordError)
            log.warning("cannot pull %r: %s", record.prefix, error, exc_info=is_ours)
            with self._changed:
                self.failed[cause] += 1
                self.failed_at[record.version] = time.monotonic()
            # A stop or an outage is no reason to give up what the next try can build on.
            if record.revision and not self._stopped and not self._mirror.failure:
                self._holdings.drop_replaced(record.prefix, orphan_too=False)
            raise
        finally:
            with self._changed:
                del self._jobs[record.version]
                self._busy.remove(record.prefix)
                self._changed.notify_all()
            self._on_end()

    def _pull(self, record: Record, cause: str) -> None:
        started, prefix = time.monotonic(), record.prefix
        self._holdings.check_free(prefix)
        self._holdings.check_room(prefix, record.tensors)
        place = self._pool.place(
            record.place if record.place in self._pool.places else DEFAULT_PLACE
        )
        place.check_fits(record.nbytes)
        sources = Sources(self._mirror, self._peers, record)
        while (nbytes := self._try(record, place, sources, cause, started)) is None:
            continue
        sizes = format_size(nbytes), format_size(record.nbytes)
        level = logging.INFO if cause == "repair" else logging.DEBUG
        log.log(level, "pulled %r (%s), transferring %s of %s", prefix, cause, *sizes)

    def _try(
        self, record: Record, place: Place, sources: Sources, cause: str, started: float
    ) -> int | None:
        """Returns the bytes transferred, or None if the manifest was not the publisher's."""
        prefix, (described_by, manifest) = record.prefix, sources.manifest()
        items = decode.members(prefix, manifest.set)
        attrs, keys = feeds.check_attrs(manifest.set.attrs), first_keys(prefix, items)
        named = zip(manifest.set.members, manifest.digests, strict=True)
        digests = {member.key: digest for member, digest in named if member.HasField("value")}
        with self._holdings.unchanged(prefix, place.name, digests) as kept:
            lacking = {value: key for value, key in keys.items() if key not in kept}
            nbytes = sum(value.nbytes for value in lacking)
            if place.allocator.allocated_bytes + nbytes > place.sure_bytes:
                self._holdings.drop_replaced(prefix, orphan_too=True)
            feeds.charge_meta(self._pool, items, attrs)
            place.warm_up(nbytes)
            with Scope(self._pool) as scope:
                holders = {value: kept[key] for value, key in keys.items() if key in kept}
                holders.update(self._receive(scope, record, place, sources, lacking, digests))
                version = Version(record.version, prefix, attrs, members_on(prefix, items, holders))
                if record.digest not in ("", version.digest):
                    sources.failures[described_by] = self._mismatch(record, described_by, "the set")
                    return None
                with self._changed:
                    self.completed[cause] += 1
                    self.pulled_bytes += nbytes
                    self.reused_bytes += record.nbytes - nbytes
                    self.seconds += time.monotonic() - started
                self._holdings.stage(version, record.revision)
        return nbytes

    def _receive(
        self,
        scope: Scope,
        record: Record,
        place: Place,
        sources: Sources,
        keys: dict[Incoming, str],
        digests: dict[str, bytes],
    ) -> dict[Incoming, Holder]:
        request = pb.PullRequest(version=record.version, keys=keys.values())

        def fill(holders: Sequence[Holder]) -> None:
            def land(items: Sequence[Item]) -> Iterable[Array]:
                if [item.streamed_bytes for item in items] != [value.nbytes for value in keys]:
                    raise Unavailable("it sent other tensors than its manifest has")
                return inlets(holders)

            def download(link: Link) -> None:
                link.download_into("Pull", request, land)
                pairs = zip(keys.items(), holders, strict=True)
                seal(tensors := {k: on_holder(v.dtype, v.shape, h) for (v, k), h in pairs})
                if wrong := mismatches(tensors, digests):
                    with suppress(TensordError):  # The first release cannot check its copy.
                        link.call("Verify", pb.VersionRequest(version=record.version))
                    raise self._mismatch(record, link.options.address, repr(wrong[0]))

            if holders:
                sources.ask(download)

        try:
            holders = receive(scope, [(value, place.name) for value in keys], fill)
        except OutOfMemory as error:
            total = format_size(sum(value.nbytes for value in keys))
            raise OutOfMemory(f"it needs room for {total}. Partway through, {error}") from None
        return dict(zip(keys, holders, strict=True))

    def _mismatch(self, record: Record, source: str, what: str) -> Unavailable:
        log.warning("%s sent a damaged %r: %s fails its digest", source, record.prefix, what)
        with self._changed:
            self.mismatches += 1
        return Unavailable(f"it sent damaged bytes: {what:.200} fails its digest")
