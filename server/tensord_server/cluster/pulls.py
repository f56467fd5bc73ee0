"""Brings a version here from its holders: once, however many ask, and only what has changed.

A holder serves only a few pulls at a time. Those turned away ask the other holders, whose number
grows with each pull, so a set spreads as a tree and not from its publisher alone.
"""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from tensord.dtypes import Array
from tensord.errors import Conflict, OutOfMemory, TensordError, Unavailable
from tensord.places import DEFAULT_PLACE
from tensord.sizes import format_size
from tensord.threads import ElasticThreads
from tensord.transports.link import Link
from tensord.v1 import cluster_service_pb2 as pb
from tensord.v1.tensor_service_pb2 import Item
from tensord_server.cluster.holdings import Holdings
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.versions import Version, first_keys, members_on
from tensord_server.cluster.view import Record
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import inlets
from tensord_server.rpc import decode
from tensord_server.tensors.incoming import Incoming, receive

T = TypeVar("T")

CAUSES = ("read", "replica", "follow", "repair")
_BUSY_RETRY_S = 0.05
_CALLER_CHECK_S = 0.25

log = logging.getLogger(__name__)


class _Unwanted(Exception):
    """The version was replaced, deleted or abandoned before its bytes came."""


class Pulls:
    def __init__(
        self,
        pool: Pool,
        holdings: Holdings,
        mirror: Mirror,
        peers: Peers,
        on_end: Callable[[], None],
    ) -> None:
        self.address = ""  # This server's.
        self.completed: Counter[str] = Counter()  # By cause, as is the next.
        self.failed: Counter[str] = Counter()
        self.pulled_bytes = self.reused_bytes = 0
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
        except _Unwanted:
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
        request = pb.VersionRequest(version=record.version)
        manifest = self._from_a_holder(record, lambda link: link.call("Describe", request))
        items = decode.members(prefix, manifest.set)
        keys = first_keys(prefix, items)
        named = zip(manifest.set.members, manifest.digests, strict=True)
        digests = {member.key: digest for member, digest in named if member.HasField("value")}
        with self._holdings.unchanged(prefix, place.name, digests) as kept:
            lacking = [value for value, key in keys.items() if key not in kept]
            nbytes = sum(value.nbytes for value in lacking)
            if place.allocator.allocated_bytes + nbytes > place.sure_bytes:
                self._holdings.drop_replaced(prefix, orphan_too=True)
            place.warm_up(nbytes)
            with Scope(self._pool) as scope:
                holders = {value: kept[key] for value, key in keys.items() if key in kept}
                holders.update(self._receive(scope, record, place.name, lacking, keys))
                for value, holder in holders.items():
                    holder.digest = digests[keys[value]]
                members = members_on(prefix, items, holders)
                with self._changed:
                    self.completed[cause] += 1
                    self.pulled_bytes += nbytes
                    self.reused_bytes += record.nbytes - nbytes
                    self.seconds += time.monotonic() - started
                version = Version(record.version, prefix, dict(manifest.set.attrs), members)
                self._holdings.stage(version, record.revision)
        sizes = format_size(nbytes), format_size(record.nbytes)
        level = logging.INFO if cause == "repair" else logging.DEBUG
        log.log(level, "pulled %r (%s), transferring %s of %s", prefix, cause, *sizes)

    def _receive(
        self,
        scope: Scope,
        record: Record,
        place: str,
        values: Sequence[Incoming],
        keys: dict[Incoming, str],
    ) -> dict[Incoming, Holder]:
        request = pb.PullRequest(version=record.version, keys=[keys[value] for value in values])

        def fill(holders: Sequence[Holder]) -> None:
            def land(items: Sequence[Item]) -> Iterable[Array]:
                if [item.streamed_bytes for item in items] != [value.nbytes for value in values]:
                    raise Unavailable("it sent other tensors than its manifest has")
                return inlets(holders)

            if holders:
                self._from_a_holder(record, lambda link: link.download_into("Pull", request, land))

        try:
            holders = receive(scope, [(value, place) for value in values], fill)
        except OutOfMemory as error:
            total = format_size(sum(value.nbytes for value in values))
            raise OutOfMemory(f"it needs room for {total}. Partway through, {error}") from None
        return dict(zip(values, holders, strict=True))

    def _from_a_holder(self, record: Record, call: Callable[[Link], T]) -> T:
        """Tries the holders in random order, the publisher last, until each has failed once."""
        failures: dict[str, TensordError] = {}
        view, is_fresh = self._mirror.view, False
        while view.wants(record.prefix, record.version):
            sources = list(set(view.holders(record.version)) - {self.address, *failures})
            random.shuffle(sources)
            for source in sorted(sources, key=lambda source: source == record.publisher):
                try:
                    with self._peers.calling(source) as link:
                        return call(link)
                except Conflict:  # It is busy.
                    continue
                except TensordError as error:
                    failures[source] = error
            if any(source not in failures for source in sources):
                self._mirror.wait_for_change(view, _BUSY_RETRY_S)
                view, is_fresh = self._mirror.view, False
            elif sources or not is_fresh:
                view, is_fresh = self._mirror.refresh(), True
            else:
                causes = "; ".join(f"{source}: {error}" for source, error in failures.items())
                raise Unavailable(
                    f"no holder could send it. {causes}"
                    if causes
                    else "no server holds it; start one that did, or publish it again"
                )
        raise _Unwanted
