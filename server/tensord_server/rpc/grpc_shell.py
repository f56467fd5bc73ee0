"""Carries gRPC calls to the handlers, with standard health checks and reflection."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tensord._common.addresses import join_address, split_address
from tensord._common.rpcs import SERVICES
from tensord._common.threads import ElasticThreads
from tensord.credentials import read_pem
from tensord.errors import InvalidArgument, Unavailable
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1 import message_class, tensor_service_pb2
from tensord_server.rpc.access import ServerTls
from tensord_server.rpc.auth_interceptor import AuthInterceptor
from tensord_server.rpc.direct_lane import DirectLane
from tensord_server.rpc.grpc_caller import GrpcCaller, reporting
from tensord_server.rpc.owner_interceptor import OwnerInterceptor
from tensord_server.rpc.parsing import parse
from tensord_server.rpc.ports import reserved
from tensord_server.rpc.reflection import enable_reflection
from tensord_server.rpc.service import Service
from tensord_server.store.leases import MAX_PARKED
from tensord_server.store.waits import MAX_WAITS

MAX_STREAMS = 512
# Every open call holds a thread. Waits and streams can stay open, so there are threads beyond them.
_THREADS = MAX_WAITS + MAX_PARKED + MAX_STREAMS + 128
_STOP_GRACE_S = 2.0
_OPTIONS = {
    "grpc.so_reuseport": 0,  # Or a second server on the port would get half of the connections.
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # A frozen client loses its streams, and with them its pins, within 20 seconds.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


class GrpcShell:
    def __init__(
        self,
        service: Service,
        listen: str,
        tls: ServerTls | None,
        direct_port: int,
        *,
        shares_socket: bool = False,
    ) -> None:
        self._service = service
        self._streams = threading.BoundedSemaphore(MAX_STREAMS)
        self._health = health.HealthServicer()
        self._threads = ElasticThreads("tensord-grpc")
        owners = OwnerInterceptor(shares_socket=shares_socket)
        interceptors: list[Any] = [owners] if service.access.is_for_owner else []
        if not service.access.is_open:
            interceptors.append(AuthInterceptor(service, self._health))
        self._server = grpc.server(
            self._threads,  # type: ignore[arg-type]  # It only ever calls `submit`.
            interceptors=interceptors,
            options=list(_OPTIONS.items()),
            maximum_concurrent_rpcs=_THREADS,
        )
        for described in SERVICES:
            handlers = {method.name: self._handler(method) for method in described.methods}
            generic = grpc.method_handlers_generic_handler(described.full_name, handlers)
            self._server.add_generic_rpc_handlers([generic])
        names = [described.full_name for described in SERVICES]
        for name in names:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        enable_reflection(self._server, [*names, health.SERVICE_NAME])
        host, port = split_address(listen)
        credentials = None if tls is None else _credentials(tls)
        self._direct: DirectLane | None = None
        try:
            # This tries every address too. gRPC would settle for one, and would not say why not.
            with reserved(host, port):
                if tls is None:  # The lane's bytes are not encrypted.
                    self._direct = DirectLane(host, direct_port, service.access.is_for_owner)
            if credentials is None:
                port = self._server.add_insecure_port(listen.strip())
            else:
                port = self._server.add_secure_port(listen.strip(), credentials)
            self.address = join_address(host, port)
            owners.listen_at(host, port)
        except Unavailable:
            raise
        except (OSError, RuntimeError) as error:
            if self._direct is not None:
                self._direct.stop()
            cause = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(f"cannot listen on {listen}: {cause}") from None

    def report_unhealthy(self) -> None:
        self._health.enter_graceful_shutdown()

    def start(self) -> None:
        self._threads.keep_reserve()  # An error from `submit` would end gRPC's only serving thread.
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(_STOP_GRACE_S).wait()
        if self._direct is not None:
            self._direct.stop()
        self._threads.shutdown()  # Handlers may still be running after `stop`.

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[bytes, Any]":
        """Requests are parsed here and not by gRPC, so that a broken one gets a reason too."""
        name = method.name
        kind: Any = message_class(method.input_type)
        serialize = message_class(method.output_type).SerializeToString
        service = self._service

        def unary(data: bytes, context: grpc.ServicerContext) -> Any:
            with reporting(name, context):
                caller = GrpcCaller(service, context, self._direct)
                caller.client.received_bytes += len(data)
                reply = serialize(service.call(name, parse(kind, data), caller))
                caller.client.sent_bytes += len(reply)
                return reply

        def upload(stream: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with reporting(name, context), self._stream():
                caller = GrpcCaller(service, context, self._direct)
                caller.rest = stream, partial(parse, kind)
                first = parse(kind, data := next(stream, b""))
                caller.client.received_bytes += len(data)
                if not first.HasField("header"):
                    raise InvalidArgument("a stream must begin with its header")
                return service.call(name.removesuffix("Stream"), first.header, caller)

        def download(data: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            with reporting(name, context), self._stream():
                caller = GrpcCaller(service, context, self._direct)
                with service.call(name, parse(kind, data), caller) as readings:
                    yield from caller.deliver(readings)

        if method.output_type is tensor_service_pb2.Download.DESCRIPTOR:
            return grpc.unary_stream_rpc_method_handler(download)
        if "header" in method.input_type.fields_by_name:
            return grpc.stream_unary_rpc_method_handler(upload, None, serialize)
        return grpc.unary_unary_rpc_method_handler(unary)

    @contextmanager
    def _stream(self) -> Iterator[None]:
        if not self._streams.acquire(blocking=False):
            raise Unavailable(f"the server has its limit of {MAX_STREAMS} streams; try again later")
        try:
            yield
        finally:
            self._streams.release()


def _credentials(tls: ServerTls) -> grpc.ServerCredentials:
    tls.context()  # It names what is wrong with the files, where gRPC would only fail to bind.
    pair: Any = read_pem(tls.key), read_pem(tls.cert)
    return grpc.ssl_server_credentials([pair], read_pem(tls.client_ca), tls.client_ca is not None)
