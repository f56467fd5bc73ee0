"""Who keeps a block: holders, their reader-writer claims, and pins.

A holder is a reference-counted block. Code that touches its bytes claims it first: computations
share it, while writes and moves have it alone. A claim names all of its holders at once and waits
its turn, so claims neither deadlock nor starve, as long as nobody waits for a second one.

A pin outlasts the claim under which it was made, and keeps the block itself: where it is, as it is.
A block is freed when it has neither a holder nor a pin.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tensord.dtypes import Array
from tensord_server.memory.allocator import Allocator, Block


class Holder:
    __slots__ = (
        "block",
        "digest",
        "id",
        "mappings",
        "nbytes",
        "place",
        "readers",
        "refs",
        "revision",
        "used",
        "versions",
        "writing",
    )

    def __init__(self, number: int, block: Block, nbytes: int) -> None:
        self.id = number
        self.block = block
        self.place = block.allocator.place  # Its home, even while the block is spilled.
        self.used = number  # When it was last claimed, on the ledger's counter.
        self.nbytes = nbytes  # Every one of these was fed or zeroed; the block's padding was not.
        self.revision = 0  # Of the last write in place. The store sets it.
        self.digest = b""  # Set while it is in a cluster set, and so must not be written.
        self.versions = 0  # How many of those have it.
        self.refs = 1
        self.readers = 0
        self.writing = True
        self.mappings = 0

    @property
    def is_spilled(self) -> bool:
        return self.block.allocator.place != self.place

    @property
    def is_idle(self) -> bool:
        """Whether it could be moved now. Only `Ledger.claim_to_move` makes sure."""
        return not (self.writing or self.readers or self.block.pins)

    def view(self) -> Array:
        """The bytes, valid for as long as the caller's claim."""
        return self.block.view(self.nbytes)


@dataclass(slots=True)
class Owner:
    """The process that a pin is for."""

    pid: int
    process: str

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


@dataclass(slots=True, eq=False)
class Claim:
    """Holders to share, and at most one to have alone."""

    shared: Collection[Holder]
    exclusive: Holder | None = None
    is_use: bool = True  # False for the server's own housekeeping, which keeps nothing warm.
    turn: "threading.Lock | None" = field(default=None, init=False)

    def conflicts_with(self, other: "Claim") -> bool:
        if self.exclusive is not None and self.exclusive is other.exclusive:
            return True
        return self.exclusive in other.shared or other.exclusive in self.shared


class Ledger:
    """The counts of every holder and block, under one short lock."""

    def __init__(self) -> None:
        self.pinned_bytes: Counter[Allocator] = Counter()
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._queue: list[Claim] = []
        self._pins: dict[int, Pin] = {}

    def adopt(self, block: Block, nbytes: int) -> Holder:
        """A holder for a new block. The caller has it alone, until `unclaim`."""
        holder = block.holder = Holder(next(self._numbers), block, nbytes)
        return holder

    def recount(self, gained: Iterable[Holder], lost: Iterable[Holder]) -> None:
        """Adds and drops references."""
        with self._lock:
            for holder in gained:
                holder.refs += 1
            for holder in lost:
                self._drop(holder)

    def claim(self, claim: Claim) -> bool:
        """Takes references at once, and the claim if it is free. If not, `wait` for it."""
        with self._lock:
            now = next(self._numbers)
            alone = () if claim.exclusive is None else (claim.exclusive,)
            for holder in itertools.chain(claim.shared, alone):
                holder.refs += 1
                if claim.is_use:
                    holder.used = now
            if self._grant(claim, self._queue):
                return True
            claim.turn = threading.Lock()
            claim.turn.acquire()
            self._queue.append(claim)
            return False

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
        assert claim.turn is not None
        claim.turn.acquire()

    def claim_to_move(self, block: Block) -> Holder | None:
        """Takes the block's holder alone, unless the block is pinned, in use or gone."""
        with self._lock:
            holder = block.holder
            if holder is None or block.pins or not self._grant(Claim((), holder), self._queue):
                return None
            holder.refs += 1
            return holder

    def unclaim(self, shared: Iterable[Holder], exclusive: Iterable[Holder]) -> None:
        """Ends claims, with their references."""
        with self._lock:
            for holder in shared:
                holder.readers -= 1
                self._drop(holder)
            for holder in exclusive:
                holder.writing = False
                self._drop(holder)
            if self._queue:
                self._serve_queue()

    def swap(self, first: Holder, second: Holder) -> None:
        """Exchanges the blocks of two holders that the caller has alone. Pins stay on blocks."""
        with self._lock:
            first.block, second.block = second.block, first.block
            first.nbytes, second.nbytes = second.nbytes, first.nbytes
            first.block.holder, second.block.holder = first, second

    def pin(self, holder: Holder, owner: Owner, label: str, *, mutable: bool = False) -> Pin:
        """Pins the block of a holder that the caller has claimed."""
        with self._lock:
            return self._pin(holder.block, owner, label, holder if mutable else None)

    def pin_all(self, holders: Iterable[tuple[Holder, str]], owner: Owner) -> list[Pin]:
        """`pin` for many holders, each with its label."""
        with self._lock:
            return [self._pin(holder.block, owner, label, None) for holder, label in holders]

    def duplicate(self, pin: Pin, owner: Owner) -> Pin:
        with self._lock:
            return self._pin(pin.block, owner, pin.label, pin.mapped)

    def unpin(self, pins: Iterable[Pin]) -> None:
        with self._lock:
            for pin in pins:
                del self._pins[pin.id]
                block = pin.block
                block.pins -= 1
                if not block.pins:
                    self.pinned_bytes[block.allocator] -= block.size
                    if block.holder is None:
                        block.allocator.free(block)
                if pin.mapped is not None:
                    pin.mapped.mappings -= 1
                    self._drop(pin.mapped)

    def pins(self) -> list[Pin]:
        """In the order of their ids."""
        with self._lock:
            return list(self._pins.values())

    def _pin(self, block: Block, owner: Owner, label: str, mapped: Holder | None) -> Pin:
        if not block.pins:
            self.pinned_bytes[block.allocator] += block.size
        block.pins += 1
        if mapped is not None:
            mapped.mappings += 1
            mapped.refs += 1
        pin = Pin(next(self._numbers), block, owner, label, time.monotonic(), mapped)
        self._pins[pin.id] = pin
        return pin

    def _drop(self, holder: Holder) -> None:
        holder.refs -= 1
        if not holder.refs:
            block = holder.block
            block.holder = None
            if not block.pins:
                block.allocator.free(block)

    def _grant(self, claim: Claim, ahead: list[Claim]) -> bool:
        alone = claim.exclusive
        if alone is not None and (alone.writing or alone.readers):
            return False
        for holder in claim.shared:
            if holder.writing:
                return False
        if ahead and any(claim.conflicts_with(other) for other in ahead):
            return False
        for holder in claim.shared:
            holder.readers += 1
        if alone is not None:
            alone.writing = True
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
