"""Retained and open versions: no later change alters them, and their memory comes back."""

import gc

import numpy as np
import pytest

import tensord
from clusters import assert_set, weights
from harness import MIB, assert_same, until
from tensord import Conflict, InvalidArgument, NotFound
from tensord_server import Server


@pytest.fixture(params=["local", "grpc"])
def transport(request):
    return request.param


def revisions(store, prefix="set"):
    return [version.revision for version in store.history(prefix)]


def test_keep_is_inherited_and_may_be_lowered(store):
    made = [store.publish("set", weights(0)), store.publish("set", weights(1))]
    assert revisions(store) == made[1:]
    for step in (2, 3, 4):
        keep = 3 if step == 2 else None
        made.append(store.publish("set", weights(step), keep=keep, attrs={"step": str(step)}))
    assert [(v.revision, v.attrs, v.tensors, v.nbytes) for v in store.history("set")] == [
        (made[step], {"step": str(step)}, 4, 4 * MIB) for step in (4, 3, 2)
    ]
    old = store.fetch_all("set", revision=made[2], copy=True)
    assert_set(old, weights(2))
    assert (old.revision, old.attrs) == (made[2], {"step": "2"})
    assert [v.revision for v in store.retained()] == [made[3], made[2]]
    until(lambda: {pin.name for pin in store.pins()} == {f"set@{r}" for r in made[2:4]})
    assert (store.stats().history_bytes, store.stats().allocated_bytes) == (8 * MIB, 12 * MIB)
    for call in (store.fetch_all, store.open, store.rollback):
        with pytest.raises(NotFound, match=f"has {made[4]}, {made[3]}, {made[2]}"):
            call("set", revision=made[1])
    assert [store.publish("set", weights(5), keep=1)] == revisions(store)
    assert store.stats().allocated_bytes == 4 * MIB


def test_a_rollback_is_a_new_version_on_the_old_bytes(store):
    tied = np.arange(100_000)
    good = store.publish("set", {"a": tied, "b": tied}, attrs={"is": "good"}, keep=3)
    holder = store["set/a"].info.holder_id
    bad = store.publish("set", {"c": 1}, attrs={"is": "bad"})
    before, allocated = store.fetch_all("set"), store.stats().allocated_bytes
    with pytest.raises(Conflict, match="if_revision"):
        store.rollback("set", good, if_revision=good)
    new = store.rollback("set", good, if_revision=bad)
    assert store.wait("set", after=bad) == new
    assert revisions(store) == [new, bad, good]
    found = store.fetch_all("set", since=before)
    assert_set(found, {"a": tied, "b": tied})
    assert (found.attrs, found["a"] is found["b"]) == ({"is": "good"}, True)
    assert (store["set/a"].info.holder_id, store.stats().allocated_bytes) == (holder, allocated)
    store["set/a"].fill(0)
    assert not store.fetch("set/b").any()
    assert_same(store.fetch_all("set", revision=good)["b"], tied)


@pytest.mark.parametrize("name", ["before", "set", "then"])
def test_a_rollback_ties_no_member_to_a_name_outside_the_set(store, name):
    first = store.publish("set", weights(0), keep=2)
    store.publish("set", {}, replace=False)
    moved, kept = store["set/w1"].rename(name), store["set/w2"].info.holder_id
    store.rollback("set", first)
    moved.fill(0)
    assert_set(store.fetch_all("set"), weights(0))
    assert store["set/w2"].info.holder_id == kept


def test_a_change_to_a_member_amends_the_newest_version(store):
    first = store.publish("set", {"a": 1}, keep=3)
    store.publish("set", {"a": 2})
    amended = store.feed("set/b", 3).revision
    assert revisions(store) == [amended, first]
    store.publish("set", {"a": 4})
    assert dict(store.fetch_all("set", revision=amended)) == {"a": 2, "b": 3}


def test_a_merge_shares_what_it_leaves(store):
    first = store.publish("set", weights(0), keep=2)
    store.publish("set", {"w0": weights(1)["w0"]}, replace=False)
    assert (store.stats().allocated_bytes, store.stats().history_bytes) == (5 * MIB, MIB)
    assert_set(store.fetch_all("set", revision=first), weights(0))


def _map(store):
    if store.transport != "local":
        pytest.skip("mutable_data() needs shared memory")
    store["set/w1"].mutable_data()[:] = 0


