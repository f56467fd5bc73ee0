"""Chooses a transport, replaces it after a failure or a fork, and decides what may be retried."""

import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from tensord._common.addresses import host_id, split_address
from tensord._common.payload import Payload
from tensord._common.rpcs import PROTOCOL, RPCS, check_protocol
from tensord._transport.base import Backoff, Delivery, Landing, Lost, Transport, connect_timeout
from tensord._transport.cancel import interruptible
from tensord._transport.fork_gate import Displaced
from tensord._transport.local import LocalTransport
from tensord._transport.remote import GrpcTransport
from tensord.credentials import Tls, check_token
from tensord.errors import (
    Incompatible,
    InvalidArgument,
    Stopping,
    TensordError,
    Timeout,
    Unavailable,
)
from tensord.v1.queue_service_pb2 import WaitQueueRequest
from tensord.v1.tensor_service_pb2 import HelloRequest, HelloResponse, WaitRequest

T = TypeVar("T")

TRANSPORTS = ("auto", "local", "remote", "grpc")
RESTART_S = 30.0
_RESTART_PAUSE_S = 0.05
_MAX_LOCAL_PAUSE_S = 60.0  # Between two tries at the socket, for a client that has fallen back.

log = logging.getLogger("tensord")

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_inherited: list[Transport] = []  # A parent's gRPC channels, which a child must not even close.
# The local lanes of the servers in this process, and in those that it was forked from, by address.
hosted: dict[str, HelloResponse] = {}
_hosted_by_parents: dict[str, tuple[str, str]] = {}


@dataclass(frozen=True, slots=True)
class Options:
    address: str
    transport: str
    timeout_s: float | None
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_token(self.token)
        if self.transport not in TRANSPORTS:
            raise InvalidArgument(
                f"{self.transport!r} is not a transport; use one of {', '.join(TRANSPORTS)}"
            )
        if self.timeout_s is not None and not 0 < self.timeout_s < 1e9:
            raise InvalidArgument(f"timeout must be seconds above 0, or None, not {self.timeout_s}")
        if not self.address.startswith("unix:"):
            split_address(self.address)
        elif self.transport not in ("auto", "local"):
            raise InvalidArgument(f"{self.address} is the local lane; gRPC needs HOST:PORT")


