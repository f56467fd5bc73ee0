"""Expressions that work row by row run in blocks, and `evaluate` gives several results at once."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord
from harness import MIB, assert_same
from model.test_like_numpy import check_blocks
from tensord_server import Server
from tensord_server.ops import blockwise


def test_blocks_give_what_numpy_does(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 48)
    with Server({"cpu": "8MiB"}) as server, tensord.connect(server.address) as store:
        settings(max_examples=25)(given(st.data())(lambda data: check_blocks(store, data)))()
        store.delete("x")
        assert store.stats().allocated_bytes == 0


def test_a_table_of_most_of_its_place_is_searched():
    rng = np.random.default_rng(0)
    a, year = rng.standard_normal((50_000, 128), np.float32), rng.integers(0, 9, 50_000)
    q, keep = a[7] + 1, np.isin(year, [1, 2, 3, 4, 5, 6, 7]) & ~(year == 3)
    cosines = a @ q / np.linalg.norm(a, axis=1)
    best = np.argsort(-np.where(keep, cosines, -np.inf))[:10]
    with Server({"cpu": "32MiB"}) as server, tensord.connect(server.address) as store:
        table, years = store.feed("t", a, lod=[[0, len(a)]]), store.feed("year", year)
        mask, before = years.isin(set(range(1, 8))) & ~(years == 3), store.stats().allocated_bytes
        unit = table / table.norm(axis=1, keepdims=True)
        for scores in (unit @ q, (table * q).sum(1) / (table**2).sum(1).sqrt()):
            assert_same(tensord.where(mask, scores, -np.inf).topk(10).indices.fetch(), best)
        for rows in (unit[mask], table[mask] / table[mask].norm(axis=1, keepdims=True)):
            assert_same(np.flatnonzero(keep)[(rows @ q).topk(10).indices.fetch()], best)
        assert ((table - 1) ** 2).mean().fetch() == pytest.approx(((a - 1) ** 2).mean(), 1e-5)
        assert store.stats().peak_allocated_bytes < before + 5 * MIB
        store.set_capacity("cpu", "40MiB")  # The scores below would take 95 MiB.
        assert (table @ a[:500].T).topk(1, 0).indices.fetch().tolist() == [list(range(500))]
        assert (table * 2 > 0).astype("int8")[:, :1].save("s").shape == (len(a), 1)
        assert (table.astype("float64") > 0).any(1, keepdims=True).fetch().all()
        for wrong in ((table * 2) @ q[1:], (table * 2 + q[1:]).sum(), (table * 2)[mask[1:]].sum()):
            with pytest.raises(tensord.InvalidArgument, match=r"50000|49999"):
                wrong.fetch()


@pytest.mark.parametrize("evict", [False, True])
def test_a_full_space_is_searched(evict):
    a = np.random.default_rng(0).standard_normal((8192, 256), np.float32)
    with Server({"cpu": "256MiB"}) as server, tensord.connect(server.address) as store:
        table = store.feed("team/table", a)
        store.feed("team/other", np.ones(2 * MIB, np.uint8))
        store.set_space("team", quota=10 * MIB, evict=evict)
        unit = table / table.norm(axis=1, keepdims=True)
        assert (unit @ a[7]).topk(1).indices.fetch() == [7]
        assert (table * 2).max().fetch() == 2 * a.max()
        assert "team/other" in store


def test_a_lod_goes_through_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 16)
    with Server({"cpu": "8MiB"}) as server, tensord.connect(server.address) as store:
        x = store.feed("x", np.arange(20), lod=[[0, 5, 20]], layout="NC")
        y = ((x + 1) * 2).astype("int8").save("y")
        assert (y.lod, y.layout) == ([[0, 5, 20]], "NC")


def test_evaluate(store):
    scores, text = store.feed("s", [0.1, 0.9, 0.5]), store.feed("t", ["a", "b", "c"])
    top = scores.topk(2)
    values, words, whole, mask = store.evaluate(
        top.values, text[top.indices], text, text.isin(["c"])
    )
    assert (values.tolist(), words.tolist(), len(whole)) == ([0.9, 0.5], ["b", "c"], 3)
    assert mask.tolist() == [False, False, True]
    assert store.evaluate(*top, copy=True)[1].flags.writeable
    assert store.evaluate() == ()
    for wrong in (top, [scores], 1, text.isin([1])):
        with pytest.raises(tensord.InvalidArgument):
            store.evaluate(wrong)


def test_asyncio(store):
    async def main():
        async with tensord.aio.connect(store.address) as client:
            x = await client.create("x", 0, "int8")
            assert (await x.append([1, 2]), await client.append({"x": [3]})) == (0, {"x": 2})
            return await client.evaluate(x[x > 1], tensord.where(x > 1, x, 0).sum())

    assert [value.tolist() for value in asyncio.run(main())] == [[2, 3], 5]
