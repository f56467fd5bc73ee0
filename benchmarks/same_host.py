"""The local lane beside Vineyard."""

import time
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.peers import Peer, vineyard_client, vineyard_peer
from benchmarks.servers import tensord_server
from tensord._common.dtypes import Array


def tensord_peer(store: tensord.Store) -> Peer:
    return Peer(partial(store.feed, "x"), partial(store.fetch, "x"))


def both_ways(
    peers: Mapping[str, Peer],
    array: Array,
    *,
    rounds: int = 15,
    repeats: int = 1,
    get_repeats: int = 1,
) -> tuple[dict[str, Sample], dict[str, Sample]]:
    """The times of puts, and of gets whose every byte is checked."""
    puts = take_turns(
        {label: partial(peer.put, array) for label, peer in peers.items()},
        rounds=rounds,
        repeats=repeats,
        between=lambda label: peers[label].tidy(),
    )
    gets = take_turns(
        {label: peer.get for label, peer in peers.items()},
        rounds=rounds,
        repeats=get_repeats,
        check=lambda got: got.flags.c_contiguous and np.array_equal(got, array),
    )
    return puts, gets


def best(samples: Mapping[str, Sample], starting: str = "") -> Sample:
    """The fastest of the peers whose labels start so. tensord's own label is empty."""
    found = (s for label, s in samples.items() if label and label.startswith(starting))
    return min(found, key=lambda sample: sample.median)


def run() -> Iterator[Row]:
    large = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    with (
        tensord_server("2GiB") as server,
        tensord.connect(server.address) as store,
        vineyard_peer() as vineyard,
    ):
        peers = {"": tensord_peer(store), "Vineyard": vineyard}
        puts, gets = both_ways(peers, large, rounds=11, get_repeats=50)
        yield Row("fetch 256 MiB", gets[""], gets["Vineyard"], 10)
        yield Row("feed 256 MiB into warm pages", puts[""], puts["Vineyard"], 1.2)
    yield _new_pages(large)
    yield _trimmed(large[: 64 * KIB])


def _new_pages(array: Array) -> Row:
    """Both servers keep every array, so each one lands on pages that were never used."""
    with (
        tensord_server("2GiB") as server,
        tensord.connect(server.address) as store,
        vineyard_peer() as vineyard,
    ):
        samples = take_turns(
            {
                "": lambda: store.feed(str(time.monotonic_ns()), array),
                "Vineyard": lambda: vineyard.put(array),
            },
            rounds=5,
        )
    return Row("feed 256 MiB into new pages", samples[""], samples["Vineyard"], 2)


def _trimmed(array: Array) -> Row:
    """The target, 1.03 times the live bytes plus 4 MiB, is put as a ratio to Vineyard's."""
    count = 4096
    with tensord_server("256MiB") as server, tensord.connect(server.address) as store:
        for number in range(count):
            store.feed(str(number), array)
        for number in range(0, count, 2):
            store.delete(str(number))
        store.compact()
        ours = Sample("", [server.kernel_bytes() / MIB], "MiB")
    with vineyard_client() as (client, running):
        ids = [client.put(array) for _ in range(count)]
        client.delete(ids[::2])
        client.memory_trim()
        theirs = Sample("Vineyard", [running.status_bytes("RssShmem") / MIB], "MiB")
        theirs.values[0] = max(theirs.values[0], running.kernel_bytes() / MIB)
    allowed = 1.03 * count / 2 * array.nbytes / MIB + 4
    work = "memory held with every other of 4,096 tensors of 64 KiB deleted"
    return Row(work, ours, theirs, theirs.median / allowed)
