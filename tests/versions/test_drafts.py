"""Drafts that succeed: boxes, ties, casts, iterables and memory that is filled in place."""

import os

import ml_dtypes
import numpy as np
import pytest

import tensord
from clusters import assert_set
from harness import MIB, assert_same, random_bytes, until
from tensord import Shard

WHOLE = random_bytes(6 * MIB).view(np.int32).reshape(1536, 1024)


def columns(start, stop, key="w"):
    return lambda draft: draft.put(key, WHOLE[:, start:stop], offset=(0, start), shape=WHOLE.shape)


def test_ranks_build_one_version_from_rows_and_columns(store, ranks):
    def first(draft):
        draft.put("w", WHOLE[:1000], offset=(0, 0), shape=WHOLE.shape)
        draft.put("words", ["a", "é"])
        draft.put("tokens", np.arange(5), lod=[[0, 2, 5]])
        draft.attrs.update(step="3", who="first")

    def second(draft):
        draft.put_all({"w": Shard(WHOLE[1000:, :7], (1000, 0), WHOLE.shape), "scalar": 1.5})
        draft.attrs.update(who="second", loss="0.1")

    def third(draft):
        draft.put("w", WHOLE[1000:, 7:].astype(">i4"), offset=(1000, 7), shape=WHOLE.shape)
        draft.put("w", WHOLE[:0], offset=(9999, 0), shape=WHOLE.shape)

    revisions = ranks(first, second, third)
    found = store.fetch_all("set")
    assert revisions == [found.revision] * 3
    words = np.array(["a", "é"], object)
    assert_set(found, {"w": WHOLE, "words": words, "tokens": np.arange(5), "scalar": 1.5})
    assert found.lod == {"tokens": [[0, 2, 5]]}
    assert found.attrs == {"step": "3", "who": "first", "loss": "0.1"}
    assert store.drafts() == []


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_the_lowest_rank_wins_whichever_comes_first(store, order):
    drafts = [store.draft("set", tag="t", writers=3, rank=r, wait=False) for r in range(3)]
    for rank in order:
        drafts[rank].put("large", WHOLE + rank)
        drafts[rank].put("small", rank)
        drafts[rank].put("words", ["x" * rank])
        drafts[rank].put("w", WHOLE[:, :512] + rank, offset=(0, 0), shape=WHOLE.shape)
        drafts[rank].empty("filled", WHOLE.shape, "int32")[:] = rank
    columns(512, 1024)(drafts[2])
    assert [drafts[rank].finish() for rank in order] == [None, None, store.wait("set")]
    expected = {"large": WHOLE, "small": 0, "words": np.array([""], object), "w": WHOLE}
    assert_set(store.fetch_all("set"), expected | {"filled": np.zeros_like(WHOLE)})
    until(lambda: store.stats().allocated_bytes < 3 * WHOLE.nbytes + MIB)


def test_nothing_shows_before_the_commit_but_the_draft_itself(store):
    old = store.publish("set", {"old": 1})
    with store.draft("set", tag="step-1") as draft:
        draft.put("w", WHOLE)
        assert (list(store), store.wait("set")) == (["set/old"], old)
        (info,) = store.drafts()
        assert (info.prefix, info.tag, info.tensors) == ("set", "step-1", 1)
        assert info.nbytes == store.stats().draft_bytes == WHOLE.nbytes
        store.compact()
    assert_set(store.fetch_all("set"), {"w": WHOLE})
    assert store.stats().draft_bytes == 0


def test_a_generator_may_reuse_one_buffer(store):
    def pairs(buffer, values):
        for number, value in enumerate(values):
            buffer[:] = value
            yield f"w{number}", buffer

    for size in (4, MIB):
        store.publish("set", pairs(np.empty(size, "uint8"), [7, 8, 7]))
        found = store.fetch_all("set")
        assert_set(found, {f"w{n}": np.full(size, v, "uint8") for n, v in enumerate([7, 8, 7])})
        assert not store["set/w0"].is_shared_with(store["set/w2"])


@pytest.mark.parametrize("form", [dict, list, iter])
def test_a_cast_keeps_ties_and_leaves_integers(store, form):
    weight = np.linspace(-2, 2, 100_000, dtype="float32")
    pairs = [("in", weight), ("ids", np.arange(3)), ("out", weight), ("equal", weight.copy())]
    store.publish("set", form(pairs), dtype="bfloat16")
    half = weight.astype(ml_dtypes.bfloat16)
    assert_set(store.fetch_all("set"), {"in": half, "out": half, "equal": half, "ids": [0, 1, 2]})
    assert store["set/in"].is_shared_with(store["set/out"])
    assert not store["set/in"].is_shared_with(store["set/equal"])


def test_boxes_are_tied_only_if_every_rank_ties_them(store, ranks):
    def writer(start, stop, *, loose):
        box = Shard(WHOLE[:, start:stop], (0, start), WHOLE.shape)
        other = Shard(box.value.copy(), box.offset, box.shape) if loose else box
        return lambda draft: draft.put_all({"a": box, "b": box, "c": other})

    ranks(writer(0, 100, loose=False), writer(100, 1024, loose=True))
    assert_set(store.fetch_all("set"), dict.fromkeys("abc", WHOLE))
    assert [store["set/a"].is_shared_with(store[f"set/{key}"]) for key in "bc"] == [True, False]


