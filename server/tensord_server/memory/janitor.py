"""Gives back the pages that have stayed empty for a while."""

import math
import threading
from collections.abc import Collection

from tensord.errors import InvalidArgument
from tensord_server.memory.allocator import Allocator

_ROUNDS = 4  # In one idle time, so a page goes at most a quarter late.
_MAX_PAUSE_S = 60.0


class Janitor:
    def __init__(self, allocators: Collection[Allocator], idle_s: float) -> None:
        if not 0 < idle_s < math.inf:
            raise InvalidArgument(f"release_after must be seconds above 0, not {idle_s}")
        self._allocators = allocators
        self._idle_s = idle_s
        self._stopped = threading.Event()
        for allocator in allocators:
            allocator.last_freed = {}
        self._thread = threading.Thread(target=self._run, name="tensord-release", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(min(self._idle_s / _ROUNDS, _MAX_PAUSE_S)):
            for allocator in self._allocators:
                allocator.release_idle(self._idle_s)
