"""`tensord check-gpu`."""

import os

import pytest

from gpu.gpus import need_a_gpu
from harness import ROOT, finish, python, run_command

SCRIPT = """
from gpu.driver_double import DriverDouble
from gpu.cupy_double import make_cupy
from gpu.torch_double import make_torch
from tensord._common.cuda import Gpu
from tensord_server.cli.app import run
with DriverDouble().installed() as driver:
    sys.modules.update(cupy=make_cupy(driver), torch=make_torch(driver))
    if sys.argv[1] == "faulty":
        download = Gpu.download
        Gpu.download = lambda gpu, to, of, n, *own: download(gpu, to, of, n - 4 * len(own), *own)
    print(run(["check-gpu", "--size", "4MiB"]), driver.broken)
"""


@pytest.mark.parametrize("is_faulty", [False, True])
def test_it_says_what_works(is_faulty):
    pytest.importorskip("cuda.bindings.driver")
    script = f"sys.path.insert(0, {str(ROOT / 'tests')!r})\n{SCRIPT}"
    _, *rows, end = finish(python(script, "faulty" * is_faulty, env=os.environ)).splitlines()
    failed = [row.split("  ")[0] for row in rows if "  ok" not in row]
    assert (len(rows), failed) == (8, ["publish from torch to cpu"] * is_faulty)
    assert (sum("GB/s" in row for row in rows), end) == (5 - is_faulty, f"{int(is_faulty)} []")


@pytest.mark.gpu
def test_it_passes_on_a_gpu():
    need_a_gpu()
    result = run_command("check-gpu", "--size", "16MiB")
    assert (result.returncode, "FAILED" in result.stdout) == (0, False), result.stdout


def test_it_names_a_gpu_that_is_not_there():
    result = run_command("check-gpu", "--gpu", "99")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
