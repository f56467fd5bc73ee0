"""One pull: it keeps what has not changed, makes room for the rest, and stores the copy.

Every byte is checked against a digest, whether it arrives or is here already.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from tensord._common.places import DEFAULT_PLACE
from tensord_server.catalog import Attrs, Version
from tensord_server.cluster.copies import Copies, Copy
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.manifests import Description
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order, Plan, Spot
from tensord_server.cluster.replicas import Replica
from tensord_server.cluster.reuse import unchanged
from tensord_server.cluster.room import shed
from tensord_server.cluster.selections import Held
from tensord_server.cluster.shards import Shard
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.transfers import Transfer
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Fragmented, Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import Target
from tensord_server.sets.building import build, check_attrs
from tensord_server.sets.claims import claimed
from tensord_server.sets.digests import damage_in, digests_of_boxes
from tensord_server.store.store import Store
from tensord_server.tensors.deltas import Deltas
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import on_holder

_TREE_BYTES = 256 << 10  # A smaller copy comes straight from the holders.


class Pulled(NamedTuple):
    """The bytes of a pull."""

    transferred: int
    changed: int  # Of the members that those stood for.
    reused: int


def place_of(pool: Pool, wanted: str) -> Place:
    return pool.place(wanted if wanted in pool.places else DEFAULT_PLACE)


@dataclass(eq=False)
class Assembly:
    _store: Store
    _mirror: Mirror
    _marks: Marks
    _copies: Copies
    _descriptions: Descriptions
    _sources: Sources
    _patchers: Executor
    _order: Order
    _cause: str
    _join_tree: Callable[[], None]
    _on_mismatch: Callable[[], None]
    _on_success: Callable[[Pulled], None]  # It is called before any reader has the copy.

    def __post_init__(self) -> None:
        self._record = self._order.record
        self._is_whole = self._order.shard is None and self._order.selection is None
        self._place = place_of(self._store.pool, self._record.place)

    def run(self) -> None:
        record, catalog = self._record, self._store.catalog
        if self._is_whole:
            self._copies.replicas.check_free(record.prefix)
            added = record.tensors + (not catalog.record(record.prefix))
            catalog.check_room(added - len(catalog.under(record.prefix)))
            self._place.check_fits(record.nbytes)
        with self._store.request(uses=[record.prefix]):
            while not self._try():
                continue

    def _try(self) -> bool:
        """Returns False if it must start over."""
        store, order, place, sources = self._store, self._order, self._place, self._sources
        description = self._descriptions.of(self._record, sources)
        plan, deltas = order.plan(description), Deltas(store.pool)
        members, keys = plan.members, plan.members.first_keys()
        place.check_fits(total := members.nbytes)
        if order.shard is None and total >= _TREE_BYTES:
            self._join_tree()
        transfer = Transfer(sources, description.manifest, plan, deltas, self._on_mismatch)
        transfer.get_digests()
        failed_before, values = (
            sources.failures.copy(),
            dict(zip(keys, members.values, strict=True)),
        )
        near = self._copies.like(order, self._mirror.view)
        match = partial(self._matches, description, transfer, values)
        with unchanged(store, self._copies, near, place.name, match) as kept:
            reused = {number: kept[key][0] for number, key in enumerate(keys) if key in kept}
            lacking = {key: value for key, value in values.items() if key not in kept}
            nbytes = sum(value.nbytes for value in lacking.values())
            make_room = partial(self._make_room, set(reused.values()))
            make_room(sum(place.allocator.aligned(value.nbytes) for value in lacking.values()))
            place.warm_up(nbytes)
            attrs = Attrs() if order.shard is not None else check_attrs(description.attrs)
            fill, places = partial(self._fill, transfer, lacking), [place.name] * len(lacking)
            try:
                version = build(store, members, attrs, places, fill, reused=reused)
            except Fragmented:  # Readers' pins keep Compact from filling the place.
                spare_bytes = int(place.allocator.capacity_bytes - place.guaranteed_bytes)
                if self._is_whole and make_room(place.free_bytes + spare_bytes):
                    return False
                raise
            with store.catalog.versions.releasing(version):
                version.is_sealed, version.deltas_from = True, deltas
                version.digests = dict(kept.values())
                self._note_digests(version, transfer)
                if transfer.has_bad_patch:  # A damaged base must not stay on as history.
                    with self._copies.base_of(order, self._mirror.view) as base:
                        if base is not None:
                            self._copies.verify(base)
                pulled = Pulled(transfer.nbytes, nbytes, total - nbytes)
                if self._keep(version, description, plan, pulled):
                    return True
        # The other sources were held to a wrong description, or to wrong digests.
        sources.failures = failed_before
        for source in {self._descriptions.reject(self._record), *transfer.digest_sources} - {""}:
            sources.failures[source] = transfer.mismatch(source, "the set")
        return False

    def _matches(
        self,
        description: Description,
        transfer: Transfer,
        values: Mapping[str, Incoming],
        copy: Copy,
    ) -> dict[str, tuple[str, bytes]]:
        """Pairs members with a copy's: by their digests, or by those of all of their pieces."""
        found, tiles, joined = {}, description.manifest.tiles, []
        for key, some in transfer.wanted.items():
            if len(some) == 1:
                own = key if copy.shard is None else tiles[some[0].piece.tile].name
                found[key] = own, some[0].digest
            elif some and copy.shard is None:
                joined.append(key)
        olds = {
            key: old
            for key, old in copy.version.tensors(joined).items()
            if (old.dtype, old.shape) == (values[key].dtype, values[key].shape)
        }
        pieces = [one for key in olds for one in transfer.wanted[key]]
        digests = digests_of_boxes(self._store, copy.version, [(x.key, x.box) for x in pieces])
        changed = {x.key for x, digest in zip(pieces, digests, strict=True) if digest != x.digest}
        known = copy.version.digests
        return found | {
            k: (k, known.get(x.holder, b"")) for k, x in olds.items() if k not in changed
        }

    def _make_room(self, reused: set[Holder], nbytes: int) -> bool:
        """Drops old versions for a replica, and says whether it did. Others only check for room."""
        record, place = self._record, self._place
        if not self._is_whole:
            Scope(self._store.pool).expect([(record.prefix, place.name, nbytes)], always=True)
            return False

        def may_drop_shown() -> bool:
            """The last version here goes only for a reader, or if the next is not easily lost."""
            is_asked = self._cause != "follow"
            return record.revision > 0 and (
                is_asked or self._marks.holders([record])[0].replicas > 1
            )

        return shed(
            self._store, self._copies.replicas, record.prefix, place, reused, nbytes, may_drop_shown
        )

    def _fill(
        self, transfer: Transfer, values: Mapping[str, Incoming], targets: Sequence[Target]
    ) -> None:
        awaited = {key: value for key, value in values.items() if value.data is None}
        pairs = zip(awaited.items(), cast(Sequence[Holder], targets), strict=True)
        transfer.aim({key: on_holder(x.dtype, x.shape, holder) for (key, x), holder in pairs})
        with self._copies.base_of(self._order, self._mirror.view) as base:
            if base is not None:
                with claimed(self._store, base.version, keys=awaited) as (olds,):
                    fitting = {
                        key: old
                        for key, old in olds.items()
                        if (old.dtype, old.shape) == (values[key].dtype, values[key].shape)
                        if old.is_whole and old.place == self._place.name
                    }
                    transfer.patch(fitting, base.version.box_digests, self._patchers)
        transfer.finish()

    def _note_digests(self, version: Version, transfer: Transfer) -> None:
        unknown = []
        for key, tensor in version.tensors(transfer.wanted).items():
            for one in transfer.wanted[key]:
                if one.name == key:
                    version.digests[tensor.holder] = one.digest
                else:
                    version.box_digests[one.name] = one.digest
            if tensor.holder not in version.digests:
                unknown.append(key)
        damage_in(self._store, version, unknown)  # It notes the digests that are not known.

    def _keep(self, version: Version, description: Description, plan: Plan, pulled: Pulled) -> bool:
        """Stores the copy, unless it is a replica that fails the digest which etcd has."""
        order, record, copies = self._order, self._record, self._copies
        if order.shard is not None:
            self._on_success(pulled)
            copies.shards.add(Shard(version, record, order.shard, description))
        elif order.selection is not None:
            version.binding.revision = record.revision
            keyed = zip(plan.members.first_keys(), plan.pieces, strict=True)
            spots = {piece: Spot(key, box) for key, some in keyed for piece, box in some}
            held = Held(order, version, description, spots, plan.members.nbytes)
            held.is_awaited = self._cause == "read"
            self._on_success(pulled)
            copies.selections.add(held, self._mirror.view)
        else:
            version.id, version.keep = record.version, record.keep
            if not record.admits((replica := Replica(version)).digest):
                return False
            self._on_success(pulled)
            is_cache = self._cause in ("read", "follow")
            copies.replicas.stage(replica, record.revision, is_cache=is_cache)
        return True
