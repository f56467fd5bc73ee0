"""The digest of a tensor. Writers are trusted, so it guards against accidents."""

from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from tensord._common.dtypes import Array, DType, Shape


def digest(
    dtype: DType, shape: Shape, arrays: Iterable[Array], kind: Callable[[], Any] = xxhash.xxh3_128
) -> bytes:
    """The arrays are flat, and make up the payload."""
    state = kind()
    state.update(f"{dtype} {shape}\n".encode())
    for array in arrays:
        state.update(array.data)
    return bytes(state.digest())
