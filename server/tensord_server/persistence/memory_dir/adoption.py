"""Makes holders and pins of what a survey has found in a memory folder."""

import bisect
from dataclasses import dataclass, field

from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.pool import Pool
from tensord_server.persistence.memory_dir.locations import LASTING
from tensord_server.persistence.memory_dir.pins import Client
from tensord_server.persistence.memory_dir.survey import Survey


@dataclass(slots=True)
class Orphan:
    """A session of an earlier server."""

    client: Client
    pins: dict[int, Pin] = field(default_factory=dict)  # By the client's number, if it has one.


class Adoption:
    """A folder's holders by slot. Each has a reference that the caller must drop."""

    def __init__(self, pool: Pool, found: Survey) -> None:
        self.holders: dict[int, Holder] = {}
        self._pool = pool
        self._cpu_blocks: list[Block] = []
        for place, name in enumerate(LASTING):
            if name in pool.places:
                self._adopt_place(found, place)

    def _adopt_place(self, found: Survey, place: int) -> None:
        extents, name = found.blocks(place), LASTING[place]
        blocks = self._pool.places[name].allocator.adopt([extent[:2] for extent in extents])
        homes: dict[int, str] = {}
        for block, (_, _, slot) in zip(blocks, extents, strict=True):
            if slot:
                one = found.locations[slot]
                holder = self.holders[slot] = self._pool.ledger.adopt(block, one.nbytes)
                holder.place = homes.get(one.home) or homes.setdefault(one.home, one.place)
                holder.slot, holder.revision, holder.readers = slot, one.revision, 0
        if name == "cpu" and found.pins:
            self._cpu_blocks = [block for block in blocks if block.size]

    def orphans(self, found: Survey) -> list[Orphan]:
        starts = [block.offset for block in self._cpu_blocks]
        listed = {cell: pin for cell, pin in found.pins.items() if pin.size}
        blocks = {
            c: self._cpu_blocks[bisect.bisect(starts, p.offset) - 1] for c, p in listed.items()
        }
        slots = {block.holder.slot for block in blocks.values() if block.holder}
        names = {slot: name for name, _, slot in found.state.rows if slot in slots} if slots else {}
        orphans: dict[bytes, Orphan] = {}
        for cell, one in listed.items():
            block, owner = blocks[cell], Owner(one.pid, "from before the restart")
            label = names.get(block.holder.slot, "") if block.holder else ""
            pin = self._pool.ledger.pin_block(block, owner, label, mutable=bool(one.is_mutable))
            pin.cell, pin.call = cell, one.call
            orphan = orphans.setdefault(one.session, Orphan(Client(one.session, one.lock, one.pid)))
            orphan.pins[one.number or -cell] = pin
        return list(orphans.values())
