"""What is fetched is what was stored, whatever its source and whatever the caller did since."""

import numpy as np
import pyarrow as pa
import pytest

import tensord
from harness import assert_same

HASH = 2**63 + 1


@pytest.mark.parametrize("value", [np.arange(5), np.uint8([7])], ids=["small", "one byte"])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_write_that_ignores_the_read_only_flag_reaches_no_other_fetch(store, value):
    torch = pytest.importorskip("torch")
    store.feed("x", value)
    for _ in range(3):  # The first fetch makes a call, and on the local lane the others do not.
        torch.from_numpy(fetched := store.fetch("x")).add_(1)
        assert_same(fetched, value + 1)
    assert_same(store.fetch("x"), value)
    assert bytes([7])[0] == 7, "Python's own constant has changed"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([HASH, 5], np.array([HASH, 5], "u8")),
        ([[5, True], [2**64 - 1, 0]], np.array([[5, 1], [2**64 - 1, 0]], "u8")),
        (range(2**63 - 1, 2**63 + 2), np.array([2**63 - 1, 2**63, HASH], "u8")),
        ([np.uint64(HASH), np.int64(5)], np.array([HASH, 5], "u8")),
        ([np.array([HASH], "u8"), [5]], np.array([[HASH], [5]], "u8")),
        ([2**60, 0.5, float("inf")], np.array([2.0**60, 0.5, np.inf])),
        ([1e300, 1], np.array([1e300, 1])),
    ],
)
def test_python_integers_arrive_exactly(store, given, expected):
    assert_same(store.feed("x", given).fetch(), expected)
    store.publish("set", {"x": given})
    assert_same(store.fetch("set/x"), expected)
    x = store.create("y", expected.shape, expected.dtype)
    x[...] = given
    assert_same(x.fetch(), expected)
    assert (x == given).fetch().all()


@pytest.mark.parametrize("given", [[HASH, -1], [2**53 + 1, 0.5], [2**53 + 1, 1j], [2**64, 1]])
def test_integers_that_no_dtype_would_hold_are_refused(store, given):
    x = store.create("x", 2, "int64")
    for use in (lambda: store.feed("y", given), lambda: x.assign(..., given), lambda: x + given):
        with pytest.raises(tensord.InvalidArgument, match="int"):
            use()


def test_a_hash_does_not_wrap_into_a_signed_tensor(store):
    x = store.create("x", 2, "int64")
    for value in ([HASH, 5], HASH):
        with pytest.raises(tensord.InvalidArgument):
            x[...] = value
    assert x.fetch().tolist() == [0, 0]


ROWS = np.arange(12, dtype="f4").reshape(6, 2)
PAIRS = pa.array(ROWS.tolist(), pa.list_(pa.float32(), 2))
TOKENS = [[1, 2], [], [3, 4, 5]]


@pytest.mark.parametrize(
    ("column", "expected", "lod"),
    [
        (PAIRS, ROWS, []),
        (PAIRS[2:5], ROWS[2:5], []),
        (PAIRS[:0], ROWS[:0], []),
        (pa.chunked_array([PAIRS[:1], PAIRS[1:]]), ROWS, []),
        (pa.FixedSizeListArray.from_arrays(PAIRS, 3), ROWS.reshape(2, 3, 2), []),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS.reshape(3, 2, 2)),
            ROWS.reshape(3, 2, 2),
            [],
        ),
        (pa.array([["a", "é"]], pa.list_(pa.string(), 2)), np.array([["a", "é"]], object), []),
        (pa.array([[True]], pa.list_(pa.bool_(), 1)), np.array([[True]]), []),
        (pa.array(TOKENS), np.arange(1, 6), [[0, 2, 2, 5]]),
        (pa.array(TOKENS, pa.large_list(pa.int32()))[1:], np.int32([3, 4, 5]), [[0, 0, 3]]),
        (pa.array(TOKENS, pa.list_view(pa.int64())), np.arange(1, 6), [[0, 2, 2, 5]]),
        (pa.array([TOKENS[:1], TOKENS[1:]]), np.arange(1, 6), [[0, 1, 3], [0, 2, 2, 5]]),
        (pa.ListArray.from_arrays([0, 4, 6], PAIRS), ROWS, [[0, 4, 6]]),
        (
            pa.FixedSizeListArray.from_arrays(pa.array(TOKENS), 3),
            np.arange(1, 6),
            [[0, 3], [0, 2, 2, 5]],
        ),
        (pa.array([], pa.list_(pa.int64())), np.arange(0), []),
    ],
)
def test_arrows_nested_types_are_tensors(store, column, expected, lod):
    x = store.feed("x", column)
    assert_same(x.fetch(), expected)
    assert x.lod == lod
    store.publish("set", {"x": column})
    assert store.fetch_all("set").lod == ({"x": lod} if lod else {})


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda store: store.feed("x", pa.array([[1], None])), "nulls"),
        (lambda store: store.feed("x", pa.array([[1, None]])), "nulls"),
        (lambda store: store.feed("x", pa.array([["a"], []])), "ragged"),
        (lambda store: store.feed("x", pa.array(TOKENS), lod=[[0, 5]]), "of its own"),
        (lambda store: store.feed("x", np.arange(5)) + pa.array(TOKENS), "ragged"),
    ],
)
def test_nested_arrow_values_that_would_lose_something(store, use, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause):
        use(store)


