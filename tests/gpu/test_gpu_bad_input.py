"""A GPU that cannot be had is named as the cause, and the other places go on working."""

import subprocess
import sys

import numpy as np
import pytest

import tensord
from gpu.gpus import doubled
from harness import MIB, TENSORD, assert_same, random_bytes
from tensord._common.cuda import Driver
from tensord_server import Server


def test_serve_says_that_there_is_no_driver():
    pytest.importorskip("cuda.bindings.driver")
    from gpu.driver_double import has_real_driver

    if has_real_driver():
        pytest.skip("this machine has a driver")
    command = [TENSORD, "serve", "--listen", "127.0.0.1:0", "--place", "gpu:0=64MiB"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "cannot serve gpu:0: there is no NVIDIA driver" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(tensord.InvalidArgument, match="gpu_pinned: there is no NVIDIA driver"):
        Server({"gpu_pinned": "8MiB"})


@pytest.mark.parametrize("module", ["cupy", "cuda.bindings"])
def test_a_missing_extra(module):
    with doubled(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        with pytest.raises(tensord.InvalidArgument, match=r"gpu:0.*tensord\[gpu\]"):
            Server({"cpu": "8MiB", "gpu:0": "8MiB"})


@pytest.mark.parametrize(
    ("uuids", "places", "cause"),
    [
        ("", {"gpu:0": "8MiB"}, "gpu:0: CUDA has no GPU.*NO_DEVICE"),
        ("ab", {"gpu:0": "8MiB", "gpu:2": "8MiB"}, "gpu:2: there is no GPU 2.* sees 2"),
        ("a", {"gpu:0": "2GiB"}, "gpu:0: the GPU has 1.0 GiB in all"),
        ("a", {"gpu:0": "4MiB"}, "gpu:0 needs a capacity of at least"),
    ],
)
def test_a_gpu_that_is_not_there(uuids, places, cause):
    with doubled(uuids=uuids), pytest.raises(tensord.InvalidArgument, match=cause):
        Server(places)


def test_a_driver_that_cannot_run_cupys_kernels(monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("cudaErrorInsufficientDriver")

    with doubled():
        monkeypatch.setattr(sys.modules["cupy"], "multiply", too_old)
        with pytest.raises(tensord.InvalidArgument, match=r"gpu:0.*InsufficientDriver.*gpu-cu12"):
            Server({"gpu:0": "8MiB"})


@pytest.mark.parametrize("function", ["multiply", "max"], ids=["at all", "in one function"])
def test_a_cupy_without_bfloat16_leaves_it_to_the_host(monkeypatch, function):
    with doubled():
        real = getattr(sys.modules["cupy"], function)

        def picky(x, *arguments, **options):
            if x.dtype.name == "bfloat16":
                raise TypeError("Wrong type of arguments")
            return real(x, *arguments, **options)

        monkeypatch.setattr(sys.modules["cupy"], function, picky)
        with Server({"gpu:0": "8MiB"}) as server, tensord.connect(server.address) as store:
            x = store.feed("x", np.arange(4.0), "gpu:0").astype("bfloat16")
            assert (x * 2).max().fetch() == 6


def test_a_gpu_without_virtual_memory():
    with doubled() as driver:
        driver.can_share = False
        with pytest.raises(tensord.InvalidArgument, match=r"gpu 0 lacks .*VIRTUAL_MEMORY"):
            Server({"gpu:0": "8MiB"})


def test_a_gpu_that_another_program_has_filled():
    value = random_bytes(9 * MIB)
    with doubled(gpu_bytes=64 * MIB) as driver:
        driver.taken_by_others = 64 * MIB
        with pytest.raises(tensord.OutOfMemory, match=r"cannot serve gpu:0.*other programs"):
            Server({"gpu:0": "32MiB"})
        driver.taken_by_others = 56 * MIB
        with Server({"gpu:0": "32MiB"}) as server, tensord.connect(server.address) as store:
            with pytest.raises(tensord.OutOfMemory, match=r"only 6\.0 MiB.*other programs"):
                store.feed("x", value, "gpu:0")
            assert (store.stats("gpu:0").reserved_bytes, driver.free_bytes(0)) == (0, 6 * MIB)
            assert_same(store.feed("x", value, "cpu").fetch(), value)
            driver.taken_by_others = 0
            assert_same(store["x"].to("gpu:0").fetch(), value)


def test_pinned_memory_makes_no_context_on_a_gpu_that_is_not_served():
    with doubled() as driver, Server({"gpu_pinned": "8MiB", "gpu:1": "8MiB"}):
        assert driver.contexts[0] == 0


MISTAKES = {
    "overlap": lambda gpu, at: gpu.copy(at + 8, at, 16),
    "not mapped": lambda gpu, at: gpu.zero(at + 2 * MIB - 1, 2),
    "whole mapping": lambda gpu, at: gpu.unmap(at, MIB),
    "queued work": lambda gpu, at: (gpu.zero(at, 8), gpu.unmap(at, 2 * MIB)),
    "size": lambda gpu, at: gpu.create(MIB),
    "still mapped": lambda gpu, at: gpu.unreserve(at, 4 * MIB),
    "no context": lambda gpu, at: gpu._driver.call("cuMemsetD8", at, 0, 8),
}


@pytest.mark.parametrize("rule", MISTAKES)
def test_the_double_is_strict(rule):
    with doubled() as driver:
        from gpu.driver_double import BIAS, JUNK, host_bytes

        gpu = Driver().gpu(0)
        at, handle = gpu.reserve(4 * MIB, 0), gpu.create(2 * MIB)
        gpu.map(at, 2 * MIB, handle, writable=True)
        gpu.zero(at + MIB, 1)
        assert np.all(host_bytes(at - BIAS, 2 * MIB) == JUNK)
        with pytest.raises(tensord.TensordError):
            MISTAKES[rule](gpu, at)
        assert rule in driver.broken.pop()
        gpu.synchronize()
        assert host_bytes(at + MIB - BIAS, 2).tolist() == [0, JUNK]
        gpu.unmap(at, 2 * MIB)
        gpu.release(handle)
        gpu.unreserve(at, 4 * MIB)
        gpu.close()
