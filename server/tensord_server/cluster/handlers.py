"""ClusterService: the list of servers and sets, and the calls between servers."""

from dataclasses import asdict, dataclass, replace

from tensord.errors import NotFound
from tensord.results import Traffic
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.catalog.names import check_prefix
from tensord_server.cluster.manifests import manifest_of
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reconciler import Reconciler
from tensord_server.cluster.replicas import Replicas
from tensord_server.cluster.serving import Serving
from tensord_server.rpc.calls import Caller
from tensord_server.store.readings import Readings
from tensord_server.store.store import Store


@dataclass(eq=False)
class Handlers:
    """The cluster's RPCs, each served by the method of its name."""

    _mirror: Mirror
    _replicas: Replicas
    _pulls: Pulls
    _serving: Serving
    _reconciler: Reconciler

    def describe(self, _: Store, request: pb.VersionRequest, __: Caller) -> pb.Manifest:
        with self._replicas.using(request.version) as version:
            return manifest_of(version)

    def cluster(self, _: Store, __: pb.ClusterRequest, caller: Caller) -> pb.ClusterResponse:
        sent = self._serving.sent_bytes, self._serving.sent_for_bytes
        traffic = Traffic(*sent, self._pulls.pulled_bytes, self._pulls.pulled_for_bytes)
        summary = self._mirror.refresh().summary()
        visible = tuple(one for one in summary.sets if caller.grant.may_read(one.prefix))
        return pb.ClusterResponse(**asdict(replace(summary, sets=visible, traffic=traffic)))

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
        if (proposal := self._mirror.refresh().proposals.get(request.version)) is None:
            raise NotFound(f"no server is publishing the version {request.version!r:.80}")
        self._pulls.finish(proposal, "replica", caller.is_there)
        self._reconciler.report()
        return pb.HoldResponse()

    def pull(self, store: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        return self._serving.tensors(request, caller.owner)

    def pull_deltas(self, store: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        return self._serving.deltas(request, caller.owner)
