"""Makes a write in place all or nothing across a crash, by logging how to do it again.

Every such write ends as one assignment from memory that it does not touch, or as a swap of blocks.
Either is safe to repeat. Its operands lie in the places already, so the log has only addresses.
"""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensord._common.dtypes import Array
from tensord_server.crash_points import reach
from tensord_server.memory.files import FileBacking
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool, Scope
from tensord_server.ops.writes import Assignment, Prepared
from tensord_server.persistence.memory_dir.cells import CHECKSUM_BYTES, Cells
from tensord_server.persistence.memory_dir.folder import WRITES, Folder
from tensord_server.persistence.memory_dir.locations import LASTING, Location

CELL_BYTES = 4096
_AT_ONCE = 16
_INLINE_BYTES = 256  # Of an operand that is on the heap, as a scalar is.


class Writes:
    def __init__(self, folder: Folder, pool: Pool, unfinished: list[int]) -> None:
        self._pool = pool
        self._backings = {
            name: backing
            for name, place in pool.places.items()
            if isinstance(backing := place.allocator.backing, FileBacking)
        }
        folder.reserve(folder.file(WRITES), _AT_ONCE * CELL_BYTES)
        self._cells = Cells(folder, WRITES, CELL_BYTES, unfinished, [])
        self._turns = threading.BoundedSemaphore(_AT_ONCE)
        self._pending: dict[Holder, tuple[int, dict[str, Any]]] = {}

    @contextmanager
    def logged(self, scope: Scope, holder: Holder, prepared: Prepared) -> Iterator[None]:
        """Makes a write survive whole.

        The block commits it, which calls `log`, and then does it.
        """
        if isinstance(prepared, Holder):
            what: dict[str, Any] = {"swap": Location.of(prepared)}
        elif isinstance(prepared, Assignment) and holder.block.backing.is_lasting:
            rows = None if prepared.rows is None else np.asarray(prepared.rows, np.int64)
            arrays = prepared.target(), prepared.source, rows
            what = {"assign": [self._describe(scope, holder.place, array) for array in arrays]}
        else:
            yield
            return
        with self._turns:
            (cell,) = self._cells.take(1)
            self._pending[holder] = cell, what
            try:
                yield
                reach("write.applied")
            finally:
                del self._pending[holder]
                self._cells.erase([cell])

    def log(self, holder: Holder) -> None:
        """Writes down a holder's pending write, which from here on happens come what may."""
        if (pending := self._pending.get(holder)) is not None:
            cell, what = pending
            text = json.dumps({"slot": holder.slot, "revision": holder.revision, **what})
            self._cells.write(cell, text.encode().ljust(CELL_BYTES - CHECKSUM_BYTES))
            reach("write.logged")

    def redo(self, what: dict[str, Any]) -> None:
        if "assign" in what:
            target, source, rows = map(self._array, what["assign"])
            assert target is not None
            target[... if rows is None else rows.view(np.int64)] = source

    def forget(self, cells: list[int]) -> None:
        self._cells.erase(cells)

    def _describe(self, scope: Scope, place: str, array: Array | None) -> Any:
        """Says where an operand lies. One on the heap is spelled out, or copied to the place."""
        if array is None:
            return None
        form = array.shape, array.itemsize
        for name, backing in self._backings.items():
            if (offset := backing.offset_of(array)) is not None:
                return name, offset, array.strides, *form
        compact = np.asarray(array[(*(slice(None if step else 1) for step in array.strides), ...)])
        if compact.nbytes <= _INLINE_BYTES:
            copy = compact.copy()
            return None, copy.tobytes().hex(), np.broadcast_to(copy, array.shape).strides, *form
        memory = scope.allocate(place if place in LASTING else "cpu", compact.nbytes).view()
        (copy := memory.view(compact.dtype).reshape(compact.shape))[...] = compact
        return self._describe(scope, place, np.broadcast_to(copy, array.shape))

    def _array(self, described: Any) -> Array | None:
        if described is None:
            return None
        place, where, strides, shape, itemsize = described
        if not math.prod(shape):
            return np.empty(shape, f"V{itemsize}")
        if place is None:
            return np.ndarray(shape, f"V{itemsize}", bytes.fromhex(where), 0, strides)
        memory = self._backings[place].view(0, self._backings[place].span_bytes)
        return np.ndarray(shape, f"V{itemsize}", memory, where, strides)
