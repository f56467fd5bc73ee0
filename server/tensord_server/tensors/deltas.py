"""The deltas that turn one version's tensors into another's: making, keeping and applying them.

They only save time, so they lie in a cache. Whoever finds none takes the whole tensor.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from tensord._common import deltas as codec
from tensord._common.dtypes import Array
from tensord._common.parallel import run_all, threads_for_coding
from tensord_server.memory.blocks import Block
from tensord_server.memory.pool import Pool
from tensord_server.tensors.box_deltas import patch_strided
from tensord_server.tensors.tensor import Tensor

K = TypeVar("K")

MIN_BYTES = 16 << 10  # A smaller tensor crosses even 1 Gbit/s faster than it is encoded.
MAX_SIZE = 1 / 2  # Of a delta, beside its tensor.

_MAX_CHANGED = 1 / 3  # Of the elements in the sample.
_SAMPLE_RUNS, _RUN_BYTES = 8, 1024
_BATCH_BYTES = 8 << 20  # Of the windows in one call to the codec.
_OVERHEAD_BYTES = 200  # Of a frame on the heap.

Frames = Sequence[Any]  # Buffers, which end to end are one delta, or several to apply in turn.


@dataclass(frozen=True, slots=True)
class Pair:
    """A dense tensor's bytes in two versions. The caller keeps both blocks as they are."""

    old: Block
    new: Block
    nbytes: int
    width: int

    def window(self, start: int, length: int) -> tuple[Array, Array]:
        old, new = self.old, self.new
        return (
            old.backing.window(old.offset + start, length),
            new.backing.window(new.offset + start, length),
        )

    def is_worth_a_delta(self) -> bool:
        old, new = (self._sample(block).view(f"u{self.width}") for block in (self.old, self.new))
        return bool(np.count_nonzero(old != new) <= _MAX_CHANGED * old.size)

    def _sample(self, block: Block) -> Array:
        backing, stride = block.backing, self.nbytes // _SAMPLE_RUNS // _RUN_BYTES * _RUN_BYTES
        if backing.device is None:
            runs = backing.view(block.offset, _SAMPLE_RUNS * stride).reshape(_SAMPLE_RUNS, stride)
            return runs[:, :_RUN_BYTES]
        starts = range(block.offset, block.offset + _SAMPLE_RUNS * stride, stride)
        return np.concatenate([backing.window(start, _RUN_BYTES) for start in starts])


def can_be_base(old: Tensor, new: Tensor) -> bool:
    return (
        new.nbytes >= MIN_BYTES
        and (old.dtype, old.shape) == (new.dtype, new.shape)
        and not old.dtype.is_string
        and old.is_whole
    )


def pair_of(old: Tensor, new: Block) -> Pair:
    """Pairs a claimed tensor with the block of one that it `can_be_base` of."""
    return Pair(old.holder.block, new, old.nbytes, codec.width_of(old.dtype))


@dataclass(slots=True)
class _Window(Generic[K]):
    key: K
    number: int
    start: int
    length: int


def _batches(windows: Iterable[_Window[K]]) -> Iterator[list[_Window[K]]]:
    batch, nbytes = list[_Window[K]](), 0
    for window in windows:
        batch.append(window)
        if (nbytes := nbytes + window.length) >= _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


