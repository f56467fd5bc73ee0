"""The calls that bind or unbind all that lies under a prefix."""

from dataclasses import replace

from tensord.errors import NotFound
from tensord_server.catalog import Attrs, Catalog, Merge, Version, check_revision
from tensord_server.catalog.names import check_prefix
from tensord_server.catalog.versions import check_declared
from tensord_server.store.drafts import Draft, check_attrs
from tensord_server.store.expiry import check_ttl, deadline
from tensord_server.store.members import Members
from tensord_server.store.resolver import PublishOptions
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Receiver


def publish(store: Store, members: Members, receiver: Receiver, options: PublishOptions) -> int:
    """Binds the members at one revision. It checks before it takes memory, and again at the end."""
    catalog, prefix = store.catalog, members.prefix
    check_ttl(options.ttl_s)
    if options.replicas is not None:
        return store.resolver.publish(members, receiver, options)
    attrs = _check(catalog, prefix, options)
    _check_members(catalog, members, merge=options.merge)
    with Draft(store.pool, members, attrs) as draft:
        draft.put(_places(store, members, options.place), receiver)
        version = draft.finish(deadline(options.ttl_s))
        while (revision := _commit(store, version, options)) is None:
            continue
        return revision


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


def _places(store: Store, members: Members, place: str) -> list[str]:
    """For each value, the place that is given, else its name's present one, else the default."""
    if place:
        return [store.pool.place(place).name] * len(members.values)
    if list(store.pool.places) == [default := store.pool.heap.name] == ["cpu"]:
        return [default] * len(members.values)
    present = store.catalog.under(members.prefix)
    found = (present.get(name) for name in members.first_names())
    return [entry.tensor.place if entry else "" for entry in found]


def _commit(store: Store, version: Version, options: PublishOptions) -> int | None:
    """None if a name under the prefix was declared meanwhile, and nothing has changed."""
    catalog, prefix = store.catalog, version.prefix
    present = catalog.under(prefix)
    version = version.under(declarations := present.declarations())
    merge = Merge(version) if options.merge else None
    if merge:
        merge.over(present)
    del present  # So that what the commit replaces is freed a leaf at a time.
    with catalog.transaction(version) as transaction:
        attrs = _check(catalog, prefix, options)
        if catalog.under(prefix).declarations() != declarations:
            return None
        if merge is None:
            return transaction.replace(version)
        if attrs != version.attrs:  # Another merge came between, and both have paid their parts.
            merge.version = replace(version, attrs=attrs.charge(store.pool, force=True))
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
