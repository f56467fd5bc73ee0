"""A strict stand-in for the CUDA driver, put in place of the functions of the real bindings.

Physical memory is a memfd full of junk, so descriptors really cross between processes. Device
addresses are invalid on the host. Copies wait in a queue until a synchronisation. A call that
breaks a rule returns an error, and is also recorded, in case the caller swallows that.
"""

import ctypes
import functools
import itertools
import mmap
import os
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cuda.bindings import driver as api

GRANULARITY = 2 << 20
JUNK = 0xA5
BIAS = 1 << 60  # From the host address of some bytes to their device address.
Result = api.CUresult
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_BY_DESCRIPTOR = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Refused(Exception):
    """An error that a correct caller can meet."""


class BrokenRule(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise BrokenRule(rule)


def has_real_driver():
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return False


def host_bytes(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


@dataclass
class Mapping:
    nbytes: int
    inode: int
    gpu: int
    access: int = 0  # 1 to read, 3 to write too.


class DriverDouble:
    """`uuids` are the GPUs that this process sees, in order, each as one letter."""

    def __init__(self, uuids="ab", gpu_bytes=1 << 30):
        self.uuids, self.gpu_bytes = uuids, gpu_bytes
        self.taken_by_others = 0
        self.can_share = True
        self.broken, self.calls = [], []
        self.ranges, self.handles, self.mappings, self.registered = {}, {}, {}, {}
        self.queues = [[] for _ in uuids]  # Of (action, the ranges that it touches).
        self.streams = {}  # Queues like those, which wait for no other.
        self.can_register = True
        self.contexts = [0] * len(uuids)
        self.lock = threading.RLock()
        self._created = {}
        self._initialised = False
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    @contextmanager
    def installed(self):
        names = [name for name in vars(DriverDouble) if name.startswith("cu")]
        with mock.patch.multiple(api, **{name: self._entry(name) for name in names}):
            yield self

    def _entry(self, name):
        # With no driver to reach, the real function still converts the arguments first.
        unchecked = [] if has_real_driver() else [getattr(api, name)]

        def call(*arguments):
            with self.lock:
                if unchecked and name not in _checked:
                    _checked.add(name)
                    with suppress(RuntimeError):
                        unchecked[0](*arguments)
                self.calls.append(name)
                try:
                    require(self._initialised or name == "cuInit", "cuInit comes first")
                    results = getattr(self, name)(*arguments)
                except Refused as refusal:
                    return refusal.args[0], None
                except BrokenRule as rule:
                    self.broken.append(f"{name}: {rule}")
                    return Result.CUDA_ERROR_INVALID_VALUE, None
                return Result.CUDA_SUCCESS, *(results or ())

        return call

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    @property
    def gpu(self):
        require(self.stack, "this thread has no context")
        require(self.contexts[self.stack[-1]], "the context has been released")
        return self.stack[-1]

    def free_bytes(self, gpu):
        """Memory is in use while it has a handle, a mapping or a descriptor in this process."""
        with self.lock:
            alive = {mapping.inode for mapping in self.mappings.values()}
            for fd in os.listdir("/proc/self/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:gpu-"):
                        alive.add(os.fstat(int(fd)).st_ino)
            self._created = {i: made for i, made in self._created.items() if i in alive}
            used = sum(nbytes for on, nbytes in self._created.values() if on == gpu)
            return self.gpu_bytes - self.taken_by_others - used

    def touch(self, gpu, address, nbytes, *, write):
        """The host address of device bytes, if the GPU may use them so."""
        start = address - BIAS
        if self._registration(start, nbytes):
            return start
        for page in range(address - address % GRANULARITY, address + nbytes, GRANULARITY):
            base = next(
                (b for b in range(page, page - (64 << 20), -GRANULARITY) if b in self.mappings), 0
            )
            mapping = self.mappings.get(base)
            require(mapping and page < base + mapping.nbytes, "the range is not mapped")
            require(mapping.gpu == gpu, "the range is on another GPU")
            require(mapping.access >= (3 if write else 1), "the mapping does not allow that access")
        return start

    def drain(self, gpu):
        with self.lock:
            queue, self.queues[gpu] = self.queues[gpu], []
            for action, _ in queue:
                action()

    def launch(self, gpu, extents):
        """A kernel. It follows the queued copies, and is unfinished until a synchronisation."""
        with self.lock:
            touched = {extent for _, extents in self.queues[gpu] for extent in extents}
            self.drain(gpu)
            self.queues[gpu].append((lambda: None, touched.union(extents)))

    def _require_idle(self, address, nbytes):
        for _, extents in itertools.chain(*self.queues, *self.streams.values()):
            busy = any(start < address + nbytes and address < start + n for start, n in extents)
            require(not busy, "queued work uses the range")

    def _registration(self, host, nbytes):
        return any(
            base <= host and host + nbytes <= base + n for base, n in self.registered.items()
        )

    def _is_pinned(self, host, nbytes):
        require(0 < host < BIAS, "that is no host address")
        meets = any(base < host + nbytes and host < base + n for base, n in self.registered.items())
        require(not meets or self._registration(host, nbytes), "the copy spans registrations")
        return meets

    def _queue(self, action, *extents):
        self.queues[self.gpu].append((action, extents))

    def _handle(self, fd):
        self.handles[handle := next(self._numbers)] = fd
        return (api.CUmemGenericAllocationHandle(handle),)

    def _located(self, described):
        require(
            described.location.type == api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, "type"
        )
        require(described.location.id == self.gpu, "the location is another GPU")

    def cuInit(self, flags):
        if not self.uuids:
            raise Refused(Result.CUDA_ERROR_NO_DEVICE)
        self._initialised = True

    def cuDeviceGetCount(self):
        return (len(self.uuids),)

    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < len(self.uuids), "no such GPU")
        return (api.CUdevice(ordinal),)

    def cuDeviceGetUuid(self, device):
        return (SimpleNamespace(bytes=self.uuids[int(device)].encode() * 16),)

    def cuDeviceGetAttribute(self, attribute, device):
        require(int(attribute) in (102, 103), "an attribute that the double lacks")
        return (int(self.can_share),)

    def cuDevicePrimaryCtxRetain(self, device):
        self.contexts[int(device)] += 1
        return (api.CUcontext(int(device) + 1),)

    def cuDevicePrimaryCtxRelease(self, device):
        require(self.contexts[int(device)], "released more often than retained")
        self.contexts[int(device)] -= 1

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context) - 1)

    def cuCtxPopCurrent(self):
        require(self.stack, "this thread has no context")
        return (api.CUcontext(self.stack.pop() + 1),)

    def cuCtxSynchronize(self):
        self.drain(self.gpu)

    def cuStreamCreate(self, flags):
        require(self.gpu is not None and flags == 1, "it would wait for the default stream")
        self.streams[stream := next(self._numbers) + 2] = []
        return (api.CUstream(stream),)

    def cuStreamSynchronize(self, stream):
        require(self.gpu is not None and stream in self.streams, "no such stream")
        while self.streams[stream]:
            self.streams[stream].pop(0)[0]()

    def cuStreamDestroy(self, stream):
        require(self.gpu is not None and self.streams.pop(stream, True) == [], "it has work left")

    def cuMemGetInfo(self):
        return self.free_bytes(self.gpu), self.gpu_bytes

    def cuMemGetAllocationGranularity(self, properties, option):
        self._located(properties)
        return (GRANULARITY,)

    def cuMemAddressReserve(self, nbytes, alignment, hint, flags):
        require(nbytes and not nbytes % GRANULARITY and not flags, "size or flags")
        require(not alignment & (alignment - 1), "the alignment is no power of two")
        alignment = max(alignment, GRANULARITY)
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        addresses = mmap.mmap(-1, nbytes + alignment, flags, mmap.PROT_READ)
        start = np.frombuffer(addresses, np.uint8).ctypes.data
        address = start + -start % alignment + BIAS
        self.ranges[address] = nbytes, addresses
        return (api.CUdeviceptr(address),)

    def cuMemAddressFree(self, address, nbytes):
        require(self.ranges.get(address, (0,))[0] == nbytes, "not exactly a reserved range")
        require(not any(address <= at < address + nbytes for at in self.mappings), "still mapped")
        del self.ranges[address]

    def cuMemCreate(self, nbytes, properties, flags):
        require(nbytes and not nbytes % GRANULARITY and not flags, "size or flags")
        require(properties.type == api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, "type")
        require(properties.requestedHandleTypes == _BY_DESCRIPTOR, "it could not be exported")
        self._located(properties)
        at_most = self.taken_by_others + sum(size for _, size in self._created.values())
        if at_most + nbytes > self.gpu_bytes and nbytes > self.free_bytes(self.gpu):
            raise Refused(Result.CUDA_ERROR_OUT_OF_MEMORY)
        fd = os.memfd_create(f"gpu-{self.uuids[self.gpu]}")
        os.write(fd, _junk(nbytes))
        self._created[os.fstat(fd).st_ino] = self.gpu, nbytes
        return self._handle(fd)

    def cuMemRelease(self, handle):
        require(handle in self.handles, "a bad handle")
        os.close(self.handles.pop(handle))

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        require(handle in self.handles and kind is _BY_DESCRIPTOR and not flags, "bad arguments")
        return (os.dup(self.handles[handle]),)

    def cuMemImportFromShareableHandle(self, fd, kind):
        require(kind is _BY_DESCRIPTOR, "the kind of handle")
        name = os.readlink(f"/proc/self/fd/{fd}")
        require(name.startswith(f"/memfd:gpu-{self.uuids[self.gpu]}"), "another GPU's memory")
        return self._handle(os.dup(fd))

    def cuMemMap(self, address, nbytes, offset, handle, flags):
        require(handle in self.handles and not offset and not flags, "handle, offset or flags")
        status = os.fstat(self.handles[handle])
        require(not address % GRANULARITY and nbytes == status.st_size, "not a whole handle")
        ranges = self.ranges.items()
        require(any(a <= address <= a + n - nbytes for a, (n, _) in ranges), "not reserved")
        taken = (a < address + nbytes and address < a + m.nbytes for a, m in self.mappings.items())
        require(not any(taken), "mapped already")
        both = mmap.PROT_READ | mmap.PROT_WRITE
        _libc.mmap(
            address - BIAS, nbytes, both, mmap.MAP_SHARED | _MAP_FIXED, self.handles[handle], 0
        )
        self.mappings[address] = Mapping(nbytes, status.st_ino, self.gpu)

    def cuMemSetAccess(self, address, nbytes, accesses, count):
        require(isinstance(accesses, list) and len(accesses) == count == 1, "a list of one")
        self._located(accesses[0])
        self._whole_mapping(address, nbytes).access = int(accesses[0].flags)

    def cuMemUnmap(self, address, nbytes):
        self._whole_mapping(address, nbytes)
        self._require_idle(address, nbytes)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _libc.mmap(address - BIAS, nbytes, mmap.PROT_READ, flags, -1, 0)
        del self.mappings[address]

    def _whole_mapping(self, address, nbytes):
        mapping = self.mappings.get(address)
        require(mapping and mapping.nbytes == nbytes, "not a whole mapping")
        return mapping

    def cuMemHostRegister(self, host, nbytes, flags):
        require(self.gpu is not None and nbytes and flags & 1, "size, or not portable")
        require(not self._is_pinned(host, nbytes), "registered already")
        if not self.can_register:
            raise Refused(Result.CUDA_ERROR_NOT_SUPPORTED)
        self.registered[host] = nbytes

    def cuMemHostUnregister(self, host):
        require(self.gpu is not None and host in self.registered, "not a registration's base")
        self._require_idle(host + BIAS, self.registered[host])
        del self.registered[host]

    def cuMemHostGetDevicePointer(self, host, flags):
        require(self.gpu is not None and self._registration(host, 1), "not registered")
        return (api.CUdeviceptr(host + BIAS),)

    def cuMemcpyDtoD(self, target, source, nbytes):
        require(abs(target - source) >= nbytes, "the ranges overlap")
        to = self.touch(self.gpu, target, nbytes, write=True)
        of = self.touch(self.gpu, source, nbytes, write=False)
        self._queue(lambda: ctypes.memmove(to, of, nbytes), (target, nbytes), (source, nbytes))

    def cuMemcpyHtoDAsync(self, target, host, nbytes, stream):
        to = self.touch(self.gpu, target, nbytes, write=True)
        # Pinned memory is read when the copy's turn comes, and other memory at once.
        source = host if self._is_pinned(host, nbytes) else ctypes.string_at(host, nbytes)
        extents = (target, nbytes), (host + BIAS, nbytes)
        self._queue(lambda: ctypes.memmove(to, source, nbytes), *extents)

    def cuMemcpyDtoHAsync(self, host, source, nbytes, stream):
        of = self.touch(self.gpu, source, nbytes, write=False)
        require(self._is_pinned(host, nbytes), "a copy to pageable memory cannot overlap anything")
        extents = (source, nbytes), (host + BIAS, nbytes)
        queue = self.streams[stream] if stream else self.queues[self.gpu]
        queue.append((lambda: ctypes.memmove(host, of, nbytes), extents))

    def cuMemsetD8(self, target, value, nbytes):
        to = self.touch(self.gpu, target, nbytes, write=True)
        self._queue(lambda: ctypes.memset(to, value, nbytes), (target, nbytes))


_checked = set()


@functools.cache
def _junk(nbytes):
    return bytes([JUNK]) * nbytes
