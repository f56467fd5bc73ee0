"""Cuts and joins levels of offsets, by the sequences of the outermost level."""

from collections.abc import Sequence

import numpy as np

from tensord._common.dtypes import Array


def cut(lod: Sequence[Array], low: int, high: int) -> tuple[list[Array], slice]:
    """Returns the LoD of those sequences, and their rows. With no levels they are rows already."""
    levels = []
    for level in lod:
        levels.append(level[low : high + 1] - level[low])
        low, high = int(level[low]), int(level[high])
    return levels, slice(low, high)


def join(lods: Sequence[Sequence[Array]]) -> list[Array]:
    """Returns the LoD of some values end to end. All have the same number of levels."""
    return [
        np.concatenate([[0], *map(np.diff, levels)]).cumsum() for levels in zip(*lods, strict=True)
    ]
