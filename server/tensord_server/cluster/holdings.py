"""The versions whose bytes this server has, and which of them the catalog shows.

A version is staged first: other servers can pull it, but no name is bound to it. It is bound once
etcd names it the newest, in one commit that drops the version before it. The catalog's lock guards
all of this.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tensord.chunks import pieces
from tensord.errors import Conflict, NotFound, TensordError
from tensord.parallel import run_all, threads_for
from tensord.v1.cluster_service_pb2 import Manifest
from tensord_server.cluster.view import View
from tensord_server.memory.holders import Claim, Holder
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import outlets
from tensord_server.rpc.encode import lod_levels
from tensord_server.store.catalog import Entry, SetRecord
from tensord_server.store.reads import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor


@dataclass(slots=True, eq=False)
class Version:
    """Each member is all of its holder, and those with one holder are tied."""

    id: str
    prefix: str
    attrs: Mapping[str, str]
    members: dict[str, Tensor]  # By key.
    is_own: bool = False  # It was published here, and so replaces this server's local names.
    firsts: dict[Holder, str] = field(init=False)  # Each holder's first key.

    def __post_init__(self) -> None:
        self.firsts = {}
        for key, tensor in self.members.items():
            self.firsts.setdefault(tensor.holder, key)

    def manifest(self) -> Manifest:
        manifest = Manifest(set={"prefix": self.prefix, "attrs": dict(self.attrs)})
        positions: dict[Holder, int] = {}
        for position, (key, tensor) in enumerate(self.members.items()):
            member = manifest.set.members.add(key=key, lod=lod_levels(tensor.lod))
            manifest.digests.append(tensor.holder.digest)
            if (first := positions.setdefault(tensor.holder, position)) < position:
                member.same_as = first
            else:
                member.value.dtype, member.value.streamed_bytes = tensor.dtype.code, tensor.nbytes
                member.value.shape.extend(tensor.shape)
        return manifest


def seal(tensors: Collection[Tensor]) -> None:
    """Gives each tensor's holder its digest. The caller has claimed them all."""

    def digest(tensor: Tensor) -> None:
        found = hashlib.sha256(f"{tensor.dtype} {tensor.shape}\n".encode())
        for array in outlets(tensor.holder.block, tensor.holder.nbytes):
            for piece in pieces(array):
                found.update(piece.data)
        tensor.holder.digest = found.digest()

    distinct = {tensor.holder: tensor for tensor in tensors}.values()
    nbytes = sum(tensor.holder.nbytes for tensor in distinct)
    run_all([partial(digest, tensor) for tensor in distinct], threads_for(nbytes))


