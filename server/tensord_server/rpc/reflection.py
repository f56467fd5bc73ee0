"""gRPC's reflection, under both of its names. The library has only v1alpha, which v1 copies."""

from collections.abc import Sequence

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha import reflection, reflection_pb2

_V1 = "grpc.reflection.v1.ServerReflection"


def enable_reflection(server: grpc.Server, services: Sequence[str]) -> None:
    _describe_v1()
    names = _V1, reflection.SERVICE_NAME
    handler = grpc.stream_stream_rpc_method_handler(
        reflection.ReflectionServicer([*services, *names]).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": handler}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, methods) for name in names]
    )


def _describe_v1() -> None:
    """A client may ask about every service that is listed."""
    pool = descriptor_pool.Default()
    try:
        pool.FindServiceByName(_V1)
    except KeyError:
        alpha = descriptor_pb2.FileDescriptorProto()
        reflection_pb2.DESCRIPTOR.CopyToProto(alpha)
        v1 = descriptor_pb2.FileDescriptorProto(
            name="tensord/reflection_v1.proto",
            package=_V1.rpartition(".")[0],
            dependency=[alpha.name],
            service=alpha.service,
            syntax="proto3",
        )
        pool.Add(v1)
