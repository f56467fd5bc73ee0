"""Drafts that stay open over many calls, and that many writers fill.

A draft is open, then committing, then over. Whatever ends it early is kept as its error, which
every writer gets from its next call. Between two puts its holders are ordinary ones, which Compact
and spill may move. A put claims those that it writes, so they outlive the draft if need be.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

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
from tensord.results import DraftInfo
from tensord_server.memory.accounts import reworded
from tensord_server.memory.holders import Claim, Holder, Owner, Pin
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import Discard, Target, zero
from tensord_server.periodic import Periodic
from tensord_server.store.assembly import Assembled, Assembly, Part
from tensord_server.store.drafts import check_attrs
from tensord_server.store.leases import CALLER_CHECK_S
from tensord_server.store.members import Members
from tensord_server.store.resolver import PublishOptions, Wanted
from tensord_server.tensors.incoming import Receiver, allocate_all, check_strings
from tensord_server.tensors.lod import charged

_RANKS_NAMED = 8
_SWEEP_S = 0.25


@dataclass(frozen=True, slots=True)
class Terms:
    """What the writers of a draft must agree on. The options have no attrs."""

    prefix: str
    tag: str
    writers: int
    dtype: DType | None
    options: PublishOptions

    def flat(self) -> dict[str, object]:
        options = {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        return {"writers": self.writers, "dtype": self.dtype, **options}


@dataclass(frozen=True, slots=True)
class Publication:
    """How the store takes a draft."""

    place_of: Callable[[str], str]  # For a name.
    commit: Callable[[Members, PublishOptions], int]


@dataclass(slots=True, eq=False)
class Writer:
    draft: "OpenDraft"
    rank: int
    attrs: dict[str, str]
    puts: int = 0  # Under way.
    is_finished: bool = False
    is_waiting: bool = True  # It wants to learn the outcome.


class OpenDraft:
    def __init__(self, pool: Pool, terms: Terms, publication: Publication) -> None:
        self.terms = terms
        self.is_open = True
        self._pool = pool
        self._publication = publication
        self._changed = threading.Condition()
        self._assembly = Assembly(terms.dtype)
        self._writers: dict[int, Writer] = {}
        self._finished = 0
        self._since = time.monotonic()
        self._timeout_s = self._deadline = math.inf
        self._revision = 0
        self._error: TensordError | None = None

    def __str__(self) -> str:
        tag = f" with the tag {self.terms.tag!r}" if self.terms.tag else ""
        return f"the draft of {self.terms.prefix!r}{tag}"

    @property
    def is_over(self) -> bool:
        return bool(self._revision or self._error)

    def holders(self) -> Iterator[Holder]:
        return self._assembly.holders()

    def named_holders(self) -> list[tuple[str, Holder]]:
        tensors = list(self._assembly.tensors.items())
        return [(f"{self.terms.prefix}/{key}", x.holder) for key, x in tensors if x.holder]

    def info(self) -> DraftInfo:
        terms, assembly = self.terms, self._assembly
        return DraftInfo(
            *(terms.prefix, terms.tag, terms.writers, len(self._writers), self._finished),
            tensors=len(assembly.tensors),
            nbytes=sum(holder.nbytes for holder in assembly.holders()),
            age_seconds=time.monotonic() - self._since,
        )

    def join(
        self, terms: Terms, rank: int, attrs: Mapping[str, str], timeout_s: float
    ) -> Writer | None:
        """None if the draft is no longer open."""
        with self.failing(), self._changed:
            if not self.is_open:
                return None
            for option, value in terms.flat().items() if terms != self.terms else ():
                if value != (theirs := self.terms.flat()[option]):
                    raise InvalidArgument(
                        f"the writers disagree on {option.removesuffix('_s')}: rank {rank} has "
                        f"{value}, and rank {next(iter(self._writers))} has {theirs}"
                    )
            if rank in self._writers:
                raise Conflict(
                    f"rank {rank} has come twice. Give each writer its own rank, and each attempt "
                    "of a job its own tag"
                )
            if (deadline := time.monotonic() + timeout_s) < self._deadline:
                self._timeout_s, self._deadline = timeout_s, deadline
            self._writers[rank] = Writer(self, rank, dict(attrs))
            return self._writers[rank]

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

    def finish(self, writer: Writer, attrs: Mapping[str, str], *, wait: bool) -> None:
        """It is safe to repeat. The last writer's call commits."""
        with self.failing(), self._changed:
            if writer.is_finished or not self.is_open:
                return
            if writer.puts:
                raise InvalidArgument(f"rank {writer.rank} has finished while it was still putting")
            writer.attrs = check_attrs({**writer.attrs, **attrs})
            writer.is_finished, writer.is_waiting = True, wait
            self._finished += 1
            if self._finished < self.terms.writers:
                return
            self.is_open = False
        try:
            self._end(self._commit(), None)
        except Exception as error:
            self._end(0, self.explained(error))
            if not isinstance(error, TensordError):
                raise

    def outcome(self, while_wanted: Wanted | None) -> int:
        """The revision, or 0 if the draft goes on when the caller no longer waits."""
        with self._changed:
            while not self.is_over and while_wanted and while_wanted():
                self._changed.wait(CALLER_CHECK_S)
            self._raise_error()
            return self._revision

    def abandon(self, writer: Writer, cause: str) -> None:
        if writer.is_waiting:
            self.fail(Conflict(f"{self} has ended: rank {writer.rank} is gone, because {cause}"))

    def check_deadline(self) -> None:
        with self._changed:
            if time.monotonic() < self._deadline:
                return
            writers = self._writers
            absent = [rank for rank in range(self.terms.writers) if rank not in writers]
            busy = [rank for rank in sorted(writers) if not writers[rank].is_finished]
        causes = [f"{_ranks(absent)} never came"] * bool(absent)
        causes += [f"{_ranks(busy)} had not finished"] * bool(busy)
        self.fail(Timeout(f"{self} has ended after {self._timeout_s:g} s: {', and '.join(causes)}"))

    def fail(self, error: TensordError) -> None:
        """Ends the draft, unless it is over or is being committed."""
        with self._changed:
            if not self.is_open:
                return
            self.is_open, self._error = False, error
        self._end(0, error)

    def _end(self, revision: int, error: TensordError | None) -> None:
        """Nothing adds to the assembly by now."""
        assembly, self._assembly = self._assembly, Assembly(None)
        self._pool.ledger.release(assembly.holders())
        with self._changed:
            self._revision, self._error = revision, error
            self._changed.notify_all()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise _reworded(self._error, str(self._error))

    def explained(self, error: Exception, context: str = "") -> TensordError:
        return _reworded(error, f"{self} has ended: {context}{error}")

    @contextmanager
    def failing(self, writer: Writer | None = None) -> Iterator[None]:
        """What the block raises ends the draft."""
        try:
            yield
        except Exception as error:
            is_cut = isinstance(error, Unavailable | Truncated)
            if writer and (is_cut or not isinstance(error, TensordError)):
                self.abandon(writer, f"its upload broke off ({error or 'connection lost'})")
                raise
            self.fail(self.explained(error))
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
                tensors = [self._assembly.add(part) for part in parts]
                writer.puts += 1
                new = {
                    p.key: x for p, x in zip(parts, tensors, strict=True) if x and x.awaits_memory
                }
            self._provide(scope, new, {tensor for tensor in tensors if tensor})
            yield scope, tensors
        with self._changed:
            writer.puts -= 1
            for part in parts:
                part.is_arriving = False
            self._changed.notify_all()

    def _check_putting(self, writer: Writer) -> bool:
        self._raise_error()
        if writer.is_finished:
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
        attrs = merge_attrs([self._writers[rank].attrs for rank in sorted(self._writers)])
        return self._publication.commit(members, replace(terms.options, attrs=attrs))


