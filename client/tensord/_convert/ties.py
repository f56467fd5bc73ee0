"""Which values are the same memory, and so are tied weights.

Values that exist side by side are tied if they are the same view. Values that come one after
another never are, since they may be one buffer that was refilled.
"""

from collections import OrderedDict
from collections.abc import Hashable, ItemsView, Mapping
from typing import Any

import numpy as np

from tensord._convert.loaded import is_torch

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
    """Whether all of these values exist side by side."""
    return isinstance(pairs, _STEADY)


def identity(value: Any) -> Hashable:
    """Equal for the same view of the same memory, for as long as both values live."""
    if type(value) is np.ndarray and value.size and value.dtype.kind not in "OUST":
        return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    if is_torch(value):
        from tensord._convert import torch_arrays

        return torch_arrays.identity(value)
    # Python shares equal scalars, strings and tuples by itself, which ties nothing.
    return id(value) if hasattr(value, "__dlpack__") and not np.isscalar(value) else object()
