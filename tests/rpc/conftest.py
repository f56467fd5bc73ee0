import grpc
import pytest

from harness import ServerProcess, until
from tensord.v1 import admin_service_pb2 as admin_pb
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1.admin_service_pb2_grpc import AdminServiceStub
from tensord.v1.tensor_service_pb2_grpc import TensorServiceStub


@pytest.fixture(scope="module")
def server():
    with ServerProcess(capacity="256MiB") as process:
        yield process


@pytest.fixture
def channel(server, monkeypatch):
    """A channel with default options. After the test, deleting every name must free all memory."""
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    with grpc.insecure_channel(server.address) as channel:
        yield channel
        tensors, admin = TensorServiceStub(channel), AdminServiceStub(channel)
        while listed := tensors.List(pb.ListRequest()).tensors:
            top = listed[0].name.partition("/")[0]
            tensors.Delete(pb.DeleteRequest(name=top, recursive=True))
        until(lambda: admin.Stats(admin_pb.PlaceRequest()).allocated_bytes == 0)


@pytest.fixture
def tensors(channel):
    return TensorServiceStub(channel)


@pytest.fixture
def admin(channel):
    return AdminServiceStub(channel)
