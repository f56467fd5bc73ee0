"""Copies tensors from a GPU straight into the server's pages, which it registers with CUDA.

They are registered only for the call. Afterwards the server may replace a page, and a registration
that lived on would send the next copy to the old one.
"""

import itertools
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tensord._common.cuda import Driver

_CHUNK_BYTES = 32 << 20  # The next is registered while the GPU fills one.

_lock = threading.Lock()  # Two calls' targets may share a page, which only one can register.


class Copy(NamedTuple):
    host: int
    source: int
    nbytes: int


def download_all(ordinal: int, copies: Sequence[Copy]) -> None:
    """Makes the copies, whose sources no queued work writes. None is under way when it ends."""
    gpu = Driver().gpu(ordinal)
    with _lock, ExitStack() as registrations:
        registrations.callback(gpu.close)
        with gpu.stream() as stream:
            for start, end, some in _runs(copies):
                gpu.register(start, end - start)
                registrations.callback(gpu.unregister, start)
                for copy in some:
                    gpu.download(*copy, stream)


def _runs(copies: Sequence[Copy]) -> Iterator[tuple[int, int, list[Copy]]]:
    """Yields runs of pages that lie in one chunk, each with its copies, cut to fit."""
    start, end, some = 0, 0, list[Copy]()
    for host, source, nbytes in sorted(copies):
        cuts = range(host - host % _CHUNK_BYTES + _CHUNK_BYTES, host + nbytes, _CHUNK_BYTES)
        for low, high in itertools.pairwise([host, *cuts, host + nbytes]):
            page = low - low % mmap.PAGESIZE
            if page > end or page // _CHUNK_BYTES != start // _CHUNK_BYTES:
                if some:
                    yield start, end, some
                start, some = page, []
            end = high + -high % mmap.PAGESIZE
            some.append(Copy(low, source + low - host, high - low))
    if some:
        yield start, end, some
