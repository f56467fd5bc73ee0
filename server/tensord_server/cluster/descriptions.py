"""The descriptions of the versions that this server deals with, with their bytes or without."""

import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensord._transport.link import Link
from tensord.errors import NotFound, Unavailable
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.catalog import Version
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.manifests import Description, describe_whole
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.view import Record, View
from tensord_server.memory.holders import Holder

_FOREIGN = 1 << 63  # Set in the id of a holder that lies on another server.
_MAX_META = 8  # The versions whose members are kept with their meta alone.


class _Elsewhere(Holder):
    """A holder on another server, of which there is only the meta."""

    __slots__ = ()
    is_spilled = False

    def __init__(self, number: int, nbytes: int, place: str) -> None:
        self._id, self.nbytes, self.place, self.revision = number, nbytes, place, 0


@dataclass(slots=True)
class _Known:
    record: Record
    description: Description | None = None
    source: str = ""  # The server that has sent it.
    attrs: Mapping[str, str] | None = None


@dataclass(eq=False)
class Descriptions:
    """Keeps each for as long as etcd names its version, if only as a base."""

    _copies: Copies
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _known: dict[tuple[str, bool], _Known] = field(default_factory=dict)
    _meta: dict[str, Version] = field(default_factory=dict)

    def record_of(self, version: str) -> Record | None:
        known = self._known.get((version, True)) or self._known.get((version, False))
        return known.record if known else None

    def here(self, record: Record, selection: str = "") -> Description:
        """Describes a version with no call to another server, or raises NotFound."""
        if (known := self._entry(record)).description is None:
            with self._copies.of(
                record.prefix, record.version, record.content, selection
            ) as copies:
                for copy in copies:
                    found = copy.description
                    if found is None and not record.shards:
                        found = Description.parse(describe_whole(copy.version))
                    if found is not None and found.manifest.is_sharded == bool(record.shards):
                        known.description = found
                        break
        if known.description is None:
            raise NotFound(f"this server cannot describe the version {record.version!r:.80}")
        return known.description

    def of(self, record: Record, sources: Sources) -> Description:
        """Raises `Unwanted` if the version goes meanwhile."""

        def fetch(link: Link) -> Description:
            reply = link.call("Describe", pb.DescribeRequest(version=sources.version))
            return self.add(record, reply.description, link.options.address)

        try:
            return self.here(record)
        except NotFound:
            return sources.ask(fetch)

    def add(self, record: Record, data: bytes, source: str = "") -> Description:
        description = Description.parse(data)
        if record.shards and description.digest != record.digest:
            raise Unavailable("its description of the version fails its digest")
        known = self._entry(record)
        known.description, known.source = description, source
        return description

    def reject(self, record: Record) -> str:
        """Forgets a description that has turned out wrong. Returns the server that sent it."""
        known = self._entry(record)
        known.description = None
        return known.source

    def attrs_here(self, record: Record) -> Mapping[str, str]:
        with self._copies.replicas.using_any(record.prefix, record.version) as whole:
            return whole.attrs if whole else self.here(record).attrs

    def attrs(self, record: Record, sources: Sources) -> Mapping[str, str]:
        def fetch(link: Link) -> Mapping[str, str]:
            request = pb.DescribeRequest(version=sources.version, attrs_only=True)
            return dict(pb.Description.FromString(link.call("Describe", request).description).attrs)

        if (known := self._entry(record)).attrs is None:
            try:
                known.attrs = self.attrs_here(record)
            except NotFound:
                known.attrs = sources.ask(fetch)
        return known.attrs

    def meta(self, record: Record, description: Description) -> Version:
        """Returns a version whose members have their meta and no bytes."""
        if (version := self._meta.get(record.version)) is None:
            members = description.manifest.members
            base = _FOREIGN | zlib.crc32(record.version.encode()) << 24
            holders = [
                _Elsewhere(base | number, value.nbytes, record.place)
                for number, value in enumerate(members.values)
            ]
            version = members.version(holders, description.attrs)
            version.revision = version.binding.revision = record.revision
            with self._lock:
                self._meta[record.version] = version
                if len(self._meta) > _MAX_META:
                    del self._meta[next(iter(self._meta))]
        return version

    def settle(self, view: View) -> None:
        """Forgets those of versions that have gone. A base stays, so its manifest stays parsed."""
        with self._lock:
            for key, known in list(self._known.items()):
                record, newest = known.record, view.sets.get(known.record.prefix)
                is_base = newest and newest.base == record.version
                if not (is_base or view.find(record.prefix, record.version)):
                    del self._known[key]
                    self._meta.pop(record.version, None)

    def _entry(self, record: Record) -> _Known:
        with self._lock:
            return self._known.setdefault((record.version, bool(record.shards)), _Known(record))
