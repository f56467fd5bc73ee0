"""Appends to small and large tables, how far a table fills its place, and a filtered search."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

import tensord
from benchmarks.measure import MIB, Row, Sample, take_turns
from benchmarks.servers import tensord_server
from tensord._common.dtypes import Array

COUNT, WIDTH = 1_000_000, 384
SENTENCE = "A sentence of about the length that one embeds, give or take a few words: {}"


def run() -> Iterator[Row]:
    vectors = np.random.default_rng(0).standard_normal((COUNT, WIDTH), np.float32)
    with tensord_server("3GiB") as server, tensord.connect(server.address) as store:
        yield from _search(store, vectors)
        yield from _appends(store, vectors)
    yield _fill(vectors)


def _search(store: tensord.Store, vectors: Array) -> Iterator[Row]:
    years, query = np.random.default_rng(1).integers(2000, 2026, COUNT), vectors[0] + 1
    table, year = store.feed("large/vectors", vectors), store.feed("years", years)
    before = store.stats().allocated_bytes

    def ours() -> Array:
        scores = table @ query / (table.norm(axis=1) * np.linalg.norm(query))
        best: Array = tensord.where(year >= 2013, scores, -np.inf).topk(10).indices.fetch()
        return best

    def theirs() -> Array:
        scores = vectors @ query / (np.linalg.norm(vectors, axis=1) * np.linalg.norm(query))
        scores = np.where(years >= 2013, scores, -np.inf)
        best = np.argpartition(-scores, 10)[:10]
        return best[np.argsort(-scores[best])]

    def ours_by_rows() -> Array:
        rows = table[year >= 2013]
        best: Array = ((rows / rows.norm(axis=1, keepdims=True)) @ query).topk(10).indices.fetch()
        return np.flatnonzero(years >= 2013)[best]

    def theirs_by_rows() -> Array:
        rows = vectors[years >= 2013]
        scores = (rows / np.linalg.norm(rows, axis=1, keepdims=True)) @ query
        best = np.argpartition(-scores, 10)[:10]
        return np.flatnonzero(years >= 2013)[best[np.argsort(-scores[best])]]

    check = partial(np.array_equal, theirs())
    for work, pair in [
        ("filtered cosine top-10 of 1,000,000 × 384, by `where`", (ours, theirs)),
        (
            "the same by a mask, and with rows that are normalized first",
            (ours_by_rows, theirs_by_rows),
        ),
    ]:
        samples = take_turns(dict(zip(("", "NumPy"), pair, strict=True)), rounds=4, check=check)
        yield Row(work, samples[""], samples["NumPy"], 1)
    scratch = Sample("", [(store.stats().peak_allocated_bytes - before) / MIB], "MiB")
    whole = Sample("the table", [vectors.nbytes / MIB], "MiB")
    yield Row("the most scratch of either in the place", scratch, whole, None, 64)


def _appends(store: tensord.Store, vectors: Array) -> Iterator[Row]:
    def start_anew(label: str) -> None:
        if label:  # Its first append gives it its spare slots, as the large table's has.
            store.feed_many({"small/vectors": vectors[:900], "small/text": text[:900]})
            store.append({"small/vectors": vectors[:100], "small/text": text[:100]})

    text = [SENTENCE.format(number) for number in range(COUNT)]
    store.feed("large/text", text)
    for work, key, rows, is_held in [
        ("append 100 × 384 float32 to 1,000,000 rows", "vectors", vectors[:100], False),
        ("the same while a reader holds the table", "vectors", vectors[:100], True),
        ("append 100 strings to 1,000,000", "text", text[:100], False),
        ("the same while a reader holds them", "text", text[:100], True),
    ]:
        held = store.fetch(f"large/{key}") if is_held else None
        samples = take_turns(
            {
                "": partial(store.append, {f"large/{key}": rows}),
                "to 1,000": partial(store.append, {f"small/{key}": rows}),
            },
            rounds=41,
            repeats=5,
            between=start_anew,
        )
        del held
        yield Row(work, samples[""], samples["to 1,000"], 1 / 1.5)


def _fill(vectors: Array) -> Row:
    with tensord_server("300MiB") as server, tensord.connect(server.address) as store:
        table = store.feed("vectors", vectors[:100_000])
        store.feed("after", [1])
        with suppress(tensord.OutOfMemory):
            while True:
                table.append(vectors[len(table) :][:100])
        if not np.array_equal(table.fetch(), vectors[: len(table)]):
            raise RuntimeError("the table differs from its rows")
        left = Sample("", [100 - 100 * table.nbytes / store.stats().capacity_bytes], "%")
    work = "what is left of a 300 MiB place when an append is refused"
    return Row(work, left, Sample("limit", [10], "%"), 1)
