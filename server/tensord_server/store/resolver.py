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
    """These are the answers of a server that stands alone. A cluster has its own."""

    def holding(self, names: Collection[str], is_wanted: Wanted) -> AbstractContextManager[object]:
        """In its block, the catalog has the newest version of each set with one of the names."""
        return NOTHING

    def holding_under(self, prefix: str, is_wanted: Wanted) -> AbstractContextManager[object]:
        """The same for each set that covers the prefix, or lies under it."""
        return NOTHING

    def describing(self, names: Collection[str]) -> AbstractContextManager[list[Version]]:
        """As `holding`, but it gives the sets that are not here, with their meta and no bytes."""
        return NOTHING

    def describing_under(self, prefix: str) -> AbstractContextManager[list[Version]]:
        """The same for the set that is the prefix, or covers it."""
        return NOTHING

    def wait(self, name: str, after: int, timeout_s: float | None, is_wanted: Wanted) -> int | None:
        """None if the store's own wait will do."""
        return None

    def place_for(self, prefix: str, options: PublishOptions) -> str:
        """Where a publish with `replicas` would put its tensors, unless it is bound to fail."""
        raise outside_cluster()

    def commit(self, version: Version, options: PublishOptions) -> int:
        """Publishes a version that the caller uses, with `replicas`."""
        raise outside_cluster()

    def options_of(self, prefix: str) -> PublishOptions | None:
        """Those that would publish a cluster set as it is now. None for any other prefix."""
        return None

    def is_surplus(self, prefix: str) -> bool:
        """Whether a cluster set has enough replicas without this server's, as far as it knows."""
        return False

    def drop_surplus(self, prefix: str) -> bool:
        """Gives up that replica, if the set can still spare it. Says whether it has gone."""
        return False

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        """The number of the names deleted, or None if the prefix is no cluster set's."""
        return None
