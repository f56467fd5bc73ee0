"""A server's pull beside a client's remote fetch, and what etcd adds to a read and to a publish."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

import tensord
from benchmarks.measure import GIB, KIB, Row, Sample, take_turns
from benchmarks.servers import etcd, fetch_by_call, tensord_server

TENSORS = 64


def run() -> Iterator[Row]:
    whole = np.random.default_rng(0).integers(0, 256, GIB, np.uint8)
    given = {str(number): part for number, part in enumerate(np.split(whole, TENSORS))}
    with ExitStack() as stack:
        enter = stack.enter_context
        url = enter(etcd())
        source, puller = (enter(tensord_server("4GiB", "--etcd", url)).address for _ in range(2))
        publisher, reader = (enter(tensord.connect(address)) for address in (source, puller))
        remote = enter(tensord.connect(source, transport="remote"))

        def publish_anew(label: str) -> None:
            if label != "remote fetch":  # Deleting the set leaves the puller with nothing of it.
                publisher.delete_all("m")
                publisher.publish("m", given, replicas=1)
            if label == "new":
                reader.release()

        publisher.publish("m", given, replicas=1)
        pull = partial(reader.fetch_all, "m")
        samples = take_turns(
            {"warm": pull, "new": pull, "remote fetch": partial(remote.fetch_all, "m")},
            rounds=9,
            between=publish_anew,
            check=lambda found: all(np.array_equal(found[key], given[key]) for key in given),
        )
        for pages in ("warm", "new"):
            ours, fetch = Sample("", samples[pages].values), samples["remote fetch"]
            yield Row(f"pull 1 GiB in 64 tensors into {pages} pages, and map it", ours, fetch, 0.8)
        samples = take_turns(
            {
                "": lambda: publisher.publish("n", given, replicas=1),
                "local publish": lambda: publisher.publish("own", given),
            },
            rounds=9,
            between=lambda _: (
                publisher.publish("n", {}, replicas=1) and publisher.publish("own", {})
            ),
        )
        yield Row("publish 1 GiB with `replicas=1`", samples[""], samples["local publish"], 0.7)
        publisher.publish("small", {"x": whole[:KIB]}, replicas=2)
        reader.feed("x", whole[:KIB])
        small = {"": fetch_by_call(reader, "small/x"), "local tensor": fetch_by_call(reader, "x")}
        samples = take_turns(small, repeats=50)
        ours = Sample("", samples[""].values)
        yield Row("fetch 1 KiB of a set that the server holds", ours, samples["local tensor"], None)
