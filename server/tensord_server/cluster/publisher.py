"""Publishes and deletes cluster sets.

A publish announces the version as a draft, stages it here, and has other servers pull it. Then one
transaction names it the newest, provided that the draft and its replicas' leases still stand. A
draft lives on its publisher's lease, so whatever becomes of that server, the others let go of it.
"""

import logging
import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from tensord._common.parallel import run_all
from tensord.errors import Conflict, InvalidArgument, TensordError, Unavailable
from tensord.limits import MAX_MESSAGE_BYTES, MAX_REPLICAS
from tensord.v1.cluster_service_pb2 import VersionRequest
from tensord_server.catalog import Attrs, check_revision
from tensord_server.catalog.names import overlap
from tensord_server.cluster.digests import seal
from tensord_server.cluster.encoding import encoding
from tensord_server.cluster.etcd import Etcd, Put, Refused
from tensord_server.cluster.manifests import manifest_of
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import LOST_AND_FOUND, Replica, Replicas
from tensord_server.cluster.view import CLOCK, Record, View, draft_key, set_key, state_key, to_json
from tensord_server.memory.place import Place
from tensord_server.store.drafts import Draft, check_attrs
from tensord_server.store.members import Members
from tensord_server.store.resolver import PublishOptions
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Receiver

_MAX_TTL_S = 9_000_000_000  # The longest lease that etcd grants.

log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self,
        store: Store,
        etcd: Etcd,
        mirror: Mirror,
        membership: Membership,
        replicas: Replicas,
        peers: Peers,
        reconciler: Reconciler,
    ) -> None:
        self._store = store
        self._etcd = etcd
        self._mirror = mirror
        self._membership = membership
        self._replicas = replicas
        self._peers = peers
        self._reconciler = reconciler

    def plan(self, prefix: str, request: PublishOptions) -> tuple[View, Place]:
        """Refuses a publish that is bound to fail, and says where its tensors go here."""
        replicas = request.replicas or 0
        if not 1 <= replicas <= MAX_REPLICAS:
            raise InvalidArgument(f"replicas must be 1 to {MAX_REPLICAS}, not {replicas}")
        if prefix.partition("/")[0] == LOST_AND_FOUND:
            raise InvalidArgument(f"{LOST_AND_FOUND!r} is reserved; choose another prefix")
        if request.merge:
            raise InvalidArgument("a cluster set is replaced whole; leave out replace=False")
        check_attrs(request.attrs)
        view = self._mirror.refresh()
        self._check(view, prefix, request)
        if replicas > len(view.servers):
            raise Unavailable(
                f"replicas={replicas} needs as many servers, and the cluster has "
                f"{len(view.servers)}, so nothing was published; start more, or ask for fewer"
            )
        pool = self._store.pool
        present = view.sets[prefix].place if prefix in view.sets else ""
        return view, pool.place(request.place or (present if present in pool.places else ""))

    def publish(self, members: Members, receiver: Receiver, request: PublishOptions) -> int:
        prefix, pool = members.prefix, self._store.pool
        view, place = self.plan(prefix, request)
        self._replicas.check_room(prefix, len(members))
        last = view.sets.get(prefix)
        record = Record(
            prefix,
            view.new_version(),
            self._membership.address,
            request.replicas or 0,
            place.name if request.place or not last else last.place,
            len(members),
            members.nbytes,
            keep=request.keep or (last.keep if last else 1),
        )
        base = last.version if last and len(view.servers) > 1 else ""
        with self._drafting(record), ExitStack() as encoder:
            with Draft(pool, members, Attrs(request.attrs)) as draft, ExitStack() as sealed:
                draft.put([place.name] * len(members.values), receiver)
                sealed.enter_context(self._replicas.sealing(draft.holders))
                with draft.reading():
                    seal(tensors := members.on(draft.holders))
                digests = {key: tensor.holder.digest for key, tensor in tensors.items()}
                with self._replicas.unchanged(prefix, place.name, digests) as kept:
                    draft.holders = [kept.get(key, x.holder) for key, x in tensors.items()]
                    replica = Replica(
                        draft.finish(id=record.version, keep=record.keep), is_own=True
                    )
                    encoder.enter_context(encoding(pool, self._replicas, base, replica))
                    base = "" if replica.deltas is None else base
                    record = replace(record, digest=replica.digest, base=base)
                    self._stage(replica, record)
            return self._commit(record, request)

    def delete(self, prefix: str, if_revision: int | None) -> int:
        """Deletes a set on every server, or an orphan here. Returns the number of its members."""
        while True:
            view = self._mirror.refresh()
            if (record := view.sets.get(prefix)) is None:
                return self._replicas.delete_orphan(prefix, if_revision)
            check_revision(prefix, record.revision, if_revision)
            clock, key = Put(CLOCK, str(view.last_revision)), set_key(prefix)
            with self._deciding():
                revision = self._etcd.transact(view.as_it_is(CLOCK, key), [clock], [key])
            if revision is not None:
                self._conclude(revision, record)
                return record.tensors

    def _check(self, view: View, prefix: str, request: PublishOptions) -> None:
        for other in view.sets:
            if other != prefix and overlap(other, prefix):
                raise Conflict(
                    f"{prefix!r} overlaps the cluster set {other!r}, and sets cannot nest; "
                    f"choose another prefix, or delete_all({other!r})"
                )
        if request.if_revision is not None:
            catalog, present = self._store.catalog, view.sets.get(prefix)
            actual = present.revision if present else catalog.set_revision(prefix)
            check_revision(prefix, actual, request.if_revision)

    @contextmanager
    def _drafting(self, record: Record) -> Iterator[None]:
        """However it is left, the reconciler removes what is left of the draft."""
        self._reconciler.drafts.add(record.version)
        try:
            yield
        finally:
            self._reconciler.drafts.remove(record.version)
            with suppress(Unavailable):
                self._reconciler.report()

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        self._mirror.check()
        try:
            with self._mirror.reaching():
                yield
        except Refused:
            raise
        except Unavailable as error:
            raise Unavailable(f"{error}; whether the change took effect is unknown") from None

    def _stage(self, replica: Replica, record: Record) -> None:
        if (size := manifest_of(replica.version).ByteSize()) > MAX_MESSAGE_BYTES - (1 << 20):
            raise InvalidArgument(
                f"the set's keys, shapes and LoDs take {size} bytes, more than one message holds"
            )
        draft = Put(draft_key(record.version), to_json(record), self._membership.lease)
        with self._mirror.reaching():
            revision = self._etcd.transact((), [draft])
        self._mirror.catch_up(revision or 0)
        self._replicas.stage(replica)

    def _commit(self, draft: Record, request: PublishOptions) -> int:
        self._reconciler.report()
        prefix, version = draft.prefix, draft.version
        asked: dict[str, TensordError | None] = {draft.publisher: None}
        while True:
            view = self._mirror.refresh()
            if version not in view.drafts:
                raise Unavailable(f"{draft.publisher} lost its lease, so nothing was published")
            self._check(view, prefix, request)
            if len(replicas := view.replicas(version)) < draft.replicas:
                self._recruit(view, draft, asked)
                continue
            with self._mirror.reaching():
                ttl_s = min(math.ceil(request.ttl_s or 0), _MAX_TTL_S)
                lease = self._etcd.grant(ttl_s) if ttl_s else 0
            # Above the clock and the local revisions too, as a waiting reader's `after` may be one.
            floor = max(view.last_revision, self._store.catalog.revision)
            issued = max(floor + 1, time.time_ns() // 1000)
            record = replace(
                draft,
                revision=issued,
                since=view.sets[prefix].since if prefix in view.sets else issued,
                lease=lease,
                expires=time.time() + ttl_s if ttl_s else 0.0,
            )
            states = (state_key(version, replica) for replica in replicas[: draft.replicas])
            unchanged = view.as_it_is(CLOCK, set_key(prefix), draft_key(version), *states)
            puts = [Put(set_key(prefix), to_json(record), lease)]
            puts += self._mirror.clock_puts(view, issued, issued)
            with self._deciding():
                revision = self._etcd.transact(unchanged, puts, [draft_key(version)])
            if revision is not None:
                self._conclude(revision, view.sets.get(prefix))
                return record.revision
            self._conclude(0, record)

    def _conclude(self, revision: int, unused: Record | None) -> None:
        """Shows a transaction's result here, and frees the lease that it left without a key."""
        with suppress(Unavailable), self._mirror.reaching():
            self._mirror.catch_up(revision)
            if unused and unused.lease:
                self._etcd.revoke(unused.lease)

    def _recruit(self, view: View, draft: Record, asked: dict[str, TensordError | None]) -> None:
        """Asks as many servers as are missing, at once. Those with the last version go first."""
        replicas = view.replicas(draft.version)
        others = list(view.servers.keys() - {*asked, *replicas})
        if len(others) < (missing := draft.replicas - len(replicas)):
            errors = {address: error for address, error in asked.items() if error}
            kinds = {type(error) for error in errors.values()}
            causes = "; ".join(f"{address}: {error}" for address, error in errors.items())
            raise (kinds.pop() if len(kinds) == 1 else Unavailable)(
                f"only {len(replicas)} of the {draft.replicas} replicas could be made, so nothing "
                f"was published. {causes or 'Servers have left'}"
            )
        last = view.sets.get(draft.prefix)
        following = view.replicas(last.version) if last else []
        random.shuffle(others)
        others.sort(key=lambda other: other not in following)

        def ask(address: str) -> None:
            asked[address] = None
            try:
                with self._peers.calling(address) as link:
                    link.call("Hold", VersionRequest(version=draft.version))
            except TensordError as error:
                log.warning("%s could not take %r: %s", address, draft.prefix, error)
                asked[address] = error

        run_all([partial(ask, address) for address in others[:missing]], missing)
