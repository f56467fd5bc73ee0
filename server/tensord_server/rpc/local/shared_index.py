"""The server's side of `tensord._common.index_layout`: a cache of names that it alone can write.

A small value is listed when it is fed, if a cell is free. Any other is listed when a local client
has asked for it, in place of another if need be.
"""

import itertools
import os
import threading
import zlib
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from tensord._common.index_layout import (
    BUCKETS,
    CELL_BYTES,
    CELLS,
    CELLS_AT,
    EPOCH,
    HEAD,
    INDEX_BYTES,
    WAYS,
)
from tensord.limits import INLINE_BYTES
from tensord.v1.tensor_pb2 import TensorInfo
from tensord_server.catalog import Change, Entry
from tensord_server.catalog.leaves import LEAF_NAMES
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.holders import Holder
from tensord_server.memory.host import punch_file
from tensord_server.rpc.local.sealed import SealedMemory
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import StringTensor, Tensor
from tensord_server.untracked import untrack

_MAX_ALIASES = 8  # Each write to a holder rewrites the cells of all its names.
# Between so many leaves, a commit looks at the removed names or at the listed, whichever are fewer.
_FEW_LEAVES, _MAX_LEAVES = 32, 256
_MAX_WITHDRAWN = 8192  # Past so many, a commit empties the whole index.
_KNOWN_FORMS = 1024


@dataclass(slots=True, eq=False)
class _Listing:
    name: str
    entry: Entry
    holder: Holder
    cell: int


