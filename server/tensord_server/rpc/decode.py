"""From messages to the store's terms. What comes out of here has been checked."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensord._common import dtypes, strings
from tensord._common.dtypes import DType, Shape
from tensord._common.places import parse_place
from tensord.errors import InvalidArgument
from tensord.limits import (
    MAX_APPENDS,
    MAX_ARGUMENTS,
    MAX_BATCH,
    MAX_INFOS,
    MAX_OPERATIONS,
    MAX_SET_MEMBERS,
)
from tensord.v1 import expression_pb2, tensor_pb2, tensor_service_pb2
from tensord.v1.queue_service_pb2 import PutItemsRequest
from tensord.v1.version_service_pb2 import ReadPart
from tensord_server.calls.feeds import Feed
from tensord_server.catalog.names import check_layout
from tensord_server.ops.program import Constant, Program, Result, Stored
from tensord_server.ops.registry import operation
from tensord_server.sets.members import Members
from tensord_server.store.resolver import Parts, PublishOptions
from tensord_server.tensors.geometry import BasicIndex, check_rank, check_shape
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import check_lod
from tensord_server.tensors.tensor import check_payload_length
from tensord_server.untracked import untrack


def list_field(dtype: DType) -> str:
    """The field of `Value` that lists elements of this dtype."""
    by_name = {"uint64": "uints", "bool": "bools", "string": "strings", "bytes": "blobs"}
    is_integer = "int" in dtype.name or dtype is dtypes.FLOAT4_X2
    return by_name.get(dtype.name, "ints" if is_integer else "floats")


def list_dtype(dtype: DType) -> np.dtype[Any]:
    """The NumPy dtype of a dense list's entries. Complex numbers are listed as their parts."""
    return np.empty(0, np.uint8 if dtype is dtypes.FLOAT4_X2 else dtype.numpy).real.dtype


def optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def value(message: tensor_pb2.Value) -> Incoming:
    dtype = dtypes.from_code(message.dtype)
    shape = check_shape(message.shape, dtype.itemsize)
    payload = message.WhichOneof("payload")
    allowed = ("dtype", "shape", payload or list_field(dtype))
    for field, _ in message.ListFields():
        if field.name not in allowed:
            raise InvalidArgument(
                f"this {dtype} value has its elements in `{allowed[-1]}`, so `{field.name}` "
                "must be empty"
            )
    if payload == "streamed_bytes":
        data, nbytes = None, message.streamed_bytes
    else:
        data = message.data if payload else _pack(dtype, shape, getattr(message, allowed[-1]))
        nbytes = len(data)
    check_payload_length(dtype, shape, nbytes)
    return Incoming(dtype, shape, nbytes, data)


def _pack(dtype: DType, shape: Shape, elements: Sequence[Any]) -> bytes:
    expected = math.prod(shape) * (2 if dtype.kind == "c" else 1)
    if len(elements) != expected:
        raise InvalidArgument(
            f"{dtype} of shape {shape} takes {expected} entries in `{list_field(dtype)}`, "
            f"not {len(elements)}"
        )
    if dtype.is_string:
        _, array = strings.from_objects(elements[:], dtype)
        return b"".join(part.tobytes() for part in strings.to_payload(array))
    listed = elements[:]
    if list_field(dtype) in ("ints", "uints"):
        for extreme in (min, max):
            dtypes.check_fits(extreme(listed, default=0), dtypes.from_numpy(list_dtype(dtype)))
    with np.errstate(all="ignore"):
        return np.array(listed, list_dtype(dtype)).tobytes()


def levels(lod: Sequence[tensor_pb2.LodLevel]) -> list[Sequence[int]]:
    return [level.offsets for level in lod[:]]


def feed(request: tensor_service_pb2.FeedRequest) -> Feed:
    given = value(request.value)
    lod = check_lod(levels(request.lod), given.dtype, given.shape)
    return Feed(request.name, given, lod, check_layout(request.layout))


def appended(request: tensor_service_pb2.AppendRequest) -> list[Feed]:
    if not 0 < (count := len(request.parts)) <= MAX_APPENDS:
        raise InvalidArgument(
            f"an append takes from 1 to the limit of {MAX_APPENDS} tensors, not {count}"
        )
    parts = []
    for part in request.parts:
        given = value(part.rows)
        lod = check_lod(levels(part.lod), given.dtype, given.shape, is_part=True)
        parts.append(Feed(part.name, given, lod))
    return parts


def publish_options(request: tensor_service_pb2.PublishRequest) -> PublishOptions:
    return PublishOptions(
        replicas=optional(request, "replicas"),
        place=request.place and parse_place(request.place),
        merge=request.merge,
        attrs=dict(request.attrs),
        ttl_s=optional(request, "ttl_seconds"),
        if_revision=optional(request, "if_revision"),
        keep=optional(request, "keep"),
    )


def members(prefix: str, request: tensor_service_pb2.PublishRequest | PutItemsRequest) -> Members:
    if len(request.members) > MAX_SET_MEMBERS:
        raise InvalidArgument(
            f"a set of {len(request.members)} tensors is over the limit of {MAX_SET_MEMBERS}"
        )
    found, lead = Members(prefix), f"{prefix}/"
    names, numbers, values = found.names, found.numbers, found.values
    forms: dict[bytes, Incoming] = {}  # The streamed values that have been checked, by their bytes.
    for member in request.members:
        try:
            if not member.HasField("same_as"):
                number, message = len(values), member.value
                if message.HasField("streamed_bytes"):
                    form = message.SerializeToString()
                    given = forms.get(form) or forms.setdefault(form, value(message))
                else:
                    untrack(given := value(message))
                values.append(given)
            elif member.same_as < len(names):
                given = values[number := numbers[member.same_as]]
            else:
                raise InvalidArgument(f"same_as is {member.same_as}, which is no earlier member")
            if member.lod:
                found.lods[len(names)] = check_lod(levels(member.lod), given.dtype, given.shape)
        except InvalidArgument as error:
            raise InvalidArgument(f"{member.key!r:.200}: {error}") from None
        names.append(lead + member.key)
        numbers.append(number)
    return found.check()


