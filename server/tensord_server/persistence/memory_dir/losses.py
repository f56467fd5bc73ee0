"""What lay on a GPU has gone with its server. A snapshot may have it, as it was then."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from tensord_server.catalog import Contents, Names
from tensord_server.catalog.names import parent, prefixes
from tensord_server.persistence.memory_dir.locations import ELSEWHERE
from tensord_server.persistence.memory_dir.survey import Survey
from tensord_server.persistence.records import Form
from tensord_server.persistence.replay import Row, State
from tensord_server.persistence.snapshots.packs import Extent

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Losses:
    """A set must not mix two versions. So it comes from the snapshot whole, or gets only those
    members from there that have not changed."""

    names: dict[str, int | None] = field(default_factory=dict)  # To the revision it must have.
    sets: set[str] = field(default_factory=set)  # Those of which no tensor is left.
    count: int = 0

    def select(self, saved: State, extents: Sequence[Extent]) -> None:
        """Cuts a snapshot's state down to what can make up for the losses."""

        def is_wanted(name: str, form: Form, slot: int) -> bool:
            if name not in self.names:
                return not self.sets.isdisjoint(prefixes(parent(name)))
            revision = max(form.revision, extents[slot - 1].revision if form.view else 0)
            return self.names[name] in (None, revision)

        saved.rows = [row for row in saved.rows if is_wanted(*row)]
        for prefix in [p for p in saved.sets if self.sets.isdisjoint(prefixes(p))]:
            del saved.sets[prefix], saved.history[prefix]

    def make_up(self, contents: Contents, saved: Contents) -> None:
        """Adds what was selected of a snapshot to the contents."""
        rows = heapq.merge(contents.names.rows(), saved.names.rows(), key=itemgetter(0))
        contents.names = Names.of(rows, contents.names.aliased() | saved.names.aliased())
        contents.sets.update(saved.sets)


def remove_lost(found: Survey) -> Losses:
    """Takes the tensors that ended with the last server out of the survey's state."""
    state, losses = found.state, Losses()
    slots = {slot for slot, one in found.locations.items() if one.lies_on == ELSEWHERE}
    if not slots:
        return losses

    def is_lost(row: Row) -> bool:
        return row[1].view is not None and row[2] in slots

    def sets_over(name: str) -> set[str]:
        return {prefix for prefix in prefixes(parent(name)) if prefix in state.sets}

    lost = list(filter(is_lost, state.rows))
    hit = {prefix for name, _, _ in lost for prefix in sets_over(name)}
    if hit:
        for row in state.rows:
            if row[1].view and not is_lost(row):
                hit -= sets_over(row[0])
    losses.sets, losses.count = hit, len(slots)
    for name, form, slot in lost:
        if hit.isdisjoint(over := sets_over(name)):
            revision = max(form.revision, found.locations[slot].revision)
            losses.names[name] = revision if over else None
    state.rows = [
        r for r in state.rows if not is_lost(r) and hit.isdisjoint(prefixes(parent(r[0])))
    ]
    for prefix in [p for p in state.sets if not hit.isdisjoint(prefixes(p))]:
        del state.sets[prefix]
        state.history.pop(prefix, None)
    for prefix, older in list(state.history.items()):
        state.history[prefix] = [one for one in older if not any(map(is_lost, one[1]))]
    state.staged = {id: x for id, x in state.staged.items() if not any(map(is_lost, x[1]))}
    log.warning("%d tensors lay on places that end with the server, such as GPUs", len(slots))
    return losses
