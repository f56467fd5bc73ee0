"""The calls that bind names to new values, and the one that unbinds them.

Each checks what it can before it takes memory, fills the memory with no lock held, and checks again
as it commits.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensord.dtypes import DType, Shape
from tensord.errors import AlreadyExists, InvalidArgument, NotFound, OutOfMemory
from tensord.limits import MAX_ATTRS_BYTES
from tensord.sizes import format_size
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool, Scope
from tensord_server.store.catalog import Attrs, Catalog, Entry, SetRecord, Status, check_revision
from tensord_server.store.expiry import check_ttl, deadline
from tensord_server.store.names import check_name, check_prefix
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Incoming, Receiver, receive
from tensord_server.tensors.lod import Lod, charged
from tensord_server.tensors.tensor import DEFAULT_LAYOUT, Blank, on_holder, zeros


@dataclass(slots=True)
class Feed:
    """A value for a name. Feeds that share one `Incoming` become aliases."""

    name: str
    value: Incoming
    lod: Lod = ()
    layout: str = ""


def declaration(catalog: Catalog, name: str, dtype: DType, shape: Shape) -> Blank | None:
    """The name's declaration, if it has one, once the value is seen to match it."""
    entry = catalog.entries.get(name)
    declared = entry.declared if entry else None
    if declared is not None and not declared.admits(dtype, shape):
        raise InvalidArgument(
            f"{name!r} is declared as {declared.dtype} {declared.shape}, but the value is "
            f"{dtype} {shape}; convert the value, or delete the name"
        )
    return declared


def create(store: Store, name: str, blank: Blank) -> Status:
    with store.catalog.lock:
        _check_free(store.catalog, name)
    with Scope(store.pool) as scope:
        entry = Entry(zeros(scope, blank))
        with store.catalog.lock:
            _check_free(store.catalog, name)
            return store.catalog.bind(name, entry)


def declare(store: Store, name: str, blank: Blank) -> Status:
    with store.catalog.lock:
        _check_free(store.catalog, name)
        return store.catalog.bind(name, Entry(blank, declared=blank))


def _check_free(catalog: Catalog, name: str) -> None:
    if check_name(name) in catalog.entries:
        raise AlreadyExists(f"{name!r} already exists; feed it, or delete it first")
    catalog.check_room(1)


def feed(
    store: Store,
    item: Feed,
    receiver: Receiver,
    *,
    place: str,
    ttl_s: float | None,
    if_revision: int | None,
) -> Status:
    catalog, name, value = store.catalog, check_name(item.name), item.value
    check_ttl(ttl_s)
    with catalog.lock:
        check_revision(name, catalog.name_revision(name), if_revision)
        catalog.check_room(name not in catalog.entries)
        place = _destination(catalog, item, place)
    charged(store.pool, item.lod)
    with Scope(store.pool) as scope:
        (holder,) = receive(scope, [(value, place)], receiver)
        with catalog.lock:
            check_revision(name, catalog.name_revision(name), if_revision)
            return catalog.bind(name, _entry(catalog, item, holder, deadline(ttl_s)))


