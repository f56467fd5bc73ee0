"""A draft on its chair, where the writers on other servers are members of the meeting too."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tensord._common.parallel import run_all
from tensord._common.tree_texts import merge_attrs
from tensord.errors import Conflict, TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import DraftOutcome, SealShardRequest
from tensord_server.cluster.drafts.member import Cluster, ClusterDraft, error_in, outcome_message
from tensord_server.cluster.manifests import describe_shards
from tensord_server.cluster.sources import version_request
from tensord_server.cluster.view import Member, Record
from tensord_server.sets.building import check_attrs
from tensord_server.sets.drafts.draft import Table, Writer
from tensord_server.sets.drafts.layout import Layout, Part
from tensord_server.sets.drafts.meeting import Arrival, Terms
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store

_MAX_AT_ONCE = 256  # The guests that are sealing.


class Chair(ClusterDraft):
    def __init__(
        self,
        table: Table,
        store: Store,
        terms: Terms,
        place_of: Callable[[str], str],
        cluster: Cluster,
        id: str,
    ) -> None:
        super().__init__(table, store, terms, place_of, cluster, id)
        self._guests: dict[str, Member | None] = {}  # By address.
        self._reported: dict[int, Sequence[Part]] = {}  # By rank.
        self._itself = cluster.mirror.view.servers.get(cluster.peers.address)
        self._gone = ""  # A guest that has died during the commit.

    def join(self, terms: Terms, arrival: Arrival, timeout_s: float) -> Writer | None:
        if (writer := super().join(terms, arrival, timeout_s)) and arrival.server:
            self._guests.setdefault(
                arrival.server, self._cluster.mirror.view.servers.get(arrival.server)
            )
        return writer

    def hear(self, rank: int, parts: Sequence[Part], attrs: Mapping[str, str]) -> None:
        """Notes that a guest's writer has finished. It commits if that was the last."""
        with self._changed:
            if not self.is_open or rank not in self.meeting.servers:
                return
            self._reported.setdefault(rank, parts)
        self.finish(Writer(self, rank), attrs)

    def hear_of_end(self, outcome: DraftOutcome) -> None:
        """Ends the draft, which has failed on a guest, or has had all of its writers there."""
        if error := error_in(outcome):
            self.fail(error)
        else:
            self.fail(Conflict(f"{self.terms} has been committed"), is_news=False)

    def await_end(self, guest: str, is_there: Wanted) -> None:
        self._store.leases.park(self.over, is_there)
        if not self.over.is_set():
            self._lose(guest, "has died, or has lost its connection")

    def state(self) -> DraftOutcome:
        return outcome_message(self._revision, self._error)

    def check_deadline(self) -> None:
        """Ends it also if a guest has left, or if ranks that have yet to come could not find it."""
        super().check_deadline()
        mirror, cut_off_s = self._cluster.mirror, self._seconds_cut_off()
        servers = mirror.view.servers
        for guest, member in list(self._guests.items()):
            if servers.get(guest) != member:
                self._lose(guest, "has left the cluster")
        if len(self.meeting.joined) < self.terms.writers:
            if cut_off_s > self._cluster.lease_s / 2:
                self.fail(
                    Unavailable(
                        f"{self.terms} has ended, and nothing was published: {mirror.failure}"
                    )
                )
            elif servers.get(address := self._cluster.peers.address) != self._itself:
                self.fail(Unavailable(f"{self.terms} has ended, because {address} lost its lease"))

    def _lose(self, guest: str, cause: str) -> None:
        with self._changed:
            ranks = [rank for rank, server in self.meeting.servers.items() if server == guest]
        if ranks:
            self._gone = guest
            self.abandon(min(ranks), f"its server {guest} {cause}")

    def _commit(self) -> int:
        terms, servers, own = self.terms, self.meeting.servers, self._cluster.peers.address
        if not servers:
            return super()._commit()
        attrs, layout = check_attrs(merge_attrs(self.meeting.take_attrs())), Layout(terms.dtype)
        for _, parts in sorted({**self.layout.by_rank, **self._reported}.items()):
            for part in parts:
                layout.add(part)
        data, having = describe_shards(
            terms.prefix, layout, lambda rank: servers.get(rank, own), attrs
        )
        seal_all = partial(self._seal_all, data, having)
        return self._cluster.publisher.publish_shards(
            terms.prefix, terms.options, data, len(having), seal_all
        )

    def _seal_all(self, data: bytes, having: list[str], proposal: Record) -> None:
        cluster, numbers = self._cluster, {server: n for n, server in enumerate(having)}
        version = version_request(proposal, cluster.mirror.view)

        def ask(guest: str) -> None:
            request = SealShardRequest(
                draft=self.id,
                version=version,
                description=data,
                shard=numbers.get(guest),
                servers=having,
            )
            try:
                with cluster.peers.calling(guest) as link:
                    link.call("SealShard", request)
            except TensordError as error:
                raise type(error)(
                    f"nothing was published, since {guest} has no shard: {error}"
                ) from None

        jobs = [partial(self.seal, proposal, data, numbers.get(cluster.peers.address), having)]
        jobs += (partial(ask, guest) for guest in set(self.meeting.servers.values()))
        run_all(jobs, min(len(jobs), _MAX_AT_ONCE))
        if self._gone:
            raise Unavailable(f"nothing was published, since {self._gone} is gone")

    def _end(self, revision: int, error: TensordError | None) -> None:
        super()._end(revision, error)
        self._reported = {}
