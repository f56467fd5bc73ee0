"""`feed_many` and `fetch_many`: many unrelated names, at one revision."""

import random
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import tensord
from harness import KIB, MIB, assert_same, random_bytes, until
from tensord.limits import MAX_BATCH

VALUES = {
    **{f"small/{n}": random_bytes(KIB, n) for n in range(1200)},
    **{f"large{n}": random_bytes(MIB, n) for n in range(2)},
    **{f"scalar{n}": np.array(n, ml_dtypes.bfloat16) for n in range(2)},
    **{f"empty{n}": np.zeros((0, 2)) for n in range(2)},
    **{f"words{n}": np.array([f"é{n}", ""], object) for n in range(2)},
    **{f"fortran{n}": np.arange(6).reshape(2, 3).T + n for n in range(2)},
    "é": np.array([True]),
}


@pytest.mark.parametrize("transport", ["local", "remote", "grpc"])
def test_values_of_all_kinds(store):
    revision = store.feed_many(VALUES | {"a": np.arange(2, dtype=">i4"), "b": np.ones(2, ">i4")})
    assert {info.revision for info in store.list()} == {revision}
    assert [one.tolist() for one in store.fetch_many("ab"[n] for n in (0, 1))] == [[0, 1], [1, 1]]
    names = [*VALUES, "é", "large0"]
    random.Random(0).shuffle(names)
    for copy in (False, True):
        for name, value in zip(names, store.fetch_many(names, copy=copy), strict=True):
            assert_same(value, VALUES[name])
            assert value.flags.writeable == copy
    assert store.fetch_many(["a", "b"], framework="arrow")[1].to_pylist() == [1, 1]
    assert store.fetch_many([]) == []
    assert store.feed_many({}) == revision


def test_each_name_is_fed_as_by_feed(store):
    store.declare("declared", (-1,), "int64", layout="N")
    store.publish("set", {"a": 1, "b": 2}, attrs={"kept": ""})
    store.feed("base", [1, 2])[::-1].save("alias")
    store.feed_many({"declared": [1], "set/a": 3, "base": [5], "ragged": pa.array([[1], [2, 3]])})
    assert (store["declared"].layout, store["ragged"].lod) == ("N", [[0, 1, 3]])
    assert [x.tolist() for x in store.fetch_many(["set/a", "set/b", "alias"])] == [3, 2, [2, 1]]
    assert store.fetch_all("set").attrs == {"kept": ""}
    store.feed_many({"x": 1, "y/z": 2}, ttl=0.05)
    until(lambda: "x" not in store)
    assert "y/z" not in store


def test_scattered_names_agree_with_a_dict(store):
    rng, model = random.Random(0), {}
    for step in range(30):
        low = rng.randrange(2000)
        numbers = (
            range(low, low + 200) if step % 2 else rng.sample(range(2200), rng.choice([2, 99]))
        )
        model |= (batch := {f"k/{n:04}": np.array([step, n]) for n in numbers})
        revision = store.feed_many(batch)
        assert store.wait("k", timeout=0) == revision
    assert list(store) == sorted(model)
    assert np.array_equal(store.fetch_many(model), list(model.values()))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a//b": 1}, "is not a name"),
        ({3: 1}, "must be a str"),
        ({"z": object()}, "'z': "),
        ({"declared": 1.5}, "is declared as"),
        ({"z": np.zeros(600 * MIB, "uint8")}, "whole capacity"),
        (dict.fromkeys(map(str, range(MAX_BATCH)), 0), "over the limit of 10000"),
    ],
)
def test_a_bad_batch_changes_nothing(store, batch, message):
    store.declare("declared", (-1,), "int64")
    with pytest.raises(tensord.TensordError, match=message):
        store.feed_many({"good": 1} | batch)
    assert list(store) == ["declared"]


def test_bad_fetches(store):
    store.declare("declared", (-1,), "int64")
    store.feed("large", random_bytes(MIB))
    for names, error in (
        (["large", "absent"], tensord.NotFound),
        (["large", "declared"], tensord.NotAllocated),
        ("large", tensord.InvalidArgument),
        ([None], tensord.InvalidArgument),
        (["large"] * (MAX_BATCH + 1), tensord.InvalidArgument),
    ):
        with pytest.raises(error):
            store.fetch_many(names)
    assert store.pins() == []


def test_a_batch_is_read_from_one_revision(store):
    names = [f"{top}/{n}" for top in "az" for n in range(100)]

    def write():
        for step in range(60):
            store.feed_many(dict.fromkeys(names, np.array(step)))
            store["a/0"].fill(step)

    store.feed_many(dict.fromkeys(names, 0))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            assert len({int(value) for value in store.fetch_many(names)}) == 1
        writing.result()
