"""Times contenders in turns, so that a noisy moment hits them alike, and reports their ratio."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Sample:
    """Repeated measurements of one quantity, of which less is better."""

    label: str
    values: list[float]
    unit: str = "s"

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        if self.unit != "s":
            return f"{self.label} {self.median:,.1f} {self.unit}"
        scale, unit = (1e6, "µs") if self.median < 1e-3 else (1e3, "ms")
        text = f"{self.label} {self.median * scale:,.1f} {unit}"
        if len(self.values) < 4:
            return text
        low, _, high = statistics.quantiles(self.values, n=4)
        return f"{text} ± {50 * (high - low) / self.median:.0f}%"


@dataclass(frozen=True)
class Row:
    """`ratio` is the peer's cost over tensord's: above 1, tensord is ahead."""

    work: str
    ours: Sample
    peer: Sample
    target: float | None
    limit: float | None = None  # A target for tensord's own cost, in place of one for the ratio.

    @property
    def ratio(self) -> float:
        return self.peer.median / self.ours.median

    def __str__(self) -> str:
        verdict = ""
        if self.target is not None:
            verdict = (
                f"{round(self.target, 2):g}, {'met' if self.ratio >= self.target else 'MISSED'}"
            )
        if self.limit is not None:
            limit = str(Sample("under", [self.limit], self.ours.unit))
            verdict = f"{limit}, {'met' if self.ours.median < self.limit else 'MISSED'}"
        ours = str(self.ours).strip()
        return f"| {self.work} | {ours} | {self.peer} | {self.ratio:.2f} | {verdict} |"


HEADER = "| work | tensord | beside | ratio | target |\n| --- | --- | --- | --- | --- |"


def take_turns(
    contenders: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = 15,
    repeats: int = 1,
    check: Callable[[Any], bool] | None = None,
    between: Callable[[str], object] = lambda _: None,
) -> dict[str, Sample]:
    """Seconds a call. Two first rounds warm up; `check` and `between` run outside the clock.

    Each later round has its own order, since a contender inherits the last one's caches and pages.
    """
    lineup, order = list(contenders.items()), random.Random(0)
    samples = {label: Sample(label, []) for label in contenders}
    for turn in range(-2, rounds):
        for label, run in lineup:
            between(label)
            start = time.perf_counter()
            for _ in range(repeats):
                result = run()
            elapsed = time.perf_counter() - start
            if check is not None and not check(result):
                raise RuntimeError(f"{label} returned a wrong value")
            del result
            if turn >= 0:
                samples[label].values.append(elapsed / repeats)
        order.shuffle(lineup)
    return samples
