"""A dict by holder that may have a million items, and still never holds the GIL for long.

One dict of that size stalls every thread when it grows, when it is freed, and whenever the cycle
collector visits it. This one is many small ones, of which the collector sees none.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

from tensord_server.memory.holders import Holder
from tensord_server.untracked import untrack

T = TypeVar("T")

_SHARD_BITS = 18  # Holders that lie within 256 KiB of the heap share a dict.
_EMPTY: dict[int, Any] = {}


class HolderMap(MutableMapping[Holder, T]):
    """A dict by holder, whose values must be in no cycle. Neighbours are iterated together."""

    def __init__(self) -> None:
        # Python does not track a dict of integers and untracked tuples.
        self._shards: dict[int, dict[int, tuple[Holder, T]]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Holder]:
        return (holder for holder, _ in self.items())

    def __contains__(self, holder: object) -> bool:
        return id(holder) in self._shards.get(id(holder) >> _SHARD_BITS, _EMPTY)

    def __getitem__(self, holder: Holder) -> T:
        return self._shards[id(holder) >> _SHARD_BITS][id(holder)][1]

    def __setitem__(self, holder: Holder, value: T) -> None:
        shard = self._shards.setdefault((key := id(holder)) >> _SHARD_BITS, {})
        untrack(item := (holder, value))
        self._count += key not in shard
        shard[key] = item

    def __delitem__(self, holder: Holder) -> None:
        del self._shards[id(holder) >> _SHARD_BITS][id(holder)]
        self._count -= 1

    def __del__(self) -> None:
        while self._shards:  # Between two turns other threads may run.
            self._shards.popitem()

    def get(self, holder: Holder, default: Any = None) -> Any:
        item = self._shards.get(id(holder) >> _SHARD_BITS, _EMPTY).get(id(holder))
        return default if item is None else item[1]

    def items(self) -> Iterator[tuple[Holder, T]]:  # type: ignore[override]
        return (item for shard in self._shards.values() for item in shard.values())

    def values(self) -> Iterator[T]:  # type: ignore[override]
        return (value for _, value in self.items())
