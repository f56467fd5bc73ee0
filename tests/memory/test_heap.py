"""What a client can make large on the server's heap counts against the capacity, and comes back."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, ServerProcess, proc_status, random_bytes, until
from tensord.limits import MAX_LOD_OFFSETS
from tensord_server import Server

ROWS = 1 << 17
ONES = np.ones(ROWS, "u1")
LOD = [np.arange(ROWS + 1)]  # A MiB.


@pytest.fixture
def store():
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as client:
        server._store.pool.place("cpu").room_wait_s = 0
        yield client


def empty_sequences(store):
    if "source" not in store:
        store.feed("source", ONES[:0], lod=[[0, 0]])
    return store["source"].sequences(np.zeros(ROWS, "u1"))


GROWTHS = {
    "feed": lambda store, name: store.feed(name, ONES, lod=LOD),
    "set_lod": lambda store, name: store.declare(name, ROWS, "uint8").set_lod(LOD),
    "publish": lambda store, name: store.publish(name, {"x": ONES}, lod={"x": LOD}),
    "sequences": lambda store, name: empty_sequences(store).save(name),
    "concat": lambda store, name: tensord.concat([empty_sequences(store)]).save(name),
    "attrs": lambda store, name: store.publish(name, {}, attrs={"text": "a" * (MIB - 9)}),
    "merged attrs": lambda store, name: [
        store.publish(name, {}, attrs={key: "a" * (MIB // 2 - 9)}, replace=False) for key in "ab"
    ],
    "deep names": lambda store, name: [store.feed(f"{name}/{n}{'/a' * 500}", 0) for n in range(3)],
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_meta_counts_against_the_capacity(store, growth):
    def grow():
        for number in range(20):
            GROWTHS[growth](store, f"t/{number}")

    with pytest.raises(tensord.OutOfMemory, match="LoDs, attrs, long names"):
        grow()
    stats = store.stats()
    assert 5 * MIB < stats.heap_bytes <= stats.capacity_bytes - stats.allocated_bytes
    store.delete_all("t")
    until(lambda: store.stats().heap_bytes == 0)
    store.feed("all", np.ones(15 * MIB, "u1"))


def test_aliases_pay_for_a_lod_once_and_a_restore_needs_no_room_for_it(tmp_path):
    with Server({"cpu": "32MiB"}, data_dir=tmp_path) as old, tensord.connect(old.address) as store:
        store.create("filler", 7 * MIB, "uint8")
        x = store.feed("x", ONES, lod=LOD)
        for number in range(2, 10):
            x.save(f"alias/{number}")
            store.declare(f"own/{number}", ROWS, "uint8").set_lod([np.append(0, LOD[0][number:])])
        charged = store.stats().heap_bytes
        assert 9 * MIB <= charged < 10 * MIB
    with Server({"cpu": "8MiB"}, data_dir=tmp_path) as new, tensord.connect(new.address) as store:
        assert store.stats().heap_bytes == charged
        assert store["alias/7"].lod == [LOD[0].tolist()]
        store.delete_all("own")
        store.delete("filler")
        store.feed("y", np.ones(6 * MIB, "u1"))


def test_a_lod_past_its_limit_is_refused_before_it_is_read(store):
    class Unread(list):
        def __len__(self):
            return MAX_LOD_OFFSETS + 1

        def __iter__(self):
            raise AssertionError("it was read")

    with pytest.raises(tensord.InvalidArgument, match=f"{MAX_LOD_OFFSETS + 1} offsets is over"):
        store.feed("x", ONES, lod=[Unread()])


def test_figures_show_a_difference_of_one_byte(store):
    with pytest.raises(tensord.OutOfMemory, match=r"16,777,217 B .* 16,777,216 B"):
        store.create("x", 16 * MIB + 1, "uint8")
    store.create("half", 8 * MIB, "uint8")
    with pytest.raises(tensord.OutOfMemory, match=r"8,388,672 B but 8,388,608 B"):
        store.create("x", 8 * MIB + 1, "uint8")


def test_release_gives_back_the_heap():
    def churn(number):
        with tensord.connect(server.address, transport="grpc") as client:
            client.publish(f"t/{number}", {str(n): n for n in range(5000)})
            for seed in range(4):
                client.feed(f"t/{number}/large", random_bytes(6 * MIB, seed)).fetch()

    # The installed program itself: a forked one has a second malloc arena from before its start.
    with ServerProcess(env=os.environ) as server, tensord.connect(server.address) as store:
        idle = proc_status(server.pid, "RssAnon")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(churn, range(8)))
        store.delete_all("t")
        until(lambda: store.release() and proc_status(server.pid, "RssAnon") < idle + 45 * MIB, 10)
