"""The calls that bind or unbind all that lies under a prefix."""

from collections.abc import Callable
from dataclasses import replace

from tensord.errors import InvalidArgument, NotFound
from tensord.limits import MAX_KEEP
from tensord_server.catalog import Attrs, Catalog, Merge, Names, Version, check_revision
from tensord_server.catalog.entries import check_declared
from tensord_server.catalog.names import check_prefix
from tensord_server.memory.pool import Scope
from tensord_server.sets.building import build, check_attrs
from tensord_server.sets.members import Members
from tensord_server.store import copies
from tensord_server.store.expiry import check_ttl
from tensord_server.store.resolver import PublishOptions
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Receiver


def publish(store: Store, members: Members, receiver: Receiver, options: PublishOptions) -> int:
    """Binds the members at one revision. It checks before it takes memory, and again at the end."""
    catalog, prefix = store.catalog, members.prefix
    attrs, place_of = plan(store, prefix, options)
    _check_members(catalog, members, merge=options.merge)
    with request_to_publish(store, prefix, options):
        places = [] if members.holders is not None else list(map(place_of, members.first_names()))
        ttl_s = None if options.replicas else options.ttl_s  # etcd has a cluster set's.
        version = build(store, members, attrs, places, receiver, ttl_s=ttl_s)
        version.keep = options.keep
        with catalog.versions.releasing(version):
            if options.replicas:
                return store.resolver.commit(version, options)
            while (revision := _commit(store, version, options)) is None:
                continue
    copies.detach_history(store, prefix)
    return revision


def plan(store: Store, prefix: str, options: PublishOptions) -> tuple[Attrs, Callable[[str], str]]:
    """Refuses a publish that is bound to fail. Returns its attrs, and the place for each name."""
    check_ttl(options.ttl_s)
    if options.keep is not None and not 1 <= options.keep <= MAX_KEEP:
        raise InvalidArgument(f"keep must be 1 to {MAX_KEEP}, not {options.keep}")
    if options.replicas is None:
        attrs, place = _check(store.catalog, prefix, options), options.place
    else:
        attrs, place = check_attrs(options.attrs), store.resolver.place_for(prefix, options)
    return attrs, _placer(store, prefix, place)


def request_to_publish(store: Store, prefix: str, options: PublishOptions) -> Scope:
    """Returns a scope that keeps the present set from eviction, if the publish builds on it."""
    record = store.catalog.record(prefix)
    has_history = (options.keep or 1) > 1 or (record is not None and record.keep > 1)
    if options.merge or options.if_revision is not None or options.replicas or has_history:
        return store.request(uses=[prefix])
    return store.request(replaces=[prefix])


def _check(catalog: Catalog, prefix: str, options: PublishOptions) -> Attrs:
    """Returns the attrs that the set would have."""
    catalog.check_unshared(prefix)
    if options.if_revision is not None:
        check_revision(prefix, catalog.set_revision(prefix), options.if_revision)
    record = catalog.record(prefix) if options.merge else None
    return check_attrs({**(record.attrs if record else {}), **options.attrs})


def _check_members(catalog: Catalog, members: Members, *, merge: bool) -> None:
    present = catalog.under(members.prefix)
    if not merge:
        catalog.check_room(len(members) - len(present))
    elif len(catalog) + len(members) > catalog.max_tensors:
        catalog.check_room(sum(present.get(name) is None for name in members.names))
    if declarations := present.declarations():
        for name, number in zip(members.names, members.numbers, strict=True):
            check_declared(name, declarations.get(name), members.values[number])


def _placer(store: Store, prefix: str, place: str) -> Callable[[str], str]:
    """Returns what gives each name its place: the given, else its present, else the default."""
    if place or list(store.pool.places) == ["cpu"]:
        chosen = store.pool.place(place).name
        return lambda _: chosen
    rows = store.catalog.under(prefix).rows()  # It keeps no entry, since those have the LoDs.
    places = ((name, (holder or entry.tensor).place) for name, entry, holder in rows)
    others = {name: place for name, place in places if place != "cpu"}
    return lambda name: others.get(name, "")


def _commit(store: Store, version: Version, options: PublishOptions) -> int | None:
    """Binds the version, or returns None if a name under its prefix was declared meanwhile."""
    catalog, prefix = store.catalog, version.prefix
    present = catalog.under(prefix)
    version = version.declared(declarations := present.declarations())
    merge = Merge(version) if options.merge else None
    if merge:
        is_all = len(Names(merge.over(present).removed)) == len(present)
    del present  # So that what the commit replaces is freed a leaf at a time.
    with catalog.transaction(version) as transaction:
        attrs = _check(catalog, prefix, options)
        if catalog.under(prefix).declarations() != declarations:
            return None
        if merge is None:
            return transaction.replace(version)
        if attrs != version.attrs:  # Another merge came between, and both have paid their parts.
            merge.version = replace(version, attrs=attrs.charge(store.pool, force=True))
        with transaction.timing([] if is_all else merge.names, version.binding.expires):
            return transaction.merge(merge)


def delete_all(store: Store, prefix: str, if_revision: int | None) -> int:
    """Unbinds all that a prefix covers, and returns the number of names."""
    catalog, prefix = store.catalog, check_prefix(prefix)
    if (deleted := store.resolver.delete(prefix, if_revision)) is not None:
        return deleted
    with catalog.transaction() as transaction:
        if not (revision := catalog.latest_revision(prefix)):
            raise NotFound(
                f"nothing is named {prefix!r} or lies under it; list the store to see its names"
            )
        check_revision(prefix, revision, if_revision)
        return transaction.drop_all(prefix)
