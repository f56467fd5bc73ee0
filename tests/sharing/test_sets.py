"""Publishing, fetching and deleting sets, and their time to live."""

import ml_dtypes
import numpy as np
import pytest

import tensord
from harness import KIB, MIB, assert_same, random_bytes, until


def names(store, prefix=""):
    return [info.name for info in store.list(prefix)]


def test_a_set_of_every_kind_appears_at_one_revision(store):
    grid = np.arange(600_000.0).reshape(600, 1000)
    values = {
        "large": random_bytes(5 * MIB + 1),
        "layers/0/w": grid.T,
        "reversed": grid[::-1, ::2],
        "half": np.arange(9).astype(ml_dtypes.bfloat16),
        "scalar": np.array(3.0),
        "empty": np.zeros((2, 0, 4), np.int8),
        "words": np.array(["a\0", "", "é" * 100_000], object),
    }
    revision = store.publish("m", values, attrs={"step": "7"})
    result = store.fetch_all("m")
    assert isinstance(result, tensord.TensorSet)
    assert (result.revision, result.attrs) == (revision, {"step": "7"})
    assert list(result) == sorted(values)
    assert {info.revision for info in store.list("m")} == {revision}
    for key, value in values.items():
        assert_same(result[key], value)
        assert_same(store.fetch(f"m/{key}"), value)
        assert not result[key].flags.writeable
    assert all(array.flags.writeable for array in store.fetch_all("m/", copy=True).values())


def test_replace_drops_other_names_and_attrs_and_a_merge_keeps_them(store):
    store.publish("m", {"a": 1, "b": 2}, attrs={"run": "x", "step": "1"})
    merged = store.publish("m", {"b": 3, "c": 4}, replace=False, attrs={"step": "2"})
    result = store.fetch_all("m")
    assert result == {"a": 1, "b": 3, "c": 4}
    assert (result.revision, result.attrs) == (merged, {"run": "x", "step": "2"})
    store.publish("m", {"c": 5})
    result = store.fetch_all("m")
    assert (result, result.attrs) == ({"c": 5}, {})


def test_an_empty_set_exists_and_has_attrs(store):
    store.publish("m", {"a": 1})
    revision = store.publish("m", {}, attrs={"state": "done"})
    result = store.fetch_all("m")
    assert (result, result.attrs) == ({}, {"state": "done"})
    assert store.wait("m") == result.revision == revision
    assert store.delete_all("m") == 0
    with pytest.raises(tensord.NotFound):
        store.fetch_all("m")


def test_lod_is_by_key_even_for_tied_members(store):
    rows = np.arange(5)
    store.publish("m", {"a": rows, "b": rows, "c": rows}, lod={"a": [[0, 2, 5]], "b": [[0, 5]]})
    first = store.fetch_all("m")
    assert first.lod == {"a": [[0, 2, 5]], "b": [[0, 5]]}
    assert store.fetch_all("m", since=first).lod == first.lod
    assert store["m/a"].lod == [[0, 2, 5]]


def test_prefixes_are_whole_segments_and_nest(store):
    store.publish("policy/actor", {"w": 1}, attrs={"of": "actor"})
    store.publish("policy/critic", {"w": 2})
    for neighbour in ("policy_ref", "policy.old", "policy0"):
        store.publish(neighbour, {"w": 3})
    assert store.fetch_all("policy") == {"actor/w": 1, "critic/w": 2}
    store.publish("policy", {"actor/v": 4})
    inner = store.fetch_all("policy/actor")
    assert (inner, inner.attrs) == ({"v": 4}, {})
    with pytest.raises(tensord.NotFound):
        store.fetch_all("policy/critic")
    store.feed("policy", 5)
    assert store.delete_all("policy") == 2
    assert names(store) == ["policy.old/w", "policy0/w", "policy_ref/w"]
    with pytest.raises(tensord.NotFound):
        store.delete_all("policy")


