"""Rows are added whole, beside their strings, at a cost that follows them."""

import signal

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, assert_same, python, random_bytes, until
from model.arrays import WORDS
from snapshots.support import serving
from tensord import limits
from tensord_server import Server

ROW = 1024


def rows(count, seed=0):
    return random_bytes(count * ROW, seed).reshape(count, ROW)


@pytest.fixture
def small():
    with Server({"cpu": "32MiB"}) as server, tensord.connect(server.address) as store:
        server._store.pool.heap.room_wait_s = 0
        yield server._store.pool.heap.allocator, store
        server._store.pool.heap.allocator.check()


def test_appends_follow_a_model(store):
    """Among aliases, readers, writes, other tensors and Compact."""
    rng, held = np.random.default_rng(0), []
    model = {"v": rows(0), "t": np.empty(0, object)}
    store.create("v", (0, ROW), "uint8"), store.create("t", 0, "string")
    for step in range(70):
        count = int(rng.choice([0, 1, 3, 90, 400]))
        words = rng.choice(np.array([*WORDS, "y" * 9000] if step % 7 else [""], object), count)
        names = [name for name in model if rng.random() < 0.8 or name in "vt"][:5]
        new = {name: rows(count, step) if name[0] == "v" else words for name in names}
        assert store.append(new) == {name: len(model[name]) for name in names}
        model.update({name: np.concatenate([model[name], new[name]]) for name in names})
        name = str(rng.choice(["v", "t"]))
        if step % 16 == 5:
            model[f"{name}.alias"] = model[name][:: step % 3 + 1][:300]
            store[name][:: step % 3 + 1][:300].save(f"{name}.alias")
        elif step % 16 == 7:
            held = [(store.fetch(name), model[name]) for name in "vt"]
        elif step % 16 == 9:
            store.feed(f"other{step}", random_bytes(300 * KIB))
            store.compact(store["v"].place)
        elif step % 32 == 11 and len(model["t"]) > 900:
            store["t"][-1] = model["t"][-1] = "written"
        if step % 8 == 0:
            for name, expected in model.items():
                assert_same(store.fetch(name), expected)
    for found, expected in [*held, *((store.fetch(name), x) for name, x in model.items())]:
        assert_same(found, expected)
    assert store["t"].resize(len(model["t"]) + 2)[-3:].fetch().tolist() == [model["t"][-1], "", ""]


def test_aliases_and_versions_keep_their_shape(store):
    store.publish("s", {"v": rows(1100), "t": ["a"]}, keep=2, ttl=1000)
    store["s/t"].append(["b"])
    alias, first = store["s/v"][:].save("alias"), store.fetch_all("s")
    with store.open("s") as version:
        assert store.append({"s/v": rows(2, 1), "s/t": ["c"]}) == {"s/v": 1100, "s/t": 2}
        assert (version.fetch("v").shape, version.fetch("t").tolist()) == ((1100, ROW), ["a", "b"])
        old = store.fetch_all("s", revision=version.revision)
    assert (alias.revision, alias.shape) == (alias.refresh().revision, (1100, ROW))
    assert alias.is_shared_with("s/v")
    for since in (first, old):
        assert len(store.fetch_all("s", since=since)["v"]) == 1102
    assert store["s/v"].revision == store["s/t"].revision == store.wait("s")
    assert store["s/v"].info.ttl > 900
    assert store.usage("s/v").held_bytes == store.usage("alias").held_bytes == 1102 * ROW
    assert alias.append(rows(1, 2)) == 1100
    assert_same(store["s/v"][1100:].fetch(), rows(2, 1))


def test_rows_that_do_not_fit_change_nothing(store):
    store.feed_many({"v": np.zeros((1, 2), np.int8), "t": ["a"], "scalar": 1})
    store.declare("fixed", (1, 2), "int8")
    store.feed("ragged", [1, 2], lod=[[0, 2]])
    before = store.list()
    for name, value, cause in [
        ("v", [1, 2], r"shape \(n, 2\), not \(2,\)"),
        ("v", [[0.5, 1]], "would lose"),
        ("v", [[1, 128]], "out of bounds"),
        ("v", [["a", "b"]], "cannot append string"),
        ("v", tensord.ragged([np.ones((1, 2), np.int8)]), "set_lod"),
        ("ragged", [3], "give lod="),
        ("scalar", [1], "is a scalar"),
        ("fixed", [[1, 2]] * 2, "is declared"),
        ("absent", [[1, 2]], r"create\(\) it with shape \(0, 2\)"),
    ]:
        with pytest.raises((tensord.InvalidArgument, tensord.NotFound), match=cause):
            store.append({"t": ["b"], name: value})
    with pytest.raises(tensord.InvalidArgument, match="limit"):
        store.append({str(n): [] for n in range(limits.MAX_APPENDS + 1)})
    assert (store.append({}), store.append({"t": [], "v": []})) == ({}, {"t": 1, "v": 1})
    assert store.list() == before
    assert store["v"].append([[True, -128]]) == 1
    assert store.declare("d", (-1, -1), "float32").append(np.ones((2, 3), ">f8")) == 0
    assert_same(store.fetch("d"), np.ones((2, 3), np.float32))


