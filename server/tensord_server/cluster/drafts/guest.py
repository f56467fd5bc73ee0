"""A draft on a guest. It keeps a call parked on the chair, so each sees the other's death."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from tensord._transport.cancel import Cancellation
from tensord.errors import Conflict, TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import AwaitDraftRequest, DraftOutcome, DraftReport
from tensord_server.cluster.drafts.member import Cluster, ClusterDraft, error_in, outcome_message
from tensord_server.cluster.peers import Peers
from tensord_server.rpc.draft_parts import add_messages
from tensord_server.sets.drafts.draft import Table, Writer
from tensord_server.sets.drafts.meeting import Terms
from tensord_server.store.store import Store

_TELL_S = 1.0  # How long the end of a draft waits for the chair to hear of it.


def tell_end(peers: Peers, chair: str, draft: str, outcome: DraftOutcome) -> None:
    with suppress(TensordError), peers.calling(chair) as link:
        link.call("ReportDraft", DraftReport(draft=draft, outcome=outcome), timeout_s=_TELL_S)


class Guest(ClusterDraft):
    def __init__(
        self,
        table: Table,
        store: Store,
        terms: Terms,
        place_of: Callable[[str], str],
        cluster: Cluster,
        id: str,
        chair: str,
    ) -> None:
        super().__init__(table, store, terms, place_of, cluster, id)
        self.chair = chair
        self._calls: set[Cancellation] = set()  # Those under way on the chair.
        self._is_given_up = False
        self._is_chair_told = False

    def start(self) -> None:
        threading.Thread(target=self._await_end, name="tensord-guest", daemon=True).start()

    def finish(self, writer: Writer, attrs: Mapping[str, str]) -> None:
        """Tells the chair, unless all writers have turned out to be here and it has committed."""
        super().finish(writer, attrs)
        with self._changed:
            if not self.is_open:
                return
            report = DraftReport(
                draft=self.id, rank=writer.rank, attrs=self.meeting.joined[writer.rank]
            )
            parts = self.layout.by_rank.get(writer.rank, [])
        add_messages(report, parts)
        self._call("ReportDraft", report)

    def fail(self, error: TensordError, rank: int | None = None, *, is_news: bool = True) -> None:
        """The chair remembers the failure, for the ranks that come late."""
        super().fail(error, rank, is_news=False)

    def check_contact(self) -> None:
        """Gives the chair up once etcd has been away for a lease, and so cannot say if it lives."""
        if self._seconds_cut_off() > self._cluster.lease_s:
            self._hang_up()

    def _hang_up(self) -> None:
        self._is_given_up = True
        for call in self._calls.copy():
            call.cancel()

    def _await_end(self) -> None:
        self._call(
            "AwaitDraft", AwaitDraftRequest(draft=self.id, server=self._cluster.peers.address)
        )

    def _call(self, method: str, request: DraftReport | AwaitDraftRequest) -> None:
        self._calls.add(call := Cancellation())
        if self._is_given_up:
            call.cancel()
        try:
            with self._cluster.peers.calling(self.chair, call) as link:
                outcome: DraftOutcome = link.call(method, request)
        except TensordError as error:
            self._lose_chair(self._cluster.mirror.failure or str(error))
            return
        finally:
            self._calls.remove(call)
        if (failure := error_in(outcome)) or outcome.revision:
            self._is_chair_told = True
            if failure is not None:
                self.fail(failure)
            with self._sealing:
                if self._proposal is not None:
                    self._end(outcome.revision, failure)

    def _lose_chair(self, cause: str) -> None:
        """Ends the draft. If the chair may have committed it, etcd decides."""
        problem = f"{self.terms} has ended: the server of its first writer, {self.chair}, "
        problem += f"is gone ({cause})"
        self._is_chair_told = True
        self._hang_up()  # If the chair lives after all, that tells it.
        super().fail(Conflict(problem))  # This server remembers it in the chair's place.
        if (proposal := self._proposal) is None or self.over.is_set():
            return
        revision, error = 0, None
        try:
            if not (revision := self._cluster.commits.withdraw(proposal, self._seen)):
                error = Unavailable(f"{problem}, so nothing was published")
        except TensordError as failure:
            error = Unavailable(f"{problem}, and whether it was published is unknown: {failure}")
        with self._sealing:
            self._end(revision, error)

    def _end(self, revision: int, error: TensordError | None) -> None:
        was_told, self._is_chair_told = self._is_chair_told, True
        if not was_told:  # First, so that a writer who tries again finds the old draft gone.
            tell_end(self._cluster.peers, self.chair, self.id, outcome_message(revision, error))
        super()._end(revision, error)
        if not was_told:
            self._hang_up()
