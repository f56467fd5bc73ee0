"""A draft that fails ends soon, with its cause. The old version stands, and no memory stays."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, random_bytes, until
from tensord import Conflict, InvalidArgument, limits
from tensord._common import chunks
from tensord_server import Server
from tensord_server.sets.drafts.draft import Writer

GRID = np.arange(24).reshape(4, 6)


@pytest.fixture(autouse=True)
def _old_version_stands(store):
    revision, before = store.publish("set", {"old": 1}), store.stats().allocated_bytes
    yield
    found = store.fetch_all("set")
    assert (found.revision, dict(found)) == (revision, {"old": 1})
    until(lambda: not store.drafts() and store.stats().allocated_bytes == before)


def box(rows, columns, dtype=int, shape=GRID.shape):
    value = GRID[slice(*rows), slice(*columns)].astype(dtype)
    return lambda draft: draft.put("w", value, offset=(rows[0], columns[0]), shape=shape)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (box((2, 4), (0, 5)), r"'w' has a gap.*\[2:4, 5:6\]"),
        (lambda draft: None, r"'w' has a gap.*\[2:4, 0:6\]"),
        (
            box((1, 4), (0, 6)),
            r"'w' has an overlap.*\[0:2, 0:6\] of rank 0.*\[1:4, 0:6\] of rank 1",
        ),
        (box((1, 3), (0, 6)), "'w' has an overlap"),  # As many elements as the tensor has.
        (box((2, 4), (0, 6), "float32"), r"(?=.*\[2:4, 0:6\])(?=.*'w')(?=.*float32)(?=.*int64)"),
        (box((2, 4), (0, 6), shape=(4, 7)), r"(?=.*'w')(?=.*\(4, 7\))(?=.*\(4, 6\))"),
        (box((2, 4), (0, 6), shape=(3, 6)), r"'w' of rank 1.*\[2:4, 0:6\] does not lie within"),
        (lambda draft: [draft.put("x", 1) for _ in "12"], "rank 1 has put 'x' twice"),
        (lambda draft: draft.put("a//b", 1), "a//b"),
        (lambda draft: draft.put("s", ["a"], offset=[0], shape=[2]), "only be put whole"),
    ],
)
def test_bad_boxes_are_named_to_every_writer(ranks, second, cause):
    for error in ranks(box((0, 2), (0, 6)), second):
        with pytest.raises(InvalidArgument, match=cause):
            raise error


def test_a_writer_that_raises_is_named_with_its_error(ranks):
    first, second = ranks(box((0, 4), (0, 6)), lambda draft: 1 / 0)
    assert isinstance(second, ZeroDivisionError)
    assert isinstance(first, Conflict)
    assert "rank 1 is gone, because it raised ZeroDivisionError" in str(first)


def test_a_failed_put_cannot_be_passed_over(store):
    draft = store.draft("set").begin()
    with pytest.raises(InvalidArgument, match="'bad'"):
        draft.put("bad", object())
    with pytest.raises(InvalidArgument, match="'bad'"):
        draft.__exit__(None, None, None)


def test_a_generator_that_fails_publishes_nothing(store):
    with pytest.raises(ZeroDivisionError):
        store.publish("set", ((f"w{n}", random_bytes(MIB // n)) for n in (2, 1, 0)))


def test_a_rank_that_never_comes(store):
    busy = store.draft("set", tag="t", writers=4, rank=2).begin()
    with pytest.raises(tensord.Timeout, match="ranks 1, 3 never came, and rank 2 had not finished"):
        store.draft("set", tag="t", writers=4, timeout=0.3).finish()
    with pytest.raises(tensord.Timeout, match="never came"):
        busy.put("late", 1)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({}, Conflict, "rank 0 has come twice"),
        ({"rank": 1, "writers": 3}, InvalidArgument, "disagree on writers: rank 1 has 3"),
        ({"rank": 1, "keep": 2}, InvalidArgument, "disagree on keep"),
        ({"rank": 1, "dtype": "float16"}, InvalidArgument, "disagree on dtype"),
        ({"rank": 2}, InvalidArgument, "writers=2 and rank=2"),
        ({"rank": 1, "if_revision": 1}, Conflict, "if_revision"),
    ],
)
def test_a_writer_that_does_not_fit_ends_the_draft(store, options, kind, cause):
    first = store.draft("set", tag="t", writers=2, timeout=20).begin()
    first.put("w", random_bytes(MIB))
    for call in (store.draft("set", **{"tag": "t", "writers": 2} | options).begin, first.finish):
        with pytest.raises(kind, match=cause):
            call()
    store.draft("set", tag="t", writers=2).begin().abort()  # The tag is free again.


@pytest.mark.parametrize("transport", ["local"])
@pytest.mark.parametrize(
    "options",
    [
        {"writers": 0},
        {"writers": limits.MAX_WRITERS + 1},
        {"rank": 1},
        {"rank": -1},
        {"tag": "é" * 129},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"keep": 0},
        {"keep": limits.MAX_KEEP + 1},
        {"dtype": "int8"},
        {"place": "gpu:3"},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_the_start(store, options):
    with pytest.raises(InvalidArgument):
        store.draft("set", **options).begin()


def test_a_dropped_draft_and_a_closed_client_end_theirs(store, server, transport):
    store.draft("set").put("w", random_bytes(MIB))
    gc.collect()
    until(lambda: not store.drafts())
    with tensord.connect(server.address, transport=transport) as other:
        (kept := other.draft("set")).put("w", random_bytes(MIB))
    until(lambda: not store.drafts())
    assert kept.revision is None


def test_a_place_that_fills_midway(store, ranks):
    def huge(draft):
        draft.put("fits", random_bytes(MIB))
        for key in "ab":
            draft.put(key, np.zeros(1, "uint8"), offset=[0], shape=[300 * MIB])

    for error in ranks(huge, lambda draft: None):
        assert isinstance(error, tensord.OutOfMemory)
        assert "601.0 MiB so far must fit" in str(error)


WRITER = """
import os, threading
address, transport, rank, stage = sys.argv[1:]
store = tensord.connect(address, transport=transport)
def at(here):
    if here == stage:
        print("ready", flush=True)
        threading.Event().wait()
