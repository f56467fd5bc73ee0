"""QueueService. What comes from the wire is checked here."""

import json
import math
import time
from dataclasses import asdict, replace
from functools import partial

from tensord._common import lods
from tensord.errors import InvalidArgument
from tensord.limits import MAX_ITEM_ATTRS_BYTES, MAX_ITEM_ID_BYTES, MAX_ITEM_KEYS, MAX_PUT_ITEMS
from tensord.v1 import queue_service_pb2 as pb
from tensord_server.catalog import Entry, Version
from tensord_server.memory.pool import Scope
from tensord_server.queues.queue import Batch, root_of
from tensord_server.queues.segments import Form, Labels
from tensord_server.queues.table import Queues
from tensord_server.rpc import decode
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.rpc.version_handlers import granting
from tensord_server.sets.building import build, check_attrs
from tensord_server.sets.members import Members
from tensord_server.store.leases import REPEATED, UNGRANTED
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors import geometry

_PRODUCER_CHARS = 200
_SLICE_NAMES = 512  # Claimed at once.


class QueueHandlers:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues

    def open_queue(
        self, _: Store, request: pb.OpenQueueRequest, caller: Caller
    ) -> pb.OpenQueueResponse:
        found = self._queues.open(request.name, optional(request, "capacity"))
        if isinstance(found, str):
            return pb.OpenQueueResponse(home=found)
        return pb.OpenQueueResponse(capacity=found.capacity)

    def put_items(
        self, store: Store, request: pb.PutItemsRequest, caller: Caller
    ) -> pb.PutItemsResponse:
        queue = self._queues.get(request.name)
        members = decode.members(root := root_of(queue.name), request)
        labels, forms = _labels(request, members)
        attrs = check_attrs(labels.as_attrs())

        def receive(prefix: str) -> Version:
            members.prefix, members.names = prefix, [f"{prefix}/{key}" for key in labels.keys]
            with store.request(uses=[root]):
                places = [store.pool.heap.name] * len(members)
                return build(store, members.check(), attrs, places, caller.receive)

        if refusal := queue.put(labels, forms, request.producer[:_PRODUCER_CHARS], receive):
            return pb.PutItemsResponse(known=refusal.known, room=refusal.room)
        return pb.PutItemsResponse(added=True)

    def take_items(self, store: Store, request: pb.TakeItemsRequest, caller: Caller) -> Readings:
        queue, readings = self._queues.get(request.name), Readings(store, caller.owner)
        store.leases.end(request.lease.id, REPEATED)  # Its first reply may have been lost.
        batch = queue.take(request.count, optional(request, "min_step"), aside=request.aside)
        if batch is None:
            return readings
        try:
            with granting(store, request.lease, caller) as (lease, granted), readings.filling():
                store.leases.attach(lease, batch, partial(queue.give_back, batch))
                readings.note = _read(readings, batch, pb.TakenItems(lease=granted))
        except BaseException:
            queue.give_back(batch, UNGRANTED)
            raise
        return readings

    def ack_items(
        self, store: Store, request: pb.AckItemsRequest, _: Caller
    ) -> pb.AckItemsResponse:
        queue, subject = self._queues.get(request.name), store.leases.subject_of(request.batch)
        batch = subject if isinstance(subject, Batch) and subject.queue.name == queue.name else None
        queue.acknowledge(batch, request.batch)
        if batch is not None:
            store.leases.end(request.batch, "it has been acknowledged")
        return pb.AckItemsResponse()

    def wait_queue(
        self, _: Store, request: pb.WaitQueueRequest, caller: Caller
    ) -> pb.WaitQueueResponse:
        timeout_s = optional(request, "timeout_seconds")
        if timeout_s is not None and not timeout_s >= 0:
            raise InvalidArgument(f"timeout must be 0 or more seconds, not {timeout_s}")
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        queue = self._queues.get(request.name)
        queue.wait(request.count, deadline, caller.is_there, aside=request.aside)
        return pb.WaitQueueResponse()

    def queues(self, _: Store, request: pb.QueuesRequest, caller: Caller) -> pb.QueuesResponse:
        found = [self._queues.get(request.name)] if request.name else self._queues.all()
        visible = (queue for queue in found if caller.grant.may_read(queue.name))
        return pb.QueuesResponse(queues=[asdict(queue.stats()) for queue in visible])

    def delete_queue(
        self, _: Store, request: pb.DeleteQueueRequest, caller: Caller
    ) -> pb.DeleteQueueResponse:
        return pb.DeleteQueueResponse(home=self._queues.delete(request.name))


