"""UTF-8 text, one element a line. LF, CRLF and CR end a line, and nothing else does."""

import re
from pathlib import Path

import numpy as np

from tensord import InvalidArgument
from tensord._common.dtypes import Array
from tensord_server.cli.progress import progress

_NOT_IN_A_LINE = re.compile("[\n\r\0]")
_ADVICE = "save text as UTF-8, and end a tensor file's name in .safetensors, .npz or .npy"


def read(path: Path) -> Array:
    if path.is_file():
        with path.open("rb") as stream:
            if re.match(rb"GGUF.\0\0\0", stream.read(8)):
                raise InvalidArgument("it is a GGUF file; convert it to .safetensors")
    with progress(f"reading {path.name}"):
        raw = path.read_bytes().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\0" in raw:  # Such a file can be valid UTF-8, and would load as nonsense.
            line = raw.count(b"\n", 0, raw.index(b"\0")) + 1
            raise InvalidArgument(f"line {line} has a NUL, so it is UTF-16 or binary; {_ADVICE}")
        try:
            lines = raw.decode("utf-8-sig").split("\n")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidArgument(
                f"line {line} has the byte {error.object[error.start]:#04x}, which is not UTF-8 "
                f"but may be UTF-16 or Windows-1252; {_ADVICE}"
            ) from error
        if not lines[-1]:
            lines.pop()
        return np.array(lines, dtype=object)


def write(path: Path, array: Array) -> None:
    lines = array.tolist() if array.ndim == 1 and array.dtype == object else None
    if lines is None or (lines and not isinstance(lines[0], str)):
        raise InvalidArgument("text holds only a string tensor of one dimension; save to .npy")
    for index, line in enumerate(lines):
        if found := _NOT_IN_A_LINE.search(line):
            raise InvalidArgument(
                f"element {index} has {found[0]!r}, which a line cannot hold; save to .npy"
            )
    # Readers drop one byte order mark, so an element that starts with one needs another before it.
    encoding = "utf-8-sig" if lines and lines[0].startswith("\ufeff") else "utf-8"
    with progress(f"writing {path.name}"), path.open("w", encoding=encoding, newline="") as stream:
        stream.writelines(f"{line}\n" for line in lines)
