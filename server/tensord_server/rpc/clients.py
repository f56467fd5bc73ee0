"""Who is connected, and how much each has moved."""

import threading
import time
from dataclasses import dataclass, field

from tensord_server.memory.holders import Owner

_IDLE_S = 60.0  # gRPC does not say when a connection ends, so a peer is listed while it calls.
_MAX_PEERS = 4096


@dataclass(slots=True, eq=False)
class Client:
    owner: Owner
    transport: str
    calls: int = 0
    open_calls: int = 0
    received_bytes: int = 0  # Payloads that went through shared memory count too.
    sent_bytes: int = 0
    # The payloads for which the server had to wait on the client, and how long that took.
    streamed_bytes: int = 0
    streaming_s: float = 0.0
    last_call: float = field(default_factory=time.monotonic)

    def note_stream(self, nbytes: int, since: float) -> None:
        if nbytes:
            self.streamed_bytes += nbytes
            self.streaming_s += time.monotonic() - since


class Clients:
    def __init__(self) -> None:
        self.local: set[Client] = set()  # One for each session.
        self._lock = threading.Lock()
        self._peers: dict[str, Client] = {}

    def peer(self, address: str) -> Client:
        """A gRPC connection's. Past the limit, it takes the place of the oldest."""
        if (client := self._peers.get(address)) is None:
            with self._lock:
                if len(self._peers) >= _MAX_PEERS:
                    del self._peers[next(iter(self._peers))]
                client = self._peers.setdefault(address, Client(Owner(0, address), "grpc"))
        return client

    def all(self) -> list[Client]:
        since = time.monotonic() - _IDLE_S
        with self._lock:
            self._peers = {
                a: c for a, c in self._peers.items() if c.open_calls or c.last_call > since
            }
            return [*self.local.copy(), *self._peers.values()]
