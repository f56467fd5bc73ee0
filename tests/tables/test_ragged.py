"""`tensord.ragged`, from lists, arrays and torch."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import assert_same
from tensord_server import Server

EYE = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("given", "options", "values", "lod"),
    [
        ([[1, 2], [], (3,)], {}, [1, 2, 3], [[0, 2, 2, 3]]),
        ((range(2), [2.5]), {}, [0, 1, 2.5], [[0, 2, 3]]),
        ([[[1], [2, 3]], [], [[4]]], {}, [1, 2, 3, 4], [[0, 2, 2, 3], [0, 1, 3, 4]]),
        ([[[1, 2]], [[3, 4], [5, 6]]], {"levels": 1}, [[1, 2], [3, 4], [5, 6]], [[0, 1, 3]]),
        ([EYE[:1].astype(">f4"), [], EYE[1:]], {}, EYE, [[0, 1, 1, 3]]),
        ([[EYE[:1]], [EYE[1:], EYE[:0]]], {}, EYE, [[0, 1, 3], [0, 1, 3, 3]]),
        ([[EYE[0]], [EYE[1], EYE[2]]], {"levels": 1}, EYE, [[0, 1, 3]]),
        ([[1], [2]], {"dtype": "int8"}, np.array([1, 2], np.int8), [[0, 1, 2]]),
        ([[], []], {}, [], [[0, 0, 0]]),
        ([], {}, [], []),
    ],
)
def test_its_rows_and_lod(store, given, options, values, lod):
    value = tensord.ragged(given, **options)
    store.feed("a/fed", value), store.feed_many({"a/many": value})
    store.publish("a/set", {"k": value}), store.publish("a/draft", [("k", value)])
    for info in store.list("a"):
        assert_same(store.fetch(info.name), values)
        assert info.lod == lod


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (5, {}, "list of sequences"),
        ([1, 2], {}, "where a sequence"),
        ([[[1]], [2]], {}, "where a sequence"),
        ([[1], [[2]]], {}, "cannot make a tensor"),
        ([["a"], ["b"]], {}, "strings cannot"),
        ([EYE, EYE[:, :2]], {}, "more than one shape"),
        ([[300]], {"dtype": "uint8"}, "out of bounds"),
        ([[1]], {"levels": 0}, "levels must"),
        ([[1]], {"levels": 2}, "where a sequence"),
    ],
)
def test_mistakes(given, options, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause):
        tensord.ragged(given, **options)


def test_a_bare_ragged_list_is_told_of_the_wrapper(store):
    with pytest.raises(tensord.InvalidArgument, match=r"See tensord\.ragged"):
        store.feed("x", [[1], [2, 3]])


def test_a_list_that_holds_itself():
    (loop := []).append(loop)
    with pytest.raises(tensord.InvalidArgument, match="limit"):
        tensord.ragged(loop)


def test_jagged_torch_tensors(store):
    torch = pytest.importorskip("torch")
    values = torch.arange(12.0, dtype=torch.bfloat16).reshape(6, 2)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 6]))
    with_holes = torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), torch.tensor([1, 2])
    )
    for given, count in [(jagged, 6), ([values[:1], values[1:]], 6), (with_holes, 3)]:
        handle = store.feed("x", tensord.ragged(given))
        assert handle.lod == [[0, 1, count]]
        assert torch.equal(handle.fetch(framework="torch"), values[:count])


def test_a_ragged_append_records_only_what_it_adds():
    count, expected = 100_000, [np.arange(100_001)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        journal = Path(folder, "journal")
        for _ in range(2):
            with (
                Server({"cpu": "64MiB"}, memory_dir=folder) as server,
                tensord.connect(server.address) as store,
            ):
                if "r" not in store:
                    store.feed("r", np.zeros(count, "int32"), lod=expected)
                before = len(journal.read_bytes().rstrip(b"\0"))
                for length in range(20):
                    store.append({"r": tensord.ragged([[1] * length, [2]], "int32")})
                    expected.append(expected[-1][-1] + np.array([length, length + 1]))
                assert len(journal.read_bytes().rstrip(b"\0")) - before < 20 * 400
                assert store["r"].lod == [np.concatenate(expected).tolist()]


def test_tensors_that_share_a_lod_are_appended_to_apart(store):
    first = store.feed("a", tensord.ragged([[1]], "int32"))
    first.append(tensord.ragged([[1, 1]], "int32"))
    second = first.copy().save("b")
    first.append(tensord.ragged([[1] * 3], "int32"))
    second.append(tensord.ragged([[1] * 4], "int32"))
    assert (store["a"].lod, store["b"].lod) == ([[0, 1, 3, 6]], [[0, 1, 3, 7]])
