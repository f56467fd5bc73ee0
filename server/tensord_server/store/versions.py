"""The calls on one version of a set: opening it, reading parts of it, and going back to it."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tensord.errors import Conflict, NotFound
from tensord_server.catalog import (
    Entry,
    Frozen,
    Names,
    Retained,
    Status,
    check_revision,
)
from tensord_server.catalog.names import check_prefix, span
from tensord_server.catalog.versions import rebound
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import Scope
from tensord_server.store import copies
from tensord_server.store.members import Members
from tensord_server.store.reads import Reading, Readings
from tensord_server.store.resolver import NOTHING, NoReplica, PublishOptions, Wanted
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.geometry import BasicIndex
from tensord_server.tensors.incoming import Incoming

_SLICE_PARTS = 512  # Claimed at once.


def freeze(store: Store, prefix: str, revision: int | None, is_wanted: Wanted) -> Frozen:
    """The newest version, or the one at that revision. The caller must `thaw` it."""
    catalog, prefix = store.catalog, check_prefix(prefix)
    is_here = revision in catalog.revisions(prefix)
    with NOTHING if is_here else store.resolver.holding_under(prefix, is_wanted):
        version = catalog.freeze(prefix, revision)
    try:
        copies.detach_mapped(store, version)
    except BaseException:
        catalog.thaw(version)
        raise
    return version


@contextmanager
def frozen(store: Store, prefix: str, revision: int | None, is_wanted: Wanted) -> Iterator[Frozen]:
    version = freeze(store, prefix, revision, is_wanted)
    try:
        yield version
    finally:
        store.catalog.thaw(version)


def listing(version: Frozen, after: str, count: int) -> list[Status]:
    """The first `count` members whose names sort after `after`."""
    items = itertools.islice(version.names.between(after + "\0", None).items(), count)
    return [Status(name, entry, entry.revision) for name, entry in items]


@packs_if_need_be
def read(
    store: Store, owner: Owner, version: Frozen, parts: Sequence[tuple[str, Sequence[BasicIndex]]]
) -> Readings:
    """Each part is a key and an index."""
    readings = Readings(store, owner)
    try:
        for start in range(0, len(parts), _SLICE_PARTS):
            _read_some(store, readings, version, parts[start : start + _SLICE_PARTS])
    except BaseException:
        readings.clear()
        raise
    return readings


def _read_some(
    store: Store,
    readings: Readings,
    version: Frozen,
    parts: Sequence[tuple[str, Sequence[BasicIndex]]],
) -> None:
    def look_up(key: str) -> Entry:
        if (entry := version.names.get(f"{version.prefix}/{key}")) is None:
            raise NotFound(f"{version.label} has no key {key!r:.200}; see its keys()")
        return entry

    with Scope(store.pool, overflow=True) as scope:
        entries = store.claim(scope, lambda: {key: look_up(key) for key, _ in parts})
        wanted = []
        for key, index in parts:
            tensor = entries[key].allocated(name := f"{version.prefix}/{key}")
            if index:
                tensor = tensor.viewed(geometry.index(tensor.geometry, index))
            wanted.append((Reading(tensor, key, entries[key].revision), name))
        readings.items += [reading for reading, _ in wanted]
        readings.read(scope, wanted)


def history(store: Store, prefix: str, is_wanted: Wanted) -> list[Retained]:
    """Returns the versions that are here, newest first. Of a lost set, those are the older ones."""
    catalog = store.catalog
    with ExitStack() as stack:
        try:
            stack.enter_context(store.resolver.holding_under(prefix, is_wanted))
        except NoReplica:
            if not catalog.version_at(prefix):
                raise
        stack.enter_context(catalog.transaction())
        return [catalog.newest(prefix), *map(Frozen.now, catalog.older(prefix))]


def rollback(
    store: Store, prefix: str, revision: int, if_revision: int | None, is_wanted: Wanted
) -> int:
    with Scope(store.pool) as scope, frozen(store, prefix, revision, is_wanted) as version:
        store.evictor.spare(scope, [version.prefix])
        if (options := store.resolver.options_of(version.prefix)) is not None:
            options = replace(options, attrs=version.attrs, if_revision=if_revision)
            return _publish_again(store, version, options)
        for holder in _named_elsewhere(store, version):
            copies.detach(store, version, holder)
        while (new := _bind_again(store, version, if_revision)) is None:
            continue
    copies.detach_history(store, version.prefix)
    return new


def _named_elsewhere(store: Store, version: Frozen) -> set[Holder]:
    """Its holders that a name outside the set can write to, as after a rename."""
    if not (live := {h for h in version.names.holders() if not h.is_history}):
        return live
    names, (low, high) = store.catalog.under(""), span(version.prefix)
    assert high is not None
    outside = itertools.chain(names.between("", low).holders(), names.between(high, None).holders())
    return live.intersection(outside)


@contextmanager
def _borrowed(store: Store, version: Frozen) -> Iterator[Names]:
    """Its names as they are now. Their holders live on, even if it is given copies meanwhile."""
    with store.catalog.transaction():
        store.pool.ledger.retain((names := version.names).holders())
    try:
        yield names
    finally:
        store.pool.ledger.release(names.holders())


def _bind_again(store: Store, old: Frozen, if_revision: int | None) -> int | None:
    """None if the old version or the set has changed meanwhile, and nothing was done."""
    catalog, prefix = store.catalog, old.prefix
    record, present = catalog.record(prefix), catalog.under(prefix)
    declarations = present.declarations()
    with _borrowed(store, old) as names:
        expires = record.expires if record else None
        version = rebound(old.now()._replace(names=names), prefix, prefix, expires)
        version = version.under(names.declarations() | declarations)
        with catalog.transaction(version) as transaction:
            if not (revision := catalog.set_revision(prefix)):
                raise NotFound(f"{prefix!r} has just been deleted")
            check_revision(prefix, revision, if_revision)
            if nested := next(filter(catalog.older, set(catalog.sets_at(prefix)) - {prefix}), None):
                raise Conflict(
                    f"a rollback of {prefix!r} would drop the history of the set {nested!r} inside "
                    "it; roll that back by its own prefix, or delete it first"
                )
            is_as_seen = old.names is names and catalog.record(prefix) is record
            if is_as_seen and catalog.under(prefix).declarations() == declarations:
                return transaction.replace(version)
    return None


def _publish_again(store: Store, old: Frozen, options: PublishOptions) -> int:
    """For a cluster set. Each of its members is all of a holder, which nothing may write to."""
    for holder in _named_elsewhere(store, old):
        copies.detach(store, old, holder)
    with _borrowed(store, old) as names:
        numbers: dict[Holder, int] = {}
        members = Members(old.prefix)
        for name, entry in names.items():
            tensor = entry.allocated(name)
            if not tensor.is_whole:
                raise NotFound(f"{old.label} was no version of the cluster set; publish it again")
            if numbers.setdefault(tensor.holder, len(numbers)) == len(members.values):
                members.values.append(Incoming(tensor.dtype, tensor.shape, tensor.nbytes, None))
            if tensor.lod:
                members.lods[len(members)] = tensor.lod
            members.names.append(name)
            members.numbers.append(numbers[tensor.holder])
        members.holders = list(numbers)
        return store.resolver.publish(members.check(), lambda _: None, options)
