"""The manifest: a catalog's records, and where each holder's bytes lie. See docs/snapshots.md."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tensord.errors import InvalidArgument
from tensord_server.catalog import Contents
from tensord_server.memory.holder_map import HolderMap
from tensord_server.memory.holders import Holder
from tensord_server.persistence import records
from tensord_server.persistence.replay import FLAWS, State
from tensord_server.persistence.snapshots import older_formats
from tensord_server.persistence.snapshots.folder import create, sync, unreadable
from tensord_server.persistence.snapshots.packs import Extent

VERSION = 3
_HEADER = re.compile(rb"tensord snapshot ([0-9]{1,9})\n")
_TABLE = re.compile(rb'\["(revision|packs|holders|spilled)",(.*)\]')
_TRAILER_BYTES = len("sha256 \n") + 64
_LINE_ROWS = 512  # So that other threads get their turns between two lines.


@dataclass(slots=True)
class Manifest:
    """A manifest as read. Its records stay text until they are asked for, which is far smaller."""

    path: Path
    version: int
    revision: int = 0
    packs: dict[int, int] = field(default_factory=dict)  # Number to size.
    extents: list[Extent] = field(default_factory=list)  # A holder's slot is its position + 1.
    spilled: set[int] = field(default_factory=set)  # Positions in `extents`.
    lines: list[bytes] = field(default_factory=list)

    def state(self) -> State:
        state, read = State(), older_formats.records if self.version < 3 else _records
        try:
            for record in read(self.lines):
                state.apply(record)
            for name, form, slot in state.finish().all_rows():
                if form.view and not 0 < slot <= len(self.extents):
                    raise ValueError(f"{name!r} lies on the unknown holder {slot}")
        except FLAWS as error:
            raise unreadable(self.path, f"it is malformed: {error}") from None
        return state


def _records(lines: Iterable[bytes]) -> Iterator[records.Record]:
    return map(records.decode, lines)


def write(
    path: Path, contents: Contents, packs: Mapping[int, int], extents: Mapping[Holder, Extent]
) -> None:
    """Writes and syncs the file."""
    digest = hashlib.sha256()
    with create(path) as file:
        for line in _lines(contents, packs, extents):
            digest.update(data := line + b"\n")
            file.write(data)
        file.write(f"sha256 {digest.hexdigest()}\n".encode())
        sync(file)


def _lines(
    contents: Contents, packs: Mapping[int, int], extents: Mapping[Holder, Extent]
) -> Iterator[bytes]:
    slots = HolderMap[int]()
    for slot, holder in enumerate(extents, 1):
        slots[holder] = slot
    tables: dict[str, Iterable[object]] = {
        "revision": [contents.revision],
        "packs": packs.items(),
        "holders": (extent[: 7 if extent.was_mapped else 6] for extent in extents.values()),
        "spilled": (slot - 1 for holder, slot in slots.items() if holder.is_spilled),
    }
    yield f"tensord snapshot {VERSION}".encode()
    for table, all_rows in tables.items():
        remaining = iter(all_rows)
        while rows := list(itertools.islice(remaining, _LINE_ROWS)):
            yield records.encode([table, rows])
    encoder = records.Encoder(lambda holders: [slots[one] if one else 0 for one in holders])
    yield from map(records.encode, encoder.contents(contents))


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
    manifest = Manifest(path, int(header[1]))
    try:
        for line in data.splitlines()[1:-1]:
            if (found := _TABLE.fullmatch(line)) is None:
                manifest.lines.append(line)
            elif found[1] == b"revision":
                (manifest.revision,) = msgspec.json.decode(found[2], type=list[int])
            elif found[1] == b"packs":
                manifest.packs.update(msgspec.json.decode(found[2], type=list[tuple[int, int]]))
            elif found[1] == b"holders":
                manifest.extents += msgspec.json.decode(found[2], type=list[Extent])
            else:
                manifest.spilled |= msgspec.json.decode(found[2], type=set[int])
    except FLAWS as error:
        raise unreadable(path, f"it is malformed: {error}") from None
    return manifest
