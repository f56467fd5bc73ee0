"""A stand-in for CuPy on the driver's double, with only the functions listed here.

It computes with NumPy, and refuses what CuPy would: host arrays, dtypes that CuPy lacks, memory
that is not mapped, and another GPU's. Each array that it makes comes from the allocator in use,
and there is no default. Where CuPy leaves a result open, it gives the one that NumPy does not.
"""

import math
import operator
import threading
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np

from gpu.driver_double import BIAS, BrokenRule, host_bytes, require

byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 has moved it.

UFUNCS = """abs negative exp log sqrt add subtract multiply divide power equal not_equal less
    less_equal greater greater_equal maximum minimum isnan where invert bitwise_and bitwise_or
    bitwise_xor logical_or logical_and"""
FUNCTIONS = """sum mean min max sort append concatenate take_along_axis flatnonzero count_nonzero
    broadcast_to any all"""
METHODS = "reshape astype argmax argsort any sum cumsum"
OPERATORS = "add sub mod and or lt le gt ge eq iand ior invert getitem"
ATOMIC = ("int32", "uint32", "uint64", "float16", "float32", "float64")


def has_dtype(dtype):
    return dtype.isbuiltin == 1 or dtype.name == "bfloat16"


def make_cupy(driver):
    thread = threading.local()

    @contextmanager
    def setting(name, value):
        before = getattr(thread, name, None)
        setattr(thread, name, value)
        try:
            yield
        finally:
            setattr(thread, name, before)

    @contextmanager
    def recorded():
        try:
            yield
        except BrokenRule as rule:
            driver.broken.append(f"CuPy: {rule}")
            raise

    class ndarray:
        __array_ufunc__ = None

        def __init__(self, shape, dtype, memptr, strides=None):
            with recorded():
                require(has_dtype(np.dtype(dtype)), f"there is no {dtype}")
            self.memory, itemsize = memptr.memory, np.dtype(dtype).itemsize
            spans = [(n - 1) * stride for n, stride in zip(shape, strides or (), strict=False)]
            low = sum(span for span in spans if span < 0)
            size = sum(map(abs, spans)) + itemsize if strides else math.prod(shape) * itemsize
            if 0 in shape:
                self.values = np.empty(shape, dtype)
            else:
                memory = host_bytes(memptr.address + low - BIAS, size)
                self.values = np.ndarray(shape, dtype, memory, -low, strides)

        def __getattr__(self, name):
            if name in ("shape", "dtype", "size", "ndim", "nbytes", "strides", "flags"):
                return getattr(self.values, name)
            if name in METHODS.split():
                return lambda *a, **k: kernel(getattr(np.ndarray, name), self, *a, **k)
            if name == "real":
                return kernel(np.real, self)
            raise AttributeError(name)

        def __array__(self, *_, **__):
            with recorded():
                require(False, "a device array was taken for a host one")

        def __len__(self):
            return len(self.values)

        def __bool__(self):
            return bool(unwrap(self, []))

        def __int__(self):
            return int(unwrap(self, []))

        def __rsub__(self, other):
            return kernel(operator.sub, other, self)

        def __setitem__(self, index, value):
            def assign(target, index, value):
                if isinstance(index, np.ndarray) and index.ndim:  # Of repeats, the first stays.
                    index, value = index[::-1], np.broadcast_to(value, target[index].shape)[::-1]
                    index, value = (np.flip(x, tuple(range(1, index.ndim))) for x in (index, value))
                target[index] = value

            kernel(assign, self, index, value)

    for name in OPERATORS.split():
        function = getattr(operator, f"__{name}__")
        setattr(ndarray, f"__{name}__", lambda *a, function=function: kernel(function, *a))

    def unwrap(value, used):
        if type(value) in (list, tuple):
            return type(value)(unwrap(item, used) for item in value)
        with recorded():
            require(not isinstance(value, np.ndarray), "a host array was given to a kernel")
            if isinstance(value, np.generic | np.dtype):
                require(has_dtype(np.result_type(value)), f"there is no {value!r}")
            if not isinstance(value, ndarray):
                return value
            require(value.memory.gpu == getattr(thread, "gpu", None), "not the current gpu")
            extents = []
            if value.size:
                low, high = byte_bounds(value.values)
                extents.append((low + BIAS, high - low))
                with driver.lock:
                    driver.touch(thread.gpu, *extents[0], write=True)
            driver.launch(thread.gpu, extents)
        used.append(value)
        return value.values

    def kernel(function, *arguments, **options):
        used = []
        result = function(
            *unwrap(arguments, used), **{k: unwrap(v, used) for k, v in options.items()}
        )
        if result is None:
            return None
        result = np.asarray(result)
        for source in used:
            if result is source.values:
                return source
            if np.may_share_memory(result, source.values):
                view = object.__new__(ndarray)
                view.memory, view.values = source.memory, result
                return view
        with recorded():
            require(getattr(thread, "allocator", None), "an array outside the place's capacity")
        made = ndarray(result.shape, result.dtype, thread.allocator(result.nbytes))
        unwrap(made, [])[...] = result
        return made

    def add_at(target, rows, values):
        with recorded():
            require(target.dtype.name in ATOMIC, f"add.at has no {target.dtype}")
        kernel(np.add.at, target, rows, values)

    def matmul(left, right, out):
        cupy.cublas_threads.add(threading.current_thread())
        return kernel(np.matmul, left, right, out=out)

    def take(array, indices, axis=None, out=None):
        return kernel(np.take, array, indices, axis=axis, out=out)

    def copyto(target, source, casting="same_kind"):
        kernel(np.copyto, target, source, casting=casting)

    def unowned_memory(address, nbytes, owner, device_id):
        return SimpleNamespace(address=address, owner=owner, gpu=device_id)

    cupy = ModuleType("cupy")
    for name in (UFUNCS + " " + FUNCTIONS).split():
        setattr(cupy, name, lambda *a, name=name, **k: kernel(getattr(np, name), *a, **k))
    cupy.ndarray, cupy.take, cupy.copyto, cupy.add.at = ndarray, take, copyto, add_at
    cupy.matmul, cupy.cublas_threads = matmul, set()  # Each has a handle of its own.
    cupy.cuda = SimpleNamespace(
        Device=lambda gpu: SimpleNamespace(use=lambda: setattr(thread, "gpu", gpu)),
        using_allocator=lambda allocator: setting("allocator", allocator),
        UnownedMemory=unowned_memory,
        MemoryPointer=lambda memory, at: SimpleNamespace(
            memory=memory, address=memory.address + at
        ),
    )
    return cupy
