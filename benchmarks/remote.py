"""The direct lane and gRPC, beside Arrow Flight and a bare TCP socket, all on loopback."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import tensord
from benchmarks.measure import MIB, Row, Sample
from benchmarks.peers import flight_peer, socket_peer
from benchmarks.same_host import best, both_ways, tensord_peer
from benchmarks.servers import tensord_server

FLIGHT_BATCH_MIB = (1, 2, 4, 16)


def run() -> Iterator[Row]:
    large = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    with ExitStack() as stack:
        enter = stack.enter_context
        server = enter(tensord_server("1GiB"))
        peers = {
            transport: tensord_peer(enter(tensord.connect(server.address, transport=transport)))
            for transport in ("remote", "grpc")
        }
        peers["bare socket"] = enter(socket_peer())
        for size in FLIGHT_BATCH_MIB:
            peers[f"Flight ({size} MiB batches)"] = enter(flight_peer(size * MIB))
        measured = both_ways(peers, large, rounds=15)
    for verb, samples in zip(("feed", "fetch"), measured, strict=True):
        direct, alone = (Sample("", samples[name].values) for name in ("remote", "grpc"))
        yield Row(f"direct lane, {verb} 256 MiB", direct, best(samples, "Flight"), 1.3)
        yield Row(f"direct lane, {verb} 256 MiB", direct, samples["bare socket"], 0.8)
        yield Row(f"gRPC alone, {verb} 256 MiB", alone, best(samples, "Flight"), 0.6)
