"""The drafts of a server in a cluster. One with `replicas` and several writers has a chair."""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tensord.errors import NotFound, TensordError, Unavailable
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server.cluster.drafts.chair import Chair
from tensord_server.cluster.drafts.chairs import Chairs, Name
from tensord_server.cluster.drafts.guest import Guest, tell_end
from tensord_server.cluster.drafts.member import Cluster, ClusterDraft, outcome_message
from tensord_server.cluster.drafts.strays import Strays
from tensord_server.periodic import Periodic
from tensord_server.rpc import draft_parts
from tensord_server.sets.drafts.draft import Draft, Writer, explained
from tensord_server.sets.drafts.meeting import Arrival, Terms
from tensord_server.sets.drafts.table import Drafts
from tensord_server.sets.publishing import plan
from tensord_server.store.store import Store

_UPKEEP_S = 1.0
_KNOWN_S = 30.0  # A draft that is over can be asked about for so long.


class ClusterDrafts(Drafts):
    def __init__(self, store: Store, cluster: Cluster, chairs: Chairs, strays: Strays) -> None:
        super().__init__(store)
        self._cluster = cluster
        self._chairs = chairs
        self._strays = strays
        self._by_id: dict[str, ClusterDraft] = {}
        self._over_at: dict[str, float] = {}
        self._upkeep = Periodic("upkeep of the cluster's drafts", self._keep_up, _UPKEEP_S)

    def begin(self, given: Terms, arrival: Arrival, timeout_s: float | None) -> Writer:
        if not _has_chair(given):
            return super().begin(given, arrival, timeout_s)
        name = given.prefix, given.tag
        with self.lock:
            guests = (x for x in self._by_id.values() if isinstance(x, Guest) and x.is_open)
            chair = next((x.chair for x in guests if (x.terms.prefix, x.terms.tag) == name), "")
        while not (chair and (writer := self._visit(chair, given, arrival, timeout_s))):
            with self._chairs.of(name) as chair:
                if chair == self._cluster.peers.address:
                    return super().begin(given, arrival, timeout_s)
        return writer

    def admit(self, request: pb.JoinDraftRequest) -> str:
        """Has a guest's writer join. Returns the draft's id, or "" if this is not the chair."""
        terms, arrival, timeout_s = draft_parts.joining(request.writer, request.server)
        if not (_has_chair(terms) and request.server):
            raise NotFound("only a draft with replicas, a tag and several writers has a chair")
        self._cluster.mirror.knowing([request.server])
        with self._chairs.of((terms.prefix, terms.tag)) as chair:
            if chair != self._cluster.peers.address:
                return ""
            draft = super().begin(terms, arrival, timeout_s).draft
        assert isinstance(draft, Chair)
        return draft.id

    def chaired(self, id: str) -> Chair:
        if not isinstance(draft := self._by_id.get(id), Chair):
            raise NotFound("it knows no such draft, and may have restarted")
        return draft

    def hosted(self, id: str) -> Guest:
        if not isinstance(draft := self._by_id.get(id), Guest):
            raise NotFound("it knows no such draft, and may have restarted")
        return draft

    def close(self) -> None:
        self._upkeep.stop()
        super().close()

    def _visit(
        self, chair: str, given: Terms, arrival: Arrival, timeout_s: float | None
    ) -> Writer | None:
        """Joins a draft as a guest's writer. Returns None if that server is not the chair."""
        cluster, terms = self._cluster, replace(given, options=replace(given.options, attrs={}))
        joining = draft_parts.joining_message(terms, arrival, timeout_s)
        cluster.mirror.knowing([chair])
        try:
            with cluster.peers.calling(chair) as link:
                request = pb.JoinDraftRequest(writer=joining, server=cluster.peers.address)
                if not (id := link.call("JoinDraft", request).draft):
                    return None
        except Unavailable as error:
            raise Unavailable(
                f"cannot join {terms} at {chair}, which had its first writer: {error}"
            ) from None
        try:
            known = self._by_id.get(id)
            place_of = (
                known.place_of_name if known else plan(self._store, terms.prefix, given.options)[1]
            )
        except TensordError as error:
            ending = explained(terms, error, f"rank {arrival.rank} could not join it: ")
            tell_end(cluster.peers, chair, id, outcome_message(0, ending))
            raise
        with self.lock:
            if (draft := self._by_id.get(id)) is None:
                draft = Guest(self, self._store, terms, place_of, cluster, id, chair)
                self._drafts[id] = self._by_id[id] = draft
                draft.start()
        # The chair's deadline is the one that counts, and names the ranks that are late.
        if (
            writer := draft.join(terms, arrival, (timeout_s or math.inf) + cluster.lease_s)
        ) is None:
            draft.outcome()
            raise Unavailable(f"{terms} has just ended")
        draft.add_attrs(arrival.rank, given.options.attrs)
        return writer

    def _new_draft(self, terms: Terms, place_of: Callable[[str], str]) -> Draft:
        if not _has_chair(terms):
            return super()._new_draft(terms, place_of)
        id = secrets.token_hex(16)
        self._by_id[id] = Chair(self, self._store, terms, place_of, self._cluster, id)
        return self._by_id[id]

    def _keep_up(self) -> None:
        now = time.monotonic()
        with self.lock:
            for id, draft in list(self._by_id.items()):
                if draft.over.is_set() and now > self._over_at.setdefault(id, now) + _KNOWN_S:
                    del self._by_id[id], self._over_at[id]
            guests = {
                (x.terms.prefix, x.terms.tag) for x in self._by_id.values() if isinstance(x, Guest)
            }
            waiting = [
                x for x in self._by_id.values() if isinstance(x, Guest) and not x.over.is_set()
            ]
        for guest in waiting:
            guest.check_contact()
        with suppress(Unavailable):
            for name in self._remembered() & guests:  # Their chairs have died.
                with self._chairs.of(name):
                    continue
            self._chairs.resign(self._needing_a_chair)
            self._strays.look(self._open())

    def _needing_a_chair(self) -> set[Name]:
        with self.lock:
            chaired = (x for x in self._by_id.values() if isinstance(x, Chair) and x.is_open)
            return {(x.terms.prefix, x.terms.tag) for x in chaired} | self._remembered()


def _has_chair(terms: Terms) -> bool:
    return terms.options.replicas is not None and terms.writers > 1 and bool(terms.tag)
