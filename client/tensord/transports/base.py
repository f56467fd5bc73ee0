"""What every transport does, and what it gives back."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import Message

from tensord import dtypes
from tensord.dtypes import Array
from tensord.errors import InvalidArgument
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.payloads import Payload
from tensord.sizes import format_sizes
from tensord.transports.cards import Lease
from tensord.transports.recent import Recent
from tensord.v1 import admin_service_pb2, cluster_service_pb2, message_class, tensor_service_pb2
from tensord.v1.tensor_service_pb2 import Download, Item

CONNECT_TIMEOUT_S = 10.0
FIRST_PAUSE_S = 2.0
_MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - (1 << 20)  # The local lane adds its unpins.

SERVICES = [
    service
    for module in (tensor_service_pb2, admin_service_pb2, cluster_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
RPCS = {method.name: method for service in SERVICES for method in service.methods}
RESPONSES: dict[str, Any] = {
    name: message_class(method.output_type) for name, method in RPCS.items()
}


# Given a download's items, the flat uint8 arrays that its streamed bytes are to fill, in turn.
Landing = Callable[[Sequence[Item]], Iterable[Array]]


class Lost(Exception):
    """The connection failed. Unless `sent` is false, the server may have acted on the request."""

    def __init__(self, cause: object, *, sent: bool) -> None:
        super().__init__(str(cause))
        self.sent = sent


@dataclass(slots=True)
class Delivery:
    """A whole download. Each item has an array, unless it is tied, unchanged or on a card."""

    first: Download
    items: Sequence[Item]
    arrays: list[Array | None]
    # By position, the items that belong on a card: its ordinal here, and their bytes if mapped.
    on_cards: dict[int, tuple[int, Lease | None]] | None = None


class Transport(Protocol):
    """Thread-safe. A call raises the server's error, TimeoutError or `Lost`."""

    @property
    def name(self) -> str: ...

    @property
    def recent(self) -> Recent | None:
        """Its values fetched lately, if it can tell that they are current without asking."""

    def call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        """A call with one response. `streamed` are the payloads that the request announces."""

    def download(
        self, method: str, request: Message, timeout_s: float | None, access: str
    ) -> Delivery:
        """`access` says how to map what lies in shared memory: read, write or private.

        "clone" is "read" for a caller that copies at once. It and "private" are for torch, and so
        take what lies on a card too.
        """

    def close(self) -> None: ...


class Backoff:
    """Says when to try again something that has failed: soon at first, and then ever less often."""

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self.succeeded()

    def succeeded(self) -> None:
        self._pause_s, self._due = FIRST_PAUSE_S, 0.0

    def failed(self) -> None:
        self._due = time.monotonic() + self._pause_s
        self._pause_s = min(2 * self._pause_s, self._longest_s)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due


def connect_timeout(timeout_s: float | None) -> float:
    """How long a client whose calls have that limit waits for a server's first answer."""
    return min(timeout_s or CONNECT_TIMEOUT_S, CONNECT_TIMEOUT_S)


def serialize(request: Message) -> bytes:
    data = request.SerializeToString()
    if len(data) > _MAX_REQUEST_BYTES:
        size, limit = format_sizes(len(data), _MAX_REQUEST_BYTES)
        raise InvalidArgument(f"the request takes {size}, and the limit of a message is {limit}")
    return data


def array_on(item: Item, buffer: Any, offset: int, nbytes: int) -> Array:
    """The item's elements in a buffer; for strings, its payload."""
    dtype = dtypes.from_code(item.dtype)
    if dtype.kind == "s":
        return np.ndarray((nbytes,), np.uint8, buffer, offset)
    strides = item.strides
    return np.ndarray(item.shape[:], dtype.numpy, buffer, offset, strides[:] if strides else None)


def own_array(item: Item, awaited: list[Array]) -> Array | None:
    """The array of an item that is not in shared memory. Bytes yet to come go in `awaited`."""
    match item.WhichOneof("payload"):
        case "data":
            data = bytearray(item.data)  # Python shares its shortest `bytes` among all their users.
            return array_on(item, data, 0, len(data))
        case "streamed_bytes":
            awaited.append(np.empty(item.streamed_bytes, np.uint8))
            return array_on(item, awaited[-1], 0, item.streamed_bytes)
    return None
