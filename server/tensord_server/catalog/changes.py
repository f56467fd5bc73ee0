"""What a catalog tells its followers, and all that it knows at one moment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensord_server.catalog.entries import SetRecord
from tensord_server.catalog.frozen import Retained
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.names import overlap
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder


@dataclass(slots=True)
class Change:
    """The record of one commit. A name that was bound anew is in both `added` and `removed`."""

    revision: int
    names: Sequence[str] = ()  # The single names that it concerns.
    prefixes: Sequence[str] = ()  # Anything at or under these may have changed.
    added: Sequence[Leaf] = ()
    removed: Sequence[Leaf] = ()
    written: Holder | None = None  # Its bytes or its place have changed.
    expires: float | None = None  # The deadline of what it binds.
    retained: Sequence[Leaf] = ()  # What the sets' older versions have gained...
    forgotten: Sequence[Leaf] = ()  # ...and lost.
    renewed: Sequence[Leaf] = ()  # Their deadlines alone have changed.

    def concerns(self, prefix: str) -> bool:
        return any(overlap(prefix, other) for other in (*self.names, *self.prefixes))


# It is called in the order of the revisions, inside each commit. So it must be quick, must not
# fail, and may take only a lock under which nobody calls the catalog.
Follower = Callable[[Change], None]


@dataclass(slots=True)
class Contents:
    revision: int = 0
    names: Names = field(default_factory=Names)
    sets: dict[str, SetRecord] = field(default_factory=dict)
    removals: dict[str, int] = field(default_factory=dict)  # See `Prefixes.removals`.
    history: dict[str, list[Retained]] = field(default_factory=dict)  # By prefix, newest first.
    spaces: dict[str, Policy] = field(default_factory=dict)

    def leaves(self) -> list[Leaf]:
        """Those of the names, and of the older versions."""
        older = (version.names for versions in self.history.values() for version in versions)
        return [leaf for names in (self.names, *older) for leaf in names.leaves]
