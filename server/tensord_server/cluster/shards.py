"""This server's shards. Each is a sealed set under `shards+/`, so that it is stored as any other.

A shard's attrs have its digest, and etcd's last record of its version. So after a restart it can
check itself, and tell a version that was deleted from one that etcd has lost.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import msgspec

from tensord.errors import Conflict, NotFound, TensordError
from tensord_server.catalog import Attrs, Version
from tensord_server.catalog.names import covers, overlap
from tensord_server.cluster.manifests import Description
from tensord_server.cluster.marks import shard_id
from tensord_server.cluster.orders import DESCRIPTION_KEY
from tensord_server.cluster.view import Record, View, origin_of, to_json
from tensord_server.defaults import SHARDS
from tensord_server.sets.claims import claimed
from tensord_server.sets.digests import seal, version_digest
from tensord_server.store.store import Store

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Shard:
    version: Version
    record: Record
    number: int
    description: Description
    is_orphan: bool = False  # etcd knows nothing of it.
    is_leaving: bool = False
    nbytes: int = 0
    digest: str = ""

    def __post_init__(self) -> None:
        self.nbytes = self.version.info().nbytes
        self.digest = version_digest(replace(self.version, attrs={}))

    @property
    def id(self) -> str:
        return shard_id(self.record, self.number)

    def attrs(self) -> Attrs:
        return Attrs(digest=self.digest, shard=str(self.number), record=to_json(self.record))


class Shards:
    def __init__(self, store: Store) -> None:
        """Holds the restored shards that are sound, until etcd has had its say."""
        self._store = store
        self._catalog = store.catalog
        self._lock = threading.Lock()
        self._shards: dict[str, Shard] = {}
        self._view = View()
        for prefix in self._catalog.sets_at(SHARDS):
            try:
                self._adopt(prefix)
            except (TensordError, KeyError, ValueError, msgspec.MsgspecError) as error:
                log.error("%r is no sound shard, and is not used: %s", prefix, error)

    def all(self) -> list[Shard]:
        with self._lock:
            return [shard for shard in self._shards.values() if not shard.is_leaving]

    @contextmanager
    def using(self, content: str) -> Iterator[list[Shard]]:
        """Uses the shards that were made for a version, even if they are dropped meanwhile."""
        versions = self._catalog.versions
        with self._lock:
            found = [x for x in self._shards.values() if x.record.content == content]
            for shard in found:
                versions.acquire(shard.version)
        try:
            yield found
        finally:
            for shard in found:
                versions.release(shard.version)

    def add(self, shard: Shard) -> None:
        """Stores a shard, whose sealed version the caller uses."""
        with self._lock:
            if (old := self._shards.get(shard.id)) is not None:
                self._drop(old)
            self._bind(shard)
            self._settle()

    def drop(self, shard: Shard) -> None:
        with self._lock:
            if self._shards.get(shard.id) is shard:
                self._drop(shard)

    def settle(self, view: View) -> None:
        with self._lock:
            self._view = view
            self._settle()

    def delete(self, prefix: str) -> int:
        """Deletes what a prefix under `shards+` covers, unless etcd names some of that."""
        with self._lock:
            near = [x for x in self._shards.values() if overlap(prefix, x.version.prefix)]
            for shard in near:
                if not (shard.is_orphan and covers(prefix, shard.version.prefix)):
                    raise Conflict(
                        f"{shard.version.prefix!r} is a shard of the cluster set "
                        f"{shard.record.prefix!r}; delete that set by its own prefix"
                    )
            if not (count := len(self._catalog.under(prefix))):
                raise NotFound(f"nothing lies under {prefix!r}; list {SHARDS!r} to see the shards")
            for shard in near:
                self._drop(shard)
            with self._catalog.transaction() as transaction:
                transaction.replace_shared(prefix, None)
            return count

    def _adopt(self, prefix: str) -> None:
        catalog = self._catalog
        with catalog.versions.releasing(catalog.open(prefix)) as version:
            attrs = version.attrs
            record = msgspec.json.decode(attrs["record"], type=Record)
            seal(self._store, version)
            with claimed(self._store, version, keys=[DESCRIPTION_KEY]) as (tensors,):
                data = tensors[DESCRIPTION_KEY].payload_bytes()
            shard = Shard(version, record, int(attrs["shard"]), Description.parse(data))
            if shard.digest != attrs["digest"]:
                log.error("dropping a shard of %r, which fails its digest", record.prefix)
                self._unbind(prefix)
                return
            self._shards[shard.id] = shard
            catalog.versions.hold(version)

    def _bind(self, shard: Shard) -> None:
        version = shard.version
        version.id, version.keep, version.attrs = shard.id, 1, shard.attrs()
        with self._catalog.transaction(version) as transaction:
            transaction.replace_shared(version.prefix, version)
        self._shards[shard.id] = shard
        self._catalog.versions.hold(version)

    def _settle(self) -> None:
        view = self._view
        for shard in list(self._shards.values()) if view.revision else ():
            own = shard.record
            if named := view.find_sharded(own.prefix, own.content):
                shard.is_orphan = False
                if named.revision > own.revision:
                    shard.record = named
                    with suppress(TensordError), self._catalog.transaction() as transaction:
                        transaction.set_attrs(shard.version.prefix, shard.attrs())
            elif self._is_over(own):
                self._drop(shard)
            elif not shard.is_orphan:
                shard.is_orphan = True
                log.warning(
                    "etcd knows nothing of %r: it is another cluster's, or etcd has lost data. The "
                    "shard stays until it is deleted here",
                    shard.version.prefix,
                )

    def _is_over(self, own: Record) -> bool:
        """Says whether a version that etcd does not name was abandoned, replaced or deleted."""
        view, newest = self._view, self._view.sets.get(own.prefix)
        if origin_of(own.version) != view.origin.get(""):
            return False
        is_replaced = newest is not None and newest.revision > own.revision
        return not own.revision or is_replaced or view.has_issued(own.version, own.revision)

    def _drop(self, shard: Shard) -> None:
        self._unbind(shard.version.prefix)
        self._catalog.versions.unhold(self._shards.pop(shard.id).version)

    def _unbind(self, prefix: str) -> None:
        with self._catalog.transaction() as transaction:
            transaction.replace_shared(prefix, None)
