"""Puts a caller's arguments into messages, refusing what a message cannot hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from tensord._common.payload import Payload
from tensord._common.places import parse_place
from tensord._convert import ties
from tensord._convert.payloads import Upload, to_payload
from tensord.errors import InvalidArgument, TensordError
from tensord.expressions import Name, Node, integer, integers, nodes_in, slice_bound
from tensord.limits import MAX_LOD_OFFSETS, MAX_SET_MEMBERS, check_lod_size
from tensord.v1 import expression_pb2, tensor_pb2
from tensord.v1.tensor_service_pb2 import AppendRequest, PublishRequest, Selection

M = TypeVar("M")
Put = Callable[[tensor_pb2.Value, Payload], None]
Pairs = Mapping[str, Any] | Iterable[tuple[str, Any]]
Select = Mapping[str, Any] | Iterable[str]
Lod = Iterable[Iterable[int]]


_NAMES_SHOWN = 5
_WANTED = {
    **dict.fromkeys(
        ("name", "new_name", "prefix", "key", "into", "layout", "tag"), "it must be a str"
    ),
    "names": "a name must be a str",
    "attrs": "its keys and values must be str",
}


def build(kind: Callable[..., M], /, **fields: Any) -> M:
    """A message. Fields that are None stay unset."""
    try:
        return kind(**fields)
    except (TypeError, ValueError, OverflowError):
        for field, value in fields.items():
            try:
                kind(**{field: value})
            except (TypeError, ValueError, OverflowError) as error:
                cause = _WANTED.get(field, error) if isinstance(error, TypeError) else error
                raise InvalidArgument(f"{field} cannot be {value!r:.80}: {cause}") from None
        raise


def refuse(names: list[str], problem: str, kind: type[TensordError] = InvalidArgument) -> None:
    """Raises if there are any, naming the first few."""
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise kind(f"{', '.join(names[:_NAMES_SHOWN])}{more} {problem}")


def optional_place(place: str | None) -> str:
    return "" if place is None else parse_place(place)


def lod_levels(
    lod: Iterable[Iterable[int]] | None, value: Payload | None = None
) -> list[tensor_pb2.LodLevel]:
    """The LoD that is given, or else the value's own."""
    if value is not None and value.lod:
        if lod is not None:
            raise InvalidArgument("a ragged value has a LoD of its own; leave out lod")
        lod = value.lod
    if lod is None:
        return []
    levels = list(lod) if isinstance(lod, Iterable) else [lod]
    if not all(isinstance(level, Iterable) for level in levels):
        raise InvalidArgument(f"a LoD is a list of levels, such as [[0, 2, 5]], not {lod!r:.80}")
    sized: list[Any] = [
        x if isinstance(x, Sized) else list(islice(x, MAX_LOD_OFFSETS + 1)) for x in levels
    ]
    check_lod_size(len(levels), sum(len(x) if getattr(x, "ndim", 1) else 1 for x in sized))
    return [_lod_level(level) for level in sized]


def _lod_level(offsets: Any) -> tensor_pb2.LodLevel:
    if isinstance(offsets, np.ndarray) and offsets.ndim == 1 and offsets.dtype.kind == "i":
        return tensor_pb2.LodLevel(offsets=offsets.tolist())
    return tensor_pb2.LodLevel(offsets=integers(offsets, "a LoD offset"))


def add_members(
    request: PublishRequest, mapping: Mapping[str, Any], lod: Mapping[str, Any]
) -> list[Payload]:
    """Returns the payloads that the members announce."""
    if len(mapping) > MAX_SET_MEMBERS:
        raise InvalidArgument(
            f"a set of {len(mapping)} tensors is over the limit of {MAX_SET_MEMBERS}"
        )
    if strays := [key for key in lod if key not in mapping]:
        raise InvalidArgument(f"lod has the key {strays[0]!r}, which the mapping lacks")
    upload, add = Upload(), request.members.add
    items = list(mapping.items())  # A value made on demand must live on, or the next seems tied.
    firsts = ties.first_positions([value for _, value in items])
    payloads: list[Payload] = []
    for position, ((key, value), first) in enumerate(zip(items, firsts, strict=True)):
        try:
            payloads.append(payload := payloads[first] if first < position else to_payload(value))
            member = add(key=key) if type(key) is str and key.isascii() else build(add, key=key)
            if payload.lod or key in lod:
                member.lod.extend(lod_levels(lod.get(key), payload))
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r:.200}: {error}") from None
        if first < position and payload.nbytes and not payload.dtype.is_string:
            member.same_as = first
        else:
            upload.put(member.value, payload)
    return upload.streamed


def add_rows(
    request: AppendRequest, mapping: Mapping[str, Any], lod: Mapping[str, Any]
) -> list[Payload]:
    """Returns the payloads that the parts announce."""
    if strays := [name for name in lod if name not in mapping]:
        raise InvalidArgument(f"lod has the name {strays[0]!r}, which the mapping lacks")
    upload = Upload()
    for name, rows in mapping.items():
        try:
            payload = to_payload(rows)
            part = build(request.parts.add, name=name, lod=lod_levels(lod.get(name), payload))
        except InvalidArgument as error:
            raise InvalidArgument(f"{name!r:.200}: {error}") from None
        upload.put(part.rows, payload)
    return upload.streamed


