"""As much of torch with CUDA as a client uses, on the driver's double, for a process of its own."""

import ctypes
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

from gpu.cupy_double import byte_bounds
from gpu.driver_double import BIAS, GRANULARITY, host_bytes
from tensord._common import dtypes
from tensord._common.cuda import Driver


def make_torch(driver):
    gpus = {}

    def gpu_of(device):
        ordinal = int(device.partition(":")[2] or 0)
        return gpus.get(ordinal) or gpus.setdefault(ordinal, Driver().gpu(ordinal))

    def empty(like, device):
        gpu, nbytes = gpu_of(device), like.nbytes + GRANULARITY - like.nbytes % GRANULARITY
        address = gpu.reserve(nbytes, 0)
        gpu.map(address, nbytes, gpu.create(nbytes), writable=True)
        values = np.ndarray(like.shape, like.dtype, host_bytes(address - BIAS, nbytes))
        return Tensor(values, f"cuda:{gpu.ordinal}")

    class Tensor:
        layout, is_meta, is_nested, requires_grad = "strided", False, False, False
        is_cpu = property(lambda self: not self.is_cuda)

        def __init__(self, values, device="cpu", owner=None):
            self.values, self.device, self.owner = values, device, owner
            self.shape, self.dtype, self.is_cuda = values.shape, values.dtype, device != "cpu"

        ndim = property(lambda self: self.values.ndim)

        def is_floating_point(self):
            return self.dtype.kind == "f"

        def is_inference(self):
            return False

        def copy_(self, source):
            """At once, as on a stream that waits for no other."""
            self.values[...] = source.values
            return self

        def _viewed(self, values):
            return Tensor(values, self.device, self.owner)

        def _itself(self):
            return self

        detach = resolve_conj = resolve_neg = _itself

        def is_conj(self):
            return False

        is_neg = is_conj

        @property
        def T(self):
            return self._viewed(self.values.T)

        def numel(self):
            return self.values.size

        def stride(self):
            return tuple(stride // self.dtype.itemsize for stride in self.values.strides)

        def data_ptr(self):
            return self.values.ctypes.data + BIAS * self.is_cuda

        def view(self, dtype):
            return self._viewed(self.values.view(dtype))

        def reshape(self, shape):
            return self._viewed(self.values.reshape(shape))

        def as_strided(self, shape, strides):
            assert min(strides) >= 0
            strides = [stride * self.dtype.itemsize for stride in strides]
            return self._viewed(np.ndarray(shape, self.dtype, self.values, 0, strides))

        def numpy(self):
            assert not self.is_cuda
            return self.values

        def clone(self):
            """Queued, and with no hold on the source: as on a GPU, that is the caller's worry."""
            copy, gpu = empty(self.values, self.device), gpu_of(self.device)
            low, high = byte_bounds(self.values)
            driver.touch(gpu.ordinal, low + BIAS, high - low, write=False)
            source, target = self.values, copy.values
            work = (lambda: np.copyto(target, source)), [(low + BIAS, high - low)]
            driver.queues[gpu.ordinal].append(work)
            return copy

        def is_contiguous(self):
            return self.values.flags.c_contiguous

        def get_device(self):
            return gpu_of(self.device).ordinal

        def contiguous(self):
            return self if self.values.flags.c_contiguous else self.clone()

        def cpu(self):
            return self.to("cpu")

        def to(self, device):
            if isinstance(device, np.dtype):  # Likewise.
                cast = empty(self.values.astype(device), self.device)
                cast.values[...] = self.values
                return cast
            if device == self.device:
                return self
            if self.is_cuda:
                gpu = gpu_of(self.device)
                gpu.synchronize()
                if self.values.size:
                    low, high = byte_bounds(self.values)
                    driver.touch(gpu.ordinal, low + BIAS, high - low, write=False)
            if device == "cpu":
                torch.bytes_to_host += self.values.nbytes
                return Tensor(self.values.copy())
            copy = empty(self.values, device)
            copy.values[...] = self.values
            return copy

    def as_tensor(owner, device):
        interface = owner.__cuda_array_interface__
        (address, read_only), (nbytes,) = interface["data"], interface["shape"]
        assert (interface["typestr"], read_only) == ("|u1", False)
        start = driver.touch(gpu_of(device).ordinal, address, nbytes, write=False)
        return Tensor(
            np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(start)), device, owner
        )

    torch = ModuleType("torch")
    vars(torch).update({dtype.name: dtype.numpy for dtype in dtypes.DENSE})
    torch.Tensor, torch.from_numpy, torch.as_tensor = Tensor, Tensor, as_tensor
    torch.nn, torch.inference_mode = SimpleNamespace(Parameter=Tensor), nullcontext
    torch.strided, torch.bytes_to_host = "strided", 0
    torch.cuda = SimpleNamespace(
        is_available=lambda: bool(driver.uuids),
        is_initialized=lambda: bool(gpus),
        synchronize=lambda device="cuda": gpu_of(device).synchronize(),
    )
    return torch
