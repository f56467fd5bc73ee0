"""AdminService: figures, pins, Release and Compact, one place at a time."""

import logging
from dataclasses import asdict

from tensord._common.sizes import format_size
from tensord.v1 import admin_service_pb2 as pb
from tensord_server.memory.heap import trim_heap
from tensord_server.memory.pool import Scope
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.store.store import Store

_PAGE_PINS = 2000

log = logging.getLogger(__name__)


def places(store: Store, request: pb.PlacesRequest, caller: Caller) -> pb.PlacesResponse:
    return pb.PlacesResponse(places=[asdict(place.stats()) for place in store.pool.places.values()])


def stats(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PlaceStats:
    return pb.PlaceStats(**asdict(store.pool.place(request.place).stats()))


def pins(store: Store, request: pb.PinsRequest, caller: Caller) -> pb.PinsResponse:
    found = store.pool.place(request.place).pins(request.page_token, _PAGE_PINS + 1)
    page = found[:_PAGE_PINS]
    response = pb.PinsResponse(next_page_token=page[-1].id if len(found) > len(page) else 0)
    for pin in page:
        response.pins.add(**asdict(pin.info()))
    return response


def page_map(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PageMap:
    return pb.PageMap(**asdict(store.pool.place(request.place).page_map()))


def release(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.ReleaseResponse:
    place = store.pool.place(request.place)
    released = place.release()
    trim_heap()
    log.info("%s: released %s", place.name, format_size(released))
    return pb.ReleaseResponse(released_bytes=released)


def compact(store: Store, request: pb.CompactRequest, caller: Caller) -> pb.CompactResponse:
    place = store.pool.place(request.place)
    with Scope(store.pool, caller.is_there) as scope:
        result = place.compact(optional(request, "max_bytes"), scope.checkpoint)
    trim_heap()
    moved, released = format_size(result.moved_bytes), format_size(result.released_bytes)
    log.info("%s: compacted, moving %s and releasing %s", place.name, moved, released)
    return pb.CompactResponse(**asdict(result))
