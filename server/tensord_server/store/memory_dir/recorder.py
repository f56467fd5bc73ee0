"""Writes each commit to the journal before it is answered, and keeps the journal short."""

import logging
import os
import threading
from collections.abc import Collection, Iterator, Sequence

from tensord.errors import OutOfMemory
from tensord_server.catalog import Catalog, Commit, Leaf, Version
from tensord_server.crash_points import reach
from tensord_server.memory.holders import Holder
from tensord_server.periodic import Periodic
from tensord_server.store.memory_dir.folder import JOURNAL, Folder
from tensord_server.store.memory_dir.journal import RESERVE_BYTES, Journal
from tensord_server.store.memory_dir.locations import Locations
from tensord_server.store.memory_dir.records import Encoder, record
from tensord_server.store.memory_dir.replay import State
from tensord_server.store.memory_dir.writes import Writes

MIN_DEAD_ROWS = 20_000
MIN_DEAD_BYTES = 4 << 20
_CHECK_S = 0.1
_RETRY_CHECKS = 100  # After a rewrite that found no room.
# All that `make_room` is not told of: the prefixes above two of the longest names, 512 of each.
_UNTOLD_BYTES = 1 << 20
_TEXT_FACTOR = 6  # JSON's longest spelling of a character.
_TEXT_BYTES = 32

log = logging.getLogger(__name__)


class JournalRecorder:
    """The catalog's lock guards the journal."""

    def __init__(
        self,
        folder: Folder,
        catalog: Catalog,
        state: State,
        locations: Locations,
        writes: Writes,
        lead_s: float,
    ) -> None:
        self._folder = folder
        self._catalog = catalog
        self._locations = locations
        self._writes = writes
        self._encoder = Encoder(locations, lead_s)
        self._journal = Journal(folder, JOURNAL, state.end, state.revision)
        self._disk = state.disk
        self._staged: dict[str, bytes] = {}  # Their records, by id.
        self._weight, self._live_bytes, self._checks_to_skip = state.weight, state.end, 0
        self._rewriting = threading.Lock()

    def keep_short(self) -> Periodic:
        return Periodic("rewrite of the journal", self._rewrite_if_mostly_dead, _CHECK_S)

    @property
    def journal_fd(self) -> int:
        return self._journal.fd

    def close(self) -> None:
        self._journal.close()

    def encode(self, leaves: Sequence[Leaf]) -> str:
        self._weight += sum(map(len, leaves))  # Only a measure, so a lost update does no harm.
        return self._encoder.rows(leaves)

    def make_room(self, commit: Commit, texts: Collection[str], *, grows: bool) -> None:
        nbytes = len(commit.rows.encode())
        if not (texts or commit.dropped or commit.retained):
            return self._journal.make_room(nbytes, RESERVE_BYTES if grows else _UNTOLD_BYTES)
        texts = [*texts, *commit.dropped]
        if commit.retained is not None:
            version, rows = commit.retained
            nbytes += len(rows.encode())
            for prefix, (attrs, _) in {**version.nested, "": (version.attrs, 0)}.items():
                texts += [prefix, *attrs, *attrs.values()]
        nbytes += _TEXT_FACTOR * sum(map(len, texts)) + _TEXT_BYTES * len(texts)
        return self._journal.make_room(nbytes, RESERVE_BYTES if grows else _UNTOLD_BYTES)

    def record(self, commit: Commit) -> None:
        self._weight += 1
        try:
            self._journal.append(text := self._encoder.commit(commit), commit.revision)
            self._live_bytes = max(self._live_bytes, len(text))  # One large record is no waste.
            for holder in commit.grown:
                reach("append.recorded")
                self._locations.update(holder)
        except Exception:
            # It has been made, and nobody has heard of it. To go on would be to lose it later.
            log.critical("cannot record a change in %s", self._folder.path, exc_info=True)
            os._exit(os.EX_IOERR)

    def detach(self, holder: Holder, copy: Holder) -> None:
        self._append(record({"detach": self._locations.number([holder, copy])}))

    def written(self, holder: Holder) -> None:
        self._writes.log(holder)
        self._locations.update(holder)

    def stage(self, version: Version, is_own: bool, *, is_new: bool = True) -> None:
        """Keeps a version that no name has yet. The caller keeps its holders until `unstage`."""
        terms = version.prefix, version.attrs, version.keep or 1, is_own
        text = self._encoder.staged(version.id, terms, version.members)
        with self._catalog.transaction():
            if is_new:
                self._append(text)
            self._staged[version.id] = text

    def unstage(self, id: str) -> None:
        with self._catalog.transaction():
            if id in self._staged:
                self._append(record({"unstage": id}), 0)
                del self._staged[id]

    def note_revision(self) -> None:
        """Says that the journal is as new as a snapshot that has just been captured."""
        with self._catalog.transaction():
            self._journal.note(self._catalog.revision)

    def rewrite(self) -> None:
        """Commits go on meanwhile. It may raise OutOfMemory, and the old journal then stands."""
        with self._rewriting:
            with self._catalog.transaction():
                contents, staged = self._catalog.contents(), list(self._staged.values())
                start, weight = self._journal.end, self._weight
                live = self._catalog.count_all()

            def records() -> Iterator[bytes]:
                yield record({"disk": self._disk})
                yield from self._encoder.contents(contents)
                yield from staged

            new = Journal.draft(self._folder, records())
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
