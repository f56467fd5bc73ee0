"""Who keeps a block: holders, their reader-writer claims, and pins.

A holder is a reference-counted block. Code that touches its bytes claims it first: computations
share it, while writes and moves have it alone. A claim names all of its holders at once and waits
its turn, so claims neither deadlock nor starve, as long as nobody waits for a second one.

A pin outlasts the claim under which it was made, and keeps the block itself: where it is, as it is,
though it may grow at its end.
A block is freed when it has neither a holder nor a pin.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tensord._common.dtypes import Array, DType
from tensord._common.places import gpu_ordinal
from tensord.errors import OutOfMemory
from tensord.results import PinInfo
from tensord_server.memory.accounts import Accounts
from tensord_server.memory.blocks import Block
from tensord_server.memory.observer import NO_OBSERVER
from tensord_server.memory.views import View
from tensord_server.untracked import untrack

_ALONE = -1  # As a count of readers.
_SLICE = 512  # The holders or pins that one hold of the lock deals with, where it may let go.

_mappings: dict["Holder", int] = {}  # Few holders have any, and a field would cost them all.
_ids, _ids_lock = itertools.count(1), threading.Lock()

T = TypeVar("T")


class Holder:
    __slots__ = (
        "_id",
        "block",
        "nbytes",
        "place",
        "read_only_refs",
        "readers",
        "refs",
        "revision",
        "slot",
        "used",
    )

    def __init__(self, block: Block, nbytes: int, now: int) -> None:
        self._id = 0
        self.block = block
        self.place: str = block.allocator.place  # Its home, even while the block is spilled.
        self.used = now  # When it was last claimed, on the ledger's counter.
        self.nbytes = nbytes  # Every one of these was fed or zeroed; the block's padding was not.
        self.revision = 0  # Of the last write in place. The catalog sets it.
        self.slot = 0  # Its number in a memory folder, once the journal has named it.
        self.refs = 1
        self.read_only_refs = 0  # Those among them that need a copy before a write.
        self.readers = _ALONE
        block.holder = self
        untrack(self)

    @property
    def id(self) -> int:
        """Never reused. Most members of a set are never asked for theirs, and so have none."""
        if not self._id:
            with _ids_lock:
                self._id = self._id or next(_ids)
        return self._id

    @property
    def mappings(self) -> int:
        """The count of live mappings, through which clients write with no call."""
        return _mappings.get(self, 0)

    @property
    def writing(self) -> bool:
        return self.readers == _ALONE

    @property
    def is_spilled(self) -> bool:
        return bool(self.block.allocator.place != self.place)

    @property
    def is_stranded(self) -> bool:
        """Says whether it lies on the disk, and can be worked on only at its home, a GPU."""
        return self.is_spilled and gpu_ordinal(self.place) is not None

    @property
    def is_idle(self) -> bool:
        """Says whether it could be moved now. Only `Ledger.claim_to_move` makes sure."""
        return not (self.readers or self.block.pins)

    @property
    def is_read_only(self) -> bool:
        """Says whether all of its references are read-only, apart from those of calls under way."""
        return 0 < self.read_only_refs >= self.refs - abs(self.readers)

    def view(self) -> Array:
        """Returns the bytes, valid for as long as the caller's claim."""
        return self.block.view(self.nbytes)

    def inlets(self) -> Iterator[Array]:
        return self.block.backing.inlets(self.block.offset, self.nbytes)

    def array(self, view: View, dtype: DType, *, bits: bool) -> Array:
        """Returns a view of the elements, valid for as long as the caller's claim."""
        if self.is_stranded:
            raise OutOfMemory(
                f"an operand is spilled to disk, and {self.place} has no room to take it back; "
                f"delete tensors or raise --place {self.place}=..."
            )
        block = self.block
        return block.backing.array(block.offset, self.nbytes, view, dtype, bits=bits)


@dataclass(slots=True)
class Owner:
    """The process that a pin is for."""

    pid: int
    process: str
    is_server: bool = False  # Its pins keep no block charged to a space.

    def __str__(self) -> str:
        return f"pid {self.pid}" if self.pid else self.process


@dataclass(slots=True, eq=False)
class Pin:
    id: int
    block: Block
    owner: Owner
    label: str
    since: float
    mapped: Holder | None  # Set for a live mapping, which keeps the holder on this block.
    nbytes: int  # Of the holder that had the block.
    call: int = 0  # The local call that made it.
    cell: int = 0  # Where a memory folder lists it.

    def info(self) -> PinInfo:
        return PinInfo(
            pid=self.owner.pid,
            process=self.owner.process,
            name=self.label,
            nbytes=self.block.size,
            age_seconds=time.monotonic() - self.since,
            mutable=self.mapped is not None,
            deleted=self.block.holder is None,
        )


