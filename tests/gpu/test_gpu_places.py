"""gpu:N and gpu_pinned as places: what goes in comes out, and memory is given back."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensord
from gpu.gpus import assert_release_returns
from harness import KIB, MIB, PAGE, assert_same, random_bytes, until
from tensord._common import dtypes
from tensord_server import Server

WORDS = np.array(["", "a\0b", "Héllo", "日本語🙂"] * 9000, object).reshape(-1, 2)


@pytest.mark.parametrize("transport", ["local", "remote", "grpc"])
def test_every_dtype_and_size_round_trips(store):
    for dtype, rows in itertools.product(dtypes.DENSE, (0, 2, 30_000)):
        data = random_bytes(rows * 3 * dtype.itemsize)
        value = (data & 1 if dtype.kind == "b" else data).view(dtype.numpy).reshape(rows, 3)
        x = store.feed("x", value)
        assert x.place == "gpu:0"
        assert_same(x.fetch(), value)
        assert_same(x.T[::-1].fetch(), value.T[::-1])
        assert_same(x.empty_like().fetch(), np.zeros(value.shape, value.dtype))
    large = random_bytes(13 * MIB + 2).reshape(2, -1)  # Several turns of the staging buffers.
    x = store.feed("x", large)
    for view in (lambda a: a, lambda a: a[:, ::-1], lambda a: a[1, 5:]):
        assert_same(view(x).fetch(), view(large))


def test_copies_between_all_places(store):
    value = random_bytes(5 * MIB).view(ml_dtypes.bfloat16).reshape(-1, 1024)
    for source in store.places():
        x, words = store.feed("x", value, source), store.feed("words", WORDS[:99], source)
        for target in store.places():
            for remote, local in ((x[1:], value[1:]), (x[:70].T, value[:70].T)):
                assert remote.to(target).save("y").place == target
                assert_same(store.fetch("y"), local)
            assert_same(words.to(target).fetch(), WORDS[:99])
            assert_same(words.T[1].to(target).fetch(), WORDS[:99].T[1])


def test_a_holder_moves_and_grows_with_its_bytes(store):
    x, words = store.feed("x", np.arange(6), "cpu"), store.feed("words", ["É", "b"], "cpu")
    assert x.allocate("gpu:0").resize(9).fetch().tolist() == [0, 1, 2, 3, 4, 5, 0, 0, 0]
    assert words.allocate("gpu:0").resize(3).lower().fetch().tolist() == ["é", "b", ""]
    assert (x.place, words.place, store.stats("cpu").allocated_bytes) == ("gpu:0", "gpu:0", 0)


def test_a_set_spans_places_and_keeps_its_ties(store):
    tied = random_bytes(MIB)
    store.publish("set", {"a": tied, "b": tied, "empty": tied[:0], "words": WORDS}, "gpu:0")
    store.publish("set", {"host": tied[1:]}, "gpu_pinned", replace=False)
    fetched = store.fetch_all("set")
    assert fetched["a"] is fetched["b"]
    for key, value in {"a": tied, "empty": tied[:0], "words": WORDS, "host": tied[1:]}.items():
        assert_same(fetched[key], value)


def test_any_thread_can_use_a_gpu(store):
    def churn(number):
        for seed in range(4):
            value = random_bytes(700 * KIB, 4 * number + seed)
            assert_same((store.feed(f"x{number}", value) + 1).fetch(), value + 1)
            store.compact("gpu:0")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))


def test_a_table_that_cupy_has_no_dtype_for_stays_on_the_gpu(double):
    table = random_bytes(16 * MIB).view(ml_dtypes.float8_e4m3fn).reshape(-1, 64).copy()
    places = {"gpu:0": "64MiB", "cpu": "8MiB"}
    with Server(places) as server, tensord.connect(server.address) as store:
        x = store.feed("table", table, "gpu:0")
        x[[3, 9, 3]] = table[[3, 9, 3]] = np.arange(3.0)[:, None]
        assert_same(x[[9, 3, -1]].fetch(), table[[9, 3, -1]])
        assert_same((x[3] * 2).fetch(), table[3] * 2)
        with pytest.raises(tensord.OutOfMemory, match="cpu needs 16"):  # Staging is counted.
            x.scatter_add([0], 1.0)
        assert_same(x.fetch(), table)


def test_bfloat16_arithmetic_and_int64_sums_stay_on_the_gpu(double):
    half = np.arange(1 << 16).astype(ml_dtypes.bfloat16)
    counts, rows = np.arange(1 << 16) - 2**62, np.array([5, 0, 5])
    with Server({"gpu:0": "32MiB"}) as server, tensord.connect(server.address) as store:
        x, y = store.feed("x", half, "gpu:0"), store.feed("y", counts, "gpu:0")
        assert_same((x * x + 1).fetch(), half * half + 1)
        assert_same(x.astype("float32").max().fetch(), half.astype("f4").max())
        np.add.at(counts, rows, -7)
        assert_same(y.scatter_add(rows, -7).fetch(), counts)
        assert store.stats("cpu").peak_allocated_bytes < KIB


def test_one_thread_does_all_the_matrix_products(double, monkeypatch):
    if not double:
        pytest.skip("only the double counts cuBLAS handles")
    cupy = sys.modules["cupy"]
    monkeypatch.setattr(cupy, "cublas_threads", set())
    with Server({"gpu:0": "32MiB"}) as server:
        for _ in range(4):  # Each connection has a thread.
            with tensord.connect(server.address) as store:
                x = store.feed("x", np.eye(4), "gpu:0")
                assert_same((x @ x).fetch(), np.eye(4))
    assert len(cupy.cublas_threads) == 1


def test_work_in_steps(store, monkeypatch):
    monkeypatch.setattr("tensord_server.ops.steps.STEP_ELEMENTS", 1 / 64)
    monkeypatch.setattr("tensord_server.ops.reductions._BLAS_SPEED", 4)
    value = np.arange(35.0).reshape(5, 7)
    x = store.feed("x", value)
    for work in (lambda t: t * t[0], lambda t: t @ t.T, lambda t: t.mean(0), lambda t: t.max()):
        assert_same(work(x).fetch(), work(value))
    np.add.at(value, [1, 4, 1], 2)
    assert_same(x.scatter_add([1, 4, 1], 2).fetch(), value)


def test_cupys_temporaries_count_against_the_capacity(double):
    with Server({"gpu:0": "12MiB"}) as server, tensord.connect(server.address) as store:
        server._store.pool.place("gpu:0").room_wait_s = 0
        x = store.feed("x", np.arange(1 << 18, dtype=np.float64), "gpu:0")
        assert x.topk(1).indices.fetch().tolist() == [(1 << 18) - 1]
        stats = store.stats("gpu:0")
        assert (stats.allocated_bytes, stats.peak_allocated_bytes >= 4 * MIB) == (2 * MIB, True)
        store.create("filler", 9 * MIB, "uint8", "gpu:0")
        with pytest.raises(tensord.OutOfMemory, match="gpu:0 needs"):
            x.topk(1).fetch()
        assert store.stats("gpu:0").allocated_bytes == 11 * MIB


def test_the_driver_confirms_release(store, double):
    store.create("x", 40 * MIB, "uint8").clear()
    assert_release_returns(store, double, 40 * MIB)
    assert store.page_map("gpu:0").pages == ()


@pytest.mark.parametrize("place", ["gpu:0", "gpu_pinned"])
@pytest.mark.parametrize("small", [MIB, 300 * KIB + 256])
def test_compact_slides_blocks_over_their_own_bytes(double, place, small):
    with Server({place: "64MiB"}) as server, tensord.connect(server.address) as store:
        for i in range(10):
            store.create(f"small/{i}", small, "uint8", place)
            store.feed(f"large/{i}", random_bytes(5 * MIB, i), place)
        store.delete_all("small")
        store.create("request", 13 * MIB, "uint8", place).clear()
        store.compact(place)
        stats = store.stats(place)
        assert stats.moved_bytes > 0
        assert stats.reserved_bytes <= 1.03 * stats.allocated_bytes + 2 * PAGE
        for i in range(10):
            assert_same(store.fetch(f"large/{i}"), random_bytes(5 * MIB, i))


@pytest.mark.parametrize("shift", [256, MIB, 3 * MIB, -256, -MIB, -3 * MIB])
def test_the_backing_copies_overlapping_ranges(store, server, shift):
    expected = random_bytes(11 * MIB).copy()
    store.feed("x", expected)
    block = server._store.catalog.get("x").holder.block
    source, nbytes = 3 * MIB, 5 * MIB - 256
    block.allocator.backing.copy(block.offset + source + shift, block.offset + source, nbytes)
    expected[source + shift :][:nbytes] = expected[source:][:nbytes].copy()
    assert_same(store.fetch("x"), expected)


def test_a_spilled_tensor_is_read_from_disk_but_computed_on_its_gpu(double):
    value = random_bytes(6 * MIB)
    places = {"gpu:0": "16MiB", "disk": "8MiB"}
    with Server(places) as server, tensord.connect(server.address) as store:
        server._store.pool.place("gpu:0").room_wait_s = 0
        x = store.feed("x", value, "gpu:0")
        store.create("filler", 12 * MIB, "uint8", "gpu:0")  # Too large to be spilled in its turn.
        assert store.stats("disk").allocated_bytes == 6 * MIB
        assert_same(x.fetch(), value)
        assert_same(x[::-2].fetch(), value[::-2])
        for use in (lambda: x.max().fetch(), lambda: x.fill(1)):
            with pytest.raises(tensord.OutOfMemory, match="gpu:0"):
                use()
        store.delete("filler")
        assert x.max().fetch() == 255
        assert store.stats("disk").allocated_bytes == 0
        assert_same(x.fetch(), value)


def test_a_gpu_is_in_snapshots(double, tmp_path):
    value = random_bytes(9 * MIB)
    with (
        Server({"gpu:0": "32MiB"}, data_dir=tmp_path) as old,
        tensord.connect(old.address) as store,
    ):
        store.publish("set", {"x": value, "words": WORDS}, "gpu:0")
    with (
        Server({"gpu:0": "32MiB"}, data_dir=tmp_path) as new,
        tensord.connect(new.address) as store,
    ):
        assert store["set/x"].place == "gpu:0"
        assert_same(store.fetch("set/x"), value)
        assert_same(store.fetch("set/words"), WORDS)


def test_only_pinned_memory_can_be_mapped(store):
    store.create("pinned", 4, "int8", "gpu_pinned").mutable_data()[:] = 7
    assert store["pinned"].to("gpu:0").fetch().tolist() == [7] * 4
    with pytest.raises(tensord.InvalidArgument, match="gpu:0"):
        store.create("x", 4, "int8").mutable_data()
    until(lambda: not store.pins("gpu_pinned"))
