"""All of a server's places, and the scope through which a request uses them."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from typing_extensions import Self

from tensord._common.mapping import HUGE_PAGE_BYTES
from tensord._common.places import DEFAULT_PLACE, gpu_ordinal, parse_place
from tensord._common.sizes import parse_size
from tensord.errors import InvalidArgument, OutOfMemory, Stopping
from tensord_server.cgroup import memory_limit
from tensord_server.memory.accounts import Account
from tensord_server.memory.backing import Backing
from tensord_server.memory.backings import check_capacity, open_backing
from tensord_server.memory.holders import Claim, Holder, Ledger
from tensord_server.memory.place import Place
from tensord_server.memory.spill import Spill
from tensord_server.memory.transfer import copy_block
from tensord_server.untracked import untrack

T = TypeVar("T")

# Heap use under this is not counted against a place, as a request's own message is not.
_UNCOUNTED_HEAP_BYTES = 1 << 20
# A LoD or attrs under this are part of a name's own cost, which `--max-tensors` bounds.
UNCOUNTED_META_BYTES = 512
# So much of a request's scratch is charged to no space, so that a full one can still be used.
UNCHARGED_SCRATCH_BYTES = 1 << 20
_CALLER_CHECK_S = 0.05


class Pool:
    def __init__(
        self,
        capacities: Mapping[str, int | str],
        disk_folder: Path | None = None,
        backings: Mapping[str, Callable[[int], Backing]] | None = None,
    ) -> None:
        """Opens the places. `backings` makes those of some of them, given their capacities."""
        self._backings = backings or {}
        self.ledger = Ledger()
        self.accounts = self.ledger.accounts
        self.places: dict[str, Place] = {}
        wanted = [(parse_place(name), parse_size(size)) for name, size in capacities.items()]
        gpus = [gpu for name, _ in wanted if (gpu := gpu_ordinal(name)) is not None]
        if gpus and DEFAULT_PLACE not in dict(wanted):  # What a GPU cannot do is done there.
            wanted.append((DEFAULT_PLACE, memory_limit() // 2))
        try:
            for name, capacity_bytes in wanted:
                self._open(name, capacity_bytes, disk_folder, min(gpus, default=0))
        except BaseException:
            self.close()
            raise
        self.heap = self.places.get(DEFAULT_PLACE) or next(iter(self.places.values()))
        self.spill = Spill(self.ledger, self.places)
        if "disk" in self.places:
            for name in self.places.keys() - {"disk"}:
                self.places[name].disk = self.places["disk"]
                self.places[name].spill = self.spill.spill

    def _open(self, name: str, capacity_bytes: int, disk_folder: Path | None, gpu: int) -> None:
        if name in self.places:
            raise InvalidArgument(f"the place {name} is given twice")
        if name in self._backings:
            check_capacity(name, capacity_bytes, HUGE_PAGE_BYTES)
            backing = self._backings[name](capacity_bytes)
        else:
            backing = open_backing(name, capacity_bytes, disk_folder, gpu)
        self.places[name] = Place(name, backing, capacity_bytes, self.ledger)

    def place(self, name: str) -> Place:
        """Returns the place of this name, in any spelling. No name means the default."""
        place = self.places.get(name) or self.places.get(parse_place(name or DEFAULT_PLACE))
        if place is None:
            raise InvalidArgument(
                f"this server has no place {parse_place(name or DEFAULT_PLACE)}; "
                f"it has {', '.join(self.places)}"
            )
        return place

    def charge(
        self, owner: object, nbytes: int, *, force: bool = False, name: str | None = None
    ) -> None:
        """Counts meta that a client can make large against the host's place, while it lives.

        It counts against the space of `name` too.
        """
        if nbytes > UNCOUNTED_META_BYTES:
            if name is not None and (account := self.accounts.of(name)):
                self.accounts.take(account, nbytes)
                weakref.finalize(owner, self.accounts.repay, account, nbytes).atexit = False
            self.heap.charge(owner, nbytes, force=force)

    def close(self) -> None:
        for place in self.places.values():
            place.allocator.close()


class Scope:
    """What one request holds: a claim, new holders and loans. Leaving it lets go of them all.

    A new holder stays put and unseen until then, and lives on only if a name or a pin has it.
    """

    def __init__(
        self,
        pool: Pool,
        is_wanted: Callable[[], bool] = lambda: True,
        *,
        overflow: bool = False,
        name: str | None = None,
    ) -> None:
        """Charges new holders and loans to the space of `name`.

        With `overflow`, what finds no room on a host place starts out spilled, if it can.
        """
        self.pool = pool
        self.name = name
        self.may_evict = True  # From that space, to stay within its quota.
        self.uncharged_bytes = 0  # Scratch that is exempt from the quota. Never give it a name.
        self._spaces = pool.accounts.table
        self.is_wanted = is_wanted
        self._last_steps: list[Callable[[], object]] = []
        self._next_check = 0.0
        self._disk = pool.places.get("disk") if overflow else None
        self.claim: Claim | None = None
        self.made: set[Holder] = set()
        self._loans: list[tuple[Place, Account | None, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unclaim()
        if self.made or self._loans:
            if self._spaces is not self.pool.accounts.table and self.name is not None:
                self.pool.accounts.adopt((self.name, holder) for holder in self.made)
            self.trim(())
        while self._last_steps:
            self._last_steps.pop()()

    def on_exit(self, step: Callable[[], object]) -> None:
        self._last_steps.append(step)

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enters a context, to leave it with the scope."""
        value = context.__enter__()
        self.on_exit(lambda: context.__exit__(None, None, None))
        return value

    def checkpoint(self) -> None:
        """Raises once nobody waits for the result. Long work calls it between its steps."""
        if (now := time.monotonic()) >= self._next_check:
            if self._next_check and not self.is_wanted():
                raise Stopping("the caller has gone, or the server is stopping")
            self._next_check = now + _CALLER_CHECK_S

    def allocate(self, place: str, nbytes: int) -> Holder:
        home = self.pool.place(place)
        account = self.take(home, nbytes)
        try:
            holder = self._find_room(home, nbytes, Place.allocate)[1]
        except BaseException:
            self.give_back(account, nbytes)
            raise
        if account is not None:
            self.pool.accounts.assign(account, (holder,))
        holder.place = home.name
        self.made.add(holder)
        return holder

    def allocate_all(self, place: str, sizes: Sequence[int]) -> Iterator[list[Holder]]:
        """Allocates for each size, and yields the holders in order, some at a time."""
        if self._disk is not None:
            yield from ([self.allocate(place, nbytes)] for nbytes in sizes)
            return
        untrack(self.made)
        home, count = self.pool.place(place), 0
        account = self.take(home, sum(sizes)) if self.pool.accounts.table else None
        try:
            for holders in home.allocate_all(sizes):
                if account is not None:
                    self.pool.accounts.assign(account, holders)
                count += len(holders)
                self.made.update(holders)
                yield holders
        finally:
            self.give_back(account, sum(sizes[count:]))

    @property
    def payer(self) -> str | None:
        """The name that its LoDs are charged by. Those of mere scratch are charged to nobody."""
        return None if self.uncharged_bytes or not self.may_evict else self.name

    @property
    def account(self) -> Account | None:
        return None if self.name is None else self.pool.accounts.of(self.name)

    @property
    def headroom(self) -> float:
        """The bytes that it can take before a space refuses, or evicts."""
        return (
            max(account.headroom, self.uncharged_bytes) if (account := self.account) else math.inf
        )

    def shortfall(self, home: Place, nbytes: int) -> int:
        """Returns how many of these bytes would find no room, even after eviction and spill."""
        accounts, lack = self.pool.accounts, home.shortfall(nbytes)
        accounts.catch_up()
        for space in accounts.over(self.name):
            if (over := nbytes - space.free_bytes) > lack and not accounts.can_evict(
                space, int(over)
            ):
                lack = int(over)
        return lack

    def expect(self, needs: Iterable[tuple[str, str, int]], *, always: bool = False) -> None:
        """Refuses a request that takes memory in steps, if eviction cannot make room for them all.

        So a refusal evicts nothing. Each need is a name that pays, a place and bytes. Unless
        it is to check `always`, it does so only on a server that has an evicting space.
        """
        accounts = self.pool.accounts
        if not (always or accounts.evicts):
            return
        spaces, places = Counter[Account](), Counter[Place]()
        for name, place, nbytes in needs:
            places[self.pool.place(place)] += nbytes
            for space in accounts.over(name):
                spaces[space] += nbytes
        for space, nbytes in spaces.items():
            accounts.take(space, nbytes, among=(space,), is_trial=True)
        if self._disk is None:
            for home, nbytes in places.items():
                home.check_reachable(nbytes)

    def take(self, home: Place, nbytes: int) -> Account | None:
        """Charges bytes to its space, if it has one."""
        accounts = self.pool.accounts
        if not accounts.table or (account := self.account) is None:
            return None
        if 0 < nbytes <= self.uncharged_bytes:
            self.uncharged_bytes -= nbytes
            return None
        home.check_fits(nbytes)  # So that nothing is evicted in vain.
        if nbytes > home.free_bytes and nbytes > self.headroom and self.may_evict:
            self.expect([(self.name or "", home.name, nbytes)])
        accounts.take(account, nbytes, may_evict=self.may_evict)
        return account

    def give_back(self, account: Account | None, nbytes: int) -> None:
        if account is not None:
            self.pool.accounts.give_back(account, nbytes)

    def _find_room(self, home: Place, nbytes: int, take: Callable[..., T]) -> tuple[Place, T]:
        if self._disk not in (None, home) and home.host == home.name:
            home.check_fits(nbytes)
            for place in (home, self._disk):
                with suppress(OutOfMemory):
                    assert place is not None
                    return place, take(place, nbytes, wait=False)
        return home, take(home, nbytes)

    def borrow(self, place: str, nbytes: int) -> None:
        """Counts against the place's host what a library is about to take from the heap."""
        if nbytes >= _UNCOUNTED_HEAP_BYTES:
            lender = self.pool.place(self.pool.place(place).host)
            account = self.take(lender, nbytes)
            try:
                lender = self._find_room(lender, nbytes, Place.lend)[0]
            except BaseException:
                self.give_back(account, nbytes)
                raise
            self._loans.append((lender, account, nbytes))

    def trim(self, keep: Collection[Holder]) -> None:
        """Repays the loans, and lets go of the new holders other than those in `keep`."""
        while self._loans:
            lender, account, nbytes = self._loans.pop()
            self.give_back(account, nbytes)
            lender.allocator.repay(nbytes)
        if self.made:
            done, self.made = self.made, self.made.intersection(keep)
            if keep:
                done -= self.made
            self.pool.ledger.unclaim((), done)

    def discard(self, holders: Iterable[Holder]) -> None:
        """Lets go of some new holders early."""
        done = self.made.intersection(holders)
        self.made -= done
        self.pool.ledger.unclaim((), done)

    def share(self, holders: Collection[Holder], *, is_use: bool = True) -> None:
        """Claims holders that the caller keeps alive, and waits for its turn."""
        self.claim = claim = Claim(holders, is_use=is_use)
        self.pool.ledger.claim(claim)
        self.pool.ledger.wait(claim)

    def unclaim(self) -> None:
        if (claim := self.claim) is not None:
            self.claim = None
            self.pool.ledger.unclaim(claim.shared, claim.exclusive)

    def relocate(self, holder: Holder, place: str) -> None:
        """Moves a holder that this scope has alone to a copy. Readers keep the old block.

        If no client does, the holder's charge moves along and nothing more is charged.
        """
        name, is_read = self.name, not self.pool.ledger.has_only_own_pins(holder.block)
        try:
            self.name = name if is_read else None
            copy = self.allocate(place, holder.nbytes)
        finally:
            self.name = name
        copy_block(copy.block, holder.block, holder.nbytes)
        holder.place = copy.place
        self.pool.ledger.swap(holder, copy)
        self.pool.accounts.transfer(copy.block, holder.block)

    def copy_if_pinned(self, holder: Holder) -> None:
        """Makes a holder that this scope has alone safe to write to."""
        if holder.is_stranded:
            self.relocate(holder, holder.place)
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
