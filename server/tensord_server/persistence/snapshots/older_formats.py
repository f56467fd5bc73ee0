"""Turns the tables of a manifest of version 1 or 2 into records."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tensord_server.persistence.records import Record

_TABLES = {"tensors", "sets", "versions", "losses", "spaces", "keeps", "history"}


def records(lines: Iterable[bytes]) -> Iterator[Record]:
    tables = defaultdict[str, list[Any]](list)
    for table, rows in map(json.loads, lines):
        if table == "tensors":  # There may be millions.
            yield _record(bind=[_rows(rows)])
        elif table.partition(" ")[0] in _TABLES:
            tables[table] += rows
        else:
            raise ValueError(f"it has the unknown table {table!r}")
    ids, keeps = dict(tables["versions"]), dict(tables["keeps"])
    history = defaultdict[str, list[Any]](list)
    for at, older in enumerate(tables["history"]):
        history[older[0]].insert(0, (older, sorted(tables[f"tensors {at}"])))
    for prefix, revision, expires, attrs in tables["sets"]:
        found: list[Any] = [revision, expires, attrs, ids.get(prefix, ""), keeps.get(prefix, 1), []]
        for older, rows in history[prefix]:
            found[-1].insert(0, older[1])
            yield _record(
                older=older, older_rows=[_rows(rows)] if rows else [], sets={prefix: found}
            )
        yield _record(sets={prefix: found})
    spaces = {prefix: policy for prefix, *policy in tables["spaces"]}
    yield _record(spaces=spaces, removals=dict(tables["losses"]))


def _rows(rows: list[Any]) -> list[Any]:
    """Returns the JSON of `Rows`, in which neighbours with equal meta share a form."""
    slots, forms, choices = [], list[Any](), []
    for _, revision, expires, meta, view, declared in rows:
        if (form := [revision, expires, meta, view and view[1:], declared]) not in forms[-1:]:
            forms.append(form)
        slots.append(view[0] + 1 if view else 0)
        choices.append(len(forms) - 1)
    return ["\n".join(row[0] for row in rows), slots, forms, choices]


def _record(**fields: Any) -> Record:
    return msgspec.convert(fields, Record)
