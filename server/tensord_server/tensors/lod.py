"""LoD: levels of offsets that cut a dense tensor's rows into sequences, outermost level first."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensord._common.dtypes import Array, DType, Shape
from tensord.errors import InvalidArgument
from tensord.limits import check_lod_size
from tensord_server.memory.pool import Pool

Lod: TypeAlias = tuple[Array, ...]  # Never written to once made.
_LEVEL_BYTES = 128  # An array's own.
_lengthening = threading.Lock()


def check_lod(
    levels: Sequence[Sequence[int] | Array], dtype: DType, shape: Shape, *, is_part: bool = False
) -> Lod:
    """A part, which is to be joined to another LoD, may have levels with no sequence."""
    if not levels:
        return ()
    if dtype.is_string:
        raise InvalidArgument(f"only a dense tensor can have a LoD, not a {dtype} one")
    if not shape:
        raise InvalidArgument("a scalar has no rows, so it cannot have a LoD")
    check_lod_size(len(levels), sum(len(level) for level in levels))
    lod = tuple(np.fromiter(level, np.int64, len(level)) for level in levels)
    ends = [*(len(level) - 1 for level in lod[1:]), shape[0]]
    for number, (level, end) in enumerate(zip(lod, ends, strict=True)):
        if len(level) < 2 - is_part:
            problem = "has fewer than two offsets"
        elif level[0] != 0:
            problem = f"starts at {level[0]}, not at 0"
        elif len(falls := np.flatnonzero(level[1:] < level[:-1])):
            problem = f"falls from {level[falls[0]]} to {level[falls[0] + 1]}"
        elif level[-1] != end:
            what = "rows" if number == len(lod) - 1 else "sequences in the next level"
            problem = f"ends at {level[-1]}, but there are {end} {what}"
        else:
            continue
        raise InvalidArgument(f"LoD level {number} {problem}")
    return lod


def charged(pool: Pool, lod: Lod, name: str | None = None, *, force: bool = False) -> Lod:
    """Counts a new LoD against the capacity and the name's space, while any tensor has it."""
    if lod:
        pool.charge(
            lod[0], sum(level.nbytes + _LEVEL_BYTES for level in lod), force=force, name=name
        )
    return lod


def joined(lods: Sequence[Lod], announce: Callable[[int], None]) -> Lod:
    """The LoD of tensors' rows end to end, if they all have one of the same depth."""
    if len({len(lod) for lod in lods}) != 1:
        return ()
    offsets = sum(len(level) - 1 for lod in lods for level in lod) + len(lods[0])
    check_lod_size(len(lods[0]), offsets)
    announce(16 * offsets)
    lengths = (np.concatenate([[0], *map(np.diff, levels)]) for levels in zip(*lods, strict=True))
    return tuple(level.cumsum() for level in lengths)


class _Spare(np.ndarray[Any, Any]):
    """The memory of a level that is appended to. Levels are its leading parts."""

    used: int


def appended(pool: Pool, name: str, lod: Lod, more: Lod) -> Lod:
    """Returns a LoD with another's sequences after its own, in time that follows the latter."""
    check_lod_size(len(lod), sum(map(len, (*lod, *more))) - len(lod))
    levels = []
    for level, added in zip(lod, more, strict=True):
        start, end = len(level), len(level) + len(added) - 1
        with _lengthening:  # Tensors share LoDs, and only one of them may take the spare offsets.
            if has_room := isinstance(x := level.base, _Spare) and x.used == start <= end <= len(x):
                x.used = end
        if not has_room:
            x = _Spare(end + end // 8 + 8, np.int64)
            pool.charge(x, x.nbytes + _LEVEL_BYTES, name=name)
            x[:start], x.used = level, end
        levels.append(longer := np.ndarray(end, np.int64, x))
        longer[start:] = added[1:] + level[-1]
    return tuple(levels)


def carried(lod: Lod, shape: Shape) -> Lod:
    """The LoD if it still fits the rows, else none."""
    return lod if lod and shape and shape[0] == lod[-1][-1] else ()


def select(lod: Lod, ids: Array, announce: Callable[[int], None]) -> tuple[Lod, Array, Array]:
    """The LoD of the outermost sequences `ids`, and the first row and length of each innermost.

    `announce` is told of the bytes that each level takes from the heap, before it does.
    """
    chosen: list[Array] = []
    starts = lengths = ids
    for level in lod:
        count = int(chosen[-1][-1]) if chosen else len(ids)
        check_lod_size(len(lod), sum(map(len, chosen)) + count + 1)
        announce(5 * count * level.itemsize)
        if chosen:
            ids = spread(starts, lengths)
        starts = level[ids]
        lengths = level[ids + 1] - starts
        chosen.append(np.append(0, np.cumsum(lengths)))
    # A level needs a sequence, so a choice of nothing has no LoD.
    return tuple(chosen) if all(len(level) > 1 for level in chosen) else (), starts, lengths


def spread(starts: Array, lengths: Array) -> Array:
    """The ranges `starts[i]` to `starts[i] + lengths[i]`, end to end."""
    positions: Array = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    positions += np.arange(len(positions))
    return positions
