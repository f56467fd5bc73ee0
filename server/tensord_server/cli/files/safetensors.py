"""The .safetensors format: a JSON header, and then every tensor's bytes.

The safetensors library checks a file. The arrays are made here, because its NumPy side copies each
tensor, knows neither bfloat16 nor float8, and reports no progress.
"""

import json
import struct
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, __version__, safe_open

from tensord import InvalidArgument
from tensord._common.dtypes import DTYPES, FLOAT4_X2, Array, from_numpy, parse_dtype
from tensord_server.cli.files.common import Contents, map_file, read_ahead, write_elements
from tensord_server.cli.progress import Advance, progress

_NAMES = {dtype.safetensors: dtype.name for dtype in DTYPES if dtype.safetensors}
_CODES = {name: code for code, name in _NAMES.items()}
_HEADER_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"


def read(path: Path) -> Contents:
    contents = map_tensors(path)
    read_ahead(path.name, *contents.tensors.values())
    return contents


def map_tensors(path: Path) -> Contents:
    """Reads the header alone. The arrays are views of the mapped file."""
    if not path.stat().st_size:
        raise InvalidArgument("it is empty")
    mapped = map_file(path)
    try:
        with safe_open(path, "numpy") as checked:
            contents = Contents(attrs=checked.metadata() or {})
    except SafetensorError as error:
        hint = ""
        if tuple(map(int, __version__.split(".")[:2])) < (0, 8):
            hint = f"; for F4, E8M0 and FNUZ tensors, upgrade safetensors {__version__} to 0.8"
        raise InvalidArgument(
            f"it is cut short, damaged or not safetensors ({error}){hint}"
        ) from error
    start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(mapped.data)[0]
    header = json.loads(mapped[_HEADER_LENGTH.size : start].tobytes())
    header.pop(_METADATA, None)
    for key, entry in header.items():
        if entry["dtype"] not in _NAMES:
            raise InvalidArgument(f"{key!r} is {entry['dtype']}, a dtype that tensord lacks")
        begin, end = (start + offset for offset in entry["data_offsets"])
        elements = mapped[begin:end].view(parse_dtype(_NAMES[entry["dtype"]]).numpy)
        shape = entry["shape"]
        if entry["dtype"] == "F4":  # A file counts the 4-bit numbers, and a tensor their pairs.
            if not shape or shape[-1] % 2:
                raise InvalidArgument(f"{key!r} is F4 of shape {shape}, whose rows end mid-byte")
            shape[-1] //= 2
        try:
            contents.tensors[key] = elements.reshape(shape)
        except ValueError as error:
            raise InvalidArgument(f"{key!r} has an impossible shape ({error})") from error
    return contents


def write(path: Path, contents: Contents) -> None:
    check(contents)
    with progress(f"writing {path.name}", contents.nbytes) as advance:
        write_checked(path, contents, advance)


def check(contents: Contents) -> None:
    """Refuses what the format cannot hold."""
    for key, array in contents.tensors.items():
        if key == _METADATA:
            raise InvalidArgument(f"safetensors reserves the key {key!r}; save to .npz")
        kind = "strings" if array.dtype.kind in "OS" else from_numpy(array.dtype).name
        if kind == FLOAT4_X2.name and not array.ndim:
            raise InvalidArgument(f"safetensors cannot hold {key!r}, a {kind} with no axis")
        if kind not in _CODES:
            raise InvalidArgument(f"safetensors cannot hold {key!r}, of {kind}; save to .npz")


def _describe(array: Array) -> dict[str, Any]:
    dtype, shape = from_numpy(array.dtype), list(array.shape)
    if dtype is FLOAT4_X2:
        shape[-1] *= 2
    return {"dtype": _CODES[dtype.name], "shape": shape}


def write_checked(path: Path, contents: Contents, advance: Advance) -> None:
    # The widest elements go first, so that every tensor is aligned for whoever maps the file.
    ordered = sorted(contents.tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    header: dict[str, Any] = {}
    if contents.attrs:  # accelerate refuses metadata that name no format.
        header[_METADATA] = dict(sorted(({"format": "pt"} | contents.attrs).items()))
    offset = 0
    for key, array in ordered:
        span = [offset, offset := offset + array.nbytes]
        header[key] = {**_describe(array), "data_offsets": span}
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as stream:
        stream.write(_HEADER_LENGTH.pack(len(encoded)) + encoded)
        for _, array in ordered:
            write_elements(stream, array, advance)
