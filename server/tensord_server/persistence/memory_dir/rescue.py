"""Writes a memory folder anew from the descriptors of its files, after those have been removed."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from tensord.errors import InvalidArgument
from tensord_server.memory.host import punch_file
from tensord_server.memory.ranges import Range
from tensord_server.persistence.memory_dir.folder import (
    CPU,
    JOURNAL,
    NEW_JOURNAL,
    PINS,
    REVISIONS,
    Folder,
)

STEP_BYTES = 32 << 20  # Of `cpu`, whose old pages go as soon as they are copied.


def missing(files: Mapping[Path, int]) -> list[Path]:
    """Returns the paths that no longer lead to their open files."""
    return [path for path, fd in files.items() if not _leads_to(path, fd)]


def prepare(folder: Folder, files: Mapping[Path, int]) -> None:
    """Makes and locks the directories again where they have gone, or raises why it cannot."""
    if not _leads_to(folder.path, folder.fd):
        with closing(Folder(folder.path, create=True)) as new:
            if new.has(JOURNAL):
                raise InvalidArgument(f"another server has written {folder.path} meanwhile")
            folder.fd, new.fd = new.fd, folder.fd
    for path in missing(files):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise InvalidArgument(f"this user cannot write to {path.parent}")


def write_anew(folder: Folder, files: Mapping[Path, int], pinned: Sequence[Range]) -> None:
    """Copies the files of a server that has stopped. Its clients keep the old `pinned` pages.

    The journal comes last, so a folder that is left half written is refused and not misread.
    """
    (journal := folder.path / JOURNAL).unlink(missing_ok=True)
    for path, source in sorted(files.items(), key=lambda item: item[0] == journal):
        if path.parent != folder.path and _leads_to(path, source):
            continue  # The disk place's file, which no client maps.
        path.unlink(missing_ok=True)
        if path.name not in (PINS, REVISIONS):  # No client has the new memory yet.
            with open(folder.open(NEW_JOURNAL if path == journal else path), "wb") as target:
                _copy(source, target.fileno(), pinned if path.name == CPU else None)
    (folder.path / NEW_JOURNAL).replace(journal)


def _copy(source: int, target: int, pinned: Sequence[Range] | None) -> None:
    os.ftruncate(target, os.fstat(source).st_size)
    for start, end in _steps(source):
        at = os.lseek(target, start, os.SEEK_SET)
        while at < end:
            at += os.sendfile(target, source, at, end - at)
        for low, high in () if pinned is None else [*pinned, (end, end)]:
            if start < (until := min(low, end)):
                with suppress(OSError):
                    punch_file(source, start, until - start)
            start = max(start, high)


def _steps(fd: int) -> Iterator[Range]:
    """Yields the parts of a sparse file that have data, a step at most each."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = min(os.lseek(fd, start, os.SEEK_HOLE), start + STEP_BYTES)
        yield start, end


def _leads_to(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False