CHANGES = {
    "feed": lambda store: store.feed("m/new/w", 1),
    "write": lambda store: store["m/first/w"].fill(9),
    "write to an alias": lambda store: store["alias"].fill(9),
    "delete the oldest": lambda store: store.delete("m/first/w"),
    "delete the newest": lambda store: store.delete("m/last/w"),
    "delete a nested set": lambda store: store.delete_all("m/first"),
    "delete an empty set": lambda store: store.delete_all("m/empty"),
    "rename away": lambda store: store["m/last/w"].rename("elsewhere"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("published", [True, False])
def test_every_change_under_a_prefix_raises_its_revision(store, change, published):
    if published:
        store.publish("m", {"kept": 0})
    store.publish("m/empty", {})
    store.publish("m/first", {"w": [1]})
    store["m/first/w"].save("alias")
    store.feed("m/last/w", [2])
    before = store.fetch_all("m").revision
    CHANGES[change](store)
    assert store.wait("m", after=before, timeout=0) == store.fetch_all("m").revision > before
    with pytest.raises(tensord.Conflict):
        store.publish("m", {}, if_revision=before)
    store.delete_all("m")
    store.publish("m", {"w": 1}, if_revision=0)


def test_a_set_goes_with_its_last_member(store):
    store.publish("a/b", {"x": 1, "y": 2}, attrs={"k": "v"})
    store.delete("a/b/x")
    assert store.fetch_all("a/b").attrs == {"k": "v"}
    store.delete("a/b/y")
    for prefix in ("a", "a/b"):
        with pytest.raises(tensord.NotFound):
            store.fetch_all(prefix)


def test_if_revision_chains_versions(store):
    first = store.publish("m", {"w": 1}, if_revision=0)
    second = store.publish("m", {"w": 2}, if_revision=first)
    assert second > first
    with pytest.raises(tensord.Conflict):
        store.delete_all("m", if_revision=first)
    assert store.delete_all("m", if_revision=second) == 1


def test_since_keeps_what_has_not_changed(store):
    values = {key: random_bytes(MIB, seed) for seed, key in enumerate("abcd")}
    store.publish("m", values)
    old = store.fetch_all("m")
    store.publish("m", {"b": values["a"], "e": values["b"]}, replace=False, attrs={"step": "2"})
    store["m/c"][0] = values["c"][0] ^ 1
    store.delete("m/d")
    new = store.fetch_all("m", since=old)
    assert {key: new[key] is old.get(key) for key in new} == {
        key: key == "a" for key in ("a", "b", "c", "e")
    }
    for key, value in store.fetch_all("m").items():
        assert_same(new[key], value)
    assert new.attrs == {"step": "2"}
    for key, value in values.items():
        assert_same(old[key], value)
    del new["a"]
    assert_same(store.fetch_all("m", since=new)["a"], values["a"])


def test_since_sees_a_set_that_was_deleted_and_published_again(store):
    store.publish("m", {"w": 1})
    old = store.fetch_all("m")
    store.delete_all("m")
    store.publish("m", {"w": 2})
    assert store.fetch_all("m", since=old) == {"w": 2}


def test_since_must_be_a_result_of_the_same_call(store):
    for prefix in "mn":
        store.publish(prefix, {"w": 1})
    for since in ({"w": 1}, 5, store.fetch_all("n"), store.fetch_all("m", copy=True)):
        with pytest.raises(tensord.InvalidArgument, match="since"):
            store.fetch_all("m", since=since)


def test_tied_weights_are_stored_once(store):
    weights = random_bytes(4 * MIB).reshape(2048, 2048)
    store.publish("m", {"embed": weights, "head": weights[:], "turned": weights.T})
    assert store.stats().allocated_bytes == 8 * MIB
    assert store["m/embed"].is_shared_with("m/head")
    result = store.fetch_all("m")
    assert result["embed"] is result["head"]
    assert_same(result["head"], weights)
    assert_same(result["turned"], weights.T)
    store.delete("m/embed")
    assert_same(store.fetch("m/head"), weights)


@pytest.mark.parametrize("form", [dict, dict.items], ids=["one call", "draft"])
def test_a_publish_and_a_draft_find_the_same_ties(store, tmp_path, form):
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return np.arange(4)

    mapped, wrapped = np.memmap(tmp_path / "file", "uint8", "w+", shape=8), Wrapper()
    given = {"a": mapped[:4], "b": mapped[:4], "c": mapped[4:], "d": wrapped, "e": wrapped}
    store.publish("m", form(given))
    holders = [info.holder_id for info in store.list("m")]
    assert [holders.index(holder) for holder in holders] == [0, 0, 2, 3, 3]


def test_values_made_on_demand_are_not_taken_for_tied(store):
    class Lazy(dict):
        def items(self):
            return ((key, [number] * 100) for key, number in super().items())

    store.publish("m", Lazy({str(number): number for number in range(200)}))
    assert all(set(array) == {int(key)} for key, array in store.fetch_all("m").items())


@pytest.mark.parametrize(("count", "nbytes"), [(20_000, 8), (2_000, 12 * KIB), (1_500, 64 * KIB)])
def test_thousands_of_members(store, count, nbytes):
    rows = random_bytes(count * nbytes).reshape(count, nbytes)
    store.publish("m", {f"{'long' * 60}/{n:05}": row for n, row in enumerate(rows)})
    result = store.fetch_all("m")
    assert np.array_equal(np.stack(list(result.values())), rows)
    again = store.fetch_all("m", since=result)
    assert all(again[key] is array for key, array in result.items())
    assert store.delete_all("m") == count


def test_a_replaced_set_lives_exactly_as_long_as_its_readers(store):
    old = {key: random_bytes(2 * MIB, seed) for seed, key in enumerate("ab")}
    store.publish("m", old)
    with tensord.connect(store.address, transport="local") as reader:
        held = reader.fetch_all("m")
    tail = held["b"][-10:]
    store.publish("m", {"a": np.zeros(MIB, np.uint8)})
    store.compact()
    assert store.stats().allocated_bytes == 5 * MIB
    assert_same(held["a"], old["a"])
    del held
    until(lambda: store.stats().allocated_bytes == 3 * MIB)
    store.compact()
    assert_same(tail, old["b"][-10:])
    del tail
    until(lambda: store.stats().allocated_bytes == MIB)


def test_a_set_expires_whole_and_its_readers_keep_it(store):
    values = {str(number): random_bytes(100 * KIB, number) for number in range(20)}
    store.publish("m", values, ttl=1.0, attrs={"k": "v"})
    held = store.fetch_all("m")
    assert 0 < store.list("m")[0].ttl <= 1.0
    sizes = set()
    until(lambda: sizes.add(len(store.list("m"))) or 0 in sizes)
    assert sizes <= {0, 20}
    with pytest.raises(tensord.NotFound):
        store.fetch_all("m")
    assert_same(held["3"], values["3"])
    del held
    until(lambda: store.stats().allocated_bytes == 0)


def test_a_new_binding_ends_the_old_time_to_live(store):
    store.feed("far", 1, ttl=1e12)
    store.feed("fed", 1, ttl=0.2)
    store.feed("fed", 2)
    store.publish("set", {"a": 1}, ttl=0.2)
    store.publish("set", {"a": 2}, attrs={"k": "v"})
    store.publish("set", {"guest": 3}, replace=False, ttl=0.3)
    until(lambda: "set/guest" not in store)
    assert names(store) == ["far", "fed", "set/a"]
    assert store.fetch_all("set").attrs == {"k": "v"}
