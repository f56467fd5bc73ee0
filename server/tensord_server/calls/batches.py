"""The calls that feed or fetch many unrelated names, and pay Python's cost once for them all."""

from collections.abc import Sequence

from tensord.limits import INLINE_BYTES, MAX_RANK
from tensord_server.catalog import Attrs, Entry, Merge, Names, Version
from tensord_server.catalog.entries import check_declared
from tensord_server.memory.holders import Claim, Holder, Owner
from tensord_server.memory.pool import Scope
from tensord_server.sets.building import build
from tensord_server.sets.members import Members
from tensord_server.store.expiry import check_ttl
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors.geometry import row_major
from tensord_server.tensors.incoming import Receiver
from tensord_server.tensors.tensor import DenseTensor

_STACK_BYTES = 1 << 20


def feed_many(
    store: Store, members: Members, receiver: Receiver, place: str, ttl_s: float | None
) -> int:
    """Binds each name as `feed` would, all at one revision."""
    catalog, names = store.catalog, members.names
    check_ttl(ttl_s)
    if not names:
        return catalog.revision
    if len(catalog) + len(names) > catalog.max_tensors:
        catalog.check_room(sum(name not in catalog for name in names))
    if declarations := Names([run.leaf for run in catalog.runs(sorted(names))]).declarations():
        for name, value in zip(names, members.values, strict=True):
            check_declared(name, declarations.get(name), value)
    if place or list(store.pool.places) == ["cpu"]:
        places = [store.pool.place(place).name] * len(names)
    else:
        places = [entry.tensor.place if (entry := catalog.find(name)) else "" for name in names]
    with store.request(uses=declarations, replaces=names):
        version = build(store, members, Attrs(), places, receiver, ttl_s=ttl_s)
    with catalog.versions.releasing(version):
        while (revision := _commit(store, version)) is None:
            continue
    return revision


def _commit(store: Store, version: Version) -> int | None:
    """Binds the names, or returns None if one of them was declared meanwhile."""
    catalog, merge = store.catalog, Merge(version)
    runs = catalog.runs(merge.names)
    if declarations := Names([run.leaf for run in runs]).declarations():
        merge = Merge(version.declared(declarations))
    merge.among(runs)
    with catalog.transaction(merge.version) as transaction:
        runs = catalog.runs(merge.names)
        if Names([run.leaf for run in runs]).declarations() != declarations:
            return None
        with transaction.timing(merge.names, version.binding.expires):
            return transaction.bind_all(merge, runs)


def fetch_many(store: Store, owner: Owner, names: Sequence[str], is_wanted: Wanted) -> Readings:
    """Reads many names. Each reading lists those it is for, and small equal ones are stacked."""
    readings = Readings(store, owner)
    with Scope(store.pool, is_wanted, overflow=True) as scope:
        if pulled := store.resolver.holding_parts(scope, names, lambda _: ()):
            get = store.catalog.get
            entries = store.claim(
                scope, lambda: {x: pulled[x][0] if x in pulled else get(x) for x in names}
            )
            rows = [(entries[name], entries[name].holder) for name in names]
        else:
            rows = _claim(store, scope, names)
        alike: dict[Entry, list[int]] = {}
        for position, (entry, _) in enumerate(rows):
            alike.setdefault(entry, []).append(position)
        stacks: dict[object, list[int]] = {}
        singles: list[int] = []
        for entry, positions in alike.items():
            tensor = entry.allocated(names[positions[0]])
            is_small = tensor.nbytes < INLINE_BYTES and len(tensor.shape) < MAX_RANK
            if isinstance(tensor, DenseTensor) and tensor.is_row_major and is_small:
                stacks.setdefault((tensor.dtype, tensor.geometry), []).extend(positions)
            else:
                singles += positions
        for positions in stacks.values():
            singles += _stack(readings, rows, positions)
        wanted = [
            (Reading(rows[at][0].on(rows[at][1]).allocated(names[at]), positions=(at,)), names[at])
            for at in singles
        ]
        readings.items += (reading for reading, _ in wanted)
        readings.read(scope, wanted)
    return readings


def _claim(store: Store, scope: Scope, names: Sequence[str]) -> list[tuple[Entry, Holder | None]]:
    """Claims the names' holders and returns their rows, quickly if none is busy or spilled."""
    ledger = store.pool.ledger
    with store.catalog.transaction():
        rows = store.catalog.rows(names)
        holders = {holder for _, holder in rows if holder is not None}
        scope.claim = claim = Claim(holders, set())
        is_granted = ledger.claim(claim)
    ledger.wait(claim)
    if is_granted and ("disk" not in store.pool.places or not any(h.is_spilled for h in holders)):
        return rows
    entries = store.claim(scope, lambda: {name: store.catalog.get(name) for name in names})
    return [(entries[name], entries[name].holder) for name in names]


def _stack(
    readings: Readings, rows: Sequence[tuple[Entry, Holder | None]], positions: list[int]
) -> list[int]:
    """Reads those values of one form that lie on `cpu`, within the budget. Returns the others."""
    tensor, allocator = rows[positions[0]][0].tensor, readings.store.pool.heap.allocator
    assert isinstance(tensor, DenseTensor)
    if allocator.place != "cpu":
        return positions
    nbytes, start, here, others = tensor.nbytes, tensor.geometry.offset, [], []
    memory, pieces = allocator.backing.view(0, allocator.backing.span_bytes).data, []
    room = readings.inline_budget // nbytes if nbytes else len(positions)
    for at in positions[:room]:
        block = rows[at][1].block  # type: ignore[union-attr]
        if block.allocator is allocator:
            here.append(at)
            pieces.append(memory[(low := block.offset + start) : low + nbytes])
        else:
            others.append(at)
    readings.inline_budget -= nbytes * len(here)
    step = _STACK_BYTES // max(nbytes, 16)
    for first in range(0, len(here), step):
        some, data = here[first : first + step], b"".join(pieces[first : first + step])
        stacked = tensor.viewed(row_major((len(some), *tensor.shape), tensor.dtype.itemsize))
        reading = Reading(stacked, nbytes=len(data), positions=some, is_stack=True)
        if len(data) < INLINE_BYTES:
            reading.data = data
        else:  # Inside a message it would be copied a dozen times.
            reading.buffers = (data,)
        readings.items.append(reading)
    return others + positions[room:]
