"""Gives back the pages that have stayed empty for a while."""

import math
from collections.abc import Collection

from tensord.errors import InvalidArgument
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.heap import trim_heap
from tensord_server.periodic import Periodic

_ROUNDS = 4  # In one idle time, so a page goes at most a quarter late.
_MAX_PAUSE_S = 60.0


def release_when_idle(allocators: Collection[Allocator], idle_s: float) -> Periodic:
    if not 0 < idle_s < math.inf:
        raise InvalidArgument(f"release_after must be seconds above 0, not {idle_s}")
    for allocator in allocators:
        allocator.last_freed = {}

    def release() -> None:
        if sum(allocator.release_idle(idle_s) for allocator in allocators):
            trim_heap()

    return Periodic("release", release, min(idle_s / _ROUNDS, _MAX_PAUSE_S))
