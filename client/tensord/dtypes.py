"""The element types, with their names, their codes on the wire and their NumPy forms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tensord.errors import InvalidArgument
from tensord.v1 import tensor_pb2

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DType:
    """One of the constants below, so compare with `is`."""

    name: str
    code: tensor_pb2.DType
    kind: str  # As in NumPy: b, i, u, f or c. And s for strings, and p for packed elements.
    itemsize: int

    def __str__(self) -> str:
        return self.name

    @property
    def is_string(self) -> bool:
        return self.kind == "s"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """For strings, an entry of the table of offsets. A packed byte is a record of one field."""
        if self.kind == "p":
            return np.dtype([(self.name, np.uint8)])
        if self.name not in NOT_IN_NUMPY:
            return np.dtype("int64" if self.is_string else self.name)
        import ml_dtypes  # Not before it is needed: its release 0.7 takes a second to load.

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return found


_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
NOT_IN_NUMPY = {"bfloat16": 16, **{f"float8_{name}": 8 for name in _FLOAT8}}  # With their bits.


def _define(kind: str, name: str, bits: int) -> DType:
    return DType(name, getattr(tensor_pb2, f"DTYPE_{name.upper()}"), kind, bits // 8)


DENSE = (
    _define("b", "bool", 8),
    *(_define("i", f"int{bits}", bits) for bits in (8, 16, 32, 64)),
    *(_define("u", f"uint{bits}", bits) for bits in (8, 16, 32, 64)),
    *(_define("f", f"float{bits}", bits) for bits in (16, 32, 64)),
    *(_define("f", name, bits) for name, bits in NOT_IN_NUMPY.items()),
    *(_define("c", f"complex{bits}", bits) for bits in (64, 128)),
)
FLOAT4_X2 = _define("p", "float4_e2m1fn_x2", 8)
STRING = _define("s", "string", 64)
BYTES = _define("s", "bytes", 64)

_BY_NAME = {dtype.name: dtype for dtype in (*DENSE, FLOAT4_X2, STRING, BYTES)}
_BY_CODE = {int(dtype.code): dtype for dtype in _BY_NAME.values()}
_BY_NUMPY = {dtype.numpy: dtype for dtype in (*DENSE, FLOAT4_X2) if dtype.name not in NOT_IN_NUMPY}

INT64 = _BY_NAME["int64"]
FLOAT32 = _BY_NAME["float32"]


def from_code(code: int) -> DType:
    try:
        return _BY_CODE[code]
    except KeyError:
        raise InvalidArgument(f"{code} is not the code of a dtype; see DType") from None


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The dtype that holds these NumPy elements, whatever their byte order."""
    if found := _BY_NUMPY.get(dtype):
        return found
    if dtype.kind in "UTS":
        return BYTES if dtype.kind == "S" else STRING
    if (found := _BY_NAME.get(dtype.name)) and found.numpy == dtype.newbyteorder("="):
        return found
    raise _unsupported(str(dtype))


def parse_dtype(dtype: object) -> DType:
    """From a name, or from anything that NumPy or PyTorch takes for a dtype."""
    name = str(dtype).removeprefix("torch.")
    if found := _BY_NAME.get(name.lower()):
        return found
    if dtype is None:  # NumPy would make it float64.
        raise _unsupported(name)
    try:
        numpy = np.dtype(dtype)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise _unsupported(name) from None
    return from_numpy(numpy)


def check_fits(number: object, dtype: DType) -> None:
    """Refuses a Python integer outside an integer dtype's range. NumPy 1 would wrap it around."""
    if isinstance(number, int) and dtype.kind in "iu":
        bounds = np.iinfo(dtype.numpy)
        if not bounds.min <= number <= bounds.max:
            raise InvalidArgument(f"Python integer {number} is out of bounds for {dtype}")


def _unsupported(name: str) -> InvalidArgument:
    return InvalidArgument(f"dtype {name!r:.80} is not supported; use one of {', '.join(_BY_NAME)}")
