"""The digest of a tensor. Writers are trusted, so it guards against accidents."""

from collections.abc import Iterable

import xxhash

from tensord._common.dtypes import Array, DType, Shape


def digest(dtype: DType, shape: Shape, arrays: Iterable[Array]) -> bytes:
    """Hashes a tensor, given the flat arrays that make up its payload."""
    state = xxhash.xxh3_128(f"{dtype} {shape}\n".encode())
    for array in arrays:
        state.update(array.data)
    return bytes(state.digest())
