"""The pins of local clients, listed where the next server finds them before any client has them.

That server must also learn when such a client has gone. So each session gets a descriptor of its
own for a file that it maps anyway, with a lock on one byte. A mapping keeps the lock, in a forked
child too, and it ends with the last array or with the process.
"""

import fcntl
import os
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensord_server.crash_points import reach
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Pin
from tensord_server.persistence.memory_dir.cells import CHECKSUM_BYTES, Cells, Table
from tensord_server.persistence.memory_dir.folder import CPU, PINS, REVISIONS, Folder

_CELL = struct.Struct("<16sQQQQIII")
_CELL_BYTES = _CELL.size + CHECKSUM_BYTES
_FLOCK = struct.Struct("hhqqi4x")
CALLS = 1 << 32  # A call's number is kept modulo this.


class Client(NamedTuple):
    session: bytes
    lock: int  # The byte that it keeps locked. A fork has its parent's.
    pid: int


class Listed(NamedTuple):
    session: bytes
    lock: int
    number: int  # The client's for the pin. 0 for memory that it is filling.
    offset: int
    size: int
    call: int
    pid: int
    is_mutable: int


def listed_pins(folder: Folder) -> dict[int, Listed]:
    """Returns the pins that a folder lists, by cell."""
    cells = Table(folder, PINS, _CELL_BYTES).in_use()
    return {number: Listed._make(_CELL.unpack(cell)) for number, cell in cells.items()}


def is_locked(folder: Folder, lock: int | None) -> bool:
    """Says whether the client with that lock lives, or with None any client."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, lock or 0, lock is not None, 0)
    files = (folder.file(name) for name in (REVISIONS, CPU) if folder.has(name))
    answers = (fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked) for fd in files)
    return any(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK for answer in answers)


def locked_copy(fd: int, lock: int) -> int:
    """Opens the file again, with a lock that lasts for as long as it is open or mapped."""
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    try:
        fcntl.fcntl(own, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, lock, 1, 0))
    except BaseException:
        os.close(own)
        raise
    return own


class Pins:
    def __init__(self, folder: Folder, used: Collection[int]) -> None:
        self._folder = folder
        self._cells = Cells(folder, PINS, _CELL_BYTES, used, [])

    def is_alive(self, lock: int) -> bool:
        return is_locked(self._folder, lock)

    def list_pins(self, client: Client, call: int, numbered: Sequence[tuple[int, Pin]]) -> None:
        """Writes down the pins that are on lasting memory, or raises OutOfMemory."""
        kept = [(number, pin) for number, pin in numbered if pin.block.backing.fd is not None]
        rows = [
            (n, p.block.offset, p.block.size, p.call or call, p.mapped is not None) for n, p in kept
        ]
        for (_, pin), cell in zip(kept, self._list(client, rows), strict=True):
            pin.cell = cell
        reach("pin.recorded")

    def list_reservation(self, client: Client, call: int, blocks: Iterable[Block]) -> list[int]:
        """Returns the cells, to `erase`. It may raise OutOfMemory."""
        runs: list[list[int]] = []
        for block in blocks:
            if block.backing.fd is None:
                continue
            if runs and sum(runs[-1]) == block.offset:
                runs[-1][1] += block.size
            else:
                runs.append([block.offset, block.size])
        return self._list(client, [(0, offset, size, call, False) for offset, size in runs])

    def erase(self, cells: Sequence[int]) -> None:
        if cells:
            self._cells.erase(cells)
            reach("pin.ended")

    def _list(self, client: Client, rows: Sequence[tuple[int, int, int, int, bool]]) -> list[int]:
        session, lock, pid = client
        cells = self._cells.take(len(rows))
        payloads = [
            _CELL.pack(session, lock, number, offset, size, call % CALLS, pid, is_mutable)
            for number, offset, size, call, is_mutable in rows
        ]
        self._cells.write_all(cells, payloads)
        return cells
