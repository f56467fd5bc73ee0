"""Where each holder lies. The journal names a holder by its cell, so a move needs no record."""

import struct
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tensord._common.places import gpu_ordinal
from tensord_server.crash_points import reach
from tensord_server.memory.holders import Holder, Ledger
from tensord_server.persistence.memory_dir.cells import CHECKSUM_BYTES, Cells
from tensord_server.persistence.memory_dir.folder import HOLDERS, Folder

LASTING = ("cpu", "disk")
ELSEWHERE = 0xFFFF  # On a place that ends with its server.

_CELL = struct.Struct("<QQQHH")
CELL_BYTES = _CELL.size + CHECKSUM_BYTES
_HOMES = (*LASTING, "gpu_pinned")  # The GPUs follow.
_CODES = {name: code for code, name in enumerate(LASTING)}


class Location(NamedTuple):
    offset: int
    nbytes: int
    revision: int  # Of its last write in place.
    lies_on: int  # A position in LASTING, or ELSEWHERE.
    home: int

    @staticmethod
    def of(holder: Holder) -> "Location":
        return Location.unpack(_packed(holder))

    @staticmethod
    def unpack(payload: bytes) -> "Location":
        return Location._make(_CELL.unpack(payload))

    @property
    def place(self) -> str:
        return _HOMES[self.home] if self.home < len(_HOMES) else f"gpu:{self.home - len(_HOMES)}"


class Locations:
    def __init__(self, folder: Folder, ledger: Ledger, used: Collection[int]) -> None:
        self._cells = Cells(folder, HOLDERS, CELL_BYTES, used, ledger.free_slots)

    def number(self, holders: Iterable[Holder | None]) -> list[int]:
        """Returns the slot of each of a few live holders, or 0 for none, or raises OutOfMemory."""
        with self._cells.lock:  # So a move comes wholly before, or finds the slot.
            new = [holder for holder in holders if holder is not None and not holder.slot]
            if len(new) == 1:  # As for every feed.
                new[0].slot = self._cells.add(_packed(new[0]))
                reach("commit.located")
            elif new := list(dict.fromkeys(new)):
                slots = self._cells.take(len(new))
                self._cells.write_all(slots, list(map(_packed, new)))
                for holder, slot in zip(new, slots, strict=True):
                    holder.slot = slot
                reach("commit.located")
        return [holder.slot if holder else 0 for holder in holders]

    def update(self, holder: Holder) -> None:
        with self._cells.lock:
            if holder.slot:
                self._cells.write(holder.slot, _packed(holder))

    def put(self, slot: int, location: Location) -> None:
        self._cells.write(slot, _CELL.pack(*location))


def _packed(holder: Holder) -> bytes:
    block, home = holder.block, holder.place
    code = _HOMES.index(home) if home in _HOMES else len(_HOMES) + (gpu_ordinal(home) or 0)
    lies_on = _CODES.get(block.allocator.place, ELSEWHERE)
    return _CELL.pack(block.offset, holder.nbytes, holder.revision, lies_on, code)
