"""What writes a catalog's commits down before anybody hears of them.

A follower cannot refuse a commit. So a recorder is asked beforehand, while one can still fail.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensord_server.catalog.entries import SetRecord
from tensord_server.catalog.frozen import Frozen
from tensord_server.catalog.leaves import Leaf
from tensord_server.memory.accounts import Policy
from tensord_server.memory.holders import Holder


@dataclass(slots=True)
class Commit:
    """All that one commit has changed, in the order in which to do it again."""

    revision: int = 0
    cleared: str | None = None  # All under this prefix is gone, with the sets and removals there.
    dropped: list[str] = field(default_factory=list)
    expired: float | None = None  # All names that were due by then are gone.
    rows: str = ""  # Those that it binds, as `Recorder.encode` gave them.
    bound_at: int = 0  # Their revision.
    retained: tuple[Frozen, str] | None = None  # A set's newest older version, with its rows.
    # Each with the revisions of its older versions. None: it is no set any more.
    sets: Mapping[str, tuple[SetRecord, list[int]] | None] = field(default_factory=dict)
    removals: Mapping[str, int] = field(default_factory=dict)  # 0: it has none any more.
    grown: Sequence[Holder] = ()
    lods_kept: Sequence[str] = ()  # The names whose rows have only the offsets that are added.
    spaces: Mapping[str, Policy | None] | None = None  # None for a prefix: it is no space any more.


class Recorder(Protocol):
    def encode(self, leaves: Sequence[Leaf]) -> str:
        """It takes no lock of the catalog's, and may raise OutOfMemory. The holders are alive."""

    def make_room(self, commit: Commit, texts: Collection[str], *, grows: bool) -> None:
        """Raises OutOfMemory unless the commit can be recorded, with those texts in it too."""

    def record(self, commit: Commit) -> None:
        """It cannot fail."""

    def detach(self, holder: Holder, copy: Holder) -> None:
        """The older versions are about to get the copy. It may raise OutOfMemory."""

    def written(self, holder: Holder) -> None:
        """The holder has a new revision. It cannot fail."""
