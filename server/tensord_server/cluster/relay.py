"""Reaches etcd through another server, for one that was started with `--join`.

Each operation of `Etcd` is one call. Keys are relative to the cluster's namespace on both sides, so
the caller reaches no other key of a shared etcd.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from tensord._transport.cancel import Cancellation, Cancelled, cancellation
from tensord._transport.link import Link
from tensord.errors import InvalidArgument, PermissionDenied, Stopping, TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import RelayRequest, RelayResponse
from tensord_server.cluster.etcd import QUIET_S, TIMEOUT_S, Compacted, Etcd, Put, Refused, Stored
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.view import CLOCK
from tensord_server.defaults import NO_CLUSTER

JOIN_S = 10.0  # So long may the head start after a server that joins it.
_CALL_S = TIMEOUT_S + 1
_ABANDONED_S = 60.0
_MAX_WATCHES = 4096
# The types of each operation's arguments, and of its result.
_OPERATIONS: dict[str, tuple[Any, Any]] = {
    "read_all": (tuple[()], tuple[int, list[Stored]]),
    "read": (tuple[list[str], int], list[list[Stored]]),
    "keys_on": (tuple[int], list[str]),
    "revision_of": (tuple[str], int),
    "transact": (tuple[list[tuple[str, int]], list[Put], list[str]], int | None),
    "grant": (tuple[int], int),
    "renew": (tuple[int], bool),
    "revoke": (tuple[int], None),
    # A watch's id, and to open it a revision. None says that the watch has ended.
    "watch": (tuple[str, int | None], list[Stored] | None),
}


@dataclass(slots=True)
class _Watch:
    etcd: Etcd
    changes: Iterator[list[Stored]]
    used_at: float


class Relay:
    """The side that has etcd. A watch stays open between calls: etcd is slow to resume one."""

    def __init__(self, etcd: Etcd, connect: Callable[[], Etcd]) -> None:
        self._etcd = etcd
        self._connect = connect
        self._lock = threading.Lock()
        self._watches: dict[str, _Watch] = {}
        self._is_stopped = False

    def serve(self, request: RelayRequest) -> RelayResponse:
        if isinstance(self._etcd, RelayedEtcd):  # Servers that join each other would call for ever.
            raise InvalidArgument(
                f"it has neither --head nor --etcd, and joins {self._etcd.address}"
            )
        try:
            kinds, _ = _OPERATIONS[request.operation]
            arguments = msgspec.msgpack.decode(request.arguments, type=kinds)
        except (KeyError, msgspec.MsgspecError):
            raise InvalidArgument(f"that is no call of {request.operation!r:.40} on etcd") from None
        run = self._next if request.operation == "watch" else getattr(self._etcd, request.operation)
        try:
            return RelayResponse(result=msgspec.msgpack.encode(run(*arguments)))
        except Compacted:
            return RelayResponse(is_compacted=True)
        except Unavailable as error:
            return RelayResponse(failure=str(error), is_refused=isinstance(error, Refused))

    def stop(self) -> None:
        with self._lock:
            self._is_stopped, ids = True, list(self._watches)
        for id in ids:
            self._close(id)

    def _next(self, id: str, after: int | None) -> list[Stored] | None:
        if after is not None:
            self._open(id, after)
        if (watch := self._watches.get(id)) is None:
            return None
        watch.used_at, found = time.monotonic(), None
        try:
            return (found := next(watch.changes, None))
        finally:
            if found is None:
                self._close(id)

    def _open(self, id: str, after: int) -> None:
        for other, watch in self._watches.copy().items():
            if other == id or time.monotonic() - watch.used_at > _ABANDONED_S:
                self._close(other)
        with self._lock:
            if self._is_stopped:
                raise Stopping("the server that it has joined is stopping")
            if len(self._watches) >= _MAX_WATCHES:
                raise Unavailable(f"over {_MAX_WATCHES} servers have joined one; use --etcd")
            etcd = self._connect()
            self._watches[id] = _Watch(etcd, etcd.watch(after), time.monotonic())

    def _close(self, id: str) -> None:
        if (watch := self._watches.pop(id, None)) is not None:
            watch.etcd.close()


class RelayedEtcd(Etcd):
    """The side that has joined."""

    def __init__(self, address: str, peers: Peers) -> None:
        self.address, self.label = address, f"of {address}"
        self._peers = peers
        self._lock = threading.Lock()
        self._links: dict[str | None, Link] = {}  # By token, since an older one may be in use.
        self._watching = Cancellation()
        self._closed = False

    def check(self, *, may_be_away: bool) -> None:
        """Refuses to start if the address or the token is wrong."""
        request = RelayRequest(operation="revision_of", arguments=msgspec.msgpack.encode([CLOCK]))
        deadline, text = time.monotonic() + JOIN_S, f"cannot join {self.address}"
        while True:
            try:
                self._link().call("Relay", request, timeout_s=_CALL_S)
                return
            except PermissionDenied as error:
                raise PermissionDenied(
                    f"{text}: {error}. Give both the same --token-file"
                ) from None
            except InvalidArgument as error:
                raise InvalidArgument(f"{text}: {error}") from None
            except TensordError as error:
                if NO_CLUSTER in str(error):
                    raise InvalidArgument(f"{text}: it has neither --head nor --etcd") from None
                if may_be_away:
                    return
                if time.monotonic() >= deadline:
                    raise Unavailable(f"{text}: {error}") from None
            time.sleep(JOIN_S / 100)

    def read_all(self) -> Any:
        return self._call("read_all")

    def read(self, keys: Sequence[str], limit: int = 0) -> Any:
        return self._call("read", list(keys), limit) if keys else []

    def keys_on(self, lease: int) -> Any:
        return self._call("keys_on", lease)

    def revision_of(self, key: str) -> Any:
        return self._call("revision_of", key)

    def transact(
        self, unchanged: Iterable[tuple[str, int]], puts: Iterable[Put], deletes: Iterable[str] = ()
    ) -> Any:
        return self._call("transact", list(unchanged), list(puts), list(deletes))

    def grant(self, seconds: int) -> Any:
        return self._call("grant", seconds)

    def renew(self, lease: int) -> Any:
        return self._call("renew", lease)

    def revoke(self, lease: int) -> None:
        self._call("revoke", lease)

    def watch(self, after: int) -> Iterator[list[Stored]]:
        self._watching = call = Cancellation()
        id, start = secrets.token_hex(16), list[int | None]([after])
        with suppress(Cancelled):
            while not self._closed:
                outer = cancellation.set(call)
                try:
                    opening = start.pop() if start else None
                    changes = self._call("watch", id, opening, timeout_s=_CALL_S + QUIET_S)
                finally:
                    cancellation.reset(outer)
                if changes is None:
                    return
                yield changes

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.end_watch()
        for link in self._links.values():
            link.close()

    def end_watch(self) -> None:
        self._watching.cancel()

    def _link(self) -> Link:
        with self._lock:
            if self._closed:
                raise Stopping("this server is stopping")
            if (token := self._peers.token) not in self._links:
                advice = "if it runs, check --join, and that it listens beyond loopback"
                self._links[token] = self._peers.link(self.address, _CALL_S, advice)
            return self._links[token]

    def _call(self, operation: str, *arguments: object, timeout_s: float = _CALL_S) -> Any:
        request = RelayRequest(operation=operation, arguments=msgspec.msgpack.encode(arguments))
        try:
            reply = self._link().call("Relay", request, timeout_s=timeout_s)
        except TensordError as error:
            raise Unavailable(f"etcd is out of reach through {self.address}: {error}") from None
        if reply.is_compacted:
            raise Compacted
        if reply.failure:
            raise (Refused if reply.is_refused else Unavailable)(reply.failure)
        return msgspec.msgpack.decode(reply.result, type=_OPERATIONS[operation][1])