def test_joins_keep_the_lod(store):
    h = store.feed("r", np.arange(6), lod=[[0, 2, 6]])
    deep = store.feed("deep", np.arange(6).reshape(6, 1), lod=[[0, 1, 3], [0, 2, 2, 6]])
    plain = store.feed("plain", np.arange(6))
    for joined, lod in [
        (tensord.concat([h, h]), [[0, 2, 6, 8, 12]]),
        (tensord.concat([h, plain[:0], h * 0.5], -1), [[0, 2, 6, 8, 12]]),
        (tensord.concat([deep, deep]), [[0, 1, 3, 4, 6], [0, 2, 2, 6, 8, 8, 12]]),
        (tensord.concat([np.ones((6, 1)), deep], 1), deep.lod),
        (tensord.stack([h, h], 1), h.lod),
        (tensord.stack([h, h]), []),
        (tensord.concat([h, plain]), []),
    ]:
        assert joined.save("r2").lod == lod
    assert tensord.concat([h, h]).sequences([3]).fetch().tolist() == [2, 3, 4, 5]


def test_len_powers_and_logarithms(store):
    value = np.arange(1.0, 7).reshape(3, 2)
    t = store.feed("t", value)
    assert len(t) == 3
    for remote, local in [(t**2, value**2), (2**t, 2**value), (t**t, value**value)]:
        assert_same(remote.fetch(), local)
    assert_same(t.log().fetch(), np.log(value))
    for unsized in (store.feed("scalar", 1), store.declare("free", (-1, 2), "int8")):
        with pytest.raises(TypeError, match="len"):
            len(unsized)
    with pytest.raises(tensord.InvalidArgument, match="negative"):
        (store.feed("ints", [2]) ** -1).fetch()


@pytest.mark.parametrize("compare", ["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"])
@pytest.mark.parametrize("encode", [str, str.encode])
def test_strings_compare_as_in_python(store, compare, encode):
    words = np.array([encode(w) for w in ("b", "", "a\0", "a", "é", "🙂")], object).reshape(2, 3)
    s = store.feed("s", words)
    for remote, local in [
        (encode("a"), encode("a")),
        (s[::-1], words[::-1]),
        (s[:, :1], words[:, :1]),
    ]:
        assert_same(getattr(s, compare)(remote).fetch(), getattr(words, compare)(local))
    assert getattr(s[0, 0], compare)(s[0, 0]).fetch() == (compare in ("__eq__", "__le__", "__ge__"))
    assert getattr(s[:0], compare)(encode("a")).fetch().shape == (0, 3)
    for other in (1, b"a" if encode is str else "a"):
        with pytest.raises(tensord.InvalidArgument, match="cannot compare"):
            getattr(s, compare)(other).fetch()


def test_the_version_is_the_distributions():
    from importlib.metadata import version

    assert tensord.__version__ == version("tensord")
