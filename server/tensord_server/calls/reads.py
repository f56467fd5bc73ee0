"""The calls that read names: their values, expressions of them, and their meta."""

import functools
import heapq
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from tensord.errors import NotFound
from tensord_server.catalog import Entry, Status
from tensord_server.catalog.names import check_prefix, span
from tensord_server.memory.holders import Owner
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import UNCHARGED_SCRATCH_BYTES, Scope
from tensord_server.ops.program import Evaluation, Program
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import Index, Pulled, Wanted
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor


def fetch(
    store: Store, owner: Owner, name: str, is_wanted: Wanted, *, with_status: bool = False
) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool, is_wanted, overflow=True) as scope:
        entry = claim_to_read(store, scope, (name,))[0][name]
        if with_status:
            readings.status = Status(name, entry, entry.revision)
        reading = Reading(entry.allocated(name))
        holder = reading.tensor.holder
        reading.revision = 0 if holder.mappings or holder.read_only_refs else entry.revision
        readings.items.append(reading)
        readings.read(scope, ((reading, name),))
    return readings


@retry_after_compact
def evaluate(
    store: Store,
    owner: Owner,
    program: Program,
    is_wanted: Callable[[], bool],
    may_write: Callable[[str], bool],
) -> Readings:
    """Reads an expression's results. Its first operand's space pays for the temporaries."""
    readings = Readings(store, owner)
    used = program.names()
    with store.request(next(iter(used), ""), is_wanted, uses=used, overflow=True) as scope:
        scope.uncharged_bytes = UNCHARGED_SCRATCH_BYTES
        scope.may_evict = scope.account is None or may_write(scope.name or "")
        only_index = functools.cache(program.only_indexes)
        entries, pulled = claim_to_read(store, scope, used, lambda name: only_index().get(name, ()))
        stored = operands(entries)
        if rests := {name: rest for name, (_, rest) in pulled.items() if name in only_index()}:
            program = program.with_indexes(rests)
        evaluation = Evaluation(program, scope, stored)
        evaluation.run()
        names = {tensor.holder: name for name, tensor in stored.items()}
        readings.items = [Reading(result) for result in evaluation.results()]
        readings.read(scope, [(r, names.get(r.tensor.holder, "")) for r in readings.items])
    return readings


def claim_to_read(
    store: Store,
    scope: Scope,
    names: Collection[str],
    index_of: Callable[[str], Index] = lambda _: (),
) -> tuple[dict[str, Entry], Pulled]:
    """Claims names. Of a cluster set that is not here, an entry is the box around its index."""
    pulled, get = store.resolver.holding_parts(scope, names, index_of), store.catalog.get

    def look_up() -> dict[str, Entry]:
        return {name: pulled[name][0] if name in pulled else get(name) for name in names}

    return store.claim(scope, look_up), pulled


def operands(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    return {name: entry.allocated(name) for name, entry in entries.items()}


def stat(store: Store, names: Sequence[str]) -> list[Status]:
    """Returns the names' entries, all of one moment."""
    catalog = store.catalog

    def status(name: str) -> Status:
        for version in absent:
            is_own = name in catalog and not catalog.version_at(version.prefix)
            if name.startswith(f"{version.prefix}/") and not is_own:
                if (entry := version.members.get(name)) is None:
                    raise NotFound(
                        f"no tensor is named {name!r}; list {version.prefix!r} to see them"
                    )
                return Status(name, entry, entry.revision)
        return catalog.status(name)

    with store.resolver.describing(names) as absent, catalog.transaction():
        return [status(name) for name in names]


def listing(store: Store, prefix: str, after: str, count: int) -> list[Status]:
    """Returns the first `count` names that the prefix covers and that sort after `after`."""
    catalog, prefix = store.catalog, prefix and check_prefix(prefix)
    low, high = span(prefix)
    low = max(low, after + "\0")
    with store.resolver.describing_under(prefix) as absent, catalog.transaction():
        itself, names = catalog.find(prefix), catalog.between(low, high, count)
        runs = [names.items()]
        for version in absent:
            if len(version.prefix) <= len(prefix):
                runs.clear()
                if (
                    prefix != version.prefix
                ):  # A tensor of the set's very name is this server's own.
                    itself = version.members.get(prefix)
            elif catalog.version_at(version.prefix):  # It has arrived meanwhile.
                continue
            runs.append(version.members.between(low, high).items())
        first = [(prefix, itself)] if itself and prefix > after else []
        merged = heapq.merge(*runs, key=lambda item: item[0])
        items = itertools.islice(itertools.chain(first, merged), count)
        return [Status(name, entry, entry.revision) for name, entry in items]
