"""Torch's CUDA tensors, fed from the GPU and fetched onto it. Imported only when they are met."""

from typing import Any

from tensord._common import dtypes
from tensord._common.cuda import Gpu
from tensord._common.dtypes import Array
from tensord._common.payload import Payload
from tensord._convert import torch_arrays
from tensord._convert.torch_arrays import torch
from tensord._gpu.windows import GpuMapping
from tensord.errors import InvalidArgument
from tensord.limits import MAX_RANK
from tensord.v1.tensor_service_pb2 import Item


class CudaPayload(Payload):
    """A payload on a GPU, which is copied to the host only if its `parts` are asked for."""

    __slots__ = ("_parts", "_tensor")

    def __init__(self, tensor: Any) -> None:
        self.dtype, self.shape = dtypes.parse_dtype(tensor.dtype), tuple(tensor.shape)
        if len(self.shape) > MAX_RANK:
            raise InvalidArgument(f"rank {len(self.shape)} is over the limit of {MAX_RANK}")
        self._tensor, self.lod = torch_arrays.settled(tensor).detach(), ()
        self._parts: tuple[Array, ...] = ()

    @property
    def parts(self) -> tuple[Array, ...]:
        self._parts = self._parts or (torch_arrays.to_numpy(self._tensor),)
        return self._parts

    @parts.setter
    def parts(self, parts: tuple[Array, ...]) -> None:
        self._parts = parts

    @property
    def nbytes(self) -> int:
        return int(self._tensor.numel()) * self.dtype.itemsize

    def on_gpu(self) -> tuple[int, int] | None:
        tensor = self._tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None  # A packed copy of each in a call might not fit on the GPU.
        return tensor.get_device(), tensor.data_ptr()

    def copy_to_gpu(self, gpu: Gpu, address: int) -> None:
        packed = self._tensor.to(f"cuda:{gpu.ordinal}").resolve_conj().resolve_neg().contiguous()
        gpu.synchronize()
        with gpu.finishing():  # Before torch can reuse the memory of a temporary.
            gpu.copy(address, packed.data_ptr(), self.nbytes)


def on_mapping(item: Item, mapping: GpuMapping, ordinal: int, copy: bool) -> Any:
    """A tensor on the server's memory, which keeps the mapping alive; or a copy of that."""
    dtype = dtypes.from_code(item.dtype)
    # Through bytes, since the interface has no name for bfloat16 or float8.
    flat = torch.as_tensor(mapping, device=f"cuda:{ordinal}").view(torch_arrays.torch_dtype(dtype))
    if item.strides:
        tensor = flat.as_strided(item.shape[:], [s // dtype.itemsize for s in item.strides])
    else:
        tensor = flat.reshape(item.shape[:])
    return torch_arrays.settled(tensor.clone()) if copy else tensor
