"""Turns whatever a user feeds into a dtype, a shape and arrays that hold the payload."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape
from tensord._common.payload import Payload
from tensord._convert.loaded import is_arrow, is_jax, is_torch
from tensord.errors import InvalidArgument
from tensord.limits import INLINE_BYTES, MAX_RANK
from tensord.v1 import tensor_pb2

_INLINE_BUDGET_BYTES = 1 << 20  # Of one request. Past it, small payloads are streamed too.


@dataclass(frozen=True, slots=True, eq=False)
class Ragged:
    """The result of `tensord.ragged`: all rows, and the levels of offsets that cut them."""

    values: Array
    lod: Sequence[Array]


class Upload:
    """Writes payloads into one request: the small ones whole, the others as announcements."""

    def __init__(self) -> None:
        self.streamed: list[Payload] = []
        self._inline_bytes = 0
        self._announced: dict[Hashable, tensor_pb2.Value] = {}  # Copying one is quicker.

    def put(self, message: tensor_pb2.Value, payload: Payload) -> None:
        nbytes = payload.nbytes
        if nbytes < INLINE_BYTES and self._inline_bytes + nbytes <= _INLINE_BUDGET_BYTES:
            self._inline_bytes += nbytes
            put_inline(message, payload)
            return
        self.streamed.append(payload)
        if (same := self._announced.get(form := (payload.dtype, payload.shape, nbytes))) is None:
            message.dtype = payload.dtype.code
            message.shape.extend(payload.shape)
            message.streamed_bytes = nbytes
            self._announced[form] = message
        else:
            message.CopyFrom(same)


def put_inline(message: tensor_pb2.Value, payload: Payload) -> None:
    message.dtype = payload.dtype.code
    message.shape.extend(payload.shape)
    message.data = payload.tobytes()


def to_payload(value: Any) -> Payload:
    """Converts any value that can be fed. A dense array in host memory is not copied."""
    if type(value) is not np.ndarray:
        if type(value) is Ragged:
            return replace(to_payload(value.values), lod=value.lod)
        if is_torch(value):
            from tensord._convert import torch_arrays

            if value.is_cuda and value.layout == torch_arrays.torch.strided and not value.is_nested:
                from tensord._convert.torch_cuda import CudaPayload

                return CudaPayload(value)
            value = torch_arrays.to_numpy(value)
        elif is_arrow(value):
            return _from_arrow(value)
        else:
            value = _to_array(value)
    if value.ndim > MAX_RANK:
        raise InvalidArgument(f"rank {value.ndim} is over the limit of {MAX_RANK}")
    if value.dtype.kind in "OUST":
        return _strings(value.reshape(-1).tolist(), value.shape, value.dtype.kind)
    return Payload(dtypes.from_numpy(value.dtype), value.shape, (value,))


def _from_arrow(value: Any) -> Payload:
    from tensord._common import strings
    from tensord._convert import arrow_lists

    flat, shape, lod = arrow_lists.unnest(value)
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if found := strings.from_arrow(flat):
        if lod:
            raise InvalidArgument("strings cannot be ragged; feed flatten() and the offsets apart")
        return Payload(found[0], shape, strings.to_payload(found[1]))
    payload = to_payload(_to_array(flat).reshape(shape))
    payload.lod = lod
    return payload


def _to_array(value: Any) -> Array:
    leaf = value
    for _ in range(MAX_RANK):
        leaf = leaf[0] if isinstance(leaf, list | tuple) and leaf else leaf
    try:
        if isinstance(leaf, str | bytes):  # NumPy's own string dtypes would drop trailing NULs.
            return np.array(value, dtype=object)
        if is_jax(value):  # DLPack would lose bfloat16 on its way to NumPy, and the shards.
            return np.asarray(value)
        if hasattr(value, "__dlpack__") and hasattr(value, "__cuda_array_interface__"):
            if synchronize := getattr(getattr(value, "device", None), "synchronize", None):
                synchronize()  # Another stream may be writing it.
            return np.from_dlpack(_OnHost(value))
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError("it has masked elements; use filled()")
        array = np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        hint = " See tensord.ragged." if "inhomogeneous" in str(error) else ""
        raise InvalidArgument(
            f"cannot make a tensor of this {type(value).__name__}: {error}{hint}"
        ) from error
    if array.dtype.kind in "US" and isinstance(leaf, int | float | complex | np.number):
        return np.array(value, dtype=object)  # NumPy would spell the numbers out.
    if array.dtype.kind in "fc" and isinstance(value, Sequence) and not hasattr(value, "tobytes"):
        return _exact(value, array)
    return array


def _exact(value: Sequence[Any], array: Array) -> Array:
    """NumPy makes floats of integers that share no signed dtype, or that stand among floats."""
    large = np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)
    if not large.any() or array.dtype.itemsize < 8:
        return array
    given = np.array(value, dtype=object)
    if all(isinstance(number, int | np.integer) for number in given.flat):
        if (least := min(map(int, given.flat))) < 0:
            raise InvalidArgument(f"no integer dtype holds both {least} and {max(given.flat)}")
        return given.astype(np.uint64)
    for number, made in zip(given[large], array[large].real, strict=True):
        if isinstance(number, int | np.integer) and int(number) != int(made):
            raise InvalidArgument(
                f"the integer {number} stands among floats, and {array.dtype} would round it; "
                "make an array of the dtype that you mean"
            )
    return array


class _OnHost:
    """Asks a GPU array for a copy on the host, as `from_dlpack` can only from NumPy 2.1 on."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __dlpack__(self, **options: Any) -> Any:
        return self._value.__dlpack__(**{**options, "dl_device": self.__dlpack_device__()})

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def _strings(items: list[Any], shape: Shape, kind: str) -> Payload:
    from tensord._common import strings

    dtype, array = strings.from_objects(items, dtypes.BYTES if kind == "S" else dtypes.STRING)
    return Payload(dtype, shape, strings.to_payload(array))
