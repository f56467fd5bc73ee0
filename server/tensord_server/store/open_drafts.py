"""Drafts that stay open over many calls, and that many writers fill.

A draft is open, then committing, then over. Whatever ends it early is kept as its error, which
every writer gets from its next call. Between two puts its holders are ordinary ones, which Compact
and spill may move. A put claims those that it writes, so they outlive the draft if need be.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from tensord._common.chunks import Truncated, spread
from tensord._common.dtypes import DType
from tensord._common.sizes import format_size
from tensord._common.tree_texts import merge_attrs
from tensord.errors import (
    Conflict,
    InvalidArgument,
    OutOfMemory,
    TensordError,
    Timeout,
    Unavailable,
)
from tensord.limits import MAX_WRITERS
from tensord.results import DraftInfo
from tensord_server.catalog import Catalog
from tensord_server.catalog.names import heap_bytes
from tensord_server.memory.accounts import reworded
from tensord_server.memory.holders import Claim, Holder, Owner, Pin
from tensord_server.memory.pool import UNCOUNTED_META_BYTES, Pool, Scope
from tensord_server.memory.transfer import Discard, Target, zero
from tensord_server.periodic import Periodic
from tensord_server.store.assembly import Assembled, Assembly, Part
from tensord_server.store.attempts import Arrival, Failure, Failures
from tensord_server.store.drafts import check_attrs
from tensord_server.store.leases import CALLER_CHECK_S
from tensord_server.store.members import Members
from tensord_server.store.resolver import PublishOptions, Wanted
from tensord_server.tensors.incoming import Receiver, allocate_all, check_strings
from tensord_server.tensors.lod import charged

_RANKS_NAMED = 8
_SWEEP_S = 0.25
_RESTART_S = 2.0  # For the failed ranks to come back, where a rank may be late or restarted.
_ATTR_BYTES = 32
_FREE_BOXES, _BOX_BYTES = 1024, 256  # A key's further boxes, and what each past those is charged.


@dataclass(frozen=True, slots=True)
class Terms:
    """What the writers of a draft must agree on. The options have no attrs."""

    prefix: str
    tag: str
    writers: int
    dtype: DType | None
    options: PublishOptions

    def __str__(self) -> str:
        return f"the draft of {self.prefix!r}" + f" with the tag {self.tag!r}" * bool(self.tag)

    def flat(self) -> dict[str, object]:
        options = {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        return {"writers": self.writers, "dtype": self.dtype, **options}


@dataclass(frozen=True, slots=True)
class Publication:
    """How the store takes a draft."""

    place_of: Callable[[str], str]  # For a name.
    commit: Callable[[Members, PublishOptions], int]
    spare_base: Callable[[Scope], None]


@dataclass(slots=True, eq=False)
class Writer:
    draft: "OpenDraft"
    rank: int
    puts: int = 0  # Under way.


class _Charge:
    """Heap bytes that count against the capacity and a quota for as long as this object lives."""


class OpenDraft:
    def __init__(
        self, table: "OpenDrafts", pool: Pool, terms: Terms, publication: Publication
    ) -> None:
        self.terms = terms
        self.is_open = True
        self.over = threading.Event()
        self._table = table
        self._pool = pool
        self._publication = publication
        self._changed = threading.Condition()
        self._assembly = Assembly(terms.dtype)
        self._finished: dict[int, bool] = {}  # By rank, for the writers that have joined.
        self._unfinished = terms.writers
        self._attrs: dict[int, dict[str, str]] = {}  # By rank.
        self._texts: dict[str, str] = {}  # Theirs, each once.
        self._meta_bytes = self._charged_bytes = 0
        self._charges: list[_Charge] = []
        self._since = time.monotonic()
        self._timeout_s = self._deadline = math.inf
        self._doubt: tuple[float, set[int], TensordError] | None = None
        self._revision = 0
        self._error: TensordError | None = None
        self._scope = Scope(pool)
        publication.spare_base(self._scope)

    def __str__(self) -> str:
        return str(self.terms)

    @property
    def is_over(self) -> bool:
        return bool(self._revision or self._error)

    @property
    def key_count(self) -> int:
        return len(self._assembly.tensors)

    def holders(self) -> Iterator[Holder]:
        return self._assembly.holders()

    def named_holders(self) -> list[tuple[str, Holder]]:
        tensors = list(self._assembly.tensors.items())
        return [(f"{self.terms.prefix}/{key}", x.holder) for key, x in tensors if x.holder]

    def info(self) -> DraftInfo:
        terms, assembly = self.terms, self._assembly
        return DraftInfo(
            *(
                terms.prefix,
                terms.tag,
                terms.writers,
                len(self._finished),
                terms.writers - self._unfinished,
            ),
            tensors=len(assembly.tensors),
            nbytes=sum(holder.nbytes for holder in assembly.holders()),
            age_seconds=time.monotonic() - self._since,
        )

    def join(self, terms: Terms, rank: int, timeout_s: float) -> Writer | None:
        """None if the draft is no longer open."""
        with self.failing(rank=rank), self._changed:
            if not self.is_open:
                return None
            for option, value in terms.flat().items() if terms != self.terms else ():
                if value != (theirs := self.terms.flat()[option]):
                    raise InvalidArgument(
                        f"the writers disagree on {option.removesuffix('_s')}: rank {rank} has "
                        f"{value}, and rank {next(iter(self._finished))} has {theirs}"
                    )
            if rank in self._finished:
                raise Conflict(
                    f"rank {rank} has come twice. Give each writer its own rank, and stop the "
                    "ranks of an earlier attempt"
                )
            if (deadline := time.monotonic() + timeout_s) < self._deadline:
                self._timeout_s, self._deadline = timeout_s, deadline
            self._finished[rank] = False
            return Writer(self, rank)

    def doubt(self, ranks: set[int], error: TensordError) -> None:
        """Has the draft end with an earlier one's error, unless one of those ranks joins soon."""
        self._doubt = self._doubt or (time.monotonic() + _RESTART_S, ranks, error)

    def add_attrs(self, rank: int, attrs: Mapping[str, str]) -> None:
        """Notes more of a writer's attrs. The writers' equal texts are kept and charged once."""
        with self.failing():
            with self._changed:
                own, texts = self._attrs.setdefault(rank, {}), self._texts
                for key, value in attrs.items() if self.is_open else ():
                    self._meta_bytes += sum(len(x) for x in {key, value} if x not in texts)
                    self._meta_bytes += _ATTR_BYTES * (key not in own)
                    own[texts.setdefault(key, key)] = texts.setdefault(value, value)
                check_attrs(own)
            self._pay()

    def _pay(self) -> None:
        """Charges what the attrs, long names and boxes have grown by."""
        with self._changed:
            boxes = max(0, self._assembly.boxes - self.key_count - _FREE_BOXES)
            due = self._meta_bytes + boxes * _BOX_BYTES - self._charged_bytes
            if due <= UNCOUNTED_META_BYTES or not self.is_open:
                return
            self._charged_bytes += due
        self._pool.charge(charge := _Charge(), due, name=self.terms.prefix)
        with self._changed:
            self._charges += [charge] * self.is_open

    def expect(self, key: str, nbytes: int) -> None:
        """Refuses at once the bytes of several puts, if no eviction could make room for them."""
        name = f"{self.terms.prefix}/{key}"
        with self.failing():
            Scope(self._pool).expect([(name, self._publication.place_of(name), nbytes)])

    def put(
        self, writer: Writer, parts: Sequence[Part], receiver: Receiver, is_wanted: Wanted
    ) -> None:
        with self._placing(writer, parts, is_wanted) as (scope, tensors):
            awaited: list[Target] = []
            for part, tensor in zip(parts, tensors, strict=True):
                if part.same_as:
                    continue
                target = tensor.section(part.form) if tensor else Discard(part.form.nbytes)
                if part.data is None:
                    awaited.append(target)
                elif tensor:
                    spread([np.frombuffer(part.data, np.uint8)], target.inlets())
                part.data = None
            receiver(awaited)
            for tensor in filter(None, tensors):
                if tensor.dtype.is_string and tensor.holder:
                    check_strings(scope, tensor.value, tensor.holder)

    def map(
        self, writer: Writer, part: Part, owner: Owner, is_wanted: Wanted
    ) -> tuple[Holder, Pin] | None:
        """Puts zeros, and pins them for the writer to fill. None if it must send the bytes."""
        name = f"{self.terms.prefix}/{part.key}"
        if self._pool.place(self._publication.place_of(name)).allocator.backing.fd is None:
            return None
        with self._placing(writer, [part], is_wanted) as (_, (tensor,)):
            if tensor is None or (holder := tensor.holder) is None:
                return None
            zero(holder.block, 0, holder.nbytes)
            return holder, self._pool.ledger.pin(holder, owner, name)

    def finish(self, writer: Writer, attrs: Mapping[str, str]) -> None:
        """Notes that a writer is done, which is safe to repeat. The last writer's call commits."""
        if not self._finished[writer.rank]:
            self.add_attrs(writer.rank, attrs)
        with self.failing(), self._changed:
            if self._finished[writer.rank] or not self.is_open:
                return
            if writer.puts:
                raise InvalidArgument(f"rank {writer.rank} has finished while it was still putting")
            self._finished[writer.rank] = True
            self._unfinished -= 1
            if self._unfinished:
                return
            self.is_open, self._charges = False, []
        try:
            self._end(self._commit(), None)
        except Exception as error:
            self._end(0, self.explained(error))
            if not isinstance(error, TensordError):
                raise

    def outcome(self) -> int:
        """Returns the revision, or 0 if the draft goes on. It raises the error that ended it."""
        self._raise_error()
        return self._revision

    def abandon(self, writer: Writer, cause: str) -> None:
        self.fail(Conflict(f"{self} has ended: rank {writer.rank} is gone, because {cause}"))

    def check_deadline(self) -> None:
        if self._doubt and time.monotonic() > self._doubt[0]:
            (_, ranks, error), self._doubt = self._doubt, None
            if ranks.isdisjoint(list(self._finished)):
                self.fail(error, is_news=False)
        with self._changed:
            if time.monotonic() < self._deadline:
                return
            absent = [rank for rank in range(self.terms.writers) if rank not in self._finished]
            busy = sorted(rank for rank, is_done in self._finished.items() if not is_done)
        causes = [f"{_ranks(absent)} never came"] * bool(absent)
        causes += [f"{_ranks(busy)} had not finished"] * bool(busy)
        self.fail(Timeout(f"{self} has ended after {self._timeout_s:g} s: {', and '.join(causes)}"))

    def fail(self, error: TensordError, rank: int | None = None, *, is_news: bool = True) -> None:
        """Ends the draft, unless it is over or is being committed. `rank` could not join it."""
        with self._table.lock, self._changed:  # So no rank comes before the failure is noted.
            if not self.is_open:
                return
            self.is_open, self._error = False, error
            if is_news:
                ranks = set(self._finished) | (set() if rank is None else {rank})
                self._table.note_failure(self.terms, ranks, error)
        self._end(0, error)

    def _end(self, revision: int, error: TensordError | None) -> None:
        """Frees all that the draft holds, and wakes its writers."""
        with self._changed:
            assembly, self._assembly = self._assembly, Assembly(None)
            self._attrs, self._texts, self._charges = {}, {}, []
        self._pool.ledger.release(assembly.holders())
        self._scope.__exit__()
        with self._changed:
            self._revision, self._error = revision, error
            self._changed.notify_all()
        self.over.set()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise _reworded(self._error, str(self._error))

    def explained(self, error: Exception, context: str = "") -> TensordError:
        return _reworded(error, f"{self} has ended: {context}{error}")

    @contextmanager
    def failing(self, writer: Writer | None = None, rank: int | None = None) -> Iterator[None]:
        """What the block raises ends the draft."""
        try:
            yield
        except Exception as error:
            is_cut = isinstance(error, Unavailable | Truncated)
            if writer and (is_cut or not isinstance(error, TensordError)):
                self.abandon(writer, f"its upload broke off ({error or 'connection lost'})")
                raise
            self.fail(self.explained(error), rank)
            self._raise_error()
            raise

    @contextmanager
    def _placing(
        self, writer: Writer, parts: Sequence[Part], is_wanted: Wanted
    ) -> Iterator[tuple[Scope, list[Assembled | None]]]:
        """For each part, the claimed tensor that its bytes go to, if they are needed."""
        with self.failing(writer), Scope(self._pool) as scope:
            for part in parts:
                charged(self._pool, part.lod, f"{self.terms.prefix}/{part.key}")
            with self._changed:
                while self._check_putting(writer) and not self._assembly.is_ready_for(parts):
                    if not is_wanted():
                        raise Unavailable("the caller has gone")
                    self._changed.wait(CALLER_CHECK_S)
                keys = {part.key for part in parts if part.key not in self._assembly.tensors}
                self._meta_bytes += heap_bytes(*(f"{self.terms.prefix}/{key}" for key in keys))
                tensors = [self._assembly.add(part) for part in parts]
                writer.puts += 1
                new = {
                    p.key: x for p, x in zip(parts, tensors, strict=True) if x and x.awaits_memory
                }
            if keys:
                self._table.check_room()
            self._pay()
            self._provide(scope, new, {tensor for tensor in tensors if tensor})
            yield scope, tensors
        with self._changed:
            writer.puts -= 1
            for part in parts:
                part.is_arriving = False
            self._changed.notify_all()

    def _check_putting(self, writer: Writer) -> bool:
        self._raise_error()
        if self._finished[writer.rank]:
            raise InvalidArgument(f"rank {writer.rank} puts after it has finished")
        return True

    def _provide(self, scope: Scope, new: Mapping[str, Assembled], used: set[Assembled]) -> None:
        """Gives the new tensors memory, and claims all that are used."""
        ledger, prefix = self._pool.ledger, self.terms.prefix
        values = [tensor.value for tensor in new.values()]
        names = [f"{prefix}/{key}" for key in new]
        places = list(map(self._publication.place_of, names))
        try:
            holders = allocate_all(scope, values, places, names if ledger.accounts.table else ())
        except OutOfMemory as error:
            size = format_size(self.info().nbytes + sum(value.nbytes for value in values))
            raise reworded(
                error,
                f"its {size} so far must fit beside what is stored, the set's old versions "
                f"included, but {error}",
            ) from None
        with self._changed:
            self._raise_error()
            replaced = [tensor.holder for tensor in new.values() if tensor.holder]
            for tensor, holder in zip(new.values(), holders, strict=True):
                tensor.holder, tensor.awaits_memory = holder, False
            ledger.retain(holders)
            # It queues behind the scope's own hold, so no new holder moves or spills in between.
            scope.claim = claim = Claim({tensor.holder for tensor in used if tensor.holder})
            is_granted = ledger.claim(claim)
            scope.trim(())
            self._changed.notify_all()
        ledger.release(replaced)
        if not is_granted:
            ledger.wait(claim)

    def _commit(self) -> int:
        assembly, terms = self._assembly, self.terms
        assembly.check_tiling()
        ties = assembly.ties()
        tensors = {key: tensor for key, tensor in assembly.tensors.items() if key not in ties}
        with Scope(self._pool) as scope:
            bare = {key: tensor for key, tensor in tensors.items() if tensor.holder is None}
            self._provide(scope, bare, set(tensors.values()))
            members = assembly.members(terms.prefix, ties)
        attrs = merge_attrs([self._attrs[rank] for rank in sorted(self._attrs)])
        return self._publication.commit(members, replace(terms.options, attrs=attrs))