def _labels(request: pb.PutItemsRequest, members: Members) -> tuple[Labels, dict[str, Form]]:
    given, keys = request.labels, [member.key for member in request.members[:]]
    columns = given.ids[:], given.steps[:], given.attrs[:], given.lengths[:]
    labels, count = Labels(*columns, keys, request.scalars[:]), len(given.ids)
    if not (1 <= count <= MAX_PUT_ITEMS and 1 <= len(keys) <= MAX_ITEM_KEYS):
        raise InvalidArgument(
            f"a put has 1 to the limit of {MAX_PUT_ITEMS} items, with 1 to the limit of "
            f"{MAX_ITEM_KEYS} keys, and not {count} with {len(keys)}"
        )
    if [len(column) for column in labels[:4]] != [count, count, count, count * len(keys)]:
        raise InvalidArgument("the labels must have one entry for each item")
    if len(set(labels.ids)) < count or min(labels.steps) < -1:
        raise InvalidArgument("the ids of a put must differ, and no step may be negative")
    for id in labels.ids:
        if not 0 < len(id.encode()) <= MAX_ITEM_ID_BYTES or id[0] == "\0":
            raise InvalidArgument(
                f"{id!r:.80} is no id: 1 to the limit of {MAX_ITEM_ID_BYTES} bytes"
            )
    for text in set(labels.attrs) - {""}:
        _check_attrs(text)
    if len(members.values) < len(keys) or not set(keys).issuperset(labels.scalars):
        raise InvalidArgument("each key needs a value of its own, and each scalar must be a key")
    forms = {}
    for column, (key, value) in enumerate(zip(keys, members.values, strict=True)):
        lod, lengths = members.lods.get(column, ()), labels.lengths[column * count :][:count]
        is_scalar, total = key in labels.scalars, len(lod[0]) - 1 if lod else sum(value.shape[:1])
        is_one_each = set(lengths) == {1} and len(value.shape) == 1 and not lod
        if not value.shape or sum(lengths) != total or (is_scalar and not is_one_each):
            raise InvalidArgument(f"the lengths under {key!r:.200} do not add up to its tensor")
        forms[key] = Form(value.dtype, value.shape[1:], len(lod), is_scalar)
    return labels, forms


def _check_attrs(text: str) -> None:
    if (nbytes := len(text.encode())) > MAX_ITEM_ATTRS_BYTES:
        raise InvalidArgument(
            f"an item's attrs of {nbytes} bytes are over the limit of {MAX_ITEM_ATTRS_BYTES}; "
            "put long text under a key"
        )
    try:
        if all(isinstance(value, str) for value in json.loads(text).values()):
            return
    except (ValueError, AttributeError, RecursionError):
        pass
    raise InvalidArgument(f"an item's attrs must be an object of strings, not {text!r:.80}")


def _read(readings: Readings, batch: Batch, taken: pb.TakenItems) -> bytes:
    """Reads each run's rows under each key. Returns the note that describes them."""
    store, first = readings.store, batch.runs[0][0].labels
    taken.keys.extend(keys := sorted(first.keys))
    taken.scalars.extend(first.scalars)
    readings.revision, step = store.catalog.revision, max(1, _SLICE_NAMES // len(keys))
    for runs in (batch.runs[at : at + step] for at in range(0, len(batch.runs), step)):
        names = {f"{segment.prefix}/{key}" for segment, _, _ in runs for key in keys}
        with Scope(store.pool, overflow=True) as scope:
            entries, wanted = store.claim(scope, partial(_look_up, store, names)), []
            for segment, low, high in runs:
                labels, count = segment.labels_of(low, high), high - low
                run = taken.runs.add(ids=labels.ids, steps=labels.steps, attrs=labels.attrs)
                for key in keys:
                    column, name = labels.keys.index(key), f"{segment.prefix}/{key}"
                    run.lengths.extend(labels.lengths[column * count :][:count])
                    tensor = entries[name].allocated(name)
                    if count < len(segment.marks):
                        lod, rows = lods.cut(tensor.lod, *segment.span(column, low, high))
                        tensor = tensor.viewed(geometry.index(tensor.geometry, [rows]))
                        tensor = replace(tensor, lod=tuple(lod)) if lod else tensor
                    wanted.append((Reading(tensor, key), name))
            readings.items += (reading for reading, _ in wanted)
            readings.read(scope, wanted)
    return taken.SerializeToString()


def _look_up(store: Store, names: set[str]) -> dict[str, Entry]:
    return {name: store.catalog.get(name) for name in names}
