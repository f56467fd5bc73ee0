"""One pull: it keeps what has not changed, makes room for the rest, and stores the copy.

Every byte is checked against a digest, whether it arrives or is here already.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, nullcontext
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
from tensord_server.cluster.piecemeal import Piecemeal
from tensord_server.cluster.replicas import Replica
from tensord_server.cluster.reuse import Kept, unchanged
from tensord_server.cluster.room import shed
from tensord_server.cluster.selections import Held
from tensord_server.cluster.shards import Shard
from tensord_server.cluster.sources import Sources, Unwanted
from tensord_server.cluster.transfers import LARGE_BYTES, Base, Transfer
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Fragmented, Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import Target
from tensord_server.sets.building import build, check_attrs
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
    _is_behind: bool  # Its last version went before it had been pulled, so this one is kept for it.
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
        with self._copies.base_of(self._order) as base:
            is_long = base is None and record.nbytes >= LARGE_BYTES
        keeping = self._sources.keeping() if self._is_behind or is_long else nullcontext()
        with self._store.request(uses=[record.prefix]), keeping:
            while not self._try():
                continue

    def _try(self) -> bool:
        """Returns False if it must start over."""
        store, order, place, sources = self._store, self._order, self._place, self._sources
        sources.progress.enter("asking")
        description = self._descriptions.of(self._record, sources)
        plan, deltas = order.plan(description), Deltas(store.pool)
        place.check_fits(total := plan.members.nbytes)
        if order.shard is None and total >= _TREE_BYTES:
            self._join_tree()
        transfer = Transfer(sources, description.manifest, plan, deltas, self._on_mismatch)
        transfer.get_digests()
        sources.progress.enter("preparing")
        failed_before = sources.failures.copy()
        values = dict(zip(plan.members.first_keys(), plan.members.values, strict=True))
        near = self._copies.like(order, self._mirror.view)
        match = partial(self._matches, description, transfer, values)
        with unchanged(store, self._copies, near, place.name, match) as kept:
            base_content = self._note_unchanged(deltas, kept)
            attrs = Attrs() if order.shard is not None else check_attrs(description.attrs)
            if (version := self._build(plan, attrs, values, kept, transfer)) is None:
                return False
            with store.catalog.versions.releasing(version):
                sources.progress.enter("storing")
                version.is_sealed, version.digests = True, dict(kept.values())
                self._note_digests(version, transfer)
                if transfer.has_bad_patch:  # A damaged base must not stay on as history.
                    with self._copies.base_of(order) as base:
                        if base is not None:
                            self._copies.verify(base)
                nbytes = sum(value.nbytes for key, value in values.items() if key not in kept)
                if self._keep(
                    version, description, plan, Pulled(transfer.nbytes, nbytes, total - nbytes)
                ):
                    self._copies.deltas.add(order, base_content, deltas)
                    return True
        # The other sources were held to a wrong description, or to wrong digests.
        sources.failures = failed_before
        for source in {self._descriptions.reject(self._record), *transfer.digest_sources} - {""}:
            sources.failures[source] = transfer.mismatch(source, "the set")
        return False

    def _note_unchanged(self, deltas: Deltas, kept: Kept) -> str:
        """Notes the members that are the base's own. Returns its `content`, if there is a base."""
        with self._copies.base_of(self._order) as base:
            if base is None:
                return ""
            olds = base.version.tensors(kept)
            deltas.unchanged.update(key for key, x in olds.items() if x.holder is kept[key][0])
            return base.content

    def _build(
        self,
        plan: Plan,
        attrs: Attrs,
        values: Mapping[str, Incoming],
        kept: Kept,
        transfer: Transfer,
    ) -> Version | None:
        """Returns the filled version, or None if it has made more room and must start over."""
        place, holders = self._place, {key: holder for key, (holder, _) in kept.items()}
        lacking = {key: value for key, value in values.items() if key not in kept}
        nbytes = sum(place.allocator.aligned(value.nbytes) for value in lacking.values())
        piecemeal, fill = (
            Piecemeal(self._store.pool, place, self._record.prefix),
            partial(self._fill, transfer),
        )
        make_room = partial(
            self._make_room, set(holders.values()), partial(self._bequeath, piecemeal, lacking)
        )
        try:
            with piecemeal.releasing(), ExitStack() as stack:
                make_room(nbytes)
                if piecemeal.base is not None:
                    stack.enter_context(self._sources.keeping())
                    holders |= piecemeal.run(lacking, fill)
                    lacking = {}
                place.warm_up(sum(value.nbytes for value in lacking.values()))
                base = stack.enter_context(self._base(lacking))
                reused = {
                    number: holders[key] for number, key in enumerate(values) if key in holders
                }
                receiver = partial(fill, base, lacking)
                return build(
                    self._store,
                    plan.members,
                    attrs,
                    [place.name] * len(lacking),
                    receiver,
                    reused=reused,
                )
        except Fragmented:  # Readers' pins keep Compact from filling the place.
            spare_bytes = int(place.allocator.capacity_bytes - place.guaranteed_bytes)
            if self._is_whole and self._make_room(
                set(holders.values()), lambda: None, place.free_bytes + spare_bytes
            ):
                return None
            raise

    @contextmanager
    def _base(self, values: Mapping[str, Incoming]) -> Iterator[Base | None]:
        """Gives the base's members that the values can be patched from. They last for the block."""
        ledger = self._store.pool.ledger
        with self._copies.base_of(self._order) as base:
            if base is None:
                yield None
                return
            while True:
                seen = base.version.members
                members = {
                    key: old
                    for key, old in base.version.tensors(values).items()
                    if (old.dtype, old.shape) == (values[key].dtype, values[key].shape)
                    if old.is_whole and old.place == self._place.name
                }
                with self._store.catalog.transaction():
                    if base.version.members is seen:
                        ledger.retain(holders := [old.holder for old in members.values()])
                        break
            try:
                yield Base(base.content, members, base.version.box_digests)
            finally:
                ledger.release(holders)

    def _bequeath(self, heir: Piecemeal, values: Mapping[str, Incoming]) -> None:
        with self._base(values) as base:
            if base is not None:
                heir.inherit(base)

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
                own = key if copy.series.shard is None else tiles[some[0].piece.tile].name
                found[key] = own, some[0].digest
            elif some and copy.series.shard is None:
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

    def _make_room(
        self, reused: set[Holder], before_base_goes: Callable[[], None], nbytes: int
    ) -> bool:
        """Drops the copy's older versions if need be, and says whether it did. No shard goes."""
        record, place, copies = self._record, self._place, self._copies
        if not self._is_whole:
            scope = Scope(self._store.pool, name=record.prefix)
            scope.expect([(record.prefix, place.name, nbytes)], always=True)
            with copies.base_of(self._order) as base:  # While it is used, it counts as staying.
                if (
                    base is None
                    or self._order.shard is not None
                    or not scope.shortfall(place, nbytes)
                ):
                    return False
                before_base_goes()
                base.discard(())
            return True

        def may_drop_shown() -> bool:
            """The last version here goes only for a reader, or if the next is not easily lost."""
            is_asked = self._cause != "follow"
            return record.revision > 0 and (
                is_asked or self._marks.holders([record])[0].replicas > 1
            )

        given = self._store, copies.replicas, record.prefix, place, reused
        return shed(*given, nbytes, may_drop_shown, before_base_goes)

    def _fill(
        self,
        transfer: Transfer,
        base: Base | None,
        values: Mapping[str, Incoming],
        targets: Sequence[Target],
    ) -> None:
        awaited = {key: value for key, value in values.items() if value.data is None}
        pairs = zip(awaited.items(), cast(Sequence[Holder], targets), strict=True)
        transfer.aim({key: on_holder(x.dtype, x.shape, holder) for (key, x), holder in pairs})
        if base is not None:
            with Scope(self._store.pool) as scope:
                scope.share({old.holder for old in base.members.values()}, is_use=False)
                transfer.patch(base, self._patchers)
        transfer.finish(self._patchers, had_base=base is not None)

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
        if self._sources.progress.is_abandoned:
            raise Unwanted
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
            if not record.admits((replica := Replica(version, content=record.content)).digest):
                return False
            self._on_success(pulled)
            is_cache = self._cause in ("read", "follow")
            copies.replicas.stage(replica, record.revision, is_cache=is_cache)
        return True
