"""Patches a version a few tensors at a time, where there is room for it but not beside its base.

The base has been given up, and its holders live on here until their successors have been made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from tensord_server.cluster.transfers import Base
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.transfer import Target
from tensord_server.tensors.incoming import Incoming, receive

Fill = Callable[[Base, Mapping[str, Incoming], Sequence[Target]], None]


class Piecemeal:
    def __init__(self, pool: Pool, place: Place, prefix: str) -> None:
        self.base: Base | None = None
        self._pool = pool
        self._place = place
        self._prefix = prefix
        self._old: dict[str, Holder] = {}  # It has a reference on each of these, and of the next.
        self._new: dict[str, Holder] = {}

    def inherit(self, base: Base) -> None:
        """Keeps the members of a base that is about to be dropped, and that the caller uses."""
        if self.base is None:
            self.base, self._old = base, {key: x.holder for key, x in base.members.items()}
            self._pool.ledger.retain(self._old.values())

    @contextmanager
    def releasing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._pool.ledger.release([*self._old.values(), *self._new.values()])
            self._old, self._new = {}, {}

    def run(self, values: Mapping[str, Incoming], fill: Fill) -> dict[str, Holder]:
        """Returns a filled holder for each value, which lasts until the end of `releasing`."""
        assert self.base is not None
        # From its end: the largest first, and those that free nothing last.
        left = sorted(values, key=lambda key: (key in self._old, values[key].nbytes))
        while left:
            key = left.pop()
            batch = {key: values[key]}
            nbytes, room = values[key].nbytes, self._room()
            while left and (nbytes := nbytes + values[left[-1]].nbytes) <= room:
                batch[left[-1]] = values[left[-1]]
                left.pop()
            while self._old and self._lacks(values[key].nbytes):  # That one is then pulled whole.
                self._let_go([key if key in self._old else next(iter(self._old))])
            olds = {key: self.base.members[key] for key in batch if key in self._old}
            patch = partial(fill, self.base._replace(members=olds), batch)
            names, places = (
                [f"{self._prefix}/{key}" for key in batch],
                [self._place.name] * len(batch),
            )
            with Scope(self._pool) as scope:
                holders = receive(scope, list(batch.values()), places, patch, names)
                self._pool.ledger.retain(holders)
                self._new.update(zip(batch, holders, strict=True))
            self._let_go(list(olds))
        self._let_go(list(self._old))
        return self._new

    def _room(self) -> float:
        """Returns what fits with no need to pack the place to its last page."""
        place = self._place
        margin = place.allocator.capacity_bytes - place.guaranteed_bytes
        return min(place.free_bytes - margin, Scope(self._pool, name=self._prefix).headroom)

    def _lacks(self, nbytes: int) -> bool:
        return bool(Scope(self._pool, name=self._prefix).shortfall(self._place, nbytes))

    def _let_go(self, keys: Sequence[str]) -> None:
        self._pool.ledger.release([self._old.pop(key) for key in keys])
