"""The disk place: the least recently used holders go there, and come back when used."""

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, random_bytes
from tensord_server import Server


@pytest.fixture
def server():
    with Server({"cpu": "64MiB", "disk": "256MiB"}) as embedded:
        embedded._store.pool.place("cpu").room_wait_s = 0
        yield embedded


@pytest.fixture
def store(server, transport):
    with tensord.connect(server.address, transport=transport) as client:
        yield client


def spilled(store):
    return [info.name for info in store.list() if info.spilled]


def fill(store, names, nbytes=12 * MIB):
    for name in names:
        store.feed(name, random_bytes(nbytes, ord(name)))


def test_twice_the_capacity_is_read_back_equal(store):
    sizes = np.random.default_rng(0).integers(1, 3 * MIB, 90)
    assert sizes.sum() > 128 * MIB
    for number, size in enumerate(sizes):
        store.feed(f"t/{number}", random_bytes(size, number))
    for number, size in enumerate(sizes):
        assert_same(store.fetch(f"t/{number}"), random_bytes(size, number))
    together = store.fetch_all("t")
    for number, size in enumerate(sizes):
        assert_same(together[str(number)], random_bytes(size, number))
    assert store.stats("cpu").peak_reserved_bytes <= 68 * MIB
    assert {info.place for info in store.list()} == {"cpu"}


def test_the_least_recently_used_unpinned_holder_goes_first(store):
    fill(store, "abcde")
    held = store.fetch("a")
    store["b"].sum().fetch()
    fill(store, "f")
    assert spilled(store)[0] == "c"
    assert {"a", "b", "e", "f"}.isdisjoint(spilled(store))
    assert store.stats().spilled_bytes == store.stats("disk").allocated_bytes > 0
    revision = store["c"].revision
    assert_same(store.fetch("c"), random_bytes(12 * MIB, ord("c")))
    assert "c" not in spilled(store)
    assert store["c"].revision == revision
    assert_same(held, random_bytes(12 * MIB, ord("a")))


def test_aliases_writes_and_strings_survive_a_spill(store):
    table = store.feed("table", np.zeros((1024, 1024)))
    column = table[:, 5].save("column")
    words = store.feed("words", ["Héllo"] * 30_000)
    fill(store, "abcdef")
    assert {"column", "table", "words"} <= set(spilled(store))
    table[:, 5] = 7
    assert_same(column.fetch(), np.full(1024, 7.0))
    assert words.upper()[-1].fetch() == "HÉLLO"
    assert {"column", "table", "words"}.isdisjoint(spilled(store))


def test_a_tensor_that_cannot_return_is_read_from_the_disk(server, store):
    fill(store, "abcdef")
    with tensord.connect(server.address) as reader:
        held = [reader.fetch(name) for name in "bcdef"]
        assert_same(store.fetch("a"), random_bytes(12 * MIB, ord("a")))
        assert spilled(store) == ["a"]
        with pytest.raises(tensord.OutOfMemory):
            reader["a"].mutable_data()
        store["a"][:2] = 7
        assert (store["a"][:2].fetch().tolist(), spilled(store), len(held)) == ([7, 7], ["a"], 5)


def test_nothing_is_dropped_when_the_disk_is_full_too(transport):
    with (
        Server({"cpu": "32MiB", "disk": "16MiB"}) as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        server._store.pool.place("cpu").room_wait_s = 0
        fill(store, "abc")
        with pytest.raises(tensord.OutOfMemory, match="Nothing more can be spilled"):
            fill(store, "d")
        for name in "abc":
            assert_same(store.fetch(name), random_bytes(12 * MIB, ord(name)))


def test_the_disk_is_a_place_like_any_other(store):
    value = np.arange(100_000.0)
    handle = store.feed("x", value, place="disk")
    assert (handle.place, handle.info.spilled) == ("disk", False)
    assert_same((handle * 2).fetch(), value * 2)
    with pytest.raises(tensord.InvalidArgument, match=r"\.to\("):
        (handle + store.feed("y", value)).fetch()
    assert (handle.to("cpu") + store["y"]).save("z").place == "cpu"
    assert handle.allocate("cpu").place == "cpu"
    assert store.release("disk").released_bytes > 0
    assert_same(handle.fetch(), value)


def test_a_tensor_on_disk_cannot_be_mapped(server):
    with tensord.connect(server.address) as store:
        with pytest.raises(tensord.InvalidArgument, match="disk"):
            store.feed("x", np.zeros(100_000), place="disk").mutable_data()
        assert store.pins("disk") == []


def test_a_failed_spill_still_leaves_compact_to_make_room(server, store, monkeypatch):
    def refuse(offset, nbytes):
        raise tensord.OutOfMemory("no space left")

    monkeypatch.setattr(server._store.pool.place("disk").allocator.backing, "commit", refuse)
    store.publish("t", {str(number): random_bytes(MIB, number) for number in range(58)})
    for number in range(6):
        store.feed(f"gap/{number}", random_bytes(MIB // 2))
        store.feed(f"kept/{number}", random_bytes(MIB // 2))
    store.delete_all("gap")
    store.feed("x", random_bytes(2 * MIB))
    with pytest.raises(tensord.OutOfMemory, match="A spill failed: no space left"):
        store.feed("y", random_bytes(2 * MIB))
    assert spilled(store) == []


def test_calls_that_read_no_bytes_leave_a_tensor_on_disk(store):
    store.publish("set", {"w": random_bytes(12 * MIB)})
    earlier = store.fetch_all("set", copy=True)
    fill(store, "abcdef")
    before = store.stats().spilled_bytes
    assert store.fetch_all("set", since=earlier, copy=True)["w"] is earlier["w"]
    store["set/w"].set_lod([[0, 12 * MIB]]).clear()
    assert store.stats().spilled_bytes == before


def test_work_goes_on_on_the_disk_while_the_place_is_pinned_full(transport):
    with (
        Server({"cpu": "32MiB", "disk": "64MiB"}) as server,
        tensord.connect(server.address) as reader,
        tensord.connect(server.address, transport=transport) as store,
    ):
        values = [random_bytes(4 * MIB, seed).reshape(1024, -1).copy() for seed in range(12)]
        held = []
        for number, value in enumerate(values):
            store.feed(f"x{number}", value)
            held += [reader.fetch(f"x{number}")] * (number >= 4)
        x, value, rows = store["x0"], values[0], np.arange(300) * 3
        assert store.stats().pinned_bytes == 32 * MIB
        assert x.max().fetch() == 255
        assert_same(x[rows].fetch(), value[rows])
        assert_same(x.T[rows * 4].fetch(), value.T[rows * 4])
        x[rows] = value[rows] = values[1][:300]
        assert_same(x.fetch(), value)
        assert_same((x + 1).save("y").fetch(), value + 1)
        assert (store["y"].place, store["y"].info.spilled) == ("cpu", True)
        store["x11"].fill(0)
        assert not store.fetch("x11").any()
        assert_same(held[-1], values[11])
