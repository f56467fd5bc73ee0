"""The values that a local client has just fetched, served again with no round trip while unchanged.

It keeps small values, up to a bound, and gives out copies: NumPy's `ufunc.at` and torch write even
to an array that is read-only. A large one it knows only for as long as the user has an array on it,
so it never holds a pin of its own.
"""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensord import stamps
from tensord.dtypes import Array
from tensord.frames import Connection
from tensord.mapping import map_file

MAX_NAMES = 256  # With values of under 64 KiB, at most 16 MiB.


class Recent:
    def __init__(self, descriptor: int, anchor: Connection) -> None:
        nbytes = os.fstat(descriptor).st_size
        self._table = map_file(descriptor, 0, nbytes, "read").bytes_at(0, nbytes).data.cast("Q")
        self._anchor = anchor
        self._values: dict[str, tuple[int, Callable[[], Array | None]]] = {}

    def stamp(self, name: str) -> int:
        """It rises with every change to the name. Read it before the fetch that it vouches for."""
        return self._table[stamps.WRITES] + self._table[stamps.slot_of(name)]

    def gpu_releases(self) -> int | None:
        """It changes before the server gives back a page of a GPU. None if it does not say."""
        return self._table[stamps.GPU_RELEASES] if len(self._table) > stamps.GPU_RELEASES else None

    def get(self, name: str, stamp: int) -> Array | None:
        known = self._values.get(name)
        if known is None or known[0] != stamp or (array := known[1]()) is None:
            return None
        # A dead server's stamps stand still, whatever its successor is fed.
        return array.view() if self._anchor.is_open() else None

    def keep(self, name: str, stamp: int, array: Array, *, pinned: bool) -> Array:
        """Returns the user's array, whose shape they may set without harm to this one."""
        self._values[name] = stamp, weakref.ref(array) if pinned else partial(_copy, array.copy())
        while len(self._values) > MAX_NAMES:
            with suppress(KeyError, RuntimeError):  # Another thread is doing the same.
                del self._values[next(iter(self._values))]
        return array.view()


def _copy(array: Array) -> Array:
    copy = array.copy()
    copy.setflags(write=False)
    return copy
