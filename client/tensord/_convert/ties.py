"""Which values are the same memory, and so are tied weights.

Values that exist side by side are tied if they are the same view. Values that come one after
another may be a buffer that was refilled. Those are only *like* each other, and the server
compares their bytes.
"""

import sys
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np


def identity(value: Any) -> Hashable:
    """Equal for the same view of the same memory, for as long as both values live."""
    if type(value) is np.ndarray and value.size and value.dtype.kind not in "OUST":
        return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    if _is_torch(value):
        from tensord._convert import torch_arrays

        return torch_arrays.identity(value)
    # Python shares equal scalars, strings and tuples by itself, which ties nothing.
    return id(value) if hasattr(value, "__dlpack__") and not np.isscalar(value) else object()


class Likeness:
    """Remembers the values that have come, without keeping them alive."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[str, weakref.ref[Any]]] = {}

    def first_key(self, key: str, value: Any, box: Hashable) -> str:
        """The first key that came with this memory and this box, which may be `key` itself."""
        if type(value) is np.ndarray and value.dtype.kind not in "OUST":
            owner, mark = value, (id(value), value.shape, value.dtype, box)
        elif _is_torch(value) and isinstance(view := identity(value), tuple):
            # Torch counts most writes in place, which tells a refill even to equal bytes.
            writes = None if value.is_inference() else value._version
            owner, mark = value.untyped_storage(), (view, writes, None, box)  # type: ignore[assignment]
        else:
            return key
        first, known = self._seen.get(mark, (key, None))
        if known is None or known() is not owner:
            first, _ = self._seen[mark] = key, weakref.ref(owner)
        return first


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
