"""Finds the servers that can send pieces of a version: a pull's parents, and then its holders."""

import random
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Protocol, TypeVar

from tensord._common.parallel import run_all
from tensord._transport.cancel import Cancellation
from tensord._transport.link import Link
from tensord.errors import NotFound, TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import PullRequest, Referral, ReferRequest, VersionRequest
from tensord_server.cluster.marks import Holders, Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order, Piece, add_pieces
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.progress import Progress
from tensord_server.cluster.view import Record, View
from tensord_server.store.resolver import NoReplica


class InShard(Protocol):
    @property
    def shard(self) -> int: ...


T = TypeVar("T")
W = TypeVar("W", bound=InShard)

_LISTED = 16  # The holders that are read at first.
_REFERRAL_S = 1.0
_MAX_AT_ONCE, _MAX_FOR_A_SHARD = 16, 4


class Unwanted(Exception):
    """The version has been replaced, deleted or abandoned."""


def version_request(record: Record, view: View) -> VersionRequest:
    return VersionRequest(
        prefix=record.prefix, version=record.version, known_since=view.known_since(record)
    )


class Sources:
    """The sources of one pull. One that has failed is not asked again."""

    def __init__(
        self, mirror: Mirror, marks: Marks, peers: Peers, order: Order, progress: Progress
    ) -> None:
        self.progress = progress
        self.failures: dict[str, TensordError] = {}
        self.version = version_request(order.record, mirror.view)
        self._mirror = mirror
        self._marks = marks
        self._peers = peers
        self._order = order
        self._was_newest = mirror.view.is_newest(order.record.prefix, order.record.version)
        self._referral = Referral()
        self._lock = threading.Lock()
        self._listed: dict[int, Holders] = {}  # By the limit that they were read with.
        self._luck = defaultdict[str, float](random.random)

    def join_tree(self) -> int:
        """Asks the publisher whom to pull from. Returns this server's position, or 0 with none."""
        request = ReferRequest(copy=self._order.id, puller=self._peers.address)
        publisher, servers = self._order.record.publisher, self._mirror.view.servers
        referrer = publisher if publisher in servers else min(servers, default="")
        with suppress(TensordError), self._peers.calling(referrer) as link:
            self._referral = link.call("Refer", request, timeout_s=_REFERRAL_S)
        return self._referral.position

    def request(self, pieces: Sequence[Piece], base: str = "") -> PullRequest:
        position = self._referral.position
        return add_pieces(
            PullRequest(version=self.version, copy=self._order.id, position=position, base=base),
            pieces,
        )

    def tiers(self, shards: Collection[int]) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """Returns the sources to pull from at once, and those to spare, each with its shards."""
        record, own, parents = self._order.record, self._peers.address, self._referral.parents
        holders = self._read(0 if record.shards else _LISTED)
        regular = {parent: set(shards) for parent in parents[:1] if parent not in self.failures}
        reserve: dict[str, set[int]] = {}
        has_parent = bool(regular)
        for shard in shards:
            having = holders.shards[shard] if record.shards else holders.whole
            listed = [
                x for x in self._ordered(holders, shard) if x in having and x not in self.failures
            ]
            listed = [own] if own in listed else [x for x in listed if x not in parents[:1]]
            spared = (
                listed[-1:]
                if not record.shards and listed[1:] and listed[-1] == record.publisher
                else []
            )
            for source in {*listed[: 1 if has_parent else _MAX_FOR_A_SHARD], *spared}:
                tier = reserve if has_parent or source in spared else regular
                tier.setdefault(source, set()).add(shard)
        self._mirror.knowing([*regular, *reserve])
        return regular, reserve

    def calling(self, address: str, call: Cancellation) -> AbstractContextManager[Link]:
        return self._peers.calling(address, call)

    def keeping(self) -> AbstractContextManager[None]:
        """Has the holders keep the version for the block, even if it is replaced."""
        return self._marks.keeping(self._order.record)

    def ask(self, call: Callable[[Link], T]) -> T:
        """Makes a call that any copy of the version can answer."""
        return self._ask(self._holders(None), call, self.failures)

    def gather(
        self,
        wanted: Sequence[W],
        call: Callable[[Link, Sequence[W]], None],
        *,
        is_optional: bool = False,
    ) -> None:
        """Has a parent deal with all of some pieces, or else the holders of their shards at once.

        A call that fails is repeated with the same pieces, and must pass over those that it has
        dealt with. If they are optional, only a few sources are tried, and none counts as failed.
        """
        failures = self.failures.copy() if is_optional else self.failures
        if not wanted:
            return
        with suppress(_Exhausted):
            self._try(iter(self._referral.parents), lambda link: call(link, wanted), failures)
            return
        groups = defaultdict[int, list[W]](list)
        for one in wanted:
            groups[one.shard].append(one)

        def pull(shard: int, some: list[W]) -> None:
            if is_optional:
                listed = self._ordered(self._read(_LISTED if len(groups) == 1 else 0), shard)
                with suppress(_Exhausted):
                    self._try(
                        iter([*listed[:2], *listed[-1:]]), lambda link: call(link, some), failures
                    )
            else:
                self._ask(self._holders(shard), lambda link: call(link, some), failures)

        jobs = [partial(pull, *group) for group in groups.items()]
        random.shuffle(jobs)
        run_all(jobs, min(len(jobs), _MAX_AT_ONCE))

    def _ask(
        self, sources: Iterator[str], call: Callable[[Link], T], failures: dict[str, TensordError]
    ) -> T:
        with suppress(_Exhausted):
            return self._try(sources, call, failures)
        record, view = self._order.record, self._mirror.sync()
        is_replaced = self._was_newest and not view.is_newest(record.prefix, record.version)
        if is_replaced or not view.find(record.prefix, record.version):
            raise Unwanted
        causes = "; ".join(f"{source}: {error}" for source, error in failures.copy().items())
        what = "all of its shards" if record.shards else "it"
        raise NoReplica(
            f"no replica could send {what}. {causes}"
            if causes
            else f"no server holds {what}; start one that did, or publish it again"
        )

    def _try(
        self, sources: Iterator[str], call: Callable[[Link], T], failures: dict[str, TensordError]
    ) -> T:
        tried = set()
        for source in sources:
            if source not in tried and source not in failures:
                tried.add(source)
                self._mirror.knowing([source])
                try:
                    with self._peers.calling(source) as link:
                        return call(link)
                except NotFound:  # It may have other shards.
                    continue
                except TensordError as error:
                    failures[source] = error
        raise _Exhausted

    def _holders(self, shard: int | None) -> Iterator[str]:
        """Yields a few of the holders, then all, and then those that have come meanwhile."""
        yield from self._ordered(self._read(_LISTED), shard)
        if self._order.record.shards:
            yield from self._ordered(self._read(0), shard)
        yield from self._ordered(self._marks.holders([self._order.record])[0], shard)
        if shard is None:
            yield from self._marks.selecting_from(self._order.record)
        elif self._order.selection is not None:
            yield from self._marks.holders_of(self._order.id)

    def _read(self, limit: int) -> Holders:
        with self._lock:
            if limit not in self._listed:
                (self._listed[limit],) = self._marks.holders([self._order.record], limit)
            return self._listed[limit]

    def _ordered(self, holders: Holders, shard: int | None) -> list[str]:
        """Puts this server first, and the publisher of a version with no shards last."""
        record, own = self._order.record, self._peers.address
        shards = holders.shards if shard is None else holders.shards[shard : shard + 1]
        having = {address for some in shards for address in some}
        found = having | holders.whole.keys()
        last = "" if record.shards else record.publisher
        if last in self._mirror.view.servers:
            found.add(last)
        if not record.shards and self._order.selection is None:
            found.discard(own)
        return sorted(found, key=lambda x: (x != own, x not in having, x == last, self._luck[x]))


class _Exhausted(Unavailable):
    """Every source has been tried."""
