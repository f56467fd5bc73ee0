"""Turns the items of a download into what the user asked for: NumPy, torch, JAX or Arrow."""

import math
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord._convert.loaded import is_jax, is_torch
from tensord._gpu.windows import GpuMapping
from tensord._transport.base import Delivery
from tensord._transport.link import Link
from tensord.errors import InvalidArgument
from tensord.v1.tensor_service_pb2 import Item

FRAMEWORKS = ("numpy", "torch", "jax", "arrow")


def access_for(framework: str, copy: bool) -> str:
    """Checks the framework, and returns how a fetch for it must map shared memory."""
    if framework not in FRAMEWORKS:
        raise InvalidArgument(f"{framework!r} is not a framework; use {', '.join(FRAMEWORKS)}")
    # Torch has no read-only tensors, so it gets a mapping whose writes stay in this process.
    return "read" if framework != "torch" else "clone" if copy else "private"


def convert(item: Item, array: Array, framework: str, copy: bool) -> Any:
    """`array` is what a transport delivers: the elements, or for strings the payload."""
    if item.dtype in _STRING_CODES:
        return _strings(item, array, framework, copy)
    if framework == "numpy" and not copy:
        array.setflags(write=False)
        return array
    if framework == "arrow":
        return _arrow(array.copy() if copy else array)
    if framework == "jax":
        from tensord._convert import jax_arrays

        return jax_arrays.from_numpy(array, copy=copy)
    if not array.flags.writeable:  # What arrived writable is this caller's own already.
        array = array.copy()
    if framework == "numpy":
        return array
    from tensord._convert import torch_arrays

    return torch_arrays.from_numpy(array)


def is_spoiled(value: Any) -> bool:
    """Says whether a fetched value has been written to, or donated to JAX."""
    if is_torch(value):
        return not value.is_inference() and bool(value._version)  # noqa: SLF001
    return is_jax(value) and bool(value.is_deleted())


def from_read_only(key: str, array: Array, framework: str) -> Any:
    """A torch tensor or a JAX array that shares no memory with a fetched NumPy array."""
    dtype = dtypes.STRING if array.dtype == object else dtypes.from_numpy(array.dtype)
    return convert(Item(key=key, dtype=dtype.code), array, framework, True)


def download(link: Link, method: str, request: Message, framework: str, copy: bool) -> list[Any]:
    """Makes a call that downloads values, and returns them as the framework's."""
    return convert_all(link.download(method, request, access_for(framework, copy)), framework, copy)


def convert_all(delivery: Delivery, framework: str, copy: bool) -> list[Any]:
    """Returns a value for each item: one object for tied ones, and None for unchanged ones."""
    values: list[Any] = []
    on_gpus = delivery.on_gpus
    for item, array in zip(delivery.items, delivery.arrays, strict=True):
        if on_gpus and len(values) in on_gpus:
            values.append(_on_gpu(item, array, *on_gpus[len(values)], copy))
        elif array is not None:
            values.append(convert(item, array, framework, copy))
        else:
            values.append(values[item.same_as] if item.HasField("same_as") else None)
    return values


def _on_gpu(
    item: Item, array: Array | None, ordinal: int, mapping: GpuMapping | None, copy: bool
) -> Any:
    from tensord._convert import torch_cuda

    if mapping is not None:
        return torch_cuda.on_mapping(item, mapping, ordinal, copy)
    assert array is not None
    return convert(item, array, "torch", copy).to(f"cuda:{ordinal}")


_STRING_CODES = (dtypes.STRING.code, dtypes.BYTES.code)


def _strings(item: Item, payload: Array, framework: str, copy: bool) -> Any:
    from tensord._common import strings

    dtype = dtypes.from_code(item.dtype)
    if framework in ("torch", "jax"):
        raise InvalidArgument(
            f'{framework} has no {dtype} tensors; fetch {item.key or "it"} with "numpy"'
        )
    if framework == "arrow" and copy:
        payload = payload.copy()
    table = strings.from_payload(dtype, math.prod(item.shape), payload)
    if framework == "arrow":
        return table
    objects = table.to_numpy(zero_copy_only=False, writable=True).reshape(tuple(item.shape))
    objects.setflags(write=copy)
    return objects


def _arrow(array: Array) -> Any:
    import pyarrow as pa

    try:
        return pa.array(np.ravel(array))
    except pa.ArrowException:
        raise InvalidArgument(f'Arrow has no {array.dtype}; fetch it with "numpy"') from None
