"""No version mixes two steps or two attempts, and what a draft holds is counted."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, finish, until
from tensord import Conflict, InvalidArgument, OutOfMemory
from tensord_server import Server


def write(store, rank, value, **options):
    with store.draft("set", tag="t", writers=2, rank=rank, timeout=60, **options) as draft:
        draft.put("w", np.full(1, value), offset=(rank,), shape=(2,))
    return draft.revision


def fail(store, rank=0):
    with pytest.raises(ZeroDivisionError), store.draft("set", tag="t", writers=2, rank=rank):
        raise ZeroDivisionError


@pytest.fixture(autouse=True)
def _earlier_failures_are_over(store):
    store.publish("set", {"old": 0})


def test_several_writers_need_a_tag(store):
    with pytest.raises(InvalidArgument, match="needs a tag"):
        store.draft("set", writers=2).begin()


def test_a_late_rank_is_told_and_the_next_step_is_whole(store):
    fail(store)
    write(store, 0, 2, wait=False)
    with pytest.raises(Conflict, match=r"rank 1 has come too late.*rank 0 is gone"):
        write(store, 1, 1)
    write(store, 1, 2)
    assert store.fetch("set/w").tolist() == [2, 2]


def test_a_rank_that_connects_late_is_told_too(store, transport):
    fail(store)
    with (
        tensord.connect(store.address, transport=transport) as late,
        pytest.raises(Conflict, match="rank 0 is gone"),
    ):
        write(late, 1, 1)


def test_a_refused_rank_is_named_to_a_late_one(store):
    with pytest.raises(Conflict, match="if_revision"):
        write(store, 0, 1, if_revision=1)
    with pytest.raises(Conflict, match="rank 0 could not join"):
        write(store, 1, 1)


@pytest.mark.parametrize("first", [0, 1])
def test_a_job_that_restarts_in_its_process_is_not_failed(store, transport, first):
    fail(store)
    with tensord.connect(store.address, transport=transport) as again:
        write(again, first, 3, wait=False)
        write(again, 1 - first, 3)
    assert store.fetch("set/w").tolist() == [3, 3]


LEAVING = """
address, transport, rank, value, end = sys.argv[1:]
store = tensord.connect(address, transport=transport)
with store.draft("set", tag="t", writers=2, rank=int(rank), wait=False) as draft:
    draft.put("w", np.full(1, int(value)), offset=(int(rank),), shape=(2,))
print("ready", flush=True)
exec(end)
"""


@pytest.mark.parametrize("end", ["input()", "1 / 0", "with store: 1 / 0"])
def test_a_writer_that_has_left_and_dies_takes_its_part_along(store, spawn, transport, end):
    process = spawn(LEAVING, store.address, transport, 0, 1, end)
    if end == "input()":
        process.kill()
    assert process.wait(60)
    until(lambda: not store.drafts())
    ended = time.monotonic()
    until(lambda: time.monotonic() > ended + 0.02)  # The system counts a process's age in ticks.
    restarted = spawn(LEAVING, store.address, transport, 1, 2, "pass")
    write(store, 0, 2)
    finish(restarted)
    assert store.fetch("set/w").tolist() == [2, 2]


@pytest.mark.parametrize("end", ["pass", "store.close(); import os; os._exit(0)"])
def test_a_clean_end_waits_for_the_commit(store, spawn, transport, end):
    process = spawn(LEAVING, store.address, transport, 0, 1, end, env=None)
    write(store, 1, 1)
    finish(process)
    assert store.fetch("set/w").tolist() == [1, 1]


def test_many_waiting_writers_commit(store):
    def put(rank):
        with store.draft("set", tag="many", writers=100, rank=rank) as draft:
            draft.put("w", np.full(1, rank), offset=(rank,), shape=(100,))
        return draft.revision

    with ThreadPoolExecutor(100) as threads:
        assert len(set(threads.map(put, range(100)))) == 1
    assert store.fetch("set/w").tolist() == list(range(100))


@pytest.mark.parametrize("transport", ["local"])
@pytest.mark.parametrize(
    ("attrs", "members", "cause"),
    [
        ({"a": "x" * 600 * KIB}, {}, "quota"),
        ({}, {f"k{n}": np.zeros(0) for n in range(300)}, "max-tensors"),
        ({}, {f"{n}{'/x' * 300}": np.zeros(0) for n in range(4)}, "quota"),
        (
            {},
            [("w", tensord.Shard(np.zeros(1, "u1"), (n,), (3400,))) for n in range(3400)],
            "quota",
        ),
    ],
)
def test_what_open_drafts_hold_is_counted(attrs, members, cause):
    with Server({"cpu": "16MiB"}, max_tensors=1000) as server:
        store = tensord.connect(server.address)
        store.set_space("team", quota=2 * MIB)
        drafts = [store.draft("team/m", tag=str(n), writers=2, attrs=attrs) for n in range(4)]
        for draft in drafts[:3]:
            draft.put_all(members)
        with pytest.raises(OutOfMemory, match=cause):
            drafts[3].put_all(members)
        for draft in drafts:
            draft.abort()
        assert (store.spaces()[0].charged_bytes, store.stats().heap_bytes) == (0, 0)
        store.close()
