"""The deltas of each copy's recent versions. They are small, so they outlive those versions.

A server that has fallen behind gets them all, and applies them in turn.
"""

import math
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from tensord_server.cluster.orders import Order, Series
from tensord_server.cluster.view import View
from tensord_server.sets.deltas import delta_of_box
from tensord_server.sets.digests import box_name
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.deltas import MAX_SIZE, Deltas, Frames
from tensord_server.tensors.tensor import Tensor

STEPS = 8  # So many are kept of each copy, or the set's `keep` if that is more.
# While a server elsewhere is still pulling an old version whole, and a little longer, more are.
_MOST_STEPS, _AFTER_CLOSE_S = 256, 10.0


class Step(NamedTuple):
    base: str  # The `content` that its deltas start from.
    deltas: Deltas


class DeltaLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: dict[Series, dict[str, Step]] = {}  # By `content`, the oldest first.
        self._open_at: dict[str, float] = {}  # By prefix, when it last had an old version open.

    def add(self, order: Order, base: str, deltas: Deltas) -> None:
        """Keeps the deltas that lead to a copy which is here."""
        if deltas or deltas.unchanged:
            with self._lock:
                steps = self._steps.setdefault(order.series, {})
                steps.pop(order.record.content, None)
                steps[order.record.content] = Step(base, deltas)

    def remove(self, order: Order) -> None:
        """Forgets the step to a version that was not published."""
        with self._lock:
            self._steps.get(order.series, {}).pop(order.record.content, None)

    def way(self, series: Series, base: str, content: str) -> list[Deltas]:
        """Returns the steps from one version to another in their order, or none."""
        with self._lock:
            steps, found = self._steps.get(series, {}), list[Deltas]()
            while content != base and content in steps and len(found) < len(steps):
                content, deltas = steps[content]
                found.insert(0, deltas)
        return found if content == base else []

    def settle(self, view: View, held: Collection[Series]) -> None:
        """Drops the oldest steps, and those of copies that have gone."""
        now = time.monotonic()
        with self._lock:
            self._open_at = {p: at for p, at in self._open_at.items() if now < at + _AFTER_CLOSE_S}
            self._open_at |= dict.fromkeys(view.opened, now)
            for series, steps in list(self._steps.items()):
                keep = newest.keep if (newest := view.sets.get(series.prefix)) else 1
                most = min(max(STEPS, keep), _MOST_STEPS) if series in held else 0
                if newest and series.prefix in self._open_at:  # The copy may be being patched.
                    most = _MOST_STEPS
                while len(steps) > most:
                    steps.pop(next(iter(steps))).deltas.drop()
                if not steps:
                    del self._steps[series]


def along(way: list[Deltas], key: str, member: Tensor, box: Box) -> Frames:
    """Returns the deltas of a box of a member for all steps. With one missing, there are none."""
    name, found = box_name(key, member.shape, box), list[bytes]()
    for deltas in way:
        if key not in deltas.unchanged and name not in deltas.unchanged:
            if not (frames := delta_of_box(deltas, key, member, box)):
                return ()
            found += frames
    nbytes = math.prod(box.shape) * member.dtype.itemsize
    return found if sum(map(len, found)) <= MAX_SIZE * nbytes else ()
