"""Publishes and deletes cluster sets.

A publish announces the version in etcd as a *proposal*, stages it here, and has other servers pull
it. Then one transaction names it the newest, provided that the proposal and its replicas still
stand. A proposal lives on its publisher's etcd lease, so the others let go of it if that one dies.
"""

import logging
import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tensord._common.parallel import run_all
from tensord.errors import Conflict, InvalidArgument, NotFound, TensordError, Unavailable
from tensord.limits import MAX_MESSAGE_BYTES, MAX_REPLICAS
from tensord.v1.cluster_service_pb2 import Manifest, VersionRequest
from tensord_server.catalog import Version, check_revision
from tensord_server.catalog.names import overlap
from tensord_server.cluster.etcd import Etcd, Put, Refused
from tensord_server.cluster.manifests import digests_in, manifest_of
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import LOST_AND_FOUND, Replica, Replicas
from tensord_server.cluster.view import (
    CLOCK,
    Record,
    View,
    proposal_key,
    set_key,
    state_key,
    to_json,
)
from tensord_server.sets.deltas import making
from tensord_server.sets.digests import seal
from tensord_server.store.resolver import PublishOptions
from tensord_server.store.store import Store
from tensord_server.tensors.deltas import Deltas

_MAX_TTL_S = 9_000_000_000  # The longest lease that etcd grants.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Publisher:
    _store: Store
    _etcd: Etcd
    _mirror: Mirror
    _membership: Membership
    _replicas: Replicas
    _peers: Peers
    _reconciler: Reconciler

    def place_for(self, prefix: str, request: PublishOptions) -> str:
        """Refuses a publish that is bound to fail, and says where its tensors go here."""
        replicas = request.replicas or 0
        if not 1 <= replicas <= MAX_REPLICAS:
            raise InvalidArgument(f"replicas must be 1 to {MAX_REPLICAS}, not {replicas}")
        if prefix.partition("/")[0] == LOST_AND_FOUND:
            raise InvalidArgument(f"{LOST_AND_FOUND!r} is reserved; choose another prefix")
        if request.merge:
            raise InvalidArgument("a cluster set is replaced whole; leave out replace=False")
        view = self._mirror.refresh()
        self._check(view, prefix, request)
        if replicas > len(view.servers):
            raise Unavailable(
                f"replicas={replicas} needs as many servers, and the cluster has "
                f"{len(view.servers)}, so nothing was published; start more, or ask for fewer"
            )
        pool = self._store.pool
        present = view.sets[prefix].place if prefix in view.sets else ""
        return pool.place(request.place or (present if present in pool.places else "")).name

    def publish(self, version: Version, request: PublishOptions) -> int:
        """Seals a version that the caller uses, spreads it, and names it the newest."""
        store, view, prefix = self._store, self._mirror.view, version.prefix
        last = view.sets.get(prefix)
        terms = last or store.catalog.record(prefix)  # It may be a local set so far.
        version.id, version.keep = view.new_version(), version.keep or (terms.keep if terms else 1)
        seal(store, version)
        if not all(tensor.is_whole for tensor in version.tensors().values()):
            raise NotFound("that was no version of the cluster set; publish it again")
        self._reuse_holders(version, manifest := manifest_of(version))
        if (size := manifest.ByteSize()) > MAX_MESSAGE_BYTES - (1 << 20):
            raise InvalidArgument(
                f"the set's keys, shapes and LoDs take {size} bytes, more than one message holds"
            )
        replica, deltas = Replica(version, is_own=True), Deltas(store.pool)
        with self._proposing(version.id), ExitStack() as encoder:
            if last and len(view.servers) > 1:
                with suppress(NotFound), self._replicas.using(last.version) as base:
                    encoder.enter_context(making(store, deltas, base, version))
            version.deltas_from = deltas
            record = Record(
                prefix,
                version.id,
                self._membership.address,
                request.replicas or 0,
                last.place if last and not request.place else store.pool.place(request.place).name,
                len(version.members),
                version.info().nbytes,
                keep=version.keep,
                digest=replica.digest,
                base=last.version if last and deltas else "",
            )
            proposal = Put(proposal_key(record.version), to_json(record), self._membership.lease)
            with self._mirror.reaching():
                revision = self._etcd.transact((), [proposal])
            self._mirror.catch_up(revision or 0)
            self._replicas.stage(replica)
            return self._commit(record, request)

    def _reuse_holders(self, version: Version, manifest: Manifest) -> None:
        """Gives the members that have not changed the holders that they have now."""
        catalog, tensors = self._store.catalog, version.tensors()
        place = next((tensor.place for tensor in tensors.values()), "")
        with self._replicas.unchanged(version.prefix, place, digests_in(manifest)) as kept:
            own = set(version.members.holders())
            swaps = {tensors[key].holder: old for key, old in kept.items() if old not in own}
            with catalog.transaction():
                catalog.versions.substitute(swaps, [version])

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
    def _proposing(self, version: str) -> Iterator[None]:
        """Keeps a version's key in `drafts/` for the block, and has the reconciler remove it."""
        self._reconciler.proposals.add(version)
        try:
            yield
        finally:
            self._reconciler.proposals.remove(version)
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

    def _commit(self, proposal: Record, request: PublishOptions) -> int:
        self._reconciler.report()
        prefix, version = proposal.prefix, proposal.version
        asked: dict[str, TensordError | None] = {proposal.publisher: None}
        while True:
            view = self._mirror.refresh()
            if version not in view.proposals:
                raise Unavailable(f"{proposal.publisher} lost its lease, so nothing was published")
            self._check(view, prefix, request)
            if len(replicas := view.replicas(version)) < proposal.replicas:
                self._recruit(view, proposal, asked)
                continue
            with self._mirror.reaching():
                ttl_s = min(math.ceil(request.ttl_s or 0), _MAX_TTL_S)
                lease = self._etcd.grant(ttl_s) if ttl_s else 0
            # Above the clock and the local revisions too, as a waiting reader's `after` may be one.
            floor = max(view.last_revision, self._store.catalog.revision)
            issued = max(floor + 1, time.time_ns() // 1000)
            record = replace(
                proposal,
                revision=issued,
                since=view.sets[prefix].since if prefix in view.sets else issued,
                lease=lease,
                expires=time.time() + ttl_s if ttl_s else 0.0,
            )
            states = (state_key(version, replica) for replica in replicas[: proposal.replicas])
            unchanged = view.as_it_is(CLOCK, set_key(prefix), proposal_key(version), *states)
            puts = [Put(set_key(prefix), to_json(record), lease)]
            puts += self._mirror.clock_puts(view, issued, issued)
            with self._deciding():
                revision = self._etcd.transact(unchanged, puts, [proposal_key(version)])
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

    def _recruit(self, view: View, proposal: Record, asked: dict[str, TensordError | None]) -> None:
        """Asks as many servers as are missing, at once. Those with the last version go first."""
        replicas = view.replicas(proposal.version)
        others = list(view.servers.keys() - {*asked, *replicas})
        if len(others) < (missing := proposal.replicas - len(replicas)):
            errors = {address: error for address, error in asked.items() if error}
            kinds = {type(error) for error in errors.values()}
            causes = "; ".join(f"{address}: {error}" for address, error in errors.items())
            raise (kinds.pop() if len(kinds) == 1 else Unavailable)(
                f"only {len(replicas)} of the {proposal.replicas} replicas could be made, so "
                f"nothing was published. {causes or 'Servers have left'}"
            )
        last = view.sets.get(proposal.prefix)
        following = view.replicas(last.version) if last else []
        random.shuffle(others)
        others.sort(key=lambda other: other not in following)

        def ask(address: str) -> None:
            asked[address] = None
            try:
                with self._peers.calling(address) as link:
                    link.call("Hold", VersionRequest(version=proposal.version))
            except TensordError as error:
                log.warning("%s could not take %r: %s", address, proposal.prefix, error)
                asked[address] = error

        run_all([partial(ask, address) for address in others[:missing]], missing)
