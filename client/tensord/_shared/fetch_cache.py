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

from tensord._common import revision_table
from tensord._common.dtypes import Array
from tensord._common.frames import Connection
from tensord._common.mapping import map_file
from tensord._shared.tally import Tally, latest_last
from tensord.v1.local_pb2 import LocalRequest

MAX_NAMES = 256  # With values of under 64 KiB, at most 16 MiB.


class FetchCache:
    def __init__(self, descriptor: int, connection: Connection) -> None:
        nbytes = os.fstat(descriptor).st_size
        self._table = map_file(descriptor, 0, nbytes, "read").bytes_at(0, nbytes).data.cast("Q")
        self._connection = connection
        self._reads = Tally[str]()
        self._values: dict[str, tuple[int, Callable[[], Array | None]]] = {}

    def report(self, request: LocalRequest) -> bool:
        """Adds the reads since the last report to a request. Says whether there were any."""
        if reads := self._reads.drain():
            request.reads += len(reads)
            request.read_names.extend(latest_last(reads))
        return bool(reads)

    def revision(self, name: str) -> int:
        """It rises with every change to the name. Read it before the fetch that it vouches for."""
        return self._table[revision_table.WRITES] + self._table[revision_table.slot_of(name)]

    def gpu_releases(self) -> int | None:
        """It changes before the server gives back a page of a GPU. None if it does not say."""
        return (
            self._table[revision_table.GPU_RELEASES]
            if len(self._table) > revision_table.GPU_RELEASES
            else None
        )

    def get(self, name: str, revision: int) -> Array | None:
        known = self._values.get(name)
        if known is None or known[0] != revision or (array := known[1]()) is None:
            return None
        # A dead server's revisions stand still, whatever its successor is fed.
        if not self._connection.is_open():
            return None
        self._reads.append(name)
        return array if array.base is None else array.view()  # A copy is the user's own already.

    def keep(self, name: str, revision: int, array: Array, *, pinned: bool) -> Array:
        """Returns the user's array, whose shape they may set without harm to this one."""
        self._values[name] = (
            revision,
            weakref.ref(array) if pinned else partial(_copy, array.copy()),
        )
        while len(self._values) > MAX_NAMES:
            with suppress(KeyError, RuntimeError):  # Another thread is doing the same.
                del self._values[next(iter(self._values))]
        return array.view()


def _copy(array: Array) -> Array:
    copy = array.copy()
    copy.setflags(write=False)
    return copy