with store.draft("set", tag="t", writers=2, rank=int(rank)) as draft:
    at("begun")
    draft.empty("mine", 1 << 20, "uint8")[:] = 1
    draft.put("w", np.ones((1, 1 << 20)), offset=(int(rank), 0), shape=(2, 1 << 20))
    at("put")
    print("ready", flush=True)
"""


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("stage", ["begun", "put", "waiting"])
def test_a_writer_that_is_killed_is_named(store, spawn, transport, victim, stage):
    other = store.draft("set", tag="t", writers=2, rank=1 - victim).begin()
    other.put("w", np.ones((1, MIB)), offset=(1 - victim, 0), shape=(2, MIB))
    process = spawn(WRITER, store.address, transport, victim, stage)
    with ThreadPoolExecutor() as threads:
        waiting = None if stage == "waiting" else threads.submit(other.finish)
        until(lambda: store.drafts()[0].finished == 1)
        process.kill()
        until(lambda: not store.drafts())
        with pytest.raises(Conflict, match=f"rank {victim} is gone"):
            waiting.result() if waiting else other.finish()


STALLING = """
import threading
from tensord._common import chunks, frames
from tensord._transport import local
address, transport, rank = sys.argv[1:]
store = tensord.connect(address, transport=transport)
draft = store.draft("set", tag="t", writers=2, rank=int(rank)).begin()
def pause():
    print("ready", flush=True)
    input()
def copy_all(pairs, real=local.copy_all):
    pause()
    real(pairs)
def pieces(array, real=chunks.pieces):
    for number, piece in enumerate(real(array)):
        if number == 1:
            pause()
        yield piece
local.copy_all, chunks.pieces, frames.pieces = copy_all, pieces, pieces
try:
    draft.put("w", np.full(16 << 20, 9, "uint8"))
    draft.finish()
except tensord.Conflict as error:
    print(error)
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_a_writer_that_is_killed_within_a_put(store, spawn, transport, victim):
    other = store.draft("set", tag="t", writers=2, rank=1 - victim).begin()
    process = spawn(STALLING, store.address, transport, victim)
    until(lambda: store.drafts()[0].nbytes)
    process.kill()
    with pytest.raises(Conflict, match=f"rank {victim} is gone"):
        other.finish()


@pytest.mark.parametrize("transport", ["grpc"])
def test_a_stream_that_ends_early_names_its_writer_to_the_others(store, monkeypatch):
    """The server's gRPC may report a killed writer's stream as one that has simply ended."""
    other = store.draft("set", tag="t", writers=2).begin()
    monkeypatch.setattr(chunks, "pieces", lambda array, real=chunks.pieces: [next(real(array))])
    with pytest.raises(InvalidArgument, match="the stream ended after"):
        store.draft("set", tag="t", writers=2, rank=1).put("w", np.ones(16 * MIB, "uint8"))
    with pytest.raises(Conflict, match="rank 1 is gone, because its upload broke off"):
        other.finish()


def test_memory_stays_a_live_writers_until_its_put_is_over(store, spawn, transport):
    other = store.draft("set", tag="t", writers=2).begin()
    process = spawn(STALLING, store.address, transport, 1)
    until(lambda: store.drafts()[0].nbytes)
    other.abort()
    store.feed("next", value := random_bytes(16 * MIB))
    assert "rank 0 is gone" in process.communicate("\n")[0]
    assert_same(store.fetch("next"), value)
    store.delete("next")


@pytest.mark.parametrize("transport", ["grpc"])
def test_a_lease_outlasts_a_fork(spawn):
    script = """
        import os, time
        store = tensord.connect(sys.argv[1], transport="grpc")
        with store.draft("other") as draft, store.open("set") as version:
            for n in range(3):
                if not (pid := os.fork()):
                    os._exit(0)
                os.waitpid(pid, 0)
                draft.put(f"w{n}", version.fetch("old"))
        with store.draft("set"):
            if not os.fork():
                os._exit(0)
            print("ready", flush=True)
            input()
    """
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        store.publish("set", {"old": 1})
        process = spawn(script, server.address, env=os.environ)
        ((lease, _),) = server._store.leases.with_subjects(Writer)
        until(lambda: not lease.seconds)  # It has a timer until its call is parked again.
        process.kill()
        until(lambda: not store.drafts())
        assert (store.delete_all("other"), dict(store.fetch_all("set"))) == (3, {"old": 1})


def test_a_stopping_server_ends_those_that_wait(transport):
    with (
        ServerProcess() as server,
        tensord.connect(server.address, transport=transport) as client,
        ThreadPoolExecutor() as threads,
    ):
        waiting = threads.submit(client.draft("set", tag="t", writers=2).finish)
        until(lambda: any(draft.finished for draft in client.drafts()))
        assert server.stop() == 0
        with pytest.raises(tensord.Unavailable):
            waiting.result()
