"""ClusterService: the list of servers and sets, and the calls between servers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from tensord.errors import NotFound, TensordError
from tensord.results import ClusterInfo, ClusterSet, DrainResult, Traffic
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.catalog.names import check_prefix
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.drafts import ClusterDrafts
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.referrals import Referrals
from tensord_server.cluster.relay import Relay
from tensord_server.cluster.serving import Serving
from tensord_server.cluster.spares import Spares
from tensord_server.cluster.view import Record, View
from tensord_server.rpc import draft_parts
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.store.readings import Readings
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store


def summary(view: View, marks: Marks) -> ClusterInfo:
    """Lists the servers and the sets. It reads the marks of every set's newest version."""
    sets = []
    for holders in marks.holders([record for _, record in sorted(view.sets.items())]):
        record, sizes = holders.record, holders.sizes()
        figures = record.revision, record.replicas, record.tensors, record.nbytes
        sets.append(
            ClusterSet(
                record.prefix,
                *figures,
                tuple(sizes),
                holders.state,
                record.shards,
                tuple(sizes.values()),
            )
        )
    return ClusterInfo(tuple(sorted(view.servers)), tuple(sets))


@dataclass(eq=False)
class Handlers:
    """The cluster's RPCs, each served by the method of its name."""

    _mirror: Mirror
    _marks: Marks
    _copies: Copies
    _descriptions: Descriptions
    _pulls: Pulls
    _serving: Serving
    _referrals: Referrals
    _spares: Spares
    _drafts: ClusterDrafts
    _membership: Membership
    _relay: Relay
    _drain: Callable[[Wanted, bool], DrainResult]

    def cluster(self, _: Store, __: pb.ClusterRequest, caller: Caller) -> pb.ClusterResponse:
        sent = self._serving.sent_bytes, self._serving.sent_for_bytes
        traffic = Traffic(*sent, self._pulls.pulled_bytes, self._pulls.pulled_for_bytes)
        found = summary(view := self._mirror.refresh(), self._marks)
        if any(one.state != "ok" for one in found.sets) and self._mirror.sync().sets != view.sets:
            found = summary(self._mirror.view, self._marks)  # A version was replaced meanwhile.
        visible = tuple(one for one in found.sets if caller.grant.may_read(one.prefix))
        pulls = tuple(one for one in self._pulls.running() if caller.grant.may_read(one.prefix))
        return pb.ClusterResponse(
            **asdict(replace(found, sets=visible, traffic=traffic, pulls=pulls))
        )

    def drop_replica(
        self, _: Store, request: pb.DropReplicaRequest, __: Caller
    ) -> pb.DropReplicaResponse:
        self._spares.drop_replica(prefix := check_prefix(request.prefix))
        self._pulls.abandon(prefix)
        return pb.DropReplicaResponse()

    def drain(self, _: Store, request: pb.DrainRequest, caller: Caller) -> pb.DrainResponse:
        return pb.DrainResponse(**asdict(self._drain(caller.is_there, request.undo)))

    def relay(self, _: Store, request: pb.RelayRequest, __: Caller) -> pb.RelayResponse:
        return self._relay.serve(request)

    def verify(self, _: Store, request: pb.VersionRequest, __: Caller) -> pb.VerifyResponse:
        record = self._serving.record_of(request)
        selections = (x.order for x in self._copies.selections.all())
        ids = [order.id for order in selections if order.record.version == record.version]
        with self._copies.of(record.prefix, record.version, record.content, *ids) as copies:
            damaged = [copy for copy in copies if not self._copies.verify(copy)]
        if damaged:
            self._marks.report()
        for copy in damaged:
            if not copy.series.selection:  # That waits for a read.
                self._pulls.start(Order(record, copy.series.shard), "repair")
        return pb.VerifyResponse(damaged=bool(damaged))

    def hold(self, _: Store, request: pb.HoldRequest, caller: Caller) -> pb.HoldResponse:
        record, shard = self._named(request.version), optional(request, "shard")
        if shard is not None and shard >= record.shards:
            raise NotFound(f"the version has no shard {shard}")
        cause = "repair" if record.revision else "replica"
        with self._membership.accepting():
            if not self._pulls.finish(Order(record, shard), cause, caller.is_there):
                raise NotFound("the version has been replaced or abandoned")
            self._copies.replicas.count_on(record.version)
            self._marks.report()  # It waits for an eviction that had counted on the caller.
            if Order(record, shard).id not in self._copies.offered():
                raise NotFound("the copy has just been given up")
        return pb.HoldResponse()

    def confirm(self, _: Store, request: pb.Copies, __: Caller) -> pb.Copies:
        held = (
            set() if self._membership.is_draining else self._copies.offered().keys() & request.ids
        )
        for id in held:
            self._copies.replicas.count_on(id)
        return pb.Copies(ids=held)

    def refer(self, _: Store, request: pb.ReferRequest, __: Caller) -> pb.Referral:
        return self._referrals.refer(request.copy[:128], request.puller[:300])

    def describe(self, _: Store, request: pb.DescribeRequest, __: Caller) -> pb.DescribeResponse:
        record = self._serving.record_of(request.version)
        if request.attrs_only:
            data = pb.Description(attrs=self._descriptions.attrs_here(record)).SerializeToString()
            return pb.DescribeResponse(description=data)
        return pb.DescribeResponse(description=self._descriptions.here(record).data)

    def digests(self, _: Store, request: pb.PullRequest, caller: Caller) -> pb.DigestsResponse:
        return pb.DigestsResponse(digests=self._serving.digests(request, caller))

    def pull(self, _: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        return self._serving.tensors(request, caller)

    def pull_deltas(self, _: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        return self._serving.deltas(request, caller)

    def join_draft(
        self, _: Store, request: pb.JoinDraftRequest, __: Caller
    ) -> pb.JoinDraftResponse:
        return pb.JoinDraftResponse(draft=self._drafts.admit(request))

    def report_draft(self, _: Store, request: pb.DraftReport, __: Caller) -> pb.DraftOutcome:
        draft = self._drafts.chaired(request.draft)
        if request.HasField("outcome"):
            draft.hear_of_end(request.outcome)
            return draft.state()
        with suppress(TensordError), draft.failing():  # The outcome has the error.
            parts = draft_parts.parts(draft.terms.prefix, request.rank, request.parts)
            draft.hear(request.rank, parts, request.attrs)
        return draft.state()

    def await_draft(
        self, _: Store, request: pb.AwaitDraftRequest, caller: Caller
    ) -> pb.DraftOutcome:
        draft = self._drafts.chaired(request.draft)
        draft.await_end(request.server, caller.is_there)
        return draft.state()

    def seal_shard(self, _: Store, request: pb.SealShardRequest, __: Caller) -> pb.HoldResponse:
        proposal, shard = self._named(request.version), optional(request, "shard")
        self._drafts.hosted(request.draft).seal(
            proposal, request.description, shard, request.servers[:]
        )
        return pb.HoldResponse()

    def _named(self, request: pb.VersionRequest) -> Record:
        if record := self._mirror.catch_up(request.known_since).find(
            request.prefix, request.version
        ):
            return record
        raise NotFound(f"etcd does not name the version {request.version!r:.80}")
