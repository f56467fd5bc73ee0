"""One gRPC call as a handler sees it, and how its payloads travel: as chunks, or directly."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import grpc

from tensord import direct
from tensord._common import chunks
from tensord.errors import REASON_METADATA, InvalidArgument, Unavailable
from tensord_server.memory.holders import Owner
from tensord_server.memory.transfer import Target, inlets
from tensord_server.rpc import encode
from tensord_server.rpc.access import bearer, digest
from tensord_server.rpc.calls import failure
from tensord_server.rpc.direct_lane import DirectLane, Ticket
from tensord_server.rpc.service import Service
from tensord_server.store.leases import Lease
from tensord_server.store.readings import Reading, Readings


class GrpcCaller:
    lane = "grpc"
    maps_writable = False

    def __init__(
        self, service: Service, context: grpc.ServicerContext, lane: DirectLane | None
    ) -> None:
        pairs: Any = context.invocation_metadata()
        metadata = dict(pairs)
        key = digest(bearer(metadata.get("authorization", "")))
        self.grant = service.authenticate(key, self.lane)
        self.client = service.clients.peer(unquote(context.peer()))
        # What follows an upload's header, and how to parse it.
        self.rest: tuple[Iterator[bytes], chunks.Parser] | None = None
        self._context = context
        self._direct = lane
        self._asks_direct = direct.ASK_METADATA in metadata

    @property
    def owner(self) -> Owner:
        return self.client.owner

    def is_there(self) -> bool:
        return self._context.is_active()

    def watch(self, lease: Lease) -> bool:
        return False

    def receive(self, targets: Sequence[Target]) -> None:
        nbytes, since = sum(target.nbytes for target in targets), time.monotonic()
        self._receive(targets, nbytes)
        self.client.received_bytes += nbytes
        self.client.note_stream(nbytes, since)

    def _receive(self, targets: Sequence[Target], nbytes: int) -> None:
        if self.rest is None:
            if targets:
                raise InvalidArgument("`streamed_bytes` needs the streaming form of this call")
        elif not self._asks_direct:
            chunks.pour(*self.rest, inlets(targets), nbytes)
        elif self._direct is None:
            self._announce(direct.NO_TICKET)
            raise Unavailable("this server has no direct lane; send chunks")
        else:
            chunks.pour(*self.rest, (), 0)
            with self._direct.ticket() as ticket:
                self._offer(ticket)
                with ticket.transfer(self.is_there) as connection:
                    for buffer in inlets(targets):
                        connection.receive_bytes(buffer)

    def deliver(self, readings: Readings) -> Iterator[bytes]:
        nbytes = sum(reading.nbytes for reading in readings.items if reading.is_streamed)
        client, since = self.client, time.monotonic()
        client.open_calls += 1
        try:
            yield from self._deliver(readings, nbytes)
        finally:
            client.open_calls -= 1
        client.sent_bytes += sum(reading.nbytes for reading in readings.items)
        client.note_stream(nbytes, since)

    def _deliver(self, readings: Readings, nbytes: int) -> Iterator[bytes]:
        streamed: list[Reading] = []
        pages = (page.SerializeToString() for page in encode.download(readings, streamed))
        if self._direct is None or not self._asks_direct or nbytes < direct.DIRECT_BYTES:
            yield from pages
            yield from chunks.cut(encode.payloads(streamed))
            return
        with self._direct.ticket() as ticket:
            self._offer(ticket)
            yield from pages
            with ticket.transfer(self.is_there) as connection:
                connection.send_bytes(encode.payloads(streamed))

    def _offer(self, ticket: Ticket) -> None:
        self.client.transport = "remote"
        self._context.add_callback(ticket.abort)
        self._announce(ticket.text)

    def _announce(self, ticket: str) -> None:
        self._context.send_initial_metadata(((direct.TICKET_METADATA, ticket),))


@contextmanager
def reporting(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    """Ends the call with the status and the reason of whatever is raised."""
    try:
        yield
        return
    except grpc.RpcError:
        kind, text = failure(method, Unavailable("the caller has gone"))
    except Exception as error:
        kind, text = failure(method, error)
    context.set_trailing_metadata(((REASON_METADATA, kind.reason),))
    context.abort(grpc.StatusCode[kind.status], text)
