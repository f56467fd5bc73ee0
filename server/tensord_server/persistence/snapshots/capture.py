"""Writes the holders of one revision to packs, while the store goes on changing.

The revision is chosen last. While too much is unwritten to pin it all at once, holders are written
ahead, a batch at a time, and those that change afterwards become pending again. Then what is still
pending is claimed, the revision is read, and pins keep those bytes until they are written.

No claim counts as a use, so spilled holders are read where they lie.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping

from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Claim, Holder, Owner, Pin
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import outlets
from tensord_server.persistence.snapshots.catalog_copy import CatalogCopy
from tensord_server.persistence.snapshots.packs import Extent, PackWriter
from tensord_server.store.store import Store
from tensord_server.untracked import untrack

BATCH_HOLDERS = 1024  # Claiming and pinning so many takes a few milliseconds.
_BATCH_BYTES = 4 << 20
_MAX_PASSES = 3  # Of writing ahead, which cannot catch up with writers faster than the disk.
_OWNER = Owner(0, "a snapshot", is_server=True)


class Capture:
    def __init__(self, store: Store, copy: CatalogCopy, writer: PackWriter) -> None:
        self._store = store
        self._ledger = store.pool.ledger
        self._copy = copy
        self._writer = writer
        self._pinned: deque[tuple[Holder, Pin, Extent]] = deque()

    def run(self) -> None:
        """Leaves the copy at one revision, with the extent of each holder at that revision."""
        try:
            for _ in range(_MAX_PASSES):
                if self._can_pin_all():
                    break
                before = self._pending_bytes()
                batches = deque(_batches(self._copy.pending))
                while batches:
                    self._write_ahead(batches.popleft())
                self._copy.catch_up()
                if self._pending_bytes() > before / 2:  # The writers are as fast as the disk.
                    break
            while not self._pin_one_revision():
                self._unpin_all()
            self._write_pinned()
        finally:
            self._unpin_all()

    def _pending_bytes(self) -> int:
        return sum(holder.nbytes for holder in self._copy.pending)

    def _can_pin_all(self) -> bool:
        """Says whether pinning all is quick, and leaves each place the room to replace it."""
        if len(self._copy.pending) > BATCH_HOLDERS:
            return False
        totals: Counter[str] = Counter()
        for holder in self._copy.pending:
            if not holder.mappings:
                totals[holder.block.allocator.place] += holder.nbytes
        places = self._store.pool.places
        return all(totals[name] <= max(0, place.free_bytes) for name, place in places.items())

    def _write_ahead(self, batch: list[Holder]) -> None:
        with Scope(self._store.pool) as scope:
            claim = self._claim_pending(scope, batch)
            self._pin(scope, {holder: holder.revision for holder in claim.shared})
        self._write_pinned()

    def _pin_one_revision(self) -> bool:
        """Pins what is pending at one revision, or returns False if a write got in the way.

        Holders that become pending while the first claim waits get a second one. Claiming all
        anew instead would give the writers their turn back, again and again.
        """
        copy, pool = self._copy, self._store.pool
        with Scope(pool) as early, Scope(pool) as late:
            held = self._claim_pending(early, None).shared
            copy.catch_up()
            with self._store.catalog.transaction():
                copy.settle()
                revisions = {holder: holder.revision for holder in copy.pending}
                late.claim = claim = Claim(revisions.keys() - held, is_use=False)
                self._ledger.claim(claim)
            try:
                self._pin(early, revisions)
            finally:
                early.unclaim()  # Nobody may wait for a claim while holding another.
                self._ledger.wait(claim)
            if any(holder.revision != revisions[holder] for holder in claim.shared):
                return False
            self._pin(late, revisions)
        return True

    def _claim_pending(self, scope: Scope, among: Iterable[Holder] | None) -> Claim:
        copy = self._copy
        copy.catch_up()
        with self._store.catalog.transaction():
            copy.catch_up()
            pending = copy.pending
            holders = set(pending) if among is None else {h for h in among if h in pending}
            scope.claim = claim = Claim(holders, is_use=False)
            self._ledger.claim(claim)
        self._ledger.wait(claim)
        return claim

    def _pin(self, scope: Scope, revisions: Mapping[Holder, int]) -> None:
        """Pins those of the scope's holders that are in `revisions`.

        A pin does not hold back the writes to a mapped holder, and it fails the writes to one with
        no room for a copy. So those stay claimed while they are copied to the pack, which makes
        their writers wait, and the others are let go first.
        """
        claim = scope.claim
        assert claim is not None
        wanted = [holder for holder in claim.shared if holder in revisions]
        held = {h for h in wanted if h.mappings or not self._has_room_to_copy(h)}
        # Blocks in memory first, since requests may be waiting for their room.
        steady = sorted(
            (h for h in wanted if h not in held), key=lambda h: (h.is_spilled, h.block.offset)
        )
        names = self._copy.pending
        pins = self._ledger.pin_all([(holder, names[holder]) for holder in steady], _OWNER)
        for holder, pin in zip(steady, pins, strict=True):
            state = Extent(0, 0, holder.nbytes, 0, holder.place, revisions[holder])
            self._pinned.append((holder, pin, state))
        others, claim.shared = [h for h in claim.shared if h not in held], held
        self._ledger.unclaim(others, ())
        for holder in held:
            mapped = bool(holder.mappings)
            state = Extent(0, 0, holder.nbytes, 0, holder.place, revisions[holder], mapped)
            self._write(holder, holder.block, state)

    def _has_room_to_copy(self, holder: Holder) -> bool:
        pool = self._store.pool
        payer = pool.accounts.payer_of(holder.block) if pool.accounts.table else None
        return holder.nbytes <= pool.places[holder.place].free_bytes and (
            payer is None or holder.nbytes <= payer.headroom
        )

    def _write_pinned(self) -> None:
        while self._pinned:
            holder, pin, state = self._pinned[0]
            self._write(holder, pin.block, state)
            self._pinned.popleft()
            self._ledger.unpin((pin,))

    def _write(self, holder: Holder, block: Block, state: Extent) -> None:
        nbytes = state.nbytes
        pack, offset, crc = self._writer.append(
            outlets(block, nbytes), nbytes, copy=state.was_mapped
        )
        untrack(extent := Extent(pack, offset, nbytes, crc, *state[4:]))
        self._copy.record(holder, extent)

    def _unpin_all(self) -> None:
        self._ledger.unpin([pin for _, pin, _ in self._pinned])
        self._pinned.clear()


def _batches(holders: Iterable[Holder]) -> Iterator[list[Holder]]:
    """Yields the holders in batches, but for the mapped, which would be pending again at once."""
    batch: list[Holder] = []
    nbytes = 0
    for holder in holders:
        if holder.mappings:
            continue
        if batch and (len(batch) == BATCH_HOLDERS or nbytes + holder.nbytes > _BATCH_BYTES):
            untrack(batch)
            yield batch
            batch, nbytes = [], 0
        batch.append(holder)
        nbytes += holder.nbytes
    if batch:
        yield batch
