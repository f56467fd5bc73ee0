"""Casts floating tensors on their way to the server, which then gets only the smaller bytes.

Scalars are left alone: they are step counts and rates, which a cast would round for no gain.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensord._common.dtypes import DType
from tensord._common.payload import Payload
from tensord._convert.loaded import is_torch
from tensord._convert.payloads import to_payload


@dataclass(frozen=True, slots=True)
class Cast:
    """A value with a dtype of its own to be cast to, for a draft that has none."""

    value: Any
    dtype: DType | None


def cast_payload(value: Any, dtype: DType | None) -> tuple[Payload, bool]:
    """The payload, and whether it is a copy. Torch's values are cast by torch, on their device."""
    if dtype is None:
        return to_payload(value), False
    if is_torch(value) and value.ndim:
        from tensord._convert.torch_arrays import settled, torch_dtype

        wanted = torch_dtype(dtype)
        if value.is_floating_point() and value.dtype != wanted and "float4" not in str(value.dtype):
            return to_payload(settled(value).detach().to(wanted)), True
    payload = to_payload(value)
    if payload.dtype.kind != "f" or payload.dtype is dtype or not payload.shape:
        return payload, False
    source = payload.parts[0]
    if not (payload.dtype.is_numpys or dtype.is_numpys):  # ml_dtypes lacks some of these casts.
        source = source.astype(np.float32)
    with np.errstate(all="ignore"):
        return Payload(dtype, payload.shape, (source.astype(dtype.numpy),), payload.lod), True
