"""Puts a memory folder's parts together: adopts what is there, and then records every change."""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tensord._common.places import parse_place
from tensord._common.sizes import format_size, parse_size
from tensord.errors import InvalidArgument
from tensord_server.catalog import Version
from tensord_server.crash_points import reach
from tensord_server.memory.backing import Backing
from tensord_server.memory.blocks import Block
from tensord_server.memory.files import FileBacking, TmpfsBacking
from tensord_server.memory.observer import MoveObserver
from tensord_server.memory.place import Place
from tensord_server.persistence.loading import Loader
from tensord_server.persistence.memory_dir import rescue
from tensord_server.persistence.memory_dir.adoption import Adoption, Orphan
from tensord_server.persistence.memory_dir.folder import CPU, DISK_STEM, JOURNAL, REVISIONS, Folder
from tensord_server.persistence.memory_dir.journal import Journal
from tensord_server.persistence.memory_dir.locations import LASTING, Locations
from tensord_server.persistence.memory_dir.losses import Losses, remove_lost
from tensord_server.persistence.memory_dir.pins import Pins
from tensord_server.persistence.memory_dir.recorder import JournalRecorder
from tensord_server.persistence.memory_dir.slides import Slide, Slider
from tensord_server.persistence.memory_dir.survey import Survey, check_fit, survey, whole_pages
from tensord_server.persistence.memory_dir.writes import Writes
from tensord_server.persistence.records import Record, encode
from tensord_server.persistence.replay import State
from tensord_server.persistence.snapshots import Snapshotter
from tensord_server.store import copies
from tensord_server.store.store import Store

log = logging.getLogger(__name__)


