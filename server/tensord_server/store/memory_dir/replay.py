"""Reads a journal's records into the state that they leave. It trusts none, and changes nothing."""

import bisect
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sortedcontainers import SortedDict

from tensord_server.catalog import SetRecord
from tensord_server.catalog.frozen import Nested
from tensord_server.catalog.names import check_names, check_prefix, span
from tensord_server.memory.accounts import Policy
from tensord_server.store.memory_dir import journal
from tensord_server.store.memory_dir.folder import DISK_STEM, JOURNAL, Folder
from tensord_server.store.snapshots.manifest import blank_of
from tensord_server.tensors.geometry import Geometry, check_shape
from tensord_server.tensors.tensor import Blank

_DISK = re.compile(f"/([^\0]*/)?{DISK_STEM}[0-9a-f]+")
_ROUNDING_S = 0.001  # Of a time that has gone to the wall clock and back.
_FLAWS = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError
_FIELDS = {"revision", "clear", "drop", "expire", "bind", "older", "older_rows", "sets"}
_FIELDS |= {"removals", "detach", "stage", "staged_rows", "unstage", "disk", "spaces", "sizes"}
_FIELDS |= {"lods"}


@dataclass(slots=True, eq=False)
class Form:
    """What some names have in common."""

    record: int  # The position of the one that bound them.
    revision: int
    expires: float | None  # On the wall clock.
    meta: Blank
    geometry: Geometry | None  # With none, they have no memory.
    string_slots: int
    declared: Blank | None
    growing: list[bytearray] | None = None  # The LoD's levels, while appends add to them.


Row = tuple[str, Form, int]  # The last is its holder's slot, or 0.


@dataclass(slots=True, eq=False)
class Saved:
    """An older or a staged version."""

    prefix: str
    attrs: dict[str, str]
    rows: list[Row]
    revision: int = 0
    keep: int = 1
    is_own: bool = False
    nested: Nested = field(default_factory=dict)
    copies: dict[int, int] = field(default_factory=dict)  # For slots that it has been parted from.

    def settle(self) -> None:
        def last(slot: int) -> int:
            for _ in range(len(self.copies)):
                if slot not in self.copies:
                    break
                slot = self.copies[slot]
            return slot

        if self.copies:
            self.rows = [(name, form, last(slot)) for name, form, slot in self.rows]


@dataclass(slots=True)
class State:
    end: int = 0
    revision: int = 0
    weight: int = 0  # The rows that the journal has, dead or alive.
    disk: str = ""  # The path of that place's file.
    rows: list[Row] = field(default_factory=list)
    sets: Any = field(default_factory=SortedDict)  # Prefix to SetRecord, on the wall clock.
    removals: Any = field(default_factory=SortedDict)
    history: dict[str, list[Saved]] = field(default_factory=dict)
    staged: dict[str, Saved] = field(default_factory=dict)
    spaces: dict[str, Policy] = field(default_factory=dict)
    # By slot, what the last commit has grown holders to. Their cells are written after its record.
    sizes: dict[int, int] = field(default_factory=dict)
    sized_at: int = 0

    def versions(self) -> list[Saved]:
        return [*(one for older in self.history.values() for one in older), *self.staged.values()]

    def all_rows(self) -> Iterator[Row]:
        for rows in (self.rows, *(version.rows for version in self.versions())):
            yield from rows


def replay(folder: Folder) -> State:
    end, revision, records = journal.read(folder)
    replayer = _Replayer(State(end, revision))
    for number, text in enumerate(records):
        try:
            replayer.apply(number, json.loads(text))
        except _FLAWS as error:
            cause = f"it is malformed: record {number} gives {error!r:.200}"
            raise folder.refusal(JOURNAL, cause) from None
    return replayer.finish()


