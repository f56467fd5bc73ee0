"""Aliases, and the calls that change a tensor's meta or holder."""

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, ServerProcess, assert_same, random_bytes, until

GRID = np.arange(24, dtype=np.int32).reshape(6, 4)


def test_aliases_copy_nothing_and_keep_the_holder_alive(store):
    a = random_bytes(MIB).reshape(1024, 1024)
    x = store.feed("x", a)
    corner = x[512:, ::-2].T.save("corner")
    x.view("float32", into="floats")
    x.chunk(4, 1, into="parts")
    store.declare("twin", (), "int8").share_data_with(x)
    assert (store.stats().allocated_bytes, store.stats().blocks) == (MIB, 1)
    for name in set(store) - {"corner"}:
        store.delete(name)
    assert_same(corner.fetch(), a[512:, ::-2].T)
    assert corner.capacity_bytes == store.stats().allocated_bytes == MIB
    store.delete("corner")
    until(lambda: store.stats().allocated_bytes == 0)


def test_aliases_of_both_kinds_survive_compact():
    with ServerProcess(capacity="64MiB") as server, tensord.connect(server.address) as store:
        for i in range(8):
            store.create(f"filler/{i}", 1900 * KIB, "uint8")
            store.feed(f"x/{i}", GRID + i)[::-1, 1].save(f"column/{i}")
            store.feed(f"s/{i}", ["a", f"é{i}", "c"])[1:].save(f"tail/{i}")
        store.delete_all("filler")
        assert store.compact().moved_bytes > 0
        for i in range(8):
            assert_same(store.fetch(f"column/{i}"), GRID[::-1, 1] + i)
            assert store.fetch(f"tail/{i}").tolist() == [f"é{i}", "c"]
            assert store[f"column/{i}"].fill(-1).is_shared_with(f"x/{i}")
            assert store.fetch(f"x/{i}")[:, 1].tolist() == [-1] * 6


def test_a_saved_part_of_a_temporary_keeps_only_that_part(store):
    assert (store.feed("x", GRID) + 1)[2].save("y").capacity_bytes == 16


def test_resize_without_a_holder_sets_the_shape_alone(store):
    x = store.declare("x", (-1, 4), "float32")
    with pytest.raises(tensord.InvalidArgument, match="resize"):
        x.allocate()
    assert (x.resize((3, 4)).shape, x.initialized, x.nbytes) == ((3, 4), False, 0)
    for use in (x.fetch, x.sum().fetch, lambda: x.fill(1), lambda: x.chunk(2, into="p")):
        with pytest.raises(tensord.NotAllocated):
            use()
    assert_same(x.allocate().fetch(), np.zeros((3, 4), np.float32))
    revision = x.fill(1).revision
    assert (x.allocate().revision, x.fetch().sum()) == (revision, 12)


def test_resize_keeps_the_holder_while_it_has_room(store):
    x = store.feed("x", GRID, lod=[[0, 6]], layout="NHWC")
    alias = x.save("alias")
    assert x.resize((6, 2)).lod == [[0, 6]]
    assert_same(x.resize((2, 3)).fetch(), GRID.reshape(-1)[:6].reshape(2, 3))
    assert (x.is_shared_with(alias), x.capacity_bytes, x.lod) == (True, GRID.nbytes, [])
    assert_same(x.resize(30).fetch(), np.int32([*range(6), *[0] * 24]))
    assert (x.is_shared_with(alias), x.layout) == (False, "NHWC")
    assert_same(alias.fetch(), GRID)


def test_resize_of_a_view_counts_from_its_offset(store):
    x = store.feed("x", GRID)
    row = x[4].save("row")
    assert (row.resize(8).fetch().tolist(), row.is_shared_with(x)) == ([*range(16, 24)], True)
    assert (row.resize(9).fetch().tolist(), row.is_shared_with(x)) == ([*range(16, 24), 0], False)
    with pytest.raises(tensord.InvalidArgument, match="copy"):
        x.T.save("strided").resize(3)


def test_resize_of_strings(store):
    tail = store.feed("x", ["a", "bé", "c"])[1:].save("tail")
    assert tail.resize((2, 2)).fetch().tolist() == [["bé", "c"], ["", ""]]
    assert store["x"].resize(1).fetch().tolist() == ["a"]


