"""Nested state comes back with equal types."""

from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import ml_dtypes
import numpy as np
import pytest

import tensord
from harness import assert_same
from tensord._common.dtypes import DTYPES

TREE = {
    "state": {0: {"step": np.float32(3), "avg": np.arange(6.0).reshape(2, 3)}, "0": np.ones(1)},
    "groups": [{"lr": 1e-3, "betas": (0.9, 0.99), "fused": None, "on": True, "ids": [0, 2**70]}],
    "odd/key%\n": OrderedDict(z=np.array(1), a=b"\xff\0", **{"": np.array(["é"], object)}),
    "milestones": Counter(
        [50.0, np.int64(75), np.float32(0.1), None, True, (2, b"x"), np.str_("")]
    ),
    "by rate": {0.5: np.ones(2), (0, "/"): np.array([-8, 7], ml_dtypes.int4)},
    "plain": ["text", float("inf"), -0.0, 1 - 2j, (), {}, [[]], ["dict", []]],
}


def assert_tree(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_tree(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_tree(*pair)
    elif isinstance(expected, np.ndarray):
        assert_same(found, expected)
    else:
        assert repr(found) == repr(expected)


@pytest.mark.parametrize("tree", [TREE, np.arange(3), 7, {}], ids=lambda tree: type(tree).__name__)
def test_a_tree_comes_back(store, tree):
    first = store.publish_tree("tree", tree, keep=2, attrs={"step": "1"})
    assert_tree(store.fetch_tree("tree"), tree)
    store.publish_tree("tree", None)
    assert_tree(store.fetch_tree("tree", revision=first), tree)
    assert store.history("tree")[1].attrs["step"] == "1"


@pytest.mark.parametrize("transport", ["local"])
def test_what_would_need_pickle_is_refused_by_its_path(store):
    loop = []
    loop.append(loop)
    for tree, cause in (
        ({"a": [1, {2}]}, r"tree\['a'\]\[1\] is a set"),
        ({"a": {frozenset(): 0}}, r"tree\['a'\] has the key frozenset"),
        (reduce(lambda branch, _: [branch, branch], range(40), np.ones(1)), "over the limit"),
        (reduce(lambda branch, _: [branch], range(102), 1), "over 100 deep"),
        (loop, "contains itself"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            store.publish_tree("tree", tree)
    for attrs, cause in (({}, "not published as a tree"), ({"tensord.tree": "[1]"}, "malformed")):
        store.publish("tree", {"a": 1}, attrs=attrs)
        with pytest.raises(tensord.InvalidArgument, match=cause):
            store.fetch_tree("tree")


@pytest.mark.parametrize("transport", ["local", "grpc"])
def test_an_optimizer_goes_on_from_its_tree(store):
    torch = pytest.importorskip("torch")

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(200)).square().sum().backward()
        optimizer.step()

    models = [torch.nn.Linear(200, 200) for _ in range(2)]
    first, second = ((model, torch.optim.AdamW(model.parameters())) for model in models)
    step(*first)
    store.publish_tree("run", [part.state_dict() for part in first])
    for part, state in zip(second, store.fetch_tree("run"), strict=True):
        part.load_state_dict(state)
    saved = store.fetch("run/1/state/0/exp_avg", copy=True)
    for _ in range(2):
        step(*first), step(*second)
    assert torch.equal(models[0].weight, models[1].weight)
    assert_same(store.fetch("run/1/state/0/exp_avg"), saved)


def publish_stages(store, *trees):
    def publish(rank):
        store.publish_tree("run", trees[rank], tag="t", writers=len(trees), rank=rank, timeout=30)

    with ThreadPoolExecutor(len(trees)) as threads:
        list(threads.map(publish, reversed(range(len(trees)))))


def test_the_branches_of_all_writers_are_merged(store):
    a, b, c = (np.full(2, n) for n in range(3))
    publish_stages(
        store,
        {"model": {"0": a}, "layers": [a, None], "state": {0: {"m": a}}, "rank": 0, "ids": [0]},
        {"model": {"1": b}, "layers": [None, b], "state": {1: {"m": b}}, "rank": 1, "ids": [1, 2]},
        {"model": {"0": c}, "layers": [None, None, c], "head": c, "note": "last"},
    )
    expected = {"model": {"0": a, "1": b}, "layers": [a, b, c], "state": {0: {"m": a}, 1: {"m": b}}}
    assert_tree(
        store.fetch_tree("run"), expected | {"rank": 0, "ids": [0], "head": c, "note": "last"}
    )


def test_branches_without_tensors_are_merged_too(store):
    publish_stages(
        store,
        {"groups": [{"lr": 1}, None], "plan": None, "steps": [3, None], "betas": (0.9, 0.99)},
        {"groups": [None, {"lr": 2}], "plan": {"lr": 2}, "steps": [None, 4], "betas": (0.5,) * 3},
    )
    expected = {"groups": [{"lr": 1}, {"lr": 2}], "plan": {"lr": 2}, "steps": [3, 4]}
    assert store.fetch_tree("run") == expected | {"betas": (0.9, 0.99)}


def test_trees_that_cannot_be_merged_replace_nothing(store):
    store.publish_tree("run", {"old": 1})
    for trees, cause in (
        (({"w": np.ones(2)}, {"w": {"a": np.ones(2)}}), "cannot be merged"),
        (({0: np.ones(2)}, {"0": np.zeros(2)}), "two paths"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            publish_stages(store, *trees)
    assert store.fetch_tree("run") == {"old": 1}


@pytest.mark.parametrize("dtype", [d.name for d in DTYPES if d.kind == "p" and not d.numpy.names])
def test_narrow_dtypes_are_stored_and_moved(store, dtype):
    value = (np.arange(100_000) % 2).astype(getattr(ml_dtypes, dtype))
    store.publish_tree("run", {"q": value}, dtype="bfloat16")
    assert_same(store.fetch_tree("run")["q"], value)
    assert_same(store["run/q"][1:4].fetch(), value[1:4])
    with pytest.raises(tensord.InvalidArgument, match="has no arithmetic"):
        store["run/q"].sum().fetch()
