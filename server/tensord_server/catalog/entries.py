"""What a name is bound to."""

import itertools
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.errors import Conflict, InvalidArgument, NotAllocated
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Pool
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import Blank, Tensor
from tensord_server.untracked import untrack


@dataclass(slots=True, eq=False)
class Binding:
    """One act of binding. A set's members share theirs, so one store gives them all a revision."""

    expires: float | None = None  # On the monotonic clock.
    revision: int = 0  # The commit sets it.


@dataclass(slots=True, eq=False)
class Entry:
    """What a name is bound to. Once committed it never changes, and a new one takes its place."""

    tensor: Tensor | Blank
    declared: Blank | None = None
    binding: Binding = field(default_factory=Binding)

    @property
    def holder(self) -> Holder | None:
        return self.tensor.holder if isinstance(self.tensor, Tensor) else None

    @property
    def expires(self) -> float | None:
        return self.binding.expires

    @property
    def revision(self) -> int:
        tensor, bound = self.tensor, self.binding.revision
        written = tensor.holder.revision if isinstance(tensor, Tensor) else 0
        return written if written > bound else bound

    def allocated(self, name: str) -> Tensor:
        if isinstance(self.tensor, Blank):
            raise NotAllocated(f"{name!r} has no memory yet; feed it or allocate() it")
        return self.tensor

    def on(self, holder: Holder | None) -> "Entry":
        """Returns the same meta on that holder, so that one entry can serve many names."""
        tensor = self.tensor
        if holder is None or isinstance(tensor, Blank) or tensor.holder is holder:
            return self
        return Entry(tensor.on(holder), self.declared, self.binding)

    def untracked(self) -> "Entry":
        for part in (self, self.binding, self.tensor):
            untrack(part)
        if isinstance(self.tensor, Tensor):
            untrack(self.tensor.geometry)
        return self


class Attrs(dict[str, str]):
    """A set's strings. They never change once they are charged."""

    def charge(self, pool: Pool, prefix: str | None = None, *, force: bool = False) -> "Attrs":
        """Counts them against the capacity and the prefix's space, for as long as they live."""
        texts = itertools.chain(self, self.values())
        nbytes = sys.getsizeof(self) + sum(map(sys.getsizeof, texts))
        pool.charge(self, nbytes, force=force, name=prefix)
        return self


class Status(NamedTuple):
    """A name's entry, and its revision at the moment it was looked at."""

    name: str
    entry: Entry
    revision: int


def check_revision(name: str, actual: int, expected: int | None) -> None:
    if expected is not None and actual != expected:
        found = f"is at revision {actual}" if actual else "is absent"
        wanted = f"revision {expected}" if expected else "it to be absent"
        raise Conflict(f"{name!r} {found}, but if_revision asks for {wanted}; read it again")


def check_declared(name: str, declared: Blank | None, value: Tensor | Blank | Incoming) -> None:
    if declared is not None and not declared.admits(value.dtype, value.shape):
        raise InvalidArgument(
            f"{name!r} is declared as {declared.dtype} {declared.shape}, but the value is "
            f"{value.dtype} {value.shape}; convert the value, or delete the name"
        )
