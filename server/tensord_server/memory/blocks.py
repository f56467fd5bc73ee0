"""Allocated bytes, and the list of them all."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tensord._common.dtypes import Array
from tensord_server.memory.backing import Backing
from tensord_server.untracked import untrack

_BATCH_BLOCKS = 64


class Block:
    """`allocator` has made it. `holder` and `pins` say who keeps it, and belong to the `Ledger`."""

    __slots__ = ("allocator", "batch", "holder", "offset", "pins", "size")
    batch: list["Block"]

    def __init__(self, allocator: Any, offset: int, size: int) -> None:
        self.allocator = allocator
        self.offset = offset
        self.size = size
        self.holder: Any = None
        self.pins = 0
        untrack(self)

    @property
    def backing(self) -> Backing:
        backing: Backing = self.allocator.backing
        return backing

    def view(self, nbytes: int) -> Array:
        """The leading bytes, valid for as long as the block cannot move."""
        return self.backing.view(self.offset, nbytes)


class Blocks:
    """Blocks in short lists. One set of a million would stall every thread each time it grew."""

    def __init__(self) -> None:
        self._batches: dict[int, list[Block]] = {}
        self._open: list[Block] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Block]:
        return itertools.chain.from_iterable(self._batches.values())

    def add_all(self, blocks: Sequence[Block]) -> None:
        batch = self._open
        for block in blocks:
            if not 0 < len(batch) < _BATCH_BLOCKS:
                self._open = batch = []
                self._batches[id(batch)] = batch
                untrack(batch)
            batch.append(block)
            block.batch = batch
        self._count += len(blocks)

    def remove(self, block: Block) -> None:
        if not (batch := block.batch):  # A pin may end after `close`.
            return
        batch.remove(block)
        self._count -= 1
        if not batch:
            del self._batches[id(batch)]

    def close(self) -> None:
        """Breaks the cycles between blocks and their lists, which no collector sees."""
        for batch in self._batches.values():
            batch.clear()
        self._batches.clear()
