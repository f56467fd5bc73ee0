"""AdminService: figures, pins, Release and Compact, one place at a time."""

import logging
import time
from dataclasses import asdict

from tensord.sizes import format_size
from tensord.v1 import admin_service_pb2 as pb
from tensord_server.memory.pool import Scope
from tensord_server.rpc.access import Role
from tensord_server.rpc.calls import Caller, handles
from tensord_server.rpc.decode import optional
from tensord_server.store.store import Store

_PAGE_PINS = 2000

log = logging.getLogger(__name__)


@handles("Places", pb.PlacesRequest, Role.read)
def places(store: Store, request: pb.PlacesRequest, caller: Caller) -> pb.PlacesResponse:
    return pb.PlacesResponse(places=[asdict(place.stats()) for place in store.pool.places.values()])


@handles("Stats", pb.PlaceRequest, Role.read)
def stats(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PlaceStats:
    return pb.PlaceStats(**asdict(store.pool.place(request.place).stats()))


@handles("Pins", pb.PinsRequest, Role.read)
def pins(store: Store, request: pb.PinsRequest, caller: Caller) -> pb.PinsResponse:
    found = store.pool.place(request.place).pins(request.page_token, _PAGE_PINS + 1)
    page = found[:_PAGE_PINS]
    response = pb.PinsResponse(next_page_token=page[-1].id if len(found) > len(page) else 0)
    for pin in page:
        response.pins.add(
            pid=pin.owner.pid,
            process=pin.owner.process,
            name=pin.label,
            nbytes=pin.block.size,
            age_seconds=time.monotonic() - pin.since,
            mutable=pin.mapped is not None,
            deleted=pin.block.holder is None,
        )
    return response


@handles("Map", pb.PlaceRequest, Role.read)
def page_map(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PageMap:
    return pb.PageMap(**asdict(store.pool.place(request.place).page_map()))


@handles("Release", pb.PlaceRequest, Role.admin)
def release(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.ReleaseResponse:
    place = store.pool.place(request.place)
    released = place.release()
    store.trim()
    log.info("%s: released %s", place.name, format_size(released))
    return pb.ReleaseResponse(released_bytes=released)


@handles("Compact", pb.CompactRequest, Role.admin)
def compact(store: Store, request: pb.CompactRequest, caller: Caller) -> pb.CompactResponse:
    place = store.pool.place(request.place)
    with Scope(store.pool, caller.is_there) as scope:
        result = place.compact(optional(request, "max_bytes"), scope.checkpoint)
    store.trim()
    moved, released = format_size(result.moved_bytes), format_size(result.released_bytes)
    log.info("%s: compacted, moving %s and releasing %s", place.name, moved, released)
    return pb.CompactResponse(**asdict(result))
