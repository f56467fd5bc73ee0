"""The calls about usage and spaces."""

import logging
from dataclasses import asdict

from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument
from tensord.limits import MAX_CHILDREN
from tensord.v1 import admin_service_pb2 as pb
from tensord.v1.tensor_service_pb2 import TouchRequest, TouchResponse
from tensord_server.calls import edits
from tensord_server.catalog.names import check_prefix
from tensord_server.memory.accounts import Policy
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.spaces import policies
from tensord_server.spaces.usage import usage as usage_of
from tensord_server.store.store import Store

_DEFAULT_CHILDREN = 500

log = logging.getLogger(__name__)


def usage(store: Store, request: pb.UsageRequest, caller: Caller) -> pb.UsageResponse:
    prefix = request.prefix and check_prefix(request.prefix)
    most = request.max_children if request.HasField("max_children") else _DEFAULT_CHILDREN
    if most > MAX_CHILDREN:
        raise InvalidArgument(f"{most} children are over the limit of {MAX_CHILDREN}")
    found = usage_of(store, prefix, caller.grant.roots(prefix), most)
    prefixes, tensors, held, history, drafts, deleted, *_ = zip(
        found, *found.children.values(), strict=True
    )
    return pb.UsageResponse(
        prefixes=prefixes,
        tensors=tensors,
        held_bytes=held,
        history_bytes=history,
        draft_bytes=drafts,
        deleted_bytes=deleted,
        has_more=found.has_more,
    )


def spaces(store: Store, request: pb.SpacesRequest, caller: Caller) -> pb.SpacesResponse:
    """A limited token sees those above its prefixes too, since their quotas bind it."""
    visible = (space for space in policies.describe_all(store) if caller.grant.roots(space.prefix))
    return pb.SpacesResponse(spaces=list(map(asdict, visible)))


def set_space(store: Store, request: pb.SetSpaceRequest, caller: Caller) -> pb.SpaceInfo:
    quota = optional(request, "quota")
    space = policies.set_space(store, request.prefix, Policy(quota, request.evict))
    shown = "no quota" if quota is None else f"a quota of {format_size(quota)}"
    log.info("the space %r has %s%s", space.prefix, shown, ", and evicts" * space.evict)
    return pb.SpaceInfo(**asdict(space))


def remove_space(
    store: Store, request: pb.RemoveSpaceRequest, caller: Caller
) -> pb.RemoveSpaceResponse:
    policies.remove_space(store, request.prefix)
    log.info("%r is no space any more", request.prefix)
    return pb.RemoveSpaceResponse()


def touch(store: Store, request: TouchRequest, caller: Caller) -> TouchResponse:
    return TouchResponse(touched=edits.touch(store, request.name, optional(request, "ttl_seconds")))
