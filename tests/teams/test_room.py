"""Making room loses no more than it must, and nothing escapes a quota."""

import threading

import numpy as np
import pytest

import tensord
from harness import MIB, until
from tensord import OutOfMemory
from tensord_server import Server
from tensord_server.persistence.snapshots.packs import PackWriter


def mib(count, value=0):
    return np.full(int(count * MIB), value, "uint8")


@pytest.fixture
def store(tmp_path):
    with (
        Server({"cpu": "64MiB"}, data_dir=tmp_path) as server,
        tensord.connect(server.address) as client,
    ):
        yield client


def charged(store):
    return {space.prefix: space.charged_bytes / MIB for space in store.spaces()}


@pytest.mark.parametrize("pairs", [dict, iter])
@pytest.mark.parametrize("keeps", [(3, None), (None, 3)])
def test_a_publish_never_evicts_the_history_that_it_adds_to(store, keeps, pairs):
    store.set_space("c", quota="7MiB", evict=True)
    first = store.publish("c/m", {"w": mib(4)}, keep=keeps[0])
    with pytest.raises(OutOfMemory):
        store.publish("c/m", pairs([("w", mib(4, 1))]), keep=keeps[1])
    assert store.fetch_all("c/m").revision == first


@pytest.mark.parametrize("is_set", [True, False])
def test_nothing_evicts_the_base_of_an_open_merge(store, is_set):
    store.set_space("c", quota="7MiB", evict=True)
    if is_set:
        store.publish("c/m", {"a": mib(2), "b": mib(2)})
    else:
        store.feed_many({"c/m/a": mib(2), "c/m/b": mib(2)})
    with store.draft("c/m", replace=False) as draft:
        draft.put("b", mib(2, 1))
        with pytest.raises(OutOfMemory):
            store.feed("c/other", mib(2))
    assert list(store.fetch_all("c/m")) == ["a", "b"]


REFUSED = {
    "append": lambda store: store.append({"c/table": mib(15)}),
    "lod": lambda store: store.feed("c/new", mib(10), lod=[np.r_[:MIB, 10 * MIB]]),
    "set": lambda store: store.publish("c/new", {"w": mib(10)}, lod={"w": [np.r_[:MIB, 10 * MIB]]}),
    "keep": lambda store: store.publish("c/new", {str(n): mib(1) for n in range(17)}, keep=2),
    "cast": lambda store: store.publish(
        "c/new", {str(n): np.zeros(MIB // 2, "float32") for n in range(170)}, dtype="float16"
    ),
}


@pytest.mark.parametrize("call", REFUSED)
@pytest.mark.parametrize("limit", ["quota", "capacity"])
def test_a_refusal_evicts_nothing(store, call, limit):
    store.set_space("c", quota="16MiB" if limit == "quota" else None, evict=True)
    if limit == "capacity":
        store.feed("filler", mib(48))
    store.create("c/table", (0,), "uint8")
    for n in range(12):
        store.feed(f"c/{n}", mib(1))
    with pytest.raises(OutOfMemory):
        REFUSED[call](store)
    assert len(store.list("c")) == 13


def test_a_renamed_tensor_is_charged_or_refused(store):
    store.set_space("", quota="8MiB")
    store.set_space("a", quota="4MiB")
    store.feed("outside", mib(3)).rename("a/x")
    assert charged(store) == {"": 3, "a": 3}
    with pytest.raises(OutOfMemory, match="'a'"):
        store.feed("outside", mib(3)).rename("a/y")
    store["a/x"].rename("out")
    assert charged(store) == {"": 6, "a": 0}


def test_an_alias_is_charged_to_a_space_that_has_a_name_for_it(store):
    store.set_space("a", quota="4MiB"), store.set_space("b", quota="4MiB")
    store.feed("outside", mib(3))[:].save("a/x")
    store["a/x"][:].save("b/x")
    assert charged(store) == {"a": 3, "b": 0}
    with pytest.raises(OutOfMemory, match="'a'"):
        store.feed("second", mib(3))[:1].save("a/y")
    store.delete("a/x")
    assert charged(store) == {"a": 0, "b": 3}
    store.delete("b/x")
    assert charged(store) == {"a": 0, "b": 0}


def test_a_snapshot_costs_a_space_nothing(store, monkeypatch):
    store.set_space("a", quota="21MiB")
    table = store.feed("a/table", mib(10))
    is_writing, may_go_on = threading.Event(), threading.Event()

    def append(*given, real=PackWriter.append, **options):
        is_writing.set()
        may_go_on.wait(60)
        return real(*given, **options)

    monkeypatch.setattr(PackWriter, "append", append)
    (thread := threading.Thread(target=store.snapshot)).start()
    try:
        is_writing.wait(60)
        store.feed("a/other", mib(5))
        table[0] = 1
        store.delete("a/other")
        for value in (2, 3):
            store.feed("a/table", mib(10, value))
        assert charged(store) == {"a": 10}
    finally:
        may_go_on.set()
        thread.join()
    assert charged(store) == {"a": 10}


def test_a_replaced_lod_is_freed_at_once(tmp_path):
    places = {"cpu": "64MiB", "disk": "64MiB"}
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        store.set_space("t", quota="20MiB")
        for _ in range(4):
            store.publish("t/batch", [("x", mib(1))], lod={"x": [np.arange(MIB + 1)]})
        store.delete_all("t/batch")
        until(lambda: charged(store) == {"t": 0})


def test_release_gives_the_index_back(store):
    for n in range(500):
        store.feed(f"small/{n}", n)
    assert store.stats().index_bytes > MIB
    store.release()
    assert store.stats().index_bytes <= 8192
    assert [store.fetch("small/7") for _ in range(2)] == [7, 7]
