"""Deletes the least recently used entries of evicting spaces, when a space or a place is full.

A cluster's spare copies go first, in any space or none, since they can be pulled again.

An *entry* is a set, or a tensor that lies in none. One look at all of them fills a queue with the
oldest. Any that is used after that is newer than the whole queue, so the order stays exact.
"""

import heapq
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tensord_server.catalog.names import covers, overlap, parent
from tensord_server.defaults import QUEUES
from tensord_server.memory.accounts import Account
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.store.store import Store

_MIN_QUEUE, _QUEUE_SHARE = 4096, 8  # A queue has so many entries, or one in so many names.

_Gain = Callable[[Holder], int]  # The bytes that a holder's end would give.


class _Candidate(NamedTuple):
    used: int
    name: str
    is_set: bool


class _Victim(NamedTuple):
    name: str
    holders: list[Holder]  # One for each reference that it has.
    delete: Callable[[], bool]
    is_spare: bool = False


class _Choice:
    """The victims so far, and what they free. A holder is freed only if all of its aliases go."""

    def __init__(self, gain: _Gain) -> None:
        self.freed = 0
        self._gain = gain
        self._victims: list[_Victim] = []
        self._references: Counter[Holder] = Counter()
        self._ending: set[Holder] = set()

    def add(self, victim: _Victim) -> None:
        self._victims.append(victim)
        for holder in victim.holders:
            self._references[holder] += 1
            if self._references[holder] == holder.refs and holder.is_idle:  # noqa: SIM102
                if nbytes := self._gain(holder):
                    self._ending.add(holder)
                    self.freed += nbytes

    def victims(self) -> list[_Victim]:
        """Returns those that free something."""
        return [one for one in self._victims if not self._ending.isdisjoint(one.holders)]


