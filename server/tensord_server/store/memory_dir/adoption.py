"""Makes holders, pins and a catalog's contents of a survey.

It reads no tensor's bytes, but for the offsets of strings that have been appended to.
"""

import bisect
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tensord_server.catalog import Attrs, Binding, Contents, Entry, Names, Retained, Version
from tensord_server.catalog.leaves import Row as CatalogRow
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.pool import Pool
from tensord_server.store.memory_dir.locations import LASTING
from tensord_server.store.memory_dir.pins import Client
from tensord_server.store.memory_dir.replay import Form, Row, State
from tensord_server.store.memory_dir.survey import Survey
from tensord_server.tensors.lod import Lod, charged
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor


@dataclass(slots=True)
class Orphan:
    """A session of an earlier server."""

    client: Client
    pins: dict[int, Pin] = field(default_factory=dict)  # By the client's number, if it has one.


class Adoption:
    """Its holders have a reference each, which `release` drops."""

    def __init__(self, pool: Pool, found: Survey, lead_s: float) -> None:
        self._pool = pool
        self._lead_s = lead_s
        self._holders: dict[int, Holder] = {}
        self._entries: dict[Form, Entry] = {}
        self._lods: dict[tuple[bytes, ...], Lod] = {}  # Aliases share theirs again.
        self._cpu_blocks: list[Block] = []
        self._tidied: set[Holder] = set()
        for place, name in enumerate(LASTING):
            if name in pool.places:
                self._adopt_place(found, place)
        counts = Counter(slot for _, _, slot in found.state.all_rows())
        self._aliased = {holder for slot, holder in self._holders.items() if counts[slot] > 1}

    def _adopt_place(self, found: Survey, place: int) -> None:
        extents, name = found.blocks(place), LASTING[place]
        blocks = self._pool.places[name].allocator.adopt([extent[:2] for extent in extents])
        homes: dict[int, str] = {}
        for block, (_, _, slot) in zip(blocks, extents, strict=True):
            if slot:
                one = found.locations[slot]
                holder = self._holders[slot] = self._pool.ledger.adopt(block, one.nbytes)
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

    def contents(self, state: State, revision: int) -> Contents:
        contents = Contents(revision, self._names(state.rows), {}, dict(state.removals))
        contents.spaces = state.spaces
        for prefix, record in state.sets.items():
            expires = self._monotonic(record.expires)
            contents.sets[prefix] = record._replace(
                attrs=self._attrs(record.attrs), expires=expires
            )
        for prefix, older in state.history.items():
            contents.history[prefix] = [
                Retained(one.revision, self._names(one.rows), self._attrs(one.attrs), one.nested)
                for one in older
            ]
        return contents

    def staged(self, state: State) -> list[tuple[Version, bool]]:
        """Each with whether it was published here. The caller must release their holders."""
        versions = []
        for id, one in state.staged.items():
            binding = Binding()
            for _, form, _ in one.rows:
                self._entries.pop(form, None)
            names = self._names(one.rows, binding)
            self._pool.ledger.retain(names.holders())
            version = Version(one.prefix, names, self._attrs(one.attrs), binding, id, one.keep)
            versions.append((version, one.is_own))
        return versions

    def release(self) -> None:
        self._pool.ledger.release(self._holders.values())

    def _names(self, rows: Collection[Row], binding: Binding | None = None) -> Names:
        def placed() -> Iterable[CatalogRow]:
            for name, form, slot in rows:
                holder = self._holders[slot] if form.geometry else None
                if (entry := self._entries.get(form)) is None:
                    own = binding or Binding(self._monotonic(form.expires), form.revision)
                    entry = Entry(self._tensor(form, holder), form.declared, own).untracked()
                    self._entries[form] = entry
                if type(x := entry.tensor) is StringTensor and x.size < x.slots:
                    self._tidy(x, self._holders[slot])
                yield name, entry, holder

        return Names.of(placed(), self._aliased)

    def _tidy(self, x: StringTensor, holder: Holder) -> None:
        if holder not in self._tidied:
            self._tidied.add(holder)
            x.on(holder).erase_strays()

    def _tensor(self, form: Form, holder: Holder | None) -> Tensor | Blank:
        meta = form.meta
        if meta.lod:
            if (key := tuple(level.tobytes() for level in meta.lod)) not in self._lods:
                self._lods[key] = charged(self._pool, meta.lod, force=True)
            meta.lod = self._lods[key]
        if holder is None or form.geometry is None:
            return meta
        terms = meta.dtype, form.geometry, holder, meta.layout, meta.lod
        return (
            StringTensor(*terms, form.string_slots) if meta.dtype.is_string else DenseTensor(*terms)
        )

    def _attrs(self, given: Iterable[tuple[str, str]] | dict[str, str]) -> Attrs:
        return Attrs(given).charge(self._pool, force=True)

    def _monotonic(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self._lead_s
