"""The record of a commit, those who hear of it, and all that a catalog knows at one moment."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.names import overlap
from tensord_server.catalog.versions import SetRecord, Version
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope


@dataclass(slots=True)
class Change:
    """The record of one commit. A name that is bound anew is in both `added` and `removed`."""

    names: Sequence[str] = ()  # The single names that it concerns.
    prefixes: Sequence[str] = ()  # Anything at or under these may have changed.
    added: Sequence[Leaf] = ()
    removed: Sequence[Leaf] = ()
    expires: float | None = None  # The deadline of what it binds.
    revision: int = 0
    bound_at: int = 0  # The revision of `added`, if that is a cluster's.
    # Why the names in `removed` have gone, unless `added` has replaced them.
    cleared: str | None = None  # All under this prefix is gone, with the sets there.
    dropped: Sequence[str] = ()
    expired: float | None = None  # All names that were due by then are gone.
    renewed: Sequence[Leaf] = ()  # Their deadlines alone have changed.
    written: Holder | None = None  # Its bytes or its place have changed.
    grown: Collection[Holder] | None = None  # For an append, those that it has lengthened.
    older: Version | None = None  # It joins its set's history.
    retained: Sequence[Leaf] = ()  # What the sets' older versions have gained...
    forgotten: Sequence[Leaf] = ()  # ...and lost.
    sets: Mapping[str, SetRecord | None] | None = None  # None for a prefix: it is no set any more.
    removals: Mapping[str, int] | None = None  # See `Prefixes.removals`. 0: it has none any more.
    spaces: Mapping[str, Policy | None] | None = None

    def concerns(self, prefix: str) -> bool:
        return any(overlap(prefix, other) for other in (*self.names, *self.prefixes))


# It is called in the order of the revisions, inside each commit. So it must be quick, must not
# fail, and may take only a lock under which nobody calls the catalog.
Follower = Callable[[Change], None]


class Recorder(Protocol):
    """Writes each commit down before anybody hears of it. Unlike a follower, it may refuse one."""

    def encode(self, leaves: Sequence[Leaf]) -> Any:
        """Encodes the rows of live holders ahead of their commit, with no lock held."""

    def prepare(self, change: Change, rows: Any, texts: Collection[str]) -> None:
        """Raises OutOfMemory unless it can record the change, with those texts in its sets."""

    def record(self, change: Change) -> None:
        """Records the change that was last prepared. It cannot fail."""

    def detach(self, holder: Holder, copy: Holder) -> None:
        """Records that the older versions get the copy. It may raise OutOfMemory."""

    def logged(self, scope: Scope, holder: Holder, step: Any) -> AbstractContextManager[None]:
        """Makes a write in place that is committed and carried out in the block survive whole."""

    def stage(self, version: Version, is_own: bool) -> None:
        """Keeps a cluster's version that no name has yet. The caller uses it until `unstage`."""

    def unstage(self, id: str) -> None:
        """Forgets such a version, if it is staged."""

    def note_revision(self) -> None:
        """Notes that the records are as new as a snapshot that has just been captured."""


@dataclass(slots=True)
class Contents:
    revision: int = 0
    names: Names = field(default_factory=Names)
    sets: dict[str, SetRecord] = field(default_factory=dict)
    removals: dict[str, int] = field(default_factory=dict)  # See `Prefixes.removals`.
    spaces: dict[str, Policy] = field(default_factory=dict)

    def leaves(self) -> list[Leaf]:
        """Returns those of the names, and of the older versions."""
        older = (version.members for record in self.sets.values() for version in record.older)
        return [leaf for names in (self.names, *older) for leaf in names.leaves]
