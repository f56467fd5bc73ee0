"""Each guard against a race: one call is stopped at it, another runs, and the first goes on.

Every test here fails when its guard is removed.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, until
from tensord_server import Server
from tensord_server.calls import feeds, reads
from tensord_server.catalog import Merge, Version
from tensord_server.memory.holders import Ledger
from tensord_server.memory.pool import Scope
from tensord_server.ops.program import Evaluation
from tensord_server.sets import building
from tensord_server.store.store import Store


@pytest.fixture
def server():
    with Server({"cpu": "32MiB"}, max_tensors=600) as embedded:
        yield embedded


@pytest.fixture
def store(server):
    with tensord.connect(server.address, timeout=20) as client:
        yield client


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs `other` to its end the first time that the server returns from `owner.name`."""

    def arrange(owner, name, other):
        real, pending = getattr(owner, name), [other]

        def stopped(*arguments, **options):
            result = real(*arguments, **options)
            if pending:
                pending.pop()()
            return result

        monkeypatch.setattr(owner, name, stopped)

    return arrange


def test_a_write_goes_to_the_tensor_that_its_name_has_by_then(store, meanwhile):
    x = store.feed("x", [1, 1])
    x.save("alias")
    meanwhile(Scope, "copy_if_pinned", lambda: store.feed("x", [5, 5]))
    x.scatter_add([0], 1)
    assert (store.fetch("x").tolist(), store.fetch("alias").tolist()) == ([6, 5], [1, 1])


def test_a_conditional_write_sees_a_feed_during_its_work(store, meanwhile):
    x = store.feed("x", [1, 1])
    meanwhile(Scope, "copy_if_pinned", lambda: store.feed("x", [5, 5]))
    with pytest.raises(tensord.Conflict):
        x.fill(0, if_revision=x.revision)
    assert store.fetch("x").tolist() == [5, 5]


def test_an_edit_does_not_bring_back_what_a_feed_has_replaced(store, meanwhile):
    x = store.feed("x", [1, 1])
    meanwhile(Store, "claim_names", lambda: store.feed("x", [5, 5]))
    assert x.resize(3).fetch().tolist() == [5, 5, 0]


def test_an_edit_does_not_bring_back_a_deleted_name(store, meanwhile):
    x = store.feed("x", [1, 1])
    meanwhile(Store, "claim_names", lambda: store.delete("x"))
    with pytest.raises(tensord.NotFound):
        x.set_lod([[0, 2]])


@pytest.mark.parametrize(
    ("stop", "change"),
    [
        ((feeds, "receive"), lambda store: store.feed("p/x", [1], if_revision=0)),
        ((building, "receive"), lambda store: store.publish("p", {"x": [1]}, if_revision=0)),
        ((Evaluation, "run"), lambda store: (store["y"] + 1).save("p/x", if_revision=0)),
        ((feeds, "zeros"), lambda store: store.create("p/x", 1, "int64")),
    ],
    ids=["feed", "publish", "save", "create"],
)
def test_of_two_that_want_an_absent_name_one_fails(store, meanwhile, stop, change):
    store.feed("y", [0])
    meanwhile(*stop, lambda: store.feed("p/x", [5]))
    with pytest.raises((tensord.Conflict, tensord.AlreadyExists)):
        change(store)
    assert store.fetch("p/x").tolist() == [5]


@pytest.mark.parametrize(
    ("stop", "change"),
    [
        ((feeds, "receive"), lambda store: store.feed("p/x", [1])),
        ((building, "receive"), lambda store: store.publish("p", {"x": [1]})),
        ((Version, "declared"), lambda store: store.publish("p", {"x": [1]})),
    ],
)
def test_a_declaration_made_during_an_upload_holds(store, meanwhile, stop, change):
    meanwhile(*stop, lambda: store.declare("p/x", 1, "float32"))
    with pytest.raises(tensord.InvalidArgument, match="declared"):
        change(store)


def test_a_publish_drops_a_name_that_came_during_its_upload(store, meanwhile):
    meanwhile(Version, "declared", lambda: store.feed("p/late", 1))
    store.publish("p", {"x": 1})
    assert list(store.fetch_all("p")) == ["x"]


def test_the_limit_on_names_holds_against_names_made_during_an_upload(store, meanwhile):
    meanwhile(feeds, "receive", lambda: store.publish("p", dict.fromkeys(map(str, range(599)), 1)))
    with pytest.raises(tensord.OutOfMemory, match="max-tensors"):
        store.feed("x", 1)


def test_a_merge_keeps_a_change_made_after_it_was_worked_out(store, meanwhile):
    store.publish("p", {"a": 1, "b": 1})
    meanwhile(Merge, "over", lambda: store.feed("p/b", 5))
    store.publish("p", {"a": 2}, replace=False)
    assert store.fetch_all("p") == {"a": 2, "b": 5}


