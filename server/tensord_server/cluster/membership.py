"""This server's lease, and the key that says it is alive. A lapsed lease is replaced at once."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from tensord.errors import InvalidArgument, TensordError, Unavailable
from tensord.v1.tensor_service_pb2 import HelloRequest
from tensord_server.cluster.etcd import TIMEOUT_S, Etcd, Put, Refused
from tensord_server.cluster.mirror import RETRY_S, Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.view import ORIGIN, ORIGIN_CHARS, Member, server_key, to_json

log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self, etcd: Etcd, mirror: Mirror, peers: Peers, lease_s: int, on_join: Callable[[], None]
    ) -> None:
        self.address = ""
        self.is_draining = False
        self._accepted: set[object] = set()  # The publishes and the replicas that are on their way.
        self._instance = ""
        self._lease = 0
        self._has_joined = False
        self._etcd = etcd
        self._mirror = mirror
        self._peers = peers
        self._lease_s = lease_s
        self._on_join = on_join
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensord-lease", daemon=True)

    @property
    def lease(self) -> int:
        """Raises Unavailable unless the cluster counts this server."""
        lease = self._lease
        if self._mirror.view.servers.get(self.address) != Member(self._instance, lease):
            raise Unavailable(f"{self.address} has no lease in etcd just now; try again")
        return lease

    @property
    def is_idle(self) -> bool:
        """Whether every block of `accepting` has ended."""
        return not self._accepted

    def check_accepting(self) -> None:
        if self.is_draining:
            raise Unavailable(
                f"{self.address} is draining, so nothing was published or stored there; use "
                "another server, or run `tensord drain --undo`"
            )

    @contextmanager
    def accepting(self) -> Iterator[None]:
        """Wraps the storing of a copy that a set will count on. A drain waits for the block."""
        self._accepted.add(token := object())
        try:
            self.check_accepting()
            yield
        finally:
            self._accepted.remove(token)

    def set_draining(self, is_draining: bool, *, must_tell: bool = True) -> None:
        """Changes it here, and tells the others. If that fails, the upkeep of the lease does."""
        self.is_draining = is_draining
        try:
            lease, key = self.lease, server_key(self.address)
            member = Member(self._instance, lease, is_draining=is_draining)
            with self._mirror.reaching():
                revision = self._etcd.transact((), [Put(key, to_json(member), lease)])
            self._mirror.catch_up(revision or 0)
        except Unavailable:
            if must_tell:
                raise

    def start(self, address: str, instance: str) -> None:
        self.address, self._instance = address, instance
        with suppress(Unavailable):
            self._join()
        self._thread.start()

    def stop(self) -> None:
        """Leaves at once, so that the others need not wait for the lease to lapse."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        with suppress(Unavailable), self._mirror.reaching():
            if self._lease:
                key, leaving = server_key(self.address), Member(self._instance, self._lease, True)
                if (view := self._mirror.view).servers.get(self.address) == replace(
                    leaving, is_leaving=False
                ):
                    self._etcd.transact(
                        view.as_it_is(key), [Put(key, to_json(leaving), self._lease)]
                    )
                self._etcd.revoke(self._lease)

    def _run(self) -> None:
        pause_s = self._lease_s / 4 if self._lease else RETRY_S
        while not self._stopped.wait(pause_s):
            pause_s = self._lease_s / 4
            try:
                with self._mirror.reaching():
                    if self._lease and not self._etcd.renew(self._lease):
                        self._lease = 0
                        self._mirror.distrust("this server's lease in etcd has lapsed")
                view, member = self._mirror.view, Member(self._instance, self._lease)
                if view.servers.get(self.address) != member or not view.origin:
                    self._join()
                elif view.servers[self.address].is_draining != self.is_draining:
                    self.set_draining(self.is_draining)
            except (Refused, InvalidArgument) as error:
                log.error("cannot join the cluster: %s", error)
            except Unavailable:
                pause_s = RETRY_S
            except Exception:
                log.exception("the upkeep of the lease failed")

    def _join(self) -> None:
        """Writes this server's key. One at its address is an earlier run's, unless that answers.

        It is taken over only once, or two servers that cannot hear each other would take turns.
        """
        key, view = server_key(self.address), self._mirror.refresh()
        earlier = view.servers.get(self.address)
        if (
            earlier
            and earlier.instance != self._instance
            and (self._has_joined or self._answers(earlier))
        ):
            raise InvalidArgument(
                f"another server advertises {self.address}; give each its own --advertise"
            )
        with self._mirror.reaching():
            self._lease = self._lease or self._etcd.grant(self._lease_s)
            if earlier and earlier.lease != self._lease:
                self._etcd.revoke(earlier.lease)
            if not view.origin:
                self._etcd.transact(
                    view.as_it_is(ORIGIN), [Put(ORIGIN, secrets.token_hex(ORIGIN_CHARS // 2))]
                )
            member = to_json(Member(self._instance, self._lease, is_draining=self.is_draining))
            revision = self._etcd.transact((), [Put(key, member, self._lease)])
        self._has_joined = True
        self._mirror.catch_up(revision or 0)
        log.info("joined the cluster %s as %s", self._etcd.label, self.address)
        self._on_join()

    def _answers(self, member: Member) -> bool:
        with suppress(TensordError), closing(self._peers.link(self.address, TIMEOUT_S)) as link:
            return bool(link.call("Hello", HelloRequest()).instance == member.instance)
        return False
