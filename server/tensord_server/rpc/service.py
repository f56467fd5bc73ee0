"""What the shells serve: the handlers, bound to one store, behind one check of the token."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

from tensord._common.addresses import host_id
from tensord._common.rpcs import METHODS, PROTOCOL, RPCS, Role, Rpc
from tensord.errors import InvalidArgument, OutOfMemory, PermissionDenied, TensordError
from tensord.results import SnapshotResult
from tensord.v1 import admin_service_pb2, tensor_service_pb2
from tensord_server.memory.accounts import OverQuota
from tensord_server.queues.table import Homes, Queues
from tensord_server.rpc import admin_handlers, space_handlers, tensor_handlers, version_handlers
from tensord_server.rpc.access import Access, Grant
from tensord_server.rpc.calls import Caller, Handler
from tensord_server.rpc.clients import Clients
from tensord_server.rpc.fleet_handlers import Fleet
from tensord_server.rpc.guard import check_limits
from tensord_server.rpc.queue_handlers import QueueHandlers
from tensord_server.rpc.refusals import RefusalLog
from tensord_server.sets.drafts.table import Drafts
from tensord_server.spaces.usage import advice
from tensord_server.store.resolver import outside_cluster
from tensord_server.store.store import Store

# Told of each call: its method, its lane, its handler's seconds, and the reason if it failed.
Observer = Callable[[str, str, float, str], None]

_MODULES = tensor_handlers, version_handlers, admin_handlers, space_handlers


class Service:
    def __init__(
        self,
        store: Store,
        access: Access,
        snapshot: Callable[[], SnapshotResult] | None,
        cluster: object = None,
        drafts: Drafts | None = None,
        homes: Homes | None = None,
        fleet: Fleet | None = None,
    ) -> None:
        """The handler of FetchAll is the function `fetch_all`, and so on. `cluster` has some."""
        self.store = store
        self.access = access
        self.clients = Clients()
        self.drafts = drafts or Drafts(store)
        self.queues = Queues(store, homes)
        self.fleet = fleet or Fleet(store)
        self._refusals = RefusalLog()
        self.problem = ""  # Why the server is unhealthy.
        self.notice = ""  # What a health check adds when it is not.
        self.observer: Observer | None = None
        self.hello = tensor_service_pb2.HelloResponse(
            version=version("tensord"),
            instance=store.instance,
            host_id=host_id(),
            protocol=PROTOCOL,
        )
        self.before_hello: Callable[[], None] = lambda: None
        self._snapshot = snapshot
        self._handlers: dict[str, Handler] = {
            "Hello": self._greet,
            "Snapshot": self._take_snapshot,
            "BeginDraft": partial(version_handlers.begin_draft, self.drafts),
            "Map": admin_handlers.page_map,  # Python has its own `map` and `list`.
            "List": tensor_handlers.list_page,
        }
        owners = {
            "ClusterService": cluster,
            "QueueService": QueueHandlers(self.queues),
            "FleetService": self.fleet,
        }
        for name in RPCS.keys() - self._handlers.keys():
            function = re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
            service = METHODS[name].containing_service.name if name in METHODS else ""
            if service in owners:
                owner = owners[service]
                self._handlers[name] = getattr(owner, function) if owner else _refuse
            else:
                (self._handlers[name],) = (
                    found for m in _MODULES if callable(found := vars(m).get(function))
                )

    def method(self, name: str) -> Rpc:
        if name not in RPCS:
            raise InvalidArgument(f"there is no method {name!r:.80}")
        return RPCS[name]

    def authenticate(self, key: bytes, lane: str) -> Grant:
        """`key` is a token's digest."""
        try:
            return self.access.grant_of(key)
        except PermissionDenied as error:
            self._refusals.note("a token", f"a caller on {lane}", error)
            if self.observer is not None:
                self.observer("Authenticate", lane, 0.0, error.reason)
            raise

    def call(self, name: str, request: Any, caller: Caller) -> Any:
        """Every call of every lane passes through here."""
        method = self.method(name)
        start, reason = time.perf_counter(), ""
        grant, client = caller.grant, caller.client
        client.open_calls += 1
        try:
            is_renewal = name == "Touch" and request.HasField("ttl_seconds")
            self.access.check(name, Role.write if is_renewal else method.role, grant.role)
            if grant.is_limited:
                check_limits(self.store, name, request, grant)
            return self._handlers[name](self.store, request, caller)
        except Exception as error:
            reason = error.reason if isinstance(error, TensordError) else TensordError.reason
            if isinstance(error, OutOfMemory):
                prefix = error.prefix if isinstance(error, OverQuota) else ""
                error.args = (f"{error}{advice(self.store, prefix, grant.roots(prefix))}",)
            if isinstance(error, OutOfMemory | PermissionDenied):
                self._refusals.note(name, caller.owner, error)
            raise
        finally:
            client.open_calls -= 1
            client.calls += 1
            client.last_call = time.monotonic()
            if self.observer is not None:
                self.observer(name, caller.lane, time.perf_counter() - start, reason)

    def _greet(self, *_: object) -> tensor_service_pb2.HelloResponse:
        self.before_hello()
        return self.hello

    def _take_snapshot(self, *_: object) -> admin_service_pb2.SnapshotResponse:
        if self._snapshot is None:
            raise InvalidArgument("this server has no data folder; start it with --data-dir")
        return admin_service_pb2.SnapshotResponse(**asdict(self._snapshot()))


def _refuse(*_: object) -> None:
    raise outside_cluster()