@dataclass(slots=True)
class _Progress:
    frames: list[bytes]
    missing: int
    nbytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Deltas:
    """The deltas from one version to another, by key. Some may still be in the making."""

    def __init__(self, pool: Pool, revision: int = 0) -> None:
        # For a client: the version that they lead to, and the digest of each key that was tried.
        self.revision = revision
        self.digests: dict[str, bytes] = {}
        self.making = threading.Lock()
        self.unchanged: set[str] = set()  # For a peer: those that need no delta.
        self._cache = pool.heap.caches.new()
        self._changed = threading.Condition()
        self._pending: dict[str, _Progress] = {}

    def __bool__(self) -> bool:
        return bool(self._pending or len(self._cache))

    def is_pending(self, key: str) -> bool:
        return key in self._pending

    def get(self, key: str) -> Frames | None:
        """Returns a delta, after a wait if it is being made."""
        with self._changed:
            self._changed.wait_for(lambda: key not in self._pending)
        frames: Frames | None = self._cache.get(key)
        return frames

    def put(self, key: str, frames: Frames) -> bool:
        """Keeps a delta. Returns False if there is no room."""
        return self._cache.put(key, frames, sum(len(one) + _OVERHEAD_BYTES for one in frames))

    def remove(self, key: str) -> None:
        self._cache.remove(key)

    def drop(self) -> None:
        """Drops all deltas, and ends their making."""
        self._cache.drop()

    def plan(self, pairs: Mapping[str, Pair]) -> Callable[[], None]:
        """Has `get` wait for the pairs' deltas. The function that it returns must be called."""
        for key, pair in pairs.items():
            count = -(-pair.nbytes // codec.WINDOW_BYTES)
            self._pending[key] = _Progress([b""] * count, count)

        def make() -> None:
            try:
                chosen = {key: pair for key, pair in pairs.items() if pair.is_worth_a_delta()}
                self._settle(pairs.keys() - chosen.keys())
                windows = (
                    _Window(key, number, *window)
                    for key, pair in chosen.items()
                    for number, window in enumerate(codec.windows(pair.nbytes))
                )
                jobs = [partial(self._encode, chosen, batch) for batch in _batches(windows)]
                run_all(jobs, threads_for_coding(sum(pair.nbytes for pair in chosen.values())))
            finally:
                self._settle(pairs)

        return make

    def _encode(self, pairs: Mapping[str, Pair], batch: Sequence[_Window[str]]) -> None:
        if self._cache.is_dropped:
            return
        batch = [one for one in batch if one.key in self._pending]
        given = [(*pairs[x.key].window(x.start, x.length), pairs[x.key].width) for x in batch]
        for one, frame in zip(batch, codec.encode_all(given), strict=True):
            self._add_frame(one.key, pairs[one.key], one.number, frame)

    def _add_frame(self, key: str, pair: Pair, number: int, frame: bytes) -> None:
        if (progress := self._pending.get(key)) is None:
            return
        with progress.lock:
            if key not in self._pending:
                return
            progress.frames[number] = frame
            progress.missing -= 1
            progress.nbytes += len(frame)
            # It counts against the capacity as it grows.
            nbytes = progress.nbytes + _OVERHEAD_BYTES * len(progress.frames)
            is_small = progress.nbytes <= MAX_SIZE * pair.nbytes
            if not (
                is_small and self._cache.put(key, progress.frames, nbytes) and progress.missing
            ):
                self._settle([key], is_whole=is_small)

    def _settle(self, keys: Iterable[str], *, is_whole: bool = False) -> None:
        with self._changed:
            for key in keys:
                if key in self._pending and not is_whole:
                    self._cache.remove(key)
                self._pending.pop(key, None)
            self._changed.notify_all()


def can_patch(new: Tensor) -> bool:
    """Says whether `patch_all` can fill this box of a tensor."""
    is_reachable = new.is_row_major or new.holder.block.backing.device is None
    return is_reachable and not new.dtype.is_string


def patch_all(patches: Mapping[K, tuple[Tensor, Tensor, Array]]) -> set[K]:
    """Fills each new box from the same of an old tensor and deltas. Returns the malformed ones."""
    bad, chains, jobs = set[K](), dict[K, list[list[Array]]](), list[Callable[[], None]]()

    def patch_box(key: K) -> None:
        try:
            patch_strided(*patches[key])
        except codec.BadDelta:
            bad.add(key)

    def patch_windows(batch: Sequence[_Window[K]]) -> None:
        with ExitStack() as stack:
            turns = defaultdict[int, list[tuple[K, tuple[Array, Array, Array, int]]]](list)
            for one in batch:
                old, new, _ = patches[one.key]
                source, target = old.holder.block, new.holder.block
                start, width = new.geometry.offset + one.start, codec.width_of(new.dtype)
                before = source.backing.window(source.offset + start, one.length)
                window = stack.enter_context(
                    target.backing.new_window(target.offset + start, one.length)
                )
                for turn, frames in enumerate(chains[one.key]):
                    turns[turn].append((one.key, (frames[one.number], before, window, width)))
                    before = window
            for some in turns.values():
                bad.update(some[at][0] for at in codec.decode_all([given for _, given in some]))

    for key, (_, new, delta) in patches.items():
        if not new.is_row_major:
            jobs.append(partial(patch_box, key))
            continue
        try:
            chains[key] = codec.chain(delta, new.nbytes)
        except codec.BadDelta:
            bad.add(key)
    windows = (
        _Window(key, number, *window)
        for key in chains
        for number, window in enumerate(codec.windows(patches[key][1].nbytes))
    )
    jobs += (partial(patch_windows, batch) for batch in _batches(windows))
    run_all(jobs, threads_for_coding(sum(new.nbytes for _, new, _ in patches.values())))
    return bad
