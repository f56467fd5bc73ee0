"""Makes a catalog's contents of a replayed state, given a holder for each slot."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensord_server.catalog import Attrs, Binding, Contents, Entry, Names, SetRecord, Version
from tensord_server.catalog.leaves import Row as CatalogRow
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool
from tensord_server.persistence.records import Form, Meta, View, clock_lead_s
from tensord_server.persistence.replay import Row, State
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.lod import charged
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor


class Loader:
    """LoDs and attrs count against the capacity even past it, so that a restore cannot fail."""

    def __init__(self, pool: Pool, state: State, holders: Mapping[int, Holder]) -> None:
        self._pool = pool
        self._state = state
        self._holders = holders
        self._lead_s = clock_lead_s()
        self._blanks: dict[Meta, Blank] = {}  # So aliases share their LoDs again.
        self._geometries: dict[tuple[Meta, View], Geometry] = {}
        self._tidied: set[Holder] = set()
        counts = Counter(slot for _, _, slot in state.all_rows())
        self._aliased = {holder for slot, holder in holders.items() if counts[slot] > 1}

    def contents(self, revision: int) -> Contents:
        state, sets = self._state, {}
        for prefix, found in state.sets.items():
            older = (
                Version(prefix, self._names(rows), self._attrs(one.attrs), one.revision, one.nested)
                for one, rows in state.history.get(prefix, ())
            )
            attrs, expires = self._attrs(found.attrs), self._monotonic(found.expires)
            sets[prefix] = SetRecord(
                attrs, expires, found.revision, found.version, found.keep, tuple(older)
            )
        return Contents(revision, self._names(state.rows), sets, dict(state.removals), state.spaces)

    def staged(self) -> Iterator[tuple[Version, bool]]:
        """Yields the staged versions, each with whether it was published here."""
        for one, rows in self._state.staged.values():
            names, attrs = self._names(rows, binding := Binding()), self._attrs(one.attrs)
            yield (
                Version(one.prefix, names, attrs, id=one.id, keep=one.keep, binding=binding),
                one.is_own,
            )

    def _names(self, rows: Sequence[Row], binding: Binding | None = None) -> Names:
        entries: dict[Form, Entry] = {}

        def placed(name: str, form: Form, slot: int) -> CatalogRow:
            holder = self._holders[slot] if form.view else None
            if (entry := entries.get(form)) is None:
                own = binding or Binding(self._monotonic(form.expires), form.revision)
                declared = self._blank(form.declared) if form.declared else None
                entry = entries[form] = Entry(self._tensor(form, holder), declared, own).untracked()
            x = entry.tensor
            if (
                holder
                and type(x) is StringTensor
                and x.size < x.slots
                and holder not in self._tidied
            ):
                self._tidied.add(holder)
                x.on(holder).erase_strays()
            return name, entry, holder

        return Names.of((placed(*row) for row in rows), self._aliased)

    def _tensor(self, form: Form, holder: Holder | None) -> Tensor | Blank:
        meta, view = self._blank(form.meta), form.view
        if holder is None or view is None:
            return meta
        if (geometry := self._geometries.get(key := (form.meta, view))) is None:
            geometry = self._geometries[key] = Geometry(meta.shape, view.strides, view.offset)
        terms = meta.dtype, geometry, holder, meta.layout, meta.lod
        return (
            StringTensor(*terms, view.string_slots) if meta.dtype.is_string else DenseTensor(*terms)
        )

    def _blank(self, meta: Meta) -> Blank:
        if (blank := self._blanks.get(meta)) is None:
            blank = self._blanks[meta] = meta.blank()
            charged(self._pool, blank.lod, force=True)
        return blank

    def _attrs(self, given: Mapping[str, str]) -> Attrs:
        return Attrs(given).charge(self._pool, force=True)

    def _monotonic(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self._lead_s
