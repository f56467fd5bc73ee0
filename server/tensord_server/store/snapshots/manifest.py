"""The manifest: all of a snapshot but its holders' bytes. docs/snapshots.md specifies it.

Rows are encoded a few hundred to a line, so that other threads get their turns in between.
"""

import base64
import hashlib
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensord._common.dtypes import parse_dtype
from tensord.errors import InvalidArgument
from tensord_server.catalog import Binding, Contents, Entry, Names, Retained, SetRecord
from tensord_server.catalog.names import prefixes
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holder_map import HolderMap
from tensord_server.memory.holders import Holder
from tensord_server.store.snapshots.folder import create, sync, unreadable
from tensord_server.store.snapshots.packs import Extent
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor

VERSION = 3  # Every manifest of an earlier version is one of this.
_HEADER = re.compile(rb"tensord snapshot ([0-9]{1,9})\n")
_TENSORS = re.compile(rb'\["tensors(?: ([0-9]{1,9}))?"')
_TRAILER_BYTES = len("sha256 \n") + 64
_LINE_ROWS = 512


class View(NamedTuple):
    """How a tensor lies on the holder that has this position in the manifest."""

    holder: int
    strides: list[int]
    offset: int
    slots: int


@dataclass(slots=True)
class Manifest:
    """A manifest as read. Its tensors stay text until they are asked for, which is far smaller."""

    contents: Contents = field(default_factory=Contents)
    packs: dict[int, int] = field(default_factory=dict)  # Number to size.
    extents: list[Extent] = field(default_factory=list)
    spilled: set[int] = field(default_factory=set)  # Positions in `extents`.
    lag_s: float = field(default_factory=lambda: time.monotonic() - time.time())
    older: list[tuple[str, Retained]] = field(default_factory=list)  # With no names yet.
    # By the position of their version in `older`. Those of the present names are under None.
    tensor_lines: dict[int | None, list[bytes]] = field(default_factory=dict)

    def part(self, wants: Callable[[str, int], bool], sets: Collection[str]) -> "Manifest":
        """The names that are wanted at their revisions, and the sets at or under those prefixes."""
        lines = []
        for line in self.tensor_lines.get(None, ()):
            rows = [
                row
                for row in json.loads(line)[1]
                if wants(row[0], max(row[1], self.extents[row[4][0]].revision if row[4] else 0))
            ]
            lines.append(json.dumps(["tensors", rows]).encode())
        records = self.contents.sets.items()
        kept = {p: record for p, record in records if any(x in sets for x in prefixes(p))}
        tensor_lines = {**self.tensor_lines, None: lines}
        return replace(self, contents=Contents(sets=kept), tensor_lines=tensor_lines)

    def tensors(self, version: int | None = None) -> Iterator[tuple[str, Entry, View | None]]:
        """Each entry is a blank, which belongs on a holder if it has a view.

        Neighbours that differ in nothing but their names and holders come with the same entry.
        """
        for line in self.tensor_lines.get(version, ()):
            entries: dict[str, Entry] = {}
            for name, bound, expires, meta, view, declared in json.loads(line)[1]:
                form = (
                    name if meta[4] else repr((bound, expires, meta, view and view[1:], declared))
                )
                if (entry := entries.get(form)) is None:
                    expires = _shifted(expires, self.lag_s) if version is None else None
                    binding = Binding(expires, bound)
                    entry = entries[form] = Entry(
                        blank_of(meta), declared and blank_of(declared), binding
                    )
                if view is not None and not 0 <= view[0] < len(self.extents):
                    raise ValueError(f"{name!r} lies on the unknown holder {view[0]}")
                yield name, entry, view and View(*view)


def on_view(meta: Tensor | Blank, view: View, holder: Holder) -> Tensor:
    geometry = Geometry(meta.shape, tuple(view.strides), view.offset)
    if meta.dtype.is_string:
        return StringTensor(meta.dtype, geometry, holder, meta.layout, meta.lod, view.slots)
    return DenseTensor(meta.dtype, geometry, holder, meta.layout, meta.lod)


@contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """For whatever takes the rows of a manifest apart."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise unreadable(path, f"it is malformed: {error}") from None


def write(
    path: Path, contents: Contents, packs: Mapping[int, int], extents: Mapping[Holder, Extent]
) -> None:
    """Writes and syncs the file."""
    digest = hashlib.sha256()
    with create(path) as file:
        for line in _lines(contents, packs, extents):
            data = f"{line}\n".encode()
            digest.update(data)
            file.write(data)
        file.write(f"sha256 {digest.hexdigest()}\n".encode())
        sync(file)


def _lines(
    contents: Contents, packs: Mapping[int, int], extents: Mapping[Holder, Extent]
) -> Iterator[str]:
    positions = HolderMap[int]()
    for position, holder in enumerate(extents):
        positions[holder] = position
    lead = time.time() - time.monotonic()

    def tensors(names: Names) -> Iterator[tuple[Any, ...]]:
        for name, entry, holder in names.rows():
            tensor, view = entry.tensor, None
            if holder is None or isinstance(tensor, Blank):
                place = tensor.place
            else:
                place = extents[holder].place  # The holder may have moved since.
                slots = tensor.slots if isinstance(tensor, StringTensor) else 0
                view = (positions[holder], *tensor.geometry[1:], slots)
            declared = entry.declared and meta_row(entry.declared, entry.declared.place)
            expires = _shifted(entry.expires, lead)
            yield name, entry.binding.revision, expires, meta_row(tensor, place), view, declared

    keeps = [(prefix, record.keep) for prefix, record in contents.sets.items() if record.keep > 1]
    older = [(prefix, one) for prefix, versions in contents.history.items() for one in versions]
    tables: dict[str, Iterable[Any]] = {
        "revision": [contents.revision],
        "packs": packs.items(),
        "holders": (extent[: 7 if extent.was_mapped else 6] for extent in extents.values()),
        "spilled": (position for holder, position in positions.items() if holder.is_spilled),
        "tensors": tensors(contents.names),
        "sets": (
            (prefix, record.revision, _shifted(record.expires, lead), dict(record.attrs))
            for prefix, record in contents.sets.items()
        ),
        "versions": ((prefix, r.version) for prefix, r in contents.sets.items() if r.version),
        "losses": contents.removals.items(),
        "spaces": ((prefix, *policy) for prefix, policy in contents.spaces.items()),
        "keeps": keeps,
        "history": ((prefix, one.revision, dict(one.attrs), one.nested) for prefix, one in older),
        **{f"tensors {at}": tensors(one.names) for at, (_, one) in enumerate(older)},
    }
    yield f"tensord snapshot {VERSION}"
    for table, all_rows in tables.items():
        remaining = iter(all_rows)
        while rows := list(itertools.islice(remaining, _LINE_ROWS)):
            yield json.dumps([table, rows], separators=(",", ":"))


def meta_row(meta: Tensor | Blank, place: str) -> tuple[Any, ...]:
    lod = [base64.b64encode(level.astype("<i8").tobytes()).decode() for level in meta.lod]
    return meta.dtype.name, meta.shape, place, meta.layout, lod


def _shifted(expires: float | None, by: float) -> float | None:
    """Takes a time between the monotonic clock and the wall clock."""
    return None if expires is None else expires + by


def read(path: Path) -> Manifest:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, str(error.strerror)) from None
    if (header := _HEADER.match(data)) is None:
        raise unreadable(path, "it is damaged: it does not begin as a manifest does")
    if int(header[1]) > VERSION:
        raise InvalidArgument(
            f"cannot restore {path}: its format, version {int(header[1])}, is newer than this "
            f"server's, version {VERSION}; upgrade tensord"
        )
    trailer = data[-_TRAILER_BYTES:]
    if not trailer.startswith(b"sha256 "):
        raise unreadable(path, "it is truncated or damaged: it does not end with a checksum")
    digest = hashlib.sha256(memoryview(data)[:-_TRAILER_BYTES]).hexdigest()
    if trailer != f"sha256 {digest}\n".encode():
        raise unreadable(path, "it is damaged: it fails its checksum")
    manifest = Manifest()
    with well_formed(path):
        for line in data.splitlines()[1:-1]:
            if found := _TENSORS.match(line):
                version = int(found[1]) if found[1] else None
                manifest.tensor_lines.setdefault(version, []).append(line)
            else:
                _read_rows(manifest, *json.loads(line))
    return manifest


def _read_rows(manifest: Manifest, table: str, rows: list[Any]) -> None:
    contents = manifest.contents
    match table:
        case "revision":
            (contents.revision,) = rows
        case "packs":
            manifest.packs.update(rows)
        case "holders":
            for row in rows:
                row[4] = sys.intern(row[4])
                manifest.extents.append(Extent(*row))
        case "spilled":
            manifest.spilled.update(rows)
        case "sets":
            for prefix, revision, expires, attrs in rows:
                contents.sets[prefix] = SetRecord(
                    attrs, _shifted(expires, manifest.lag_s), revision
                )
        case "versions":
            for prefix, version in rows:
                contents.sets[prefix] = contents.sets[prefix]._replace(version=version)
        case "keeps":
            for prefix, keep in rows:
                contents.sets[prefix] = contents.sets[prefix]._replace(keep=keep)
        case "history":
            manifest.older += ((prefix, Retained(at, Names(), *rest)) for prefix, at, *rest in rows)
        case "spaces":
            contents.spaces.update((prefix, Policy(*policy)) for prefix, *policy in rows)
        case "losses":
            contents.removals.update(rows)
        case _:
            raise ValueError(f"it has the unknown table {table!r}")


def blank_of(row: list[Any]) -> Blank:
    dtype, shape, place, layout, levels = row
    lod = tuple(np.frombuffer(base64.b64decode(level), "<i8") for level in levels)
    return Blank(parse_dtype(dtype), tuple(shape), sys.intern(place), sys.intern(layout), lod)
