"""Writes each commit to the journal before it is answered, and keeps the journal short."""

import logging
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager

from msgspec import Raw

from tensord.errors import OutOfMemory
from tensord_server.catalog import Catalog, Change, Leaf, Version
from tensord_server.crash_points import reach
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.ops.writes import Prepared
from tensord_server.periodic import Periodic
from tensord_server.persistence.memory_dir.folder import JOURNAL, Folder
from tensord_server.persistence.memory_dir.journal import RESERVE_BYTES, Journal
from tensord_server.persistence.memory_dir.locations import Locations
from tensord_server.persistence.memory_dir.survey import Survey
from tensord_server.persistence.memory_dir.writes import Writes
from tensord_server.persistence.records import Encoder, Record, encode

MIN_DEAD_ROWS = 20_000
MIN_DEAD_BYTES = 4 << 20
_CHECK_S = 0.1
_RETRY_CHECKS = 100  # After a rewrite that found no room.
# All that `prepare` is not told of: the prefixes above two of the longest names, 512 of each.
_UNTOLD_BYTES = 1 << 20
_TEXT_FACTOR = 6  # JSON's longest spelling of a character.
_TEXT_BYTES = 32

log = logging.getLogger(__name__)


class JournalRecorder:
    """The catalog's `Recorder`. The catalog's lock guards the journal."""

    def __init__(
        self, folder: Folder, catalog: Catalog, found: Survey, locations: Locations, writes: Writes
    ) -> None:
        self._folder = folder
        self._catalog = catalog
        self._locations = locations
        self._writes = writes
        self._encoder = Encoder(locations.number)
        self._journal = Journal(folder, JOURNAL, found.end, found.noted_revision)
        self._disk = found.state.disk
        self._prepared: Record | None = None
        self._staged: dict[str, bytes] = {}  # Their records, by id.
        self._weight, self._live_bytes, self._checks_to_skip = found.state.weight, found.end, 0
        self._rewriting = threading.Lock()

    def keep_short(self) -> Periodic:
        return Periodic("rewrite of the journal", self._rewrite_if_mostly_dead, _CHECK_S)

    @property
    def journal_fd(self) -> int:
        return self._journal.fd

    def close(self) -> None:
        self._journal.close()

    def encode(self, leaves: Sequence[Leaf]) -> tuple[Raw, int]:
        return Raw(encode(self._encoder.rows(leaves))), sum(map(len, leaves))

    def prepare(self, change: Change, rows: tuple[Raw, int] | None, texts: Collection[str]) -> None:
        self._prepared = None
        if change.written or change.retained or change.forgotten:  # These need no record.
            return
        record = self._encoder.change(change, rows and rows[0])
        self._weight += 1 + (rows[1] if rows else len(change.added))
        self._weight += sum(len(one.slots) for one in record.older_rows)
        nbytes = (
            len(encode(record)) + _TEXT_FACTOR * sum(map(len, texts)) + _TEXT_BYTES * len(texts)
        )
        for prefix, found in (change.sets or {}).items():
            nbytes += len(encode([prefix, found and dict(found.attrs)]))
        self._journal.make_room(nbytes, RESERVE_BYTES if record.bind else _UNTOLD_BYTES)
        self._prepared = record

    def record(self, change: Change) -> None:
        record, self._prepared = self._prepared, None
        try:
            if change.written is not None:
                self._writes.log(change.written)
                self._locations.update(change.written)
            if record is not None:
                text = encode(self._encoder.complete(record, change))
                self._journal.append(text, change.revision)
                self._live_bytes = max(self._live_bytes, len(text))  # One large one is no waste.
            for holder in change.grown or ():
                reach("append.recorded")
                self._locations.update(holder)
        except Exception:
            # It has been made, and nobody has heard of it. To go on would be to lose it later.
            log.critical("cannot record a change in %s", self._folder.path, exc_info=True)
            os._exit(os.EX_IOERR)

    def detach(self, holder: Holder, copy: Holder) -> None:
        slot, copy_slot = self._locations.number([holder, copy])
        self._append(encode(Record(detach=(slot, copy_slot))))

    def logged(self, scope: Scope, holder: Holder, step: Prepared) -> AbstractContextManager[None]:
        return self._writes.logged(scope, holder, step)

    def stage(self, version: Version, is_own: bool, *, is_new: bool = True) -> None:
        text = encode(self._encoder.staged(version, is_own))
        with self._catalog.transaction():
            if is_new:
                self._append(text)
            self._staged[version.id] = text

    def unstage(self, id: str) -> None:
        with self._catalog.transaction():
            if id in self._staged:
                self._append(encode(Record(unstage=id)), 0)
                del self._staged[id]

    def note_revision(self) -> None:
        with self._catalog.transaction():
            self._journal.note(self._catalog.revision)

    def rewrite(self) -> None:
        """Replaces the journal by its live records while commits go on, or raises OutOfMemory."""
        with self._rewriting:
            with self._catalog.transaction():
                contents, staged = self._catalog.contents(), list(self._staged.values())
                start, weight = self._journal.end, self._weight
                live = self._catalog.count_all()

            def records() -> Iterator[bytes]:
                yield encode(Record(disk=self._disk))
                yield from map(encode, self._encoder.contents(contents))
                yield from staged

            new = Journal.begin(self._folder, records())
            live_bytes = new.end
            with self._catalog.transaction():
                try:
                    new.take_tail(self._journal, start)
                    new.install(self._catalog.revision)
                except BaseException:
                    new.discard()
                    raise
                old, self._journal = self._journal, new
                self._weight, self._live_bytes = self._weight - weight + live, live_bytes
            old.close()

    def _append(self, text: bytes, spare_bytes: int = RESERVE_BYTES) -> None:
        self._journal.make_room(len(text), spare_bytes)
        self._journal.append(text, self._catalog.revision)

    def _rewrite_if_mostly_dead(self) -> None:
        self._checks_to_skip -= 1
        has_dead_rows = self._weight > 3 * self._catalog.count_all() + MIN_DEAD_ROWS
        has_grown = self._journal.end > 3 * self._live_bytes + MIN_DEAD_BYTES
        if self._checks_to_skip < 0 and (has_dead_rows or has_grown):
            try:
                self.rewrite()
            except OutOfMemory as error:
                log.warning("cannot rewrite the journal: %s", error)
                self._checks_to_skip = _RETRY_CHECKS
