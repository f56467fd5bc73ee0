"""`tensord check-gpu`: a short self-test on a GPU, with a server of its own."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import numpy as np
from typer import Option

import tensord
from tensord import NotFound, TensordError
from tensord._common.sizes import parse_size
from tensord_server.cli.output import columns, counted

_BLOCKS = 16


class _Skipped(Exception):
    """A check needs something that is not installed."""


def check_gpu(
    gpu: Annotated[int, Option(envvar="TENSORD_GPU", min=0, help="The GPU's ordinal.")] = 0,
    size: Annotated[
        str, Option("--size", envvar="TENSORD_SIZE", metavar="SIZE", help="Of each transfer.")
    ] = "256MiB",
) -> None:
    """Try a GPU, and print what works and how fast. It needs about six times SIZE there."""
    from tensord_server import Server

    nbytes = max(parse_size(size) >> 21, 1) << 21
    capacity, rows = 4 * nbytes + (64 << 20), [["CHECK", "RESULT", "RATE"]]
    with ExitStack() as stack:
        places = dict.fromkeys((f"gpu:{gpu}", "gpu_pinned", "cpu"), capacity)
        address = stack.enter_context(Server(places)).address
        checks = _Checks(stack.enter_context(tensord.connect(address)), gpu, nbytes)
        for name, check in checks.all().items():
            try:
                seconds = check()
                rows.append([name, "ok", f"{nbytes / seconds / 1e9:.1f} GB/s" if seconds else ""])
            except _Skipped as cause:
                rows.append([name, f"skipped: {cause}", ""])
            except Exception as error:
                rows.append([name, f"FAILED: {type(error).__name__}: {error}"[:300], ""])
            with suppress(NotFound):
                checks.store.delete_all("check")
    print(*columns(rows), sep="\n")
    if failed := sum(row[1].startswith("FAILED") for row in rows):
        raise TensordError(f"{counted(failed, 'check')} failed")


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Returns the result and the time of a third run, since the first two get new pages."""
    for _ in range(2):
        work()
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class _Checks:
    """Each check returns the seconds of its transfer, or 0 if it has none."""

    def __init__(self, store: tensord.Store, gpu: int, nbytes: int) -> None:
        self.store = store
        self._place, self._device = f"gpu:{gpu}", f"cuda:{gpu}"
        self._value = np.random.default_rng(0).integers(0, 1 << 20, nbytes // 4, np.int32)

    def all(self) -> dict[str, Callable[[], float]]:
        return {
            "feed from the host": self._feed,
            "fetch to the host": self._fetch,
            "fetch through gpu_pinned": lambda: self._fetch("gpu_pinned"),
            "compute on the GPU": self._compute,
            "compact and release": self._compact,
            "share with torch": self._share,
            "publish from torch to the GPU": lambda: self._publish(self._place),
            "publish from torch to cpu": lambda: self._publish("cpu"),
        }

    def _expect(self, found: Any, expected: Any = None) -> None:
        if not np.array_equal(found, self._value if expected is None else expected):
            raise TensordError("the values are wrong")

    def _fed(self) -> Any:
        return self.store.feed("check/x", self._value, self._place)

    def _feed(self) -> float:
        x, seconds = _timed(self._fed)
        self._expect(x.fetch())
        return seconds

    def _fetch(self, through: str = "") -> float:
        x = self._fed()
        found, seconds = _timed(lambda: (x.to(through) if through else x).fetch())
        self._expect(found)
        return seconds

    def _compute(self) -> float:
        self._expect((self._fed()[:4096] * 3).sum().fetch(), (self._value[:4096] * 3).sum())
        return 0

    def _compact(self) -> float:
        parts = np.array_split(self._value[1:], _BLOCKS)  # None keeps to the pages.
        for number, part in enumerate(parts):
            self.store.feed(f"check/{number % 2}/{number}", part, self._place)
        self.store.delete_all("check/0")
        self.store.compact(self._place)
        for number in range(1, _BLOCKS, 2):
            self._expect(self.store.fetch(f"check/1/{number}"), parts[number])
        self.store.delete_all("check")
        self.store.release(self._place)
        self._expect(self.store.stats(self._place).reserved_bytes, 0)
        return 0

    def _torch(self) -> Any:
        try:
            import torch
        except ImportError:
            raise _Skipped("PyTorch is not installed") from None
        if not torch.cuda.is_available():
            raise _Skipped("this PyTorch has no CUDA")
        return torch

    def _share(self) -> float:
        self._torch()
        if not (shared := self._fed().fetch(framework="torch")).is_cuda:
            raise TensordError("the tensor came as a copy on the host")
        self._expect(shared.cpu().numpy())
        return 0

    def _publish(self, place: str) -> float:
        tensor = self._torch().from_numpy(self._value).to(self._device)
        seconds = _timed(lambda: self.store.publish("check", {"x": tensor}, place))[1]
        self._expect(self.store.fetch("check/x"))
        return seconds
