"""Builds a version from its members and their bytes, for a publish, a draft and a pull alike."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument, OutOfMemory
from tensord.limits import MAX_ATTRS_BYTES
from tensord_server.catalog import Attrs, Version
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import UNCOUNTED_META_BYTES, Scope
from tensord_server.sets.members import Members
from tensord_server.store.expiry import deadline
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Receiver, receive
from tensord_server.tensors.lod import charged


def build(
    store: Store,
    members: Members,
    attrs: Attrs,
    places: Sequence[str],
    receiver: Receiver,
    *,
    ttl_s: float | None = None,
    reused: Mapping[int, Holder] | None = None,
) -> Version:
    """Returns a version that the caller must release. Each value goes to the place at its position.

    Those that are `reused`, by their positions, have their holders already and no place.
    """
    pool, spaces = store.pool, store.pool.accounts.table
    with Scope(pool) as scope:
        if (holders := members.holders) is None:
            holders = _receive(scope, members, attrs, places, receiver, reused or {})
        else:
            attrs.charge(pool, members.prefix)
        version = store.catalog.versions.acquire(members.version(holders, attrs, deadline(ttl_s)))
    if pool.accounts.table and (members.holders or pool.accounts.table is not spaces):
        pool.accounts.adopt(zip(members.first_names(), holders, strict=True))  # A space may be new.
    return version


def _receive(
    scope: Scope,
    members: Members,
    attrs: Attrs,
    places: Sequence[str],
    receiver: Receiver,
    reused: Mapping[int, Holder],
) -> list[Holder]:
    pool, values = scope.pool, members.values
    names = members.first_names() if pool.accounts.table else []
    if reused:
        values = [value for number, value in enumerate(values) if number not in reused]
        names = [name for number, name in enumerate(names) if number not in reused]
    totals: Counter[str] = Counter()
    sizes = (value.nbytes for value in values)
    for place, run in itertools.groupby(places):
        totals[place] += sum(itertools.islice(sizes, len(list(run))))
    for place, nbytes in totals.items():
        pool.place(place).check_fits(nbytes)

    def needs() -> Iterator[tuple[str, str, int]]:
        yield from zip(names, places, (value.nbytes for value in values), strict=False)
        for position, lod in members.lods.items():
            yield members.names[position], pool.heap.name, sum(level.nbytes for level in lod)
        if (nbytes := sum(map(len, attrs.values()))) > UNCOUNTED_META_BYTES:
            yield members.prefix, pool.heap.name, nbytes

    scope.expect(needs())
    attrs.charge(pool, members.prefix)
    for position, lod in members.lods.items():
        charged(pool, lod, members.names[position])
    try:
        holders = receive(scope, values, places, receiver, names)
    except OutOfMemory as error:
        error.args = (
            f"the set's {format_size(totals.total())} must fit beside what is stored, its old "
            f"version included. Partway through it, {error}",
        )
        raise
    if not reused:
        return holders
    new = iter(holders)
    return [reused.get(number) or next(new) for number in range(len(members.values))]


def check_attrs(attrs: Mapping[str, str]) -> Attrs:
    nbytes = sum(len(key.encode()) + len(value.encode()) for key, value in attrs.items())
    if nbytes > MAX_ATTRS_BYTES:
        raise InvalidArgument(f"attrs of {nbytes} bytes are over the limit of {MAX_ATTRS_BYTES}")
    return Attrs(attrs)
