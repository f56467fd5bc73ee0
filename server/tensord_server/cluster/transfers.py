"""The bytes of one pull: deltas first, and then whole pieces for all that is still lacking.

A piece counts as here once it has passed its digest. So whatever fails, the next source is asked
only for the others.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensord._common.dtypes import Array
from tensord._transport.cancel import Cancellation
from tensord._transport.link import Link
from tensord.errors import TensordError, Unavailable
from tensord.v1.tensor_service_pb2 import Item
from tensord_server.cluster.manifests import Manifest
from tensord_server.cluster.orders import Piece, Plan
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.striping import Slice, Striping
from tensord_server.memory.transfer import Section, copy_section
from tensord_server.sets.digests import box_name, digests_in_turn, view_of
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.deltas import MAX_SIZE, MIN_BYTES, Deltas, can_patch, patch_all
from tensord_server.tensors.tensor import Tensor

DIGEST_BYTES = 16
LARGE_BYTES = 4 << 20  # A whole pull of so much may be outrun by the next versions.
_UNCOUNTED_BYTES = 64 << 20  # Of a batch of deltas that there is no room to keep.
_DELTA_PIECES = 4096  # In one request.
_MIN_PIECE_BYTES = 1024  # A smaller one is hardly larger than its delta.

log = logging.getLogger(__name__)


class _StartsOver(Exception):
    """A link is sending its request again, which names pieces that have arrived by now."""


class _NoRoom(Exception):
    """This server has no room for the deltas."""


@dataclass(slots=True, eq=False)
class Wanted:
    """One piece of a pull."""

    piece: Piece
    shard: int
    key: str  # Of the member that it goes to.
    box: Box  # Of that member.
    name: str  # See `box_name`.
    may_have_delta: bool
    digest: bytes = b""
    is_here: bool = False
    target: Tensor = field(init=False)


class Base(NamedTuple):
    """What is here of an earlier version."""

    content: str
    members: Mapping[str, Tensor]  # Each has the dtype and the shape of the new one.
    box_digests: Mapping[str, bytes]


class Transfer:
    def __init__(
        self,
        sources: Sources,
        manifest: Manifest,
        plan: Plan,
        deltas: Deltas,
        on_mismatch: Callable[[], None],
    ) -> None:
        """Prepares a pull. `deltas` gets those that turn out right, to pass on."""
        self.nbytes = 0
        self.has_bad_patch = False
        self.wanted: dict[str, list[Wanted]] = {}  # By key.
        self.digest_sources: set[str] = set()
        self._prefix = sources.version.prefix
        self._sources = sources
        self._deltas = deltas
        self._on_mismatch = on_mismatch
        self._counting = threading.Lock()
        self._lacking: list[Wanted] = []
        members = plan.members
        for key, value, pieces in zip(
            members.first_keys(), members.values, plan.pieces, strict=True
        ):
            some = self.wanted[key] = []
            for piece, box in pieces:
                tile = manifest.tiles[piece.tile]
                is_large = math.prod(tile.box.shape) * value.dtype.itemsize >= MIN_BYTES
                some.append(
                    Wanted(piece, tile.shard, key, box, box_name(key, value.shape, box), is_large)
                )

    def get_digests(self) -> None:
        def ask(link: Link, some: Sequence[Wanted]) -> None:
            found = link.call("Digests", self._sources.request([x.piece for x in some])).digests
            if len(found) != DIGEST_BYTES * len(some):
                raise Unavailable("it sent other digests than were asked for")
            self.digest_sources.add(link.options.address)
            for number, one in enumerate(some):
                one.digest = found[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]

        self._sources.gather([one for some in self.wanted.values() for one in some], ask)

    def aim(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets the members to fill. They lie on new holders, which the caller has alone."""
        self._lacking = []
        for key, tensor in tensors.items():
            for one in self.wanted[key]:
                one.target = view_of(tensor, one.box)
                self._lacking.append(one)

    def patch(self, base: Base, threads: Executor) -> None:
        """Gets what it can from the base, whose members the caller has claimed."""
        self._sources.progress.enter("deltas")
        bases, digests = base.members, base.box_digests
        olds = {x: view_of(bases[x.key], x.box) for x in self._lacking if x.key in bases}
        same = [x for x in olds if x.name != x.key and digests.get(x.name) == x.digest]
        for one in same:
            copy_section(_section(one.target), _section(olds[one]))
        self._accept(same)
        self._deltas.unchanged.update(one.name for one in same if one.is_here)
        left = dict.fromkeys(
            x
            for x in olds
            if x.may_have_delta
            and not x.is_here
            and x.target.nbytes >= _MIN_PIECE_BYTES
            and can_patch(x.target)
        )

        def pull(link: Link, some: Sequence[Wanted]) -> None:
            patching: Future[None] | None = None
            try:
                while asked := [one for one in some if one in left][:_DELTA_PIECES]:
                    batch = self._download_deltas(link, asked, base.content)
                    last = max((at for at, x in enumerate(asked) if x in batch), default=len(asked))
                    for one in asked[: last + 1]:
                        del left[one]
                    if patching:
                        patching.result()
                    patching = threads.submit(self._apply, olds, batch, link.options.address)
            finally:
                if patching:
                    patching.result()

        try:
            self._sources.gather(list(left), pull, is_optional=True)
        except _NoRoom:
            log.debug("pulling %r with no deltas, for lack of room", self._prefix)

    def finish(self, threads: Executor, *, had_base: bool) -> None:
        """Gets the rest whole. Much of that may take long, so its holders are to keep it."""
        lacking = [one for one in self._lacking if not one.is_here]
        if lacking:
            (progress := self._sources.progress).enter("whole")
            if not had_base:
                progress.why_whole = "this server had no earlier version"
            elif self.has_bad_patch:
                progress.why_whole = "a delta had a wrong result"
            elif not any(one.may_have_delta for one in lacking):
                progress.why_whole = "those tensors are too small for deltas"
            else:
                progress.why_whole = (
                    "no source had their deltas: too much has changed, or too many versions ago"
                )
        is_large = sum(one.target.nbytes for one in lacking) >= LARGE_BYTES
        with self._sources.keeping() if is_large else nullcontext():
            if is_large:
                regular, reserve = self._sources.tiers({one.shard for one in lacking})
                if reserve or sum(map(len, regular.values())) > len({one.shard for one in lacking}):
                    Striping(lacking, self._download_slices, self._note_filled).run(
                        regular, reserve, threads
                    )
            self._sources.gather([one for one in lacking if not one.is_here], self._pull_whole)

    def _download_slices(self, source: str, slices: Sequence[Slice], call: Cancellation) -> None:
        def land(items: Sequence[Item]) -> Iterator[Array]:
            _check_lengths(items, [one.target for one in slices])
            return meter.counting(array for one in slices for array in _inlets(one.target))

        with (
            self._sources.calling(source, call) as link,
            self._sources.progress.metering(source) as meter,
        ):
            link.download_into("Pull", self._sources.request([one.piece for one in slices]), land)
        self._count(sum(one.target.nbytes for one in slices))

    def _note_filled(self, one: Wanted, senders: set[str]) -> None:
        if self._accept([one]):
            self.mismatch(" or ".join(sorted(senders)), repr(one.key))
            for sender in senders:
                with suppress(TensordError), self._sources.calling(sender, Cancellation()) as link:
                    link.call("Verify", self._sources.version)

    def _download_deltas(
        self, link: Link, asked: Sequence[Wanted], base: str
    ) -> dict[Wanted, Array]:
        batch: dict[Wanted, Array] = {}
        by_key = {str(position): one for position, one in enumerate(asked)}

        def land(items: Sequence[Item]) -> Iterator[Array]:
            self._forget(batch)
            uncounted = 0
            for item in items:
                one = by_key.get(item.key)
                if (
                    one is None
                    or one in batch
                    or item.streamed_bytes > MAX_SIZE * one.target.nbytes
                ):
                    raise Unavailable("it sent other deltas than were asked for")
                batch[one] = np.empty(item.streamed_bytes, np.uint8)
                if not self._deltas.put(one.name, [batch[one]]):
                    uncounted += item.streamed_bytes
                if uncounted > _UNCOUNTED_BYTES:
                    raise _NoRoom
            return meter.counting(list(batch.values()))

        try:
            request = self._sources.request([x.piece for x in asked], base)
            with self._sources.progress.metering(link.options.address, is_delta=True) as meter:
                link.download_into("PullDeltas", request, land)
        except BaseException:
            self._forget(batch)
            raise
        self._count(sum(map(len, batch.values())))
        return batch

    def _forget(self, batch: dict[Wanted, Array]) -> None:
        while batch:
            self._deltas.remove(batch.popitem()[0].name)

    def _apply(
        self, olds: Mapping[Wanted, Tensor], batch: Mapping[Wanted, Array], source: str
    ) -> None:
        malformed = patch_all({x: (olds[x], x.target, delta) for x, delta in batch.items()})
        if wrong := [*malformed, *self._accept([one for one in batch if one not in malformed])]:
            self.has_bad_patch = True
            self._on_mismatch()
            log.warning(
                "a delta of %r from %s has a wrong result, so %r is pulled whole",
                self._prefix,
                source,
                wrong[0].key,
            )
        for one in wrong:
            self._deltas.remove(one.name)

    def _pull_whole(self, link: Link, some: Sequence[Wanted]) -> None:
        while asked := [one for one in some if not one.is_here]:
            arrived: list[Wanted] = []
            try:
                with suppress(_StartsOver):
                    self._download(link, asked, arrived)
            finally:
                wrong = self._accept(arrived)
            if wrong:
                with suppress(TensordError):
                    link.call("Verify", self._sources.version)
                raise self.mismatch(link.options.address, repr(wrong[0].key))

    def _download(self, link: Link, asked: Sequence[Wanted], arrived: list[Wanted]) -> None:
        def fill() -> Iterator[Array]:
            for one in asked:
                yield from _inlets(one.target)
                arrived.append(one)
                self._count(one.target.nbytes)

        def land(items: Sequence[Item]) -> Iterator[Array]:
            if arrived:
                raise _StartsOver
            _check_lengths(items, [one.target for one in asked])
            return meter.counting(fill())

        with self._sources.progress.metering(link.options.address) as meter:
            link.download_into("Pull", self._sources.request([one.piece for one in asked]), land)

    def _accept(self, filled: Sequence[Wanted]) -> list[Wanted]:
        """Checks pieces that have been filled. Returns those that are wrong."""
        for one, found in zip(filled, digests_in_turn([x.target for x in filled]), strict=True):
            one.is_here = found == one.digest
        return [one for one in filled if not one.is_here]

    def _count(self, nbytes: int) -> None:
        with self._counting:
            self.nbytes += nbytes

    def mismatch(self, source: str, what: str) -> Unavailable:
        log.warning("%s sent a damaged %r: %s fails its digest", source, self._prefix, what)
        self._on_mismatch()
        return Unavailable(f"it sent damaged bytes: {what:.200} fails its digest")


def _check_lengths(items: Sequence[Item], targets: Sequence[Tensor]) -> None:
    if [item.streamed_bytes for item in items] != [target.nbytes for target in targets]:
        raise Unavailable("it sent other tensors than its manifest has")


def _section(tensor: Tensor) -> Section:
    return Section(tensor.holder, tensor.geometry, tensor.dtype)


def _inlets(tensor: Tensor) -> Iterator[Array]:
    if not tensor.is_row_major:
        return _section(tensor).inlets()
    block = tensor.holder.block
    return block.backing.inlets(block.offset + tensor.geometry.offset, tensor.nbytes)
