"""What the formats share: mapped reading, replacing a file whole, and naming it in errors."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from tensord import InvalidArgument, TensordError
from tensord._common.chunks import pieces
from tensord._common.dtypes import Array
from tensord_server.cli.progress import Advance, is_shown, progress


@dataclass
class Contents:
    """A file's tensors by key, and its metadata."""

    tensors: dict[str, Array] = field(default_factory=dict)
    attrs: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.tensors.values()))


def _nbytes(array: Array) -> int:
    if array.dtype != object:
        return array.nbytes
    return sum(len(item.encode() if isinstance(item, str) else item) for item in array.flat)


def map_file(path: Path) -> Array:
    """The file's bytes, which stay in the page cache and out of the heap."""
    return np.asarray(np.memmap(path, np.uint8, "r"))


def read_ahead(label: str, *mapped: Array) -> None:
    """Brings mapped arrays in from the disk behind a bar: the call that stores them shows none."""
    if is_shown():
        mapped = tuple(array for array in mapped if isinstance(array, np.ndarray))
        with progress(f"reading {label}", sum(array.nbytes for array in mapped)) as advance:
            for array in mapped:
                for piece in pieces(array):
                    piece[:: mmap.PAGESIZE].max()
                    advance(len(piece))


def write_elements(stream: IO[bytes], array: Array, advance: Advance) -> None:
    for piece in pieces(array):
        stream.write(piece.data)
        advance(len(piece))


@contextmanager
def explaining(context: str) -> Iterator[None]:
    """Puts the context in front of a refusal or a file system error."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{context}: {error}") from error
    except TensordError:  # Some of them are OSErrors too.
        raise
    except OSError as error:
        raise InvalidArgument(f"{context}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path, *, folder: bool) -> Iterator[Path]:
    """Gives a path to write to, and renames it to `path` once all of it is on the disk."""
    with explaining(f"cannot save to {path}"):
        path = Path(os.path.abspath(path))
        if path.exists() and path.is_dir() != folder:
            raise InvalidArgument(f"it is a {'file' if folder else 'folder'}; choose another name")
        if path.is_dir() and any(path.iterdir()):
            raise InvalidArgument("the folder is not empty; name a new one, or a file in it")
        with tempfile.TemporaryDirectory(prefix=".tensord-", dir=path.parent) as scratch:
            new = Path(scratch, path.name)
            yield new
            for written in filter(Path.is_file, new.rglob("*")) if folder else [new]:
                with written.open("rb") as stream:
                    os.fsync(stream.fileno())
            if path.exists():
                shutil.copymode(path, new)
            new.replace(path)
