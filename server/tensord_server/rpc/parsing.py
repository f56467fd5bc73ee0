"""Parses requests. Protobuf holds the GIL meanwhile, so a large one goes a slice at a time."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from tensord.errors import InvalidArgument

M = TypeVar("M", bound=Message)

_SLICE_BYTES = 256 << 10
_VARINT, _LENGTH_DELIMITED = 0, 2


def parse(kind: type[M], data: bytes) -> M:
    try:
        if len(data) <= _SLICE_BYTES:
            return kind.FromString(data)
        _merge(message := kind(), data, 0, len(data))
        return message
    except (DecodeError, IndexError):
        raise InvalidArgument(f"the message is not a valid {kind.__name__}") from None


def _merge(message: Any, data: bytes, start: int, end: int) -> None:
    """A message is its fields end to end, so any run of whole fields can be merged by itself."""
    at = start
    while at < end and data[at] < 0x80 and data[at] & 7 in (_VARINT, _LENGTH_DELIMITED):
        tag, number, body = data[at], data[at + 1], at + 2
        shift = 7
        while data[body - 1] & 0x80 and shift < 70:
            number = number & ~(-1 << shift) | data[body] << shift
            shift, body = shift + 7, body + 1
        after = body + number if tag & 7 else body
        if after > end:
            raise DecodeError
        if after - body > _SLICE_BYTES and _is_header(message, tag >> 3):
            message.MergeFromString(data[start:at])
            _merge(message.header, data, body, after)
            start = after
        elif after - start > _SLICE_BYTES:
            message.MergeFromString(data[start:after])
            start = after
        at = after
    message.MergeFromString(data[start:end])


def _is_header(message: Any, number: int) -> bool:
    """Says whether that field of an upload's message has the request."""
    header = message.DESCRIPTOR.fields_by_name.get("header")
    return header is not None and header.number == number
