"""Meets gRPC callers with no good token before they can send a message or keep a thread."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from tensord.errors import PermissionDenied
from tensord_server.rpc.access import bearer, digest
from tensord_server.rpc.grpc_caller import GrpcCaller, reporting
from tensord_server.rpc.parsing import parse
from tensord_server.rpc.service import Service

MAX_ANONYMOUS_CHECKS = 64
_CHECK = f"/{health.SERVICE_NAME}/Check"


class AuthInterceptor(grpc.ServerInterceptor):
    """Lets a caller with no token make only health checks, and only so many at once."""

    def __init__(self, service: Service, servicer: Any) -> None:
        self._service = service
        self._health = servicer
        self._checks = threading.BoundedSemaphore(MAX_ANONYMOUS_CHECKS)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        token = bearer(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if not token and handler_call_details.method == _CHECK:
            serialize = health_pb2.HealthCheckResponse.SerializeToString
            return grpc.stream_unary_rpc_method_handler(self._check, None, serialize)
        try:
            self._service.authenticate(digest(token), GrpcCaller.lane)
        except PermissionDenied as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, str(error)))
        return continuation(handler_call_details)

    def _check(self, stream: Iterator[bytes], context: grpc.ServicerContext) -> Any:
        with reporting("Check", context):
            if not self._checks.acquire(blocking=False):
                raise PermissionDenied("too many health checks with no token are open")
            try:
                request = parse(health_pb2.HealthCheckRequest, next(stream, b""))
            finally:
                self._checks.release()
        return self._health.Check(request, context)


def _refuse(text: str, _: object, context: grpc.ServicerContext) -> Any:
    with reporting("a call", context):
        raise PermissionDenied(text)
