"""The one way in which a set is stored, whether a client publishes it or a server pulls it.

Begin a draft, put the members' bytes, finish it to get a version, and commit that. A draft that
clients fill over many calls (see `open_drafts`) comes here last, with its bytes in place.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from typing_extensions import Self

from tensord._common.sizes import format_size
from tensord.errors import InvalidArgument, OutOfMemory
from tensord.limits import MAX_ATTRS_BYTES
from tensord_server.catalog import Attrs, Binding, Version
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import UNCOUNTED_META_BYTES, Pool, Scope
from tensord_server.store.members import Members
from tensord_server.tensors.incoming import Incoming, Receiver, receive
from tensord_server.tensors.lod import charged

_ADOPTED_AT_ONCE = 512


class Draft:
    """Its holders live until it is left, and after that only if the version has been taken up."""

    def __init__(self, pool: Pool, members: Members, attrs: Attrs) -> None:
        self.holders: list[Holder] = []  # For each value. The draft has the new ones alone.
        self._pool = pool
        self._members = members
        self._attrs = attrs
        self._scope = Scope(pool)
        self._spaces = pool.accounts.table
        self._kept: list[Holder] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.trim(())
        accounts, is_old = self._pool.accounts, self._members.holders is not None
        if accounts.table and self._kept and (is_old or accounts.table is not self._spaces):
            named = list(zip(self._members.first_names(), self._kept, strict=True))
            for start in range(0, len(named), _ADOPTED_AT_ONCE):  # A space may be newer than they.
                accounts.adopt(named[start : start + _ADOPTED_AT_ONCE])
        self._pool.ledger.release(self._kept)

    def put(
        self, places: Sequence[str], receiver: Receiver, reused: Mapping[int, Holder] | None = None
    ) -> None:
        """Receives the values that are not `reused`, each on the place that has its position."""
        values, pool = self._members.values, self._pool
        if self._members.holders is not None:
            self._attrs.charge(pool, self._members.prefix)
            self.holders = self._members.holders
            return
        names = self._members.first_names() if pool.accounts.table else []
        if reused:
            values = [value for number, value in enumerate(values) if number not in reused]
            names = [name for number, name in enumerate(names) if number not in reused]
        totals: Counter[str] = Counter()
        sizes = (value.nbytes for value in values)
        for place, run in itertools.groupby(places):
            totals[place] += sum(itertools.islice(sizes, len(list(run))))
        for place, nbytes in totals.items():
            pool.place(place).check_fits(nbytes)
        self._scope.expect(self._needs(names, places, values))
        self._attrs.charge(pool, self._members.prefix)
        for position, lod in self._members.lods.items():
            charged(pool, lod, self._members.names[position])
        try:
            self.holders = receive(self._scope, values, places, receiver, names)
        except OutOfMemory as error:
            error.args = (
                f"the set's {format_size(totals.total())} must fit beside what is stored, its old "
                f"version included. Partway through it, {error}",
            )
            raise
        if reused:
            new, numbers = iter(self.holders), range(len(self._members.values))
            self.holders = [reused.get(number) or next(new) for number in numbers]

    def _needs(
        self, names: Sequence[str], places: Sequence[str], values: Sequence[Incoming]
    ) -> Iterator[tuple[str, str, int]]:
        members, heap = self._members, self._pool.heap.name
        yield from zip(names, places, (value.nbytes for value in values), strict=False)
        for position, lod in members.lods.items():
            yield members.names[position], heap, sum(level.nbytes for level in lod)
        if (nbytes := sum(map(len, self._attrs.values()))) > UNCOUNTED_META_BYTES:
            yield members.prefix, heap, nbytes

    @contextmanager
    def reading(self) -> Iterator[None]:
        """In its block the holders stay where they are."""
        with Scope(self._pool) as scope:
            scope.share(set(self.holders) - self._scope.made)
            yield

    def finish(
        self, expires: float | None = None, id: str = "", keep: int | None = None
    ) -> Version:
        """From here on the holders are ordinary ones, which may be read and moved."""
        self._pool.ledger.retain(self.holders)
        self._kept = self.holders
        self._scope.trim(())
        return self._members.version(self.holders, self._attrs, Binding(expires), id, keep)


def check_attrs(attrs: Mapping[str, str]) -> Attrs:
    nbytes = sum(len(key.encode()) + len(value.encode()) for key, value in attrs.items())
    if nbytes > MAX_ATTRS_BYTES:
        raise InvalidArgument(f"attrs of {nbytes} bytes are over the limit of {MAX_ATTRS_BYTES}")
    return Attrs(attrs)
