"""From the store's terms to messages."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tensord._common import strings
from tensord._common.dtypes import Array
from tensord.v1 import tensor_pb2, tensor_service_pb2
from tensord_server.catalog import Status
from tensord_server.rpc.decode import list_dtype, list_field
from tensord_server.store.readings import Reading, Readings
from tensord_server.tensors.lod import Lod
from tensord_server.tensors.tensor import Tensor

PAGE_BYTES = 1 << 20  # A message that lists things closes once it is about this full.
PAGE_NAMES = 2000
_LISTED_LOD_OFFSETS = 4096
_ITEM_BYTES = 400  # At most, apart from the key, the data and the LoD.

# Fills in where a client finds a pinned value, or returns False if it cannot map it.
Locator = Callable[[Reading, tensor_service_pb2.Item], bool]


def lod_levels(lod: Lod) -> list[tensor_pb2.LodLevel]:
    return [tensor_pb2.LodLevel(offsets=level.tolist()) for level in lod]


def info(status: Status, *, whole_lod: bool = False) -> tensor_pb2.TensorInfo:
    name, entry, revision = status
    tensor = entry.tensor
    message = tensor_pb2.TensorInfo()  # Setting fields is faster than passing them as keywords.
    message.name, message.dtype, message.place = name, tensor.dtype.code, tensor.place
    message.revision, message.layout = revision, tensor.layout
    message.shape.extend(tensor.shape)
    if isinstance(tensor, Tensor):
        message.initialized = True
        message.spilled = tensor.holder.is_spilled
        message.nbytes = tensor.nbytes
        message.capacity_bytes = tensor.holder.nbytes
        message.holder_id = tensor.holder.id
        message.offset = tensor.geometry.offset
        message.strides.extend(tensor.geometry.strides)
    if tensor.lod:
        add_lod(message, tensor.lod, whole=whole_lod)
    if entry.expires is not None:
        message.ttl_seconds = max(0.0, entry.expires - time.monotonic())
    return message


def add_lod(message: tensor_pb2.TensorInfo, lod: Lod, *, whole: bool) -> None:
    message.lod_omitted = not whole and sum(map(len, lod)) > _LISTED_LOD_OFFSETS
    if not message.lod_omitted:
        message.lod.extend(lod_levels(lod))


def list_page(infos: Iterable[tensor_pb2.TensorInfo]) -> tensor_service_pb2.ListResponse:
    """The first page of a listing that goes on with these."""
    response = tensor_service_pb2.ListResponse()
    filled = 0
    for found in infos:
        if filled > PAGE_BYTES or len(response.tensors) == PAGE_NAMES:
            response.next_page_token = response.tensors[-1].name
            break
        response.tensors.append(found)
        filled += found.ByteSize()
    return response


def listed_value(reading: Reading) -> tensor_pb2.Value:
    """The value with its elements as a plain list."""
    dtype, shape = reading.tensor.dtype, reading.tensor.shape
    data = reading.data
    if data is None:
        data = b"".join(array.tobytes() for array in reading.arrays())
    elements: list[Any]
    if dtype.is_string:
        payload = np.frombuffer(data, np.uint8)
        elements = strings.from_payload(dtype, reading.tensor.size, payload).to_pylist()
    else:
        elements = np.frombuffer(data, list_dtype(dtype)).tolist()
    message = tensor_pb2.Value(dtype=dtype.code, shape=shape)
    getattr(message, list_field(dtype)).extend(elements)
    return message


def payloads(streamed: Iterable[Reading]) -> Iterator[Array]:
    """The bytes that follow a download's items."""
    return (array for reading in streamed for array in reading.arrays())


def download(
    readings: Readings, streamed: list[Reading], locate: Locator | None = None
) -> Iterator[tensor_service_pb2.Download]:
    """The messages that carry the items. The values that must follow are added to `streamed`."""
    page = tensor_service_pb2.Download(item_count=len(readings.items))
    if readings.status is not None:
        page.info.CopyFrom(info(readings.status))
    if readings.revision:
        page.revision, page.instance = readings.revision, readings.store.instance
        page.attrs.update(readings.attrs)
    if readings.note:
        page.note = readings.note
    filled = len(readings.note)
    for reading in readings.items:
        if filled > PAGE_BYTES:
            yield page
            page, filled = tensor_service_pb2.Download(), 0
        tensor = reading.tensor
        item = page.items.add()
        item.key, item.dtype, item.revision = reading.key, tensor.dtype.code, reading.revision
        item.shape.extend(tensor.shape)
        if reading.tag:
            item.tag = reading.tag
        filled += _ITEM_BYTES + 4 * len(reading.key)
        if reading.positions:
            item.positions.extend(reading.positions)
            item.is_stack = reading.is_stack
            filled += 2 * len(reading.positions)
        if tensor.lod and readings.revision:
            item.lod.extend(lod_levels(tensor.lod))
            filled += item.ByteSize()
        if reading.data is not None:
            item.data = reading.data
            filled += reading.nbytes
        elif reading.same_as is not None:
            item.same_as = reading.same_as
        elif reading.buffers:
            item.streamed_bytes, item.delta_digest = reading.nbytes, reading.digest
            streamed.append(reading)
        elif reading.pin is None:
            item.unchanged = True
        elif locate is None or not locate(reading, item):
            item.streamed_bytes = reading.nbytes
            streamed.append(reading)
    yield page
