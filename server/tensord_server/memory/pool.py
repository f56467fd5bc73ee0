"""All of a server's places, and the scope through which a request uses them."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self

from tensord.errors import InvalidArgument, OutOfMemory
from tensord.places import DEFAULT_PLACE, parse_place
from tensord.sizes import parse_size
from tensord_server.cgroup import memory_limit
from tensord_server.memory.backings import card_ordinal, open_backing
from tensord_server.memory.holders import Claim, Holder, Ledger
from tensord_server.memory.place import Place
from tensord_server.memory.spill import Spill
from tensord_server.memory.transfer import copy_block

# Heap use under this is not counted against a place, as a request's own message is not.
_UNCOUNTED_HEAP_BYTES = 1 << 20


class Pool:
    def __init__(
        self, capacities: Mapping[str, int | str], disk_folder: Path | None = None
    ) -> None:
        self.ledger = Ledger()
        self.places: dict[str, Place] = {}
        self.spill: Spill | None = None
        wanted = [(parse_place(name), parse_size(size)) for name, size in capacities.items()]
        cards = [card for name, _ in wanted if (card := card_ordinal(name)) is not None]
        if cards and DEFAULT_PLACE not in dict(wanted):  # What a card cannot do is done there.
            wanted.append((DEFAULT_PLACE, memory_limit() // 2))
        try:
            for name, capacity_bytes in wanted:
                self._open(name, capacity_bytes, disk_folder, min(cards, default=0))
        except BaseException:
            self.close()
            raise
        if "disk" in self.places:
            self.spill = Spill(self.ledger, self.places)
            for name in self.places.keys() - {"disk"}:
                self.places[name].evict = self.spill.evict

    def _open(self, name: str, capacity_bytes: int, disk_folder: Path | None, card: int) -> None:
        if name in self.places:
            raise InvalidArgument(f"the place {name} is given twice")
        backing = open_backing(name, capacity_bytes, disk_folder, card)
        self.places[name] = Place(name, backing, capacity_bytes, self.ledger)

    def place(self, name: str) -> Place:
        """The place of this name, in any spelling. No name means the default."""
        place = self.places.get(name) or self.places.get(parse_place(name or DEFAULT_PLACE))
        if place is None:
            raise InvalidArgument(
                f"this server has no place {parse_place(name or DEFAULT_PLACE)}; "
                f"it has {', '.join(self.places)}"
            )
        return place

    def close(self) -> None:
        for place in self.places.values():
            place.allocator.close()


class Scope:
    """What one request holds: a claim, new holders and loans. Leaving it lets go of them all.

    A new holder stays put and unseen until then, and lives on only if a name or a pin has it.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.claim: Claim | None = None
        self.made: set[Holder] = set()
        self._loans: list[tuple[Place, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unclaim()
        self.trim(())

    def allocate(self, place: str, nbytes: int) -> Holder:
        holder = self.pool.place(place).allocate(nbytes)
        self.made.add(holder)
        return holder

    def borrow(self, place: str, nbytes: int) -> None:
        """Counts against the place what a library is about to take from the heap.

        The heap is no part of a card, so `cpu` lends for those.
        """
        if nbytes >= _UNCOUNTED_HEAP_BYTES:
            lender = self.pool.place(place if card_ordinal(place) is None else DEFAULT_PLACE)
            lender.lend(nbytes)
            self._loans.append((lender, nbytes))

    def trim(self, keep: Collection[Holder]) -> None:
        """Repays the loans, and lets go of the new holders other than those in `keep`."""
        while self._loans:
            lender, nbytes = self._loans.pop()
            lender.allocator.repay(nbytes)
        if self.made:
            done = self.made.difference(keep)
            self.made -= done
            self.pool.ledger.unclaim((), done)

    def discard(self, holders: Iterable[Holder]) -> None:
        """Lets go of some new holders early."""
        done = self.made.intersection(holders)
        self.made -= done
        self.pool.ledger.unclaim((), done)

    def unclaim(self) -> None:
        if (claim := self.claim) is not None:
            self.claim = None
            alone = () if claim.exclusive is None else (claim.exclusive,)
            self.pool.ledger.unclaim(claim.shared, alone)

    def relocate(self, holder: Holder, place: str) -> None:
        """Moves a holder that this scope has alone to a copy. Readers keep the old block."""
        copy = self.allocate(place, holder.nbytes)
        copy_block(copy.block, holder.block, holder.nbytes)
        self.pool.ledger.swap(holder, copy)
        holder.place = copy.place

    def leave_readers(self, holder: Holder) -> None:
        """Makes a holder that this scope has alone safe to write to."""
        if holder.is_spilled and card_ordinal(holder.place) is not None:
            self.relocate(holder, holder.place)  # The write will run on the card.
        # While a holder is mapped, fetches read copies, so all of its pins are mappings.
        if not holder.block.pins or holder.mappings:
            return
        try:
            self.relocate(holder, holder.place)
        except OutOfMemory as error:
            if not holder.block.pins:  # They ended during the wait for room.
                return
            error.args = (
                "fetched arrays pin this tensor, so a write must copy all of it first; drop them "
                f"(`tensord pins` says who has them), or make room: {error}",
            )
            raise
        self.pool.place(holder.place).copied_bytes += holder.nbytes
