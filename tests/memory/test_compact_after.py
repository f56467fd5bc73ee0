"""`--compact-after` packs a place that nobody asks it to."""

import random

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, ServerProcess, random_bytes, until
from tensord_server import Server
from tensord_server.memory import janitor


def fragment(store, count):
    values = {f"{n:04}": random_bytes(60 * KIB, n) for n in range(count)}
    store.feed_many(values)
    for name in list(values)[::2]:
        store.delete(name)
        del values[name]
    return values


def test_reserved_memory_falls_while_the_store_is_used():
    with ServerProcess("--compact-after", 0.1) as server, tensord.connect(server.address) as store:
        values = fragment(store, 2400)
        live = sum(value.nbytes for value in values.values())

        def is_packed():
            name = f"{rng.randrange(1, 2400, 2):04}"
            assert np.array_equal(store.fetch(name), values[name])
            store.feed("probe", name)
            return server.kernel_bytes() <= 1.05 * live

        rng = random.Random(0)
        until(is_packed, 60)
        assert np.array_equal(store.fetch_many(values), list(values.values()))


def test_it_gives_way_to_a_request(monkeypatch):
    monkeypatch.setattr(janitor, "_MAX_REST_S", 0.5)
    monkeypatch.setattr(janitor, "_REST", 10**6)
    with Server({"cpu": "64MiB"}, compact_after=0.5) as server:
        store, place = tensord.connect(server.address), server._store.pool.place("cpu")
        store.feed("packed", random_bytes(MIB))
        fragment(store, 1000)
        until(place._compacting.locked)
        with tensord.connect(server.address, timeout=60) as hasty:  # The whole would take minutes.
            assert hasty.feed("large", random_bytes(30 * MIB)).nbytes == 30 * MIB


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_bad_time(seconds):
    with pytest.raises(tensord.InvalidArgument, match="compact_after must be seconds above 0"):
        Server({"cpu": "8MiB"}, compact_after=seconds)
