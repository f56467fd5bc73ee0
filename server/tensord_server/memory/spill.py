"""Moves holders to the disk place, and back when they are used.

Those of older versions go first, and then the least recently used.
Nothing is ever dropped. A spilled holder keeps its home place, and only its block is on disk.
"""

from collections.abc import Collection, Mapping

from tensord.errors import OutOfMemory
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Claim, Holder, Ledger
from tensord_server.memory.place import Place
from tensord_server.memory.transfer import copy_block


class Spill:
    def __init__(self, ledger: Ledger, places: Mapping[str, Place]) -> None:
        self._ledger = ledger
        self._places = places

    def spill(self, place: Place, wanted_bytes: int, needed_bytes: int) -> bool:
        """Spills about `wanted_bytes`, unless even `needed_bytes` are out of reach.

        Returns whether anything moved. Raises OutOfMemory if the file system is full.
        """
        disk = self._places["disk"]
        holders = (block.holder for block in place.allocator.blocks() if block.size)
        victims: list[Block] = []
        total = 0
        idle = (holder for holder in holders if holder and holder.is_idle)
        for holder in sorted(idle, key=lambda h: (not h.is_read_only, h.used)):
            if total >= wanted_bytes:
                break
            block = holder.block
            if block.allocator is place.allocator and total + block.size <= disk.free_bytes:
                victims.append(block)
                total += block.size
        if total < needed_bytes:
            return False
        before = place.spilled_bytes
        for block in victims:
            if held := self._ledger.claim_to_move(block):
                try:
                    self._move(held, disk)
                finally:
                    self._ledger.unclaim((), (held,))
                place.spilled_bytes += block.size
        return place.spilled_bytes > before

    def bring_home(self, holders: Collection[Holder]) -> None:
        """Returns as many spilled holders as fit. The caller keeps them alive, with no claim."""
        room = {name: place.allocator.capacity_bytes for name, place in self._places.items()}
        for holder in holders:
            room[holder.place] -= holder.nbytes
            if room[holder.place] < 0:  # It would only push out those that have just returned.
                continue
            claim = Claim((), (holder,))
            if not self._ledger.claim(claim):
                self._ledger.wait(claim)
            try:
                if holder.is_spilled:
                    self._move(holder, self._places[holder.place])
            except OutOfMemory:
                return
            finally:
                self._ledger.unclaim((), (holder,))

    def _move(self, holder: Holder, place: Place) -> None:
        copy = place.allocate(holder.nbytes, wait=False)
        try:
            copy_block(copy.block, holder.block, holder.nbytes)
            self._ledger.swap(holder, copy)
            self._ledger.accounts.transfer(copy.block, holder.block)
        finally:
            self._ledger.unclaim((), (copy,))
