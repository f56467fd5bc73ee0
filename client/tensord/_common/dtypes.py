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
    """A row of the table below, so compare with `is`. Torch and ml_dtypes use the same names."""

    name: str
    kind: str  # As in NumPy: b, i, u, f or c. And s for strings, and p for no arithmetic.
    itemsize: int
    safetensors: str = ""  # Its name in that format, if it has one.
    is_numpys: bool = True  # False for those that NumPy has only through ml_dtypes, or as records.

    @cached_property
    def code(self) -> tensor_pb2.DType:
        found: tensor_pb2.DType = getattr(tensor_pb2, f"DTYPE_{self.name.upper()}")
        return found

    def __str__(self) -> str:
        return self.name

    @property
    def is_string(self) -> bool:
        return self.kind == "s"

    def holds_kind_of(self, other: "DType") -> bool:
        """Says whether this kind is as high as the other's: bool, integer, float, complex."""
        ours, theirs = ("bifc".index(kind.replace("u", "i")) for kind in (self.kind, other.kind))
        return ours >= theirs

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's dtype. That of strings is an offset's, and that of a packed byte a record."""
        if self.name.endswith("_x2"):
            return np.dtype([(self.name, np.uint8)])
        if self.is_numpys:
            return np.dtype("int64" if self.is_string else self.name)
        import ml_dtypes  # Not before it is needed: its release 0.7 takes a second to load.

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return found


# JAX's narrow types, each in a byte of its own.
_NARROW = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
)

DTYPES = (
    DType("bool", "b", 1, "BOOL"),
    *(DType(f"int{8 * size}", "i", size, f"I{8 * size}") for size in (1, 2, 4, 8)),
    *(DType(f"uint{8 * size}", "u", size, f"U{8 * size}") for size in (1, 2, 4, 8)),
    *(DType(f"float{8 * size}", "f", size, f"F{8 * size}") for size in (2, 4, 8)),
    DType("bfloat16", "f", 2, "BF16", is_numpys=False),
    DType("float8_e4m3fn", "f", 1, "F8_E4M3", is_numpys=False),
    DType("float8_e5m2", "f", 1, "F8_E5M2", is_numpys=False),
    DType("float8_e4m3fnuz", "f", 1, "F8_E4M3FNUZ", is_numpys=False),
    DType("float8_e5m2fnuz", "f", 1, "F8_E5M2FNUZ", is_numpys=False),
    DType("float8_e8m0fnu", "f", 1, "F8_E8M0", is_numpys=False),
    DType("complex64", "c", 8, "C64"),
    DType("complex128", "c", 16),
    DType("float4_e2m1fn_x2", "p", 1, "F4", is_numpys=False),
    *(DType(name, "p", 1, is_numpys=False) for name in _NARROW),
    DType("string", "s", 8),
    DType("bytes", "s", 8),
)
DENSE = tuple(dtype for dtype in DTYPES if dtype.kind in "biufc")  # Those with arithmetic.
NOT_IN_NUMPY = {dtype.name: 8 * dtype.itemsize for dtype in DENSE if not dtype.is_numpys}  # Bits.
NOT_IN_NUMPY |= dict.fromkeys(_NARROW, 8)

_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
_BY_CODE = {int(dtype.code): dtype for dtype in DTYPES}
_BY_NUMPY = {d.numpy: d for d in DTYPES if not d.is_string and d.name not in NOT_IN_NUMPY}

FLOAT4_X2 = _BY_NAME["float4_e2m1fn_x2"]
STRING = _BY_NAME["string"]
BYTES = _BY_NAME["bytes"]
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
    """Returns the dtype for a name, or for anything that NumPy or PyTorch takes for one."""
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
    if isinstance(number, int) and "int" in dtype.name:
        count = 1 << int(dtype.name.partition("int")[2])
        lowest = 0 if dtype.name.startswith("u") else -count // 2
        if not lowest <= number < lowest + count:
            raise InvalidArgument(f"Python integer {number} is out of bounds for {dtype}")


def _unsupported(name: str) -> InvalidArgument:
    return InvalidArgument(f"dtype {name!r:.80} is not supported; use one of {', '.join(_BY_NAME)}")
