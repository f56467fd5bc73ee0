"""Dense tensors through the client, on every transport."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensord
from harness import KIB, MIB, PAGE, assert_same, random_bytes, until
from tensord import limits
from tensord._common import dtypes

DTYPES = [dtype.numpy for dtype in dtypes.DENSE]
LAYOUTS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1],
    "stepped": lambda a: a[:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "channels_last": lambda a: a.transpose(0, 2, 3, 1),
    "fortran": np.asfortranarray,
    "big_endian": lambda a: a.astype(">f4"),
    "big_endian_fortran": lambda a: np.asfortranarray(a.astype(">f4")),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1),
}


def sample(dtype, count):
    data = random_bytes(count * dtype.itemsize)
    return (data & 1 if dtype.kind == "b" else data).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips(store, dtype):
    for rows in (2, 30_000):  # In the message, and not.
        value = sample(dtype, rows * 3).reshape(rows, 3)
        for view in (value, value.T):
            assert store.feed("x", view).dtype == dtype
            assert_same(store.fetch("x"), view)
    assert_same(store.create("zeros", (2, 3), dtype).fetch(), np.zeros((2, 3), dtype))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_every_bit_pattern_survives(store, dtype):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(256**size).astype(f"u{size}").view(dtype)
    for value in (patterns, patterns[::-1], patterns[::-3], np.tile(patterns, 300)[: MIB // 2]):
        assert_same(store.feed("x", value).fetch(), value)


@pytest.mark.parametrize("edge", [limits.INLINE_BYTES, limits.CHUNK_BYTES, 4 * MIB])
def test_sizes_around_each_edge(store, edge):
    for nbytes in (edge - 1, edge, edge + 1):
        value = random_bytes(nbytes, seed=nbytes)
        assert store.feed("x", value).nbytes == nbytes
        assert_same(store.fetch("x"), value)


def test_a_listing_over_4_mib(store):
    keys = [f"{number:05}".ljust(1000, "k") for number in range(4500)]
    store.publish("many", dict.fromkeys(keys, np.zeros(1)))
    assert [info.name for info in store.list()] == [f"many/{key}" for key in keys]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_values(store, layout):
    for shape in ((2, 3, 4, 5), (2, 3, 500, 400)):
        value = LAYOUTS[layout](np.arange(np.prod(shape), dtype="f4").reshape(shape))
        assert_same(store.feed("x", value).fetch(), value.astype("<f4"))


@pytest.mark.parametrize("code", ["i2", "u4", "i8", "f2", "f8", "c8", "c16"])
def test_big_endian_values(store, code):
    for value in (np.array(7), np.arange(5), np.arange(50_000) % 999):
        assert_same(store.feed("x", value.astype(f">{code}")).fetch(), value.astype(code))


@pytest.mark.parametrize(
    "value",
    [
        np.array(3.0),
        np.float32(2.5),
        np.True_,
        ml_dtypes.bfloat16(1.5),
        7,
        1 + 2j,
        [[1, 2], [3, 4]],
        [],
        np.empty((0,), "i2"),
        np.empty((2, 0, 4), "f2"),
        np.empty((2, 0, 4), ">f4"),
        np.ones((1,) * limits.MAX_RANK, "u1"),
    ],
    ids=lambda value: f"{type(value).__name__}-{np.asarray(value).dtype}-{np.ndim(value)}",
)
def test_shape_and_dtype_survive(store, value):
    expected = np.asarray(value)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert store.feed("x", value).shape == expected.shape
    assert_same(store.fetch("x"), expected)
    assert_same(store.fetch("x", copy=True), expected)


@pytest.mark.parametrize("nbytes", [8, MIB])
def test_fetched_arrays_are_isolated(store, nbytes):
    source = np.ones(nbytes, "u1")
    store.feed("x", source)
    source[:] = 2
    with pytest.raises(ValueError, match="read-only"):
        store.fetch("x")[0] = 3
    own = store.fetch("x", copy=True)
    own[:] = 4
    assert_same(store.fetch("x"), np.ones(nbytes, "u1"))


def test_create_gives_zeros_on_used_memory(store):
    store.feed("x", np.full(MIB, 255, "u1"))
    store.delete("x")
    assert not store.create("x", MIB, "uint8").fetch().any()
    with pytest.raises(tensord.AlreadyExists, match="'x'"):
        store.create("x", 1, "uint8")


def test_a_declaration_checks_later_feeds(store):
    x = store.declare("x", (-1, 3), "float32", "cpu", layout="NHWC")
    assert (x.shape, x.initialized, x.nbytes) == ((-1, 3), False, 0)
    assert store.stats().allocated_bytes == 0
    with pytest.raises(tensord.NotAllocated, match="'x'"):
        x.fetch()
    for wrong in (np.ones((2, 4), "f4"), np.ones((2, 3), "f8"), np.ones((MIB,), "f4")):
        with pytest.raises(tensord.InvalidArgument, match="declared"):
            store.feed("x", wrong)
    for rows in (2, 5):
        fed = store.feed("x", np.ones((rows, 3), "f4"))
        assert (fed.shape, fed.layout) == ((rows, 3), "NHWC")


def test_a_handle_describes_and_follows_its_name(store):
    x = store.feed("x", np.ones((2, 3), "f4"), place=" CPU ")
    assert isinstance(x, tensord.DenseTensor)
    assert (x.name, x.shape, x.dtype, x.place) == ("x", (2, 3), np.float32, "cpu")
    assert (x.nbytes, x.strides, x.offset, x.layout, x.lod) == (24, (12, 4), 0, "NCHW", [])
    assert store["x"].info == x.info == store.list()[0]
    newer = store.feed("x", np.arange(5))
    assert x.shape == (2, 3)
    assert newer.revision > x.revision
    assert x.refresh().info == newer.info
    assert_same(np.asarray(x), np.arange(5))


def test_list_takes_whole_segments_and_delete_unbinds(store):
    names = ["a", "a-b", "a/b", "a/b/c", "a0", "a_ref", "é/ü"]
    for name in reversed(names):
        store.feed(name, 1)
    assert list(store) == names
    assert [info.name for info in store.list("a")] == ["a", "a/b", "a/b/c"]
    assert [info.name for info in store.list("a/b/")] == ["a/b", "a/b/c"]
    assert store.list("absent") == []
    store.delete("a")
    assert "a" not in store
    assert "a/b" in store
    for call in (store.fetch, store.delete, store.__getitem__):
        with pytest.raises(KeyError, match="'a'"):
            call("a")


def test_if_revision_guards_a_change(store):
    first = store.feed("x", 1, if_revision=0).revision
    for stale in (0, first - 1):
        with pytest.raises(tensord.Conflict):
            store.feed("x", np.ones(MIB), if_revision=stale)
    second = store.feed("x", 2, if_revision=first).revision
    with pytest.raises(tensord.Conflict):
        store.delete("x", if_revision=first)
    store.delete("x", if_revision=second)
    assert store.stats().allocated_bytes == 0


def test_stats_release_and_compact(store):
    store.release()
    assert store.places() == ["cpu"]
    for number in range(32):
        store.feed(f"t{number}", random_bytes(512 * KIB, number))
    for number in range(0, 32, 2):
        store.delete(f"t{number}")
    stats = store.stats("cpu")
    assert (stats.capacity_bytes, stats.page_bytes, stats.blocks) == (512 * MIB, PAGE, 16)
    assert (stats.allocated_bytes, stats.fragmented_bytes) == (8 * MIB, 8 * MIB)
    assert store.release().released_bytes == 0
    assert store.compact(max_bytes=0).moved_bytes == 0
    result = store.compact("cpu")
    assert result.moved_bytes > 0
    assert result.released_bytes == stats.reserved_bytes - store.stats().reserved_bytes >= 2 * PAGE
    for number in range(1, 32, 2):
        assert_same(store.fetch(f"t{number}", copy=True), random_bytes(512 * KIB, number))
        store.delete(f"t{number}")
    until(lambda: store.stats().allocated_bytes == 0)
    releasable = store.stats().releasable_bytes
    assert store.release().released_bytes == releasable > 0
    assert store.stats().reserved_bytes == 0


def test_only_a_mapped_array_pins(store, transport):
    held = store.feed("x", np.ones(MIB, "u1")).fetch()
    small = store.feed("small", np.ones(limits.INLINE_BYTES - 1, "u1")).fetch()
    if transport == "local":
        (pin,) = store.pins()
        assert (pin.pid, pin.name, pin.nbytes, pin.deleted) == (os.getpid(), "x", MIB, False)
        assert np.shares_memory(held, store.fetch("x"))
        store.delete("x")
        assert [pin.deleted for pin in store.pins()] == [True]
        assert store.stats().pinned_bytes == store.compact().pinned_bytes == MIB
        del held
    assert store.pins() == []
    assert small.all()


BIG = np.ones(MIB, "u1")
BAD_CALLS = {
    "empty name": (lambda s: s.feed("", BIG), "not a name"),
    "empty segment": (lambda s: s.feed("a//b", BIG), "a//b"),
    "leading slash": (lambda s: s.create("/a", 1, "int8"), "/a"),
    "trailing slash": (lambda s: s.declare("a/", 1, "int8"), "a/"),
    "control character": (lambda s: s.feed("a\n", 1), "control"),
    "surrogate": (lambda s: s.feed("\ud800", 1), "name"),
    "number as name": (lambda s: s.fetch(5), "name"),
    "long name": (lambda s: s.feed("é" * 513, BIG), "1024"),
    "name over a message": (lambda s: s.fetch("n" * limits.MAX_MESSAGE_BYTES), "limit"),
    "prefix": (lambda s: s.list("a//b"), "a//b"),
    "no such place": (lambda s: s.feed("kept", BIG, place="tpu"), "tpu"),
    "absent place": (lambda s: s.feed("kept", BIG, place="cuda:7"), "gpu:7"),
    "absent place, empty value": (lambda s: s.feed("kept", [], place="disk"), "disk"),
    "stats of absent place": (lambda s: s.stats("disk"), "disk"),
    "release of absent place": (lambda s: s.release("disk"), "disk"),
    "negative budget": (lambda s: s.compact(max_bytes=-1), "-1"),
    "huge shape": (lambda s: s.create("x", (2**40, 2**40), "int8"), str(2**40)),
    "huge empty shape": (lambda s: s.create("x", (0, 2**40, 2**40), "int8"), str(2**40)),
    "dimension over 64 bits": (lambda s: s.create("x", (2**64,), "int8"), str(2**64)),
    "negative dimension": (lambda s: s.create("x", (-2, 3), "int8"), "-2"),
    "free dimension": (lambda s: s.create("x", (-1, 3), "int8"), "-1"),
    "declared negative": (lambda s: s.declare("x", (-2, 3), "int8"), "-2"),
    "fractional dimension": (lambda s: s.create("x", (1.5,), "int8"), "1.5"),
    "rank": (lambda s: s.create("x", (1,) * 33, "int8"), "rank 33"),
    "rank of a value": (lambda s: s.feed("kept", [np.ones((1,) * 32)]), "rank 33|dimension of 32"),
    "dtype": (lambda s: s.create("x", 1, "float7"), "float7"),
    "no dtype": (lambda s: s.create("x", 1, None), "None"),
    "dates": (lambda s: s.feed("kept", np.zeros(2, "M8[s]")), "datetime64"),
    "records": (lambda s: s.feed("kept", np.zeros(2, "i4,f4")), "not supported"),
    "ragged": (lambda s: s.feed("kept", [[1], [2, 3]]), "list"),
    "object": (lambda s: s.feed("kept", object()), "object"),
    "layout": (lambda s: s.feed("kept", BIG, layout="L" * 33), "32"),
    "ttl": (lambda s: s.feed("kept", BIG, ttl=-1), "-1"),
    "revision": (lambda s: s.feed("kept", BIG, if_revision=-1), "-1"),
    "framework": (lambda s: s.fetch("kept", framework="jax"), "jax"),
    "attrs": (lambda s: s.publish("p", {"a": BIG}, attrs={"k": "v" * MIB}), str(MIB)),
    "operand": (lambda s: (s["kept"] + np.zeros(32 * MIB + 1, "u1")).fetch(), "33,554,433 B"),
    "members": (
        lambda s: s.publish("p", dict.fromkeys(map(str, range(limits.MAX_SET_MEMBERS + 1)))),
        str(limits.MAX_SET_MEMBERS),
    ),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(store, case):
    call, cause = BAD_CALLS[case]
    store.feed("kept", np.arange(3))
    before = store.list(), store.stats()
    with pytest.raises(tensord.InvalidArgument, match=cause):
        call(store)
    assert (store.list(), store.stats()) == before
    assert_same(store.fetch("kept"), np.arange(3))


def test_the_longest_name_and_layout_are_taken(store):
    name, layout = "é" * (limits.MAX_NAME_BYTES // 2), "L" * limits.MAX_LAYOUT_CHARS
    store.feed(name, 1, layout=layout)
    assert [(info.name, info.layout) for info in store.list()] == [(name, layout)]


def test_what_can_never_fit_takes_no_memory(store):
    before = store.stats()
    with pytest.raises(tensord.OutOfMemory, match=r"1\.0 TiB.*512\.0 MiB"):
        store.feed("x", np.broadcast_to(np.uint8(1), (2**40,)))
    with pytest.raises(MemoryError, match="--place cpu"):
        store.create("x", 2**40, "uint8")
    assert (store.list(), store.stats()) == ([], before)


def test_threads_share_one_client(store):
    def work(number):
        for turn in range(20):
            value = np.full(10 + turn % 2 * 100_000, number * 100 + turn, "i4")
            assert_same(store.feed(f"own/{number}", value).fetch(), value)
            store.feed("shared", value)
            seen = store.fetch("shared")
            assert (seen == seen[0]).all()

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(work, range(12)))
    assert store.stats().blocks >= len(store.list()) == 13
    until(lambda: store.stats().blocks == 13)
