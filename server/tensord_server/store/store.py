"""The store: a catalog of names over a pool of memory, and how a call claims what it works on."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from tensord.errors import Conflict
from tensord_server.catalog import Catalog, Entry
from tensord_server.catalog.names import parent, prefixes
from tensord_server.memory.backing import Backing
from tensord_server.memory.holders import Claim, Holder, Pin
from tensord_server.memory.pool import Pool, Scope
from tensord_server.store.charges import Charges
from tensord_server.store.expiry import Reaper
from tensord_server.store.leases import Leases
from tensord_server.store.resolver import NOTHING, Resolver, Wanted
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
        self.instance = secrets.token_hex(16)  # A revision means something only together with this.
        self.catalog = Catalog(self.pool, max_tensors)
        self.resolver = Resolver()
        self.charges = Charges(self.pool.accounts, self.catalog)
        self.waits = Waits(self.catalog)
        self.index: Index | None = None
        self.direct_reads = 0  # Those that local clients have made with no round trip.
        self.leases = Leases()
        self._spared: dict[Scope, tuple[set[str], set[str]]] = {}  # Roots, and the sets above.
        self._reaper = Reaper(self.catalog)

    def request(
        self,
        payer: str | None = None,
        is_wanted: Wanted = lambda: True,
        *,
        uses: Iterable[str] | None = None,
        replaces: Iterable[str] = (),
        overflow: bool = False,
    ) -> Scope:
        """Returns the scope of a call, which is charged to the space of the name `payer`.

        While it lasts, nothing is evicted at, above or under a name that it `uses`, by default the
        payer. Of the names that it `replaces` whole, only the sets above them are spared.
        """
        scope = Scope(self.pool, is_wanted, overflow=overflow, name=payer)
        if self.pool.heap.has_evictable():
            roots = set(filter(None, [payer]) if uses is None else uses)
            above = {p for name in {*roots, *map(parent, replaces)} for p in prefixes(name)}
            self._spared[scope] = roots, above
            scope.on_exit(lambda: self._spared.pop(scope))
        return scope

    def is_spared(self, name: str) -> bool:
        """Says whether a call under way builds on this tensor or set."""
        return any(
            name in above or not roots.isdisjoint(prefixes(name))
            for roots, above in list(self._spared.values())
        )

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
                        if any(
                            version.is_sealed for version in self.catalog.versions.having(holder)
                        ):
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
        self.leases.close()

    def close(self) -> None:
        """Frees the memory, once no request is running."""
        self.end_waiting()
        self._reaper.stop()
        self.pool.close()