class Link:
    """Connects when first used. Pickled, it is its options."""

    def __init__(self, options: Options, advice: str = "", *, is_patient: bool = True) -> None:
        """`advice` replaces what a client's user is told when no server answers.

        Unless it `is_patient`, no call waits for a server to restart.
        """
        self._is_patient = is_patient
        self.options = options
        self._advice = advice
        self._lock = threading.Lock()
        self._transport: Transport | None = None
        self._lane: tuple[str, str] | None = None  # The last local lane: its path and instance.
        self._fallback: Backoff | None = None  # Set while it copies, though on the server's host.
        self._has_warned = False
        self._is_back_soon = False  # The server has a memory folder, so a restart loses nothing.
        self._closed = False
        self._others: dict[str, Link] = {}
        # Objects that need a last call, each with the function that makes it.
        self.before_close = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()
        self.lingering: set[threading.Thread] = set()  # They wait for drafts' commits.
        self.since = time.monotonic()
        _links.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.options,)

    @property
    def is_closed(self) -> bool:
        return self._closed

    def beside(self, address: str) -> "Link":
        """Returns a link with the same credentials to another server, which closes with this."""
        transport = "auto" if self.options.transport == "local" else self.options.transport
        with self._lock:
            if address not in self._others:
                self._others[address] = Link(
                    replace(self.options, address=address, transport=transport)
                )
            return self._others[address]

    def transport(self) -> Transport:
        if (transport := self._transport) is not None:
            if (fallback := self._fallback) is None or not fallback.is_due():
                return transport
            fallback.failed()
            with suppress(TensordError, Lost, TimeoutError):
                local = self._upgrade(self._greet(transport))
                with self._lock:
                    if self._transport is transport:  # Calls under way on that one go on.
                        self._transport = local
        with self._lock:
            if self._closed:
                raise Unavailable("this client is closed; connect() again")
            if self._transport is None:
                self._transport = self._open()
            return self._transport

    def patiently(self) -> Transport:
        """The transport for a read, which waits as the read would for a server to restart."""
        if (transport := self._transport) is not None and self._fallback is None:
            return transport
        return self._attempt("Hello", lambda transport: transport)

    def call(
        self,
        method: str,
        request: Message,
        streamed: Sequence[Payload] = (),
        timeout_s: float | None = None,
    ) -> Any:
        if RPCS[method].parks:
            return self._park(method, request)
        timeout_s = timeout_s or self.options.timeout_s
        return self._attempt(method, lambda t: t.call(method, request, timeout_s, streamed))

    def download(self, method: str, request: Message, access: str) -> Delivery:
        timeout_s = self.options.timeout_s
        return self._attempt(method, lambda t: t.download(method, request, timeout_s, access))

    def pages(self, method: str, request: Any) -> Iterator[Any]:
        """Yields each reply of a call that is answered in pages."""
        while True:
            yield (page := self.call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def download_into(self, method: str, request: Message, land: Landing) -> None:
        """A download from another host, straight into the caller's memory."""

        def run(transport: Transport) -> object:
            if not isinstance(transport, GrpcTransport):
                raise InvalidArgument(f"{method} needs the network, not the local lane")
            return transport.download_into(method, request, self.options.timeout_s, land)

        self._attempt(method, run)

    def close(self, *, waits: bool = True) -> None:
        """Closes the connection. If it `waits`, its writers' commits come first."""
        try:
            if waits:
                for thread in list(self.lingering):
                    with suppress(RuntimeError):  # It has yet to start.
                        thread.join()
        finally:
            self._close()

    def _close(self) -> None:
        for other in list(self._others.values()):
            other.close()
        for owner in [ref() for ref in self.before_close.keyrefs()]:
            if owner is not None:
                self.before_close[owner](owner)
        with self._lock:
            transport, self._transport, self._closed = self._transport, None, True
        if transport is not None:
            transport.close()

    def _park(self, method: str, request: Message) -> Any:
        """A wait has a timeout of its own, which runs on when the wait is sent again."""
        timed = request if isinstance(request, WaitRequest | WaitQueueRequest) else WaitRequest()
        deadline = time.monotonic() + timed.timeout_seconds

        def send(transport: Transport) -> Any:
            while True:
                try:
                    return transport.call(method, request, None, ())
                except Displaced:
                    continue
                finally:
                    if timed.HasField("timeout_seconds"):
                        timed.timeout_seconds = max(0.0, round(deadline - time.monotonic(), 3))

        return self._attempt(method, send, deadline if timed.HasField("timeout_seconds") else None)

    def _attempt(
        self, method: str, action: Callable[[Transport], T], deadline: float | None = None
    ) -> T:
        """Runs a call. If it is safe to repeat, it rides out a restart with a memory folder."""
        rpc, until = RPCS[method], None
        while True:
            try:
                return self._try(method, action)
            except (Lost, Stopping) as error:
                is_unsent = isinstance(error, Lost) and not error.sent
                # A lease has ended with its server.
                is_safe = (rpc.is_retried or is_unsent) and not rpc.needs_lease
                if not (is_safe and self._is_patient and self._is_back_soon and not self._closed):
                    raise Unavailable(str(error)) from error.__cause__
                until = until or time.monotonic() + min(
                    RESTART_S, self.options.timeout_s or RESTART_S
                )
                if deadline is not None and time.monotonic() >= deadline:
                    raise Timeout(f"the wait ran out while the server was away: {error}") from None
                if time.monotonic() >= until:
                    raise Unavailable(str(error)) from error.__cause__
            with interruptible((woken := threading.Event()).set):
                woken.wait(_RESTART_PAUSE_S)

    def _try(self, method: str, action: Callable[[Transport], T]) -> T:
        """Runs a call, and once more after a lost connection unless it could take effect twice."""
        address = self.options.address
        unknown = (
            "" if RPCS[method].is_retried else f"; whether the {method} took effect is unknown"
        )
        for is_last in (False, True):
            try:
                transport = self.transport()
            except Incompatible:
                raise
            except Unavailable as error:
                raise Lost(error, sent=False) from error.__cause__
            try:
                return action(transport)
            except Lost as lost:
                with self._lock:
                    if self._transport is transport:
                        self._transport = None
                if is_last or (lost.sent and unknown):
                    message = f"lost the server at {address}: {lost}{unknown * lost.sent}"
                    raise Lost(message, sent=lost.sent) from lost.__cause__
            except TensordError:
                raise
            except TimeoutError as error:
                limit = self.options.timeout_s
                raise Timeout(f"{address} did not answer in {limit} s{unknown}") from error
        raise AssertionError("the last attempt returns or raises")

    def _open(self) -> Transport:
        address, choice = self.options.address, self.options.transport
        self._fallback = None
        if address.startswith("unix:"):
            return self._open_local(address.removeprefix("unix:"), "")
        # gRPC cannot make itself safe for a fork while it serves, and may crash in the child.
        self._lane = _hosted_by_parents.get(address.replace("localhost:", "127.0.0.1:"), self._lane)
        if self._lane is not None:  # So that a forked child needs no gRPC.
            try:
                return self._open_local(*self._lane)
            except Unavailable:
                self._lane = None
        remote = GrpcTransport(
            address.strip(), self.options.token, self.options.tls, use_direct=choice != "grpc"
        )
        try:
            try:
                hello = self._greet(remote)
            except (Lost, TimeoutError) as error:
                timeout_s = connect_timeout(self.options.timeout_s)
                raise self._unreachable(str(error) or f"no answer in {timeout_s} s") from None
            if choice not in ("auto", "local"):
                return remote
            try:
                local = self._upgrade(hello)
            except Unavailable as error:
                if choice == "local":
                    raise Unavailable(f"cannot map the memory of {address}: {error}") from None
                if hello.socket_path and _is_here(hello):
                    self._fall_back(error)
                return remote
        except BaseException:
            remote.close()
            raise
        remote.close()
        return local

    def _greet(self, remote: Transport) -> HelloResponse:
        timeout_s = connect_timeout(self.options.timeout_s)
        hello: HelloResponse = remote.call("Hello", HelloRequest(), timeout_s, ())
        check_protocol(client=PROTOCOL, server=hello.protocol)
        self._is_back_soon = hello.outlives_server
        return hello

    def _upgrade(self, hello: HelloResponse) -> Transport:
        """The local lane of the server that greeted so. Unavailable says why there is none."""
        if not hello.socket_path:
            raise Unavailable("it has no socket, as only a server on Linux does")
        try:
            local = self._open_local(hello.socket_path, hello.instance)
        except Unavailable as error:
            raise Unavailable(_why_not_local(hello, error.__cause__ or error)) from None
        self._lane, self._fallback = (hello.socket_path, hello.instance), None
        return local

    def _fall_back(self, cause: Unavailable) -> None:
        self._fallback = Backoff(_MAX_LOCAL_PAUSE_S)
        self._fallback.failed()
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "tensord is copying over the network, though %s is on this host: %s. "
                'Pass transport="remote" if that is meant',
                self.options.address,
                cause,
            )

    def _unreachable(self, detail: str) -> Unavailable:
        address = self.options.address
        # gRPC tells a refused connection from a failed handshake only in its text.
        if not re.search(
            r"(?i)ssl|tls|handshak|peer name|hostname verif|socket closed|connection reset", detail
        ):
            return _no_server(address, detail.rpartition(": ")[2], self._advice)
        hint = "if it serves TLS, pass tls=... or --tls-ca"
        if self.options.tls is not None:
            hint = "check that it serves TLS, and the authority, name and client certificate"
        cause, hint = detail.rpartition("last error: ")[2], self._advice or hint
        return Unavailable(f"no tensord server accepts this client at {address} ({cause}); {hint}")

    def _open_local(self, path: str, instance: str) -> Transport:
        try:
            timeout_s = connect_timeout(self.options.timeout_s)
            may_copy = self.options.transport != "local"
            local = LocalTransport(path, instance, self.options.token, timeout_s, may_copy=may_copy)
        except (OSError, DecodeError, InvalidArgument) as error:
            if isinstance(error, TensordError) and isinstance(error, OSError):
                raise
            raise _no_server(f"unix:{path}", getattr(error, "strerror", None) or error) from error
        self._is_back_soon = local.outlives_server
        return local

    def after_fork_in_child(self) -> None:
        """Forgets the parent's connection, so that the next call makes a new one."""
        if isinstance(self._transport, GrpcTransport):
            _inherited.append(self._transport)
        self._lock, self._transport = threading.Lock(), None
        self.lingering, self.since = set(), time.monotonic()


def _is_here(hello: HelloResponse) -> bool:
    return bool(hello.host_id) and hello.host_id == host_id()


def _why_not_local(hello: HelloResponse, error: BaseException) -> str:
    path = repr(hello.socket_path)
    if hello.host_id and not _is_here(hello):
        return "it runs on another host"
    if isinstance(error, PermissionError):
        return f"this user may not use its socket {path}; see --socket-group"
    if isinstance(error, FileNotFoundError):
        return (
            f"its socket {path} is not there for this process, as in another container or with a "
            "private temporary folder; give the server a --socket that both can see"
        )
    return f"its socket {path} failed: {getattr(error, 'strerror', None) or error}"


def _no_server(address: str, cause: object, advice: str = "") -> Unavailable:
    advice = advice or "start one with `tensord serve`"
    return Unavailable(f"no tensord server at {address} ({cause}); {advice}")


def _after_fork_in_child() -> None:
    _hosted_by_parents.update({at: (h.socket_path, h.instance) for at, h in hosted.items()})
    for link in list(_links):
        link.after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)
