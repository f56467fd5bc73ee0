"""What the GPU tests run on: the doubles, or a real GPU."""

import gc
import importlib.util
import sys
from contextlib import contextmanager

import pytest

import tensord
from harness import PAGE
from tensord._common.cuda import Driver


@contextmanager
def doubled(**options):
    """Installs the doubles. Afterwards no rule may be broken, and nothing left on the GPUs."""
    pytest.importorskip("cuda.bindings.driver", reason="the double stands behind cuda-bindings")
    from gpu.cupy_double import make_cupy
    from gpu.driver_double import DriverDouble

    with DriverDouble(**options).installed() as driver, pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", make_cupy(driver))
        yield driver
        gc.collect()
    assert driver.broken == []
    assert [driver.handles, driver.mappings, driver.ranges, driver.registered] == [{}] * 4
    assert not any(driver.contexts)


def need_a_gpu():
    try:
        Driver().gpu(0)
    except tensord.InvalidArgument as error:
        pytest.skip(f"no real GPU: {str(error).partition(':')[0]}")
    if not importlib.util.find_spec("cupy"):
        pytest.skip("a real GPU needs the extra `gpu`")


def free_bytes():
    """Of gpu 0, by the driver's own count."""
    gpu = Driver().gpu(0)
    try:
        return gpu.memory()[0]
    finally:
        gpu.close()


def assert_release_returns(store, double, at_least):
    """A real GPU's figure also moves with the driver's own page tables."""
    before = free_bytes()
    released = store.release("gpu:0").released_bytes
    assert released >= at_least
    assert abs(free_bytes() - before - released) <= (0 if double else PAGE)


class OnGpu(tensord.Store):
    """A client whose default place is gpu:0, so that the tests written for `cpu` run there."""

    def feed(self, name, value, place="gpu:0", **options):
        return super().feed(name, value, place, **options)

    def create(self, name, shape, dtype, place="gpu:0", **options):
        return super().create(name, shape, dtype, place, **options)

    def declare(self, name, shape, dtype, place="gpu:0", **options):
        return super().declare(name, shape, dtype, place, **options)

    def stats(self, place="gpu:0"):
        return super().stats(place)
