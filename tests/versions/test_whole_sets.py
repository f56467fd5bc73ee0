"""A set expires whole, and no change to it alters or drops what its versions hold."""

import tempfile

import numpy as np
import pytest

import tensord
from harness import until
from tensord_server import Server

CHANGES = {
    "merge": lambda store: store.publish("set", {"b": 0}, replace=False),
    "feed": lambda store: store.feed("set/b", 0),
    "new": lambda store: store.feed_many({"set/c": 0}),
    "rename": lambda store: store.feed("other", 0, ttl=0.5).rename("set/b", replace=True),
    "nested": lambda store: store.publish("set/inner", {"c": 0}),
}
WITH_TTL = {
    "merge": lambda store, ttl: store.publish("set", {"b": 0}, replace=False, ttl=ttl),
    "feed": lambda store, ttl: store.feed("set/b", 0, ttl=ttl),
    "many": lambda store, ttl: store.feed_many({"set/b": 0}, ttl=ttl),
    "rename": lambda store, ttl: store.feed("x", 0, ttl=ttl).rename("set/b", replace=True),
    "touch": lambda store, ttl: store.touch("set/b", ttl=ttl),
}


@pytest.fixture
def transport():
    return "local"


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_set_expires_whole(store, change):
    store.publish("set", {"a": 1, "b": 1}, ttl=1)
    CHANGES[change](store)
    names, seen = tuple(store), set()
    until(lambda: seen.add(tuple(store)) or () in seen)
    assert seen <= {names, ()}


@pytest.mark.parametrize("ttl", [50, 5000])
@pytest.mark.parametrize("change", WITH_TTL)
def test_a_members_ttl_extends_its_sets_and_never_shortens_it(store, change, ttl):
    store.publish("set", {"a": 1, "b": 1}, ttl=500)
    WITH_TTL[change](store, ttl)
    assert [info.ttl for info in store.list("set")] == pytest.approx([max(ttl, 500)] * 2, abs=30)


@pytest.mark.parametrize("ttl", [None, 500])
def test_a_new_name_under_a_set_expires_by_itself(store, ttl):
    store.publish("set", {"a": 1}, ttl=ttl)
    store.feed("set/lock", 0, ttl=100)
    store.touch("set/lock", ttl=0.01)
    until(lambda: list(store) == ["set/a"])


@pytest.mark.parametrize("change", WITH_TTL)
def test_no_part_of_a_lasting_set_gets_a_ttl(store, change):
    revision = store.publish("set", {"a": 1, "b": 1})
    with pytest.raises(tensord.InvalidArgument, match="has no ttl"):
        WITH_TTL[change](store, 1)
    assert store.fetch_all("set").revision == revision


@pytest.mark.parametrize("rows", [np.full((1000, 1), 7.0), np.full(9, "seven")])
def test_an_append_alters_no_older_version(store, rows):
    store.create("set/rows", (0, *rows.shape[1:]), "string" if rows.ndim == 1 else "float64")
    store["set/rows"].append(rows[:2])
    first = store.publish("set", {"other": 0}, replace=False, keep=3)
    store.publish("set", {"other": 1}, replace=False)
    before = store.history("set")[-1]
    store["set/rows"].append(rows)
    assert store.history("set")[-1] == before
    store.rollback("set", first)
    assert not store["set/rows"].resize((4, *rows.shape[1:])).fetch()[2:].any()


def test_a_rollback_never_drops_an_inner_sets_history(store):
    for step in range(3):
        store.publish("run/inner", {"m": step}, keep=3, attrs={"a": "b"})
    before = store.history("run/inner")
    with pytest.raises(tensord.Conflict, match="'run/inner'"):
        store.rollback("run", store.history("run")[0].revision)
    assert store.history("run/inner") == before


@pytest.mark.parametrize("folder", ["data_dir", "memory_dir"])
def test_a_rollback_brings_an_inner_set_back_with_its_attrs(folder):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        with Server({"cpu": "16MiB"}, **{folder: path}) as s, tensord.connect(s.address) as store:
            store.publish("run", {"w": 0}, keep=2)
            store.publish_tree("run/optimizer", {"m": np.zeros(4), "lr": 0.1})
            good = store.history("run")[0].revision
            store.publish("run", {"w": 1})
        with Server({"cpu": "16MiB"}, **{folder: path}) as s, tensord.connect(s.address) as store:
            store.rollback("run", good)
        with Server({"cpu": "16MiB"}, **{folder: path}) as s, tensord.connect(s.address) as store:
            assert store.fetch_tree("run/optimizer")["lr"] == 0.1


def test_a_version_that_is_only_open_cannot_be_rolled_back_to(store):
    store.publish("set", {"rows": np.zeros(1)})
    with store.open("set") as version:
        store["set/rows"].append([7.0])
        assert version.fetch("rows").tolist() == [0]
        with pytest.raises(tensord.NotFound, match="no longer retained"):
            store.rollback("set", version.revision)
