"""Server-side operations beside the same library call in this process."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tensord
from benchmarks.measure import MIB, Row, take_turns
from benchmarks.servers import tensord_server


def _row(
    work: str, ours: Callable[[], Any], label: str, peer: Callable[[], Any], target: float
) -> Row:
    if not np.array_equal(np.asarray(ours()), np.asarray(peer())):
        raise RuntimeError(f"{work}: the results differ")
    samples = take_turns({"": ours, label: peer})
    return Row(work, samples[""], samples[label], target)


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    vocabulary = ["The Quick Brown Fox", "Größere Städte", "ПРИВЕТ, Мир", "Tensor Memory Service"]
    words = [f"{vocabulary[i % 4]} {i}" for i in range(1_000_000)]
    arrow = pa.array(words, pa.large_string())
    numbers = rng.random(256 * MIB // 4, np.float32)
    few = words[:100_000]
    with tensord_server("2GiB") as server, tensord.connect(server.address) as store:
        text, dense = store.feed("words", arrow), store.feed("numbers", numbers)
        yield _row(
            "lower of 1,000,000 strings",
            lambda: text.lower().fetch(framework="arrow"),
            "pyarrow",
            lambda: pc.utf8_lower(arrow),
            0.7,
        )
        yield _row(
            "cast 256 MiB of float32 to float16",
            lambda: dense.astype("float16").fetch(),
            "NumPy",
            lambda: numbers.astype("float16"),
            0.8,
        )
        yield _row("sum of 256 MiB", lambda: dense.sum().fetch(), "NumPy", numbers.sum, 0.8)
        yield _row(
            "feed and fetch 100,000 strings",
            lambda: store.feed("few", few).fetch(),
            "pyarrow list, array, list",
            lambda: pa.array(few).to_pylist(),
            1 / 3,
        )
