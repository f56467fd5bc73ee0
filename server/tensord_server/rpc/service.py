"""What the shells serve: the handlers, bound to one store."""

import secrets
from importlib.metadata import version
from typing import Any

from tensord.errors import InvalidArgument
from tensord.v1 import tensor_service_pb2
from tensord_server.rpc import admin_handlers, tensor_handlers  # noqa: F401  They register.
from tensord_server.rpc.calls import METHODS, Caller, Method
from tensord_server.store.store import Store


class Service:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.hello = tensor_service_pb2.HelloResponse(
            version=version("tensord"), instance=secrets.token_hex(16)
        )
        self._methods = {
            **METHODS,
            "Hello": Method(tensor_service_pb2.HelloRequest, lambda *_: self.hello),
        }

    def method(self, name: str) -> Method:
        if name not in self._methods:
            raise InvalidArgument(f"there is no method {name!r:.80}")
        return self._methods[name]

    def call(self, name: str, request: Any, caller: Caller) -> Any:
        """Every call of every lane passes through here."""
        return self.method(name).handle(self.store, request, caller)
