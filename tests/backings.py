"""Strict backings for the allocator's tests. They refuse any touch of an uncommitted page."""

import numpy as np

from harness import PAGE
from tensord.errors import OutOfMemory
from tensord_server.memory.backing import ADDRESS_FACTOR, Backing
from tensord_server.memory.holders import Ledger
from tensord_server.memory.place import Place


class CountingBacking(Backing):
    """Keeps track of pages and has no bytes, so gigabytes cost nothing."""

    alignment = 64
    fd = None

    def __init__(self, capacity, page_bytes=PAGE, factor=ADDRESS_FACTOR):
        self.page_bytes = page_bytes
        self.span_bytes = capacity * factor
        self.committed = np.zeros(self.span_bytes // page_bytes, bool)
        self.committed_bytes = self.peak_bytes = 0
        self.refusals = []  # Each commit pops one, and fails if it is true.

    def pages(self, offset, nbytes):
        assert 0 <= offset <= offset + nbytes <= self.span_bytes
        return self.committed[offset // self.page_bytes : -(-(offset + nbytes) // self.page_bytes)]

    def commit(self, offset, nbytes):
        assert offset % self.page_bytes == nbytes % self.page_bytes == 0
        assert not self.pages(offset, nbytes).any()
        if self.refusals and self.refusals.pop(0):
            raise OutOfMemory("the system refused")
        self.pages(offset, nbytes)[:] = True
        self.committed_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.committed_bytes)

    def decommit(self, offset, nbytes):
        assert offset % self.page_bytes == nbytes % self.page_bytes == 0
        assert self.pages(offset, nbytes).all()
        self.pages(offset, nbytes)[:] = False
        self.committed_bytes -= nbytes

    def copy(self, target, source, nbytes):
        assert self.pages(target, nbytes).all()
        assert self.pages(source, nbytes).all()

    def view(self, offset, nbytes):
        raise AssertionError("it has no bytes")

    def close(self):
        self.committed[:] = False


class ByteBacking(CountingBacking):
    """Has bytes, and spoils those of every page that is decommitted."""

    def __init__(self, capacity, page_bytes, factor=ADDRESS_FACTOR):
        super().__init__(capacity, page_bytes, factor)
        self.bytes = np.zeros(self.span_bytes, np.uint8)

    def decommit(self, offset, nbytes):
        super().decommit(offset, nbytes)
        self.bytes[offset : offset + nbytes] = 0xDD

    def copy(self, target, source, nbytes):
        super().copy(target, source, nbytes)
        self.bytes[target : target + nbytes] = self.bytes[source : source + nbytes]

    def view(self, offset, nbytes):
        assert not nbytes or self.pages(offset, nbytes).all()
        return self.bytes[offset : offset + nbytes]


class Bench:
    """A place on a test backing, used as the store uses it."""

    def __init__(self, backing, capacity):
        self.backing = backing
        self.ledger = Ledger()
        self.place = Place("cpu", backing, capacity, self.ledger)
        self.place.room_wait_s = 0
        self.allocator = self.place.allocator

    def allocate(self, nbytes, fill=None):
        holder = self.place.allocate(nbytes)
        if fill is not None:
            holder.view()[:] = fill
        self.ledger.retain([holder])
        self.ledger.unclaim([], [holder])
        return holder

    def free(self, holder):
        self.ledger.release([holder])

    def must_fit(self, nbytes):
        """Whether the first promise covers this request."""
        allocator = self.allocator
        limit = 0.97 * allocator.capacity_bytes - 2 * allocator.page_bytes
        return allocator.allocated_bytes + nbytes <= limit

    def check(self):
        self.allocator.check()
        assert self.backing.committed_bytes == self.allocator.reserved_bytes
        ceiling = self.allocator.capacity_bytes + 2 * self.allocator.page_bytes
        assert self.backing.peak_bytes <= ceiling

    def check_compact_promise(self):
        result = self.place.compact()
        self.check()
        stats = self.place.stats()
        assert stats.reserved_bytes <= 1.03 * stats.allocated_bytes + 2 * stats.page_bytes
        return result
