"""StringTensor: every way in and out, and its operations."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord
from harness import MIB, assert_same, until

TEXT = ["", "a\0b", "Héllo", "日本語🙂"]
BLOBS = [b"a\0", b"\xff", b"", b"\0a\0b"]
FORMS = {
    "list": (TEXT, TEXT),
    "tuple of tuples": ((TEXT[:2], TEXT[2:]), [TEXT[:2], TEXT[2:]]),
    "trailing NUL": (["a\0"], ["a\0"]),
    "str": ("a\0", "a\0"),
    "bytes": (b"\xff\0", b"\xff\0"),
    "list of bytes": (BLOBS, BLOBS),
    "U": (np.array(TEXT), TEXT),
    "U swapped": (np.array(TEXT, ">U9")[::-1], TEXT[::-1]),
    "U scalar": (np.str_("é"), "é"),
    "S": (np.array(BLOBS[1:]), BLOBS[1:]),
    "object": (np.array(TEXT, object).reshape(2, 2).T, [TEXT[::2], TEXT[1::2]]),
    "StringDType": (np.array([*TEXT, "a\0"], np.dtypes.StringDType()), [*TEXT, "a\0"]),
    "arrow": (pa.array(TEXT), TEXT),
    "arrow slice": (pa.array(TEXT, pa.large_string())[2:], TEXT[2:]),
    "arrow view": (pa.array(TEXT, pa.string_view()), TEXT),
    "arrow chunks": (pa.chunked_array([TEXT[:1], TEXT[1:]]), TEXT),
    "arrow no chunks": (pa.chunked_array([], pa.string()), []),
    "arrow dictionary": (pa.array(TEXT * 2).dictionary_encode(), TEXT * 2),
    "arrow binary": (pa.array(BLOBS), BLOBS),
    "arrow fixed": (pa.array([b"a\0", b"\xff\0"], pa.binary(2)), [b"a\0", b"\xff\0"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_round_trips(store, form):
    value, expected = FORMS[form]
    expected = np.array(expected, object)
    x = store.feed("x", value)
    is_bytes = expected.size and isinstance(expected.flat[0], bytes)
    assert (type(x), x.dtype) == (tensord.StringTensor, "bytes" if is_bytes else "string")
    assert_same(x.fetch(), expected)
    assert (x.fetch().flags.writeable, x.fetch(copy=True).flags.writeable) == (False, True)
    arrow = x.fetch(framework="arrow")
    arrow.validate(full=True)
    assert arrow.to_pylist() == expected.reshape(-1).tolist()


@pytest.mark.parametrize(("dtype", "empty"), [("string", ""), ("bytes", b"")])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 4), (2, 3)])
def test_create_gives_empty_strings(store, dtype, empty, shape):
    x = store.create("x", shape, dtype)
    for same in (x, x.T.T, x.copy(), x.empty_like(), x.upper(), x.lower(False), x.strip()):
        assert_same(same.fetch(), np.full(shape, empty, object))
    assert_same(x.lengths().fetch(), np.zeros(shape, np.int64))


def test_an_empty_list_joins_and_writes_either_kind(store):
    for items in (TEXT, BLOBS):
        x = store.feed("x", items)
        x[:0] = []
        x[[]] = np.empty(0, object)
        assert tensord.concat([x, []]).fetch().tolist() == items


def test_an_8_mib_string(store):
    long = "é" * (4 * MIB)
    x = store.feed("x", ["a", long])
    assert store.stats().allocated_bytes >= x.nbytes > 8 * MIB
    x[0] = long + "z"
    assert x.upper().fetch().tolist() == [long.upper() + "Z", long.upper()]


def test_arrow_on_the_local_lane_is_the_servers_memory(server, store):
    words = [f"word {i}" for i in range(20_000)]
    store.feed("x", words)
    with tensord.connect(server.address, transport="local") as local:
        first, second = (local.fetch("x", framework="arrow") for _ in range(2))
        own = local.fetch("x", framework="arrow", copy=True)
        addresses = [array.buffers()[2].address for array in (first, second, own)]
        assert addresses[0] == addresses[1] != addresses[2]
        assert not first.buffers()[2].is_mutable
        store["x"].fill("other")
        store.delete("x")
        store.compact()
        assert first.to_pylist() == words
        del first, second
        until(lambda: store.stats().allocated_bytes == 0)


def test_case_mapping_is_one_code_point_to_one(store):
    x = store.feed("x", ["straße", "ΟΔΟΣ", "ﬁŉ", "İ", "a\0é", "ɐ" * 9])
    assert x.upper().fetch().tolist() == ["STRAẞE", "ΟΔΟΣ", "ﬁŉ", "İ", "A\0É", "Ɐ" * 9]
    assert x[1:4].lower().fetch().tolist() == ["οδοσ", "ﬁŉ", "i"]
    assert x[::4].upper(utf8=False).fetch().tolist() == ["STRAßE", "A\0é"]


@given(st.lists(st.text("aZéÉяЯ語 \t\n\x1c\xa0\u2003\0🙂"), min_size=1), st.slices(6))
def test_text_operations_agree_with_python(store, items, part):
    x, items = store.feed("x", items)[part], items[part]
    for method in ("lower", "upper", "strip"):
        assert getattr(x, method)().fetch().tolist() == [getattr(s, method)() for s in items]
    assert x.lower(utf8=False).fetch().tolist() == [s.encode().lower().decode() for s in items]
    assert x.lengths().fetch().tolist() == [len(s) for s in items]


@given(st.lists(st.binary() | st.just(b"\x0b Az\xa0\x1c"), min_size=1), st.slices(6))
def test_bytes_operations_agree_with_python(store, items, part):
    x, items = store.feed("x", items)[part], items[part]
    for method in ("lower", "upper", "strip"):
        assert getattr(x, method)().fetch().tolist() == [getattr(s, method)() for s in items]
    assert x.lengths().fetch().tolist() == [len(s) for s in items]


def test_gathers_joins_and_writes_of_megabytes(store):
    random = np.random.default_rng(0)
    a = np.array([f"{i}é" * n for i, n in enumerate(random.integers(0, 9, 90_000))], object)
    a[[5, 70_000]] = "x" * 3 * MIB, "y" * MIB
    a = a.reshape(-1, 3)
    x, rows = store.feed("x", a), random.permutation(len(a))
    assert_same(x[rows].fetch(), a[rows])
    assert_same(tensord.concat([x[:, ::-1], x], 1).fetch(), np.concatenate([a[:, ::-1], a], 1))
    x[rows[:9000]] = x[:9000]
    a[rows[:9000]] = a[:9000].copy()
    assert_same(x.fetch(), a)