class OpenDrafts:
    """The drafts by prefix and tag."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._drafts: dict[object, OpenDraft] = {}
        self._sweeper = Periodic("check of drafts", self._sweep, _SWEEP_S)

    def __iter__(self) -> Iterator[OpenDraft]:
        with self._lock:
            return iter([draft for draft in self._drafts.values() if not draft.is_over])

    def join(
        self,
        terms: Terms,
        publication: Publication,
        rank: int,
        attrs: Mapping[str, str],
        timeout_s: float,
    ) -> Writer:
        key = _key(terms)
        with self._lock:
            while True:
                if (draft := self._drafts.get(key)) and (
                    writer := draft.join(terms, rank, attrs, timeout_s)
                ):
                    return writer
                if draft:  # It may still be committing, and so stays listed.
                    self._drafts[object()] = self._drafts.pop(key)
                self._drafts[key] = OpenDraft(self._pool, terms, publication)

    def refuse(self, terms: Terms, rank: int, error: TensordError) -> None:
        """Ends the draft that a writer could not join, or the others would wait for it."""
        with self._lock:
            draft = self._drafts.get(_key(terms))
        if draft:
            draft.fail(draft.explained(error, f"rank {rank} could not join it: "))

    def close(self) -> None:
        self._sweeper.stop()
        for draft in self:
            draft.fail(Unavailable(f"{draft} has ended: the server is stopping"))

    def _sweep(self) -> None:
        with self._lock:
            self._drafts = {key: d for key, d in self._drafts.items() if not d.is_over}
        for draft in self:
            draft.check_deadline()


def _reworded(error: Exception, message: str) -> TensordError:
    if isinstance(error, OutOfMemory):
        return reworded(error, message)
    return (type(error) if isinstance(error, TensordError) else TensordError)(message)


def _key(terms: Terms) -> object:
    return (terms.prefix, terms.tag) if terms.tag or terms.writers > 1 else object()


def _ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
