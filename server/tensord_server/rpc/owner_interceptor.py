"""Refuses the gRPC calls of other users, on a server with no tokens."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from tensord.errors import PermissionDenied
from tensord_server.rpc import owners
from tensord_server.rpc.grpc_caller import reporting

_HELLO = "/tensord.v1.TensorService/Hello"
_FORMS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class OwnerInterceptor(grpc.ServerInterceptor):
    """Admits only the server's user and root. Others may ask where a shared socket is."""

    def __init__(self, *, shares_socket: bool) -> None:
        self._shares_socket = shares_socket
        self._listeners: set[owners.End] = set()

    def listen_at(self, host: str, port: int) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self._listeners = {(str(address[0]), port) for *_, address in found}
        if host.lower() == "localhost":  # gRPC takes both, whatever /etc/hosts says.
            self._listeners |= {("127.0.0.1", port), ("::1", port)}

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or (self._shares_socket and handler_call_details.method == _HELLO):
            return handler
        form = _FORMS[2 * handler.request_streaming + handler.response_streaming]
        return handler._replace(**{form: partial(self._call, getattr(handler, form))})

    def _call(self, behavior: Callable[..., Any], request: Any, context: Any) -> Any:
        scheme, _, address = unquote(context.peer()).partition(":")
        host, _, port = address.rpartition(":")
        is_own = scheme in ("ipv4", "ipv6") and owners.is_own_peer(
            (host.strip("[]"), int(port)), self._listeners
        )
        # Once a call's connection has ended, its port may be that of another.
        if not (is_own and context.is_active()):
            with reporting("a call", context):
                raise PermissionDenied(owners.REFUSAL)
        return behavior(request, context)
