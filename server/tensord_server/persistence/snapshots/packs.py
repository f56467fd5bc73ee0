"""Packs: numbered files of holders' bytes, end to end. A pack never changes once it is written."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BufferedReader
from typing import BinaryIO, NamedTuple

from tensord._common.dtypes import Array
from tensord_server.persistence.snapshots.folder import Folder, create, remove, sync, unreadable

PACK_BYTES = 64 << 20  # A larger holder has a pack to itself.
SMALL_PACK_BYTES = 1 << 20
MAX_SMALL_PACKS = 16  # Frequent snapshots of small changes leave one each.
_CHUNK_BYTES = 1 << 20  # Still in the cache when it is written, after its checksum.
_MAX_UNSYNCED_PACKS = 16  # Each keeps a descriptor. Syncing later lets pins end sooner.


class Extent(NamedTuple):
    """Where a holder's bytes lie, and the state in which it was read."""

    pack: int  # 0 if it has no bytes.
    offset: int
    nbytes: int
    checksum: int
    place: str
    revision: int
    was_mapped: bool = False  # Then it may have changed since, at the same revision.


def wasteful(sizes: Mapping[int, int], live: Iterable[Extent]) -> set[int]:
    """Returns the packs to write anew: the half dead, and too many small ones."""
    used: Counter[int] = Counter()
    for extent in live:
        used[extent.pack] += extent.nbytes
    sparse = {pack for pack, size in sizes.items() if 0 < 2 * used[pack] < size}
    small = {pack for pack, size in sizes.items() if used[pack] and size < SMALL_PACK_BYTES}
    return sparse | small if len(small) >= MAX_SMALL_PACKS else sparse


class PackWriter:
    """The new packs of one snapshot. It ends with `finish`, or with `discard`."""

    def __init__(self, folder: Folder, after: int) -> None:
        self.sizes: dict[int, int] = {}
        self._folder = folder
        self._number = after
        self._open: list[BinaryIO] = []

    def append(self, arrays: Iterable[Array], nbytes: int, *, copy: bool) -> tuple[int, int, int]:
        """Returns the pack, the offset and the checksum. `copy` is for bytes that may change."""
        if not nbytes:
            return 0, 0, 0
        if not self._open or self.sizes[self._number] + nbytes > PACK_BYTES:
            self._begin_pack()
        offset, checksum = self.sizes[self._number], 0
        for array in arrays:
            for start in range(0, len(array), _CHUNK_BYTES):
                chunk = array[start : start + _CHUNK_BYTES]
                data = (chunk.copy() if copy else chunk).data
                checksum = zlib.crc32(data, checksum)
                self._open[-1].write(data)
        self.sizes[self._number] += nbytes
        return self._number, offset, checksum

    def finish(self) -> None:
        for file in self._open:
            sync(file)
            file.close()
        self._open.clear()

    def discard(self) -> None:
        for file in self._open:
            with suppress(OSError):  # It closes even if its buffer finds no room.
                file.close()
        remove(map(self._folder.pack, self.sizes))

    def _begin_pack(self) -> None:
        if len(self._open) >= _MAX_UNSYNCED_PACKS:
            self.finish()
        self._number += 1
        self._open.append(create(self._folder.pack(self._number)))
        self.sizes[self._number] = 0


class PackReader:
    """Reads extents and checks them, with one file open at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._number = 0
        self._file: BufferedReader | None = None

    def check_sizes(self, sizes: Mapping[int, int]) -> None:
        for number, nbytes in sizes.items():
            path = self._folder.pack(number)
            try:
                found = path.stat().st_size
            except FileNotFoundError:
                raise unreadable(path, "it is missing") from None
            except OSError as error:
                raise unreadable(path, str(error.strerror)) from None
            if found != nbytes:
                state = "truncated" if found < nbytes else "damaged"
                raise unreadable(path, f"it is {state}, with {found} bytes instead of {nbytes}")

    def read(self, extent: Extent, arrays: Iterable[Array]) -> None:
        if not extent.nbytes:
            return
        checksum = 0
        try:
            if self._file is None or extent.pack != self._number:
                self.close()
                self._file, self._number = self._folder.pack(extent.pack).open("rb"), extent.pack
            self._file.seek(extent.offset)
            for array in arrays:
                for start in range(0, len(array), _CHUNK_BYTES):
                    data = array[start : start + _CHUNK_BYTES].data
                    count = self._file.readinto(data)
                    checksum = zlib.crc32(data[:count], checksum)
        except OSError as error:
            raise unreadable(self._folder.pack(extent.pack), str(error.strerror)) from None
        if checksum != extent.checksum:
            raise unreadable(
                self._folder.pack(extent.pack),
                f"it is damaged: the {extent.nbytes} bytes at {extent.offset} fail their checksum",
            )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
