"""The RPCs. The protos give their types, and the table below all else that a lane must know."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tensord.errors import Incompatible
from tensord.v1 import (
    admin_service_pb2,
    cluster_service_pb2,
    fleet_service_pb2,
    local_pb2,
    message_class,
    queue_service_pb2,
    version_service_pb2,
)
from tensord.v1 import tensor_service_pb2 as tensor_pb

# It rises only with a change that the other side cannot follow.
PROTOCOL = 2
RELEASES_BYTES = 8  # The counter of a server's GPU releases; see Joined in local.proto.


def check_protocol(*, client: int, server: int) -> None:
    """Refuses a pair that cannot work together, and says which side to upgrade."""
    if client != server:
        step = "this client" if client < server else "that server, and restart it"
        raise Incompatible(
            f"the server speaks protocol {server} and the client protocol {client}; "
            f"upgrade tensord for {step}"
        )


class Role(IntEnum):
    """A caller's rights. Each role may do all that the ones before it may."""

    read = 1
    write = 2
    admin = 3


@dataclass(frozen=True, slots=True)
class Rpc:
    name: str
    role: Role  # The least that may call it.
    is_retried: bool  # It is safe to send again after a lost connection.
    request: Any
    response: Any
    # Its gRPC methods: a plain one, and one that streams `upload` messages, which are the request
    # as a header and then chunks. With neither, it is on the local lane alone.
    path: str = ""
    upload_path: str = ""
    upload: Any = None
    parks: bool = False  # It may wait for others, so a client's timeout does not apply.

    @property
    def needs_lease(self) -> bool:
        """True if the request names a lease that exists already."""
        field = self.request.DESCRIPTOR.fields_by_name.get("lease")
        return field is not None and field.type == field.TYPE_BYTES


SERVICES = [
    service
    for module in (
        tensor_pb,
        version_service_pb2,
        queue_service_pb2,
        fleet_service_pb2,
        admin_service_pb2,
        cluster_service_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
]
METHODS = {method.name: method for service in SERVICES for method in service.methods}


def _rpc(name: str, role: Role, *, retried: bool = False, parks: bool = False) -> Rpc:
    """NAMEStream, if it is an upload, is the same call as NAME."""
    method, upload = METHODS[name], METHODS.get(f"{name}Stream", METHODS[name])
    path = f"/{method.containing_service.full_name}/"
    request, response = message_class(method.input_type), message_class(method.output_type)
    if (header := upload.input_type.fields_by_name.get("header")) is None:
        return Rpc(name, role, retried, request, response, path + name, parks=parks)
    paths = "" if upload is method else path + name, path + upload.name
    request = message_class(header.message_type)
    return Rpc(name, role, retried, request, response, *paths, message_class(upload.input_type))


RPCS = {
    rpc.name: rpc
    for rpc in (
        _rpc("Hello", Role.read, retried=True),
        _rpc("Fetch", Role.read, retried=True),
        _rpc("FetchStream", Role.read, retried=True),
        _rpc("FetchMany", Role.read, retried=True),
        _rpc("FetchAll", Role.read, retried=True),
        _rpc("Stat", Role.read, retried=True),
        _rpc("List", Role.read, retried=True),
        _rpc("Wait", Role.read, retried=True, parks=True),
        _rpc("Create", Role.write),
        _rpc("Declare", Role.write),
        _rpc("Feed", Role.write),
        _rpc("FeedMany", Role.write),
        _rpc("Publish", Role.write),
        _rpc("Delete", Role.write),
        _rpc("Save", Role.write),
        _rpc("Write", Role.write),
        _rpc("Append", Role.write),
        _rpc("Resize", Role.write),
        _rpc("Allocate", Role.write),
        _rpc("ShareData", Role.write),
        _rpc("Split", Role.write),
        _rpc("SetLod", Role.write),
        _rpc("Clear", Role.write),
        _rpc("Rename", Role.write),
        _rpc("Touch", Role.read, retried=True),
        Rpc("MutableData", Role.write, False, local_pb2.MutableDataRequest, tensor_pb.Download),
        _rpc("BeginDraft", Role.write),
        _rpc("PutDraft", Role.write),
        Rpc("MapDraft", Role.write, False, local_pb2.MapDraftRequest, tensor_pb.Download),
        _rpc("FinishDraft", Role.write, retried=True, parks=True),
        _rpc("Drafts", Role.read, retried=True),
        _rpc("OpenVersion", Role.read, retried=True),
        _rpc("ListVersion", Role.read, retried=True),
        _rpc("ReadVersion", Role.read, retried=True),
        _rpc("History", Role.read, retried=True),
        _rpc("Retained", Role.read, retried=True),
        _rpc("Rollback", Role.write),
        _rpc("RenewLease", Role.read, retried=True, parks=True),
        _rpc("EndLease", Role.read, retried=True),
        _rpc("OpenQueue", Role.write, retried=True),
        _rpc("PutItems", Role.write, retried=True),
        _rpc("TakeItems", Role.write, retried=True),
        _rpc("AckItems", Role.write, retried=True),
        _rpc("WaitQueue", Role.read, retried=True, parks=True),
        _rpc("Queues", Role.read, retried=True),
        _rpc("DeleteQueue", Role.write),
        _rpc("BeginFollow", Role.read, retried=True),
        _rpc("ReportFollow", Role.read, retried=True),
        _rpc("Status", Role.read, retried=True),
        _rpc("Places", Role.read, retried=True),
        _rpc("Stats", Role.read, retried=True),
        _rpc("Pins", Role.read, retried=True),
        _rpc("Map", Role.read, retried=True),
        _rpc("Release", Role.admin),
        _rpc("Compact", Role.admin),
        _rpc("Snapshot", Role.admin),
        _rpc("SetCapacity", Role.admin),
        _rpc("Usage", Role.read, retried=True),
        _rpc("Spaces", Role.read, retried=True),
        _rpc("SetSpace", Role.admin),
        _rpc("RemoveSpace", Role.admin),
        _rpc("Cluster", Role.read, retried=True),
        _rpc("DropReplica", Role.write),
        _rpc("Drain", Role.write, parks=True),
        _rpc("Relay", Role.write),
        _rpc("Verify", Role.write, retried=True),
        _rpc("Hold", Role.write, retried=True),
        _rpc("Confirm", Role.write, retried=True),
        _rpc("Refer", Role.write, retried=True),
        _rpc("Describe", Role.write, retried=True),
        _rpc("Digests", Role.write, retried=True),
        _rpc("Pull", Role.write, retried=True),
        _rpc("PullDeltas", Role.write, retried=True),
        _rpc("JoinDraft", Role.write),
        _rpc("ReportDraft", Role.write, retried=True),
        _rpc("AwaitDraft", Role.write, parks=True),
        _rpc("SealShard", Role.write),
    )
}