def publish(
    store: Store,
    prefix: str,
    items: Sequence[Feed],
    receiver: Receiver,
    *,
    place: str,
    merge: bool,
    attrs: Mapping[str, str],
    ttl_s: float | None,
    if_revision: int | None,
) -> int:
    """Binds the items, whose names all begin with the prefix, at one revision."""
    catalog = store.catalog
    names = check_members(items)
    check_ttl(ttl_s)

    def check() -> tuple[list[str], Attrs]:
        catalog.check_unshared(prefix)
        if if_revision is not None:
            check_revision(prefix, catalog.set_revision(prefix), if_revision)
        record = catalog.sets.get(prefix)
        stale = [] if merge else [name for name in catalog.under(prefix) if name not in names]
        catalog.check_room(len(names.difference(catalog.entries)) - len(stale))
        return stale, check_attrs({**(record.attrs if record and merge else {}), **attrs})

    places: dict[Incoming, str] = {}
    with catalog.lock:
        _, early_attrs = check()
        for item in items:
            places.setdefault(item.value, _destination(catalog, item, place))
    totals: Counter[str] = Counter({place: 0} if place else {})
    for value, where in places.items():
        totals[where] += value.nbytes
    for where, nbytes in totals.items():
        store.pool.place(where).check_fits(nbytes)
    charge_meta(store.pool, items, early_attrs)
    with Scope(store.pool) as scope:
        with needing_room(totals.total()):
            holders = dict(zip(places, receive(scope, list(places.items()), receiver), strict=True))
        with catalog.lock:
            stale, all_attrs = check()
            if all_attrs == early_attrs:
                all_attrs = early_attrs
            else:  # Another merge came between, and the two have paid for their parts.
                all_attrs.charge(store.pool, force=True)
            expires = deadline(ttl_s)
            bind = {i.name: _entry(catalog, i, holders[i.value], expires) for i in items}
            sets: dict[str, SetRecord | None] = {}
            if not merge:
                sets = dict.fromkeys(catalog.sets_under(prefix))
            # A merged set has other members, which keep its record for as long as they last.
            outlived = merge and any(name not in names for name in catalog.under(prefix))
            sets[prefix] = SetRecord(all_attrs, None if outlived else expires)
            return catalog.commit(bind, stale, sets)


@contextmanager
def needing_room(nbytes: int) -> Iterator[None]:
    """Puts the lack of room for one member in terms of the whole set."""
    try:
        yield
    except OutOfMemory as error:
        raise OutOfMemory(
            f"the set's {format_size(nbytes)} must fit beside what is stored, its old "
            f"version included. Partway through it, {error}"
        ) from None


def check_members(items: Sequence[Feed]) -> set[str]:
    names = {check_name(item.name) for item in items}
    if len(names) < len(items):
        ((twice, _),) = Counter(item.name for item in items).most_common(1)
        raise InvalidArgument(f"the set has {twice!r} twice")
    return names


def charge_meta(pool: Pool, items: Sequence[Feed], attrs: Attrs) -> None:
    attrs.charge(pool)
    for item in items:
        charged(pool, item.lod)


def check_attrs(attrs: Mapping[str, str]) -> Attrs:
    nbytes = sum(len(key.encode()) + len(value.encode()) for key, value in attrs.items())
    if nbytes > MAX_ATTRS_BYTES:
        raise InvalidArgument(f"attrs of {nbytes} bytes are over the limit of {MAX_ATTRS_BYTES}")
    return Attrs(attrs)


def _destination(catalog: Catalog, item: Feed, place: str) -> str:
    declaration(catalog, item.name, item.value.dtype, item.value.shape)
    entry = catalog.entries.get(item.name)
    return place or (entry.tensor.place if entry else "")


def _entry(catalog: Catalog, item: Feed, holder: Holder, expires: float | None) -> Entry:
    value = item.value
    declared = declaration(catalog, item.name, value.dtype, value.shape)
    layout = item.layout or (declared.layout if declared else DEFAULT_LAYOUT)
    return Entry(on_holder(value.dtype, value.shape, holder, layout, item.lod), declared, expires)


def delete(store: Store, name: str, if_revision: int | None) -> None:
    catalog = store.catalog
    with catalog.lock:
        check_revision(name, catalog.get(name).revision, if_revision)
        catalog.commit({}, (name,))


def delete_all(store: Store, prefix: str, if_revision: int | None) -> int:
    """Unbinds all that a prefix covers, and returns the number of names."""
    catalog, prefix = store.catalog, check_prefix(prefix)
    with catalog.lock:
        revision = catalog.latest_revision(prefix)
        if not revision:
            raise NotFound(
                f"nothing is named {prefix!r} or lies under it; list the store to see its names"
            )
        check_revision(prefix, revision, if_revision)
        names = [name for name in (prefix, *catalog.under(prefix)) if name in catalog.entries]
        catalog.commit({}, names, dict.fromkeys((prefix, *catalog.sets_under(prefix))))
        return len(names)
