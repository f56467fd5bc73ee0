"""A Python client or a peer that speaks another protocol is refused, and told what to upgrade."""

import grpc
import pytest

import tensord
from clusters import Cluster, Etcd, weights
from tensord._common.rpcs import PROTOCOL
from tensord._shared import session
from tensord.v1 import local_pb2, tensor_service_pb2, tensor_service_pb2_grpc
from tensord_server import Server
from tensord_server.rpc import service


@pytest.mark.parametrize("lane", ["auto", "grpc", "unix"])
@pytest.mark.parametrize(("ahead", "step"), [(1, "this client"), (-1, "that server, and restart")])
def test_a_client_refuses_a_server_with_another_protocol(monkeypatch, lane, ahead, step):
    monkeypatch.setattr(service, "PROTOCOL", PROTOCOL + ahead)
    with Server({"cpu": "8MiB"}) as server:
        address = f"unix:{server.socket_path}" if lane == "unix" else server.address
        with pytest.raises(tensord.Unavailable, match=f"upgrade tensord for {step}"):
            tensord.connect(address, transport="auto" if lane == "unix" else lane)


def test_a_server_refuses_a_local_client_that_names_no_protocol(server):
    with pytest.raises(tensord.Unavailable, match="upgrade tensord for this client"):
        session.open_connection(server.socket_path, "", local_pb2.Join(), 30)


def test_a_plain_grpc_client_is_not_asked(monkeypatch):
    monkeypatch.setattr(service, "PROTOCOL", PROTOCOL + 1)
    with Server({"cpu": "8MiB"}) as server, grpc.insecure_channel(server.address) as channel:
        stub = tensor_service_pb2_grpc.TensorServiceStub(channel)
        assert stub.Hello(tensor_service_pb2.HelloRequest()).protocol == PROTOCOL + 1
        assert not stub.List(tensor_service_pb2.ListRequest()).tensors


def test_a_server_does_not_pull_from_a_peer_with_another_protocol(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        publisher = cluster.embed()
        publisher.store.publish("m", weights(1), replicas=1)
        publisher.server._service.hello.protocol += 1
        with pytest.raises(tensord.Unavailable, match="upgrade tensord"):
            cluster.embed().store.fetch_all("m")
