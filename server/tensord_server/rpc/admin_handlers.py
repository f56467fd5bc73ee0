"""AdminService: figures, pins, Release, Compact and the capacity, one place at a time."""

import logging
from dataclasses import asdict

from tensord._common.sizes import format_size
from tensord.v1 import admin_service_pb2 as pb
from tensord_server.memory.heap import trim_heap
from tensord_server.memory.pool import Scope
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.spaces import usage
from tensord_server.store.store import Store

_PAGE_PINS = 2000
_FIRST_VERSION_PIN = 1 << 62  # As a page token. It is above the id of every real pin.

log = logging.getLogger(__name__)


def places(store: Store, request: pb.PlacesRequest, caller: Caller) -> pb.PlacesResponse:
    found = (usage.place_stats(store, place) for place in store.pool.places.values())
    return pb.PlacesResponse(places=list(map(asdict, found)))


def stats(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PlaceStats:
    return pb.PlaceStats(**asdict(usage.place_stats(store, store.pool.place(request.place))))


def pins(store: Store, request: pb.PinsRequest, caller: Caller) -> pb.PinsResponse:
    place, after = store.pool.place(request.place), request.page_token
    grant = caller.grant
    pinned = place.pins(after, None if grant.is_limited else _PAGE_PINS + 1)
    found = [(pin.id, pin.info()) for pin in pinned if grant.may_read(pin.label)]
    if len(found) <= _PAGE_PINS:
        versions = usage.version_pins(store, place)
        visible = (pin for pin in versions if grant.may_read(pin.name.rpartition("@")[0]))
        numbered = enumerate(visible, _FIRST_VERSION_PIN)
        found += (pair for pair in numbered if pair[0] > after)
    page = found[:_PAGE_PINS]
    response = pb.PinsResponse(next_page_token=page[-1][0] if len(found) > len(page) else 0)
    for _, pin in page:
        response.pins.add(**asdict(pin))
    return response


def page_map(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.PageMap:
    place = store.pool.place(request.place)
    return pb.PageMap(**asdict(place.page_map(usage.place_stats(store, place))))


def release(store: Store, request: pb.PlaceRequest, caller: Caller) -> pb.ReleaseResponse:
    place = store.pool.place(request.place)
    released = place.release()
    if store.index and place.name == "cpu":
        store.index.release()
    trim_heap()
    log.info("%s: released %s", place.name, format_size(released))
    return pb.ReleaseResponse(released_bytes=released)


def set_capacity(store: Store, request: pb.SetCapacityRequest, caller: Caller) -> pb.PlaceStats:
    place = store.pool.place(request.place)
    place.set_capacity(request.capacity_bytes)
    size = format_size(place.allocator.capacity_bytes)
    log.warning("%s has %s until the server stops; change --place too", place.name, size)
    return pb.PlaceStats(**asdict(usage.place_stats(store, place)))


def compact(store: Store, request: pb.CompactRequest, caller: Caller) -> pb.CompactResponse:
    place = store.pool.place(request.place)
    with Scope(store.pool, caller.is_there) as scope:
        result = place.compact(optional(request, "max_bytes"), scope.checkpoint)
    trim_heap()
    moved, released = format_size(result.moved_bytes), format_size(result.released_bytes)
    log.info("%s: compacted, moving %s and releasing %s", place.name, moved, released)
    return pb.CompactResponse(**asdict(result))