CHANGES = {
    "fill": lambda store: store["set/w1"].fill(0),
    "alias": lambda store: store["set/w1"][::2].save("alias").fill(0),
    "scatter": lambda store: store["set/w1"].scatter_add([0], np.uint8([1])),
    "strings": lambda store: store["set/words"].assign(0, "longer than before"),
    "resize": lambda store: store["set/w1"].resize(2 * MIB).allocate().fill(1),
    "mapping": _map,
    "feed": lambda store: store.feed("set/w1", 0),
    "rename": lambda store: store["set/w1"].rename("elsewhere").fill(0),
    "clear": lambda store: store["set/w1"].clear(),
    "delete": lambda store: store.delete("set/w1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_alters_an_older_or_an_open_version(store, change):
    expected = weights(0) | {"words": np.array(["a", "b"], object)}
    first = store.publish("set", expected, keep=2)
    store.publish("set", {}, replace=False)
    with store.open("set") as version:
        CHANGES[change](store)
        store.compact()
        assert_set(dict(version.items()), expected)
        assert store.wait("set") > version.revision
    assert_set(store.fetch_all("set", revision=first), expected)


@pytest.mark.parametrize("transport", ["local"])
def test_nor_does_a_mapping_that_was_there_before(store):
    store.publish("set", weights(0), keep=2)
    live = store["set/w1"].mutable_data()
    with store.open("set") as version:
        store.publish("set", {}, replace=False)
        live[:] = 0
        assert_set(dict(version.items()), weights(0))
    assert_set(store.fetch_all("set", revision=revisions(store)[1]), weights(0))
    assert not store.fetch("set/w1").any()


def test_an_open_version_outlives_its_set_until_it_is_closed(store):
    store.publish("set", weights(0), keep=2)
    revision = store.publish("set", weights(1), attrs={"a": "b"})
    with store.open("set") as version:
        assert store.stats().pinned_bytes == 0
        store.delete_all("set")
        assert store.retained() == []
        assert [(pin.name, pin.deleted) for pin in store.pins()] == [(f"set@{revision}", True)]
        assert (version.revision, version.attrs) == (revision, {"a": "b"})
        assert list(version.keys()) == ["w0", "w1", "w2", "w3"]
        assert version.info("w2").shape == (MIB,)
        kept = version.fetch("w2", np.s_[::-3])
        for call in (version.info, version.fetch):
            with pytest.raises(NotFound, match="no key 'w9'"):
                call("w9")
        with pytest.raises(InvalidArgument):
            version.fetch("w2", np.s_[0, 0])
    with pytest.raises(InvalidArgument, match="closed"):
        version.fetch("w0")
    assert_same(kept, weights(1)["w2"][::-3])
    del kept
    until(lambda: store.stats().allocated_bytes == 0)


def test_a_dead_or_forgetful_reader_holds_nothing(store, spawn, transport):
    store.publish("set", weights(0))
    script = """
        version = tensord.connect(sys.argv[1], transport=sys.argv[2]).open("set")
        print("ready", flush=True)
        input()
    """
    reader = spawn(script, store.address, transport)
    store.open("set")
    gc.collect()
    store.delete_all("set")
    assert store.stats().allocated_bytes == 4 * MIB
    reader.kill()
    until(lambda: store.stats().allocated_bytes == 0)


def test_history_goes_with_a_set_that_expires(store):
    store.publish("set", weights(0), keep=2)
    store.publish("set", weights(1), ttl=0.05)
    until(lambda: store.stats().allocated_bytes == 0)


def test_history_spills_first_and_counts_against_the_limits():
    with (
        Server({"cpu": "64MiB", "disk": "64MiB"}, max_tensors=14) as server,
        tensord.connect(server.address) as store,
    ):
        store.feed("least recently used", weights(9, 1, 4 * MIB)["w0"])
        first = store.publish("set", old := weights(0, nbytes=4 * MIB), keep=3)
        store.publish("set", weights(1))
        store.feed("more", weights(9, 1, 42 * MIB)["w0"])
        assert not any(info.spilled for info in store.list())
        assert store.stats("disk").history_bytes >= 2 * MIB
        assert_set(store.fetch_all("set", revision=first, copy=True), old)
        with pytest.raises(tensord.OutOfMemory, match="4 in older versions"):
            store.publish("set", weights(2, nbytes=8))


def test_fetch_into_checks_everything_before_it_writes(store):
    tied = np.arange(6.0).reshape(2, 3)
    revision = store.publish("set", {"a": np.arange(3), "b": tied, "c": tied})
    a, b = np.zeros(3, int), np.zeros((2, 3))
    frozen = np.zeros((2, 3))
    frozen.setflags(write=False)
    for rest, kind, cause in (
        ({"b": b.T}, InvalidArgument, r"'b': the set has float64 \(2, 3\).*\(3, 2\)"),
        ({"b": b.astype("float32")}, InvalidArgument, "float32"),
        ({"b": frozen}, InvalidArgument, "read-only"),
        ({"b": [[0] * 3] * 2}, InvalidArgument, "list cannot be filled"),
        ({"b": tensord.Shard(b[:1], (2, 0), (2, 3))}, InvalidArgument, "outside"),
        ({"b": b, "z": b.copy()}, NotFound, "^z cannot be found in set@"),
        ({}, InvalidArgument, "^b, c of set@.*no target"),
    ):
        with pytest.raises(kind, match=cause):
            store.fetch_into("set", {"a": a} | rest)
        assert (a.any(), b.any()) == (False, False)
    assert store.fetch_into("set", {"a": a, "b": b}) == revision
    assert_set({"a": a, "b": b}, {"a": np.arange(3), "b": tied})
    half, swapped = np.zeros((2, 3), "float16"), np.zeros(3, ">i8")
    store.fetch_into("set", {"c": half, "a": swapped, "z": a}, strict=False, cast=True)
    assert (half.tolist(), swapped.tolist()) == (tied.tolist(), [0, 1, 2])
