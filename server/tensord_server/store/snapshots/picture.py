"""A private copy of the catalog, which follows it change by change while a snapshot is taken.

So the catalog's lock is held once for a shallow copy, and then only for what has changed.
"""

from collections.abc import Mapping
from typing import TypeVar

from typing_extensions import Self

from tensord_server.memory.holders import Holder
from tensord_server.store.catalog import Catalog, Changes
from tensord_server.store.snapshots.packs import Extent

T = TypeVar("T")


class Picture:
    """It holds no references: its holders are sure to live only just after `catch_up`."""

    def __init__(self, catalog: Catalog, saved: Mapping[Holder, Extent]) -> None:
        self.extents: dict[Holder, Extent] = {}  # Of named holders.
        self.pending: dict[Holder, str] = {}  # Those that lack a current extent, each with a name.
        self._catalog = catalog
        self._saved = saved
        self._names: dict[Holder, int] = {}  # How many each has.

    def __enter__(self) -> Self:
        with self._catalog.lock:
            self.contents = self._catalog.contents()
            self._catalog.changes = Changes()
        for name, entry in self.contents.entries.items():
            if (holder := entry.holder) is not None:
                if (extent := self._saved.get(holder)) is not None:
                    self.extents[holder] = extent
                self._gain(holder, name)
        return self

    def __exit__(self, *_: object) -> None:
        with self._catalog.lock:
            self._catalog.changes = None

    def forget(self, packs: set[int]) -> None:
        """Has the holders in these packs written again."""
        if packs:
            for name, entry in self.contents.entries.items():
                holder = entry.holder
                if holder and (extent := self.extents.get(holder)) and extent.pack in packs:
                    del self.extents[holder]
                    self.pending[holder] = name

    def record(self, holder: Holder, extent: Extent) -> None:
        self.extents[holder] = extent
        if _is_current(extent, holder):
            self.pending.pop(holder, None)

    def draw_near(self) -> None:
        """Applies the changes so far with no lock held, which leaves little for `catch_up`."""
        with self._catalog.lock:
            changes = self._take_changes()
        self._apply(changes)

    def catch_up(self) -> None:
        """Makes it equal to the catalog, whose lock the caller holds."""
        self._apply(self._take_changes())

    def _take_changes(self) -> Changes:
        changes, self._catalog.changes = self._catalog.changes, Changes()
        assert changes is not None
        self.contents.revision = self._catalog.revision
        return changes

    def _apply(self, changes: Changes) -> None:
        contents = self.contents
        for name, entry in changes.entries.items():  # Gains first, so a rename keeps its extent.
            if entry is not None and entry.holder is not None:
                self._gain(entry.holder, name)
        for name in changes.entries:
            if (old := contents.entries.get(name)) is not None and old.holder is not None:
                self._lose(old.holder)
        for holder in changes.touched:
            if holder in self._names and not _is_current(self.extents.get(holder), holder):
                self.pending.setdefault(holder, "")
        _update(contents.entries, changes.entries)
        _update(contents.sets, changes.sets)
        _update(contents.losses, changes.losses)

    def _gain(self, holder: Holder, name: str) -> None:
        self._names[holder] = self._names.get(holder, 0) + 1
        if not _is_current(self.extents.get(holder), holder):
            self.pending[holder] = name

    def _lose(self, holder: Holder) -> None:
        self._names[holder] -= 1
        if not self._names[holder]:
            del self._names[holder]
            self.extents.pop(holder, None)
            self.pending.pop(holder, None)


def _is_current(extent: Extent | None, holder: Holder) -> bool:
    return extent is not None and extent.revision == holder.revision and not extent.was_mapped


def _update(table: dict[str, T], changes: Mapping[str, T | None]) -> None:
    for key, value in changes.items():
        if value:
            table[key] = value
        else:
            table.pop(key, None)
