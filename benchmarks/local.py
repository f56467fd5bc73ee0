"""The local lane beside a plain copy: what sharing costs on one host."""

from collections.abc import Iterator

import numpy as np

import tensord
from benchmarks.measure import MIB, Row, Sample, take_turns
from benchmarks.servers import fetch_by_call, tensord_server


def run() -> Iterator[Row]:
    large = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    target = np.ones_like(large)
    with tensord_server("1GiB") as server, tensord.connect(server.address) as store:
        store.feed("large", large)
        store.feed("small", large[:MIB])
        fetches = take_turns(
            {"256 MiB": fetch_by_call(store, "large"), "1 MiB": fetch_by_call(store, "small")},
            repeats=200,
            check=lambda array: np.array_equal(array, large[: len(array)]),
        )
        yield Row(
            "fetch 256 MiB, beside a fetch of 1 MiB",
            Sample("", fetches["256 MiB"].values),
            fetches["1 MiB"],
            0.5,
        )
        feeds = take_turns(
            {"": lambda: store.feed("large", large), "np.copyto": lambda: np.copyto(target, large)}
        )
        yield Row("feed 256 MiB into warm pages", feeds[""], feeds["np.copyto"], 0.8)
