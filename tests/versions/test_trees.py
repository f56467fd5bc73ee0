"""Nested state comes back with equal types."""

from collections import OrderedDict

import numpy as np
import pytest

import tensord
from harness import assert_same

TREE = {
    "state": {0: {"step": np.float32(3), "avg": np.arange(6.0).reshape(2, 3)}, "0": np.ones(1)},
    "groups": [{"lr": 1e-3, "betas": (0.9, 0.99), "fused": None, "on": True, "ids": [0, 2**70]}],
    "odd/key%\n": OrderedDict(z=np.array(1), a=b"\xff\0", **{"": np.array(["é"], object)}),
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
        ({"a": {1.5: 0}}, r"tree\['a'\] has the key 1.5"),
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
