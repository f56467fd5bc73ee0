"""Reads with no round trip, from the server's shared index. See `tensord._common.index_layout`.

Each read copies, and so needs no pin. On any doubt it gives None, and the caller asks the server.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord._common.index_layout import (
    BUCKETS,
    CELL_BYTES,
    CELLS_AT,
    EPOCH,
    HEAD,
    INDEX_BYTES,
    WAYS,
)
from tensord._common.mapping import libc, map_file
from tensord._common.strides import is_packed
from tensord._shared.regions import Region
from tensord.limits import INLINE_BYTES
from tensord.v1.local_pb2 import LocalRequest
from tensord.v1.tensor_pb2 import TensorInfo
from tensord.v1.tensor_service_pb2 import Item

MAX_GATHER_BYTES = 16 << 20  # The server makes a larger result, which then needs no copy here.
_KNOWN_FORMS = 1024
_MAX_PIECES = 1024  # Of one `process_vm_readv`.
_NAME_AT = HEAD.size


class Form:
    """The meta that many names have in common: all but the name, revision and address."""

    def __init__(self, data: bytes) -> None:
        self.info = info = TensorInfo.FromString(data)
        dtype = dtypes.from_code(info.dtype)
        self.item = Item(dtype=info.dtype, shape=info.shape)
        self.is_string = dtype.is_string
        self.is_described = not (info.lod_omitted or info.HasField("ttl_seconds"))
        self.shape = (info.nbytes,) if dtype.is_string else tuple(info.shape)
        self.strides = (1,) if dtype.is_string else tuple(info.strides)
        self.dtype = np.dtype(np.uint8) if dtype.is_string else dtype.numpy
        self.offset, self.nbytes, self.holder_bytes = info.offset, info.nbytes, info.capacity_bytes
        self.is_packed = is_packed(self.shape, self.strides, self.dtype.itemsize)


# Its cell and that cell's stamp, its form, and its holder's offset, its revision and holder's id.
Found = tuple[int, int, Form, int, int, int]


class SharedIndex:
    def __init__(
        self, descriptor: int, region: Region, connection: Connection, *, may_fault: bool
    ) -> None:
        """Maps the index. With `may_fault`, touching a released page may raise SIGBUS."""
        memory = map_file(descriptor, 0, INDEX_BYTES, "read").bytes_at(0, INDEX_BYTES)
        self._bytes, self._stamps = memory.data, memory[:CELLS_AT].data.cast("Q")
        self.epoch = 0  # That at which the server last let this session read.
        self._region, self._connection, self._may_fault = region, connection, may_fault
        self._forms: dict[bytes, Form] = {}
        self._tables: dict[str, tuple[Found, Array]] = {}  # Those that were last indexed.
        self._reads: list[int] = []  # The cells, until the server is told. Any thread appends.
        self._reporting = threading.Lock()
        self._touched_freed_page = False

    def find(self, name: str) -> Found | None:
        """Looks a name up. The result may be torn, until `_still_valid` confirms it."""
        key, stamps = name.encode("utf-8", "surrogatepass"), self._stamps
        first = crc32(key) % BUCKETS
        for cell in range(first, first + WAYS):
            if stamp := stamps[cell]:
                start = CELLS_AT + cell * CELL_BYTES
                data = self._bytes[start : start + CELL_BYTES].tobytes()
                length, form_length, offset, revision, holder = HEAD.unpack_from(data)
                if data[_NAME_AT : (end := _NAME_AT + length)] == key:
                    if (form := self._forms.get(text := data[end : end + form_length])) is None:
                        if stamps[cell] != stamp:
                            return None
                        if len(self._forms) >= _KNOWN_FORMS:
                            self._forms.clear()
                        form = self._forms[text] = Form(text)
                    return cell, stamp, form, offset, revision, holder
        return None

    def has(self, name: str) -> bool:
        """Says whether the index lists a name. False means unknown: ask the server."""
        return (found := self.find(name)) is not None and self._still_valid(found)

    def describe(self, name: str, found: Found | None) -> TensorInfo | None:
        if found is None or not found[2].is_described or not self._still_valid(found):
            return None
        info = TensorInfo()
        info.CopyFrom(found[2].info)
        info.name, info.revision, info.holder_id = name, found[4], found[5]
        return info

    def value(self, found: Found) -> Array | None:
        """Copies a small tensor's elements, or for strings its payload."""
        form = found[2]
        if form.nbytes >= INLINE_BYTES:
            return None
        if not form.is_packed:
            return self._part(found, self._whole(found), ())
        array = np.empty(form.shape, form.dtype)
        if form.nbytes:  # Unlike a mapping, this commits no page that has been released meanwhile.
            buffer = array if form.dtype.isbuiltin == 1 else array.reshape(-1).view(np.uint8)
            if os.preadv(self._region.descriptor, (buffer,), found[3] + form.offset) != form.nbytes:  # type: ignore[arg-type]
                return None
        if not self._still_valid(found):
            return None
        self._reads.append(found[0])
        return array

    def part_of(self, name: str, index: Sequence[Any]) -> Array | None:
        """A small part by basic indexing, or the rows that one array of integers chooses."""
        table = self._tables.get(name)
        if table is None or self._stamps[table[0][0]] != table[0][1]:
            if (found := self.find(name)) is None or (whole := self._whole(found)) is None:
                return None
            if len(self._tables) >= _KNOWN_FORMS:
                self._tables.clear()
            table = self._tables[name] = found, whole
        return self._part(*table, index)

    def _whole(self, found: Found) -> Array | None:
        """Returns an unpinned view of the tensor, which only `_part` may read."""
        form, offset = found[2], found[3]
        if form.is_string or not form.nbytes or self._stamps[found[0]] != found[1]:
            return None
        try:
            mapping = self._region.shared(offset, offset + form.holder_bytes, "read")
        except OSError as error:
            if error.errno is None:  # No errno, so a signal handler raised it.
                raise
            return None
        start = offset + form.offset + mapping.shift
        return np.ndarray(form.shape, form.dtype, mapping.buffer, start, form.strides)

    def _part(self, found: Found, whole: Array | None, index: Sequence[Any]) -> Array | None:
        if whole is None:
            return None
        form = found[2]
        try:
            if index and type(index[0]) is np.ndarray:
                copy = self._gather(whole, index[0], form)
            else:
                view = whole[tuple(index) if Ellipsis in index else (*index, Ellipsis)]
                copy = self._copy(view) if view.nbytes < INLINE_BYTES else None
        except (IndexError, TypeError, ValueError):  # The server has the words for these.
            return None
        if not self._still_valid(found):
            self._touched_freed_page = True
            return None
        if copy is not None:
            self._reads.append(found[0])
        return copy

    def report(self, request: LocalRequest) -> bool:
        """Adds the reads since the last report to a request. Says whether there were any."""
        if not (self._reads or self._touched_freed_page):
            return False
        with self._reporting:
            reads = self._reads[:]
            del self._reads[: len(reads)]
        request.reads += len(reads)
        request.read_cells.extend(reversed(dict.fromkeys(reversed(reads))))
        request.touched_freed_page, self._touched_freed_page = self._touched_freed_page, False
        return True

    @property
    def servers_epoch(self) -> int:
        return self._stamps[EPOCH]

    def _still_valid(self, found: Found) -> bool:
        """Checks a cell again after a read. A dead server's stamps stand still, so it must live."""
        stamps = self._stamps
        is_same = stamps[found[0]] == found[1] and stamps[EPOCH] == self.epoch
        return is_same and self._connection.is_open()

    def _gather(self, whole: Array, rows: Array, form: Form) -> Array | None:
        if not form.shape or rows.size * (form.nbytes // form.shape[0]) > MAX_GATHER_BYTES:
            return None
        if rows.dtype.kind == "u" and rows.itemsize == 8:  # NumPy would wrap the largest around.
            if rows.size and rows.max() >= len(whole):
                return None
            rows = rows.astype(np.int64)
        if not rows.ndim:
            return self._copy(whole[int(rows), ...])
        if not self._may_fault:  # `take` would first copy all of a table that is not packed.
            return whole.take(rows, 0) if form.is_packed else np.ascontiguousarray(whole[rows])
        rows = rows.astype(np.int64)
        if not rows.size or rows.min() < -len(whole) or rows.max() >= len(whole):
            return None
        return _read_rows(whole, rows % len(whole))

    def _copy(self, view: Array) -> Array | None:
        if not (self._may_fault and view.size):
            return view.copy()
        if view.flags.c_contiguous:
            rows = _read_rows(view[None], np.zeros(1, np.int64))
            return None if rows is None else rows[0, ...]
        return _read_rows(view, np.arange(len(view)))


def _read_rows(whole: Array, rows: Array) -> Array | None:
    """Copies rows through the kernel, which gives an error where a load would give SIGBUS."""
    if not whole[0, ...].flags.c_contiguous:
        return None
    copy = np.empty((*rows.shape, *whole.shape[1:]), whole.dtype)
    row_bytes, sources = copy.nbytes // rows.size, np.empty((rows.size, 2), np.int64)
    sources[:, 0] = rows.reshape(-1) * whole.strides[0] + whole.ctypes.data
    sources[:, 1] = row_bytes
    for start in range(0, rows.size, _MAX_PIECES):
        some = sources[start : start + _MAX_PIECES]
        target = (ctypes.c_int64 * 2)(copy.ctypes.data + start * row_bytes, len(some) * row_bytes)
        pieces = ctypes.c_void_p(some.ctypes.data), ctypes.c_ulong(len(some)), ctypes.c_ulong(0)
        if libc.process_vm_readv(os.getpid(), target, ctypes.c_ulong(1), *pieces) != target[1]:
            return None
    return copy