def test_a_lod_grows_with_its_rows(store):
    table = store.create("r", 0, "int64")
    assert table.append(tensord.ragged([[1, 2], [3]])) == 0
    assert store.append({"r": [4]}, lod={"r": [[0, 0, 1]]}) == {"r": 3}
    table.append([], lod=[[0, 0]])
    assert (table.lod, table.sequences([3]).fetch().tolist()) == ([[0, 2, 3, 3, 4, 4]], [4])


@pytest.mark.parametrize("neighbour", [0, 100, 3 * MIB])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_table_grows_to_nine_tenths_of_its_place(small, neighbour, is_held):
    (_, store), parts = small, [rows(17 * 1024)]
    table = store.feed("table", parts[0])
    store.feed("after", random_bytes(neighbour))
    held = table.fetch() if is_held else parts[0]
    while table.nbytes + neighbour < 0.9 * 32 * MIB:
        table.append(part := rows(250, len(parts)))
        parts.append(part)
    assert_same(table.fetch(), np.concatenate(parts))
    assert_same(store.fetch("after"), random_bytes(neighbour))
    assert_same(held, parts[0])
    assert store.stats().copied_bytes == 0
    with pytest.raises(tensord.OutOfMemory):
        table.append(rows(4096))
    assert table.append(rows(1)) == sum(map(len, parts))


def test_a_table_with_no_room_for_a_copy_moves_past_a_larger_neighbour(small):
    _, store = small
    store.feed("before", [1])
    table = store.feed("table", rows(11 * 1024))
    store.feed("after", rows(13 * 1024, 1))
    held = store.fetch("table"), store.fetch("after")
    with pytest.raises(tensord.OutOfMemory, match="fetched arrays pin this table"):
        table.append(rows(1))
    del held
    table.append(rows(1, 2))
    assert_same(table.fetch(), np.concatenate([rows(11 * 1024), rows(1, 2)]))
    assert_same(store.fetch("after"), rows(13 * 1024, 1))
    assert store.stats().peak_reserved_bytes <= 32 * MIB


def test_later_appends_move_nothing(small):
    allocator, store = small
    store.feed_many({"v": rows(2000), "t": ["x" * 1000] * 2000})
    store.append({"v": rows(1), "t": ["a"]}), store.append({"v": rows(1), "t": ["a"]})
    before, held = {(block, block.offset) for block in allocator.blocks()}, store.fetch("v")
    for number in range(40):
        store.append({"v": rows(100), "t": ["y" * 1000] * 100})
        store.feed(f"other/{number}", rows(10))
    assert before <= {(block, block.offset) for block in allocator.blocks()}
    assert store.stats().pinned_bytes == store["v"].nbytes > held.nbytes
    del held
    assert store.stats().pinned_bytes == 0


def test_growing_tables_break_no_promise(small):
    _, store = small
    for number in range(12):
        store.feed(str(number), rows(1030, number)).append(rows(1))
    stats = (store.compact(), store.stats())[1]
    assert stats.reserved_bytes <= 1.03 * stats.allocated_bytes + 4 * MIB
    for number in range(12):
        store[str(number)].append(rows(1))
    store.create("large", 14 * MIB, "uint8")
    for number in range(12):
        assert store[str(number)].append(rows(1)) == 1032
        assert_same(store[str(number)][:1030].fetch(), rows(1030, number))


@pytest.mark.parametrize(("columns", "count"), [(2, 200), (5, 64), (12, 16)])
def test_many_columns_fill_their_place(small, columns, count):
    (_, store), names = small, [str(number) for number in range(columns)]
    store.feed_many(dict.fromkeys(names, rows(count)) | {"text": ["x"]})
    steps = int((0.97 * 32 * MIB - 4 * MIB) / (columns * count * ROW)) - 2
    for step in range(1, steps + 1):
        store.append(dict.fromkeys(names, rows(count, step)) | {"text": [str(step)]})
    for name in names:
        assert_same(store.fetch(name), np.concatenate([rows(count, n) for n in range(steps + 1)]))
    before = store.stats().allocated_bytes
    assert before <= sum(info.capacity_bytes + 256 for info in store.list())
    with pytest.raises(tensord.OutOfMemory):
        store.append(dict.fromkeys(names, rows(int(3.4 * KIB / columns))))
    assert store.stats().allocated_bytes == before


