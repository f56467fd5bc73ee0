"""The journal's file: a header that says how far it is valid, and then checksummed records.

A record is written first and the header afterwards. So what lies past that end is a torn record,
which is ignored, and any flaw before it is damage. Nothing is synced: a tmpfs dies with its host.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterable

from tensord.errors import OutOfMemory
from tensord_server.crash_points import reach
from tensord_server.persistence import records
from tensord_server.persistence.memory_dir.folder import DISK_STEM, JOURNAL, NEW_JOURNAL, Folder
from tensord_server.persistence.replay import FLAWS, State

VERSION = 2  # Every record of version 1 is one of version 2.
# Room past the end that only removals may use, so a full tmpfs can still be emptied.
RESERVE_BYTES = 2 << 20

_TITLE = re.compile(rb"tensord journal ([0-9]{1,9})\n")
_DISK = re.compile(f"/([^\0]*/)?{DISK_STEM}[0-9a-f]+")
_STATE_AT, _RECORDS_AT = 32, 64
_STATE = struct.Struct("<QQ")  # The end, and the store's revision. Their CRC-32 follows.
_HEAD = struct.Struct("<II")  # A record's length and CRC-32.
_TITLE_LINE = f"tensord journal {VERSION}\n".encode().ljust(_STATE_AT, b"\0")
_GROWTH_BYTES = 256 << 10


def replay(folder: Folder) -> tuple[int, int, State]:
    """Returns the end of the valid records, the store's revision, and the state that they leave."""
    data = folder.read(JOURNAL)
    if (title := _TITLE.match(data)) is None:
        raise folder.refusal(JOURNAL, "it is damaged: it does not begin as a journal does")
    if (version := int(title[1])) > VERSION:
        raise folder.refusal(
            JOURNAL,
            f"its format, version {version}, is newer than this server's, version {VERSION}; "
            "upgrade tensord",
        )
    if len(data) < _RECORDS_AT:
        raise folder.refusal(JOURNAL, "it is truncated within its header")
    end, revision = _STATE.unpack_from(data, _STATE_AT)
    if data[:_RECORDS_AT] != _header(end, revision, version) or end < _RECORDS_AT:
        raise folder.refusal(JOURNAL, "it is damaged: its header fails its checksum")
    if len(data) < end:
        raise folder.refusal(JOURNAL, f"it is truncated, to {len(data)} of {end} bytes")
    state, at = State(), _RECORDS_AT
    while at < end:
        length = int.from_bytes(data[at : at + 4], "little")
        record = data[at + _HEAD.size : (after := min(end, at + _HEAD.size + length))]
        if data[at : at + _HEAD.size] != _head(record):
            raise folder.refusal(
                JOURNAL, f"it is damaged: the record at byte {at} fails its checksum"
            )
        try:
            state.apply(records.decode(record))
            if state.disk and not _DISK.fullmatch(state.disk):
                raise ValueError("a disk file of another name")
        except FLAWS as error:
            cause = f"it is malformed: the record at byte {at} gives {error!r:.200}"
            raise folder.refusal(JOURNAL, cause) from None
        at = after
    return end, revision, state.finish()


def _head(record: bytes) -> bytes:
    return _HEAD.pack(len(record), zlib.crc32(record))


def _state(end: int, revision: int) -> bytes:
    return (packed := _STATE.pack(end, revision)) + zlib.crc32(packed).to_bytes(4, "little")


def _header(end: int, revision: int, version: int = VERSION) -> bytes:
    title = f"tensord journal {version}\n".encode().ljust(_STATE_AT, b"\0")
    return (title + _state(end, revision)).ljust(_RECORDS_AT, b"\0")


class Journal:
    """One thread uses it at a time."""

    def __init__(self, folder: Folder, name: str, end: int, revision: int) -> None:
        self.end, self.revision = end, revision
        self._folder = folder
        self.fd = folder.open(name)
        self._size = os.fstat(self.fd).st_size

    @staticmethod
    def begin(folder: Folder, texts: Iterable[bytes]) -> "Journal":
        """Writes a new journal, which counts once it is installed."""
        (folder.path / NEW_JOURNAL).unlink(missing_ok=True)
        journal = Journal(folder, NEW_JOURNAL, _RECORDS_AT, 0)
        try:
            journal.make_room(0, RESERVE_BYTES)
            os.pwrite(journal.fd, _header(_RECORDS_AT, 0), 0)
            for record in texts:
                journal.make_room(len(record), RESERVE_BYTES)
                journal._extend(_head(record) + record)
        except BaseException:
            journal.discard()
            raise
        return journal

    def take_tail(self, old: "Journal", start: int) -> None:
        """Adds the old journal's records from that byte on."""
        self.make_room(old.end - start, RESERVE_BYTES)
        while start < old.end:
            self._extend(tail := os.pread(old.fd, min(old.end - start, _GROWTH_BYTES), start))
            start += len(tail)

    def install(self, revision: int) -> None:
        self.note(revision)
        reach("rewrite.written")
        (self._folder.path / NEW_JOURNAL).replace(self._folder.path / JOURNAL)
        reach("rewrite.renamed")

    def discard(self) -> None:
        (self._folder.path / NEW_JOURNAL).unlink(missing_ok=True)
        self.close()

    def make_room(self, nbytes: int, spare_bytes: int) -> None:
        """Reserves the room for a record of that length, or raises OutOfMemory."""
        if (needed := self.end + _HEAD.size + nbytes + spare_bytes) > self._size:
            try:
                self._folder.reserve(self.fd, size := needed + _GROWTH_BYTES)
            except OutOfMemory:
                self._folder.reserve(self.fd, size := needed)
            self._size = size

    def append(self, record: bytes, revision: int) -> None:
        self._extend(_head(record) + record)
        reach("commit.appended")
        self.note(revision)
        reach("commit.recorded")

    def note(self, revision: int) -> None:
        """Marks the records so far as valid, and the store as at this revision or later."""
        self.revision = max(self.revision, revision)
        os.pwrite(self.fd, _TITLE_LINE + _state(self.end, self.revision), 0)

    def close(self) -> None:
        os.close(self.fd)

    def _extend(self, data: bytes) -> None:
        done = os.pwrite(self.fd, data, self.end)
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], self.end + done)
        self.end += done
