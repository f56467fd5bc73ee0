"""Calls to the other servers, with the ordinary client. A call ends with its server's lease."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensord._transport.cancel import Cancellation, Cancelled, cancellation
from tensord._transport.link import Link, Options
from tensord.credentials import Tls
from tensord.errors import PermissionDenied, Unavailable
from tensord_server.cluster.view import Member, View

_Peer = tuple[str, Member]  # With its address.


class Peers:
    def __init__(self, token: str | None, tls: Tls | None) -> None:
        self.address = ""  # This server's.
        self.token = token
        self._tls = tls
        self._lock = threading.Lock()
        self._servers: dict[str, Member] = {}
        self._links: dict[_Peer, Link] = {}
        self._outdated: list[Link] = []  # They have an older token, and may still be in use.
        self._calls: dict[Cancellation, _Peer] = {}
        self._closed = False

    def link(self, address: str, timeout_s: float | None = None, advice: str = "") -> Link:
        """Connects to a peer. Shared memory would tie this server to that one's lifetime."""
        advice = advice or "if it runs, check its --advertise, and --tls-cert and --peer-ca on both"
        options = Options(address, "remote", timeout_s, self.token, self._tls)
        return Link(options, advice, is_patient=False)

    @contextmanager
    def calling(self, address: str, call: Cancellation | None = None) -> Iterator[Link]:
        """Gives a link for the block, whose calls another thread can end through `call`."""
        call = call or Cancellation()
        with self._lock:
            if address not in self._servers:
                raise Unavailable("it has left the cluster")
            peer = self._calls[call] = address, self._servers[address]
            if peer not in self._links:
                self._links[peer] = self.link(address)
            link = self._links[peer]
        token = cancellation.set(call)
        try:
            yield link
        except Cancelled:
            raise Unavailable("it has left the cluster") from None
        except PermissionDenied:
            raise Unavailable(
                "it refused this server's token; give every server the same --token-file"
            ) from None
        finally:
            cancellation.reset(token)
            with self._lock:
                del self._calls[call]
            self._close_unused()

    def set_token(self, token: str | None) -> None:
        with self._lock:
            if token != self.token:
                self._outdated += self._links.values()
                self.token, self._links = token, {}
        self._close_unused()

    def follow(self, view: View) -> None:
        with self._lock:
            self._servers = {} if self._closed else view.servers
            for call, (address, member) in self._calls.items():
                if self._servers.get(address) != member:
                    call.cancel()
        self._close_unused()

    def close(self) -> None:
        """Ends the calls under way, and refuses later ones."""
        self._closed = True
        self.follow(View())

    def _close_unused(self) -> None:
        with self._lock:
            gone = self._links.keys() - self._servers.items() - set(self._calls.values())
            links = [self._links.pop(peer) for peer in gone]
            if not self._calls:
                links, self._outdated = links + self._outdated, []
        for link in links:
            link.close()
