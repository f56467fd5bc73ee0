"""What an expression or a write may cost: bytes sent, bytes copied and the server's own heap."""

import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import GIB, KIB, MIB, ServerProcess, finish, proc_status, python

CAPACITY = 128 * MIB
SLACK = 24 * MIB  # Messages, thread stacks, and libraries' buffers of a fixed size.


def square(store, dtype="float32", side=4096):
    return store.create("x", (side, side), dtype)


def words(store, count, length):
    return store.feed("words", ["é" * (length // 2)] * 1000)[np.zeros(count, np.int8)].save("x")


def long_words(store):
    return store.feed("x", ["a" * MIB] * 24)


def empty_sequences(store, count):
    ids = store.feed("ids", np.zeros(count, np.int8))
    return store.feed("x", np.zeros(1, np.int8), lod=[[0, 0, 1]]).sequences(ids)


def ragged(store):
    return store.feed("x", np.zeros(1000, np.int8), lod=[[0, 1000], range(1001)])


# Each asks for a result or a temporary that is larger than the capacity.
TOO_LARGE = {
    "broadcast": lambda s: (s.create("x", (50_000, 1), "f8") + s["x"].T).T.sum(),
    "outer product": lambda s: (s.create("x", (50_000, 1), "f8") @ s["x"].T).T.sum(),
    "cast": lambda s: square(s, "int8").astype("complex128").T.sum(),
    "gather": lambda s: square(s)[np.zeros(100_000, np.int8)].T.sum(),
    "one long row": lambda s: s.create("x", (2, 20 * MIB), "int8").astype("f8").sum(),
    "concat": lambda s: tensord.concat([square(s)] * 100).sum(),
    "string gather": lambda s: long_words(s)[[0] * 2000].lengths(),
    "string concat": lambda s: tensord.concat([long_words(s)] * 100).lengths(),
    "many strided strings": lambda s: tensord.concat([words(s, 1000, 250)[::-1]] * 2000).lengths(),
    "string fill": lambda s: s.create("x", 2000, "string").fill("a" * MIB),
    "empty strings": lambda s: s.create("x", (1, 100_000), "string")[[0] * 1000].lengths(),
    "many LoDs": lambda s: tensord.concat([empty_sequences(s, 500_000) for _ in range(60)]),
    "sequences": lambda s: s.feed("x", np.zeros(MIB), lod=[[0, MIB]]).sequences([0] * 100).sum(),
}
# Each works on a good part of the capacity, and fits.
FITTING = {
    "broadcast in blocks": lambda s: (s.create("x", (6000, 1), "f8") + s["x"].T).sum(),
    "outer product in blocks": lambda s: (s.create("x", (6000, 1), "f8") @ s["x"].T).sum(),
    "cast in blocks": lambda s: square(s, "int8").astype("complex128").sum(),
    "gather in blocks": lambda s: square(s)[np.zeros(10_000, np.int8)].sum(),
    "strided sum": lambda s: square(s, side=5400)[::-1, ::2].T.sum(0),
    "mixed compare": lambda s: (square(s, "int8", 7000) > 0.5).sum(),
    "mean of integers": lambda s: square(s, "int8", 10_000).mean(),
    "strided argmax": lambda s: square(s, side=5400).argmax(0),
    "half argmax": lambda s: square(s, "float16", 7000).argmax(),
    "strided topk": lambda s: square(s, side=4600).topk(3, 0).values,
    "flat topk": lambda s: square(s, side=4600).reshape(-1).topk(3).values,
    "half matmul": lambda s: square(s, "float16", 7000) @ np.ones(7000, np.float16),
    "strided matmul": lambda s: square(s, side=5400)[:, ::2] @ np.ones(2700, np.float32),
    "strided gather": lambda s: square(s, side=5400).T[[1, 5, 7]],
    "broadcast assign": lambda s: square(s, side=5400).assign(np.arange(5400), 1.0)[0],
    "broadcast scatter_add": lambda s: square(s, "f8", 3400).scatter_add(np.arange(3400), 1.0)[0],
    "string gather": lambda s: long_words(s)[[0, 1] * 36].lengths(),
    "string concat": lambda s: tensord.concat([long_words(s)] * 3).lengths(),
    "string assign": lambda s: words(s, 50_000, 1000).assign(3, "b").lengths().sum(),
    "lower": lambda s: words(s, 30_000, 1000).lower().lengths().sum(),
}
# Each may fit or not, so long as the bound holds.
BORDERLINE = {
    "argmax of a copy": lambda s: square(s, "float16", 7000).T.argmax(),
    "full topk": lambda s: square(s, side=2000).reshape(-1).topk(4_000_000).values.sum(),
    "many sequences": lambda s: empty_sequences(s, 7_000_000).sum(),
    "nested sequences": lambda s: ragged(s).sequences([0] * 7000).sum(),
    "short strings": lambda s: s.create("x", (2000, 2000), "string").T.upper().lengths().sum(),
}


@pytest.fixture(scope="module")
def small_server():
    with ServerProcess(capacity=CAPACITY) as process, tensord.connect(process.address) as store:
        (store.create("x", (300, 300), "float32") @ store["x"]).fetch()
        store.feed("x", ["a"]).lower().fetch()
        yield process, store, proc_status(process.pid, "VmRSS")


@pytest.fixture
def bounded(small_server):
    """A client of a server whose resident memory, place and heap together, is checked after."""
    process, store, idle_bytes = small_server
    for name in list(store):
        store.delete(name)
    store.release()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
    yield store
    assert (proc_status(process.pid, "VmHWM") - idle_bytes) // MIB <= (CAPACITY + SLACK) // MIB


@pytest.mark.parametrize("case", TOO_LARGE)
def test_what_cannot_fit_is_refused(bounded, case):
    with pytest.raises(tensord.OutOfMemory):
        TOO_LARGE[case](bounded).fetch()
    assert bounded.stats().blocks == len(bounded.list())


@pytest.mark.parametrize("case", FITTING)
def test_what_fits_stays_within_the_capacity(bounded, case):
    assert FITTING[case](bounded).fetch().size


@pytest.mark.parametrize("case", BORDERLINE)
def test_scratch_space_counts_against_the_capacity(bounded, case):
    with suppress(tensord.OutOfMemory):
        assert BORDERLINE[case](bounded).fetch() == 0


def test_a_long_chain_frees_its_temporaries(bounded):
    x = bounded.create("x", 8 * MIB, "float32")
    for _ in range(12):
        x = x + 1
    assert x.max().fetch() == 12


def test_scatter_adds_of_four_processes_survive_compact():
    script = """
        table = tensord.connect(sys.argv[1], transport=sys.argv[2])["table"]
        for step in range(1000):
            table.scatter_add([step % 50, 63, 63], np.ones((3, 1024), np.int32))
    """
    with ServerProcess(capacity="64MiB") as server, tensord.connect(server.address) as store:
        table = store.create("table", (64, 1024), "int32")
        workers = [python(script, server.address, lane) for lane in ("local", "grpc") * 2]
        outputs = []
        waiter = threading.Thread(target=lambda: outputs.extend(map(finish, workers)))
        waiter.start()
        moves = 0
        while waiter.is_alive():
            # The table is left alone on its page, and the only other block is pinned on another.
            for i in range(7):
                store.create(f"filler/{i}", 256 * KIB, "uint8")
            pinned = store.create("anchor", MIB, "uint8").fetch()
            store.delete_all("filler")
            moves += store.compact().moved_bytes == table.nbytes
            del pinned
            store.delete("anchor")
            store.release()
        assert len(outputs) == 4
        assert moves >= 10
        expected = np.zeros((64, 1024), np.int32)
        expected[:50], expected[63] = 80, 8000
        np.testing.assert_array_equal(table.fetch(), expected)


def test_lookups_and_updates_never_copy_a_large_table():
    with ServerProcess(capacity=GIB * 5 // 4) as server, tensord.connect(server.address) as admin:
        admin.create("table", (MIB, 256), "float32")
        random = np.random.default_rng(0)
        model = np.zeros(MIB, np.float32)
        kept = []
        for transport in ("local", "grpc"):
            with tensord.connect(server.address, transport=transport) as store:
                table = store["table"]
                for _ in range(15):
                    rows = random.choice(MIB, 1000, replace=False)
                    kept = [*kept[-2:], table[rows].fetch()]
                    assert (kept[-1] == model[rows, None]).all()
                    table.scatter_add(rows, np.ones((1000, 256), np.float32))
                    table[rows[:500]] = kept[-1][:500] + 2
                    model[rows] += 1
                    model[rows[:500]] += 1
                    assert (table[rows].fetch() == model[rows, None]).all()
        stats = admin.stats()
        assert (stats.copied_bytes, stats.moved_bytes) == (0, 0)
        assert stats.peak_allocated_bytes <= GIB + 8 * MIB
