"""Keeps a store's snapshot in a folder: restores it at boot, and replaces it with newer ones."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument, Stopping, TensordError
from tensord.results import SnapshotResult
from tensord_server.catalog import Contents
from tensord_server.memory.heap import trim_heap
from tensord_server.memory.holders import Holder
from tensord_server.periodic import Periodic
from tensord_server.persistence.replay import State
from tensord_server.persistence.snapshots import manifest
from tensord_server.persistence.snapshots.capture import Capture
from tensord_server.persistence.snapshots.catalog_copy import CatalogCopy
from tensord_server.persistence.snapshots.folder import (
    Folder,
    is_full,
    remove,
    unreadable,
    unwritable,
)
from tensord_server.persistence.snapshots.packs import Extent, PackWriter, wasteful
from tensord_server.persistence.snapshots.restore import loaded, restore, saved_extents
from tensord_server.store.store import Store

log = logging.getLogger(__name__)


class Snapshotter:
    """Locks the folder and reads its manifest. Then call `restore` or `resume`, and `start`."""

    def __init__(self, store: Store, folder: Path, interval_s: float | None) -> None:
        if interval_s is not None and not (
            isinstance(interval_s, int | float) and 0 < interval_s < math.inf
        ):
            raise InvalidArgument(
                f"--snapshot-every must be a positive number of seconds, not {interval_s!r}"
            )
        self._store = store
        self._taking = threading.Lock()
        self._closed = threading.Event()
        self._timer: Periodic | None = None
        # The current snapshot, and the revision at which the store is known to equal it.
        self._packs: dict[int, int] = {}
        self._extents: Mapping[Holder, Extent] = {}
        self._result = SnapshotResult(0, 0, 0, 0)
        self._same_at: int | None = None
        self._manifest_bytes = 0
        self._interval_s = interval_s
        self._manifest: manifest.Manifest | None = None
        self._folder = Folder(folder)
        try:
            if self._folder.manifest.exists():
                self._manifest = manifest.read(self._folder.manifest)
                self._manifest_bytes = self._folder.manifest.stat().st_size
            elif self._folder.packs():
                cause = "it is missing, though the folder has data files"
                raise unreadable(self._folder.manifest, cause)
        except BaseException:
            self._folder.close()
            raise

    @property
    def saved_revision(self) -> int:
        """The revision of the snapshot that was there at the start, or 0."""
        return self._manifest.revision if self._manifest else 0

    def restore(self) -> None:
        """Fills the store, which must be empty."""
        if (found := self._manifest) is not None:
            self._packs, self._extents, self._same_at = restore(self._store, self._folder, found)
            self._result = self._describe(self._store.catalog.contents(), 0)
            size, path = format_size(self._result.total_bytes), self._folder.path
            log.info("restored %d tensors, %s, from %s", self._result.tensors, size, path)

    @contextmanager
    def part(self, select: Callable[[State, Sequence[Extent]], None]) -> Iterator[Contents]:
        """Loads, for the block, what `select` leaves of the snapshot's state."""
        found = self._manifest
        assert found is not None
        select(state := found.state(), found.extents)
        with loaded(self._store, self._folder, found, state) as (contents, _):
            yield contents

    def resume(self) -> None:
        """Notes what a store that is newer than the snapshot shares with it, to write no more."""
        if (found := self._manifest) is not None:
            self._packs, self._extents = found.packs, saved_extents(self._store, found)

    def start(self) -> None:
        self._manifest = None
        trim_heap()
        self._folder.sync()  # A killed server's rename must be durable before the older packs go.
        self._folder.sweep(self._packs)
        if self._interval_s is not None:
            self._timer = Periodic("snapshot", self._take_if_open, self._interval_s)

    def take(self) -> SnapshotResult:
        """Returns once the folder durably holds every change made before the call."""
        with self._taking:
            if self._closed.is_set():
                raise Stopping("the server has stopped")
            folder, start = self._folder, time.monotonic()
            lost = {n for n, nbytes in self._packs.items() if not folder.has_pack(n, nbytes)}
            try:
                if not folder.manifest.exists():
                    self._with_room(self._begin)
                elif folder.manifest.stat().st_size != self._manifest_bytes:
                    self._same_at = None
                if not lost and self._same_at == self._store.catalog.revision:
                    return replace(self._result, revision=self._same_at, written_bytes=0)
                for number in sorted(lost):
                    log.warning("%s is missing or has changed size", folder.pack(number))
                self._with_room(lambda: self._write(lost, reclaim=True))
            except OSError as error:
                raise unwritable(folder.path, error) from error
            result = self._result
            log.info(
                "saved %d tensors at revision %d, writing %s of %s in %.2f s",
                result.tensors,
                result.revision,
                format_size(result.written_bytes),
                format_size(result.total_bytes),
                time.monotonic() - start,
            )
            return result

    def close(self) -> None:
        """Waits for a snapshot in progress, and unlocks the folder. It takes none itself."""
        with self._taking:
            if self._closed.is_set():
                return
            self._closed.set()
            self._folder.close()
        if self._timer is not None:
            self._timer.stop()

    def _with_room(self, write: Callable[[], None]) -> None:
        """Writes once the disk place, which shares the file system, has given up its spare room."""
        if (disk := self._store.pool.places.get("disk")) is None:
            return write()
        disk.release()
        try:
            return write()
        except OSError as error:
            if not (is_full(error) and disk.compact().released_bytes):
                raise
        return write()

    def _begin(self) -> None:
        """Saves an empty store. So packs without a manifest are damage, and never leftovers."""
        folder = self._folder
        self._same_at = None
        if not folder.packs():
            try:
                manifest.write(folder.new_manifest, Contents(), {}, {})
                folder.new_manifest.replace(folder.manifest)
            finally:
                remove([folder.new_manifest])
            folder.sync()
            folder.sync_parent()

    def _write(self, lost: set[int], *, reclaim: bool) -> None:
        folder = self._folder
        writer = PackWriter(folder, max([0, *self._packs, *folder.packs()]))
        sparse: set[int] = set()
        try:
            with CatalogCopy(self._store.catalog, self._extents) as copy:
                if reclaim:
                    kept = (e for h, e in copy.extents.items() if h not in copy.pending)
                    sparse = wasteful(self._packs, kept)
                copy.forget(lost | sparse)
                Capture(self._store, copy, writer).run()
            if self._store.catalog.recorder:
                self._store.catalog.recorder.note_revision()
            writer.finish()
            used = {extent.pack for extent in copy.extents.values()}
            packs = {n: size for n, size in (self._packs | writer.sizes).items() if n in used}
            manifest.write(folder.new_manifest, copy.contents, packs, copy.extents)
            folder.sync()
            folder.new_manifest.replace(folder.manifest)
        except Exception as error:  # An interrupt might come after the rename, so it is as a kill.
            writer.discard()
            remove([folder.new_manifest])
            if not (sparse and is_full(error)):
                raise
            self._write(lost, reclaim=False)  # Reclaiming takes room before it gives any.
            return
        self._packs, self._extents, self._same_at = packs, copy.extents, None
        self._manifest_bytes = folder.manifest.stat().st_size
        folder.sync()
        folder.sweep(packs)
        self._result = self._describe(copy.contents, sum(writer.sizes.values()))
        if not any(extent.was_mapped for extent in self._extents.values()):
            self._same_at = copy.contents.revision

    def _describe(self, contents: Contents, written_bytes: int) -> SnapshotResult:
        total_bytes = sum(extent.nbytes for extent in self._extents.values())
        return SnapshotResult(contents.revision, len(contents.names), written_bytes, total_bytes)

    def _take_if_open(self) -> None:
        try:
            self.take()
        except TensordError as error:
            if not self._closed.is_set():
                log.error("the periodic snapshot failed: %s", error)
