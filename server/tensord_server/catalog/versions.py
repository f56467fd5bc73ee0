"""One publication of a set, local or shared. It is built with no lock held, and bound whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tensord.errors import InvalidArgument
from tensord_server.catalog.entries import Binding, Entry
from tensord_server.catalog.leaves import Names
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


def check_declared(name: str, declared: Blank | None, value: Tensor | Blank | Incoming) -> None:
    if declared is not None and not declared.admits(value.dtype, value.shape):
        raise InvalidArgument(
            f"{name!r} is declared as {declared.dtype} {declared.shape}, but the value is "
            f"{value.dtype} {value.shape}; convert the value, or delete the name"
        )