class _Replayer:
    def __init__(self, state: State) -> None:
        self._state = state
        self._names = SortedDict()  # To their rows.
        self._expiries: list[tuple[int, float]] = []  # Later records, with earlier times.
        self._forms: dict[str, tuple[Any, ...]] = {}

    def apply(self, number: int, fields: dict[str, Any]) -> None:
        state, names = self._state, self._names
        if unknown := fields.keys() - _FIELDS:
            raise ValueError(f"the unknown field {min(unknown)!r}")
        revision = _whole(fields.get("revision", 0))
        state.weight += 1
        if revision:
            sizes = fields.get("sizes", ())
            state.sizes, state.sized_at = {_whole(s): _whole(n) for s, n in sizes}, revision
        known = {prefix: state.history.get(prefix, []) for prefix in fields.get("sets", ())}
        if "clear" in fields:
            self._clear(check_prefix(fields["clear"]))
        for name in fields.get("drop", ()):
            names.pop(name, None)
        if "expire" in fields:
            while self._expiries and self._expiries[-1][1] <= fields["expire"]:
                self._expiries.pop()
            self._expiries.append((number, float(fields["expire"])))
        if "bind" in fields:
            bound = {row[0]: row for row in self._rows(number, revision, fields["bind"])}
            for name in fields.get("lods", ()):
                _continue_lod(names[name][1], bound[name][1])
            names.update(bound)
        if "older" in fields:
            prefix, at, attrs, *more = fields["older"]
            rows = self._members(prefix, number, fields["older_rows"])
            saved = Saved(prefix, _attrs(attrs), rows, _whole(at))
            for nested, (attrs, keep) in dict(*more).items():
                saved.nested = {**saved.nested, check_prefix(nested): (_attrs(attrs), _whole(keep))}
            known[prefix] = [*known[prefix], saved]
        for prefix, found in fields.get("sets", {}).items():
            self._put_set(check_prefix(prefix), found, known[prefix])
        for prefix, at in fields.get("removals", {}).items():
            state.removals.pop(prefix, None)
            if _whole(at):
                state.removals[prefix] = at
        for prefix, policy in fields.get("spaces", {}).items():
            state.spaces.pop(prefix and check_prefix(prefix), None)
            if policy is not None:
                quota, evicts = policy
                state.spaces[prefix] = Policy(
                    quota if quota is None else _whole(quota), bool(evicts)
                )
        if "detach" in fields:
            slot, copy = map(_whole, fields["detach"])
            for version in (one for older in state.history.values() for one in older):
                self._detach(version, slot, copy)
        if "stage" in fields:
            id, prefix, attrs, keep, is_own = fields["stage"]
            rows = self._members(prefix, number, fields["staged_rows"])
            state.staged[str(id)] = Saved(
                prefix, _attrs(attrs), rows, 0, _whole(keep), bool(is_own)
            )
        state.staged.pop(fields.get("unstage", ""), None)
        state.disk = fields.get("disk", state.disk)
        if "disk" in fields and state.disk != "" and not _DISK.fullmatch(state.disk):
            raise ValueError("a disk file of another name")

    def finish(self) -> State:
        state, expiries = self._state, self._expiries
        numbers = [number for number, _ in expiries]

        def has_expired(form: Form) -> bool:
            later = bisect.bisect(numbers, form.record)
            return later < len(expiries) and (form.expires or 0) <= expiries[later][1] + _ROUNDING_S

        rows = map(self._names.__getitem__, self._names)
        state.rows = [row for row in rows if row[1].expires is None or not has_expired(row[1])]
        for _, form, _ in state.rows:
            if form.growing:
                form.meta.lod = tuple(np.frombuffer(level, "<i8") for level in form.growing)
        for version in state.versions():
            version.settle()
        return state

    def _clear(self, prefix: str) -> None:
        state, bounds = self._state, span(prefix)
        for name in list(self._names.irange(*bounds, inclusive=(True, False))):
            del self._names[name]
        for table in (state.sets, state.removals):
            for nested in [prefix, *table.irange(*bounds, inclusive=(True, False))]:
                table.pop(nested, None)
                state.history.pop(nested, None)

    def _put_set(self, prefix: str, found: Any, known: list[Saved]) -> None:
        state = self._state
        state.sets.pop(prefix, None)
        state.history.pop(prefix, None)
        if found is not None:
            revision, expires, attrs, version, keep, older = found
            terms = _moment(expires), _whole(revision), str(version), _whole(keep)
            state.sets[prefix] = SetRecord(_attrs(attrs), *terms)
            if older:
                by_revision = {one.revision: one for one in known}
                state.history[prefix] = [by_revision[at] for at in older]

    def _detach(self, version: Saved, slot: int, copy: int) -> None:
        if copy in version.copies:  # That slot has had another holder before.
            version.settle()
            version.copies.clear()
        version.copies.setdefault(slot, copy)

    def _members(self, prefix: str, number: int, leaves: Iterable[Any]) -> list[Row]:
        rows = self._rows(number, 0, leaves)
        names = [name for name, _, _ in rows]
        if names != sorted(set(names)) or not all(x.startswith(f"{prefix}/") for x in names):
            raise ValueError("members that are out of order")
        return rows

    def _rows(self, number: int, revision: int, leaves: Iterable[Any]) -> list[Row]:
        rows: list[Row] = []
        for text, slots, given, choices in leaves:
            check_names(names := text.split("\n"))
            forms = [self._form(number, revision, *one) for one in given]
            chosen = forms * len(names) if choices is None else [forms[at] for at in choices]
            if set(map(type, slots)) != {int}:
                raise ValueError("slots that are no integers")
            rows += zip(names, chosen, slots, strict=True)
        self._state.weight += len(rows)
        return rows

    def _form(self, number: int, default: int, revision: int, expires: Any, *rest: Any) -> Form:
        """Very many names may have been fed one by one, with the same meta."""
        meta, view, declared = rest
        if meta[4] or (parts := self._forms.get(key := repr(rest))) is None:
            blank, geometry, slots = _blank(meta), None, 0
            if view is not None:
                strides = tuple(int(step) for _, step in zip(blank.shape, view[0], strict=True))
                geometry, slots = Geometry(blank.shape, strides, _whole(view[1])), _whole(view[2])
            parts = blank, geometry, slots, declared and _blank(declared)
            if not meta[4]:
                self._forms[key] = parts
        return Form(number, _whole(revision) or default, _moment(expires), *parts)


def _continue_lod(old: Form, new: Form) -> None:
    """Puts the name's old offsets before those that its new form has added."""
    new.growing = old.growing or [bytearray(level) for level in old.meta.lod]
    for level, added in zip(new.growing, new.meta.lod, strict=True):
        level += added.tobytes()


def _blank(row: Any) -> Blank:
    blank = blank_of(row)
    check_shape([-1 if dim == -1 else _whole(dim) for dim in blank.shape], 1, free=True)
    return blank


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r:.40} for a whole number")
    return value


def _moment(value: Any) -> float | None:
    return None if value is None else float(value)


def _attrs(given: dict[str, str]) -> dict[str, str]:
    "".join([*given, *given.values()])  # It refuses all but strings.
    return given
