"""This server's replicas: the versions whose bytes it has, and which of them the catalog shows.

A version is staged first: other servers can pull it, but no name is bound to it. It is bound once
etcd names it the newest, in one commit that drops the version before it.

A bound version that etcd knows nothing of, as after a restore or a start in the wrong cluster, is
an orphan. It may be the last copy, so only a user's publish or delete removes it. If it is in the
way of another set, it moves under `lost+found/`, and back once it is in its own cluster.
"""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from tensord.errors import Conflict, NotFound, TensordError
from tensord.v1.cluster_service_pb2 import Manifest
from tensord_server.catalog import Binding, Version, check_revision
from tensord_server.catalog.names import overlap
from tensord_server.catalog.versions import rebound
from tensord_server.cluster.digests import (
    DIGEST_BYTES,
    digests_of,
    mismatches,
    seal,
    version_digest,
)
from tensord_server.cluster.manifests import distinct, manifest_of
from tensord_server.cluster.view import Record, View, origin_of
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.store.deltas import Deltas
from tensord_server.store.reads import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor

LOST_AND_FOUND = "lost+found"
_MOVING = "moving"  # The id of a set that is partway through a move.

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Replica:
    """Each member of the version is all of its holder, which has its digest."""

    version: Version
    deltas: Deltas | None = None  # From the base that its record names.
    is_own: bool = False  # It was published here, and so replaces this server's local names.
    successor: Record | None = None  # The last that etcd has named in its place.
    is_orphan: bool = False  # etcd knows nothing of it.
    is_leaving: bool = False  # It will be dropped once the calls on it have ended.
    id: str = field(init=False)
    prefix: str = field(init=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.prefix = self.version.id, self.version.prefix
        self.digest = version_digest(self.version)

    @property
    def revision(self) -> int:
        return self.version.binding.revision

    def outdates(self, record: Record) -> bool:
        """Says whether etcd has lost this version, and names an older one of the same set."""
        is_later = self.is_orphan and self.revision > record.revision
        return is_later and origin_of(self.id) == origin_of(record.version)

    def holders(self) -> list[Holder]:
        return list(self.version.members.holders())


class Replicas:
    def __init__(self, store: Store) -> None:
        """The copies that a snapshot brought back are held until etcd has had its say."""
        self._store = store
        self._catalog = catalog = store.catalog
        self._ledger = store.pool.ledger
        self._lock = threading.Lock()
        self._versions: dict[str, Replica] = {}
        self._sealed: Counter[Holder] = Counter()  # How often the replicas have each.
        self._view = View()
        self._origins: set[str] = set()  # Those that this server's etcd has had.
        self._readers: Counter[str] = Counter()  # By prefix.
        self._unread = threading.Condition(self._lock)
        self.damaged = 0  # The copies dropped for that.
        for prefix, record in catalog.contents().sets.items():
            if record.version == _MOVING or record.version in self._versions:
                with catalog.transaction() as transaction:  # The last server died in a move.
                    transaction.replace_shared(prefix, None)
            elif record.version:
                terms = record.attrs, Binding(None, record.revision), record.version, record.keep
                version = Version(prefix, catalog.under(prefix), *terms)
                with self._claimed(members := distinct(version)):
                    seal(members)
                self._add(Replica(version))
        catalog.announce({replica.prefix: 0 for replica in self._versions.values()})
        for version, is_own in store.durability.take_staged():
            if version.id in self._versions:  # It was bound, just before the last server died.
                store.durability.unstage(version.id)
            else:
                with self._claimed(members := distinct(version)):
                    seal(members)
                self._add(Replica(version, is_own=is_own))
            self._ledger.release(version.members.holders())

    def ids(self, *, leaving: bool = True) -> set[str]:
        with self._lock:
            return {v.id for v in self._versions.values() if leaving or not v.is_leaving}

    def retire(self, version: str) -> Replica | None:
        """Stops offering a version, ahead of `discard`."""
        with self._lock:
            if found := self._versions.get(version):
                found.is_leaving = True
            return found

    def find(self, version: str) -> Replica:
        if (found := self._versions.get(version)) is None or found.is_leaving:
            raise NotFound(f"this server does not hold the version {version!r:.80}")
        return found

    def manifest(self, version: str) -> Manifest:
        with self._borrowed(version) as found:
            return manifest_of(found.version)

    def verify(self, version: str) -> bool:
        """Reads a copy, and drops it if it fails its digests. Returns whether it was sound."""
        with self._borrowed(version) as found:
            wrong = self._damaged_among(distinct(found.version))
        if wrong:
            self._drop_damaged(found, wrong[0])
        return not wrong

    def discard(self, version: Replica) -> None:
        """Drops a version once the calls on it have ended. New ones wait, and then pull it."""
        with self._lock:
            version.is_leaving = True
            while self._versions.get(version.id) is version:
                if self._readers[version.prefix] and self._is_bound(version):
                    self._unread.wait()
                else:
                    self._drop(version)

    def bound(self) -> dict[str, Replica]:
        """By prefix, the versions that the catalog shows."""
        with self._lock:
            return {v.prefix: v for v in self._versions.values() if self._is_bound(v)}

    def enter(self, prefix: str, revision: int) -> bool:
        """Whether the catalog has the set at this revision or a later one, or is right to lack it.

        If so, the set stays bound until `leave`, unless it is deleted. A staged version that could
        not be bound before is bound now, or raises why it still cannot.
        """
        catalog = self._catalog
        with self._lock:
            self._unread.wait_for(lambda: not self._is_leaving(prefix))
            newest = self._view.sets.get(prefix)
            bound = self._versions.get(catalog.version_at(prefix))
            if newest and not (bound and bound.outdates(newest)):
                if newest.version in self._versions:
                    self._bind(self._versions[newest.version], newest.revision)
                elif not bound or bound.is_orphan or bound.revision < revision:
                    return False
            self._readers[prefix] += 1
            return True

    def leave(self, prefix: str) -> None:
        with self._lock:
            self._readers -= Counter([prefix])
            self._unread.notify_all()

    def check_room(self, prefix: str, tensors: int) -> None:
        """Refuses a set whose names would not fit in place of the prefix's."""
        catalog = self._catalog
        catalog.check_room(tensors + (not catalog.record(prefix)) - len(catalog.under(prefix)))

    def check_free(self, prefix: str) -> None:
        if name := self._catalog.own_name_under(prefix):
            raise Conflict(
                f"this server has tensors of its own under the cluster set {prefix!r}, such as "
                f"{name!r}; rename or delete them"
            )

    def stage(self, version: Replica, revision: int = 0) -> None:
        """With its revision, a version is bound even if a newer one has been named meanwhile."""
        with self._lock:
            # etcd may name it the newest before it is bound here, and this may be its only copy.
            if not revision and version.id not in self._versions:
                self._store.durability.stage(version.version, version.is_own)
            self._add(version)
            if revision and version.prefix in self._view.sets:
                with suppress(TensordError):
                    self._bind(version, revision)
            self._settle()

    def settle(self, view: View) -> None:
        with self._lock:
            self._view = view
            self._origins.update(view.origin.values())
            self._settle()

    def drop_replaced(self, prefix: str) -> None:
        """Unbinds a version ahead of its successor's arrival, once the calls on it have ended.

        No new ones begin: they wait for the successor.
        """
        with self._lock:
            while version := self._versions.get(self._catalog.version_at(prefix)):
                if self._view.is_newest(prefix, version.id) or prefix not in self._view.sets:
                    return
                if version.is_orphan:
                    return
                if self._readers[prefix]:
                    self._unread.wait()
                else:
                    self._drop(version)

    def delete_orphan(self, prefix: str, if_revision: int | None) -> int:
        with self._lock:
            version = self._versions.get(self._catalog.version_at(prefix))
            if version is None or not version.is_orphan:
                raise NotFound(f"there is no cluster set {prefix!r}; it has just been deleted")
            check_revision(prefix, self._catalog.set_revision(prefix), if_revision)
            self._drop(version)
            self._settle()
            return len(version.version.members)

    @contextmanager
    def unchanged(
        self, prefix: str, place: str, digests: Mapping[str, bytes]
    ) -> Iterator[dict[str, Holder]]:
        """By key, the holders that are seen to have these bytes. They live until the block ends.

        A holder serves its own key alone: equal tensors that were not tied must not become so.
        """
        candidates: dict[Holder, tuple[str, Tensor, Replica]] = {}
        with self._lock:
            for replica in self._versions.values():
                for key, tensor in replica.version.tensors() if replica.prefix == prefix else ():
                    wanted, holder = digests.get(key, b""), tensor.holder
                    may_match = wanted == holder.digest or len(wanted) > DIGEST_BYTES
                    if may_match and holder.place == place:
                        candidates[holder] = key, tensor, replica
            homes = {key: replica for key, _, replica in candidates.values()}
            tensors = {key: tensor for key, tensor, _ in candidates.values()}
            kept = [tensor.holder for tensor in tensors.values()]
            self._retain(kept)
        try:
            for key in self._damaged_among(tensors):
                self._drop_damaged(homes[key], key)
                del tensors[key]
            with self._claimed(tensors):
                others = set(mismatches(tensors, digests))
            yield {key: tensor.holder for key, tensor in tensors.items() if key not in others}
        finally:
            with self._lock:
                self._release(kept)

    @contextmanager
    def members(self, version: str, others: Iterable[Tensor] = ()) -> Iterator[dict[str, Tensor]]:
        """A version's tensors by key, or none if it is not here. It claims them with the others."""
        tensors: dict[str, Tensor] = {}
        with Scope(self._store.pool) as scope:
            with suppress(NotFound), self._borrowed(version) as found:
                tensors = dict(found.version.tensors())
                scope.share({x.holder for x in (*tensors.values(), *others)}, is_use=False)
            yield tensors

    def pin(self, version: str, keys: Sequence[str], readings: Readings) -> None:
        """Fills `readings` with those members."""
        with self._borrowed(version) as found:
            members = dict(found.version.tensors())
            if strays := [key for key in keys if key not in members]:
                raise NotFound(f"the version has no member {strays[0]!r:.200}")
            tensors = [members[key] for key in keys]
            labelled = [(members[key].holder, f"{found.prefix}/{key}") for key in keys]
            with self._claimed(dict(zip(keys, tensors, strict=True)), is_use=True):
                readings.pins = self._ledger.pin_all(labelled, readings.owner)
        for tensor, pin in zip(tensors, readings.pins, strict=True):
            readings.items.append(Reading(tensor, nbytes=tensor.nbytes, pin=pin))

    @contextmanager
    def sealing(self, holders: Collection[Holder]) -> Iterator[None]:
        """Keeps the holders' digests for the block, even if every version with them goes."""
        with self._lock:
            self._retain(holders)
        try:
            yield
        finally:
            with self._lock:
                self._release(holders)

    @contextmanager
    def _borrowed(self, version: str) -> Iterator[Replica]:
        with self._lock:
            found = self.find(version)
            self._retain(found.holders())
        try:
            yield found
        finally:
            with self._lock:
                self._release(found.holders())

    @contextmanager
    def _claimed(self, tensors: Mapping[str, Tensor], *, is_use: bool = False) -> Iterator[None]:
        with Scope(self._store.pool) as scope:
            scope.share({tensor.holder for tensor in tensors.values()}, is_use=is_use)
            yield

    def _damaged_among(self, tensors: Mapping[str, Tensor]) -> list[str]:
        with self._claimed(tensors):
            found = zip(tensors.items(), digests_of(list(tensors.values())), strict=True)
        return [key for (key, tensor), digest in found if digest != tensor.holder.digest]

    def _drop_damaged(self, version: Replica, key: str) -> None:
        if not version.is_leaving:
            self._report_damage(version, repr(key))
        self.discard(version)

    def _report_damage(self, version: Replica, what: str) -> None:
        self.damaged += 1
        log.error("dropping this server's copy of %r: %s fails its digest", version.prefix, what)

    def _is_leaving(self, prefix: str) -> bool:
        return any(v.is_leaving and v.prefix == prefix for v in self._versions.values())

    def _settle(self) -> None:
        """A replaced version stays bound until its successor is here, to spare what they share."""
        view = self._view
        if not view.revision:
            return
        for version in list(self._versions.values()):
            if self._is_bound(version) and (prefix := self._place_for(version)) != version.prefix:
                self._move(version, prefix)
        for version in list(self._versions.values()):
            is_newest = view.is_newest(version.prefix, version.id)
            if is_newest and view.sets[version.prefix].digest not in ("", version.digest):
                self._report_damage(version, "what its snapshot had")
                self._drop(version)
            elif view.wants(version.prefix, version.id):
                version.is_orphan = False
            elif not self._is_bound(version) or not self._stays(version):
                self._drop(version)
        for version in list(self._versions.values()):
            if view.is_newest(version.prefix, version.id):
                with suppress(TensordError):  # A reader gets it from `enter`.
                    self._bind(version, view.sets[version.prefix].revision)
        shared = {version.prefix: 0 for version in self._versions.values() if version.is_orphan}
        self._catalog.announce(shared | {p: record.revision for p, record in view.sets.items()})

    def _stays(self, version: Replica) -> bool:
        """Says whether to keep a bound version that etcd does not name."""
        view, prefix = self._view, version.prefix
        record, was_orphan = view.sets.get(prefix), version.is_orphan
        if record and record.revision > version.revision and self._is_kin(version, record):
            version.successor = record
        later = version.successor
        version.is_orphan = not (later and view.has_issued(later.version, later.revision))
        if view.has_issued(version.id, version.revision) and not _home_of(prefix):
            version.is_orphan = False
            if record and version.revision < record.since:
                record = None
        if record is None and not version.is_orphan:
            log.info("dropping the set %r, which has been deleted", prefix)
            return False
        if version.is_orphan and not was_orphan:
            log.warning(
                "etcd knows nothing of this server's copy of %r: it is another cluster's, or etcd "
                "has lost data. The copy stays until the set is published again or deleted here",
                prefix,
            )
        return True

    def _is_kin(self, version: Replica, record: Record) -> bool:
        """Says whether the two were published in one cluster."""
        return origin_of(version.id) in {origin_of(record.version), *self._origins}

    def _place_for(self, version: Replica) -> str:
        """Returns the prefix at which a bound version belongs: its own, or one in lost+found."""
        view, origin = self._view, origin_of(version.id)
        home = _home_of(version.prefix)
        if not home and view.has_issued(version.id, version.revision):
            return version.prefix
        wanted = home or version.prefix
        rivals = (record for prefix, record in view.sets.items() if overlap(prefix, wanted))
        if not all(one.prefix == wanted and self._is_kin(version, one) for one in rivals):
            return f"{LOST_AND_FOUND}/{origin}/{wanted}"
        is_free = not self._catalog.latest_revision(wanted)
        return wanted if origin == view.origin.get("") and is_free else version.prefix

    def _move(self, old: Replica, prefix: str) -> None:
        """Gives a bound version and its history another prefix. If that fails, they stay."""
        catalog = self._catalog
        revisions = [one.revision for one in reversed(catalog.older(old.prefix))]
        try:
            for revision in (*revisions, old.revision):
                frozen = catalog.freeze(old.prefix, revision)
                try:
                    id = old.id if revision == old.revision else _MOVING
                    version = replace(rebound(frozen.now(), old.prefix, prefix), id=id)
                    version = replace(version, keep=old.version.keep)
                    with catalog.transaction(version) as transaction:
                        transaction.replace_shared(prefix, version, revision)
                finally:
                    catalog.thaw(frozen)
        except TensordError as error:
            log.error("cannot move this server's copy of %r to %r: %s", old.prefix, prefix, error)
            if catalog.version_at(prefix) == _MOVING:
                with catalog.transaction() as transaction:
                    transaction.replace_shared(prefix, None)
            return
        log.warning("this server's copy of %r now lies at %r", old.prefix, prefix)
        self._retain((new := Replica(version)).holders())
        self._drop(old)
        self._versions[new.id] = new

    def _is_bound(self, version: Replica) -> bool:
        return self._catalog.version_at(version.prefix) == version.id

    def _bind(self, version: Replica, revision: int) -> None:
        catalog, prefix = self._catalog, version.prefix
        before = catalog.version_at(prefix)
        is_newest = self._view.is_newest(prefix, version.id)
        if (bound := self._versions.get(before)) is version:
            return
        if bound and bound.revision > revision and not is_newest:
            return
        for other in self._versions.values():
            if other.is_orphan and other is not version and overlap(other.prefix, prefix):
                record = self._view.sets[prefix]
                if other is not bound or other.outdates(record) or not self._is_kin(other, record):
                    raise Conflict(
                        f"this server has a copy of {other.prefix!r} that etcd knows nothing of, "
                        f"in the way of {prefix!r}; see its log"
                    )
        with catalog.transaction(version.version) as transaction:
            if not version.is_own:
                self.check_free(prefix)
            transaction.replace_shared(prefix, version.version, revision)
            self._store.durability.unstage(version.id)
        if before:
            self._drop(self._versions[before])

    def _add(self, version: Replica) -> None:
        if self._versions.setdefault(version.id, version) is version:
            self._retain(version.holders())

    def _drop(self, version: Replica) -> None:
        if self._is_bound(version):
            with self._catalog.transaction() as transaction:
                transaction.replace_shared(version.prefix, None)
        self._store.durability.unstage(version.id)
        del self._versions[version.id]
        if version.deltas is not None:
            version.deltas.drop()
        self._release(version.holders())
        self._unread.notify_all()

    def _retain(self, holders: Collection[Holder]) -> None:
        self._ledger.retain(holders)
        self._sealed.update(holders)

    def _release(self, holders: Collection[Holder]) -> None:
        """A holder that no version has any more is an ordinary one, which its aliases may write."""
        for holder in holders:
            self._sealed[holder] -= 1
            if not self._sealed[holder]:
                del self._sealed[holder]
                holder.digest = b""
        self._ledger.release(holders)


def _home_of(prefix: str) -> str:
    """Returns the prefix from which a set in lost+found came, or "" for any other."""
    top, _, rest = prefix.partition("/")
    return rest.partition("/")[2] if top == LOST_AND_FOUND else ""
