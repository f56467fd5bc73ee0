"""Drafts and history on the GPU places."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusters import assert_set, stepped, weights
from harness import assert_same
from tensord_server.tensors.deltas import patch_all
from versions.boxes import check_boxes


@pytest.mark.parametrize(
    ("place", "transport"), [("gpu:0", "local"), ("gpu:0", "grpc"), ("gpu_pinned", "local")]
)
@settings(max_examples=25)
@given(st.data())
def test_any_boxes_in_give_any_boxes_out(store, place, data):
    check_boxes(store, data, place)
    assert store["set/w"].place == place


def test_history_stays_on_the_gpu(store):
    first = store.publish("set", iter(weights(0).items()), "gpu:0", keep=3)
    with store.draft("set", replace=False) as draft:
        draft.empty("w0", 1 << 20, "uint8")[:] = 1
    store["set/w1"].fill(0)
    assert_same(store.fetch("set/w0"), np.ones(1 << 20, "uint8"))
    assert store.stats().history_bytes == 2 << 20
    store.rollback("set", first)
    assert_set(store.fetch_all("set"), weights(0))
    assert {info.place for info in store.list()} == {"gpu:0"}


@pytest.mark.parametrize("transport", ["grpc"])
def test_deltas_are_made_and_applied_on_the_gpu(store, server):
    store.publish("set", given := weights(0, 2, 3 << 20), "gpu:0", keep=2)
    old = store.fetch_all("set")
    store.publish("set", new := stepped(given))
    assert_set(store.fetch_all("set", since=old), new)
    assert store.stats("cpu").heap_bytes > 0

    catalog = server._store.catalog
    (base,) = catalog.older("set")
    store.create("patched", 3 << 20, "uint8", "gpu:0")
    pair = base.members.get("set/w0").tensor, catalog.get("patched").tensor
    assert patch_all({"w0": (*pair, b"".join(base.deltas_to.get("w0")))}) == set()
    assert_same(store.fetch("patched"), new["w0"])