def test_a_split_is_of_the_tensor_that_its_name_has_by_then(store, meanwhile):
    x = store.feed("x", [1, 1])
    meanwhile(Merge, "over", lambda: store.feed("x", [5, 5]))
    assert x.split(1, into="parts")[0].fetch().tolist() == [5]


@pytest.mark.parametrize("change", ["write", "publish"])
def test_a_set_that_is_read_in_slices_is_of_one_moment(store, meanwhile, change):
    keys = [f"{number:03}" for number in range(550)]
    store.publish("p", {key: np.zeros(1) for key in keys})

    def write():
        for key in (keys[0], keys[-1]):
            store[f"p/{key}"].fill(1)

    def publish():
        for _ in range(2):  # The second would take the first set's memory.
            store.publish("p", {key: np.ones(1) for key in keys})

    meanwhile(Scope, "__exit__", {"write": write, "publish": publish}[change])
    found = store.fetch_all("p")
    assert found[keys[0]] == found[keys[-1]] == 0
    assert store.fetch(f"p/{keys[-1]}") == 1
    assert store.stats().blocks == len(keys)


def queued(server):
    return len(server._store.pool.ledger._queue)


def test_a_call_that_waited_for_its_claim_sees_one_moment(server, store, meanwhile):
    a, b = store.feed("a", [1]), store.feed("b", [1])
    with ThreadPoolExecutor(1) as pool:
        sums = []

        def rebind_under_a_waiting_reader():
            sums.append(pool.submit((a + b).fetch))
            until(lambda: queued(server))
            store.feed("b", [100])

        meanwhile(Scope, "copy_if_pinned", rebind_under_a_waiting_reader)
        a.fill(10)  # It comes after the feed, so no moment has this `a` and the old `b`.
        assert sums[0].result().tolist() == [110]


def test_a_write_that_waited_claims_the_holder_that_its_name_has_by_then(server, store, meanwhile):
    """Otherwise nothing would keep a reader of the new holder from seeing half of the write."""
    x, calls = store.feed("x", [1]), []
    with ThreadPoolExecutor(2) as pool:

        def read_during_the_write():
            calls.append(pool.submit((x * 1).fetch))
            until(lambda: calls[1].done() or queued(server))

        def rebind_under_a_waiting_writer():
            calls.append(pool.submit(x.fill, 9))
            until(lambda: queued(server))
            store.feed("x", [5])
            meanwhile(Scope, "copy_if_pinned", read_during_the_write)

        meanwhile(Store, "claim", rebind_under_a_waiting_writer)
        assert (x * 1).fetch().tolist() == [1]
        calls[0].result()
        assert calls[1].result().tolist() == [9]


def test_a_reader_does_not_join_a_write_that_is_half_done(server, store, meanwhile):
    """While it waits for `a`, the name `b` gets a holder that is being written."""
    a, b, ledger = store.feed("a", [1]), store.feed("b", [1]), server._store.pool.ledger
    has_revision = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        sums = []

        def until_the_reader_waits_again_or_is_done():
            has_revision.set()
            new = server._store.catalog.get("b").holder
            until(lambda: sums[0].done() or any(new in claim.shared for claim in ledger._queue))

        def write_the_new_b():
            sums.append(pool.submit((a + b).fetch))
            until(lambda: queued(server))
            store.feed("b", [100])
            meanwhile(Scope, "copy_if_pinned", until_the_reader_waits_again_or_is_done)
            sums.append(pool.submit(b.fill, 200))
            has_revision.wait()

        meanwhile(Scope, "copy_if_pinned", write_the_new_b)
        a.fill(10)
        assert sums[0].result().tolist() == [210]


def test_the_end_of_a_mapping_raises_the_revision_before_it_shows(store, meanwhile):
    store.publish("p", {"w": np.zeros(4)})
    live = store["p/w"].mutable_data()
    old, seen = store.fetch_all("p"), []
    live[:] = 7
    with tensord.connect(store.address, transport="grpc") as other:
        meanwhile(Ledger, "unpin", lambda: seen.append(other.fetch_all("p", since=old)))
        del live
        until(lambda: seen)
    assert seen[0]["w"].tolist() == [7] * 4


def test_a_value_that_changes_during_its_fetch_is_not_served_again(store, meanwhile):
    store.feed(name := "x" * 256, [1])  # Too long for the shared index, so the fetch is a call.
    meanwhile(reads, "fetch", lambda: store.feed(name, [2]))
    assert [store.fetch(name).tolist() for _ in range(2)] == [[1], [2]]


def test_compact_does_not_move_a_block_that_was_pinned_after_its_plan(store, meanwhile):
    from tensord_server.memory.planning import Planner

    store.create("gap", MIB, "uint8")
    store.create("first", MIB, "uint8")
    store.feed("x", np.full(MIB // 2, 7, "u1"))
    store.delete("gap")
    held = []
    meanwhile(Planner, "evacuate", lambda: held.append(store.fetch("x")))
    store.compact()
    assert (held[0] == 7).all()