def test_empty_sequences_are_appended_too(store):
    nested = store.feed("nested", tensord.ragged([[[1], [2, 3]]]))
    nested.append(empty := tensord.ragged([[], []], levels=2))
    assert nested.lod == [[0, 2, 2, 2], [0, 1, 3]]
    for table in (store.declare("d", (-1, 3), "int8"), store.create("c", (2, 3), "int8").clear()):
        table.append(tensord.ragged([[]]))
        assert (table.shape, table.dtype, table.lod) == ((0, 3), "int8", [[0, 0]])
    for cause, wrong in [
        ("fewer than two", lambda: store.feed("x", empty)),
        ("fewer than two", lambda: store.create("x", 0, "int8").append(empty)),
        ("only a dense", lambda: store.create("s", 0, "string").append([], lod=[[0, 0]])),
        ("no width", lambda: store.declare("w", (-1, -1), "int8").append([], lod=[[0, 0]])),
    ]:
        with pytest.raises(tensord.InvalidArgument, match=cause):
            wrong()


def test_appends_count_against_a_quota(small):
    _, store = small
    store.set_space("a", quota=4 * MIB)
    table = store.create("a/t", (0, ROW), "uint8")
    for _ in range(40):
        table.append(rows(100))
        assert store.spaces()[0].charged_bytes == table.nbytes
    with pytest.raises(tensord.OutOfMemory, match="the space 'a'"):
        table.append(rows(100))
    store.delete("a/t")
    assert store.spaces()[0].charged_bytes == 0


def test_a_mapped_table_grows_where_it_is(small):
    _, store = small
    live = (table := store.feed("t", rows(1))).mutable_data()
    store.feed("after", [1])
    table.append(rows(1, 1))
    live[:] = 7
    assert_same(table.fetch(), np.concatenate([live, rows(1, 1)]))
    with pytest.raises(tensord.Conflict, match="mutable_data"):
        table.resize((1, ROW)).append(rows(1))


def test_appends_survive_snapshots(tmp_path):
    with serving(tmp_path) as store:
        store.feed_many({"v": rows(1100), "t": ["a"]})
        for words in (["b"], [""]):
            store.append({"v": rows(1, 1), "t": words})
            store.snapshot()
        store["t"][:1].save("alias")
    with serving(tmp_path) as store:
        assert store.append({"v": rows(1, 1), "t": ["d"]}) == {"v": 1102, "t": 3}
        assert (store.fetch("t").tolist(), store.fetch("alias").tolist()) == (
            ["a", "b", "", "d"],
            ["a"],
        )
        assert_same(store.fetch("v"), np.concatenate([rows(1100), *[rows(1, 1)] * 3]))


APPENDER = """
    import os
    store, worker = tensord.connect(sys.argv[1], transport=sys.argv[2]), int(sys.argv[3])
    for step in range(10**6):
        ids = worker * 10**6 + step * 100 + np.arange(1 + step * 37 % 90)
        vectors = np.array([np.random.default_rng(id).random(384, np.float32) for id in ids])
        firsts = store.append({"docs/vectors": vectors, "docs/text": list(map(str, ids))})
        os.write(1, b"%d %d %d %d\\n" % (ids[0], len(ids), *firsts.values()))
"""


def test_killed_appenders_leave_each_acknowledged_row_once(server, store):
    def start(worker):
        return python(APPENDER, server.address, ["local", "grpc"][worker % 2], worker)

    rng, lines = np.random.default_rng(0), []
    vectors, text = (
        store.create("docs/vectors", (0, 384), "float32"),
        store.create("docs/text", 0, "string"),
    )
    running = [start(0), start(1)]
    for worker in range(2, 8):
        victim = running.pop(0)
        lines += (victim.stdout.readline() for _ in range(rng.integers(1, 6)))
        top = ((vectors @ (query := vectors[-1])) / vectors.norm(axis=1)).topk(1)
        found, (word,), last = store.evaluate(query, text[top.indices], text[-1])
        assert word == last
        assert_same(found, np.random.default_rng(int(word)).random(384, np.float32))
        victim.send_signal(signal.SIGKILL)
        lines += victim.stdout.readlines()
        victim.communicate()
        running += [start(worker)] if worker < 6 else []
    stored = store.fetch_all("docs")
    ids = list(map(int, stored["text"]))
    assert len(set(ids)) == len(ids) == len(stored["vectors"])
    for id, vector in zip(ids, stored["vectors"], strict=True):
        assert_same(vector, np.random.default_rng(id).random(384, np.float32))
    for first_id, count, row, text_row in (map(int, line.split()) for line in lines):
        assert (ids[row : row + count], text_row) == (list(range(first_id, first_id + count)), row)
    del stored
    until(lambda: store.stats().blocks == 2)
