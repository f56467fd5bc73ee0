"""Which holders a snapshot needs, kept current from the catalog's change records."""

from collections import deque
from collections.abc import Iterable, Mapping

from typing_extensions import Self

from tensord_server.catalog import Catalog, Change, Leaf, Names
from tensord_server.memory.holder_map import HolderMap
from tensord_server.memory.holders import Holder
from tensord_server.persistence.snapshots.packs import Extent

_ROUNDS = 3


class CatalogCopy:
    """A snapshot's view of the holders, which are sure to live only in a caught-up transaction."""

    def __init__(self, catalog: Catalog, saved: Mapping[Holder, Extent]) -> None:
        self.extents = HolderMap[Extent]()  # Of named holders.
        self.pending = HolderMap[str]()  # Those that lack a current extent, each with a name.
        self._catalog = catalog
        self._saved = saved
        self._names = HolderMap[int]()  # How many each has.
        self._changes: deque[Change] = deque()

    def __enter__(self) -> Self:
        with self._catalog.transaction():
            self._catalog.follow(self._changes.append)
            self.contents = self._catalog.contents()
        self._gain(self.contents.leaves(), self._saved)
        return self

    def __exit__(self, *_: object) -> None:
        self._catalog.unfollow(self._changes.append)

    def forget(self, packs: set[int]) -> None:
        """Has the holders in these packs written again."""
        if packs:
            for name, _, holder in Names(self.contents.leaves()).rows():
                if holder and (extent := self.extents.get(holder)) and extent.pack in packs:
                    del self.extents[holder]
                    self.pending[holder] = name

    def record(self, holder: Holder, extent: Extent) -> None:
        self.extents[holder] = extent
        if _is_current(extent, holder):
            self.pending.pop(holder, None)

    def catch_up(self) -> None:
        """Applies the changes so far. Call it ahead of a transaction, to be quick inside."""
        for _ in range(_ROUNDS):  # A large change may come while another is being applied.
            self._apply(len(self._changes))

    def _apply(self, count: int) -> None:
        for _ in range(count):
            change = self._changes.popleft()
            # First, so that what is renamed or retained keeps its extent.
            self._gain([*change.added, *change.retained], {})
            for leaf in (*change.removed, *change.forgotten):
                for holder in filter(None, leaf.holders):
                    self._lose(holder)
            written = change.written
            if (
                written
                and written in self._names
                and not _is_current(self.extents.get(written), written)
            ):
                self.pending.setdefault(written, change.names[0])

    def settle(self) -> None:
        """Takes the catalog as it is now for the snapshot's. Call it in a transaction."""
        self.catch_up()
        self.contents = self._catalog.contents()

    def _gain(self, leaves: Iterable[Leaf], saved: Mapping[Holder, Extent]) -> None:
        for leaf in leaves:
            for name, _, holder in leaf.rows():
                if holder is not None:
                    self._names[holder] = self._names.get(holder, 0) + 1
                    if (extent := saved.get(holder)) is not None:
                        self.extents[holder] = extent
                    if not _is_current(extent or self.extents.get(holder), holder):
                        self.pending[holder] = name

    def _lose(self, holder: Holder) -> None:
        self._names[holder] -= 1
        if not self._names[holder]:
            del self._names[holder]
            self.extents.pop(holder, None)
            self.pending.pop(holder, None)


def _is_current(extent: Extent | None, holder: Holder) -> bool:
    """Says whether an extent has a holder's bytes. An append shows only in their length."""
    if extent is None or extent.was_mapped:
        return False
    return extent.revision == holder.revision and extent.nbytes == holder.nbytes
