"""The gRPC transport, which sends large payloads by the direct lane where it can."""

import _thread
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from tensord import direct
from tensord._common import chunks
from tensord._common.addresses import split_address
from tensord._common.dtypes import Array
from tensord._common.items import own_array
from tensord._common.parallel import faulting_in
from tensord._common.payload import Payload
from tensord._common.rpcs import RPCS, Rpc
from tensord._transport.base import (
    Backoff,
    Delivery,
    Landing,
    Lost,
    serialize,
)
from tensord._transport.cancel import interruptible
from tensord._transport.direct_lane import Blocked, DirectLane
from tensord._transport.fork_gate import Displaced, guard_forks, no_fork
from tensord._transport.shield import shielded
from tensord.credentials import Tls, read_pem
from tensord.errors import REASON_METADATA, InvalidArgument, TensordError, Unavailable, from_reason
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1.tensor_service_pb2 import Download, Item
from tensord.v1.version_service_pb2 import RenewLeaseRequest

# gRPC reads this as it loads. Without it, a channel made in a forked child can hang.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "1")

import grpc

T = TypeVar("T")

_MAX_BLOCKED_S = 600.0  # The direct lane gets more tries: the server may only have been busy.
_HEAP_BYTES = 16 << 20
_FORK_S = 120.0  # A fork may wait a minute for other calls, and then take its own time.
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # A new channel must not inherit an old one's back-off.
    "grpc.enable_http_proxy": 0,  # $http_proxy would capture even 127.0.0.1.
    # A call notices a vanished server within 30 seconds.
    "grpc.keepalive_time_ms": 15_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,
    "grpc.http2.max_pings_without_data": 0,
}


class GrpcTransport:
    index = None

    def __init__(
        self, address: str, token: str | None, tls: Tls | None, *, use_direct: bool
    ) -> None:
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        # The direct lane is not encrypted.
        self._direct = DirectLane(split_address(address)[0]) if use_direct and not tls else None
        self._backoff = Backoff(_MAX_BLOCKED_S)
        shielded(partial(self._connect, address, tls))

    def _connect(self, address: str, tls: Tls | None) -> None:
        target, options = f"dns:///{address}", list[tuple[str, Any]](_OPTIONS.items())
        with no_fork():
            if tls is None:
                self._channel = grpc.insecure_channel(target, options)
            else:
                if tls.server_name:
                    options.append(("grpc.ssl_target_name_override", tls.server_name))
                pems = (read_pem(path) for path in (tls.ca, tls.key, tls.cert))
                credentials = grpc.ssl_channel_credentials(*pems)
                self._channel = grpc.secure_channel(target, credentials, options)
        guard_forks()
        # The link only drops a lost transport, since other threads' calls may still be on it.
        self._dropped = weakref.finalize(self, _close_later, self._channel, os.getpid())
        self._dropped.atexit = False

    @property
    def name(self) -> str:
        return "remote" if self._open_lane() else "grpc"

    def call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        return shielded(partial(self._call, method, request, timeout_s, streamed))

    def _call(
        self, method: str, request: Message, timeout_s: float | None, streamed: Sequence[Payload]
    ) -> Any:
        with no_fork() as passage, _translated():
            rpc = RPCS[method]
            if streamed or not rpc.path:
                small = sum(payload.nbytes for payload in streamed) < direct.DIRECT_BYTES
                upload = partial(self._upload, rpc, request, timeout_s, streamed)
                return upload(None) if small else self._directly(upload)
            stub: Any = self._channel.unary_unary(rpc.path, None, rpc.response.FromString)
            with _open_call(stub.future(serialize(request), timeout_s, self._metadata)) as future:
                if rpc.parks:
                    done = threading.Event()
                    passage.give_way(done.set)
                    future.add_done_callback(lambda _: done.set())
                    done.wait()  # `result` would wake ten times a second.
                    if isinstance(request, RenewLeaseRequest) and not future.done():
                        renewal = serialize(_across_a_fork(request))
                        stub(renewal, _FORK_S, self._metadata)
                    future.cancel()
                try:
                    return future.result()
                except grpc.FutureCancelledError:
                    raise Displaced from None

    def download(
        self, method: str, request: Message, timeout_s: float | None, access: str
    ) -> Delivery:
        if not RPCS[method].path:
            raise InvalidArgument(
                "mutable_data() needs shared memory, and this client uses gRPC; "
                "connect on the server's host, or write with t[index] = value"
            )
        arrays: list[Array | None] = []

        def land(items: Sequence[Item]) -> list[Array]:
            awaited: list[Array] = []
            arrays[:] = [own_array(item, awaited) for item in items]
            helping.close()
            helping.enter_context(faulting_in(awaited))
            return awaited

        with ExitStack() as helping:
            return Delivery(*self.download_into(method, request, timeout_s, land), arrays)

    def download_into(
        self, method: str, request: Message, timeout_s: float | None, land: Landing
    ) -> tuple[Download, list[Item]]:
        """The first message and the items. A call that starts over calls `land` again."""

        def download() -> tuple[Download, list[Item]]:
            with no_fork(), _translated():
                return self._directly(partial(self._download, method, request, timeout_s, land))

        return shielded(download)

    def close(self) -> None:
        if lane := self._direct:
            lane.close()
        self._dropped.detach()
        shielded(no_fork()(self._channel.close))

    def _directly(self, transfer: Callable[[DirectLane | None], T]) -> T:
        try:
            return transfer(self._open_lane())
        except Blocked:
            self._backoff.failed()
        return transfer(None)

    def _open_lane(self) -> DirectLane | None:
        return self._direct if self._backoff.is_due() else None

    def _metadata_for(self, lane: DirectLane | None) -> tuple[tuple[str, str], ...]:
        return (*self._metadata, (direct.ASK_METADATA, "1")) if lane else self._metadata

    def _upload(
        self,
        rpc: Rpc,
        request: Message,
        timeout_s: float | None,
        streamed: Sequence[Payload],
        lane: DirectLane | None,
    ) -> Any:
        parts = (part for payload in streamed for part in payload.parts)
        rest = chunks.cut(() if lane else parts)
        messages = itertools.chain([serialize(rpc.upload(header=request))], rest)
        stub: Any = self._channel.stream_unary(rpc.upload_path, None, rpc.response.FromString)
        with _open_call(stub.future(messages, timeout_s, self._metadata_for(lane))) as future:
            if lane and (ticket := _ticket(future)):
                with lane.transfer(ticket, timeout_s) as connection:
                    self._backoff.succeeded()
                    with interruptible(connection.interrupt):
                        connection.send_bytes(parts)
                    # Until the reply, the server may still be reading from this connection.
                    return future.result()
            return future.result()

    def _download(
        self,
        method: str,
        request: Message,
        timeout_s: float | None,
        land: Landing,
        lane: DirectLane | None,
    ) -> tuple[Download, list[Item]]:
        stub: Any = self._channel.unary_stream(RPCS[method].path)
        with _open_call(stub(serialize(request), timeout_s, self._metadata_for(lane))) as stream:
            first = Download.FromString(next(stream))
            items = list(first.items)
            while len(items) < first.item_count:
                items += Download.FromString(next(stream)).items
            buffers, nbytes = land(items), sum(item.streamed_bytes for item in items)
            if lane and nbytes and (ticket := _ticket(stream)):
                with (
                    lane.transfer(ticket, timeout_s) as connection,
                    interruptible(connection.interrupt),
                ):
                    self._backoff.succeeded()
                    for buffer in buffers:
                        connection.receive_bytes(buffer)
                buffers, nbytes = (), 0
            if nbytes:
                _keep_heap_pages()
            # Reading to the end also waits for the server to drop its pins.
            chunks.pour(stream, Download.FromString, buffers, nbytes)
        return first, items


