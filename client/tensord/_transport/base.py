"""What every transport does, and what it gives back."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from google.protobuf.message import Message

from tensord._common.dtypes import Array
from tensord._common.payload import Payload
from tensord._common.sizes import format_sizes
from tensord._gpu.windows import GpuMapping
from tensord._shared.index import SharedIndex
from tensord.errors import InvalidArgument
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1.tensor_service_pb2 import Download, Item

CONNECT_TIMEOUT_S = 10.0
FIRST_PAUSE_S = 2.0
_MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - (1 << 20)  # The local lane adds its unpins.


# Given a download's items, the flat uint8 arrays that its streamed bytes are to fill, in turn.
Landing = Callable[[Sequence[Item]], Iterable[Array]]


class Lost(Exception):
    """The connection failed. Unless `sent` is false, the server may have acted on the request."""

    def __init__(self, cause: object, *, sent: bool) -> None:
        super().__init__(str(cause))
        self.sent = sent


@dataclass(slots=True)
class Delivery:
    """A whole download. Each item has an array, unless it is tied, unchanged or on a GPU."""

    first: Download
    items: Sequence[Item]
    arrays: list[Array | None]
    # By position, the items that belong on a GPU: its ordinal here, and their bytes if mapped.
    on_gpus: dict[int, tuple[int, GpuMapping | None]] | None = None


class Transport(Protocol):
    """Thread-safe. A call raises the server's error, TimeoutError or `Lost`."""

    @property
    def name(self) -> str: ...

    @property
    def index(self) -> SharedIndex | None:
        """The server's shared index, if this transport can read it."""

    def call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        """A call with one response. `streamed` are the payloads that the request announces."""

    def download(
        self, method: str, request: Message, timeout_s: float | None, access: str
    ) -> Delivery:
        """`access` says how to map what lies in shared memory: read, write or private.

        "clone" is "read" for a caller that copies at once. It and "private" are for torch, and so
        take what lies on a GPU too. "fill" is "write" until `regions.stop_filling`.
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
    """Returns how long to wait for a server's first answer, given the limit for a call."""
    return min(timeout_s or CONNECT_TIMEOUT_S, CONNECT_TIMEOUT_S)


def serialize(request: Message) -> bytes:
    data = request.SerializeToString()
    if len(data) > _MAX_REQUEST_BYTES:
        size, limit = format_sizes(len(data), _MAX_REQUEST_BYTES)
        raise InvalidArgument(f"the request takes {size}, and the limit of a message is {limit}")
    return data
