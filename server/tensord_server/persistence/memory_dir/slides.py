"""Keeps a block whole across a crash while it slides down over its own bytes.

Each place has a cell that says how far its one slide has come. A piece that overlaps its own
source goes by way of a buffer in the same file, since half of such a copy could not be redone.
"""

import os
import struct
import zlib
from typing import NamedTuple

from tensord._common.mapping import HUGE_PAGE_BYTES
from tensord_server.crash_points import reach
from tensord_server.memory.backing import Backing
from tensord_server.persistence.memory_dir.folder import SLIDES, Folder

_CELL = struct.Struct("<6Q")
_CELL_BYTES, _BUFFERS_AT = 64, 4096


class Slide(NamedTuple):
    source: int
    target: int
    size: int
    done: int  # These bytes are at the target, and the rest at the source...
    bounced: int = 0  # ...but for the next so many, which are in the buffer.
    is_far: int = 0  # 1 if other blocks lie between the two. The target then starts a page.

    def pack(self) -> bytes:
        return (packed := _CELL.pack(*self)) + zlib.crc32(packed).to_bytes(4, "little")


def unfinished(folder: Folder, place: int) -> Slide | None:
    """Returns the slide that was under way on the place at that position in LASTING."""
    cell = (
        os.pread(folder.file(SLIDES), _CELL_BYTES, place * _CELL_BYTES)
        if folder.has(SLIDES)
        else b""
    )
    if not any(cell):
        return None
    slide = Slide._make(_CELL.unpack_from(cell.ljust(_CELL_BYTES, b"\0")))
    if not cell.startswith(slide.pack()) or folder.size(SLIDES) < _end_of_buffer(place):
        raise folder.refusal(SLIDES, "it is damaged or truncated")
    return slide


def _end_of_buffer(place: int) -> int:
    return _BUFFERS_AT + (place + 1) * HUGE_PAGE_BYTES


class Slider:
    """Slides one place's blocks in steps that a later server can finish."""

    def __init__(self, folder: Folder, place: int, backing: Backing) -> None:
        self._fd, self._backing = folder.file(SLIDES), backing
        self._cell_at = place * _CELL_BYTES
        self._buffer_at = _end_of_buffer(place) - HUGE_PAGE_BYTES
        folder.reserve(self._fd, _end_of_buffer(place))

    def step(self, slide: Slide, nbytes: int) -> None:
        """Moves the next piece, which lies within one page of the target."""
        backing, (source, target, _, done, bounced, _) = self._backing, slide
        if not (done or bounced):
            self._note(slide)
            reach("slide.begun")
        if abs(source - target) >= nbytes:
            backing.copy(target + done, source + done, nbytes)
        else:
            if not bounced:
                os.pwrite(self._fd, backing.view(source + done, nbytes).data, self._buffer_at)
                self._note(slide._replace(bounced=nbytes))
                reach("slide.bounced")
            os.preadv(self._fd, [backing.view(target + done, nbytes).data], self._buffer_at)
        self._note(slide._replace(done=done + nbytes, bounced=0))
        reach("slide.stepped")

    def finish(self, slide: Slide) -> None:
        """Finishes a slide that an earlier server left, with no more memory than that one had."""
        backing, page = self._backing, self._backing.page_bytes
        source, target, size, done, _, is_far = slide
        while done < size:
            start = target + done
            first, behind = start - start % page, (source + done) // page * page
            if (vacated := source + -source % page if is_far else first + page) < behind:
                backing.decommit(vacated, behind - vacated)
            if is_far or (first == start and start + page <= behind):  # Others have bytes already.
                backing.commit(first, page)
            self.step(slide, nbytes := min(first + page - start, size - done))
            slide = slide._replace(done=(done := done + nbytes), bounced=0)

    def end(self) -> None:
        os.pwrite(self._fd, bytes(_CELL_BYTES), self._cell_at)

    def _note(self, slide: Slide) -> None:
        os.pwrite(self._fd, slide.pack(), self._cell_at)
