"""The protos, the handlers and the page of limits agree."""

import re

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from harness import ROOT
from tensord import errors, limits
from tensord._common.rpcs import METHODS as RPCS
from tensord_server.rpc.grpc_shell import MAX_STREAMS
from tensord_server.rpc.local.shell import MAX_CONNECTIONS
from tensord_server.store.waits import MAX_WAITS

PROTOS = sorted((ROOT / "protos/tensord/v1").glob("*.proto"))
_MEMBER = re.compile(r"\s*(rpc \w+|[\w<>,. ]+ = \d+;)")


@pytest.mark.parametrize("name", RPCS)
def test_every_rpc_has_a_handler(channel, name):
    """An empty request gets an answer, or is refused for what it lacks."""
    rpc = RPCS[name]
    is_upload = "header" in rpc.input_type.fields_by_name
    request = b"\x0a\x00" if is_upload else b""
    call = channel.stream_stream(f"/{rpc.containing_service.full_name}/{name}")(iter([request]))
    try:
        replies = list(call)
    except grpc.RpcError:
        replies = []
    if call.code() is grpc.StatusCode.OK:
        assert len(replies) == 1
    elif rpc.containing_service.name == "ClusterService":
        assert "in no cluster" in call.details()
    else:
        assert dict(call.trailing_metadata())["tensord-reason"] in ("INVALID_ARGUMENT", "NOT_FOUND")
        assert "no method" not in call.details()


@pytest.mark.parametrize("proto", PROTOS, ids=lambda path: path.name)
def test_every_field_and_rpc_has_a_comment(proto):
    lines = proto.read_text().splitlines()
    members = [number for number, line in enumerate(lines) if _MEMBER.match(line)]
    assert members
    bare = [n for n in members if "//" not in lines[n] and lines[n - 1].split()[:1] != ["//"]]
    assert [lines[number] for number in bare] == []


def test_each_reason_is_documented_with_its_status():
    text = (ROOT / "protos/tensord/v1/tensor.proto").read_text()
    documented = re.findall(r"// ([A-Z_]+): .*\n  REASON_(\w+) =", text)
    kinds = [errors.TensordError, *errors.TensordError.__subclasses__()]
    kinds += [errors.Stopping, errors.Incompatible]
    assert sorted(documented) == sorted((kind.status, kind.reason) for kind in kinds)


def test_every_limit_is_documented():
    page = (ROOT / "docs/limits.md").read_text()
    bounds = {name: value for name, value in vars(limits).items() if name.isupper()}
    bounds.update(MAX_WAITS=MAX_WAITS, MAX_STREAMS=MAX_STREAMS, MAX_CONNECTIONS=MAX_CONNECTIONS)
    for name, value in bounds.items():
        spellings = (f"{value:,}", f"{value / 2**10:g} KiB", f"{value / 2**20:g} MiB")
        rows = [row for row in page.splitlines() if f"`{name}`" in row]
        assert any(f"| {text}" in row for row in rows for text in spellings), name


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(channel, version):
    ask = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    (listed,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))
    names = [service.name for service in listed.list_services_response.service]
    assert {"tensord.v1.TensorService", f"grpc.reflection.{version}.ServerReflection"} <= set(names)
    requests = (reflection_pb2.ServerReflectionRequest(file_containing_symbol=n) for n in names)
    answers = [reply.WhichOneof("message_response") for reply in ask(requests)]
    assert answers == ["file_descriptor_response"] * len(names)