class OpenDrafts:
    """The drafts by prefix and tag."""

    def __init__(self, pool: Pool, catalog: Catalog) -> None:
        self.lock = threading.RLock()
        self._pool = pool
        self._catalog = catalog
        self._drafts: dict[object, OpenDraft] = {}
        self._failures = Failures()
        self._sweeper = Periodic("check of drafts", self._sweep, _SWEEP_S)

    def __iter__(self) -> Iterator[OpenDraft]:
        with self.lock:
            return iter([draft for draft in self._drafts.values() if not draft.is_over])

    def join(
        self, terms: Terms, publication: Publication, arrival: Arrival, timeout_s: float
    ) -> Writer:
        key, writer = _key(terms), None
        with self.lock:
            if missed := self._missed_by(terms, arrival):
                error = Conflict(f"rank {arrival.rank} has come too late: {missed.error}")
                if arrival.client_since <= missed.at:
                    raise error
            while writer is None:
                if (draft := self._drafts.get(key)) is None:
                    draft = self._drafts[key] = OpenDraft(self, self._pool, terms, publication)
                if (writer := draft.join(terms, arrival.rank, timeout_s)) is None:
                    # It may still be committing, and so stays listed.
                    self._drafts[object()] = self._drafts.pop(key)
            if missed:
                writer.draft.doubt(set(missed.first_ranks), error)
        return writer

    def refuse(self, terms: Terms, arrival: Arrival, error: TensordError) -> None:
        """Ends the draft that a writer could not join, or the others would wait for it."""
        rank, cause = arrival.rank, f"rank {arrival.rank} could not join it: "
        with self.lock:
            if self._missed_by(terms, arrival):
                return
            if (draft := self._drafts.get(_key(terms))) and draft.is_open:
                draft.fail(draft.explained(error, cause), rank)
            elif rank < terms.writers <= MAX_WRITERS:
                message = f"{terms} has ended: {cause}{error}"
                self.note_failure(terms, {rank}, _reworded(error, message))

    def note_failure(self, terms: Terms, ranks: set[int], error: TensordError) -> None:
        if terms.tag:
            revision = self._catalog.set_revision(terms.prefix)
            failure = Failure(terms.prefix, terms.tag, terms.writers, str(error), revision, ranks)
            self._failures.add(failure)

    def _missed_by(self, terms: Terms, arrival: Arrival) -> Failure | None:
        revision = partial(self._catalog.set_revision, terms.prefix)
        return self._failures.missed_by(terms.prefix, terms.tag, revision, arrival)

    def check_room(self) -> None:
        """Counts the drafts' keys against the limit on names, but for those that they replace."""
        catalog, keys = self._catalog, Counter[str]()
        for draft in self:
            keys[draft.terms.prefix] += draft.key_count
        if catalog.count_all() + keys.total() > catalog.max_tensors:
            catalog.check_room(sum(max(0, n - len(catalog.under(p))) for p, n in keys.items()))

    def close(self) -> None:
        self._sweeper.stop()
        for draft in self:
            draft.fail(Unavailable(f"{draft} has ended: the server is stopping"))

    def _sweep(self) -> None:
        with self.lock:
            self._drafts = {key: d for key, d in self._drafts.items() if not d.is_over}
        for draft in self:
            draft.check_deadline()


def _reworded(error: Exception, message: str) -> TensordError:
    if isinstance(error, OutOfMemory):
        return reworded(error, message)
    return (type(error) if isinstance(error, TensordError) else TensordError)(message)


def _key(terms: Terms) -> object:
    return (terms.prefix, terms.tag) if terms.tag else object()


def _ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