@dataclass(slots=True, eq=False)
class Claim:
    """Holders to share, and a few to have alone."""

    shared: Collection[Holder]
    exclusive: Collection[Holder] = ()
    is_use: bool = True  # False for the server's own housekeeping, which keeps nothing warm.
    turn: "threading.Lock | None" = field(default=None, init=False)

    def conflicts_with(self, other: "Claim") -> bool:
        if any(one in other.shared or one in other.exclusive for one in self.exclusive):
            return True
        return any(one in self.shared for one in other.exclusive)


class Watcher(Protocol):
    """A cache that lets clients read holders with no claim, and must stop them for a writer."""

    def suspend(self, holder: Holder) -> None:
        """Stops the reads of a holder that somebody is about to have alone."""

    def resume(self, holder: Holder) -> None:
        """Lets them go on."""


class Ledger:
    """The counts of every holder and block, under one short lock."""

    def __init__(self) -> None:
        self.accounts = Accounts()
        self.observer = NO_OBSERVER
        self.free_slots: list[int] = []  # Those of holders that have died.
        self.watched: dict[Holder, Any] = {}  # It is the watcher's.
        self.watcher: Watcher
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._queue: list[Claim] = []
        self._pins: dict[int, Pin] = {}
        self._own_pins: Counter[Block] = Counter()  # Those of the server itself.

    def adopt(self, block: Block, nbytes: int) -> Holder:
        """Returns a holder for a new block. The caller has it alone, until `unclaim`."""
        return Holder(block, nbytes, next(self._numbers))

    def adopt_all(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[Holder]:
        return list(map(Holder, blocks, sizes, itertools.repeat(next(self._numbers))))

    def retain(self, holders: Iterable[Holder]) -> None:
        """Adds a reference to each."""
        for some in _slices(holders):
            with self._lock:
                for holder in some:
                    holder.refs += 1

    def release(self, holders: Iterable[Holder]) -> None:
        """Drops a reference to each."""
        for some in _slices(holders):
            with self._lock:
                self._drop(some)

    def retain_read_only(self, holders: Iterable[Holder]) -> set[Holder]:
        """Adds a read-only reference to each. Returns those that have live mappings."""
        mapped: set[Holder] = set()
        for some in _slices(holders):
            with self._lock:
                for holder in some:
                    holder.refs += 1
                    holder.read_only_refs += 1
                mapped.update(filter(_mappings.__contains__, some if _mappings else ()))
        return mapped

    def release_read_only(self, holders: Collection[Holder]) -> None:
        """Drops such a reference to each of a few holders."""
        with self._lock:
            for holder in holders:
                holder.read_only_refs -= 1
            self._drop(holders)

    def claim(self, claim: Claim) -> bool:
        """Takes references at once, and the claim if it is free. If not, `wait` for it."""
        with self._lock:
            now = next(self._numbers)
            for holder in itertools.chain(claim.shared, claim.exclusive):
                holder.refs += 1
                if claim.is_use:
                    holder.used = now
            if self._grant(claim, self._queue):
                return True
            claim.turn = threading.Lock()
            claim.turn.acquire()
            self._queue.append(claim)
            return False

    def note_uses(self, holders: Iterable[Holder]) -> None:
        """Counts reads with no claim as uses, in their order."""
        for holder, now in zip(holders, self._numbers, strict=False):
            holder.used = now

    def extend(self, claim: Claim, holders: Collection[Holder]) -> bool:
        """Adds holders to share to a granted claim, out of turn, unless one is being written."""
        with self._lock:
            if any(holder.writing for holder in holders):
                return False
            for holder in holders:
                holder.refs += 1
                holder.readers += 1
            claim.shared = {*claim.shared, *holders}
            return True

    def wait(self, claim: Claim) -> None:
        """Returns once a claim has been granted. Call it at most once."""
        if claim.turn is not None:
            claim.turn.acquire()

    def claim_to_move(self, block: Block) -> Holder | None:
        """Takes the block's holder alone, unless the block is pinned, in use or gone."""
        with self._lock:
            holder: Holder | None = block.holder
            if holder is None or block.pins or not self._grant(Claim((), (holder,)), self._queue):
                return None
            holder.refs += 1
            return holder

    def unclaim(self, shared: Collection[Holder], exclusive: Collection[Holder]) -> None:
        """Ends claims, with their references."""
        for some in _slices([*shared, *exclusive]):
            with self._lock:
                for holder in some:
                    if holder.readers != _ALONE:
                        holder.readers -= 1
                        continue
                    holder.readers = 0
                    if holder in self.watched:
                        self.watcher.resume(holder)
                self._drop(some)
                if self._queue:
                    self._serve_queue()

    def swap(self, first: Holder, second: Holder) -> None:
        """Exchanges the blocks of a holder and a new one, which the caller has alone.

        Pins stay on blocks.
        """
        with self._lock:
            first.block, second.block = second.block, first.block
            first.nbytes, second.nbytes = second.nbytes, first.nbytes
            first.block.holder, second.block.holder = first, second
        self.observer.swapped(first)

    def grow(self, holder: Holder, nbytes: int) -> None:
        """Lengthens a holder that the caller has alone, over its block's committed room."""
        self.resize_block(holder, max(holder.block.size, nbytes))
        holder.nbytes = nbytes

    def resize_block(self, holder: Holder, nbytes: int) -> None:
        """Resizes the block of a holder that the caller has alone, perhaps past the holder's end.

        A pinned one never shrinks, since a memory folder lists each pin with its block's size.
        """
        block = holder.block
        size = block.allocator.aligned(nbytes)
        with self._lock:
            if block.pins:
                size = max(size, block.size)
                block.allocator.pinned_bytes += size - block.size
            block.allocator.resize(block, size)

    def pin(self, holder: Holder, owner: Owner, label: str, *, mutable: bool = False) -> Pin:
        """Pins the block of a holder that the caller has claimed."""
        with self._lock:
            return self._pin(holder.block, owner, label, holder if mutable else None)

    def pin_all(self, holders: Iterable[tuple[Holder, str]], owner: Owner) -> list[Pin]:
        """Pins the blocks of many claimed holders, each with its label."""
        with self._lock:
            return [self._pin(holder.block, owner, label, None) for holder, label in holders]

    def pin_block(self, block: Block, owner: Owner, label: str, *, mutable: bool) -> Pin:
        """Restores a pin that an earlier server granted. The block may have no holder."""
        with self._lock:
            return self._pin(block, owner, label, block.holder if mutable else None)

    def duplicate(self, pin: Pin, owner: Owner) -> Pin:
        with self._lock:
            return self._pin(pin.block, owner, pin.label, pin.mapped)

    def unpin(self, pins: Iterable[Pin]) -> None:
        for some in _slices(pins):
            self.observer.unpinning(some)
            with self._lock:
                for pin in some:
                    self._unpin(pin)

    def pins(self) -> list[Pin]:
        """Returns all pins, in the order of their ids."""
        with self._lock:
            return list(self._pins.values())

    def has_only_own_pins(self, block: Block) -> bool:
        """Says whether no client pins the block."""
        return block.pins == self._own_pins[block]

    def _pin(self, block: Block, owner: Owner, label: str, mapped: Holder | None) -> Pin:
        if not block.pins:
            block.allocator.pinned_bytes += block.size
        block.pins += 1
        if owner.is_server:
            self._own_pins[block] += 1
        if mapped is not None:
            _mappings[mapped] = mapped.mappings + 1
            mapped.refs += 1
        nbytes = block.holder.nbytes if block.holder else block.size
        pin = Pin(next(self._numbers), block, owner, label, time.monotonic(), mapped, nbytes)
        self._pins[pin.id] = pin
        return pin

    def _unpin(self, pin: Pin) -> None:
        del self._pins[pin.id]
        block = pin.block
        block.pins -= 1
        if pin.owner.is_server and (left := self._own_pins.pop(block) - 1):
            self._own_pins[block] = left
        if not block.pins:
            block.allocator.pinned_bytes -= block.size
            if block.holder is None:
                self._free([block])
        elif block.holder is None and self.has_only_own_pins(block):
            self.accounts.settle([block])
        if pin.mapped is not None:
            if left := pin.mapped.mappings - 1:
                _mappings[pin.mapped] = left
            else:
                del _mappings[pin.mapped]
            self._drop((pin.mapped,))

    def _drop(self, holders: Iterable[Holder]) -> None:
        unused: list[Block] = []  # Neighbours are freed together, which is far quicker.
        for holder in holders:
            holder.refs -= 1
            if not holder.refs:
                if holder.slot:
                    self.free_slots.append(holder.slot)
                block = holder.block
                block.holder = None
                if not block.pins:
                    if unused and unused[0].allocator is not block.allocator:
                        self._free(unused)
                        unused = []
                    unused.append(block)
                elif self.has_only_own_pins(block):
                    self.accounts.settle([block])
        if unused:
            self._free(unused)

    def _free(self, blocks: list[Block]) -> None:
        blocks[0].allocator.free(*blocks)
        if self.accounts.is_used:
            self.accounts.settle(blocks)

    def _grant(self, claim: Claim, ahead: list[Claim]) -> bool:
        for alone in claim.exclusive:
            if alone.readers:
                return False
        for holder in claim.shared:
            if holder.readers == _ALONE:
                return False
        if ahead and any(claim.conflicts_with(other) for other in ahead):
            return False
        for holder in claim.shared:
            holder.readers += 1
        for alone in claim.exclusive:
            alone.readers = _ALONE
            if alone in self.watched:
                self.watcher.suspend(alone)
        return True

    def _serve_queue(self) -> None:
        waiting: list[Claim] = []
        for claim in self._queue:
            if self._grant(claim, waiting):
                assert claim.turn is not None
                claim.turn.release()
            else:
                waiting.append(claim)
        self._queue = waiting


def _slices(items: Iterable[T]) -> Iterable[Collection[T]]:
    if isinstance(items, (tuple, list, set)) and len(items) <= _SLICE:
        return (items,)
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, _SLICE)), [])
