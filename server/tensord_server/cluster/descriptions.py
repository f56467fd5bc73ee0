"""The meta of a set's members, from its manifest, for a server that does not have their bytes."""

import zlib

from sortedcontainers import SortedDict

from tensord.errors import TensordError, Unavailable
from tensord.v1.tensor_pb2 import TensorInfo
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.view import Record
from tensord_server.rpc import decode, encode
from tensord_server.store.feeds import Feed
from tensord_server.tensors.geometry import row_major
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import DEFAULT_LAYOUT

_FOREIGN = 1 << 63  # Set in the id of a holder that lies on another server.


class Description:
    def __init__(self, record: Record, items: list[Feed]) -> None:
        self.record = record
        self.members = SortedDict((item.name, item) for item in items)
        self._numbers: dict[Incoming, int] = {}
        for item in items:
            self._numbers.setdefault(item.value, len(self._numbers))

    def info(self, name: str, *, whole_lod: bool = False) -> TensorInfo:
        record, item = self.record, self.members[name]
        value = item.value
        message = TensorInfo(
            name=name,
            dtype=value.dtype.code,
            shape=value.shape,
            place=record.place,
            nbytes=value.nbytes,
            capacity_bytes=value.nbytes,
            initialized=True,
            revision=record.revision,
            strides=row_major(value.shape, value.dtype.itemsize).strides,
            layout=DEFAULT_LAYOUT,
            holder_id=_FOREIGN | zlib.crc32(record.version.encode()) << 24 | self._numbers[value],
        )
        encode.add_lod(message, item.lod, whole=whole_lod)
        return message


class Descriptions:
    """It keeps the last one, since a listing asks for it again with each page."""

    def __init__(self, mirror: Mirror, peers: Peers) -> None:
        self._mirror = mirror
        self._peers = peers
        self._last: Description | None = None

    def of(self, record: Record) -> Description:
        """Raises `Unwanted` if the version is replaced meanwhile."""
        last = self._last
        if last and last.record == record and self._mirror.view.holders(record.version):
            return last
        try:
            _, manifest = Sources(self._mirror, self._peers, record).manifest()
        except TensordError as error:
            raise Unavailable(f"cannot describe {record.prefix!r}: {error}") from None
        self._last = found = Description(record, decode.members(record.prefix, manifest.set))
        return found
