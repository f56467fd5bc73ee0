"""The stored form of a commit, and its encoder. docs/records.md specifies the JSON.

A journal is one record for each commit. A snapshot has the records that make its catalog from
nothing. Both name a holder by a number, its *slot*, and give times on the wall clock.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from tensord._common.dtypes import parse_dtype
from tensord_server.catalog import Change, Contents, Entry, Leaf, SetRecord, Version
from tensord_server.catalog.names import covers
from tensord_server.memory.holders import Holder
from tensord_server.tensors.geometry import check_shape
from tensord_server.tensors.tensor import Blank, StringTensor, Tensor

_RECORD_LEAVES = 8  # So that other threads get their turns between two records.
_RECORD_PREFIXES = 512

Whole = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Texts = dict[str, str]


class Meta(Struct, array_like=True, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    place: str  # Empty for a tensor with memory, whose holder has the place.
    layout: str
    lod: tuple[bytes, ...]

    @staticmethod
    def of(x: Tensor | Blank) -> "Meta":
        lod = tuple([level.astype("<i8").tobytes() for level in x.lod]) if x.lod else ()
        return Meta(x.dtype.name, x.shape, x.place if isinstance(x, Blank) else "", x.layout, lod)

    def blank(self) -> Blank:
        shape, lod = (
            check_shape(self.shape, 1, free=True),
            (np.frombuffer(x, "<i8") for x in self.lod),
        )
        return Blank(
            parse_dtype(self.dtype), shape, self.place, sys.intern(self.layout), tuple(lod)
        )


class View(Struct, array_like=True, frozen=True, gc=False):
    """How a tensor lies on its holder."""

    strides: tuple[int, ...]
    offset: Whole
    string_slots: Whole


class Form(Struct, array_like=True, eq=False, gc=False):
    """What some names have in common."""

    revision: Whole  # 0: the record's.
    expires: float | None
    meta: Meta
    view: View | None  # With none, they have no memory.
    declared: Meta | None


class Rows(Struct, array_like=True, gc=False):
    names: str  # With line feeds between them.
    slots: list[Whole]
    forms: list[Form]
    choices: list[Whole] | None  # Each name's position in `forms`, unless there is only one.


class Older(Struct, array_like=True):
    """A version that joins its set's history."""

    prefix: str
    revision: Whole
    attrs: Texts
    nested: dict[str, tuple[Texts, Whole]] = {}


class Staged(Struct, array_like=True):
    """A cluster's version that etcd may be about to name."""

    id: str
    prefix: str
    attrs: Texts
    keep: Whole
    is_own: bool


