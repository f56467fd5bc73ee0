"""What a catalog and its transactions share, beside the names."""

from dataclasses import dataclass, field

from tensord_server.catalog.changes import Change, Follower
from tensord_server.catalog.frozen import Freezer
from tensord_server.catalog.leaves import Leaf
from tensord_server.catalog.lookups import Lookups
from tensord_server.catalog.recorder import Recorder
from tensord_server.memory.pool import Pool


@dataclass(slots=True, eq=False)
class Reader:
    prefix: str
    since: int
    kept: list[Change] = field(default_factory=list)  # Their removed holders live on for it.


class State(Lookups):
    def __init__(self, pool: Pool, max_tensors: int) -> None:
        super().__init__(max_tensors)
        self.recorder: Recorder | None = None
        self._ledger = pool.ledger
        self._heap = pool.heap
        self._name_bytes = self._lent_bytes = 0  # Of the heap: for names, and with the sets.
        self._followers: tuple[Follower, ...] = ()
        self._readers: list[Reader] = []
        self._freezer = Freezer(pool.ledger)

    def _turn_over(self, change: Change) -> list[Leaf]:
        """Takes up the versions that history has gained. Returns what to thaw of those it lost."""
        gained: list[Leaf] = []
        lost: list[Leaf] = []
        thawed: list[Leaf] = []
        for version, sign in self._prefixes.turnover.items():
            if sign:
                version.is_retained = sign > 0
                self._older_names += sign * len(version.names)
                self._name_bytes += sign * version.names.heap_bytes
                (gained if sign > 0 else lost).extend(version.names.leaves)
            if sign > 0:
                self._freezer.use(version)
            elif sign:
                thawed += self._freezer.leave(version)
        self._prefixes.turnover.clear()
        change.retained, change.forgotten = gained, lost
        return thawed

    def _tell(self, change: Change) -> None:
        for follower in self._followers:
            follower(change)

    def _keep(self, change: Change) -> bool:
        """Hands a change's removed holders to a reader that may have seen them, if there is one."""
        for reader in self._readers:
            if reader.since < change.revision and change.concerns(reader.prefix):
                reader.kept.append(change)
                return True
        return False

    def _free(self, leaves: list[Leaf]) -> None:
        leaves.reverse()
        while leaves:  # One at a time, since Python frees all that a leaf has with it.
            holders = leaves.pop().holders
            self._ledger.release([holder for holder in holders if holder is not None])