@pytest.mark.parametrize("transport", ["local"])
def test_a_higher_ranks_mapping_never_reaches_what_a_lower_one_puts(store):
    drafts = [store.draft("set", tag="t", writers=3, rank=r, wait=False) for r in range(3)]
    out = drafts[2].empty("w", WHOLE.shape, "int32")
    drafts[1].put_all(dict.fromkeys("vw", Shard(WHOLE + 1, (0, 0), WHOLE.shape)))
    drafts[0].put("w", WHOLE)
    out[:] = 2
    for draft in drafts:
        draft.finish()
    assert_set(store.fetch_all("set"), {"v": WHOLE + 1, "w": WHOLE})


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_buffer_that_is_refilled_with_equal_bytes_ties_nothing(store, framework, size):
    buffer = value = np.empty(size, "float32")
    if framework == "torch":  # Torch does not see the writes below.
        value = pytest.importorskip("torch").from_numpy(buffer)

    def refilled(*keys):
        for key in keys:
            buffer[:] = 0
            yield key, value

    with store.draft("set") as draft:
        draft.put_all(refilled("m", "v"))
        for pair in refilled("x", "y"):
            draft.put(*pair)
    store["set/m"].fill(1)
    store["set/x"].fill(2)
    assert [store.fetch(f"set/{key}")[0] for key in "mvxy"] == [1, 0, 2, 0]


def test_a_cast_leaves_scalars_alone(store):
    scalars = {"python": 257.0, "numpy": np.float32(257), "array": np.array(257.0)}
    store.publish("set", scalars | {"w": np.full(1, 257.0)}, dtype="bfloat16")
    assert_set(store.fetch_all("set"), scalars | {"w": np.full(1, 256, ml_dtypes.bfloat16)})


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_tie_gives_no_key_another_ranks_bytes(store, order):
    drafts = [store.draft("set", tag="t", writers=2, rank=r, wait=False) for r in range(2)]
    for rank in order:
        drafts[rank].put_all(dict.fromkeys(["loss", f"loss{rank}"], np.full(3, rank)))
        drafts[rank].put_all(dict.fromkeys(["in", "out"][: rank + 1], WHOLE))
        drafts[rank].finish()
    losses = {"loss": [0] * 3, "loss0": [0] * 3, "loss1": [1] * 3}
    assert_set(store.fetch_all("set"), losses | {"in": WHOLE, "out": WHOLE})
    assert store["set/in"].is_shared_with(store["set/out"])


def test_empty_is_zeros_and_cannot_change_the_version_afterwards(store):
    store.feed("dirt", WHOLE)
    store.delete("dirt")
    with store.draft("set") as draft:
        out, small = draft.empty("out", WHOLE.shape, "int32"), draft.empty("small", 2, "int8")
        assert not out.any()
        assert out.flags.owndata == (store.transport != "local")
        out[:], small[:] = WHOLE, 3
        view = out[:10]
    with pytest.raises(ValueError, match="read-only"):
        out[0] = 0
    view[:] = 0
    assert_set(store.fetch_all("set"), {"out": WHOLE, "small": np.int8([3, 3])})


@pytest.mark.parametrize("transport", ["local"])
def test_a_forked_child_can_neither_fill_a_draft_nor_end_it(store):
    with store.draft("set") as draft:
        out = draft.empty("out", WHOLE.shape, "int32")
        out[:] = WHOLE
        if not (pid := os.fork()):
            out[:] = 0
            draft.abort()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    assert_same(store.fetch("set/out"), WHOLE)


def test_the_options_of_publish_hold_for_a_draft(store):
    old = store.publish("set", {"a": 1}, attrs={"a": "1"})
    with store.draft("set", replace=False, attrs={"b": "2"}, if_revision=old) as draft:
        draft.put("b", 2)
    found = store.fetch_all("set")
    assert (dict(found), found.attrs) == ({"a": 1, "b": 2}, {"a": "1", "b": "2"})
    late = store.draft("set", if_revision=draft.revision).begin()
    store.feed("set/c", 3)
    with pytest.raises(tensord.Conflict, match="if_revision"):
        late.finish()
    store.publish("set", iter([("a", 1)]), ttl=0.05)
    until(lambda: not store.list())


def test_drafts_with_no_tag_or_other_tags_stand_side_by_side(store):
    drafts = [store.draft("set", tag=tag).begin() for tag in (None, None, "a", "b")]
    for number, draft in enumerate(drafts):
        draft.put("n", number)
    for number in (2, 0, 3, 1):
        assert drafts[number].finish() == store.wait("set")
        assert store.fetch("set/n") == number


@pytest.mark.parametrize("transport", ["local", "grpc"])
def test_very_many_keys_take_few_calls_and_several_pages(store):
    values = {f"k{n:05}": np.full(2, n) for n in range(5000)}
    store.publish("set", iter(values.items()))
    targets = {key: np.empty(2, int) for key in values}
    store.fetch_into("set", targets)
    assert_set(targets, values)
