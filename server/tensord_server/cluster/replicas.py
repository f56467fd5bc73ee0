"""This server's replicas: the versions that it has whole, and which of them the catalog shows.

A version is staged first: other servers can pull it, but no name is bound to it. It is bound once
etcd names it the newest, in one commit that drops the version before it.

A bound version that etcd knows nothing of, as after a restore or a start in the wrong cluster, is
an orphan. It may be the last copy, so only a user's publish or delete removes it. If it is in the
way of another set, it moves under `lost+found/`, and back once it is in its own cluster.
"""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from tensord.errors import Conflict, NotFound, TensordError
from tensord_server.catalog import Catalog, Transaction, Version, check_revision
from tensord_server.catalog.names import covers, overlap
from tensord_server.cluster.view import Record, View, origin_of
from tensord_server.defaults import SHARDS
from tensord_server.memory.holders import Holder
from tensord_server.sets.digests import seal, version_digest
from tensord_server.store.store import Store

LOST_AND_FOUND = "lost+found"
_MOVING = "moving"  # The id of a set that is partway through a move.

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Replica:
    """A server's use of a sealed version, each of whose members is all of its holder."""

    version: Version
    is_own: bool = False  # It was published here, and so replaces this server's local names.
    successor: Record | None = None  # The last that etcd has named in its place.
    is_orphan: bool = False  # etcd knows nothing of it.
    content: str = ""  # As in its record, if that is known.
    is_leaving: bool = False  # It will be dropped once the calls on it have ended.
    id: str = field(init=False)
    prefix: str = field(init=False)
    digest: str = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.prefix = self.version.id, self.version.prefix
        self.digest, self.nbytes = version_digest(self.version), self.version.info().nbytes

    @property
    def revision(self) -> int:
        return self.version.revision

    def follows(self, newest: Record) -> bool:
        """Says whether to pull the newest version unasked. A writer's host needs only its shard."""
        return not (self.is_own and newest.shards)

    def outdates(self, record: Record) -> bool:
        """Says whether etcd has lost this version, and names an older one of the same set."""
        is_later = self.is_orphan and self.revision > record.revision
        return is_later and origin_of(self.id) == origin_of(record.version)


