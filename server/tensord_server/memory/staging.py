"""Pinned host buffers, through which bytes cross to and from a GPU.

A transfer has two, so that the GPU copies one while the host fills or empties the other.
"""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from tensord._common.cuda import Gpu
from tensord._common.dtypes import Array
from tensord_server.memory.views import STAGE_BYTES

_MAX_IDLE_PAIRS = 4

Pair: TypeAlias = tuple[Array, Array]


class Staging:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._idle: list[Pair] = []
        self._registered: set[int] = set()

    @contextmanager
    def pair(self) -> Iterator[Pair]:
        """The GPU has finished with the buffers, and with all else, once the block ends."""
        with self._lock:
            pair = self._idle.pop() if self._idle else self._make()
        try:
            yield pair
        finally:
            address = pair[0].ctypes.data
            if address in self._registered:  # An abandoned transfer may outlive `close`.
                self._gpu.synchronize()
                with self._lock:
                    if len(self._idle) < _MAX_IDLE_PAIRS:
                        self._idle.append(pair)
                    else:
                        self._registered.remove(address)
                        self._gpu.unregister(address)

    def inlets(self, address: int, nbytes: int) -> Iterator[Array]:
        """Buffers to fill in turn. Each leaves for the GPU when the next is asked for."""
        with self.pair() as pair:
            for turn, start in enumerate(range(0, nbytes, STAGE_BYTES)):
                buffer = pair[turn % 2][: nbytes - start]
                yield buffer
                if turn:
                    self._gpu.synchronize()  # The other buffer is free again.
                self._gpu.upload(address + start, buffer.ctypes.data, len(buffer))

    def outlets(self, address: int, nbytes: int) -> Iterator[Array]:
        """The bytes in pieces. While the caller has one, the next is on its way."""
        with self.pair() as pair:
            arrived = None
            for turn, start in enumerate(range(0, nbytes, STAGE_BYTES)):
                buffer = pair[turn % 2][: nbytes - start]
                self._gpu.download(buffer.ctypes.data, address + start, len(buffer))
                if arrived is not None:
                    yield arrived
                self._gpu.synchronize()
                arrived = buffer
            if arrived is not None:
                yield arrived

    def close(self) -> None:
        with self._lock:
            while self._registered:
                self._gpu.unregister(self._registered.pop())
            self._idle.clear()

    def _make(self) -> Pair:
        memory = np.frombuffer(mmap.mmap(-1, 2 * STAGE_BYTES), np.uint8)
        self._gpu.register(memory.ctypes.data, len(memory))
        self._registered.add(memory.ctypes.data)
        return memory[:STAGE_BYTES], memory[STAGE_BYTES:]
