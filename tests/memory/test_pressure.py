"""Whole requests on a place that is fragmented, pinned or going away."""

import threading

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, random_bytes, until
from tensord._transport import local
from tensord_server import Server


@pytest.fixture
def server():
    with Server({"cpu": "64MiB"}) as embedded:
        embedded._store.pool.place("cpu").room_wait_s = 0
        yield embedded


@pytest.fixture
def store(server):
    with tensord.connect(server.address) as client:
        yield client


def fragment(store):
    """Half of every page is free."""
    handles = [store.feed(f"t/{number}", random_bytes(MIB, number)) for number in range(64)]
    for handle in handles[1::2]:
        store.delete(handle.name)
    return handles[::2]


def test_an_expression_is_not_in_its_own_way(store):
    joined = tensord.concat([handle[: MIB // 8] for handle in fragment(store)]).fetch()
    assert_same(joined, np.concatenate([random_bytes(MIB // 8, n) for n in range(0, 64, 2)]))


def test_a_set_is_not_in_its_own_way(store):
    fragment(store)
    members = {str(number): random_bytes(int(0.55 * MIB), number) for number in range(32)}
    store.publish("set", members | {"z": random_bytes(6 * MIB)})
    assert_same(store.fetch("set/z"), random_bytes(6 * MIB))


def test_a_set_that_does_not_fit_reports_its_whole_size(store):
    members = {str(number): random_bytes(MIB, number) for number in range(40)}
    store.publish("set", members)
    with pytest.raises(tensord.OutOfMemory, match=r"set's 40\.0 MiB must fit beside"):
        store.publish("set", members)


def test_a_write_that_cannot_copy_blames_the_pin(store):
    table = store.create("table", 40 * MIB, "uint8")
    held = table.fetch()
    with pytest.raises(tensord.OutOfMemory, match="fetched arrays pin this tensor"):
        table[0] = 1
    assert held[0] == 0
    del held
    table[0] = 1


def test_equal_scalars_are_not_tied(store):
    store.publish("p", {"step": 0, "epoch": 0, "a": np.True_, "b": np.True_})
    assert len({info.holder_id for info in store.list("p")}) == 4


def test_a_stopping_server_keeps_a_block_that_a_client_still_fills(server, store, monkeypatch):
    copying, go_on, copy_all = threading.Event(), threading.Event(), local.copy_all

    def feed():
        with pytest.raises(tensord.Unavailable):
            store.feed("x", random_bytes(4 * MIB))

    monkeypatch.setattr(local, "copy_all", lambda c: (copying.set(), go_on.wait(), copy_all(c)))
    feeder = threading.Thread(target=feed)
    feeder.start()
    until(copying.is_set)
    server.stop()
    kept = server._store.pool.place("cpu").allocator.allocated_bytes
    go_on.set()
    feeder.join()
    assert kept == 4 * MIB
