"""ClusterService on a server that stands alone. In a cluster, `cluster.handlers` serves it."""

from typing import NoReturn

from tensord.errors import Unavailable
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.defaults import NO_CLUSTER
from tensord_server.rpc.access import Role
from tensord_server.rpc.calls import handles


@handles("Cluster", pb.ClusterRequest, Role.read)
@handles("DropReplica", pb.DropReplicaRequest, Role.write)
@handles("Verify", pb.VersionRequest, Role.write)
@handles("Hold", pb.VersionRequest, Role.write)
@handles("Describe", pb.VersionRequest, Role.write)
@handles("Pull", pb.PullRequest, Role.write)
def refuse_outside_cluster(*_: object) -> NoReturn:
    raise Unavailable(f"{NO_CLUSTER}; start it with --etcd URL")
