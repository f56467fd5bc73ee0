"""Between torch tensors and NumPy arrays, with no copy. Imported only when torch is in use."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument

try:
    import torch
except ImportError as error:
    raise InvalidArgument(f"this needs PyTorch, tensord's extra `torch`: {error}") from error

__all__ = ["from_numpy", "identity", "settled", "to_numpy", "torch", "torch_dtype"]

# Torch's bridge to NumPy lacks these dtypes, so they cross as integers of the same size.
_CARRIERS = {d.name: f"int{8 * d.itemsize}" for d in dtypes.DTYPES if not d.is_numpys}


def torch_dtype(dtype: dtypes.DType) -> Any:
    # Torch's own int4 and its like are only names, with no values.
    if not hasattr(torch, dtype.name) or (dtype.kind == "p" and "int" in dtype.name):
        raise InvalidArgument(f'this PyTorch has no {dtype}; upgrade it, or fetch with "numpy"')
    return getattr(torch, dtype.name)


def identity(tensor: Any) -> Hashable:
    """Returns a key that is equal for tied tensors on any device, while both of them live."""
    try:
        address, view = tensor.data_ptr(), (tuple(tensor.shape), tensor.stride(), tensor.dtype)
    except RuntimeError:  # Sparse, nested or without storage.
        return id(tensor)
    if not address:
        return id(tensor)
    return tensor.device, address, view, tensor.is_conj(), tensor.is_neg()


def settled(tensor: Any) -> Any:
    """The tensor, once no stream of its GPU has work queued.

    The caller's kernels may be on any stream, and this thread's waits for none of them.
    """
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    return tensor


def to_numpy(tensor: Any) -> Array:
    if tensor.is_meta:
        raise InvalidArgument("a tensor on the meta device has no values")
    dtype = dtypes.parse_dtype(tensor.dtype)
    try:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = settled(tensor).to_dense()
        if not tensor.is_cpu:
            tensor = settled(tensor).cpu()
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if carrier := _CARRIERS.get(dtype.name):
            tensor = tensor.view(getattr(torch, carrier))
        array: Array = tensor.numpy()
    except (RuntimeError, TypeError) as error:
        raise InvalidArgument(f"cannot read this {type(tensor).__name__}: {error}") from error
    return array.view(dtype.numpy)


def from_numpy(array: Array) -> Any:
    """A tensor that keeps the array, which must be writable, alive."""
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    dtype = dtypes.from_numpy(array.dtype)
    if carrier := _CARRIERS.get(dtype.name):
        return torch.from_numpy(array.view(np.dtype(carrier))).view(torch_dtype(dtype))
    return torch.from_numpy(array)
