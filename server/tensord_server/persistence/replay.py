"""Reads records into the state that they leave. It trusts none of them, and takes no memory."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from sortedcontainers import SortedDict

from tensord.errors import InvalidArgument, OutOfMemory
from tensord_server.catalog.names import check_names, check_prefix, span
from tensord_server.memory.accounts import Policy
from tensord_server.persistence.records import Form, Meta, Older, Record, Rows, Staged

# What a malformed record raises.
FLAWS = msgspec.MsgspecError, ValueError, TypeError, LookupError, OverflowError, RecursionError
_ROUNDING_S = 0.001  # Of a time that has gone to the wall clock and back.

Row = tuple[str, Form, int]  # The last is its holder's slot, or 0.


class State:
    """Call `apply` for each record, and then `finish`."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.sets = SortedDict()  # By prefix, each `Set`.
        self.removals = SortedDict()
        self.spaces: dict[str, Policy] = {}
        self.history: dict[str, list[tuple[Older, list[Row]]]] = {}  # Newest first.
        self.staged: dict[str, tuple[Staged, list[Row]]] = {}
        self.disk = ""  # The path of that place's file.
        self.weight = 0  # The rows that the records have, dead or alive.
        # By slot, what the last commit has grown holders to, and that commit's revision.
        self.sizes: dict[int, int] = {}
        self.sized_at = 0
        self._names: Any = {}  # To their rows. It is sorted once a record needs a range of it.
        self._deadlines: list[tuple[float, str]] = []  # A heap.
        self._lods: dict[Form, list[bytearray]] = {}  # Those that appends have added to.
        self._metas: dict[Meta, Meta] = {}  # Very many names may have been fed with equal ones.
        self._positions: dict[object, dict[int, list[int]]] = {}  # In each version's rows, by slot.

    def apply(self, record: Record) -> None:
        self.weight += 1
        if record.revision:
            self.sizes, self.sized_at = dict(record.sizes), record.revision
        known = {prefix: list(self.history.get(prefix, ())) for prefix in record.sets or ()}
        if record.clear is not None:
            self._clear(check_prefix(record.clear))
        for name in record.drop:
            self._names.pop(name, None)
        if record.expire is not None:
            self._expire(record.expire + _ROUNDING_S)
        self._bind(self._rows(record.bind, record.revision), record.lods)
        if older := record.older:
            known[older.prefix].append((older, self._members(older.prefix, record.older_rows)))
            check_names(list(older.nested))
        for prefix, found in (record.sets or {}).items():
            self.sets.pop(check_prefix(prefix), None)
            self.history.pop(prefix, None)
            if found is not None:
                by_revision = {version[0].revision: version for version in known[prefix]}
                self.sets[prefix], self.history[prefix] = (
                    found,
                    [by_revision[x] for x in found.older],
                )
        for prefix, revision in (record.removals or {}).items():
            self.removals.pop(prefix, None)
            if revision:
                self.removals[prefix] = revision
        for prefix, policy in (record.spaces or {}).items():
            self.spaces.pop(prefix and check_prefix(prefix), None)
            if policy is not None:
                self.spaces[prefix] = Policy(*policy)
        if record.detach is not None:
            self._detach(*record.detach)
        if stage := record.stage:
            self.staged[stage.id] = stage, self._members(stage.prefix, record.staged_rows)
        self.staged.pop(record.unstage, None)
        self.disk = self.disk if record.disk is None else record.disk

    def finish(self) -> "State":
        for form, levels in self._lods.items():
            form.meta = msgspec.structs.replace(form.meta, lod=tuple(map(bytes, levels)))
        self.rows = [self._names[name] for name in sorted(self._names)]
        self._names, self._lods, self._metas, self._positions = {}, {}, {}, {}
        return self

    def all_rows(self) -> Iterator[Row]:
        versions = itertools.chain(*self.history.values(), self.staged.values())
        return itertools.chain(self.rows, *(rows for _, rows in versions))

    def check_fit(
        self, what: str, places: Collection[str], needed: Mapping[str, int], most: int
    ) -> None:
        """Refuses too many names, or a missing place. `needed` has a slot for each place in use."""
        if (count := sum(1 for _ in self.all_rows()) + len(self.sets)) > most:
            raise OutOfMemory(
                f"{what}: it has {count} tensors and sets, and the limit is {most}; "
                "raise --max-tensors"
            )
        lacking = {slot: place for place, slot in needed.items() if place not in places}
        for name, form, slot in self.all_rows():
            blanks = (
                form.declared.place if form.declared else "",
                "" if form.view else form.meta.place,
            )
            for place in (lacking.get(slot), *blanks):
                if place and place not in places:
                    raise InvalidArgument(
                        f"{what}: {name!r} belongs on {place}, a place that this server lacks; "
                        f"add --place {place}=..."
                    )

    def _clear(self, prefix: str) -> None:
        if not isinstance(self._names, SortedDict):
            self._names = SortedDict(self._names)
        for name in list(self._names.irange(*span(prefix), inclusive=(True, False))):
            del self._names[name]
        for table in (self.sets, self.removals):
            for nested in [prefix, *table.irange(*span(prefix), inclusive=(True, False))]:
                table.pop(nested, None)
                self.history.pop(nested, None)

    def _expire(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            expires, name = heapq.heappop(self._deadlines)
            if name in self._names and self._names[name][1].expires == expires:
                del self._names[name]

    def _bind(self, rows: list[Row], continued: Sequence[str]) -> None:
        """Binds rows. Those of the `continued` names have only the offsets that their LoDs gain."""
        bound = {row[0]: row for row in rows}
        for name in continued:
            old, new = self._names[name][1], bound[name][1]
            levels = self._lods[new] = self._lods.pop(old, []) or [*map(bytearray, old.meta.lod)]
            for level, added in zip(levels, new.meta.lod, strict=True):
                level += added
        self._names.update(bound)
        for name, form, _ in rows:
            if form.expires is not None:
                heapq.heappush(self._deadlines, (form.expires, name))

    def _detach(self, slot: int, copy: int) -> None:
        for older, rows in itertools.chain(*self.history.values()):
            if (positions := self._positions.get(key := (older.prefix, older.revision))) is None:
                positions = self._positions[key] = defaultdict(list)
                for at, (_, _, own) in enumerate(rows):
                    positions[own].append(at)
            if moved := positions.pop(slot, None):
                positions[copy] = moved
                for at in moved:
                    rows[at] = (*rows[at][:2], copy)

    def _members(self, prefix: str, given: Iterable[Rows]) -> list[Row]:
        rows = self._rows(given, 0)
        names = [name for name, _, _ in rows]
        if names != sorted(set(names)) or not all(x.startswith(f"{prefix}/") for x in names):
            raise ValueError("members that are out of order")
        return rows

    def _rows(self, given: Iterable[Rows], revision: int) -> list[Row]:
        rows: list[Row] = []
        for some in given:
            check_names(names := some.names.split("\n"))
            for form in some.forms:
                form.revision, form.meta = form.revision or revision, self._checked(form.meta)
                form.declared = form.declared and self._checked(form.declared)
                if form.view and len(form.view.strides) != len(form.meta.shape):
                    raise ValueError("strides of another rank than the shape")
            choices = [0] * len(names) if some.choices is None else some.choices
            rows += zip(names, map(some.forms.__getitem__, choices), some.slots, strict=True)
        self.weight += len(rows)
        return rows

    def _checked(self, meta: Meta) -> Meta:
        if (known := self._metas.get(meta)) is None:
            meta.blank()
            if not meta.lod:
                self._metas[meta] = meta
        return known or meta