def test_share_data_with_takes_all_but_the_lod(store):
    source = store.feed("source", GRID, lod=[[0, 2, 6]], layout="NHWC")
    x = store.feed("x", ["text"])
    assert not x.is_shared_with(source)
    x.share_data_with(source)
    assert isinstance(x, tensord.DenseTensor)
    assert (x.shape, x.dtype, x.layout, x.lod) == ((6, 4), np.int32, "NHWC", [])
    x[0, 0] = 99
    assert source.fetch()[0, 0] == 99
    blank = store.declare("blank", 2, "int8")
    assert not blank.is_shared_with(blank)
    with pytest.raises(tensord.NotAllocated):
        x.share_data_with(blank)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64", "bfloat16", "complex128"])
def test_view_reads_the_same_bytes(store, dtype):
    x = store.feed("x", GRID)
    view = x[::2].save("rows").view(dtype, into="view")
    assert_same(view.fetch(), GRID[::2].view(dtype))
    view.fill(0)
    assert x.fetch().any(1).tolist() == [False, True] * 3


@pytest.mark.parametrize(
    ("method", "how", "axis", "cuts"),
    [
        ("split", 4, 0, [4]),
        ("split", np.array(4), 0, [4]),
        ("split", 9, 0, []),
        ("split", [1, -1, 0], -1, [1, 4]),
        ("chunk", 4, 0, [2, 4]),
        ("chunk", 3, 1, [2]),
    ],
)
@pytest.mark.parametrize("a", [GRID, GRID.astype(str).astype(object)], ids=["dense", "string"])
def test_split_and_chunk(store, a, method, how, axis, cuts):
    x = store.feed("x", a)
    x.split(1, into="parts")
    parts = getattr(x, method)(how, axis, into="parts")
    assert [info.name for info in store.list("parts")] == [part.name for part in parts]
    for part, expected in zip(parts, np.split(a, cuts, axis), strict=True):
        assert_same(part.fetch(), expected)
        assert part.is_shared_with(x)


def test_clear_drops_the_holder_and_keeps_the_meta(store):
    x = store.feed("x", GRID, lod=[[0, 6]], layout="NHWC")
    alias = x[1].save("alias")
    x.clear()
    assert (x.initialized, x.shape, x.lod, x.layout) == (False, (6, 4), [[0, 6]], "NHWC")
    assert_same(alias.fetch(), GRID[1])
    assert_same(x.allocate().fetch(), np.zeros_like(GRID))


def test_rename_moves_the_binding(store):
    x, taken = store.feed("x", GRID), store.feed("taken", 1)
    holder = x.info.holder_id
    with pytest.raises(tensord.AlreadyExists):
        x.rename("taken")
    assert (x.rename("y").name, x.info.holder_id, list(store)) == ("y", holder, ["taken", "y"])
    x.rename("taken", replace=True)
    assert_same(taken.fetch(), GRID)
    assert list(store) == ["taken"]


def test_lod_and_layout_follow_operations_that_keep_the_rows(store):
    lod = [[0, 1, 3], [0, 2, 2, 6]]
    x = store.feed("x", GRID, layout="NHWC").set_lod(lod)
    for kept in (x, x.copy(), x.astype("int8"), x * 2, x.empty_like()):
        assert (kept.save("y").lod, store["y"].layout) == (lod, "NHWC")
    for dropped in (x[1:], x.T, x.sum(0), x[[0, 1]]):
        assert dropped.save("y").lod == []
    assert (x.set_lod(None).lod, store.create("z", 1, "int8").layout) == ([], "NCHW")
    assert store.create("long", 5000, "int8").set_lod([range(5001)]).lod == [[*range(5001)]]


def test_an_expression_is_lazy_and_is_not_its_value(store):
    offset = np.ones(4, np.int32)
    lazy = store.feed("x", GRID) + offset
    offset[:] = 7
    store.feed("x", -GRID)
    assert_same(np.asarray(lazy), 1 - GRID)
    for misuse in (bool, list, lambda e: 1 in e):
        with pytest.raises(TypeError, match=r"\.fetch\(\)"):
            misuse(lazy)
