"""Finds tied weights: values that are the same view of the same memory.

Values that exist side by side are tied if they are the same view. Values that come one after
another never are, since they may be one buffer that was refilled.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, ItemsView, Mapping, Sequence
from typing import Any

import numpy as np

from tensord._common.dtypes import Array
from tensord._convert.loaded import is_torch
from tensord._convert.payloads import Ragged

_ARRAYS = np.ndarray, np.memmap
# What holds its values already, and the iterators over such.
_CONTAINERS: tuple[Any, ...] = ([], (), {}.items(), OrderedDict().items())
_STEADY: tuple[type, ...] = (
    Mapping,
    ItemsView,
    list,
    tuple,
    *(type(iter(one)) for one in _CONTAINERS),
)


def is_steady(pairs: object) -> bool:
    """Says whether all values of a mapping or an iterable exist side by side."""
    return isinstance(pairs, _STEADY)


def identity(value: Any) -> Hashable:
    """Returns a key that is equal for tied values, for as long as both of them live."""
    if _is_dense(value):
        return _address(value), value.shape, value.strides, value.dtype
    if is_torch(value):
        from tensord._convert import torch_arrays

        return torch_arrays.identity(value)
    # Python shares equal scalars, strings and tuples by itself, which ties nothing.
    is_array = type(value) is Ragged or hasattr(value, "__dlpack__") or hasattr(value, "__array__")
    return id(value) if is_array and not np.isscalar(value) else object()


def first_positions(values: Sequence[Any]) -> Sequence[int]:
    """Returns for each value the position of the first that it is tied to, or else its own."""
    # Addresses are much cheaper than identities, and in most large sets all of them differ.
    if all(map(_is_dense, values)) and len(set(map(_address, values))) == len(values):
        return range(len(values))
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(identity(value), at) for at, value in enumerate(values)]


def _is_dense(value: Any) -> bool:
    return type(value) in _ARRAYS and value.size > 0 and value.dtype.kind not in "OUST"


def _address(array: Array) -> int:
    try:  # This is five times as fast.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is read-only or strided, or its dtype is not NumPy's.
        return int(array.__array_interface__["data"][0])
