"""The calls that bind one name to a new value, and the one that unbinds it.

Each checks what it can before it takes memory, fills the memory with no lock held, and checks again
as it commits.
"""

from dataclasses import dataclass

from tensord.errors import AlreadyExists
from tensord_server.catalog import Binding, Catalog, Entry, Status, check_revision
from tensord_server.catalog.entries import check_declared
from tensord_server.catalog.names import check_name
from tensord_server.store.expiry import check_ttl, deadline
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Incoming, Receiver, receive
from tensord_server.tensors.lod import Lod, charged
from tensord_server.tensors.tensor import DEFAULT_LAYOUT, Blank, Tensor, on_holder, zeros


@dataclass(slots=True)
class Feed:
    name: str
    value: Incoming
    lod: Lod = ()
    layout: str = ""


def check_target(
    catalog: Catalog, name: str, value: Tensor | Incoming, if_revision: int | None
) -> Entry | None:
    """Returns the name's entry, if it has one, or refuses the value in its place."""
    entry = catalog.find(name)
    if if_revision is not None:
        check_revision(name, entry.revision if entry else 0, if_revision)
    if entry is not None:
        check_declared(name, entry.declared, value)
    return entry


def create(store: Store, name: str, blank: Blank) -> Status:
    _check_free(store.catalog, name)
    with store.request(name) as scope:
        entry = Entry(zeros(scope, blank))
        with store.catalog.transaction() as transaction:
            _check_free(store.catalog, name)
            return transaction.bind(name, entry)


def declare(store: Store, name: str, blank: Blank) -> Status:
    with store.catalog.transaction() as transaction:
        _check_free(store.catalog, name)
        return transaction.bind(name, Entry(blank, declared=blank))


def _check_free(catalog: Catalog, name: str) -> None:
    if check_name(name) in catalog:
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
    if (old := check_target(catalog, name, value, if_revision)) is None:
        catalog.check_room(1)
    builds_on_it = if_revision is not None or (old is not None and old.declared is not None)
    with store.request(name, uses=[name] * builds_on_it, replaces=[name]) as scope:
        place = place or (old.tensor.place if old else "")
        if item.lod:
            scope.expect([(name, place, value.nbytes + sum(level.nbytes for level in item.lod))])
            charged(store.pool, item.lod, name)
        (holder,) = receive(scope, [value], [place], receiver)
        with catalog.transaction() as transaction:
            old = check_target(catalog, name, value, if_revision)
            declared = old.declared if old else None
            layout = item.layout or (declared.layout if declared else DEFAULT_LAYOUT)
            tensor = on_holder(value.dtype, value.shape, holder, layout, item.lod)
            entry = Entry(tensor, declared, Binding(deadline(ttl_s)))
            if ttl_s is None:
                return transaction.bind(name, entry)
            with transaction.timing([name], entry.expires):
                transaction.bind(name, entry)
            return catalog.status(name)


def delete(store: Store, name: str, if_revision: int | None) -> None:
    catalog = store.catalog
    catalog.check_changeable(name)
    with catalog.transaction() as transaction:
        check_revision(name, catalog.get(name).revision, if_revision)
        transaction.drop(name)