def publish_request(
    prefix: str,
    place: str | None,
    *,
    replace: bool,
    attrs: Mapping[str, str] | None,
    ttl: float | None,
    **options: int | None,
) -> PublishRequest:
    return build(
        PublishRequest,
        prefix=prefix,
        place=optional_place(place),
        merge=not replace,
        attrs=dict(by_key(attrs, "attrs")),
        ttl_seconds=ttl,
        **options,
    )


def by_key(given: Mapping[str, Any] | None, what: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument(f"a set's {what} must be a mapping by key, not {given!r:.80}")
    return given or {}


def pairs_of(given: Pairs) -> Iterator[tuple[str, Any]]:
    """Yields checked keys and values, and asks for each only when the last is dealt with."""
    if isinstance(given, Mapping):
        given = given.items()
    elif isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InvalidArgument(f"give a mapping or pairs of keys and values, not {type(given)}")
    for pair in given:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InvalidArgument(f"give a mapping or pairs of keys and values, not {pair!r:.80}")
        if not isinstance(pair[0], str):
            raise InvalidArgument(f"key cannot be {pair[0]!r:.80}: it must be a str")
        yield pair[0], pair[1]


def fill_index(add: Callable[[], expression_pb2.Argument], index: Any) -> None:
    """NumPy's basic indexing."""
    for item in index if isinstance(index, tuple) else (index,):
        argument = add()
        if isinstance(item, slice):
            argument.slice.SetInParent()
            for bound in ("start", "stop", "step"):
                if (given := getattr(item, bound)) is not None:
                    setattr(argument.slice, bound, slice_bound(given))
        elif item is Ellipsis:
            argument.ellipsis = True
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            argument.integer = integer(item, "index")
        elif item is not None:
            raise InvalidArgument(
                f"an index may have only integers, slices, None and ..., not {item!r:.80}"
            )


def selection(select: Select) -> Selection:
    """Encodes keys, or a mapping from keys to their slices, in the order of the keys."""
    if isinstance(select, str | bytes) or not isinstance(select, Iterable):
        raise InvalidArgument(
            f'select is a list of keys, or like {{"w": np.s_[:, :8]}}, not {select!r:.80}'
        )
    pairs = list(select.items() if isinstance(select, Mapping) else ((key, ()) for key in select))
    for key, _ in pairs:
        if not isinstance(key, str):
            raise InvalidArgument(f"select has {key!r:.80} for a key, which must be a string")
    message = Selection()
    for key, index in dict(sorted(pairs, key=itemgetter(0))).items():
        try:
            fill_index(build(message.boxes.add, key=key).index.add, index)
        except InvalidArgument as error:
            raise InvalidArgument(f"cannot select from {key!r:.200}: {error}") from None
    return message


def fill_expression(message: expression_pb2.Expression, results: Sequence[Any], put: Put) -> None:
    """Lists each node once, after those that it uses. `put` writes the arrays."""
    numbers: dict[Node, int] = {}

    def fill(argument: expression_pb2.Argument, value: Any) -> None:
        match value:
            case Node():
                argument.operation = numbers[value]
            case Name():
                argument.tensor = value.name
            case Payload():
                argument.array = len(message.arrays)
                put(message.arrays.add(), value)
            case list():
                argument.list.SetInParent()
                for item in value:
                    fill(argument.list.items.add(), item)
            case slice():
                bounds = expression_pb2.Slice(start=value.start, stop=value.stop, step=value.step)
                argument.slice.CopyFrom(bounds)
            case _:
                _fill_scalar(argument, value)

    pending = nodes_in(results)
    while pending:
        current = pending[-1]
        if unlisted := [used for used in nodes_in(current.arguments) if used not in numbers]:
            pending += reversed(unlisted)
            continue
        pending.pop()
        if current not in numbers:
            numbers[current] = len(numbers)
            operation = message.operations.add(name=current.operation)
            for value in current.arguments:
                fill(operation.arguments.add(), value)
    for value in results:
        fill(message.results.add(), value)


def _fill_scalar(argument: expression_pb2.Argument, value: Any) -> None:
    match value:
        case bool():
            argument.boolean = value
        case int() if -(2**63) <= value < 2**63:
            argument.integer = value
        case int() if 0 <= value < 2**64:
            argument.large_integer = value
        case int():
            raise InvalidArgument("an integer operand must fit 64 bits; pass it as a float")
        case float():
            argument.real = value
        case complex():
            argument.complex.CopyFrom(expression_pb2.Complex(real=value.real, imag=value.imag))
        case str():
            argument.text = value
        case _ if value is Ellipsis:
            argument.ellipsis = True
