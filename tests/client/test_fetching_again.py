"""A local client that fetches a name again sees every change to it."""

import signal

import numpy as np
import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, random_bytes, until

sizes = pytest.mark.parametrize("nbytes", [100, MIB])


@pytest.fixture
def reader(server):
    with tensord.connect(server.address) as client:
        yield client


@sizes
@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.feed("set/x", [7]),
        lambda store: store.publish("set", {"x": [7]}),
        lambda store: store["alias"].fill(7),
        lambda store: store["set/x"].resize(3),
        lambda store: store.feed("y", [7]).rename("set/x", replace=True),
    ],
)
def test_every_change_is_seen(store, reader, change, nbytes):
    store.feed("set/x", random_bytes(nbytes)).save("alias")
    before = reader.fetch("set/x")
    change(store)
    assert_same(reader.fetch("set/x"), store.fetch("set/x", copy=True))
    assert_same(before, random_bytes(nbytes))
    store.delete_all("set")
    with pytest.raises(tensord.NotFound):
        reader.fetch("set/x")


@sizes
def test_a_live_mapping_is_read_anew_each_time(store, reader, nbytes):
    handle = reader.create("x", nbytes, "uint8")
    fetched = [reader.fetch("x")]
    live = handle.mutable_data()
    for value in (1, 2):
        live[:] = value
        fetched.append(reader.fetch("x"))
    assert [array[-1] for array in fetched] == [0, 1, 2]


def test_a_dead_servers_values_and_memory_are_let_go():
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum("memfd:tensord" in line for line in maps)

    before = mappings()
    with ServerProcess() as server, tensord.connect(server.address) as idle:
        with tensord.connect(server.address) as busy:
            busy.feed("x", np.arange(3))
            busy.fetch("x")
            server.stop(signal.SIGKILL)
            with pytest.raises(tensord.Unavailable):
                busy.fetch("x")
        until(lambda: idle._link._transport._session is None and mappings() <= before)