class Replicas:
    def __init__(self, store: Store, staged: Sequence[tuple[Version, bool]]) -> None:
        """Holds the restored copies until etcd has had its say, and releases the staged versions.

        Each of those comes with whether it was published here.
        """
        self._store = store
        self._catalog = catalog = store.catalog
        self._lock = threading.Lock()
        self._versions: dict[str, Replica] = {}
        self._opened: dict[str, Version] = {}  # By id, those that are kept for readers elsewhere.
        self._cached: set[str] = set()  # The ids of those that were pulled for this host's readers.
        self._view = View()
        self._origins: set[str] = set()  # Those that this server's etcd has had.
        self._readers: Counter[str] = Counter()  # By prefix.
        self._unread = threading.Condition(self._lock)
        self.damaged = 0  # The copies dropped for that.
        for prefix, record in catalog.contents().sets.items():
            if covers(SHARDS, prefix):
                continue
            if record.version == _MOVING or record.version in self._versions:
                self._unbind(prefix)  # The last server died in a move.
            elif record.version:
                with catalog.versions.releasing(catalog.open(prefix)) as version:
                    version.id, version.keep = record.version, record.keep
                    seal(store, version)
                    self._add(Replica(version))
        catalog.announce({SHARDS: 0} | {one.prefix: 0 for one in self._versions.values()})
        for version, is_own in staged:
            with catalog.versions.releasing(version):
                if version.id in self._versions:  # It was bound, just before the last server died.
                    self._unstage(version.id)
                else:
                    seal(store, version)
                    self._add(Replica(version, is_own))

    def __len__(self) -> int:
        return len(self._versions) + len(self._opened)

    def prefixes(self) -> set[str]:
        with self._lock:
            return {one.prefix for one in self._versions.values()}

    def content_of(self, id: str) -> str:
        return (replica.content if (replica := self._versions.get(id)) else "") or id

    def opened_caches(self) -> dict[str, Version]:
        """Returns by id the old versions that others have open, and that no set counts on here."""
        with self._lock:
            return {id: version for id, version in self._opened.items() if id in self._cached}

    def close(self, id: str) -> bool:
        """Lets go of one of those, and says whether it had it."""
        with self._lock:
            if (version := self._opened.pop(id, None)) is not None:
                self._catalog.versions.release(version)
            return version is not None

    def ids(self) -> set[str]:
        with self._lock:
            return set(self._versions)

    def ids_at(self, prefix: str) -> list[str]:
        with self._lock:
            return [one.id for one in self._versions.values() if one.prefix == prefix]

    def offered(self) -> dict[str, int]:
        """Returns by id the sizes of the versions that are here whole, older ones included."""
        with self._lock:
            staying = [one for one in self._versions.values() if not one.is_leaving]
            found = {one.id: one.nbytes for one in staying}
            opened = (one for some in self._view.opened.values() for one in some)
            found.update((x.version, x.nbytes) for x in opened if x.version in self._opened)
            for replica in staying:
                found.update((x.version, x.nbytes) for x in self._retained(replica.prefix))
            return found

    def retained(self, prefix: str) -> list[Record]:
        """Returns the versions of a set that it retains, and that are bound or in the history."""
        with self._lock:
            return self._retained(prefix)

    def count_on(self, id: str) -> None:
        """Notes that a version is one of the replicas that its set asks for, and no mere cache."""
        with self._lock:
            self._cached.discard(id)

    def retire(self, replica: Replica) -> None:
        """Stops offering a version and its history, ahead of `discard`."""
        with self._lock:
            replica.is_leaving = True

    @contextmanager
    def using_any(self, prefix: str, id: str) -> Iterator[Version | None]:
        """Uses a replica or an older version, if it is here, even if it is dropped meanwhile."""
        with self._lock, self._catalog.transaction():
            if (version := self._find(prefix, id)) is not None:
                self._catalog.versions.acquire(version)
        if version is None:
            yield None
        else:
            with self._catalog.versions.releasing(version):
                yield version

    def report_damage(self, prefix: str, what: str) -> None:
        self.damaged += 1
        log.error("dropping this server's copy of %r: %s fails its digest", prefix, what)

    def discard_damaged(self, id: str, version: Version, damaged: Collection[Holder]) -> None:
        if (replica := self._versions.get(id)) is not None:
            self.discard(replica, damaged)
        self.close(id)
        with self._catalog.transaction() as transaction:
            transaction.forget(version)

    def discard(self, version: Replica, damaged: Collection[Holder] = ()) -> None:
        """Drops a version once the calls on it have ended. New ones wait, and then pull it."""
        with self._lock:
            version.is_leaving = True
            while self._versions.get(version.id) is version:
                if self._readers[version.prefix] and self._is_bound(version):
                    self._unread.wait()
                elif damaged:
                    self._drop_damaged(version, damaged)
                else:
                    self._drop(version)

    def bound(self) -> dict[str, Replica]:
        """Returns the replicas that the catalog shows, by prefix."""
        with self._lock:
            return {v.prefix: v for v in self._versions.values() if self._is_bound(v)}

    def bound_at(self, prefix: str) -> Replica | None:
        return self._versions.get(self._catalog.version_at(prefix))

    def is_being_read(self, prefix: str) -> bool:
        return prefix in self._readers

    def enter(self, prefix: str, revision: int) -> bool:
        """Says whether the set needs no pull: it is here at this revision or later, or deleted.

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

    def check_free(self, prefix: str) -> None:
        if name := self._catalog.own_name_under(prefix):
            raise Conflict(
                f"this server has tensors of its own under the cluster set {prefix!r}, such as "
                f"{name!r}; rename or delete them"
            )

    def stage(self, version: Replica, revision: int = 0, *, is_cache: bool = False) -> None:
        """Adds a replica. Given its revision, it is bound even if a newer one has been named."""
        with self._lock:
            if is_cache:
                self._cached.add(version.id)
            # etcd may name it the newest before it is bound here, and this may be its only copy.
            if not revision and version.id not in self._versions and self._catalog.recorder:
                self._catalog.recorder.stage(version.version, version.is_own)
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
            count = len(version.version.members)
            self._drop(version)
            self._settle()
            return count

    def _find(self, prefix: str, id: str) -> Version | None:
        if (replica := self._versions.get(id)) is not None:
            return None if replica.is_leaving else replica.version
        if id in self._opened:
            return self._opened[id]
        revision = record.revision if (record := self._view.find(prefix, id)) else 0
        older = self._catalog.older(prefix) if self._catalog.version_at(prefix) else ()
        return next((one for one in older if one.revision == revision), None)

    def _retained(self, prefix: str) -> list[Record]:
        newest, here = self._view.sets.get(prefix), set(self._catalog.revisions(prefix))
        return [one for one in newest.versions.values() if one.revision in here] if newest else []

    def _keep_opened(self) -> None:
        """Uses the versions that readers elsewhere have open."""
        opened = {x.version: x for some in self._view.opened.values() for x in some if not x.shards}
        for id in self._opened.keys() - opened.keys():
            self._catalog.versions.release(self._opened.pop(id))
        for id in opened.keys() - self._opened.keys():
            with self._catalog.transaction():
                if (version := self._find(opened[id].prefix, id)) is not None:
                    self._opened[id] = self._catalog.versions.acquire(version)
        if self._cached:
            retained = (self._view.sets.get(one.prefix) for one in self._versions.values())
            named = {id for record in retained if record for id in record.versions}
            self._cached &= named | self._versions.keys() | opened.keys()

    def _trim_history(self, replica: Replica, newest: Record) -> None:
        """Forgets what the set no longer retains, but not while its newest version may be lost."""
        if replica.id == newest.version or not replica.follows(newest):
            for version in self._catalog.older(replica.prefix):
                if version.revision < newest.kept_from:
                    with self._catalog.transaction() as transaction:
                        transaction.forget(version)
            if replica.id != newest.version and replica.revision < newest.kept_from:  # noqa: SIM102
                if not (replica.is_orphan or self._readers[replica.prefix]):
                    self._drop(replica)

    def _is_leaving(self, prefix: str) -> bool:
        return any(v.is_leaving and v.prefix == prefix for v in self._versions.values())

    def _settle(self) -> None:
        """Binds and drops versions as the view says. A replaced one stays until its successor."""
        view = self._view
        if not view.revision:
            return
        self._keep_opened()
        for version in list(self._versions.values()):
            if self._is_bound(version) and (prefix := self._place_for(version)) != version.prefix:
                log.warning("moving this server's copy of %r to %r", version.prefix, prefix)
                history = self._catalog.older(version.prefix)
                self._bind_again([version.version, *history], prefix, version)
        for version in list(self._versions.values()):
            is_newest = view.is_newest(version.prefix, version.id)
            if is_newest and not view.sets[version.prefix].admits(version.digest):
                self.report_damage(version.prefix, "what its snapshot had")
                self._drop_damaged(version, set(version.version.members.holders()))
            elif view.wants(version.prefix, version.id):
                version.is_orphan = False
            elif not self._is_bound(version) or not self._stays(version):
                self._drop(version)
        for version in list(self._versions.values()):
            if view.is_newest(version.prefix, version.id):
                with suppress(TensordError):  # A reader gets it from `enter`.
                    self._bind(version, view.sets[version.prefix].revision)
        for version in list(self._versions.values()):
            if version.prefix in view.sets and self._is_bound(version):
                self._trim_history(version, view.sets[version.prefix])
        shared = {version.prefix: 0 for version in self._versions.values() if version.is_orphan}
        shared |= {SHARDS: 0} | {prefix: record.revision for prefix, record in view.sets.items()}
        self._catalog.announce(shared)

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

    def _drop_damaged(self, replica: Replica, damaged: Collection[Holder]) -> None:
        """Drops a replica, and shows the newest of its history that shares none of the damage."""
        versions = self._catalog.versions
        with ExitStack() as stack:
            with self._catalog.transaction():
                older = self._catalog.older(replica.prefix) if self._is_bound(replica) else ()
                sound = [x for x in older if set(damaged).isdisjoint(x.members.holders())]
                for version in sound:
                    stack.enter_context(versions.releasing(versions.acquire(version)))
            self._drop(replica)
            if sound:
                self._bind_again(sound, replica.prefix, replica)

    def _bind_again(self, versions: list[Version], prefix: str, old: Replica) -> None:
        """Puts a set of these versions, newest first, in place of a replica, or logs why not."""
        newest = versions[0]
        id = newest.id or origin_of(old.id) + secrets.token_hex(12)  # A restart forgets the older.
        try:
            for source in reversed(versions):
                version = source.rebound(prefix)
                version.id, version.keep = id if source is newest else _MOVING, old.version.keep
                with self._catalog.transaction(version) as transaction:
                    transaction.replace_shared(prefix, version, source.revision)
        except TensordError as error:
            log.error("cannot keep this server's copy of %r at %r: %s", old.prefix, prefix, error)
            if self._catalog.version_at(prefix) == _MOVING:
                self._unbind(prefix)
            return
        with self._catalog.versions.releasing(self._catalog.versions.acquire(version)):
            version.digests = dict(newest.digests)
            if not version.digests:
                seal(self._store, version)
            if old.id in self._versions:
                self._drop(old)
            self._add(Replica(version))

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
            _fit_names(catalog, transaction, version.version)
            transaction.replace_shared(prefix, version.version, revision)
            self._unstage(version.id)
        if before:
            self._drop(self._versions[before])

    def _add(self, replica: Replica) -> None:
        if self._versions.setdefault(replica.id, replica) is replica:
            self._catalog.versions.hold(replica.version)

    def _drop(self, replica: Replica) -> None:
        if self._is_bound(replica):
            self._unbind(replica.prefix)
        self._unstage(replica.id)
        self._catalog.versions.unhold(self._versions.pop(replica.id).version)
        self._unread.notify_all()

    def _unbind(self, prefix: str) -> None:
        with self._catalog.transaction() as transaction:
            transaction.replace_shared(prefix, None)

    def _unstage(self, id: str) -> None:
        if self._catalog.recorder:
            self._catalog.recorder.unstage(id)


def _fit_names(catalog: Catalog, transaction: Transaction, version: Version) -> None:
    """Gives up a set's oldest versions, if its next would pass the limit on names beside them."""
    while (keep := version.keep or 1) > 1:
        older = catalog.older(version.prefix)
        leaving = sum(len(one.members) for one in older[keep - 2 :])
        if catalog.count_all() + len(version.members) - leaving <= catalog.max_tensors:
            return
        if older:
            transaction.forget(older[-1])
        else:
            version.keep = 1


def _home_of(prefix: str) -> str:
    """Returns the prefix from which a set in lost+found came, or "" for any other."""
    top, _, rest = prefix.partition("/")
    return rest.partition("/")[2] if top == LOST_AND_FOUND else ""
