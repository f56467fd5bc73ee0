"""What the shells serve: the handlers, bound to one store, behind one check of the role."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from tensord.addresses import host_id
from tensord.errors import InvalidArgument, PermissionDenied, TensordError
from tensord.results import SnapshotResult
from tensord.v1 import admin_service_pb2, tensor_service_pb2
from tensord_server.rpc import (  # noqa: F401  They register.
    admin_handlers,
    cluster_handlers,
    tensor_handlers,
)
from tensord_server.rpc.access import Access, Role
from tensord_server.rpc.calls import METHODS, Caller, Handler, Method
from tensord_server.store.store import Store

# Told of each call: its method, its lane, its handler's seconds, and the reason if it failed.
Observer = Callable[[str, str, float, str], None]


class Service:
    def __init__(
        self,
        store: Store,
        access: Access,
        snapshot: Callable[[], SnapshotResult] | None,
        overrides: Mapping[str, Handler] | None = None,
    ) -> None:
        """`overrides` take the place of those methods' handlers, under the same roles."""
        self.store = store
        self.access = access
        self.observer: Observer | None = None
        self.hello = tensor_service_pb2.HelloResponse(
            version=version("tensord"), instance=store.instance, host_id=host_id()
        )
        self.before_hello: Callable[[], None] = lambda: None
        self._snapshot = snapshot
        self._methods = {
            **METHODS,
            "Hello": Method(tensor_service_pb2.HelloRequest, self._greet, Role.read),
            "Snapshot": Method(admin_service_pb2.SnapshotRequest, self._take_snapshot, Role.admin),
        }
        for name, handler in (overrides or {}).items():
            self._methods[name] = replace(self._methods[name], handle=handler)

    def method(self, name: str) -> Method:
        if name not in self._methods:
            raise InvalidArgument(f"there is no method {name!r:.80}")
        return self._methods[name]

    def authenticate(self, token: str, lane: str) -> Role:
        try:
            return self.access.role_of(token)
        except PermissionDenied as error:
            if self.observer is not None:
                self.observer("Authenticate", lane, 0.0, error.reason)
            raise

    def call(self, name: str, request: Any, caller: Caller) -> Any:
        """Every call of every lane passes through here."""
        method = self.method(name)
        start, reason = time.perf_counter(), ""
        try:
            self.access.check(name, method.role, caller.role)
            return method.handle(self.store, request, caller)
        except Exception as error:
            reason = error.reason if isinstance(error, TensordError) else TensordError.reason
            raise
        finally:
            if self.observer is not None:
                self.observer(name, caller.lane, time.perf_counter() - start, reason)

    def _greet(self, *_: object) -> tensor_service_pb2.HelloResponse:
        self.before_hello()
        return self.hello

    def _take_snapshot(self, *_: object) -> admin_service_pb2.SnapshotResponse:
        if self._snapshot is None:
            raise InvalidArgument("this server has no data folder; start it with --data-dir")
        return admin_service_pb2.SnapshotResponse(**asdict(self._snapshot()))
