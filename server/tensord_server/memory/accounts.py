"""What each space is charged: the blocks that were made in it, until they are freed.

Spaces nest, and a charge counts against every space above its own. The lock here comes after all
others, and nothing is evicted under it.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensord._common.sizes import format_size, format_sizes
from tensord.errors import OutOfMemory, TensordError
from tensord_server.defaults import QUEUES, SHARDS
from tensord_server.memory.blocks import Block
from tensord_server.memory.ladder import make_room
from tensord_server.untracked import untrack

# A cache may be full of other requests' bytes, which it can evict as soon as they have a name.
_CACHE_WAIT_S = 0.25
_SHARD_BITS = 18  # As in a `HolderMap`, and for its reasons.
_IN_SHARD, _IN_QUEUE = f"{SHARDS}/", f"{QUEUES}/"
_EMPTY: dict[int, Any] = {}


class Policy(NamedTuple):
    quota_bytes: int | None = None
    evicts: bool = False


@dataclass(slots=True, eq=False)
class Account:
    prefix: str
    policy: Policy
    parent: "Account | None" = None  # The nearest space above.
    is_removed: bool = False  # Its charges are then its parent's.
    own_bytes: int = 0
    charged_bytes: int = 0  # With those of the spaces under it.
    evictions: int = 0
    evicted_bytes: int = 0
    refusals: int = 0

    def chain(self) -> Iterator["Account"]:
        """Yields this space and those above it, as far as they still exist."""
        account: Account | None = self
        while account is not None:
            if not account.is_removed:
                yield account
            account = account.parent

    @property
    def free_bytes(self) -> float:
        """What is left of its own quota."""
        quota = self.policy.quota_bytes
        return math.inf if quota is None else quota - self.charged_bytes

    @property
    def headroom(self) -> float:
        """The bytes that it can be charged before its quota or one above it is passed."""
        return min((space.free_bytes for space in self.chain()), default=math.inf)


class OverQuota(OutOfMemory):
    def __init__(self, message: str, prefix: str) -> None:
        super().__init__(message)
        self.prefix = prefix


def reworded(error: BaseException, message: str) -> TensordError:
    """Returns an error of the same kind with another message. It still names a space, if any."""
    if isinstance(error, OverQuota):
        return OverQuota(message, error.prefix)
    return (type(error) if isinstance(error, TensordError) else TensordError)(message)


class Accounts:
    def __init__(self) -> None:
        self.table: Mapping[str, Account] = {}  # By prefix. It is replaced, and never changed.
        self.is_used = False
        # Given a space and the bytes that it lacks, frees those and says whether it did.
        self.evict: Callable[[Account, int, int], bool] = lambda *_: False
        self.can_evict: Callable[[Account, int], bool] = lambda *_: False
        self.evicts = False  # Whether any space does.
        self._lock = threading.Lock()
        self._repaid: deque[tuple[Account, int]] = deque()
        self._charges: dict[int, dict[int, tuple[Account, int]]] = {}  # By the block's id.

    def of(self, name: str) -> Account | None:
        """Returns the nearest space over a name, or over its set for a shard, or its queue."""
        table = self.table
        if name.startswith(_IN_SHARD):
            name = name.removeprefix(_IN_SHARD).partition("/")[2]
        elif name.startswith(_IN_QUEUE):
            name = name.removeprefix(_IN_QUEUE).partition("/+/")[0]
        while (account := table.get(name)) is None and name and table:
            name = name.rpartition("/")[0]
        return account

    def over(self, name: str | None) -> list[Account]:
        """Returns all spaces that cover a name, the nearest first."""
        return list(account.chain()) if name is not None and (account := self.of(name)) else []

    def set(self, prefix: str, policy: Policy | None) -> None:
        """Sets a space's policy, or with None removes it. A new one has no charges yet."""
        with self._lock:
            table, self.is_used = dict(self.table), True
            if policy is not None:
                table.setdefault(prefix, Account(prefix, policy)).policy = policy
            else:
                (removed := table.pop(prefix)).is_removed = True
                if removed.parent is not None:
                    removed.parent.own_bytes += removed.own_bytes
            self.evicts = any(account.policy.evicts for account in table.values())
            self.table, totals = table, dict.fromkeys(table.values(), 0)
            for account in totals:
                outer = account.prefix.rpartition("/")[0]
                account.parent = self.of(outer) if account.prefix else None
            for account in totals:
                for above in account.chain():
                    totals[above] += account.own_bytes
            for account, total in totals.items():
                account.charged_bytes = total

    def check_fits(self, account: Account, nbytes: int) -> None:
        """Refuses at once what no amount of freeing could make room for."""
        for above in account.chain():
            if (quota := above.policy.quota_bytes) is not None and nbytes > quota:
                needed, whole = format_sizes(nbytes, quota)
                problem = f"needs {needed} but its whole quota is {whole}"
                raise self._refusal(above, problem, would_deleting_help=False)

    def take(
        self,
        account: Account,
        nbytes: int,
        *,
        may_evict: bool = True,
        among: Collection[Account] | None = None,
        is_trial: bool = False,
    ) -> None:
        """Charges bytes that the caller will `assign` to blocks, or else `give_back`.

        They must fit the quotas `among` the spaces of its chain, by default all of them. A trial
        only refuses what could not be taken, and neither charges nor evicts.
        """
        spaces, full = list(account.chain() if among is None else among), list[Account]()

        def attempt() -> bool | None:
            self.catch_up()
            with self._lock:
                full[:] = [space for space in spaces if nbytes and space.free_bytes < nbytes]
                if not (full or is_trial):
                    self._add(account, nbytes)
            if full:
                self.check_fits(account, nbytes)
            return not full or (is_trial and self.can_evict(full[0], lack())) or None

        def lack() -> int:
            return max(1, nbytes - int(min(nbytes, full[0].free_bytes)))

        def refusal() -> OverQuota:
            policy = full[0].policy
            needed, left, whole = format_sizes(
                nbytes, max(0, nbytes - lack()), policy.quota_bytes or 0
            )
            rest = ", and the rest is in use or has a name elsewhere" * (
                policy.evicts and may_evict
            )
            return self._refusal(
                full[0], f"needs {needed} but {left} of its quota of {whole} are free{rest}"
            )

        if not attempt():
            rungs = (
                [lambda: self.evict(full[0], lack(), lack())] if may_evict and not is_trial else []
            )
            make_room(
                attempt, rungs, _CACHE_WAIT_S * (may_evict and full[0].policy.evicts), refusal
            )

    def give_back(self, account: Account, nbytes: int) -> None:
        with self._lock:
            self._add(account, -nbytes)

    def repay(self, account: Account, nbytes: int) -> None:
        """Queues bytes for `catch_up` to give back, since a finalizer may take no lock."""
        self._repaid.append((account, nbytes))

    def catch_up(self) -> None:
        while self._repaid:
            with self._lock:
                if self._repaid:
                    account, nbytes = self._repaid.pop()
                    self._add(account, -nbytes)

    def assign(self, account: Account, holders: Iterable[Any]) -> None:
        """Has the blocks of new holders carry bytes that have been taken."""
        charge = account, -1
        with self._lock:
            for holder in holders:
                if charge[1] != holder.nbytes:
                    untrack(charge := (account, holder.nbytes))
                self._shard(holder.block)[id(holder.block)] = charge

    def adopt(self, named: Iterable[tuple[str, Any]]) -> None:
        """Charges holders that were made before their names' spaces, even past the quotas."""
        for name, holder in named:
            if holder and (account := self.of(name)):
                payer = self.payer_of(holder.block)
                if payer is None or (payer is not account and payer in account.chain()):
                    self.move(holder, account)

    def move(self, holder: Any, account: Account | None, taken_bytes: int = 0) -> None:
        """Charges a live holder to that space alone, even past the quota. Some may be paid for."""
        with self._lock:
            if (block := holder.block).holder is holder:
                self._settle(block)
                if account is not None:
                    self._add(account, holder.nbytes - taken_bytes)
                    untrack(charge := (account, holder.nbytes))
                    self._shard(block)[id(block)] = charge

    def payer_of(self, block: Block) -> Account | None:
        charge = self._charges.get(id(block) >> _SHARD_BITS, _EMPTY).get(id(block))
        return charge and next(charge[0].chain(), None)

    def transfer(self, source: Block, target: Block) -> None:
        """Moves a charge along with a holder, from one block to another."""
        if self.is_used:
            with self._lock:
                if id(source) in (old := self._shard(source)):  # noqa: SIM102
                    if id(target) not in (new := self._shard(target)):
                        new[id(target)] = old.pop(id(source))

    def settle(self, blocks: Iterable[Block]) -> None:
        """Ends the charges of blocks that are being freed."""
        with self._lock:
            for block in blocks:
                self._settle(block)

    def _settle(self, block: Block) -> None:
        if charge := self._charges.get(id(block) >> _SHARD_BITS, _EMPTY).pop(id(block), None):
            self._add(charge[0], -charge[1])

    def charge_of(self, block: Block, account: Account) -> int:
        """Returns what freeing the block would take off that space."""
        charge = self._charges.get(id(block) >> _SHARD_BITS, _EMPTY).get(id(block))
        return charge[1] if charge and account in charge[0].chain() else 0

    def _shard(self, block: Block) -> dict[int, tuple[Account, int]]:
        return self._charges.setdefault(id(block) >> _SHARD_BITS, {})

    def _add(self, account: Account | None, nbytes: int) -> None:
        while account is not None and account.is_removed:
            account = account.parent
        if account is not None:
            account.own_bytes += nbytes
        while account is not None:
            account.charged_bytes += nbytes
            account = account.parent

    def _refusal(
        self, account: Account, problem: str, *, would_deleting_help: bool = True
    ) -> OverQuota:
        account.refusals += 1
        delete = f"delete some of its {format_size(account.charged_bytes)}, or "
        return OverQuota(
            f"the space {account.prefix!r} {problem}; {delete * would_deleting_help}have an "
            "admin raise the quota with `tensord set-space`",
            account.prefix,
        )
