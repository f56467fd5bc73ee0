"""ClusterService: the list of servers and sets, and the calls between servers."""

import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass

from tensord.errors import Conflict, InvalidArgument, NotFound
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.catalog.names import check_prefix
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import Replicas
from tensord_server.rpc.calls import Caller
from tensord_server.store.reads import Readings
from tensord_server.store.store import Store

MAX_PULLS_SERVED = 2  # At once. More would only share the same link, and all finish late.


@dataclass(slots=True)
class _Served(Readings):
    """A pull's bytes. Leaving it lets the next pull in."""

    done: Callable[[], None] = lambda: None

    def __exit__(self, *_: object) -> None:
        try:
            Readings.__exit__(self)
        finally:
            self.done()


class Handlers:
    """Each public method serves the RPC of its name."""

    def __init__(
        self, mirror: Mirror, replicas: Replicas, pulls: Pulls, reconciler: Reconciler
    ) -> None:
        self.served_bytes = 0
        self._mirror = mirror
        self._replicas = replicas
        self._pulls = pulls
        self._reconciler = reconciler
        self._serving = threading.BoundedSemaphore(MAX_PULLS_SERVED)
        self._counting = threading.Lock()

    def describe(self, _: Store, request: pb.VersionRequest, __: Caller) -> pb.Manifest:
        return self._replicas.manifest(request.version)

    def cluster(self, *_: object) -> pb.ClusterResponse:
        return pb.ClusterResponse(**asdict(self._mirror.refresh().summary()))

    def drop_replica(
        self, _: Store, request: pb.DropReplicaRequest, __: Caller
    ) -> pb.DropReplicaResponse:
        self._reconciler.drop_replica(check_prefix(request.prefix))
        return pb.DropReplicaResponse()

    def verify(self, _: Store, request: pb.VersionRequest, __: Caller) -> pb.VerifyResponse:
        prefix = self._replicas.find(request.version).prefix
        if self._replicas.verify(request.version):
            return pb.VerifyResponse()
        self._reconciler.report()
        if (record := self._mirror.view.sets.get(prefix)) is not None:
            self._pulls.start(record, "repair")
        return pb.VerifyResponse(damaged=True)

    def hold(self, store: Store, request: pb.VersionRequest, caller: Caller) -> pb.HoldResponse:
        if (draft := self._mirror.refresh().drafts.get(request.version)) is None:
            raise NotFound(f"no server is publishing the version {request.version!r:.80}")
        self._pulls.finish(draft, "replica", caller.is_there)
        self._reconciler.report()
        return pb.HoldResponse()

    def pull(self, store: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        keys = request.keys[:]
        if len(set(keys)) < len(keys):
            raise InvalidArgument("a pull may name each key once")
        if not self._serving.acquire(blocking=False):
            raise Conflict(f"this server is sending {MAX_PULLS_SERVED} pulls; ask another replica")
        try:
            readings = _Served(store, caller.owner, done=self._serving.release)
            self._replicas.pin(request.version, keys, readings)
        except BaseException:
            self._serving.release()
            raise
        with self._counting:
            self.served_bytes += sum(reading.nbytes for reading in readings.items)
        return readings
