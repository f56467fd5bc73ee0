"""Heap memory that counts against a place's capacity, and that gives way to any request."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from tensord_server.memory.allocator import Allocator


class Cache:
    """Values on the heap, until the cache dies or is dropped. No block moves to make room."""

    def __init__(self, allocator: Allocator) -> None:
        self.is_dropped = False
        self._allocator = allocator
        self._lock = threading.Lock()
        self._values: dict[Hashable, tuple[Any, int]] = {}

    def __del__(self) -> None:
        self._allocator.repay(sum(nbytes for _, nbytes in self._values.values()))

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable) -> Any:
        return self._values.get(key, (None,))[0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> bool:
        """Keeps a value. Returns False if there is no room."""
        allocator = self._allocator
        self.remove(key)
        while not allocator.lend(nbytes):
            if not allocator.release(allocator.loan_shortfall(nbytes)):
                return False
        with self._lock:
            if not self.is_dropped:
                allocator.repay(self._values.get(key, (None, 0))[1])  # Another thread's.
                self._values[key] = value, nbytes
                return True
        allocator.repay(nbytes)
        return False

    def remove(self, key: Hashable) -> None:
        with self._lock:
            if key in self._values:
                self._allocator.repay(self._values.pop(key)[1])

    def drop(self) -> bool:
        """Empties it for good. Returns whether it had anything."""
        with self._lock:
            values, self._values, self.is_dropped = self._values, {}, True
        self._allocator.repay(sum(nbytes for _, nbytes in values.values()))
        return bool(values)


class Caches:
    """The caches of one place."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()
        self._caches = weakref.WeakSet[Cache]()

    def new(self) -> Cache:
        with self._lock:
            self._caches.add(cache := Cache(self._allocator))
        return cache

    def drop_one(self) -> bool:
        """Empties one cache. Returns False if all are empty."""
        with self._lock:
            caches = list(self._caches)
        return any(cache.drop() for cache in caches if len(cache))
