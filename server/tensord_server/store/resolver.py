"""What a store asks about names that may lie on other servers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from tensord.errors import Unavailable
from tensord.results import VersionInfo
from tensord_server.catalog import Entry, Version
from tensord_server.defaults import NO_CLUSTER
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.tensors.geometry import BasicIndex

Wanted = Callable[[], bool]  # Whether the caller still waits.

Index: TypeAlias = Sequence[BasicIndex]
Parts: TypeAlias = Sequence[tuple[str, Index]]  # Keys of a version, each with an index.
# By name, the entry of a box that has been pulled, and the index of what was asked for in that.
Pulled: TypeAlias = Mapping[str, tuple[Entry, Index]]

_NONE_PULLED: Pulled = MappingProxyType({})
NOTHING: AbstractContextManager[list[Version]] = nullcontext([])


@dataclass(frozen=True, slots=True)
class PublishOptions:
    place: str
    merge: bool
    attrs: Mapping[str, str]
    ttl_s: float | None
    if_revision: int | None
    replicas: int | None
    keep: int | None = None
    restores: int = 0  # The revision that a rollback goes back to.
    tag: str = ""  # That of its draft.


class Spare(NamedTuple):
    """A copy of a cluster set that the set does not need."""

    prefix: str
    holders: list[Holder]  # One for each reference that it has.
    drop: Callable[[], bool]  # Says whether it has gone.


class Absent(ABC):
    """A version of a cluster set that is not here whole, or the members under a prefix in it."""

    description: Version  # Its holders have meta alone.

    @abstractmethod
    def reading(
        self, parts: Parts, is_wanted: Wanted
    ) -> AbstractContextManager[tuple[Version, Parts]]:
        """Pulls the parts, and gives a version that has them, with their keys and indexes in it."""

    @abstractmethod
    def close(self) -> None:
        """Lets the servers that hold it drop it."""


class NoReplica(Unavailable):
    """No server can send a cluster set's newest version."""


def outside_cluster() -> Unavailable:
    return Unavailable(f"{NO_CLUSTER}; start it with --head, --join or --etcd")


class Resolver:
    """The answers of a server that stands alone. A cluster has a subclass."""

    def holding(self, names: Collection[str], is_wanted: Wanted) -> AbstractContextManager[object]:
        """Keeps the newest version of each set with one of the names bound, for the block."""
        return NOTHING

    def holding_under(self, prefix: str, is_wanted: Wanted) -> AbstractContextManager[object]:
        """Does the same for each set that covers the prefix, or lies under it."""
        return NOTHING

    def holding_parts(
        self, scope: Scope, names: Collection[str], index_of: Callable[[str], Index]
    ) -> Pulled:
        """Does as `holding`, for the scope. Of a set that is not here, it pulls those parts."""
        return _NONE_PULLED

    def open_absent(self, prefix: str, revision: int | None, *, whole: bool) -> Absent | None:
        """Has the holders of a version keep it, or returns None if it is to be read whole here."""
        return None

    def select_absent(
        self, scope: Scope, prefix: str, revision: int | None, select: Parts | None
    ) -> tuple[Version, Parts | None] | None:
        """Pulls a selection or an older version for the scope, with what is left to select in it.

        It returns None if the version is to be read whole here.
        """
        return None

    def select_held(
        self, scope: Scope, prefix: str, revision: int | None, select: Parts
    ) -> tuple[Version, Parts | None] | None:
        """Does the same with the newest such selection that is here, and asks nobody."""
        return None

    def history(self, prefix: str) -> list[VersionInfo] | None:
        """Returns a cluster set's versions, newest first, or None for any other prefix."""
        return None

    def rollback(self, prefix: str, revision: int, if_revision: int | None) -> int | None:
        """Rolls a cluster set back to a version that is not here whole, or else returns None."""
        return None

    def describing(self, names: Collection[str]) -> AbstractContextManager[list[Version]]:
        """Does as `holding`, but gives the sets that are not here with their meta and no bytes."""
        return NOTHING

    def describing_under(self, prefix: str) -> AbstractContextManager[list[Version]]:
        """Does the same for the set that is the prefix or covers it, and for those under it."""
        return NOTHING

    def wait(self, name: str, after: int, timeout_s: float | None, is_wanted: Wanted) -> int | None:
        """Waits for a name in the cluster, or returns None if the store's own wait will do."""
        return None

    def place_for(self, prefix: str, options: PublishOptions) -> str:
        """Returns the place for a publish with `replicas`, or refuses one that is bound to fail."""
        raise outside_cluster()

    def commit(self, version: Version, options: PublishOptions) -> int:
        """Publishes a version that the caller uses, with `replicas`."""
        raise outside_cluster()

    def options_of(self, prefix: str) -> PublishOptions | None:
        """Returns the options that would publish a cluster set as it is now, or else None."""
        return None

    def has_copies(self) -> bool:
        """Says whether this server holds any of a cluster set."""
        return False

    def spares(self, prefix: str) -> Iterator[Spare]:
        """Yields the spare copies of the sets that a prefix covers, least recently used first."""
        return iter(())

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        """Deletes a cluster set and returns its count of names, or None for any other prefix."""
        return None
