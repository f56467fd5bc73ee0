"""Where one pull's time goes: its phases, and the bytes of each source as they arrive."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensord._common.dtypes import Array
from tensord.results import PullInfo, PullPhase, PullSource

_COUNTED_BYTES = 2 << 20  # A large tensor is counted in such steps, so a slow source shows at once.


@dataclass(slots=True)
class Meter:
    """The bytes of one kind from one source."""

    nbytes: int = 0
    seconds: float = 0.0  # Of the transfers that have ended.
    started: float = 0.0  # That of the one under way.

    def counting(self, arrays: Iterable[Array]) -> Iterator[Array]:
        """Yields the arrays in steps. Each counts once its successor is asked for."""
        for array in arrays:
            for start in range(0, len(array), _COUNTED_BYTES):
                yield (step := array[start : start + _COUNTED_BYTES])
                self.nbytes += step.nbytes


class Progress:
    def __init__(self) -> None:
        self.why_whole = ""
        self.is_abandoned = False  # Its copy is not to be kept.
        self._lock = threading.Lock()
        self._phases = [("queued", time.monotonic())]  # Each with its start.
        self._meters: dict[tuple[str, bool], list[Meter]] = {}
        self._ended = 0.0
        self._error = ""

    def enter(self, phase: str) -> None:
        with self._lock:
            self._phases.append((phase, time.monotonic()))

    def end(self, error: str) -> None:
        self._error, self._ended = error, time.monotonic()

    @contextmanager
    def metering(self, source: str, *, is_delta: bool = False) -> Iterator[Meter]:
        with self._lock:
            meters = self._meters.setdefault((source, is_delta), [])
            if (meter := next((one for one in meters if not one.started), None)) is None:
                meters.append(meter := Meter())
            meter.started = time.monotonic()
        try:
            yield meter
        finally:
            with self._lock:
                meter.seconds, meter.started = meter.seconds + time.monotonic() - meter.started, 0.0

    def info(self, prefix: str, revision: int, cause: str) -> PullInfo:
        with self._lock:
            now, lengths = self._ended or time.monotonic(), dict[str, float]()
            ends = [*(start for _, start in self._phases[1:]), now]
            for (name, start), end in zip(self._phases, ends, strict=True):
                lengths[name] = lengths.get(name, 0.0) + end - start
            sources = [
                PullSource(
                    *key,
                    sum(x.nbytes for x in meters),
                    max(x.seconds + (x.started and now - x.started) for x in meters),
                )
                for key, meters in self._meters.items()
                if any(x.nbytes or x.started for x in meters)
            ]
        phases = tuple(PullPhase(*one) for one in lengths.items())
        used = sorted(sources, key=lambda x: x.rate)
        terms = not self._ended, phases, tuple(used), self.why_whole, self._error
        return PullInfo(prefix, revision, cause, *terms)
