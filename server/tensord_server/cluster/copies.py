"""All that this server has of cluster sets: replicas, shards and selections, seen as one kind."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from tensord_server.catalog import Version
from tensord_server.cluster.delta_log import DeltaLog
from tensord_server.cluster.manifests import Description, Manifest
from tensord_server.cluster.orders import Order, Piece, Series, Spot
from tensord_server.cluster.replicas import Replicas
from tensord_server.cluster.selections import Held, Selections
from tensord_server.cluster.shards import Shard, Shards
from tensord_server.cluster.view import Record, View
from tensord_server.memory.holders import Holder
from tensord_server.sets.digests import damage_in
from tensord_server.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    """One copy of a version, which its receiver uses for a block."""

    version: Version
    series: Series
    content: str  # As in its record.
    locate: Callable[[Manifest, Piece], Spot | None]
    discard: Callable[[Collection[Holder]], object]  # It is given the damaged holders.
    description: Description | None = None  # A replica stores none.


class Copies:
    def __init__(self, store: Store, staged: Sequence[tuple[Version, bool]]) -> None:
        self.shards = Shards(store)
        self.replicas = Replicas(store, staged)
        self.selections = Selections(store)
        self.deltas = DeltaLog()
        self._store = store

    def __bool__(self) -> bool:
        """Says whether any may be spare. It takes no lock."""
        return bool(len(self.selections) or len(self.replicas))

    def prefixes(self) -> set[str]:
        """Returns the sets that are here whole, or of which a shard is."""
        return {*self.replicas.bound(), *(shard.record.prefix for shard in self.shards.all())}

    def offered(self) -> dict[str, int]:
        """Returns the size of each copy that other servers may count on, by its id."""
        found = self.replicas.offered()
        found.update((shard.id, shard.nbytes) for shard in self.shards.all())
        found.update((x.order.id, x.nbytes) for x in self.selections.all() if x.is_followed)
        return found

    def has(self, order: Order) -> bool:
        if order.shard is not None:
            return any(shard.id == order.id for shard in self.shards.all())
        return order.id in (self.selections if order.selection else self.replicas.ids())

    def settle(self, view: View) -> None:
        self.replicas.settle(view)
        self.shards.settle(view)
        self.trim(view)

    def trim(self, view: View) -> None:
        """Drops the selections and the deltas that are of no more use."""
        self.selections.settle(view)
        held = {Series(prefix) for prefix in self.replicas.prefixes()}
        held.update(Series(shard.record.prefix, shard.number) for shard in self.shards.all())
        self.deltas.settle(view, held.union(x.order.series for x in self.selections.all()))

    @contextmanager
    def of(self, prefix: str, version: str, content: str, *selections: str) -> Iterator[list[Copy]]:
        """Gives those that are here of a version's shards, those selections, and the whole."""
        with ExitStack() as stack:
            found = list(map(self._of_shard, stack.enter_context(self.shards.using(content))))
            for id in selections:
                if held := stack.enter_context(self.selections.using(id)):
                    found.append(self._of_selection(held))
            if whole := stack.enter_context(self.replicas.using_any(prefix, version)):
                found.append(self._of_whole(whole, version))
            yield found

    @contextmanager
    def like(self, order: Order, view: View) -> Iterator[list[Copy]]:
        """Gives the copies of which some members may be those of an order as they are."""
        record = order.record
        with ExitStack() as stack:
            found: list[Copy] = []
            if order.selection is not None:
                held = (
                    stack.enter_context(self.selections.using(id))
                    for id in self.selections.like(order)
                )
                found += map(self._of_selection, filter(None, held))
            elif order.shard is None:
                if old := stack.enter_context(self._older(record.prefix, record.restores)):
                    found.append(self._of_whole(old, ""))
                for id in self.replicas.ids_at(record.prefix):
                    if whole := stack.enter_context(self.replicas.using_any(record.prefix, id)):
                        found.append(self._of_whole(whole, id))
            near = record if order.shard is None else _predecessor(record, view)
            if near is not None:
                found += map(self._of_shard, stack.enter_context(self.shards.using(near.content)))
            yield found

    @contextmanager
    def base_of(self, order: Order) -> Iterator[Copy | None]:
        """Gives the newest copy in an order's series that is here. Deltas start from that."""
        record = order.record
        if order.shard is not None:
            shards = [
                x.record
                for x in self.shards.all()
                if (x.record.prefix, x.number) == order.series[:2]
            ]
            last = max(shards, key=attrgetter("revision"), default=None)
            with self.shards.using(last.content if last and last.revision else "") as found:
                yield next((self._of_shard(x) for x in found if x.number == order.shard), None)
        elif order.selection is not None:
            with self.selections.using(next(iter(self.selections.like(order)), "")) as held:
                yield self._of_selection(held) if held else None
        else:
            id = bound.id if (bound := self.replicas.bound_at(record.prefix)) else ""
            with self.replicas.using_any(record.prefix, id) as whole:
                yield self._of_whole(whole, id) if whole else None

    def verify(self, copy: Copy) -> bool:
        """Reads a copy, and drops it if it fails its digests. Returns whether it was sound."""
        if damaged := damage_in(self._store, copy.version):
            self.discard(copy, damaged)
        return not damaged

    def discard(self, copy: Copy, damaged: Mapping[str, Holder]) -> None:
        self.replicas.report_damage(copy.version.prefix, repr(next(iter(damaged))))
        copy.discard(set(damaged.values()))

    @contextmanager
    def _older(self, prefix: str, revision: int) -> Iterator[Version | None]:
        catalog = self._store.catalog
        with catalog.transaction():
            found = [
                catalog.versions.acquire(x) for x in catalog.older(prefix) if x.revision == revision
            ]
        with catalog.versions.releasing(found[0]) if found else nullcontext() as version:
            yield version

    def _of_shard(self, shard: Shard) -> Copy:
        def locate(manifest: Manifest, piece: Piece) -> Spot | None:
            tile = manifest.tiles[piece.tile]
            is_here = manifest.is_sharded and tile.shard == shard.number
            return Spot(tile.name, piece.box.inside(tile.box)) if is_here else None

        series, discard = (
            Series(shard.record.prefix, shard.number),
            lambda _: self.shards.drop(shard),
        )
        return Copy(shard.version, series, shard.record.content, locate, discard, shard.description)

    def _of_selection(self, held: Held) -> Copy:
        return Copy(
            held.version,
            held.order.series,
            held.order.record.content,
            lambda _, piece: held.locate(piece),
            lambda _: self.selections.drop(held),
            held.description,
        )

    def _of_whole(self, version: Version, id: str) -> Copy:
        return Copy(
            version,
            Series(version.prefix),
            self.replicas.content_of(id),
            lambda manifest, piece: Spot(manifest.tiles[piece.tile].key, piece.box),
            partial(self.replicas.discard_damaged, id, version),
        )


def _predecessor(record: Record, view: View) -> Record | None:
    newest = view.sets.get(record.prefix)
    return (
        next((x for x in newest.versions.values() if x.version != record.version), None)
        if newest
        else None
    )
