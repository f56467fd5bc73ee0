"""What readers and writers see of each other."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, until

BIG = np.arange(MIB // 4, dtype=np.int32).reshape(256, -1)


@pytest.fixture
def local(server, store):
    with tensord.connect(server.address, transport="local") as client:
        yield client


CHANGES = {
    "assign": lambda s, x, **kw: x.assign(slice(9), -1, **kw),
    "large assign": lambda s, x, **kw: x.assign(..., -BIG, **kw),
    "fill": lambda s, x, **kw: x.fill(5, **kw),
    "scatter_add": lambda s, x, **kw: x.scatter_add([3], 1, **kw),
    "feed": lambda s, x, **kw: s.feed("x", -BIG, **kw),
    "save": lambda s, x, **kw: (x + 1).save("x", **kw),
    "delete": lambda s, x, **kw: s.delete("x", **kw),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fetched_value_never_changes(store, change):
    x = store.feed("x", BIG)
    whole, strided = x.fetch(), x[::-1, ::2].fetch()
    CHANGES[change](store, x)
    store.feed("refill", np.ones_like(BIG))
    store.compact()
    store.close()
    assert_same(whole, BIG)
    assert_same(strided, BIG[::-1, ::2])


@pytest.mark.parametrize("change", CHANGES)
def test_if_revision(store, change):
    x = store.feed("x", BIG)
    stale = x.revision
    current = x[0].save("alias").assign(0, 0).revision  # A write through an alias counts.
    for wrong in (0, stale, current + 1):
        with pytest.raises(tensord.Conflict, match=str(current)):
            CHANGES[change](store, x, if_revision=wrong)
    assert_same(x.fetch(), BIG)
    assert x.revision == current
    CHANGES[change](store, x, if_revision=current)
    assert "x" not in store if change == "delete" else x.refresh().revision > current


def test_if_revision_zero_means_absent(store):
    assert store.feed("x", 1, if_revision=0).save("y", if_revision=0).fetch() == 1
    with pytest.raises(tensord.Conflict, match="absent"):
        store["x"].save("z", if_revision=5)


def test_one_of_many_conditional_writes_wins(store):
    revision = store.feed("x", BIG).revision

    def attempt(value):
        try:
            store["x"].fill(value, if_revision=revision)
        except tensord.Conflict:
            return None
        return value

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(attempt, range(1, 17)))
    assert (store.fetch("x") == winner).all()


@pytest.mark.parametrize("values", [(1, 2), ("a", "bbb")], ids=["dense", "string"])
def test_no_reader_sees_half_a_write(store, values):
    x = store.feed("x", np.full(30_000, values[0]))
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [store["x"].fill(values[i % 2]) for i in range(60)])
        while not writer.done():
            for seen in (x.fetch(), x[::-1].copy().fetch()):
                assert (seen == seen[0]).all()
    writer.result()
    assert x[0].fetch() == values[1]


def test_writes_read_their_operands_first(store):
    x = store.feed("x", np.arange(5))
    x[1:] = x[:-1]
    x[[0, 4]] += 1
    assert x.fetch().tolist() == [1, 0, 1, 2, 4]
    x.scatter_add(x, x)
    assert x.fetch().tolist() == [1, 2, 3, 2, 8]


def test_aliases_see_writes_but_not_feeds(store):
    x = store.feed("x", [1, 2, 3])
    alias = x[1:].save("alias")
    assert x.fill(7).revision == alias.refresh().revision
    store.feed("x", [0, 0, 0])
    assert (alias.fetch().tolist(), x.fetch().tolist()) == ([7, 7], [0, 0, 0])
    assert alias.revision < x.revision


def test_a_write_copies_only_while_a_reader_pins(local):
    x = local.feed("x", BIG)
    alias = x[0].save("alias")
    copied = local.stats().copied_bytes
    x.fetch()  # Its unpin goes ahead of the write.
    x.fill(1)
    assert local.stats().copied_bytes == copied
    pinned = x.fetch()
    x.fill(2).fill(3)
    assert local.stats().copied_bytes == copied + BIG.nbytes
    assert ((pinned == 1).all(), (alias.fetch() == 3).all()) == (True, True)


def test_mutable_data_is_live_while_fetches_stay_isolated(store, local):
    x = store.feed("x", BIG)
    before = x.fetch()
    live = local["x"].T.save("alias").mutable_data()
    live[0, 1] = -5
    during = x.fetch()
    x[2, 0] = -6
    live[0, 1] = -7
    store.compact()
    assert (live[0, 2], during[1, 0], during[2, 0], x[1, 0].fetch()) == (-6, -5, BIG[2, 0], -7)
    assert_same(before, BIG)
    with pytest.raises(tensord.Conflict, match="mutable_data"):
        x.resize(BIG.size + 1)
    revision = x.refresh().revision
    del live
    until(lambda: not any(pin.mutable for pin in store.pins()))
    assert x.refresh().revision > revision
    assert x.resize(BIG.size + 1)[BIG.shape[1]].fetch() == -7


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_mutable_data_gives_a_declared_tensor_zeros(local, shape):
    x = local.declare("x", shape, "bfloat16")
    live = x.mutable_data()
    assert_same(live, np.zeros(shape, "bfloat16"))
    live[...] = 2
    assert_same(x.fetch(), np.full(shape, 2, "bfloat16"))


def test_mutable_data_needs_numbers_and_the_same_host(server, local):
    with pytest.raises(tensord.InvalidArgument, match="string"):
        local.feed("words", ["a"]).mutable_data()
    local.feed("x", 1)
    with (
        tensord.connect(server.address, transport="grpc") as remote,
        pytest.raises(tensord.InvalidArgument, match="host"),
    ):
        remote["x"].mutable_data()


def test_new_memory_never_shows_old_bytes(store):
    makers = [
        lambda: store.create("x", MIB, "uint8"),
        lambda: store.declare("x", MIB, "uint8").allocate(),
        lambda: store.feed("x", np.zeros(3, np.uint8)).resize(60).resize(MIB),
        lambda: store.feed("x", np.ones(MIB, np.uint8)).empty_like(),
        lambda: store.create("x", (MIB // 8, 0), "float64").sum(1),
        lambda: store.create("x", (512, 0), "float32") @ store["x"].T,
        lambda: store.create("x", (512, 0), "float16") @ store["x"].T,
        lambda: store.create("x", MIB // 8, "string").lengths(),
    ]
    for make in makers:
        store.feed("x", np.full(4 * MIB, 255, np.uint8))
        store.delete("x")
        assert not make().fetch().any()
        store.delete("x")