def columns(request: tensor_service_pb2.FeedManyRequest) -> Members:
    found = Members("")
    check_batch(sum(len(column.names) for column in request.columns))
    for column in request.columns:
        names, message = column.names[:], column.value
        if not names:
            raise InvalidArgument("a column needs at least one name")
        try:
            values = _column_values(message, len(names))
            if column.lod:
                lod = check_lod(levels(column.lod), values[0].dtype, values[0].shape)
                if len(names) > 1:
                    raise InvalidArgument("a column with a LoD must have one name")
                found.lods[len(found.names)] = lod
        except InvalidArgument as error:
            raise InvalidArgument(f"{names[0]!r:.200}: {error}") from None
        found.names += names
        found.values += values
    found.numbers += range(len(found.names))
    return found.check()


def _column_values(message: tensor_pb2.Value, count: int) -> list[Incoming]:
    if count == 1 or message.HasField("streamed_bytes"):
        return [value(message)] * count
    data = memoryview(message.data)
    nbytes, rest = divmod(len(data), count)
    if rest or not message.HasField("data"):
        raise InvalidArgument(f"`data` must have {count} payloads of one length, end to end")
    first = value(tensor_pb2.Value(dtype=message.dtype, shape=message.shape, streamed_bytes=nbytes))
    dtype, shape = first.dtype, first.shape
    return [
        Incoming(dtype, shape, nbytes, data[n * nbytes : (n + 1) * nbytes]) for n in range(count)
    ]


def check_batch(count: int) -> None:
    if count > MAX_BATCH:
        raise InvalidArgument(f"a batch of {count} names is over the limit of {MAX_BATCH}")


def stat_names(request: tensor_service_pb2.StatRequest) -> Sequence[str]:
    count = len(request.names)
    if count > MAX_INFOS:
        raise InvalidArgument(f"a Stat of {count} names is over the limit of {MAX_INFOS}")
    if request.whole_lod and count > 1:
        raise InvalidArgument(f"whole_lod is for one name at a time, not {count}")
    return request.names


def program(message: expression_pb2.Expression, *, streamed: bool = False) -> Program:
    """Decodes an expression. With `streamed`, its arrays may announce their payloads."""
    if len(message.operations) > MAX_OPERATIONS:
        raise InvalidArgument(
            f"an expression of {len(message.operations)} operations is over the limit of "
            f"{MAX_OPERATIONS}; save() a part of it first"
        )
    reader = _Arguments(message)
    reader.count(len(message.arrays))
    arrays = [value(array) for array in message.arrays]
    if not streamed and any(array.data is None for array in arrays):
        raise InvalidArgument("only WriteStream can stream an expression's arrays; use `data`")
    steps = [
        (operation.find(step.name), reader.read(step.arguments, number))
        for number, step in enumerate(message.operations)
    ]
    results = reader.read(message.results, len(steps))
    return Program(steps, arrays, results or ([Result(len(steps) - 1)] if steps else []))


def parts(messages: Iterable[tensor_service_pb2.SelectedBox | ReadPart]) -> Parts:
    return [(part.key, _basic_index(part.index) if part.index else ()) for part in messages]


def _basic_index(arguments: Sequence[expression_pb2.Argument]) -> list[BasicIndex]:
    check_rank(len(arguments) // 2)  # It may name every axis, and add as many.
    items: list[BasicIndex] = _Arguments(expression_pb2.Expression()).read(arguments, 0)
    for item in items:
        if not (type(item) in (int, slice) or item is None or item is Ellipsis):
            raise InvalidArgument("a part's index may have only integers, slices, None and ...")
    return items


class _Arguments:
    def __init__(self, expression: expression_pb2.Expression) -> None:
        self._arrays = len(expression.arrays)
        self._count = 0

    def count(self, more: int) -> None:
        self._count += more
        if self._count > MAX_ARGUMENTS:
            raise InvalidArgument(f"an expression has over the limit of {MAX_ARGUMENTS} arguments")

    def read(self, arguments: Sequence[expression_pb2.Argument], steps: int) -> list[Any]:
        """The arguments of an operation that comes after `steps` others."""
        self.count(len(arguments))
        return [self._read_one(argument, steps) for argument in arguments]

    def _read_one(self, argument: expression_pb2.Argument, steps: int) -> Any:
        kind = argument.WhichOneof("kind")
        content: Any = kind and getattr(argument, kind)
        match kind:
            case "tensor":
                return Stored(content)
            case "operation" if content < steps:
                return Result(content)
            case "array" if content < self._arrays:
                return Constant(content)
            case "operation" | "array":
                raise InvalidArgument(f"an argument refers to {kind} {content}, which is not there")
            case "complex":
                return complex(content.real, content.imag)
            case "slice":
                return slice(*(optional(content, part) for part in ("start", "stop", "step")))
            case "ellipsis":
                return Ellipsis
            case "list" if any(item.HasField("list") for item in content.items):
                raise InvalidArgument("lists of arguments do not nest")
            case "list":
                return self.read(content.items, steps)
        return content