class Set(Struct, array_like=True):
    revision: Whole
    expires: float | None
    attrs: Texts
    version: str
    keep: Whole
    older: list[Whole]  # Revisions.


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One commit, or a part of a catalog. The fields apply in this order."""

    revision: Whole = 0
    sizes: Sequence[tuple[Whole, Whole]] = ()
    clear: str | None = None
    drop: Sequence[str] = ()
    expire: float | None = None
    bind: Sequence[Rows] = ()
    lods: Sequence[str] = ()
    older: Older | None = None
    older_rows: Sequence[Rows] = ()
    sets: Mapping[str, Set | None] | None = None
    removals: Mapping[str, Whole] | None = None
    spaces: Mapping[str, tuple[Whole | None, bool] | None] | None = None
    detach: tuple[Whole, Whole] | None = None
    stage: Staged | None = None
    staged_rows: Sequence[Rows] = ()
    unstage: str = ""
    disk: str | None = None


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Record).decode


def clock_lead_s() -> float:
    """Returns what takes a time from the monotonic clock to the wall clock."""
    return time.time() - time.monotonic()


class Encoder:
    def __init__(self, slots_of: Callable[[Sequence[Holder | None]], list[int]]) -> None:
        self._slots_of = slots_of
        self._lead_s = clock_lead_s()

    def rows(self, leaves: Iterable[Leaf]) -> list[Rows]:
        return [self._rows(leaf) for leaf in leaves]

    def change(self, change: Change, rows: Any) -> Record:
        """Returns a commit's record but for what `complete` adds. `rows` may be encoded already."""
        record = Record(clear=change.cleared, drop=change.dropped or (), spaces=change.spaces)
        if change.grown is not None:
            rows, record.lods = self._appended(change)
        record.bind = rows or self.rows(change.added or change.renewed) or ()
        record.expire = self._wall(change.expired)
        if change.older is not None:
            self._add_older(record, change.older)
        return record

    def complete(self, record: Record, change: Change) -> Record:
        """Adds what is known only once the commit has been made."""
        record.revision, record.removals = (
            change.bound_at or change.revision,
            change.removals or None,
        )
        if change.sets:
            cleared = change.cleared  # The sets that went with that need no mention.
            sets = (
                (p, x) for p, x in change.sets.items() if x or not (cleared and covers(cleared, p))
            )
            record.sets = {prefix: found and self._set(found) for prefix, found in sets}
        if change.grown:
            record.sizes = [(holder.slot, holder.nbytes) for holder in change.grown]
        return record

    def contents(self, contents: Contents) -> Iterator[Record]:
        """Yields the records that make all of a catalog from nothing."""
        for part in contents.names.parts(_RECORD_LEAVES):
            yield Record(bind=self.rows(part.leaves))
        for prefix, found in contents.sets.items():
            for at in reversed(range(len(found.older))):
                so_far = self._set(found._replace(attrs={}, older=found.older[at:]))
                yield self._add_older(Record(sets={prefix: so_far}), found.older[at])
            yield Record(sets={prefix: self._set(found)})
        yield Record(spaces=contents.spaces)
        removals = list(contents.removals.items())
        for start in range(0, len(removals), _RECORD_PREFIXES):
            yield Record(removals=dict(removals[start : start + _RECORD_PREFIXES]))

    def staged(self, version: Version, is_own: bool) -> Record:
        stage = Staged(version.id, version.prefix, dict(version.attrs), version.keep or 1, is_own)
        return Record(stage=stage, staged_rows=self.rows(version.members.leaves))

    def _add_older(self, record: Record, version: Version) -> Record:
        nested = {prefix: (dict(attrs), keep) for prefix, (attrs, keep) in version.nested.items()}
        record.older = Older(version.prefix, version.revision, dict(version.attrs), nested)
        record.older_rows = self.rows(version.members.leaves)
        return record

    def _appended(self, change: Change) -> tuple[list[Rows], list[str]]:
        """Returns an append's rows, and the names whose LoDs have only their new offsets there."""
        leaves, continued = [], []
        for name, new, old in zip(change.names, change.added, change.removed, strict=True):
            (entry,), had = new.entries, old.entries[0].tensor
            if isinstance(had, Tensor) and had.lod:
                lod = tuple(
                    x[len(kept) :] for x, kept in zip(entry.tensor.lod, had.lod, strict=True)
                )
                entry = replace(entry, tensor=replace(entry.tensor, lod=lod))
                continued.append(name)
            leaves.append(Leaf.single(name, entry))
        return self.rows(leaves), continued

    def _rows(self, leaf: Leaf) -> Rows:
        distinct, choices = dict.fromkeys(leaf.entries), None
        if len(distinct) > 1:
            numbers = {entry: number for number, entry in enumerate(distinct)}
            choices = [numbers[entry] for entry in leaf.entries]
        forms = list(map(self._form, distinct))
        return Rows(leaf.text[1:-1], self._slots_of(leaf.holders), forms, choices)

    def _form(self, entry: Entry) -> Form:
        x, view = entry.tensor, None
        if not isinstance(x, Blank):
            slots = x.slots if isinstance(x, StringTensor) else 0
            view = View(x.geometry.strides, x.geometry.offset, slots)
        declared = Meta.of(entry.declared) if entry.declared else None
        return Form(entry.binding.revision, self._wall(entry.expires), Meta.of(x), view, declared)

    def _set(self, found: SetRecord) -> Set:
        older, expires = [version.revision for version in found.older], self._wall(found.expires)
        return Set(found.revision, expires, dict(found.attrs), found.version, found.keep, older)

    def _wall(self, moment: float | None) -> float | None:
        return None if moment is None else moment + self._lead_s
