"""The one way in which room is made, in a place and in a space alike."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensord.errors import OutOfMemory

T = TypeVar("T")

_RETRY_S = 0.01  # A block that becomes movable or evictable signals nothing.


def make_room(
    attempt: Callable[[], T | None],
    rungs: Sequence[Callable[[], object]],
    wait_s: float,
    refusal: Callable[[], OutOfMemory],
    pause: Callable[[float], object] = time.sleep,
) -> T:
    """Repeats an attempt until it gives a result.

    After each failure it takes the first rung that frees something, so list the cheapest first.
    When none does, it waits for others to free memory, and after `wait_s` it raises the refusal.
    """
    deadline = None
    while (result := attempt()) is None:
        if not any(rung() for rung in rungs):
            deadline = deadline or time.monotonic() + wait_s  # The first round may have taken long.
            if time.monotonic() >= deadline:
                raise refusal()
            pause(_RETRY_S)
    return result
