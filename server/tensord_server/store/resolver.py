"""What a store asks about names that may lie on other servers."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tensord.errors import Unavailable
from tensord_server.catalog import Version
from tensord_server.defaults import NO_CLUSTER

Wanted = Callable[[], bool]  # Whether the caller still waits.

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


class NoReplica(Unavailable):
    """No server can send a cluster set's newest version."""


def outside_cluster() -> Unavailable:
    return Unavailable(f"{NO_CLUSTER}; start it with --etcd URL")


class Resolver:
    """The answers of a server that stands alone. A cluster has a subclass."""

    def holding(self, names: Collection[str], is_wanted: Wanted) -> AbstractContextManager[object]:
        """Keeps the newest version of each set with one of the names bound, for the block."""
        return NOTHING

    def holding_under(self, prefix: str, is_wanted: Wanted) -> AbstractContextManager[object]:
        """Does the same for each set that covers the prefix, or lies under it."""
        return NOTHING

    def describing(self, names: Collection[str]) -> AbstractContextManager[list[Version]]:
        """Does as `holding`, but gives the sets that are not here with their meta and no bytes."""
        return NOTHING

    def describing_under(self, prefix: str) -> AbstractContextManager[list[Version]]:
        """Does the same for the set that is the prefix, or covers it."""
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

    def is_surplus(self, prefix: str) -> bool:
        """Says whether a cluster set seems to have enough replicas without this server's."""
        return False

    def drop_surplus(self, prefix: str) -> bool:
        """Gives up that replica, if the set can still spare it. Says whether it has gone."""
        return False

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        """Deletes a cluster set and returns its count of names, or None for any other prefix."""
        return None