class MemoryDir(MoveObserver):
    """Give its `backings` to a new store, have it `adopt`, and close it after the store."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        places: Mapping[str, int | str],
        max_tensors: int,
        data_dir: Path | None,
    ) -> None:
        capacities = {parse_place(name): parse_size(size) for name, size in places.items()}
        if "cpu" not in capacities:
            raise InvalidArgument("--memory-dir keeps the cpu place; give --place cpu=... too")
        if data_dir is not None and data_dir.resolve() == Path(path).resolve():
            raise InvalidArgument("--memory-dir and --data-dir must be two folders")
        self.orphans: list[Orphan] = []
        self._started = time.monotonic()
        self._data_dir = data_dir
        self._cleanup, self._upkeep = ExitStack(), ExitStack()
        self._folder = folder = Folder(path, create=True)
        self._cleanup.callback(folder.close)
        self.path = folder.path
        try:
            self._found = survey(folder)
            check_fit(folder, self._found, capacities, max_tensors)
            reach("recovery.read")
            self._prepare(capacities)
        except BaseException:
            self.close()
            raise

    @property
    def backings(self) -> dict[str, Callable[[int], Backing]]:
        def open(kind: type[FileBacking], path: Path, capacity_bytes: int) -> Backing:
            return kind(capacity_bytes, self._folder.file(path), path)

        return {
            "cpu": partial(open, TmpfsBacking, self.path / CPU),
            "disk": partial(open, FileBacking, Path(self._found.state.disk)),
        }

    def lock_file(self, nbytes: int) -> int:
        """Returns the file on which clients keep their locks, with so many bytes to map."""
        self._folder.reserve(fd := self._folder.file(REVISIONS), nbytes)
        return fd

    def adopt(self, store: Store, snapshots: Snapshotter | None) -> list[tuple[Version, bool]]:
        """Fills the store from the folder, or from the snapshot if that is newer.

        Returns the cluster's staged versions, each with whether it was published here, to release.
        """
        found, pool = self._found, store.pool
        self._finish_steps(store)
        is_outdated = snapshots is not None and snapshots.saved_revision > found.revision
        if is_outdated:  # First, because the snapshot's bytes will land on those of the journal.
            self._begin_journal(found.state.disk)
            found.locations = {}
        losses = remove_lost(found)
        adoption = Adoption(pool, found)
        self._folder.release = pool.place("cpu").release
        self.orphans = adoption.orphans(found)
        pool.ledger.observer = self
        for place in self._lasting(store):
            place.allocator.observer = self
        self._recorder = JournalRecorder(
            self._folder, store.catalog, found, self._locations, self._writes
        )
        self._cleanup.callback(self._recorder.close)
        reach("recovery.adopted")
        staged = []
        if snapshots is not None and is_outdated:
            snapshots.restore()
            with store.catalog.transaction():  # No expiry may come between the two.
                self._recorder.rewrite()
                store.catalog.recorder = self._recorder
            reach("recovery.rewritten")
        else:
            staged = self._restore(
                store, snapshots, Loader(pool, found.state, adoption.holders), losses
            )
        pool.ledger.release(adoption.holders.values())
        self._found = Survey()
        self._found.state.disk = found.state.disk
        store.catalog.expire(time.monotonic())
        for prefix in {version.prefix for version in store.catalog.versions if version.mapped}:
            copies.detach_history(store, prefix)
        self._upkeep.callback(self._recorder.keep_short().stop)
        self._upkeep.callback(self._note_pins)
        self._cleanup.callback(self._rescue)
        self._store = store
        self._report(store, snapshots, is_outdated)
        return staged

    def missing(self) -> list[Path]:
        """Returns the files that have been removed. `close` writes them again."""
        if rescue.missing(self._files()):
            with self._store.catalog.transaction():  # The journal may have just been rewritten.
                return rescue.missing(self._files())
        return []

    def obstacle(self) -> str:
        """Says what the writing of a removed folder must wait for, if anything."""
        if any(pin.mapped for pin in self._store.pool.ledger.pins()):
            return "once no array of mutable_data() is left, or at the stop"
        others = (x for name, x in self._store.pool.places.items() if name not in LASTING)
        if any(place.allocator.allocated_bytes for place in others):
            return "once no tensor lies on a GPU, or at the stop"
        try:
            rescue.prepare(self._folder, self._files())
        except (OSError, InvalidArgument) as error:
            return f"once that is possible: {error}"
        space = os.statvfs(self.path)
        self._note_pins()
        kept = (fd for path, fd in self._files().items() if path.parent == self.path)
        cpu_bytes = os.fstat(self._folder.file(CPU)).st_blocks * 512
        needed = sum(os.fstat(fd).st_blocks * 512 for fd in kept) - cpu_bytes
        needed += min(cpu_bytes, rescue.STEP_BYTES + sum(end - at for at, end in self._pinned))
        is_full = space.f_blocks and space.f_bavail * space.f_frsize < needed
        return "once its file system has room" if is_full else ""

    def _files(self) -> dict[Path, int]:
        return {**self._folder.files, self.path / JOURNAL: self._recorder.journal_fd}

    def _note_pins(self) -> None:
        blocks = {pin.block for pin in self._store.pool.place("cpu").pins()}
        self._pinned = whole_pages((block.offset, block.offset + block.size) for block in blocks)

    def _rescue(self) -> None:
        if missing := rescue.missing(files := self._files()):
            log.warning("writing %s again, since %s has been removed", self.path, missing[0])
            rescue.prepare(self._folder, files)
            rescue.write_anew(self._folder, files, self._pinned)

    def stop(self) -> None:
        """Ends the work that needs the store."""
        self._upkeep.close()

    def close(self) -> None:
        self._cleanup.close()

    def slide(
        self, block: Block, target: int, done: int, nbytes: int, *, is_far: bool = False
    ) -> None:
        slider = self._sliders[block.allocator.place]
        slider.step(Slide(block.offset, target, block.size, done, 0, is_far), nbytes)

    def moved(self, allocator: Any, holder: Any) -> None:
        reach("move.copied")
        self._locations.update(holder)
        reach("move.recorded")
        self._sliders[allocator.place].end()

    def swapped(self, holder: Any) -> None:
        reach("swap.copied")
        self._locations.update(holder)
        reach("swap.recorded")

    def unpinning(self, pins: Collection[Any]) -> None:
        self.pins.erase([pin.cell for pin in pins if pin.cell])

    def _prepare(self, capacities: Mapping[str, int]) -> None:
        """Makes the journal before any other file. It names the disk's before that exists."""
        folder, found = self._folder, self._found
        if not folder.has(JOURNAL):
            self._begin_journal("")
        state = found.state
        if "disk" in capacities and not (state.disk and folder.has(state.disk)):
            home = self._data_dir or Path(tempfile.gettempdir())
            state.disk = str(home.absolute() / f"{DISK_STEM}{secrets.token_hex(8)}")
            journal = Journal(folder, JOURNAL, found.end, found.noted_revision)
            try:
                journal.make_room(len(text := encode(Record(disk=state.disk))), 0)
                journal.append(text, 0)
            finally:
                journal.close()
            found.end = journal.end
        space = os.statvfs(self.path)
        if (size := space.f_blocks * space.f_frsize) and size < capacities["cpu"]:
            log.warning(
                "the file system of %s has %s, so requests will fail before cpu has its %s",
                self.path,
                format_size(size),
                format_size(capacities["cpu"]),
            )

    def _begin_journal(self, disk: str) -> None:
        journal = Journal.begin(self._folder, [encode(Record(disk=disk))])
        journal.install(0)
        journal.close()
        self._found.end, self._found.noted_revision, self._found.state = journal.end, 0, State()
        self._found.state.disk = disk

    def _lasting(self, store: Store) -> list[Place]:
        return [store.pool.places[name] for name in LASTING if name in store.pool.places]

    def _finish_steps(self, store: Store) -> None:
        """Finishes the moves and writes that a kill has broken off. It is safe to repeat."""
        folder, found, pool = self._folder, self._found, store.pool
        self.pins = Pins(folder, found.pins)
        self.pins.erase([cell for cell, pin in found.pins.items() if not pin.size])
        self._locations = Locations(folder, pool.ledger, found.locations)
        self._writes = Writes(folder, pool, list(found.writes))
        self._sliders = {
            place.name: Slider(folder, LASTING.index(place.name), place.allocator.backing)
            for place in self._lasting(store)
        }
        for place, (slide, slot) in found.slides.items():
            if slider := self._sliders.get(LASTING[place]):
                if slot:
                    slider.finish(slide)
                    self._locations.put(slot, found.locations[slot])
                slider.end()
        for slot in found.state.sizes.keys() & found.locations.keys():
            self._locations.put(slot, found.locations[slot])
        for what in found.writes.values():
            if (location := found.locations.get(what["slot"])) is not None:
                self._writes.redo(what)
                self._locations.put(what["slot"], location)
        reach("recovery.redone")
        self._writes.forget(list(found.writes))

    def _restore(
        self, store: Store, snapshots: Snapshotter | None, loader: Loader, losses: Losses
    ) -> list[tuple[Version, bool]]:
        contents, staged = loader.contents(self._found.revision), list(loader.staged())
        with ExitStack() as loaded:
            if snapshots is not None and snapshots.saved_revision and losses.count:
                losses.make_up(contents, loaded.enter_context(snapshots.part(losses.select)))
            with store.catalog.transaction() as transaction:  # No expiry may precede the recorder.
                transaction.restore(contents)
                for version, is_own in staged:
                    store.catalog.versions.acquire(version)
                    self._recorder.stage(version, is_own, is_new=False)
                if losses.count:
                    self._recorder.rewrite()
                    reach("recovery.rewritten")
                store.catalog.recorder = self._recorder
        if snapshots is not None:
            snapshots.resume()
        return staged

    def _report(self, store: Store, snapshots: Snapshotter | None, is_outdated: bool) -> None:
        if snapshots is not None and self._data_dir is not None:  # It has locked that folder.
            for path in self._data_dir.glob(f"{DISK_STEM}*"):
                if str(path) != self._found.state.disk:
                    path.unlink()
        if not is_outdated and (len(store.catalog) or self.orphans):
            log.info(
                "adopted %d tensors, %s, and %d clients' pins from %s in %.2f s",
                len(store.catalog),
                format_size(sum(place.allocator.allocated_bytes for place in self._lasting(store))),
                len(self.orphans),
                self.path,
                time.monotonic() - self._started,
            )
