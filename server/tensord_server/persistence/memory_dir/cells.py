"""A file of cells of one size, each with a checksum, and each changed whole or not at all.

That holds because a cell lies within one page, and the kernel does not stop a write within a page
when the process is killed. Cells count from 1, and one of zeros is free.
"""

import os
import threading
import zlib
from collections.abc import Collection, Sequence

from tensord_server.persistence.memory_dir.folder import Folder

CHECKSUM_BYTES = 4
_GROWTH_BYTES = 64 << 10


class Table:
    """Such a file as a server finds it."""

    def __init__(self, folder: Folder, name: str, cell_bytes: int) -> None:
        self._folder, self._name, self._size = folder, name, cell_bytes
        self._data = folder.read(name)

    def __getitem__(self, number: int) -> bytes:
        """Returns the content of a cell that must be in use."""
        size = self._size
        cell = self._data[(number - 1) * size : number * size] if number > 0 else b""
        if len(cell) < size:
            raise self._folder.refusal(self._name, f"it is missing or truncated at cell {number}")
        if _sealed(payload := cell[CHECKSUM_BYTES:]) != cell:
            raise self._folder.refusal(
                self._name, f"it is damaged: cell {number} fails its checksum"
            )
        return payload

    def in_use(self) -> dict[int, bytes]:
        size, data = self._size, self._data
        free, starts = bytes(size), enumerate(range(0, len(data), size), 1)
        return {number: self[number] for number, at in starts if data[at : at + size] != free}


class Cells:
    """Such a file as a server changes it."""

    def __init__(
        self, folder: Folder, name: str, cell_bytes: int, used: Collection[int], free: list[int]
    ) -> None:
        """Others may append to `free` at any time."""
        self.lock = threading.RLock()
        self._folder, self._fd, self._size = folder, folder.file(name), cell_bytes
        self._count = folder.size(name) // cell_bytes
        self._free = free
        free += (number for number in range(self._count, 0, -1) if number not in used)

    def take(self, count: int) -> list[int]:
        """Returns the numbers of free cells. It raises OutOfMemory if the file cannot grow."""
        with self.lock:
            if (lacking := count - len(self._free)) > 0:
                total = self._count + max(lacking, _GROWTH_BYTES // self._size)
                self._folder.reserve(self._fd, total * self._size)
                self._free.extend(range(total, self._count, -1))
                self._count = total
            return [self._free.pop() for _ in range(count)]

    def add(self, payload: bytes) -> int:
        """Takes a cell and writes it, with the lock held."""
        number = self._free.pop() if self._free else self.take(1)[0]
        os.pwrite(self._fd, _sealed(payload), (number - 1) * self._size)
        return number

    def write(self, number: int, payload: bytes) -> None:
        os.pwrite(self._fd, _sealed(payload), (number - 1) * self._size)

    def write_all(self, numbers: Sequence[int], payloads: Sequence[bytes]) -> None:
        self._put(numbers, list(map(_sealed, payloads)))

    def erase(self, numbers: Sequence[int]) -> None:
        """Zeroes and frees some cells."""
        self._put(numbers, [bytes(self._size)] * len(numbers))
        self._free.extend(reversed(numbers))

    def _put(self, numbers: Sequence[int], cells: Sequence[bytes]) -> None:
        start = 0
        for end in range(1, len(numbers) + 1):  # Neighbours go in one call.
            if end == len(numbers) or numbers[end] != numbers[end - 1] + 1:
                os.pwrite(self._fd, b"".join(cells[start:end]), (numbers[start] - 1) * self._size)
                start = end


def _sealed(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(CHECKSUM_BYTES, "little") + payload
