"""tensord beside its first release, which comes from git history: the catalog, and all other work.

Each has a process of `release_jobs.py`, with a client and servers of its own, and they take turns.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import Row, Sample
from benchmarks.servers import RELEASE, release_environment

_NO_WORSE = 1 / 1.1
_STALL_S = 0.025
_STALLS = {
    "republish": "100,000 names are republished",
    "read": "they are read",
    "delete": "they are deleted",
    "snapshot": "a snapshot writes them",
    "expire": "30,000 names expire together",
}
_OTHERS = {
    "fetch_again": "fetch 1 KiB again, unchanged",
    "fetch_small": "fetch 1 KiB, first time",
    "feed_small": "feed 1 KiB",
    "fetch_large": "fetch 256 MiB, first time",
    "feed_large": "feed 256 MiB into warm pages",
    "fetch_model": "fetch a set of 272 tensors",
    "publish_model": "publish them into warm pages",
    "feed_remote": "direct lane, feed 256 MiB",
    "fetch_remote": "direct lane, fetch 256 MiB",
    "feed_grpc": "gRPC alone, feed 256 MiB",
    "fetch_grpc": "gRPC alone, fetch 256 MiB",
    "sum": "sum of 256 MiB",
    "lower": "lower of 100,000 strings",
    "compact": "Compact of 1 MiB blocks",
}

Ask = Callable[[str], float]


def run() -> Iterator[Row]:
    with release_environment() as old, _jobs(os.environ) as ours, _jobs(old) as theirs:
        yield from _rows(ours, theirs)


def _rows(ours: Ask, theirs: Ask) -> Iterator[Row]:
    def both(job: str, rounds: int, unit: str = "s") -> tuple[Sample, Sample]:
        samples = Sample("", [], unit), Sample(RELEASE, [], unit)
        for turn in range(rounds):
            for side in (0, 1) if turn % 2 else (1, 0):
                samples[side].values.append((ours, theirs)[side](job))
        return samples

    def stalls(where: str, rounds: int) -> Iterator[Row]:
        for job, text in _STALLS.items():
            new, old = both(f"stall_{job}", rounds)
            yield Row(f"longest call while {text}{where}", new, old, None, _STALL_S)

    for job, text in _OTHERS.items():
        yield Row(text, *both(job, 9), _NO_WORSE)
    yield Row("bookkeeping for a set's member", *both("member_bytes", 1, "B"), None, 300)
    yield Row("republish 100,000 names", *both("republish", 3), 3)
    yield from stalls("", 3)
    few, many = both("feed_watched_few", 5), both("feed_watched_many", 5)
    yield Row("feed under a watched prefix of 100,000 names", *many, None)
    yield Row("the same, beside one of 100", many[0], Sample("100 names", few[0].values), _NO_WORSE)
    both("add_million", 1)
    for verb in ("fetch", "feed"):
        yield Row(f"{verb} among 1,000,000 tensors", *both(f"{verb}_among", 9), _NO_WORSE)
    yield from stalls(", among 1,000,000", 1)


@contextmanager
def _jobs(environment: Mapping[str, str]) -> Iterator[Ask]:
    command = [sys.executable, str(Path(__file__).with_name("release_jobs.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def ask(job: str) -> float:
            assert process.stdout is not None
            print(job, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask
