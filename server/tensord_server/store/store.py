"""The store: a catalog of names over a pool of memory, and how a call claims what it works on."""

import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol

from tensord.errors import Conflict
from tensord_server.catalog import Catalog, Entry
from tensord_server.memory.backing import Backing
from tensord_server.memory.holders import Claim, Holder, Pin
from tensord_server.memory.pool import Pool, Scope
from tensord_server.store.charges import Charges
from tensord_server.store.durability import Durability
from tensord_server.store.eviction import Evictor
from tensord_server.store.expiry import Reaper
from tensord_server.store.leases import Leases
from tensord_server.store.open_drafts import OpenDrafts
from tensord_server.store.resolver import NOTHING, Resolver
from tensord_server.store.waits import Waits


class Index(Protocol):
    """A cache of the names on `cpu`, whose memory lies outside that place."""

    @property
    def nbytes(self) -> int: ...

    def release(self) -> None: ...


class Store:
    def __init__(
        self,
        capacities: Mapping[str, int | str],
        max_tensors: int,
        disk_folder: Path | None = None,
        backings: Mapping[str, Callable[[int], Backing]] | None = None,
    ) -> None:
        self.pool = Pool(capacities, disk_folder, backings)
        self.durability = Durability()
        self.instance = secrets.token_hex(16)  # A revision means something only together with this.
        self.catalog = Catalog(self.pool, max_tensors)
        self.resolver = Resolver()
        self.evictor = Evictor(self.pool, self.catalog, lambda: self.resolver)
        self.charges = Charges(self.pool.accounts, self.catalog)
        self.waits = Waits(self.catalog)
        self.index: Index | None = None
        self.direct_reads = 0  # Those that local clients have made with no round trip.
        self.leases = Leases()
        self.drafts = OpenDrafts(self.pool, self.catalog)
        self._reaper = Reaper(self.catalog)

    def claim(
        self,
        scope: Scope,
        look_up: Callable[[], dict[str, Entry]],
        alone: Collection[str] = (),
        *,
        unread: Callable[[str, Entry], bool] | None = None,
    ) -> dict[str, Entry]:
        """Claims the holders of some entries, to share or, for the names `alone`, to write.

        `look_up` runs in a transaction. The entries returned were all current at one moment
        at which the claim was held, so the caller sees the store as it was then.

        Spilled holders come home, but for those whose bytes the caller leaves `unread`. Where they
        do not fit, they are used from the disk.
        """
        entries = self._claim(scope, look_up, alone)
        spilled = {
            holder
            for name, entry in entries.items()
            if (holder := entry.holder) and holder.is_spilled
            if not (unread and unread(name, entry))
        }
        if spilled:
            self.pool.ledger.retain(spilled)
            scope.unclaim()
            try:
                self.pool.spill.bring_home(spilled)
            finally:
                self.pool.ledger.release(spilled)
            entries = self._claim(scope, look_up, alone)
        return entries

    def _claim(
        self, scope: Scope, look_up: Callable[[], dict[str, Entry]], alone: Collection[str]
    ) -> dict[str, Entry]:
        ledger = self.pool.ledger
        while True:
            with self.catalog.transaction():
                entries = look_up()
                exclusive: set[Holder] = set()
                for name in alone:
                    if (holder := entries[name].holder) is not None:
                        exclusive.add(holder)
                        if holder.digest:
                            raise Conflict(
                                f"{name!r} has the bytes of a cluster set, which cannot be "
                                "changed; save a copy() under another name, and change that"
                            )
                shared = {h for e in entries.values() if (h := e.holder) and h not in exclusive}
                held = scope.claim
                # Names bound during the wait join the claim. Queuing anew could go on for ever.
                if (
                    held
                    and held.exclusive == exclusive
                    and ledger.extend(held, shared.difference(held.shared))
                ):
                    return entries
                scope.unclaim()
                scope.claim = claim = Claim(shared, exclusive)
                if ledger.claim(claim):
                    return entries
            ledger.wait(claim)

    def claim_names(
        self,
        scope: Scope,
        names: Collection[str],
        alone: Collection[str] = (),
        *,
        read: bool = True,
    ) -> dict[str, Entry]:
        if (holding := self.resolver.holding(names, scope.is_wanted)) is not NOTHING:
            scope.enter(holding)
        get, unread = self.catalog.get, None if read else lambda *_: True
        return self.claim(scope, lambda: {name: get(name) for name in names}, alone, unread=unread)

    def unpin(self, pins: Collection[Pin]) -> None:
        """Ends pins. The end of a live mapping counts as a write, since it may have made some."""
        for pin in pins:
            if pin.mapped is not None:
                with self.catalog.transaction() as transaction:
                    transaction.touch(pin.mapped, pin.label)
        self.pool.ledger.unpin(pins)

    def end_waiting(self) -> None:
        """Ends the calls that wait for others, and refuses later ones."""
        self.waits.close()
        self.drafts.close()
        self.leases.close()

    def close(self) -> None:
        """Call it once no request is running."""
        self.end_waiting()
        self._reaper.stop()
        self.pool.close()
