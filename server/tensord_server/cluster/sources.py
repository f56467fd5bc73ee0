"""Finds a server that can send what it has of a version.

A server sends a version to only a few others at a time. Those turned away ask the rest, whose
number grows with each pull, so a set spreads as a tree and not from its publisher alone.
"""

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensord._transport.link import Link
from tensord.errors import Conflict, TensordError
from tensord.v1.cluster_service_pb2 import Manifest, PullRequest, VersionRequest
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.view import Record
from tensord_server.store.resolver import NoReplica

T = TypeVar("T")

_BUSY_RETRY_S = 0.05


class Unwanted(Exception):
    """The version has been replaced, deleted or abandoned."""


class Sources:
    """The other replicas of one version. One that has failed is not asked again."""

    def __init__(self, mirror: Mirror, peers: Peers, record: Record) -> None:
        self.failures: dict[str, TensordError] = {}
        self.preferred = ""  # It has let this server in, and so will again.
        self._mirror = mirror
        self._peers = peers
        self._record = record

    def apart(self) -> "Sources":
        """Returns the same sources, with failures of their own."""
        other = Sources(self._mirror, self._peers, self._record)
        other.failures = self.failures.copy()
        return other

    def request(self, keys: Iterable[str]) -> PullRequest:
        return PullRequest(version=self._record.version, keys=keys, puller=self._peers.address)

    def manifest(self) -> tuple[str, Manifest]:
        """Returns a source's address, and the manifest that it has sent."""
        request = VersionRequest(version=self._record.version)
        return self.ask(lambda link: (link.options.address, link.call("Describe", request)))

    def ask(self, call: Callable[[Link], T]) -> T:
        """Tries them in random order, the publisher last."""
        record, failures = self._record, self.failures
        view, is_fresh = self._mirror.view, False
        while view.wants(record.prefix, record.version):
            sources = list(set(view.replicas(record.version)) - {self._peers.address, *failures})
            random.shuffle(sources)
            sources.sort(key=lambda source: (source != self.preferred, source == record.publisher))
            for source in sources:
                try:
                    with self._peers.calling(source) as link:
                        return call(link)
                except Conflict:  # It is busy.
                    continue
                except TensordError as error:
                    failures[source] = error
            if any(source not in failures for source in sources):
                self._mirror.wait_for_change(view, _BUSY_RETRY_S)
                view, is_fresh = self._mirror.view, False
            elif sources or not is_fresh:
                view, is_fresh = self._mirror.refresh(), True
            else:
                causes = "; ".join(f"{source}: {error}" for source, error in failures.items())
                raise NoReplica(
                    f"no replica could send it. {causes}"
                    if causes
                    else "no server holds it; start one that did, or publish it again"
                )
        raise Unwanted
