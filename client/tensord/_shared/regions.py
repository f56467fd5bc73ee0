"""A server's shared memory as this process maps it: only what is used, and once for all sessions.

A place's address range is many times its capacity, and may be larger than a process can map. So it
is mapped in windows. They are kept for the next call, since page tables are dear.
"""

import heapq
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensord._common.dtypes import Array
from tensord._common.mapping import Mapping, make_private, map_file

Extent = tuple[int, int]

_MIN_WINDOW_BYTES = 256 << 20
_MAX_WINDOWS = 4096  # Of a range. A process may have some 65,000 mappings in all.

_regions: "weakref.WeakValueDictionary[tuple[int, ...], Region]" = weakref.WeakValueDictionary()
_filling = weakref.WeakKeyDictionary[mmap.mmap, tuple["Region", int, int, int]]()


class Region:
    """The address range of one place. A method that maps raises OSError if it is refused."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        self._nbytes = nbytes
        self._step = max(_MIN_WINDOW_BYTES, 1 << (nbytes // _MAX_WINDOWS).bit_length())
        self._windows: dict[tuple[int, str], tuple[int, Mapping]] = {}  # Each with its end.
        weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def adopt(descriptor: int, nbytes: int) -> "Region":
        """Takes the descriptor over. It is closed at once if the process has that file already."""
        import fcntl

        file = os.fstat(descriptor)
        key = file.st_dev, file.st_ino, fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        return _regions.setdefault((*key, nbytes), Region(descriptor, nbytes))

    def shared(self, low: int, high: int, access: str) -> Mapping:
        """A mapping that has these bytes, to "read" or to "write"."""
        start = low - low % self._step
        end, window = self._windows.get((start, access), (0, None))
        if window is None or end < high:
            end = min(high + -high % self._step, self._nbytes)
            try:
                window = map_file(self.descriptor, start, end, access)
            except OSError:  # Do without the windows that no array uses, and take the least.
                self._windows = {}
                return map_file(self.descriptor, low, high, access)
            self._windows[start, access] = end, window
        return window

    def private(self, extents: Sequence[Extent]) -> list[Mapping]:
        """Maps each extent so that writes to it stay in this process.

        Neighbours share one. Extents that overlap do not, so no value sees another's writes.
        """
        runs: list[list[int]] = []  # Each has its end, its start and the positions of its extents.
        open_runs: list[list[int]] = []  # A heap.
        for position in sorted(range(len(extents)), key=extents.__getitem__):
            low, high = extents[position]
            while open_runs and low - open_runs[0][0] >= self._step:
                heapq.heappop(open_runs)
            if open_runs and open_runs[0][0] <= low:
                run = heapq.heappop(open_runs)
            else:
                runs.append(run := [high, low])
            run[0] = high
            run.append(position)
            heapq.heappush(open_runs, run)
        mappings: dict[int, Mapping] = {}
        for end, start, *positions in runs:
            mapping = map_file(self.descriptor, start, end, "private")
            mappings.update(dict.fromkeys(positions, mapping))
        return [mappings[position] for position in range(len(extents))]

    def filling(self, low: int, high: int) -> Mapping:
        """A mapping of its own to write through, until `stop_filling`."""
        mapping = map_file(self.descriptor, low, high, "write")
        _filling[mapping.buffer] = self, low, high, mapping.shift
        return mapping

    def read(self, low: int, high: int) -> Array:
        """A copy, made with no mapping."""
        copy = np.empty(high - low, np.uint8)
        done = 0
        while done < len(copy):
            done += os.preadv(self.descriptor, [copy[done:].data], low + done)
        return copy

    def write(self, offset: int, piece: Array) -> None:
        """Stores a flat uint8 array, with no mapping."""
        done = 0
        while done < len(piece):
            done += os.pwrite(self.descriptor, piece[done:].data, offset + done)


def stop_filling(buffer: mmap.mmap) -> None:
    """Later writes stay in this process. Views of the memory, such as torch's, stay valid."""
    if (found := _filling.get(buffer)) is not None:
        region, low, high, shift = found
        make_private(Mapping(buffer, shift), region.descriptor, low, high)
        del _filling[buffer]


def _stop_all_filling() -> None:
    """Makes a forked child's writable mappings private, as no draft would wait for it."""
    for buffer in list(_filling):
        stop_filling(buffer)


os.register_at_fork(after_in_child=_stop_all_filling)


def discard_writes(mapping: Mapping, extent: Extent) -> None:
    """Frees the pages of a private mapping that lie wholly in the extent."""
    low, high = (edge + mapping.shift for edge in extent)
    low, high = low + -low % mmap.PAGESIZE, high - high % mmap.PAGESIZE
    if low < high:
        with suppress(OSError):  # As for pages that the user has locked. It only saves memory.
            mapping.buffer.madvise(mmap.MADV_DONTNEED, low, high - low)
