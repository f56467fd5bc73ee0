"""Recognises the values of libraries that tensord does not import unless its user has."""

import sys
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """Says whether a value is of a module's class, without importing the module.

    Another thread may be midway through the import. No value exists before its class does.
    """
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_torch(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_dtensor(value: Any) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_jax(value: Any) -> bool:
    return is_instance(value, "jax", "Array")


def is_arrow(value: Any) -> bool:
    return is_instance(value, "pyarrow", "Array") or is_instance(value, "pyarrow", "ChunkedArray")
