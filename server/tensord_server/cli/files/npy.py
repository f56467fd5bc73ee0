"""NumPy's formats: .npy holds one array, and .npz is a zip archive of .npy files.

An array is mapped where it lies, unless the archive compresses it.
"""

import math
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy_format

from tensord import InvalidArgument
from tensord._common.dtypes import NOT_IN_NUMPY, Array, from_numpy
from tensord.limits import CHUNK_BYTES
from tensord_server.cli.files.common import (
    Contents,
    explaining,
    map_file,
    read_ahead,
    write_elements,
)
from tensord_server.cli.progress import Advance, progress

# A zip member's own header ends in the lengths of the two fields that come before its bytes.
_MEMBER_HEADER = struct.Struct("<26xHH")


def read(path: Path) -> Array:
    with path.open("rb") as stream:
        view = _read_header(stream, path.stat().st_size)
        elements = map_file(path)[stream.tell() :]
    read_ahead(path.name, elements)
    return view(elements)


def read_archive(path: Path) -> Contents:
    contents = Contents()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            mapped = map_file(path)
            with progress(f"reading {path.name}", sum(m.file_size for m in members)) as advance:
                for member in members:
                    key = member.filename.removesuffix(".npy")
                    if key in contents.tensors:
                        raise InvalidArgument(f"it has {key!r} twice")
                    with explaining(member.filename):
                        contents.tensors[key] = _read_member(archive, member, mapped, advance)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidArgument(f"it is cut short, damaged or not .npz ({error})") from error
    return contents


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, mapped: Array, advance: Advance
) -> Array:
    if member.header_offset < 0:  # zipfile would seek there, and report "Invalid argument".
        raise zipfile.BadZipFile("a member starts before the archive")
    compressed = member.compress_type != zipfile.ZIP_STORED
    unpacked = bytearray()
    with archive.open(member) as stream:
        view = _read_header(stream, member.file_size)
        advance(header_bytes := stream.tell())
        while chunk := stream.read(CHUNK_BYTES):  # Reading to the end checks the CRC.
            advance(len(chunk))
            if compressed:
                unpacked += chunk
        if stream.tell() != member.file_size:
            raise InvalidArgument("it is cut short")
    if compressed:
        return view(np.frombuffer(unpacked, np.uint8))
    start = member.header_offset + _MEMBER_HEADER.size
    start += sum(_MEMBER_HEADER.unpack_from(mapped.data, member.header_offset))
    return view(mapped[start + header_bytes : start + member.file_size])


def _read_header(stream: IO[bytes], file_bytes: int) -> Callable[[Array], Array]:
    """Checks a header, and returns what makes the array of the bytes that follow it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on Python 2's headers.
            if npy_format.read_magic(stream) == (1, 0):
                shape, fortran, dtype = npy_format.read_array_header_1_0(stream)
            else:
                shape, fortran, dtype = npy_format.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise InvalidArgument(f"it is cut short, damaged or not .npy ({error!s:.200})") from error
    if dtype.hasobject:
        raise InvalidArgument(
            "it holds pickled objects, which can run code; save it with a numeric or str dtype"
        )
    if dtype.kind == "V" and not dtype.names:
        raise InvalidArgument(
            f"it holds {dtype.itemsize}-byte elements of no dtype, which is how NumPy writes "
            "bfloat16 and float8; use .safetensors for those"
        )
    from_numpy(dtype)
    expected, found = math.prod(shape) * dtype.itemsize, file_bytes - stream.tell()
    if expected != found or min(shape, default=0) < 0:
        raise InvalidArgument(
            f"it is cut short or damaged: {dtype} {list(shape)} takes {expected} bytes, "
            f"and {found} follow the header"
        )
    order: Literal["C", "F"] = "F" if fortran else "C"
    return lambda elements: np.ndarray(shape, dtype, elements, order=order)


def write(path: Path, array: Array) -> None:
    array = _storable(array)
    with path.open("wb") as stream, progress(f"writing {path.name}", array.nbytes) as advance:
        _write_array(stream, array, advance)


def write_archive(path: Path, contents: Contents) -> None:
    arrays = {}
    for key, array in contents.tensors.items():
        with explaining(repr(key)):
            arrays[key] = _storable(array)
    nbytes = sum(array.nbytes for array in arrays.values())
    with zipfile.ZipFile(path, "w") as archive, progress(f"writing {path.name}", nbytes) as advance:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                _write_array(stream, array, advance)


def _storable(array: Array) -> Array:
    """Returns the values in a dtype that a .npy file holds without a pickle."""
    if array.dtype.name in NOT_IN_NUMPY:
        raise InvalidArgument(f"NumPy's files have no {array.dtype}; save to .safetensors")
    if array.dtype != object:
        return array
    binary = bool(array.size) and isinstance(array.flat[0], bytes)
    if any(item.endswith(b"\0" if binary else "\0") for item in array.flat):
        raise InvalidArgument("an element ends in a NUL, which NumPy's string dtypes drop")
    return array.astype(bytes if binary else str)


def _write_array(stream: IO[bytes], array: Array, advance: Advance) -> None:
    header = {
        "descr": npy_format.dtype_to_descr(array.dtype),
        "fortran_order": False,
        "shape": array.shape,
    }
    npy_format.write_array_header_1_0(stream, header)
    write_elements(stream, array, advance)
