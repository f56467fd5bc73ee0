"""Reads all that an earlier server left in a folder, and checks it. It changes nothing."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensord._common.mapping import HUGE_PAGE_BYTES
from tensord._common.sizes import format_sizes
from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.memory.allocator import OVERSHOOT_PAGES
from tensord_server.memory.host import HostBacking
from tensord_server.memory.ranges import Range
from tensord_server.persistence.memory_dir import locations, writes
from tensord_server.persistence.memory_dir.cells import Table
from tensord_server.persistence.memory_dir.folder import (
    CPU,
    FILES,
    HOLDERS,
    JOURNAL,
    PINS,
    WRITES,
    Folder,
)
from tensord_server.persistence.memory_dir.journal import replay
from tensord_server.persistence.memory_dir.locations import ELSEWHERE, LASTING, Location
from tensord_server.persistence.memory_dir.pins import Listed, is_locked, listed_pins
from tensord_server.persistence.memory_dir.slides import Slide, unfinished
from tensord_server.persistence.records import View
from tensord_server.persistence.replay import State
from tensord_server.tensors.geometry import Geometry, check_within
from tensord_server.tensors.tensor import Blank


@dataclass(slots=True)
class Survey:
    end: int = 0  # Of the journal's valid records.
    noted_revision: int = 0  # In its header.
    state: State = field(default_factory=State)
    # By slot, as they will be once the unfinished slides and writes are done.
    locations: dict[int, Location] = field(default_factory=dict)
    slides: dict[int, tuple[Slide, int]] = field(default_factory=dict)  # By place; the slot.
    writes: dict[int, dict[str, Any]] = field(default_factory=dict)  # By cell.
    pins: dict[int, Listed] = field(default_factory=dict)  # By cell.

    @property
    def revision(self) -> int:
        return max([self.noted_revision, *(one.revision for one in self.locations.values())])

    def blocks(self, place: int) -> list[tuple[int, int, int]]:
        """Returns a place's blocks in order: start, end, and slot, which is 0 if only pinned."""
        align = HostBacking.alignment
        found = [
            (one.offset, one.offset + one.nbytes + -one.nbytes % align, slot)
            for slot, one in self.locations.items()
            if one.lies_on == place
        ]
        if LASTING[place] == "cpu":
            # By their starts, since a block may have grown under its pins.
            named = {start for start, end, _ in found if start < end} if self.pins else set()
            pins = (pin for pin in self.pins.values() if pin.size and pin.offset not in named)
            pinned = sorted({(pin.offset, pin.offset + pin.size) for pin in pins})
            found += ((start, end, 0) for start, end in _joined(pinned))
        return sorted(found)


def survey(folder: Folder) -> Survey:
    if not folder.has(JOURNAL):
        if strays := [name for name in FILES if folder.has(name)]:
            raise folder.refusal(JOURNAL, f"it is missing, though the folder has {strays[0]!r}")
        return Survey()
    found = Survey(*replay(folder), pins=listed_pins(folder))
    if not folder.has(PINS) and is_locked(folder, None):
        raise folder.refusal(PINS, "it is missing, though clients still map the memory")
    table = Table(folder, HOLDERS, locations.CELL_BYTES)
    slots = {slot for _, form, slot in found.state.all_rows() if form.view}
    found.locations = {slot: Location.unpack(table[slot]) for slot in sorted(slots)}
    for slot, nbytes in found.state.sizes.items():
        if (old := found.locations.get(slot)) and old.revision < found.state.sized_at:
            found.locations[slot] = old._replace(nbytes=nbytes)
    for cell, text in Table(folder, WRITES, writes.CELL_BYTES).in_use().items():
        what = found.writes[cell] = json.loads(text)
        if (old := found.locations.get(what["slot"])) is not None:
            new = Location(*what["swap"])._replace(home=old.home) if "swap" in what else old
            found.locations[what["slot"]] = new._replace(revision=what["revision"])
    for place in range(len(LASTING)):
        if (slide := unfinished(folder, place)) is not None:
            slot = _slot_at(found, place, slide.source)
            found.slides[place] = slide, slot
            if slot:
                found.locations[slot] = found.locations[slot]._replace(offset=slide.target)
    _check_views(folder, found)
    return found


def check_fit(folder: Folder, found: Survey, capacities: Mapping[str, int], most: int) -> None:
    """Refuses files that are too short for their blocks, and a server that is too small."""
    state = found.state
    lasting = {(x.lies_on, x.home): s for s, x in found.locations.items() if x.lies_on != ELSEWHERE}
    needed = {
        place: slot
        for (lies_on, _), slot in lasting.items()
        for place in (LASTING[lies_on], found.locations[slot].place)
    }
    state.check_fit(f"cannot adopt {folder.path}", capacities, needed, most)
    for place, (name, file) in enumerate(zip(LASTING, (CPU, state.disk), strict=True)):
        blocks = [block[:2] for block in found.blocks(place) if block[0] < block[1]]
        if any(first[1] > second[0] for first, second in itertools.pairwise(blocks)):
            raise folder.refusal(HOLDERS, f"it is damaged: two blocks of {name} overlap")
        if blocks and (not file or folder.size(file) < blocks[-1][1]):
            raise folder.refusal(file, "it is missing or truncated")
        page = HUGE_PAGE_BYTES
        pages = whole_pages(blocks)
        reserved, allocated = (sum(end - start for start, end in x) for x in (pages, blocks))
        capacity = capacities.get(name, 0) // page * page
        if allocated > capacity or reserved > capacity + OVERSHOOT_PAGES * page:
            has, given = format_sizes(reserved, capacity)
            raise OutOfMemory(
                f"cannot adopt {folder.path}: {name} has {has} of pages in use, and the capacity "
                f"is {given}. Start with --place {name}={reserved}, and then delete and compact "
                "before you lower it"
            )


def _slot_at(found: Survey, place: int, offset: int) -> int:
    for slot, one in found.locations.items():
        if one.nbytes and (one.lies_on, one.offset) == (place, offset):
            return slot
    return 0


def _check_views(folder: Folder, found: Survey) -> None:
    if {one.lies_on for one in found.locations.values()} - {*range(len(LASTING)), ELSEWHERE}:
        raise folder.refusal(HOLDERS, "it is damaged: a holder lies on no place")
    seen: set[object] = set()
    for name, form, slot in found.state.all_rows():
        if form.view and (key := (form.meta, form.view, found.locations[slot].nbytes)) not in seen:
            seen.add(key)
            if not _lies_within(form.meta.blank(), form.view, key[2]):
                raise folder.refusal(JOURNAL, f"it is damaged: {name!r} lies outside its holder")


def _lies_within(meta: Blank, view: View, nbytes: int) -> bool:
    room = view.string_slots * meta.dtype.itemsize if meta.dtype.is_string else nbytes
    try:
        check_within(Geometry(meta.shape, view.strides, view.offset), meta.dtype.itemsize, room)
    except InvalidArgument:
        return 0 in meta.shape and min(meta.shape) == 0
    return room <= nbytes


def whole_pages(ranges: Iterable[Range]) -> list[Range]:
    """Returns the runs of pages that some ranges touch, in order."""
    page = HUGE_PAGE_BYTES
    return _joined(sorted((start - start % page, end + -end % page) for start, end in ranges))


def _joined(ranges: list[Range]) -> list[Range]:
    """Joins the sorted ranges that overlap."""
    joined: list[Range] = []
    for start, end in ranges:
        if joined and start < joined[-1][1]:
            start, reached = joined.pop()
            end = max(end, reached)
        joined.append((start, end))
    return joined