def _close_later(channel: grpc.Channel, pid: int) -> None:
    """Closes a dropped channel, which gRPC would keep. The collector may call this anywhere."""
    if os.getpid() == pid:
        with suppress(RuntimeError):
            _thread.start_new_thread(no_fork()(channel.close), ())


def _across_a_fork(holding: RenewLeaseRequest) -> RenewLeaseRequest:
    """Returns a renewal that keeps a lease until its parked call is sent again."""
    holding.serial += 2
    return RenewLeaseRequest(lease=holding.lease, seconds=_FORK_S, serial=holding.serial - 1)


@cache
def _keep_heap_pages() -> None:
    """Stops glibc from returning each chunk's buffers to the system, only to fault them in again.

    Its thresholds follow the largest mapped block freed so far, unless the program has set them.
    """
    np.empty(_HEAP_BYTES, np.uint8)


@contextmanager
def _open_call(call: Any) -> Iterator[Any]:
    """Ends a call however it is left. After Ctrl-C, the server would otherwise keep it open."""
    try:
        with interruptible(call.cancel):
            yield call
    finally:
        call.cancel()


def _ticket(call: Any) -> str | None:
    ticket: str | None = dict(call.initial_metadata() or ()).get(direct.TICKET_METADATA)
    return ticket


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, text = error.code(), error.details() or ""
        metadata: Any = error.trailing_metadata() or ()
        if reason := dict(metadata).get(REASON_METADATA):
            raise from_reason(reason, text) from None
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError from error
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            raise Lost(text, sent=True) from error
        if code is grpc.StatusCode.UNIMPLEMENTED:
            raise Unavailable(f"the server is not tensord, or needs an upgrade: {text}") from error
        kind = Unavailable if code is grpc.StatusCode.RESOURCE_EXHAUSTED else TensordError
        raise kind(f"gRPC failed with {code.name}: {text}") from error
    except ValueError as error:
        if isinstance(error, TensordError):
            raise
        raise Lost(error, sent=False) from error  # Another thread has closed the channel.
