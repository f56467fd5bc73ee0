"""What is known of a set before its bytes: names, meta and ties. It becomes a `Version`."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensord.errors import InvalidArgument
from tensord_server.catalog import Binding, Entry, Names, Version
from tensord_server.catalog.leaves import Row
from tensord_server.catalog.names import check_names, sort_order
from tensord_server.memory.holders import Holder
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import Lod
from tensord_server.tensors.tensor import on_holder
from tensord_server.untracked import untrack


@dataclass(slots=True)
class Members:
    """A set's members in columns, since there may be 200,000. Names with one number are tied."""

    prefix: str
    names: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # For each name, its position in `values`.
    values: list[Incoming] = field(default_factory=list)  # Each will have a holder.
    lods: dict[int, Lod] = field(default_factory=dict)  # By the name's position.
    # For each value, if the bytes are here already. Whoever made this keeps them alive.
    holders: list[Holder] | None = None
    _order: Sequence[int] = ()

    def __post_init__(self) -> None:
        for column in (self.names, self.numbers, self.values):
            untrack(column)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def check(self) -> "Members":
        """Checks and sorts the names, once the columns are full."""
        check_names(self.names)
        self._order = sort_order(self.names)
        for first, second in itertools.pairwise(map(self.names.__getitem__, self._order)):
            if first == second:
                raise InvalidArgument(f"the set has {first!r} twice")
        return self

    def first_names(self) -> list[str]:
        """Returns, for each value, the first name that has it."""
        if len(self.values) == len(self.names):
            return self.names
        firsts: list[str] = []
        for name, number in zip(self.names, self.numbers, strict=True):
            if number == len(firsts):
                firsts.append(name)
        return firsts

    def first_keys(self) -> list[str]:
        return [name[len(self.prefix) + 1 :] for name in self.first_names()]

    def version(
        self, holders: Sequence[Holder], attrs: Mapping[str, str], expires: float | None = None
    ) -> Version:
        """Returns the version, given a holder for each value."""
        binding = Binding(expires)
        tied, seen = set(), 0
        if len(self.values) < len(self.names):
            for number in self.numbers:
                if number < seen:
                    tied.add(holders[number])
                seen = max(seen, number + 1)
        members = Names.of(self._rows(holders, binding), tied)
        return Version(self.prefix, members, attrs, binding=binding)

    def _rows(self, holders: Sequence[Holder], binding: Binding) -> Iterator[Row]:
        entries: dict[Hashable, Entry] = {}
        names, numbers, values, lods = self.names, self.numbers, self.values, self.lods
        for position in self._order:
            number = numbers[position]
            value, holder = values[number], holders[number]
            form = position if position in lods else (value.dtype, value.shape)
            if (entry := entries.get(form)) is None:
                tensor = on_holder(value.dtype, value.shape, holder, lod=lods.get(position, ()))
                entry = entries[form] = Entry(tensor, None, binding).untracked()
            yield names[position], entry, holder
