"""Gives a memory folder up for good."""

import os
from contextlib import closing, suppress
from pathlib import Path

from tensord.errors import InvalidArgument
from tensord_server.memory.host import punch_file
from tensord_server.persistence.memory_dir.folder import (
    CPU,
    FILES,
    JOURNAL,
    NEW_JOURNAL,
    PINS,
    Folder,
)
from tensord_server.persistence.memory_dir.journal import replay
from tensord_server.persistence.memory_dir.pins import is_locked, listed_pins
from tensord_server.persistence.memory_dir.survey import whole_pages


def free(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Returns the bytes that are freed now, and those that clients keep for their arrays."""
    with closing(Folder(path, create=False)) as folder:
        own = [folder.path / name for name in (JOURNAL, NEW_JOURNAL, *FILES) if folder.has(name)]
        with suppress(InvalidArgument):  # A damaged journal is a reason to be here.
            if (disk := replay(folder)[2].disk) and _same_owner(disk, folder.path / JOURNAL):
                own.append(Path(disk))
        if not own:
            raise InvalidArgument(f"{folder.path} is no memory folder, or has been freed already")
        before, kept = sum(_held(folder, file) for file in own), 0
        runs, is_mapped = _pinned(folder), is_locked(folder, None)
        for file in own:
            if file.name == CPU and runs is not None:  # Its readers would keep all of it.
                edges = [0, *(edge for run in runs for edge in run), folder.size(CPU)]
                for start, end in zip(edges[::2], edges[1::2], strict=True):
                    if start < end:
                        punch_file(folder.file(CPU), start, end - start)
            if file.name == CPU and is_mapped:
                kept = _held(folder, file)
            file.unlink()
        with suppress(OSError):  # It may be a mount point, or have other files.
            for left in ("socket", "socket.lock"):
                (folder.path / left).unlink(missing_ok=True)
            folder.path.rmdir()
    return before - kept, kept


def _same_owner(first: str, second: Path) -> bool:
    return os.path.lexists(first) and os.lstat(first).st_uid == second.stat().st_uid


def _held(folder: Folder, file: Path) -> int:
    return os.fstat(folder.file(file)).st_blocks * 512


def _pinned(folder: Folder) -> list[tuple[int, int]] | None:
    """Returns the runs of pages that live clients use, in order. None if that cannot be known."""
    try:
        pins = listed_pins(folder).values()
    except InvalidArgument:
        return None
    if not folder.has(PINS):
        return None
    alive = {lock for lock in {pin.lock for pin in pins} if is_locked(folder, lock)}
    return whole_pages((p.offset, p.offset + p.size) for p in pins if p.lock in alive)
