"""A draft: its meeting, its layout and its storage, under one lock, from the first put to the end.

A draft is open, then committing, then over. Whatever ends it early is kept as its error, which
every writer gets from its next call. A put claims the holders that it writes, so they outlive the
draft if need be.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tensord._common.chunks import Truncated, spread
from tensord._common.sizes import format_size
from tensord._common.tree_texts import merge_attrs
from tensord.errors import Conflict, InvalidArgument, OutOfMemory, TensordError, Unavailable
from tensord.results import DraftInfo
from tensord_server.catalog.names import heap_bytes
from tensord_server.memory.accounts import reworded
from tensord_server.memory.holders import Claim, Holder, Owner, Pin
from tensord_server.memory.pool import UNCOUNTED_META_BYTES, Scope
from tensord_server.memory.transfer import (
    Discard,
    Section,
    Target,
    copy_section,
    inlets,
    outlets,
    zero,
)
from tensord_server.sets.drafts.layout import Layout, Part
from tensord_server.sets.drafts.meeting import Arrival, Meeting, Terms
from tensord_server.sets.drafts.storage import Storage, key_of
from tensord_server.sets.publishing import publish, request_to_publish
from tensord_server.store.leases import CALLER_CHECK_S
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Incoming, Receiver, allocate_all, check_strings
from tensord_server.tensors.lod import charged

_FREE_BOXES, _BOX_BYTES = 1024, 256  # A key's further boxes, and what each past those is charged.


class Table(Protocol):
    """What a draft needs of the table that lists it."""

    lock: threading.RLock

    def note_failure(self, terms: Terms, ranks: set[int], error: TensordError) -> None: ...

    def check_room(self) -> None: ...


@dataclass(slots=True, eq=False)
class Writer:
    draft: "Draft"
    rank: int
    puts: int = 0  # Under way.


class _Charge:
    """Heap bytes that count against the capacity and a quota for as long as this object lives."""


class Draft:
    def __init__(
        self, table: Table, store: Store, terms: Terms, place_of: Callable[[str], str]
    ) -> None:
        self.terms = terms
        self.is_open = True
        self.over = threading.Event()
        self.meeting = Meeting(terms)
        self.layout = Layout(terms.dtype)
        self._storage = Storage(self.layout)
        self._table = table
        self._store = store
        self.place_of_name = place_of
        self._changed = threading.Condition()
        self._name_bytes = self._charged_bytes = 0
        self._charges: list[_Charge] = []
        self._is_ending = False
        self._revision = 0
        self._error: TensordError | None = None
        self._sparing = request_to_publish(store, terms.prefix, terms.options)

    def named_holders(self) -> list[tuple[str, Holder]]:
        holders = list(self._storage.holders.items())
        return [(f"{self.terms.prefix}/{key_of(slot)}", holder) for slot, holder in holders]

    def info(self) -> DraftInfo:
        return DraftInfo(
            self.terms.prefix,
            self.terms.tag,
            self.terms.writers,
            len(self.meeting.joined),
            len(self.meeting.finished),
            tensors=len(self.layout.tensors),
            nbytes=sum(holder.nbytes for holder in list(self._storage.holders.values())),
            age_seconds=time.monotonic() - self.meeting.since,
        )

    def join(self, terms: Terms, arrival: Arrival, timeout_s: float) -> Writer | None:
        """Returns the new writer, or None if the draft is no longer open."""
        with self.failing(rank=arrival.rank), self._changed:
            if not self.is_open:
                return None
            self.meeting.join(terms, arrival, timeout_s)
            return Writer(self, arrival.rank)

    def add_attrs(self, rank: int, attrs: Mapping[str, str]) -> None:
        with self.failing():
            with self._changed:
                if self.is_open and rank not in self.meeting.finished:
                    self.meeting.add_attrs(rank, attrs)
            self._pay()

    def expect(self, key: str, nbytes: int) -> None:
        """Refuses at once the bytes of several puts, if no eviction could make room for them."""
        with self.failing():
            self._sparing.expect([(f"{self.terms.prefix}/{key}", self._place_of(key), nbytes)])

    def put(
        self, writer: Writer, parts: Sequence[Part], receiver: Receiver, is_wanted: Wanted
    ) -> None:
        with self._placing(writer, parts, is_wanted) as (scope, targets):
            awaited: list[Target] = []
            for part, target in zip(parts, targets, strict=True):
                if part.data is None and not part.same_as:
                    awaited.append(target or Discard(part.form.nbytes))
                elif part.data is not None and target:
                    spread([np.frombuffer(part.data, np.uint8)], target.inlets())
                part.data = None
            receiver(awaited)
            for part, target in zip(parts, targets, strict=True):
                if isinstance(target, Holder) and part.form.whole.dtype.is_string:
                    check_strings(scope, part.form.whole, target)

    def map(
        self, writer: Writer, part: Part, owner: Owner, is_wanted: Wanted
    ) -> tuple[Holder, Pin] | None:
        """Puts zeros, and pins them for the writer to fill. None means that it must send bytes."""
        pool = self._store.pool
        if pool.place(self._place_of(part.key)).allocator.backing.fd is None:
            return None
        with self._placing(writer, [part], is_wanted) as (_, (holder,)):
            if not isinstance(holder, Holder):
                return None
            zero(holder.block, 0, holder.nbytes)
            return holder, pool.ledger.pin(holder, owner, f"{self.terms.prefix}/{part.key}")

    def finish(self, writer: Writer, attrs: Mapping[str, str]) -> None:
        """Notes that a writer is done, which is safe to repeat. The last writer's call commits."""
        self.add_attrs(writer.rank, attrs)
        with self.failing(), self._changed:
            if writer.puts and self.is_open:
                raise InvalidArgument(f"rank {writer.rank} has finished while it was still putting")
            self.meeting.finished.add(writer.rank)
            if not self.is_open or len(self.meeting.finished) < self.terms.writers:
                return
            self.is_open, self._charges = False, []
        try:
            self._end(self._commit(), None)
        except Exception as error:
            self._end(0, explained(self.terms, error))
            if not isinstance(error, TensordError):
                raise

    def outcome(self) -> int:
        """Returns the revision, or 0 if the draft goes on. It raises the error that ended it."""
        if self._error is not None:
            raise reworded(self._error, str(self._error))
        return self._revision

    def abandon(self, rank: int, cause: str) -> None:
        self.fail(Conflict(f"{self.terms} has ended: rank {rank} is gone, because {cause}"))

    def check_deadline(self) -> None:
        with self._changed:
            error = self.meeting.overdue()
        if error is not None:
            self.fail(error)

    def fail(self, error: TensordError, rank: int | None = None, *, is_news: bool = True) -> None:
        """Ends the draft, unless it is over or is being committed. `rank` could not join it."""
        with self._table.lock, self._changed:  # So no rank comes before the failure is noted.
            if not self.is_open:
                return
            self.is_open, self._error = False, error
            if is_news:
                ranks = set(self.meeting.joined) | (set() if rank is None else {rank})
                self._table.note_failure(self.terms, ranks, error)
        self._end(0, error)

    @contextmanager
    def failing(self, writer: Writer | None = None, rank: int | None = None) -> Iterator[None]:
        """Ends the draft with whatever the block raises."""
        try:
            yield
        except Exception as error:
            is_cut = isinstance(error, Unavailable | Truncated)
            if writer and (is_cut or not isinstance(error, TensordError)):
                self.abandon(writer.rank, f"its upload broke off ({error or 'connection lost'})")
                raise
            self.fail(explained(self.terms, error), rank)
            self.outcome()
            raise

    def _place_of(self, slot: str) -> str:
        return self.place_of_name(f"{self.terms.prefix}/{key_of(slot)}")

    def _end(self, revision: int, error: TensordError | None) -> None:
        """Frees all that the draft holds, and wakes its writers."""
        with self._changed:
            if self._is_ending:
                return
            self.is_open, self._is_ending = False, True
            holders, self.layout, self._charges = self._storage.holders, Layout(None), []
            self._storage = Storage(self.layout)
            self.meeting.take_attrs()
        self._store.pool.ledger.release(holders.values())
        self._sparing.__exit__()
        with self._changed:
            self._revision, self._error = revision, error
            self._changed.notify_all()
        self.over.set()

    def _pay(self) -> None:
        """Charges what the attrs, long names and boxes have grown by."""
        with self._changed:
            boxes = max(0, self.layout.boxes - len(self.layout.tensors) - _FREE_BOXES)
            held_bytes = self.meeting.attr_bytes + self._name_bytes + boxes * _BOX_BYTES
            if (
                due := held_bytes - self._charged_bytes
            ) <= UNCOUNTED_META_BYTES or not self.is_open:
                return
            self._charged_bytes = held_bytes
        self._store.pool.charge(charge := _Charge(), due, name=self.terms.prefix)
        with self._changed:
            self._charges += [charge] * self.is_open

    @contextmanager
    def _placing(
        self, writer: Writer, parts: Sequence[Part], is_wanted: Wanted
    ) -> Iterator[tuple[Scope, list[Holder | Section | None]]]:
        """Gives, for each part whose bytes are needed, the claimed memory that they go to."""
        prefix, pool = self.terms.prefix, self._store.pool
        with self.failing(writer), Scope(pool) as scope:
            for part in parts:
                charged(pool, part.lod, f"{prefix}/{part.key}")
            with self._changed:
                while not self._is_ready_for(writer, parts):
                    if not is_wanted():
                        raise Unavailable("the caller has gone")
                    self._changed.wait(CALLER_CHECK_S)
                keys = {part.key for part in parts if part.key not in self.layout.tensors}
                self._name_bytes += heap_bytes(*(f"{prefix}/{key}" for key in keys))
                for part in parts:
                    self.layout.add(part)
                needed, storage = [part for part in parts if part.is_arriving], self._storage
                new = storage.reserve(needed)
                writer.puts += 1
            if keys:
                self._table.check_room()
            self._pay()
            self._provide(scope, new, list(map(storage.slot, needed)))
            yield scope, [storage.target(part) if part.is_arriving else None for part in parts]
        with self._changed:
            writer.puts -= 1
            for part in parts:
                part.is_arriving = False
            self._changed.notify_all()

    def _is_ready_for(self, writer: Writer, parts: Sequence[Part]) -> bool:
        """Says that no other put is allocating their tensors, or writing a box they replace."""
        self.outcome()
        if writer.rank in self.meeting.finished:
            raise InvalidArgument(f"rank {writer.rank} puts after it has finished")
        storage, is_overtaking = self._storage, self.layout.is_overtaking
        return not any(storage.slot(x) in storage.awaited or is_overtaking(x) for x in parts)

    def _provide(self, scope: Scope, new: Mapping[str, Incoming], used: Sequence[str]) -> None:
        """Gives the new slots memory, and claims the holders of all that are used."""
        ledger, values = scope.pool.ledger, list(new.values())
        names = [f"{self.terms.prefix}/{key}" for key in new] if ledger.accounts.table else []
        try:
            holders = allocate_all(scope, values, list(map(self._place_of, new)), names)
        except OutOfMemory as error:
            size = format_size(self.info().nbytes + sum(value.nbytes for value in values))
            raise reworded(
                error,
                f"its {size} so far must fit beside what is stored, the set's old versions "
                f"included, but {error}",
            ) from None
        with self._changed:
            self.outcome()
            ledger.retain(holders)
            replaced = self._storage.provide(dict(zip(new, holders, strict=True)))
            # It queues behind the scope's own hold, so no new holder moves or spills in between.
            scope.claim = claim = Claim({self._storage.holders[slot] for slot in used})
            ledger.claim(claim)
            scope.trim(())
            self._changed.notify_all()
        ledger.release(replaced)
        ledger.wait(claim)

    def _rearrange(self, key: str, parts: Sequence[Part], *, apart: bool) -> None:
        """Copies some boxes of a tensor to holders of their own, or all of them to one holder."""
        storage = self._storage
        before = list(map(storage.slot, parts))
        storage.is_apart[key] = apart
        if moves := [
            (x, old) for x, old in zip(parts, before, strict=True) if storage.slot(x) != old
        ]:
            with Scope(self._store.pool) as scope:
                new = storage.reserve(part for part, _ in moves)
                self._provide(scope, new, [*before, *map(storage.slot, parts)])
                for part, old in moves:
                    copy_section(storage.target(part), storage.section(part, old))
            emptied = [storage.holders.pop(slot) for slot in {old for _, old in moves}]
            self._store.pool.ledger.release(emptied)

    def _has_room_beside(self, key: str, nbytes: int) -> bool:
        place = self._store.pool.place(self._place_of(key))
        margin = int(place.allocator.capacity_bytes - place.guaranteed_bytes)
        scope = Scope(self._store.pool, name=f"{self.terms.prefix}/{key}")
        return not (scope.shortfall(place, nbytes) or place.shortfall(nbytes + margin))

    def _gather_through_a_file(self, key: str, parts: Sequence[Part]) -> None:
        """Puts a tensor's boxes in one holder, where that does not fit beside them."""
        storage, slots = self._storage, list(map(self._storage.slot, parts))
        storage.is_apart[key] = False
        with tempfile.TemporaryFile() as file:
            with Scope(self._store.pool) as scope:
                scope.share(boxes := [storage.holders[slot] for slot in slots])
                file.writelines(x.data for box in boxes for x in outlets(box.block, box.nbytes))
            self._store.pool.ledger.release([storage.holders.pop(slot) for slot in slots])
            file.seek(0)
            with Scope(self._store.pool) as scope:
                self._provide(scope, storage.reserve(parts), [key] * bool(parts))
                for buffer in inlets(map(storage.target, parts)):
                    file.readinto(buffer.data)

    def _commit(self) -> int:
        layout, storage, terms = self.layout, self._storage, self.terms
        layout.check_tiling()
        storage.keeps_apart = None
        for key in [key for key, is_apart in storage.is_apart.items() if is_apart]:
            stored = [part for part in layout.tensors[key].parts.values() if not part.same_as]
            if stored and self._has_room_beside(key, layout.tensors[key].whole.nbytes):
                self._rearrange(key, stored, apart=False)
            else:
                self._gather_through_a_file(key, stored)
        ties = layout.ties()
        untied = [key for key in layout.tensors if key not in ties]
        with Scope(self._store.pool) as scope:
            bare = (layout.tensors[key].first for key in untied if key not in storage.holders)
            self._provide(scope, storage.reserve(bare), untied)
            members = storage.members(terms.prefix, ties)
        options = replace(terms.options, attrs=merge_attrs(self.meeting.take_attrs()))
        return publish(self._store, members, lambda _: None, options)


def open_drafts(store: Store) -> list[Draft]:
    """Returns the drafts that are not over, oldest first. Each has a live writer."""
    drafts = dict.fromkeys(writer.draft for _, writer in store.leases.with_subjects(Writer))
    return [draft for draft in drafts if not draft.over.is_set()]


def explained(terms: Terms, error: Exception, context: str = "") -> TensordError:
    return reworded(error, f"{terms} has ended: {context}{error}")
