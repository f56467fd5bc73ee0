"""Which server has each queue. It is the first to write the queue's key in etcd.

The key has no lease. Otherwise a server that restarts slowly would find its items replaced.
"""

from tensord.errors import Unavailable
from tensord_server.cluster.etcd import UNWATCHED, Etcd, Put, Stored
from tensord_server.cluster.marks import hashed
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.queues.table import Homes


class ClusterHomes(Homes):
    def __init__(self, etcd: Etcd, mirror: Mirror, membership: Membership) -> None:
        self._etcd = etcd
        self._mirror = mirror
        self._membership = membership

    def claim(self, name: str) -> str:
        while (found := self._read(name)) is None:
            with self._mirror.reaching():
                self._etcd.transact([(_key(name), 0)], [Put(_key(name), self._membership.address)])
        if (home := self._other(found)) and not self._is_alive(home):
            raise Unavailable(
                f"the queue {name!r} lives on {home}, which is away; start that server, or give "
                "the queue up with delete_queue()"
            )
        return home

    def forget(self, name: str) -> str | None:
        while (found := self._read(name)) is not None:
            if (home := self._other(found)) and self._is_alive(home):
                return home
            with self._mirror.reaching():
                if self._etcd.transact([(found.key, found.revision)], (), [found.key]):
                    return ""
        return None

    def _read(self, name: str) -> Stored | None:
        self._mirror.check()
        with self._mirror.reaching():
            return next(iter(self._etcd.read([_key(name)])[0]), None)

    def _other(self, found: Stored) -> str:
        home = (found.value or b"").decode(errors="replace")
        return "" if home == self._membership.address else home

    def _is_alive(self, address: str) -> bool:
        return address in self._mirror.view.servers or address in self._mirror.refresh().servers


def _key(name: str) -> str:
    return f"{UNWATCHED}queues/{hashed(name)}"
