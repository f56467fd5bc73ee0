"""The meta of a set's members, from its manifest, for a server that does not have their bytes."""

import zlib

from tensord.errors import TensordError, Unavailable
from tensord_server.catalog import Version
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.view import Record
from tensord_server.memory.holders import Holder
from tensord_server.rpc import decode

_FOREIGN = 1 << 63  # Set in the id of a holder that lies on another server.


class _Elsewhere(Holder):
    """A holder on another server, of which there is only the meta."""

    __slots__ = ()
    is_spilled = False

    def __init__(self, number: int, nbytes: int, place: str) -> None:
        self._id, self.nbytes, self.place, self.revision = number, nbytes, place, 0


class Descriptions:
    """Fetches manifests, and keeps the last, since a listing asks again with each page."""

    def __init__(self, mirror: Mirror, peers: Peers) -> None:
        self._mirror = mirror
        self._peers = peers
        self._last: tuple[Record, Version] | None = None

    def of(self, record: Record) -> Version:
        """Raises `Unwanted` if the version is replaced meanwhile."""
        last = self._last
        if last and last[0] == record and self._mirror.view.replicas(record.version):
            return last[1]
        try:
            _, manifest = Sources(self._mirror, self._peers, record).manifest()
        except TensordError as error:
            raise Unavailable(f"cannot describe {record.prefix!r}: {error}") from None
        members = decode.members(record.prefix, manifest.set)
        base = _FOREIGN | zlib.crc32(record.version.encode()) << 24
        holders = [
            _Elsewhere(base | number, value.nbytes, record.place)
            for number, value in enumerate(members.values)
        ]
        version = members.version(holders, {})
        version.binding.revision = record.revision
        self._last = record, version
        return version
