"""Writes the journal's records. docs/memory-folder.md specifies them, and `replay` reads them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring
from typing import Any

from tensord_server.catalog import Commit, Contents, Entry, Leaf, Names, SetRecord
from tensord_server.store.memory_dir.locations import Locations
from tensord_server.store.snapshots.manifest import meta_row
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor

_RECORD_LEAVES = 8  # Of a rewrite, so that other threads get their turns in between.
_RECORD_PREFIXES = 512
_KNOWN_FORMS = 1024

_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def record(fields: Mapping[str, Any], **encoded: str) -> bytes:
    """`encoded` are fields that are JSON already."""
    parts = [f'"{name}":{text}' for name, text in encoded.items()]
    return f"{{{','.join([*parts, _json(fields)[1:-1]] if fields else parts)}}}".encode()


class Encoder:
    def __init__(self, locations: Locations, lead_s: float) -> None:
        """`lead_s` takes a time from the monotonic clock to the wall clock."""
        self._locations = locations
        self._lead_s = lead_s
        self._forms: dict[tuple[Any, ...], str] = {}  # Small feeds have few, again and again.

    def rows(self, leaves: Sequence[Leaf]) -> str:
        return f"[{','.join(map(self._leaf, leaves))}]"

    def commit(self, commit: Commit) -> bytes:
        fields: dict[str, Any] = {}
        encoded = {"bind": commit.rows} if commit.rows else {}
        if commit.cleared is not None:
            fields["clear"] = commit.cleared
        if commit.dropped:
            fields["drop"] = commit.dropped
        if commit.expired is not None:
            fields["expire"] = self._wall(commit.expired)
        if commit.retained is not None:
            version, encoded["older_rows"] = commit.retained
            fields["older"] = version.prefix, version.revision, version.attrs, version.nested
        if commit.sets:
            fields["sets"] = {p: found and self._set(*found) for p, found in commit.sets.items()}
        if commit.removals:
            fields["removals"] = commit.removals
        if commit.grown:
            fields["sizes"] = [(holder.slot, holder.nbytes) for holder in commit.grown]
        if commit.lods_kept:
            fields["lods"] = commit.lods_kept
        if commit.spaces:
            fields["spaces"] = commit.spaces
        revision = commit.bound_at or commit.revision
        if commit.rows and not fields:
            return f'{{"bind":{commit.rows},"revision":{revision}}}'.encode()
        return record({"revision": revision, **fields}, **encoded)

    def contents(self, contents: Contents) -> Iterator[bytes]:
        """Records that make all of it from nothing."""
        for part in contents.names.parts(_RECORD_LEAVES):
            yield record({}, bind=self.rows(part.leaves))
        for prefix, found in contents.sets.items():
            revisions: list[int] = []
            for revision, names, attrs, nested in reversed(contents.history.get(prefix, ())):
                revisions.insert(0, revision)
                sets = {prefix: self._set(found._replace(attrs={}), revisions)}
                fields = {"older": (prefix, revision, attrs, nested), "sets": sets}
                yield record(fields, older_rows=self.rows(names.leaves))
            yield record({"sets": {prefix: self._set(found, revisions)}})
        if contents.spaces:
            yield record({"spaces": contents.spaces})
        removals = list(contents.removals.items())
        for start in range(0, len(removals), _RECORD_PREFIXES):
            yield record({"removals": dict(removals[start : start + _RECORD_PREFIXES])})

    def staged(self, id: str, terms: Sequence[Any], members: Names) -> bytes:
        return record({"stage": (id, *terms)}, staged_rows=self.rows(members.leaves))

    def _leaf(self, leaf: Leaf) -> str:
        names, entries = encode_basestring(leaf.text[1:-1]), leaf.entries
        if len(entries) == 1:
            slot = self._locations.number_one(leaf.holders[0])
            return f"[{names},[{slot}],[{self._entry(entries[0])}],null]"
        distinct = {entry: number for number, entry in enumerate(dict.fromkeys(entries))}
        choices = [distinct[entry] for entry in entries] if len(distinct) > 1 else "null"
        slots = self._locations.number(leaf.holders)
        return f"[{names},{slots},[{','.join(map(self._entry, distinct))}],{choices}]"

    def _entry(self, entry: Entry) -> str:
        tensor, binding = entry.tensor, entry.binding
        if type(tensor) is not DenseTensor or tensor.lod or entry.declared:
            form = self._form(entry)
        elif (
            form := self._forms.get(key := (tensor.dtype.name, tensor.geometry, tensor.layout), "")
        ) == "":
            if len(self._forms) >= _KNOWN_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._form(entry)
        expires = "null" if binding.expires is None else binding.expires + self._lead_s
        return f"[{binding.revision},{expires},{form}]"

    def _form(self, entry: Entry) -> str:
        tensor, declared, view = entry.tensor, entry.declared, None
        if not isinstance(tensor, Blank):
            view = (*tensor.geometry[1:], tensor.slots if isinstance(tensor, StringTensor) else 0)
        meta = meta_row(tensor, "" if view else tensor.place)
        return _json((meta, view, declared and meta_row(declared, declared.place)))[1:-1]

    def _set(self, found: SetRecord, older: list[int]) -> tuple[Any, ...]:
        expires = self._wall(found.expires)
        return found.revision, expires, found.attrs, found.version, found.keep, older

    def _wall(self, moment: float | None) -> float | None:
        return None if moment is None else moment + self._lead_s
