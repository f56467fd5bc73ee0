"""Upkeep that nobody asks for: it gives back idle pages, and packs fragmented ones."""

import math
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from tensord.errors import InvalidArgument
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.heap import trim_heap
from tensord_server.memory.place import Place
from tensord_server.periodic import Periodic

_ROUNDS = 4  # In one idle time, so a page goes at most a quarter late.
_MAX_PAUSE_S = 60.0
_TOLERATED = 1.03  # What Compact promises.
_REST = 9  # After each move, so many times as long as that took.
_MAX_REST_S = 0.05  # A request that needs to compact waits for a rest to end.


def release_when_idle(allocators: Collection[Allocator], idle_s: float) -> Periodic:
    if not 0 < idle_s < math.inf:
        raise InvalidArgument(f"release_after must be seconds above 0, not {idle_s}")
    for allocator in allocators:
        allocator.last_freed = {}

    def release() -> None:
        if sum(allocator.release_idle(idle_s) for allocator in allocators):
            trim_heap()

    return Periodic("release", release, min(idle_s / _ROUNDS, _MAX_PAUSE_S))


class _GiveWay(Exception):
    """A request needs to compact, or the server is stopping."""


class Compactor:
    """Compacts a place once it has been fragmented for a while, with a rest after each move."""

    def __init__(self, places: Collection[Place], after_s: float) -> None:
        if not 0 < after_s < math.inf:
            raise InvalidArgument(f"compact_after must be seconds above 0, not {after_s}")
        self._after_s = after_s
        self._due = dict.fromkeys(places, math.inf)
        self._stopping = threading.Event()
        self._timer = Periodic("compaction", self._look, min(after_s / _ROUNDS, _MAX_PAUSE_S))

    def stop(self) -> None:
        self._stopping.set()
        self._timer.stop()

    def _look(self) -> None:
        for place, due in self._due.items():
            allocator, now = place.allocator, time.monotonic()
            usage = allocator.usage()
            in_use = usage.reserved_bytes - usage.releasable_bytes
            if in_use <= _TOLERATED * usage.allocated_bytes + 2 * allocator.page_bytes:
                self._due[place] = math.inf
            elif now < due:
                self._due[place] = now + self._after_s if due == math.inf else due
            else:  # Pins may leave it fragmented, and the planning is not to be done all the time.
                busy_s = self._compact(place)
                self._due[place] = time.monotonic() + max(self._after_s, _REST * busy_s)

    def _compact(self, place: Place) -> float:
        """Returns the seconds of its longest step."""
        longest_s, resumed = 0.0, time.monotonic()

        def rest() -> None:
            nonlocal longest_s, resumed
            longest_s = max(longest_s, worked_s := time.monotonic() - resumed)
            if self._stopping.wait(min(_REST * worked_s, _MAX_REST_S)) or place.is_compact_awaited:
                raise _GiveWay
            resumed = time.monotonic()

        with suppress(_GiveWay):
            place.compact(checkpoint=rest, slack=0.5)  # So that it is not due again at once.
        return max(longest_s, time.monotonic() - resumed)
