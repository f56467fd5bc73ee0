"""The CUDA driver, as far as server and client need it: gpus, virtual memory and copies.

Every call makes the GPU's primary context current on its thread and then restores the one before,
so any thread may call, and a framework's current device stays as it was. Copies are queued on the
default stream unless they are given one, and have happened only after `synchronize`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tensord.errors import InvalidArgument, OutOfMemory, TensordError

_DEFAULT_STREAM = 0


class Driver:
    """Raises InvalidArgument, with the cause, if this process cannot use CUDA."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise missing_extra(error) from error
        self.api: Any = driver
        try:
            self.call("cuInit", 0)
        except TensordError as error:
            raise InvalidArgument(f"CUDA has no GPU that this process can use: {error}") from error
        except RuntimeError as error:  # How the bindings say that they found no library.
            cause = str(error).partition("\n")[0]
            raise InvalidArgument(f"there is no NVIDIA driver here: {cause:.200}") from error

    def call(self, name: str, *arguments: Any) -> Any:
        """Returns what follows the status: nothing, one value or a list."""
        status, *results = getattr(self.api, name)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            full = status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise (OutOfMemory if full else TensordError)(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results

    def gpu(self, ordinal: int) -> "Gpu":
        count = self.call("cuDeviceGetCount")
        if ordinal >= count:
            raise InvalidArgument(
                f"there is no GPU {ordinal}: this process sees {count}; check CUDA_VISIBLE_DEVICES"
            )
        return Gpu(self, ordinal)

    def find(self, uuid: bytes) -> "Gpu | None":
        """Ordinals differ between processes, so GPUs are matched by UUID."""
        gpus = (Gpu(self, ordinal) for ordinal in range(self.call("cuDeviceGetCount")))
        return next((gpu for gpu in gpus if gpu.uuid == uuid), None)


def missing_extra(error: ImportError) -> InvalidArgument:
    return InvalidArgument(f"this needs tensord's extra `gpu`; install tensord[gpu] ({error})")


class Gpu:
    """A GPU. Its context is made at the first use, since that takes hundreds of MiB."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.ordinal = ordinal
        self._driver = driver
        self._api = driver.api
        self._device = driver.call("cuDeviceGet", ordinal)
        self.uuid = bytes(driver.call("cuDeviceGetUuid", self._device).bytes)
        handle_types = self._api.CUmemAllocationHandleType
        self._by_descriptor = handle_types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    @cached_property
    def _context(self) -> Any:
        return self._driver.call("cuDevicePrimaryCtxRetain", self._device)

    def close(self) -> None:
        if self.__dict__.pop("_context", None) is not None:
            self._driver.call("cuDevicePrimaryCtxRelease", self._device)

    def check_sharing(self) -> None:
        """Refuses a GPU that lacks virtual memory, or cannot share it by descriptor."""
        for feature in ("VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            name = f"CU_DEVICE_ATTRIBUTE_{feature}_SUPPORTED"
            attribute = getattr(self._api.CUdevice_attribute, name)
            if not self._driver.call("cuDeviceGetAttribute", attribute, self._device):
                raise InvalidArgument(f"gpu {self.ordinal} lacks {name}")

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and all of them."""
        free, total = self._call("cuMemGetInfo")
        return free, total

    def granularity(self) -> int:
        least = self._api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(self._call("cuMemGetAllocationGranularity", self._properties(), least))

    def synchronize(self) -> None:
        """Waits for all the work that this process has queued on the GPU."""
        self._call("cuCtxSynchronize")

    def reserve(self, nbytes: int, alignment: int) -> int:
        return int(self._call("cuMemAddressReserve", nbytes, alignment, 0, 0))

    def unreserve(self, address: int, nbytes: int) -> None:
        self._call("cuMemAddressFree", address, nbytes)

    def create(self, nbytes: int) -> int:
        """A handle on new memory, which holds whatever it held before."""
        return int(self._call("cuMemCreate", nbytes, self._properties(), 0))

    def release(self, handle: int) -> None:
        """The memory returns once no process has a handle, a mapping or a descriptor of it."""
        self._call("cuMemRelease", handle)

    def export(self, handle: int) -> int:
        """A new descriptor, which the caller closes."""
        return int(self._call("cuMemExportToShareableHandle", handle, self._by_descriptor, 0))

    def adopt(self, descriptor: int) -> int:
        """A handle on the memory that another process exported."""
        return int(self._call("cuMemImportFromShareableHandle", descriptor, self._by_descriptor))

    def map(self, address: int, nbytes: int, handle: int, *, writable: bool) -> None:
        """Maps all of a handle."""
        flags, access = self._api.CUmemAccess_flags, self._api.CUmemAccessDesc()
        self._locate(access)
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            if writable
            else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        self._call("cuMemMap", address, nbytes, 0, handle, 0)
        try:
            self._call("cuMemSetAccess", address, nbytes, [access], 1)
        except BaseException:
            self.unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        """Synchronize first: queued work on these addresses would end the whole context."""
        self._call("cuMemUnmap", address, nbytes)

    def register(self, host: int, nbytes: int) -> None:
        """Pins host memory, for every GPU."""
        flags = self._api.CU_MEMHOSTREGISTER_PORTABLE | self._api.CU_MEMHOSTREGISTER_DEVICEMAP
        self._call("cuMemHostRegister", host, nbytes, flags)

    def unregister(self, host: int) -> None:
        self._call("cuMemHostUnregister", host)

    def address_of(self, host: int) -> int:
        """Returns the address at which this GPU's kernels find registered host memory."""
        return int(self._call("cuMemHostGetDevicePointer", host, 0))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """The two ranges must not overlap."""
        self._call("cuMemcpyDtoD", target, source, nbytes)

    def upload(self, target: int, host: int, nbytes: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, host, nbytes, _DEFAULT_STREAM)

    def download(self, host: int, source: int, nbytes: int, stream: int = _DEFAULT_STREAM) -> None:
        self._call("cuMemcpyDtoHAsync", host, source, nbytes, stream)

    def zero(self, target: int, nbytes: int) -> None:
        self._call("cuMemsetD8", target, 0, nbytes)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the block ends, the work that it queued is over afterwards."""
        try:
            yield
        finally:
            self.synchronize()

    @contextmanager
    def stream(self) -> Iterator[int]:
        """Gives a stream that waits for no other. However the block ends, its work is over."""
        flags = int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stream = int(self._call("cuStreamCreate", flags))
        try:
            yield stream
        finally:
            self._call("cuStreamSynchronize", stream)
            self._call("cuStreamDestroy", stream)

    def _call(self, name: str, *arguments: Any) -> Any:
        self._driver.call("cuCtxPushCurrent", self._context)
        try:
            return self._driver.call(name, *arguments)
        finally:
            self._driver.call("cuCtxPopCurrent")

    def _properties(self) -> Any:
        properties = self._api.CUmemAllocationProp()
        properties.type = self._api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._by_descriptor
        self._locate(properties)
        return properties

    def _locate(self, described: Any) -> None:
        described.location.type = self._api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        described.location.id = self.ordinal
