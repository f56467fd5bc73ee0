"""The `gpu:N` backing: CUDA virtual memory, with one handle a page.

A handle cannot be split, so the page is the unit of release and of sharing. Each method has
finished on the GPU when it returns, since another process may read the bytes next.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tensord._common.cuda import Gpu, missing_extra
from tensord._common.dtypes import Array, DType, Shape, parse_dtype
from tensord._common.sizes import format_size, format_sizes
from tensord._common.strides import is_packed
from tensord.errors import InvalidArgument, OutOfMemory, TensordError
from tensord_server.memory.backing import ADDRESS_FACTOR, Backing, NeedsHost
from tensord_server.memory.staging import Staging
from tensord_server.memory.views import View, slabs

_MAX_PIECES = 8  # Of an overlapping copy. One that would take more goes through the scratch page.

log = logging.getLogger(__name__)


def page_size(capacity_bytes: int) -> int:
    """The driver's costs follow the number of pages, so a large place has large ones."""
    return 1 << min(max((capacity_bytes // 256).bit_length() - 1, 21), 25)


def _carrier(dtype: DType) -> np.dtype[Any]:
    """A dtype in which CuPy moves such elements bit for bit."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.itemsize <= 8 else dtype.numpy


class DeviceBacking(Backing):
    alignment = 256

    def __init__(self, gpu: Gpu, capacity_bytes: int) -> None:
        try:
            import cupy
        except ImportError as error:
            raise missing_extra(error) from error
        self.device = self
        self.cupy: Any = cupy
        self.gpu = gpu
        self.staging = Staging(gpu)
        self.before_decommit: Callable[[], None] = lambda: None
        self._allocator = threading.local()
        self._handles: dict[int, int] = {}  # By the page's offset.
        self._handles_lock = threading.Lock()
        self._scratch_lock = threading.Lock()
        with ExitStack() as cleanup:
            cleanup.callback(gpu.close)
            gpu.check_sharing()
            if capacity_bytes > (total := gpu.memory()[1]):
                sizes = format_sizes(total, capacity_bytes)
                raise InvalidArgument(f"the GPU has {sizes[0]} in all, not {sizes[1]}")
            self.page_bytes = max(page_size(capacity_bytes), gpu.granularity())
            self._reserve(capacity_bytes // self.page_bytes)
            cleanup.callback(gpu.unreserve, self.address, self.span_bytes + self.page_bytes)
            self.commit(self.span_bytes, self.page_bytes)  # The scratch page, just past the range.
            cleanup.callback(lambda: self._drop(list(self._handles)))
            cleanup.callback(self.staging.close)
            cleanup.callback(gpu.synchronize)
            self._blas = cleanup.enter_context(ThreadPoolExecutor(1, "tensord-blas"))
            self.extra_dtypes = self._try_kernels()  # Those beyond NumPy's that CuPy computes with.
            self._cleanup = cleanup.pop_all()

    def _try_kernels(self) -> set[str]:
        """The driver may serve memory and still not run CuPy's code, if it is an older CUDA's."""
        try:
            self._try_kernel(np.dtype(np.float32))
        except Exception as error:
            raise InvalidArgument(
                f"CuPy cannot run a kernel on this GPU ({error!s:.300}). If nvidia-smi shows "
                "CUDA 12, install tensord[gpu-cu12] in place of tensord[gpu]"
            ) from error
        try:
            self._try_kernel(parse_dtype("bfloat16").numpy)
        except Exception as error:
            log.info("bfloat16 will be computed on the host, as CuPy fails on it: %.200s", error)
            return set()
        return {"bfloat16"}

    def _try_kernel(self, dtype: np.dtype[Any]) -> None:
        """Doubles a number on the scratch page."""
        address = self.address + self.span_bytes
        for buffer in self.staging.inlets(address, dtype.itemsize):
            buffer.view(dtype)[0] = 1.5
        self._use()
        with self.gpu.finishing():
            x = self.cupy.ndarray((1,), dtype, self._pointer(address, dtype.itemsize, self))
            self.cupy.multiply(x, dtype.type(2), out=x)
        (found,) = [part.view(dtype)[0] for part in self.staging.outlets(address, dtype.itemsize)]
        if found != 3:
            raise TensordError(f"1.5 times 2 gave {found}")

    def _reserve(self, pages: int) -> None:
        factor = ADDRESS_FACTOR
        while True:
            self.span_bytes = pages * factor * self.page_bytes
            try:
                self.address = self.gpu.reserve(self.span_bytes + self.page_bytes, self.page_bytes)
                return
            except TensordError:
                factor //= 2
                if not factor:
                    raise

    def commit(self, offset: int, nbytes: int) -> None:
        done: list[int] = []
        try:
            for page in range(offset, offset + nbytes, self.page_bytes):
                self._add(page)
                done.append(page)
        except BaseException as error:
            self._drop(done)
            if not isinstance(error, OutOfMemory):
                raise
            free, total = map(format_size, self.gpu.memory())
            raise OutOfMemory(
                f"gpu {self.gpu.ordinal} refused {format_size(nbytes)}: only {free} of its "
                f"{total} are free, and other programs may have the rest; see nvidia-smi"
            ) from error

    def decommit(self, offset: int, nbytes: int) -> None:
        self.before_decommit()
        self._drop(list(range(offset, offset + nbytes, self.page_bytes)))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        shift = abs(target - source)
        if not shift or not nbytes:
            return
        direct = shift * _MAX_PIECES >= nbytes or shift >= self.page_bytes
        step = shift if direct else self.page_bytes
        starts = range(0, nbytes, step)
        target, source, scratch = (self.address + at for at in (target, source, self.span_bytes))
        with self.gpu.finishing():
            for start in starts if target < source else reversed(starts):
                length = min(step, nbytes - start)
                if direct:
                    self.gpu.copy(target + start, source + start, length)
                    continue
                with self._scratch_lock:  # The stream keeps the order in which they are queued.
                    self.gpu.copy(scratch, source + start, length)
                    self.gpu.copy(target + start, scratch, length)

    def view(self, offset: int, nbytes: int) -> Array:
        raise NeedsHost

    def close(self) -> None:
        self._cleanup.close()

    def export(self, page: int) -> int:
        """A descriptor of the page at this offset, which the caller closes."""
        with self._handles_lock:
            if page not in self._handles:
                raise InvalidArgument(f"there is no page at offset {page}")
            return self.gpu.export(self._handles[page])

    def inlets(self, offset: int, nbytes: int) -> Iterator[Array]:
        return self.staging.inlets(self.address + offset, nbytes)

    def outlets(self, offset: int, nbytes: int) -> Iterator[Array]:
        return self.staging.outlets(self.address + offset, nbytes)

    def read(self, offset: int, nbytes: int) -> bytes:
        return b"".join([array.tobytes() for array in self.outlets(offset, nbytes)])

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.fill(offset, len(data), [np.frombuffer(data, np.uint8)])

    def window(self, offset: int, nbytes: int) -> Array:
        return np.frombuffer(self.read(offset, nbytes), np.uint8)

    @contextmanager
    def new_window(self, offset: int, nbytes: int) -> Iterator[Array]:
        yield (buffer := np.empty(nbytes, np.uint8))
        self.fill(offset, nbytes, [buffer])

    def zero(self, offset: int, nbytes: int) -> None:
        if nbytes:
            with self.gpu.finishing():
                self.gpu.zero(self.address + offset, nbytes)

    def take(self, offset: int, source: Backing, start: int, nbytes: int) -> None:
        if source is self:
            self.copy(offset, start, nbytes)
        elif (pieces := source.pinned_pieces(start, nbytes)) is None:
            self.fill(offset, nbytes, source.outlets(start, nbytes))
        else:
            with self.gpu.finishing():
                for host, done, length in pieces:
                    self.gpu.upload(self.address + offset + done, host, length)

    def give(self, start: int, target: Backing, offset: int, nbytes: int) -> None:
        if (pieces := target.pinned_pieces(offset, nbytes)) is None:
            target.fill(offset, nbytes, self.outlets(start, nbytes))
        else:
            with self.gpu.finishing():
                for host, done, length in pieces:
                    self.gpu.download(host, self.address + start + done, length)

    def array(self, offset: int, nbytes: int, view: View, dtype: DType, *, bits: bool) -> Array:
        if not (bits or dtype.is_numpys or dtype.name in self.extra_dtypes):
            raise NeedsHost
        shape, strides, start = view
        return self.at(offset + start, shape, strides, _carrier(dtype) if bits else dtype.numpy)

    def elements(self, offset: int, nbytes: int, view: View, dtype: DType) -> Iterator[Array]:
        size = dtype.itemsize
        for shape, strides, start in slabs(view, size):
            if is_packed(shape, strides, size):
                yield from self.outlets(offset + start, math.prod(shape) * size)
            else:
                yield from self._gather(offset + start, shape, strides, _carrier(dtype))

    def scatter(self, offset: int, nbytes: int, view: View, dtype: DType, data: Array) -> None:
        """A kernel reads the bytes straight from the host, as `_gather` writes them."""
        shape, strides, start = view
        with self.staging.pair() as (buffer, _):
            buffer[: len(data)] = data
            self._use()
            with self.gpu.finishing():
                pointer = self._pointer(self.gpu.address_of(buffer.ctypes.data), len(data), buffer)
                packed = self.cupy.ndarray(shape, _carrier(dtype), pointer)
                self.cupy.copyto(self.at(offset + start, shape, strides, packed.dtype), packed)

    def at(self, offset: int, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Array:
        """A CuPy array whose first element is at the offset. Use it within `computing`."""
        pointer = self._pointer(self.address, self.span_bytes, self, offset)
        array: Array = self.cupy.ndarray(shape, dtype, pointer, strides)
        return array

    @contextmanager
    def computing(self, allocate: Callable[[int], tuple[int, object]]) -> Iterator[None]:
        """Lets this thread use CuPy, whose own arrays lie at the offsets that `allocate` gives.

        With an offset comes an object, which CuPy keeps for as long as it needs the bytes.
        """

        def allocator(nbytes: int) -> Any:
            offset, owner = allocate(nbytes)
            return self._pointer(self.address + offset, nbytes, owner)

        outer, self._allocator.current = getattr(self._allocator, "current", None), allocator
        try:
            with self._using(allocator):
                yield
        finally:
            self._allocator.current = outer

    def matmul(self, left: Array, right: Array, out: Array) -> None:
        """Within `computing`. One thread does them all, as cuBLAS takes some 60 MB for each."""
        allocator = self._allocator.current

        def multiply() -> None:
            with self._using(allocator):
                self.cupy.matmul(left, right, out=out)

        self._blas.submit(multiply).result()

    @contextmanager
    def _using(self, allocator: Callable[[int], Any]) -> Iterator[None]:
        self._use()
        with self.cupy.cuda.using_allocator(allocator), self.gpu.finishing():
            yield

    def _gather(
        self, offset: int, shape: Shape, strides: Shape, dtype: np.dtype[Any]
    ) -> Iterator[Array]:
        """The row-major bytes of a strided view that fits one staging buffer.

        A kernel writes them straight to the host, so reading takes none of the GPU's memory.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        with self.staging.pair() as (buffer, _):
            self._use()
            with self.gpu.finishing():
                pointer = self._pointer(self.gpu.address_of(buffer.ctypes.data), nbytes, buffer)
                packed = self.cupy.ndarray(shape, dtype, pointer)
                self.cupy.copyto(packed, self.at(offset, shape, strides, dtype))
            yield buffer[:nbytes]

    def _use(self) -> None:
        # Not as a `with`, whose exit would go back to GPU 0 and so make a context there.
        self.cupy.cuda.Device(self.gpu.ordinal).use()

    def _pointer(self, address: int, nbytes: int, owner: object, offset: int = 0) -> Any:
        memory = self.cupy.cuda.UnownedMemory(address, nbytes, owner, self.gpu.ordinal)
        return self.cupy.cuda.MemoryPointer(memory, offset)

    def _add(self, page: int) -> None:
        handle = self.gpu.create(self.page_bytes)
        try:
            self.gpu.map(self.address + page, self.page_bytes, handle, writable=True)
        except BaseException:
            self.gpu.release(handle)
            raise
        with self._handles_lock:
            self._handles[page] = handle

    def _drop(self, pages: list[int]) -> None:
        self.gpu.synchronize()
        for page in pages:
            with self._handles_lock:
                handle = self._handles.pop(page)
            self.gpu.unmap(self.address + page, self.page_bytes)
            self.gpu.release(handle)
