"""The suites that `cpu` passes, on a GPU."""

import pytest
from hypothesis import given, is_hypothesis_test, settings
from hypothesis import strategies as st

from machine import CAPACITY, run_machine
from model import test_like_numpy as like_numpy
from model.test_like_numpy import *  # noqa: F403
from model.test_strings import *  # noqa: F403
from tables.test_appends import test_appends_follow_a_model  # noqa: F401
from tensord_server import Server
from tensord_server.ops import blockwise

# A case costs several times as much on the double, so there are fewer.
for name, test in vars(like_numpy).items():
    if name.startswith("test_") and is_hypothesis_test(test):
        globals()[name] = settings(max_examples=25)(given(st.data())(test.hypothesis.inner_test))
del test

# Strings leave a GPU as a copy.
del test_arrow_on_the_local_lane_is_the_servers_memory  # noqa: F821


def test_blocks_give_what_numpy_does(store, monkeypatch):
    monkeypatch.setattr(blockwise, "block_bytes", lambda _: 48)
    settings(max_examples=8)(given(st.data())(lambda data: like_numpy.check_blocks(store, data)))()


@pytest.mark.parametrize(
    ("place", "transport", "examples"),
    [("gpu:0", "local", 7), ("gpu:0", "grpc", 2), ("gpu_pinned", "local", 2)],
)
def test_the_store_behaves_as_a_dict_of_arrays(double, place, transport, examples):
    with Server({place: CAPACITY, "cpu": "64MiB"}) as server:
        run_machine(server, transport, place, examples)
