"""The keys by which a server says what it holds and what it has open. No server watches them.

Were they watched, a version that n servers follow would cost etcd n * n events.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tensord.errors import Unavailable
from tensord_server.cluster.etcd import MAX_TRANSACTION_ITEMS, UNWATCHED, Etcd, Put, Stored
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.view import (
    Record,
    View,
    opened_key,
    proposal_key,
    server_key,
    set_key,
    to_json,
)

_MARKS, _OPENS = f"{UNWATCHED}marks/", f"{UNWATCHED}opens/"
STRAYS = f"{UNWATCHED}strays/"


def hashed(*texts: object) -> str:
    """Returns one short segment of a key for any texts."""
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:32]


def shard_id(record: Record, number: int) -> str:
    return f"{record.content}.{number}"


def opens_of(prefix: str, version: str = "") -> str:
    """Returns the range of the servers that have a version open, or any of a set."""
    return f"{_OPENS}{hashed(prefix)}/{version}{'/' * bool(version)}"


def open_versions(found: Iterable[Stored]) -> set[str]:
    return {one.key.removeprefix(_OPENS).split("/")[1] for one in found}


@dataclass(frozen=True, slots=True)
class Holders:
    """The servers that have a version whole, and those that have each shard, with those sizes."""

    record: Record
    whole: dict[str, int]
    shards: list[dict[str, int]]

    def without(self, address: str) -> "Holders":
        whole, *shards = (
            {a: n for a, n in x.items() if a != address} for x in (self.whole, *self.shards)
        )
        return Holders(self.record, whole, shards)

    @property
    def replicas(self) -> int:
        """Of the shard that has the fewest."""
        return min(map(len, self.shards or [self.whole]))

    @property
    def state(self) -> str:
        if self.replicas >= self.record.replicas:
            return "ok"
        return "short" if self.replicas or self.whole else "lost"

    def sizes(self) -> dict[str, int]:
        total = Counter[str]()
        for some in (self.whole, *self.shards):
            total.update(some)
        return dict(sorted(total.items()))


class Marks:
    def __init__(
        self,
        etcd: Etcd,
        mirror: Mirror,
        membership: Membership,
        held: Callable[[], Mapping[str, int]],
        report_soon: Callable[[], None],
    ) -> None:
        """`held` gives the size of each copy that this server offers, by its id."""
        # The versions that calls on this server are publishing, each with its mark if it has one.
        self.proposals: dict[str, dict[str, str]] = {}
        self.notes: dict[str, str] = {}  # Further keys that it is to have, under STRAYS.
        self._etcd = etcd
        self._mirror = mirror
        self._membership = membership
        self._held = held
        self.report_soon = report_soon
        self._closed_sets: set[str] = set()
        self._lock = threading.Lock()
        self._written: dict[str, str] = {}
        self._written_under: object = None  # The lease and the mirror's count, if that is known.
        self._opens: Counter[str] = Counter()  # By key.
        self._closed: list[str] = []  # Ends of those, which must not wait for the lock.

    def report(self) -> None:
        """Brings this server's keys up to date, and removes the proposals that it gave up."""
        address = self._membership.address
        with self._lock:
            # The view comes first: whatever it has of this server's is older than the lines below.
            view, lease = self._mirror.view, self._recall()
            while self._closed:
                self._opens -= Counter([self._closed.pop()])
            wanted = {k: v for marks in self.proposals.copy().values() for k, v in marks.items()}
            wanted |= {f"{_MARKS}{id}/{address}": str(n) for id, n in self._held().items()}
            wanted |= dict.fromkeys(self._opens, "") | self.notes
            puts = [
                Put(k, value, lease) for k, value in wanted.items() if self._written.get(k) != value
            ]
            deletes = list(self._written.keys() - wanted.keys())
            given_up = [
                proposal_key(version)
                for version, proposal in view.proposals.items()
                if proposal.publisher == address and version not in self.proposals
            ]
            step = MAX_TRANSACTION_ITEMS // 2
            for start in range(0, max(len(puts), len(deletes)), step):
                batch = puts[start : start + step], deletes[start : start + step]
                if not self._write(view.as_it_is(server_key(address)), *batch):
                    raise Unavailable(f"{address} has lost its lease in etcd; try again")
            for key in given_up:
                with self._mirror.reaching():
                    revision = self._etcd.transact(view.as_it_is(key), (), [key])
                self._mirror.catch_up(revision or 0)

    def propose(self, record: Record, nbytes: int | None) -> None:
        """Writes a proposal. Given the size of its copy here, it marks that in the same request."""
        with self._lock:
            lease = self._recall()
            puts = [Put(proposal_key(record.version), to_json(record), lease)]
            if nbytes is not None:
                key = f"{_MARKS}{record.version}/{self._membership.address}"
                puts.append(Put(key, str(nbytes), lease))
            self.proposals[record.version] = {put.key: put.value for put in puts[1:]}
            with self._mirror.reaching():
                revision = self._etcd.transact((), puts)
            self._written |= self.proposals[record.version]
        self._mirror.catch_up(revision or 0)

    def read(self, keys: Sequence[str], limit: int = 0) -> list[list[Stored]]:
        with self._mirror.reaching():
            return self._etcd.read(keys, limit)

    def holders(self, records: Sequence[Record], limit: int = 0) -> list[Holders]:
        """Reads who has each version. A limit is on its whole copies, and on all of its shards'."""
        keys = [
            f"{_MARKS}{end}" for one in records for end in (f"{one.version}/", f"{one.content}.")
        ]
        found, listed = self.read(keys, limit), []
        for record, whole, parts in zip(records, found[::2], found[1::2], strict=True):
            listed.append(holders := Holders(record, {}, [{} for _ in range(record.shards)]))
            for key, value, _ in (*whole, *parts):
                id, _, address = key.removeprefix(_MARKS).partition("/")
                number = id.partition(".")[2]
                if not number or int(number) < record.shards:
                    (holders.shards[int(number)] if number else holders.whole)[address] = int(
                        value or 0
                    )
        return listed

    def holders_of(self, copy: str, limit: int = 0) -> list[str]:
        """Reads the addresses of the servers that have one copy."""
        start = f"{_MARKS}{copy}/"
        return [one.key.removeprefix(start) for one in self.read([start], limit)[0]]

    def selecting_from(self, record: Record) -> list[str]:
        """Reads the addresses of the servers that follow any selection from a version."""
        (found,) = self.read([f"{_MARKS}{record.version}+"])
        return [one.key.rpartition("/")[2] for one in found]

    def open(self, record: Record, view: View) -> bool:
        """Has a version's holders keep it until `close`, unless the set has changed since."""
        key = opens_of(record.prefix, record.version) + self._membership.address
        with self._lock:
            lease = self._recall()
            unchanged = view.as_it_is(set_key(record.prefix), opened_key(record.prefix))
            if key not in self._written and not self._write(unchanged, [Put(key, "", lease)], ()):
                return False
            self._opens[key] += 1
        return True

    def close(self, record: Record) -> None:
        """Undoes an `open`, with the next report."""
        self._closed.append(opens_of(record.prefix, record.version) + self._membership.address)
        self._closed_sets.add(record.prefix)
        self.report_soon()

    def take_closed(self) -> list[str]:
        """Returns the sets of which a version has been closed since the last call."""
        return [self._closed_sets.pop() for _ in range(len(self._closed_sets))]

    @contextmanager
    def keeping(self, record: Record) -> Iterator[None]:
        """Opens a published version for the block, if it can."""
        view, is_open = self._mirror.view, False
        with suppress(Unavailable):
            while record.revision and view.find(record.prefix, record.version) and not is_open:
                if not (is_open := self.open(record, view)):
                    view, before = self._mirror.sync(), view
                    if view is before:
                        break
        try:
            yield
        finally:
            if is_open:
                self.close(record)

    def give_up(
        self,
        prefix: str,
        view: View,
        ids: Iterable[str],
        may: Callable[[], bool],
        retire: Callable[[], None],
    ) -> bool:
        """Withdraws some copies of a set and calls `retire`, if `may` says so from what it reads.

        Such changes to one set take turns, so two servers never count on each other. It fails if
        one has come between.
        """
        turn, address = f"{UNWATCHED}drops/{hashed(prefix)}", self._membership.address
        with self._lock:
            lease, (last,) = self._recall(), self.read([turn])
            if not may():
                return False
            unchanged = [(turn, last[0].revision if last else 0), *view.as_it_is(set_key(prefix))]
            keys = [f"{_MARKS}{id}/{address}" for id in ids]
            step = MAX_TRANSACTION_ITEMS - 1
            with self._mirror.reaching():
                if self._etcd.transact(unchanged, [Put(turn, "", lease)], keys[:step]) is None:
                    return False
            for key in keys[:step]:
                self._written.pop(key, None)
            retire()
        return True

    def _recall(self) -> int:
        """Returns the lease. If etcd may have other keys on it than were written, it lists them."""
        lease = self._membership.lease
        if self._written_under != (now := (lease, self._mirror.resumptions)):
            with self._mirror.reaching():
                keys = self._etcd.keys_on(lease)
            self._written = {key: "?" for key in keys if key.startswith((_MARKS, _OPENS, STRAYS))}
            self._written_under = now
        return lease

    def _write(
        self, unchanged: list[tuple[str, int]], puts: list[Put], deletes: Sequence[str]
    ) -> bool:
        with self._mirror.reaching():  # After a failure the mirror resumes, and `_recall` asks.
            if self._etcd.transact(unchanged, puts, deletes) is None:
                return False
        self._written.update((put.key, put.value) for put in puts)
        for key in deletes:
            del self._written[key]
        return True