class SharedIndex:
    """Keeps the index current. Its lock comes after the catalog's and the ledger's."""

    def __init__(self, store: Store, allocator: Allocator) -> None:
        """Makes an index for the tensors that lie at home in that allocator's place."""
        self._memory = SealedMemory("index", INDEX_BYTES)
        self.fd, memory = self._memory.fd, self._memory.bytes
        self.allocator = allocator
        self.has_readers = False  # Until then, feeds are spared the work.
        self._store = store
        self._bytes, self._stamps = memory.data, memory[:CELLS_AT].data.cast("Q")
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._by_name: dict[str, _Listing] = {}
        self._by_cell: dict[int, _Listing] = {}
        self._by_holder: dict[Holder, tuple[_Listing, ...]] = store.pool.ledger.watched
        self._forms: dict[Hashable, bytes] = {}
        store.pool.ledger.watcher = self
        store.catalog.follow(self._on_change)
        store.index = self

    def close(self) -> None:
        self._store.index = None
        self._store.catalog.unfollow(self._on_change)
        with self._lock:
            self._clear()
        self._memory.close()

    @property
    def nbytes(self) -> int:
        """The index's memory, by the kernel's count."""
        return os.fstat(self.fd).st_blocks * 512

    def release(self) -> None:
        """Empties the index and gives back its pages. A name is listed again when it is read."""
        with self._lock, suppress(OSError):
            self._clear()
            punch_file(self._memory.writable, 0, 8 * BUCKETS)
            punch_file(self._memory.writable, CELLS_AT, INDEX_BYTES - CELLS_AT)

    @property
    def epoch(self) -> int:
        return self._stamps[EPOCH]

    def raise_epoch(self) -> None:
        self._stamps[EPOCH] += 1

    def offer(self, name: str) -> None:
        """A client has had to ask for this name."""
        if (listed := self._by_name.get(name)) is not None and self._stamps[listed.cell]:
            return
        catalog = self._store.catalog
        with catalog.transaction():
            if (entry := catalog.find(name)) is not None and entry.holder is not None:
                with self._lock:
                    self._withdraw(name)
                    self._list(name, entry, entry.holder, may_displace=True)

    def note_reads(self, cells: Iterable[int]) -> None:
        """Clients have read these, in this order. That is a use of each holder."""
        listed = filter(None, map(self._by_cell.get, cells))
        self._store.pool.ledger.note_uses([one.holder for one in listed])

    def suspend(self, holder: Holder) -> None:
        with self._lock:
            for listed in self._by_holder.get(holder, ()):
                self._stamps[listed.cell] = 0

    def resume(self, holder: Holder) -> None:
        with self._lock:
            for listed in self._by_holder.get(holder, ()):
                self._show(listed)

    def _on_change(self, change: Change) -> None:
        if not self.has_readers or change.written is not None:
            return None
        with self._lock:
            if change.prefixes:
                return self._withdraw_all(change)
            for leaf in change.removed:
                self._withdraw(leaf.text[1:-1])
            for leaf in change.added:
                if (holder := leaf.holders[0]) is not None and holder.nbytes < INLINE_BYTES:
                    self._list(leaf.text[1:-1], leaf.entries[0], holder, may_displace=False)
        return None

    def _withdraw_all(self, change: Change) -> None:
        listed = self._by_name
        changed = change.removed or change.renewed
        if len(changed) <= min(_MAX_LEAVES, max(_FEW_LEAVES, len(listed) // LEAF_NAMES)):
            gone = [name for leaf in changed for name in listed.keys() & leaf.names()]
        else:
            starts = tuple(f"{prefix}/" if prefix else "" for prefix in change.prefixes)
            is_wide = len(starts) > _MAX_ALIASES
            gone = [name for name in listed if is_wide or name.startswith(starts)]
            gone += change.prefixes
        if len(gone) > _MAX_WITHDRAWN:
            return self._clear()
        for name in gone:
            self._withdraw(name)
        return None

    def _clear(self) -> None:
        self._bytes[: 8 * CELLS] = bytes(8 * CELLS)
        for table in (self._by_name, self._by_cell, self._by_holder):
            table.clear()

    def _withdraw(self, name: str) -> None:
        if (listed := self._by_name.pop(name, None)) is not None:
            self._stamps[listed.cell] = 0
            del self._by_cell[listed.cell]
            if len(all_ := self._by_holder[listed.holder]) > 1:  # It stays watched throughout.
                self._by_holder[listed.holder] = tuple(x for x in all_ if x is not listed)
            else:
                del self._by_holder[listed.holder]

    def _list(self, name: str, entry: Entry, holder: Holder, *, may_displace: bool) -> None:
        if (
            self._store.catalog.shared_over(name)
            or len(self._by_holder.get(holder, ())) >= _MAX_ALIASES
        ):
            return  # Only the cluster knows whether a replica is current.
        first = zlib.crc32(name.encode()) % BUCKETS
        for cell in range(first, first + WAYS):
            if cell not in self._by_cell:
                break
        else:
            if not may_displace:
                return
            victim = min(map(self._by_cell.__getitem__, range(first, first + WAYS)), key=_last_use)
            self._withdraw(victim.name)
            cell = victim.cell
        untrack(listed := _Listing(name, entry, holder, cell))
        self._by_name[name] = self._by_cell[cell] = listed
        # First it is watched, and then looked at. So a writer either is seen, or suspends it.
        self._by_holder[holder] = (*self._by_holder.get(holder, ()), listed)
        self._show(listed)

    def _show(self, listed: _Listing) -> None:
        holder, entry = listed.holder, listed.entry
        tensor, block = entry.tensor, holder.block
        if holder.writing or holder.mappings or block.allocator is not self.allocator:
            return
        assert isinstance(tensor, Tensor)
        expires = entry.binding.expires is not None
        key = tensor.dtype, tensor.geometry, tensor.layout, holder.nbytes, expires, bool(tensor.lod)
        if isinstance(tensor, StringTensor) and not tensor.is_whole:
            return
        form, name = self._forms.get(key) or self._form(key, tensor, expires), listed.name.encode()
        cell = (
            HEAD.pack(len(name), len(form), block.offset, entry.revision, holder.id) + name + form
        )
        if len(cell) <= CELL_BYTES and holder.place == self.allocator.place:
            start = CELLS_AT + listed.cell * CELL_BYTES
            self._stamps[listed.cell] = 0
            self._bytes[start : start + len(cell)] = cell
            self._stamps[listed.cell] = next(self._numbers)

    def _form(self, key: Hashable, tensor: Tensor, expires: bool) -> bytes:
        shape, strides, offset = tensor.geometry
        info = TensorInfo(
            dtype=tensor.dtype.code,
            shape=shape,
            strides=strides,
            offset=offset,
            place=self.allocator.place,
            layout=tensor.layout,
            nbytes=tensor.nbytes,
            capacity_bytes=tensor.holder.nbytes,
            initialized=True,
            lod_omitted=bool(tensor.lod),
            ttl_seconds=0 if expires else None,
        )
        if len(self._forms) >= _KNOWN_FORMS:
            self._forms.clear()
        form = self._forms[key] = info.SerializeToString()
        return form


def _last_use(listed: _Listing) -> int:
    return listed.holder.used
