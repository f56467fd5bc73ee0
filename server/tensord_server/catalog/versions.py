"""One publication of a set, local or shared. It is built with no lock held, and bound whole."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tensord.errors import InvalidArgument
from tensord_server.catalog.entries import Binding, Entry
from tensord_server.catalog.frozen import Nested, Retained
from tensord_server.catalog.leaves import Names, Row
from tensord_server.catalog.names import check_name
from tensord_server.memory.holders import Holder
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import Blank, Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Version:
    """Members with one holder are tied. It can be bound once, since all share its `binding`."""

    prefix: str
    members: Names
    attrs: Mapping[str, str]
    binding: Binding
    id: str = ""  # A cluster set's is random, and the same on every server.
    keep: int | None = None  # See `SetRecord.keep`. None: as before.
    nested: Nested = field(default_factory=dict)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each with its key, in their order."""
        start = len(self.prefix) + 1
        return ((name[start:], entry.allocated(name)) for name, entry in self.members.items())

    def under(self, declarations: Mapping[str, Blank]) -> "Version":
        """The same, with each member that has a declared name held to its declaration."""
        if not declarations:
            return self

        def fitted(name: str, entry: Entry) -> Entry:
            if (declared := declarations.get(name)) is None:
                return entry
            check_declared(name, declared, entry.tensor)
            return Entry(replace(entry.tensor, layout=declared.layout), declared, entry.binding)

        rows = ((name, fitted(name, entry), holder) for name, entry, holder in self.members.rows())
        return replace(self, members=Names.of(rows, self.members.aliased()))


def rebound(old: Retained, source: str, prefix: str, expires: float | None = None) -> Version:
    """Returns a version on an older one's holders, to be bound at the same prefix or another."""
    binding, entries = Binding(expires), dict[Entry, Entry]()

    def row(name: str, entry: Entry, holder: Holder | None) -> Row:
        if entry not in entries:
            entries[entry] = Entry(entry.tensor, None, binding).untracked()
        return (
            name if source == prefix else check_name(prefix + name[len(source) :]),
            entries[entry],
            holder,
        )

    # A holder that a live name has may gain an alias at any moment, so it counts as aliased.
    aliased = old.names.aliased() | {h for h in old.names.holders() if h.refs > h.frozen + 1}
    members = Names.of(itertools.starmap(row, old.names.rows()), aliased)
    return Version(prefix, members, old.attrs, binding, nested=old.nested)


def check_declared(name: str, declared: Blank | None, value: Tensor | Blank | Incoming) -> None:
    if declared is not None and not declared.admits(value.dtype, value.shape):
        raise InvalidArgument(
            f"{name!r} is declared as {declared.dtype} {declared.shape}, but the value is "
            f"{value.dtype} {value.shape}; convert the value, or delete the name"
        )