class Evictor:
    """Chooses and deletes the entries. Its lock comes before the catalog's."""

    def __init__(self, store: Store) -> None:
        """Has the store's spaces and places ask it for room."""
        pool = store.pool
        self._store = store
        self._accounts = pool.accounts
        self._catalog = store.catalog
        self._lock = threading.Lock()
        self._queues: dict[str, list[_Candidate]] = {}  # By prefix. Each has its oldest last.
        self._spaces: Mapping[str, Account] = {}  # As they were when the queues were filled.
        self._caches: list[Account] = []  # Those among them that evict.
        pool.accounts.evict = self._for_space
        pool.accounts.can_evict = lambda space, n: self._can_free(
            space.prefix, self._gain(space), n
        )
        for place in pool.places.values():
            place.evict = self._for_place
            place.has_evictable = lambda: bool(pool.accounts.table) or store.resolver.has_copies()
            place.can_evict = lambda nbytes, gain: self._can_free("", gain, nbytes)

    def _for_space(self, account: Account, wanted: int, needed: int) -> bool:
        return self._evict(account.prefix, self._gain(account), wanted, needed)

    def _gain(self, account: Account) -> _Gain:
        return lambda holder: self._accounts.charge_of(holder.block, account)

    def _for_place(self, place: Place, wanted: int, needed: int, gain: _Gain) -> bool:
        return place.has_evictable() and self._evict("", gain, wanted, max(1, needed))

    def _can_free(self, prefix: str, gain: _Gain, nbytes: int) -> bool:
        with self._lock:
            return self._find(prefix, gain, nbytes, is_trial=True)[1] >= nbytes

    def _find(
        self, prefix: str, gain: _Gain, wanted: int, *, is_trial: bool = False
    ) -> tuple[list[_Victim], int]:
        """Chooses the oldest entries under a prefix that would free so many bytes."""
        if self._spaces is not (spaces := self._accounts.table):
            self._spaces, self._queues = spaces, {}
            self._caches = [account for account in spaces.values() if account.policy.evicts]

        def choose(queue: list[_Candidate]) -> tuple[list[_Victim], int]:
            choice, left, spares = _Choice(gain), len(queue), self._store.resolver.spares(prefix)
            while choice.freed < wanted and (spare := next(spares, None)):
                choice.add(_Victim(*spare, is_spare=True))
            while left and choice.freed < wanted:
                if (victim := self._look_at(queue[(left := left - 1)])) is not None:
                    choice.add(victim)
            if not is_trial:
                del queue[left:]
            return choice.victims(), choice.freed

        victims, freed = choose(self._queues.get(prefix, []))
        caches = [account for account in self._caches if covers(prefix, account.prefix)]
        most = max(_MIN_QUEUE, len(self._catalog) // _QUEUE_SHARE)
        if freed >= wanted or not caches:
            return victims, freed
        for count in (most, self._catalog.count_all()):
            found = (one for cache in caches for one in self._candidates(cache))
            self._queues[prefix] = queue = heapq.nsmallest(count, found)[::-1]
            is_all = len(queue) < most
            victims, freed = choose(queue)
            if freed >= wanted or is_all:
                break
        return victims, freed

    def _evict(self, prefix: str, gain: _Gain, wanted: int, needed: int) -> bool:
        """Frees about `wanted` bytes, or nothing if even `needed` are out of reach."""
        with self._lock:
            victims, freed = self._find(prefix, gain, wanted)
            if freed < needed:
                self._queues.pop(prefix, None)
                return False
            deleted = list(map(self._delete, victims))
            if not all(deleted):  # What has just been used or replaced makes way for another.
                return any(deleted) or not any(victim.is_spare for victim in victims)
            # A reader of a whole prefix may keep them all alive, and so it would keep the next.
            return any(not holder.refs for victim in victims for holder in victim.holders)

    def _candidates(self, cache: Account) -> Iterator[_Candidate]:
        catalog, last_parent, above, name, used = self._catalog, None, None, "", -1
        is_set = False
        for row_name, _, holder in catalog.covered(cache.prefix).rows():
            if (row_parent := parent(row_name)) != last_parent:
                last_parent, above = row_parent, catalog.set_over(row_parent)
            if not (is_set and above == name):
                if used >= 0 and self._accounts.of(name) is cache:
                    yield _Candidate(used, name, is_set)
                name, is_set, used = above or row_name, above is not None, -1
            if holder is not None and holder.used > used:
                used = holder.used
        if used >= 0 and self._accounts.of(name) is cache:
            yield _Candidate(used, name, is_set)

    def _look_at(self, candidate: _Candidate) -> _Victim | None:
        """Returns the entry to delete, unless it has changed, has been used since, or must stay."""
        catalog, (used, name, is_set) = self._catalog, candidate
        if self._store.is_spared(name) or covers(QUEUES, name):
            return None
        if not is_set:
            entry = catalog.find(name)
            if entry is None or (holder := entry.holder) is None or holder.used != used:
                return None
            if catalog.set_over(parent(name)) is not None:
                return None
            return _Victim(name, [holder], partial(self._drop, candidate, entry.revision))
        with catalog.transaction():
            if catalog.set_over(name) != name:
                return None
            names, sets = catalog.under(name), catalog.sets_at(name)
            older = [version.members for one in sets for version in catalog.older(one)]
            revision = catalog.set_revision(name, names)
            if catalog.version_at(name) or any(overlap(name, shared) for shared in catalog.shared):
                return None
        holders = list(names.holders())
        if max((holder.used for holder in holders), default=None) != used:
            return None
        if any(covers(name, p) and not a.policy.evicts for p, a in self._spaces.items()):
            return None
        holders += (holder for version in older for holder in version.holders())
        return _Victim(name, holders, partial(self._drop, candidate, revision))

    def _drop(self, candidate: _Candidate, seen: int) -> bool:
        """Deletes an entry that is still at the revision `seen`."""
        catalog, (_, name, is_set) = self._catalog, candidate
        with catalog.transaction() as transaction:
            revision = catalog.set_revision(name) if is_set else catalog.name_revision(name)
            if revision != seen or catalog.set_over(parent(name)) is not None:
                return False
            if self._accounts.table is not self._spaces or self._store.is_spared(name):
                return False
            if is_set:
                transaction.drop_all(name, itself=False)
            else:
                transaction.drop(name)
        return True

    def _delete(self, victim: _Victim) -> bool:
        if not victim.delete():
            return False
        if (account := self._accounts.of(victim.name)) is not None:
            account.evictions += 1
            account.evicted_bytes += sum(holder.nbytes for holder in set(victim.holders))
        return True
