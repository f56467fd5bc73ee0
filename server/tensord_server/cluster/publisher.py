"""Publishes cluster sets.

A publish proposes the version in etcd, stores it or its shards where they were written, and has
other servers pull those. Then one transaction names it the newest.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tensord._common.threads import ElasticThreads
from tensord.errors import InvalidArgument, NotFound, Unavailable
from tensord.limits import MAX_REPLICAS
from tensord_server.catalog import Version
from tensord_server.cluster.assembly import place_of
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.manifests import Description, describe_whole
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order, Series
from tensord_server.cluster.recruiting import Recruiter
from tensord_server.cluster.replicas import LOST_AND_FOUND, Replica
from tensord_server.cluster.reuse import unchanged
from tensord_server.cluster.shards import Shard
from tensord_server.cluster.view import Record
from tensord_server.defaults import QUEUES, SHARDS
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.sets.deltas import prepare
from tensord_server.sets.digests import seal
from tensord_server.store.resolver import PublishOptions
from tensord_server.store.store import Store
from tensord_server.tensors.deltas import Deltas
from tensord_server.tensors.incoming import receive


@dataclass(eq=False)
class Publisher:
    _store: Store
    _mirror: Mirror
    _membership: Membership
    _marks: Marks
    _copies: Copies
    _descriptions: Descriptions
    _recruiter: Recruiter
    _commits: Commits

    def __post_init__(self) -> None:
        self._encoders = ElasticThreads("tensord-deltas")
        self._starting = threading.Lock()
        self._making: dict[Series, Future[None]] = {}
        self._is_stopped = False

    def stop(self) -> None:
        """Waits for the deltas that are being made, which read the store's memory."""
        with self._starting:
            self._is_stopped = True
        self._encoders.shutdown()

    def place_for(self, prefix: str, request: PublishOptions) -> str:
        """Refuses a publish that is bound to fail, and says where its tensors go here."""
        replicas = request.replicas or 0
        if not 1 <= replicas <= MAX_REPLICAS:
            raise InvalidArgument(f"replicas must be 1 to {MAX_REPLICAS}, not {replicas}")
        if (top := prefix.partition("/")[0]) in (LOST_AND_FOUND, QUEUES, SHARDS):
            raise InvalidArgument(f"{top!r} is reserved; choose another prefix")
        if request.merge:
            raise InvalidArgument("a cluster set is replaced whole; leave out replace=False")
        self._membership.check_accepting()
        view = self._mirror.sync()
        self._commits.check(view, prefix, request.if_revision)
        if replicas > len(view.servers) and replicas > len(
            (view := self._mirror.refresh()).servers
        ):
            raise Unavailable(
                f"replicas={replicas} needs as many servers, and the cluster has "
                f"{len(view.servers)}, so nothing was published; start more, or ask for fewer"
            )
        pool = self._store.pool
        present = view.sets[prefix].place if prefix in view.sets else ""
        return pool.place(request.place or (present if present in pool.places else "")).name

    def publish(self, version: Version, options: PublishOptions) -> int:
        """Seals a version that the caller uses, spreads it, and names it the newest."""
        record = self._new_record(version.prefix, replace(options, keep=version.keep))
        version.id, version.keep = record.version, record.keep
        seal(self._store, version)
        if not all(tensor.is_whole for tensor in version.tensors().values()):
            raise NotFound("that was no version of the cluster set; publish it again")
        self._reuse_holders(version, Order(record))
        data, replica = describe_whole(version), Replica(version, is_own=True)
        record = replace(
            record, tensors=len(version.members), nbytes=replica.nbytes, digest=replica.digest
        )
        with self._membership.accepting(), self._commits.proposing(record, replica.nbytes):
            self._descriptions.add(record, data)
            self._copies.replicas.stage(replica)
            with self._encoding(version, Order(record)):
                self._spread(Order(record), ())
                return self._commits.commit(record, options)

    def publish_shards(
        self,
        prefix: str,
        options: PublishOptions,
        data: bytes,
        count: int,
        seal_all: Callable[[Record], None],
    ) -> int:
        """Proposes a version with that description, has its shards sealed, and commits it."""
        description = Description.parse(data)
        members = description.manifest.members
        record = replace(
            self._new_record(prefix, options),
            tensors=len(members),
            nbytes=members.nbytes,
            digest=description.digest,
            shards=count,
        )
        with self._commits.proposing(record):
            seal_all(record)
            return self._commits.commit(record, options)

    def seal_shard(
        self,
        order: Order,
        description: Description,
        holders: Sequence[Holder],
        writers: Sequence[str],
    ) -> None:
        """Stores a shard, given a holder for each of its tiles, and gets it its replicas.

        `writers` are the servers of all shards, of which the next ones get the replicas.
        """
        store, members, number = self._store, order.plan(description).members, order.shard or 0
        with Scope(store.pool, name=members.prefix) as scope:
            own = receive(scope, members.values[-1:], [store.pool.heap.name], lambda _: None)
            version = store.catalog.versions.acquire(members.version([*holders, *own], {}))
        with store.catalog.versions.releasing(version), self._membership.accepting():
            seal(store, version)
            self._reuse_holders(version, order)
            self._copies.shards.add(Shard(version, order.record, number, description))
            with self._encoding(version, order):
                self._marks.report()
                self._spread(order, [*writers[number + 1 :], *writers[:number]])

    def _new_record(self, prefix: str, options: PublishOptions) -> Record:
        """Returns what is known of a set's next version before its members are."""
        view, pool = self._mirror.view, self._store.pool
        last = view.sets.get(prefix)
        terms = last or self._store.catalog.record(prefix)  # It may be a local set so far.
        return Record(
            prefix,
            view.new_version(),
            self._membership.address,
            options.replicas or 0,
            last.place if last and not options.place else pool.place(options.place).name,
            tensors=0,
            nbytes=0,
            keep=options.keep or (terms.keep if terms else 1),
            base=last.version if last else "",
            restores=options.restores,
            tag=options.tag,
        )

    def _reuse_holders(self, version: Version, order: Order) -> None:
        """Gives the members that have not changed the holders that they have now."""
        catalog, tensors = self._store.catalog, version.tensors()
        firsts = {tensor.holder: key for key, tensor in reversed(tensors.items())}
        wanted = {key: (key, version.digests[holder]) for holder, key in firsts.items()}
        place = max(tensors.values(), key=lambda x: x.nbytes).place if tensors else ""
        near = self._copies.like(order, self._mirror.view)
        with unchanged(self._store, self._copies, near, place, lambda _: wanted) as kept:
            swaps = {
                tensors[key].holder: old for key, (old, _) in kept.items() if old not in firsts
            }
            with catalog.transaction():
                catalog.versions.substitute(swaps, [version])

    @contextmanager
    def _encoding(self, version: Version, order: Order) -> Iterator[None]:
        """Has a copy's deltas made on other threads, for which the publish does not wait.

        Unless its replicas need them, that begins after the block, so as not to slow it. They keep
        the replaced version in memory, so it does wait if the next version would need that room.
        """
        deltas, make, log = Deltas(self._store.pool), None, self._copies.deltas
        with self._copies.base_of(order) as base:
            if base is not None:
                make = prepare(self._store, deltas, base.version, version)
                log.add(order, base.content, deltas)
        is_early = order.record.replicas > 1
        making = self._start(order, make) if make and is_early else None
        try:
            yield
        except BaseException:
            log.remove(order)
            deltas.drop()
            raise
        finally:
            if make and not is_early:
                making = self._start(order, make)
            if making and not self._has_room_for_another(version, order):
                making.result()

    def _has_room_for_another(self, version: Version, order: Order) -> bool:
        pool, nbytes = (
            self._store.pool,
            sum(holder.nbytes for holder in version.members.distinct_holders()),
        )
        place = place_of(pool, order.record.place)
        spare = place.allocator.capacity_bytes - place.guaranteed_bytes
        return nbytes <= min(
            place.free_bytes - spare, Scope(pool, name=order.record.prefix).headroom
        )

    def _start(self, order: Order, make: Callable[[], None]) -> Future[None] | None:
        """Waits for the deltas of the copy's last version first, so that none pile up."""
        with self._starting:
            self._making = {key: one for key, one in self._making.items() if not one.done()}
            earlier = self._making.get(order.series)
        if earlier:
            earlier.result()
        with self._starting, suppress(RuntimeError):  # With no thread to be had, this one does it.
            if not self._is_stopped:
                making = self._making[order.series] = self._encoders.submit(make)
                return making
        make()
        return None

    def _spread(self, order: Order, preferred: Sequence[str]) -> None:
        """Gets a copy its other replicas. The holders of its last version are asked first."""
        record = order.record
        if record.replicas > 1:
            if last := self._mirror.view.sets.get(record.prefix):
                before = self._marks.holders_of(Order(last, order.shard).id, MAX_REPLICAS)
                preferred = [*before, *(other for other in preferred if other not in before)]
            self._recruiter.recruit(order, [self._membership.address], preferred)
