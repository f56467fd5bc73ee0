"""What a store tells the folder in which it outlives its server, beside its catalog's commits."""

from contextlib import AbstractContextManager, nullcontext

from tensord_server.catalog import Version
from tensord_server.memory.holders import Holder
from tensord_server.memory.pool import Scope
from tensord_server.ops.writes import Prepared


class Durability:
    """This one is for a store with no such folder."""

    def __init__(self) -> None:
        self._staged: list[tuple[Version, bool]] = []

    def take_staged(self) -> list[tuple[Version, bool]]:
        """A cluster's versions that the last server had staged, each with whether it was its own.

        The caller must release their holders.
        """
        staged, self._staged = self._staged, []
        return staged

    def logged(
        self, scope: Scope, holder: Holder, prepared: Prepared
    ) -> AbstractContextManager[None]:
        """A write in place that is committed and carried out in the block survives whole."""
        return nullcontext()

    def stage(self, version: Version, is_own: bool) -> None:
        """Keeps a version that no name has yet. The caller keeps its holders until `unstage`."""

    def unstage(self, id: str) -> None:
        """It passes over an id that is not staged."""

    def note_revision(self) -> None:
        """A snapshot has been captured, and is no newer than the folder."""
