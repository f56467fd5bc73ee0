"""Which server is the chair of each draft. It is the first to write the draft's key in etcd."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from tensord_server.cluster.etcd import UNWATCHED, Etcd, Put
from tensord_server.cluster.marks import hashed
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror

Name = tuple[str, str]  # A draft's prefix and tag.


class Chairs:
    def __init__(self, etcd: Etcd, mirror: Mirror, membership: Membership) -> None:
        self._etcd = etcd
        self._mirror = mirror
        self._membership = membership
        self._lock = threading.Lock()
        self._own: dict[Name, tuple[int, int]] = {}  # The lease and the revision of each key.
        self._users: Counter[Name] = Counter()

    @contextmanager
    def of(self, name: Name) -> Iterator[str]:
        """Gives the chair's address. With none, this server is the chair for the block."""
        with self._lock:
            chair = self._elect(name)
            self._users[name] += 1
        try:
            yield chair
        finally:
            with self._lock:
                self._users -= Counter([name])

    def resign(self, needed: Callable[[], Collection[Name]]) -> None:
        """Gives up the drafts that are over and forgotten."""
        with self._lock:
            for name in self._own.keys() - self._users.keys() - set(needed()):
                with self._mirror.reaching():
                    self._etcd.transact([(_key(name), self._own[name][1])], (), [_key(name)])
                del self._own[name]

    def _elect(self, name: Name) -> str:
        self._mirror.check()
        address, lease, key = self._membership.address, self._membership.lease, _key(name)
        while self._own.get(name, (0, 0))[0] != lease:
            with self._mirror.reaching():
                if revision := self._etcd.transact([(key, 0)], [Put(key, address, lease)]):
                    self._own[name] = lease, revision
                elif found := self._etcd.read([key])[0]:
                    if (chair := (found[0].value or b"").decode()) != address:
                        return chair
                    self._own[name] = lease, found[0].revision
        return address


def _key(name: Name) -> str:
    return f"{UNWATCHED}chairs/{hashed(*name)}"
