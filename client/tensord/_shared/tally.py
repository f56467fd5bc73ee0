"""The reads that a client has made with no round trip, until the server is told of them."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


class Tally(list[T]):
    """Any thread may append to it."""

    def __init__(self) -> None:
        self._draining = threading.Lock()

    def drain(self) -> list[T]:
        if not self:
            return []
        with self._draining:
            taken = self[:]
            del self[: len(taken)]
        return taken


def latest_last(reads: Sequence[T]) -> Iterable[T]:
    """Each once, in the order of their last reads."""
    return reversed(dict.fromkeys(reversed(reads)))
