"""What a draft does alike on its chair and on a guest: it keeps boxes, and seals a shard."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensord.errors import Conflict, TensordError, from_reason
from tensord.v1.cluster_service_pb2 import DraftOutcome
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.view import Record
from tensord_server.sets.drafts.draft import Draft, Table
from tensord_server.sets.drafts.layout import Part
from tensord_server.sets.drafts.meeting import Terms
from tensord_server.store.store import Store


@dataclass(frozen=True, eq=False)
class Cluster:
    """What a draft needs of the cluster."""

    mirror: Mirror
    peers: Peers
    descriptions: Descriptions
    publisher: Publisher
    commits: Commits
    lease_s: int


def outcome_message(revision: int, error: TensordError | None) -> DraftOutcome:
    if error is None:
        return DraftOutcome(revision=revision)
    return DraftOutcome(reason=error.reason, message=str(error))


def error_in(outcome: DraftOutcome) -> TensordError | None:
    return from_reason(outcome.reason, outcome.message) if outcome.reason else None


class ClusterDraft(Draft):
    def __init__(
        self,
        table: Table,
        store: Store,
        terms: Terms,
        place_of: Callable[[str], str],
        cluster: Cluster,
        id: str,
    ) -> None:
        super().__init__(table, store, terms, place_of)
        self.id = id
        self._cluster = cluster
        self._sealing = threading.Lock()
        self._proposal: Record | None = None  # Once its shard is being sealed.
        self._seen = cluster.mirror.view  # As it was then.
        self._cut_off_at = math.inf
        self._storage.keeps_apart = self._keeps_apart

    def seal(
        self, proposal: Record, data: bytes, shard: int | None, servers: Sequence[str]
    ) -> None:
        """Makes this server's shard and its replicas. From now on only the chair ends it."""
        with self._sealing:
            with self._changed:
                self.outcome()
                if self._is_ending or self._proposal is not None:
                    raise Conflict(f"{self.terms} has ended on {self._cluster.peers.address}")
                self.is_open, self._proposal, self._seen = (
                    False,
                    proposal,
                    self._cluster.mirror.view,
                )
            description = self._cluster.descriptions.add(proposal, data)
            if shard is None:
                return
            manifest, by_key = description.manifest, defaultdict[str, list[Part]](list)
            tiles = (manifest.tiles[position] for position in manifest.shards.get(shard, ()))
            parts = [self.layout.tensors[tile.key].parts[tile.box] for tile in tiles]
            for part in parts:
                by_key[part.key].append(part)
            for key, some in by_key.items():
                self._rearrange(key, some, apart=True)
            holders = [self._storage.holders[self._storage.slot(part)] for part in parts]
            self._cluster.publisher.seal_shard(
                Order(proposal, shard), description, holders, servers
            )

    def _seconds_cut_off(self) -> float:
        """Returns for how long etcd has been out of reach at every call of this."""
        now = time.monotonic()
        self._cut_off_at = min(self._cut_off_at, now) if self._cluster.mirror.failure else math.inf
        return now - self._cut_off_at

    def _keeps_apart(self, part: Part) -> bool:
        """Says whether other servers may have some of a tensor. A wrong guess costs one copy."""
        meeting, prefix = self.meeting, self.terms.prefix
        if meeting.servers or len(meeting.joined) == self.terms.writers:
            return bool(meeting.servers)
        last, entry = (
            self._cluster.mirror.view.sets.get(prefix),
            self._store.catalog.find(f"{prefix}/{part.key}"),
        )
        was_alone = last and not last.shards and last.publisher == self._cluster.peers.address
        return not (was_alone and entry and entry.tensor.shape == part.form.whole.shape)

    def _end(self, revision: int, error: TensordError | None) -> None:
        """A version replaces the local tensors under its prefix, on each server that wrote it."""
        catalog, prefix = self._store.catalog, self.terms.prefix
        if revision and self._proposal is not None:
            with suppress(TensordError), catalog.transaction() as transaction:
                if catalog.own_name_under(prefix):
                    transaction.drop_all(prefix, itself=False)
        super()._end(revision, error)