class Holdings:
    def __init__(self, store: Store) -> None:
        """The copies that a snapshot brought back are held until etcd has had its say."""
        self.evictions = 0
        self._store = store
        self._catalog = catalog = store.catalog
        self._ledger = store.pool.ledger
        self._versions: dict[str, Version] = {}
        self._view = View()
        with catalog.lock:
            for prefix, record in catalog.sets.items():
                if record.version:
                    names, start = catalog.under(prefix), len(prefix) + 1
                    members = {
                        name[start:]: catalog.entries[name].allocated(name) for name in names
                    }
                    self._add(Version(record.version, prefix, record.attrs, members))
            catalog.announce({version.prefix: 0 for version in self._versions.values()})
        for version in self._versions.values():
            with Scope(store.pool) as scope:
                scope.claim = claim = Claim(version.firsts, is_use=False)
                if not self._ledger.claim(claim):
                    self._ledger.wait(claim)
                seal(version.members.values())

    def ids(self) -> set[str]:
        with self._catalog.lock:
            return set(self._versions)

    def find(self, version: str) -> Version:
        if (found := self._versions.get(version)) is None:
            raise NotFound(f"this server does not hold the version {version!r:.80}")
        return found

    def bound(self) -> dict[str, str]:
        """By prefix, the versions that the catalog shows."""
        with self._catalog.lock:
            return {v.prefix: v.id for v in self._versions.values() if self._is_bound(v)}

    def shows(self, prefix: str, revision: int) -> bool:
        """Whether the catalog has the set at this revision or a later one, or is right to lack it.

        It binds a staged version that could not be bound before, or says why it still cannot.
        """
        with self._catalog.lock:
            if (newest := self._view.sets.get(prefix)) is None:
                return True
            if (staged := self._versions.get(newest.version)) is not None:
                self._bind(staged, newest.revision)
                return True
            bound = self._catalog.sets.get(prefix)
            return bool(bound and bound.version and bound.revision >= revision)

    def check_free(self, prefix: str) -> None:
        with self._catalog.lock:
            self._check_free(prefix)

    def stage(self, version: Version, revision: int = 0) -> None:
        """With its revision, a version is bound even if a newer one has been named meanwhile."""
        with self._catalog.lock:
            self._add(version)
            if revision and version.prefix in self._view.sets:
                with suppress(TensordError):
                    self._bind(version, revision)
            self._settle()

    def settle(self, view: View) -> None:
        with self._catalog.lock:
            self._view = view
            self._settle()

    def drop_replaced(self, prefix: str) -> None:
        """Unbinds a version ahead of its successor's arrival."""
        with self._catalog.lock:
            version = self._catalog.version_at(prefix)
            if version and not self._view.is_newest(prefix, version):
                self.evictions += 1
                self._drop(self._versions[version])

    def unchanged(self, prefix: str, place: str, digests: Mapping[str, bytes]) -> dict[str, Holder]:
        """By key, the holders that have these bytes already. The caller gets a reference to each.

        A holder serves its own key alone: equal tensors that were not tied must not become so.
        """
        found: dict[str, Holder] = {}
        with self._catalog.lock:
            for version in self._versions.values():
                for holder, key in version.firsts.items() if version.prefix == prefix else ():
                    if digests.get(key) == holder.digest and holder.place == place:
                        found[key] = holder
            found = {key: holder for holder, key in {h: k for k, h in found.items()}.items()}
            self._ledger.recount(found.values(), ())
        return found

    def pin(self, version: str, keys: Sequence[str], readings: Readings) -> None:
        """Fills `readings` with those members."""
        with Scope(self._store.pool) as scope:
            with self._catalog.lock:
                found = self.find(version)
                members = found.members
                if strays := [key for key in keys if key not in members]:
                    raise NotFound(f"the version has no member {strays[0]!r:.200}")
                tensors = [members[key] for key in keys]
                scope.claim = claim = Claim({tensor.holder for tensor in tensors})
                granted = self._ledger.claim(claim)
            if not granted:
                self._ledger.wait(claim)
            labelled = [(members[key].holder, f"{found.prefix}/{key}") for key in keys]
            readings.pins = self._ledger.pin_all(labelled, readings.owner)
        for tensor, pin in zip(tensors, readings.pins, strict=True):
            readings.items.append(Reading(tensor, nbytes=tensor.nbytes, pin=pin))

    def _settle(self) -> None:
        """A replaced version stays bound until its successor is here, to spare what they share."""
        view = self._view
        if not view.revision:
            return
        for version in list(self._versions.values()):
            is_base = self._is_bound(version) and version.prefix in view.sets
            if not is_base and not view.wants(version.prefix, version.id):
                self._drop(version)
        for version in list(self._versions.values()):
            if view.is_newest(version.prefix, version.id):
                with suppress(TensordError):  # A reader gets it from `shows`.
                    self._bind(version, view.sets[version.prefix].revision)
        self._catalog.announce({prefix: record.revision for prefix, record in view.sets.items()})

    def _is_bound(self, version: Version) -> bool:
        return self._catalog.version_at(version.prefix) == version.id

    def _bind(self, version: Version, revision: int) -> None:
        catalog, prefix = self._catalog, version.prefix
        before = catalog.version_at(prefix)
        is_newest = self._view.is_newest(prefix, version.id)
        if before == version.id or (
            before and not is_newest and catalog.sets[prefix].revision > revision
        ):
            return
        if not version.is_own:
            self._check_free(prefix)
        bind = {f"{prefix}/{key}": Entry(tensor) for key, tensor in version.members.items()}
        catalog.commit_shared(prefix, bind, SetRecord(version.attrs, None, revision, version.id))
        if before:
            self._drop(self._versions[before])

    def _check_free(self, prefix: str) -> None:
        if name := self._catalog.own_name_under(prefix):
            raise Conflict(
                f"this server has tensors of its own under the cluster set {prefix!r}, such as "
                f"{name!r}; rename or delete them"
            )

    def _add(self, version: Version) -> None:
        if self._versions.setdefault(version.id, version) is version:
            self._ledger.recount(version.firsts, ())

    def _drop(self, version: Version) -> None:
        if self._is_bound(version):
            self._catalog.commit_shared(version.prefix, {}, None)
        del self._versions[version.id]
        self._ledger.recount((), version.firsts)
