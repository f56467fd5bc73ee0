"""A queue on one server."""

import asyncio
import gc
import json
import os
import pickle
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, python, random_bytes, run_command, until
from tensord.v1 import queue_service_pb2 as pb
from tensord_server.queues import log
from tensord_server.queues.table import Homes, Queues


def sample(n):
    return {
        "tokens": tensord.ragged([np.arange(n + k) for k in range(n % 3 + 1)]),
        "reward": np.float32(n),
        "hidden": np.full((n % 4, 9000), n, ">f4" if n % 2 else "<f4"),
        "text": ["é" * n, ""],
    }


def counts(queue):
    stats = queue.stats()
    return stats.waiting, stats.taken, stats.set_aside, stats.acknowledged, stats.stale


def waits(server):
    return sum(len(queue._waits) for queue in server._service.queues.all())


@pytest.mark.parametrize("sizes", [[12], [1] * 12, [2, 7, 3]])
def test_items_come_out_as_they_went_in_however_they_are_batched(store, sizes):
    queue, given = store.queue("q"), [sample(n) for n in range(12)]
    queue.put(given[0], id="0", step=0, attrs={"n": "0"})
    for some in (range(1, 6), range(6, 12)):
        labels = {"ids": list(map(str, some)), "attrs": [{"n": str(n)} for n in some]}
        assert queue.put_many([given[n] for n in some], step=some, **labels) == len(some)
    end = 0
    for size in sizes:
        numbers = range(end, end := end + size)
        with queue.take(size) as batch:
            assert (batch.ids, batch.steps) == (list(map(str, numbers)), list(numbers))
            assert batch.attrs == [{"n": str(n)} for n in numbers]
        own = [given[n] for n in numbers]
        assert_same(batch["reward"], np.array(numbers, "f4"))
        assert_same(batch["hidden"], np.concatenate([x["hidden"] for x in own]).astype("f4"))
        assert batch.offsets("hidden") == [0, *np.cumsum([n % 4 for n in numbers])]
        assert batch["text"].tolist() == [text for x in own for text in x["text"]]
        sequences = [x.tolist() for x in tensord.unragged(batch["tokens"], batch.lod["tokens"])]
        assert sequences == [y.tolist() for x in own for y in tensord.unragged(x["tokens"])]
        for found, expected in zip(batch.items(), own, strict=True):
            assert (found["reward"].shape, found["reward"]) == ((), expected["reward"])
            assert np.array_equal(found["hidden"], expected["hidden"])
            assert_same(found["tokens"].values, expected["tokens"].values)
            assert np.array_equal(found["tokens"].lod, expected["tokens"].lod)
    del batch, found
    assert (counts(queue), queue.stats().nbytes) == ((0, 0, 0, 12, 0), 0)
    until(lambda: not store.stats().allocated_bytes)


def test_a_known_id_adds_nothing_and_does_not_wait(store):
    queue, item = store.queue("q", capacity=1), {"x": random_bytes(MIB)}
    assert [queue.put(item, id="a"), queue.put(item, id="a")] == [True, False]
    with queue.take(1):
        assert not queue.put(item, id="a")
    assert queue.put_many([item] * 3, ids=["a", "b", "b"]) == 1
    assert queue.take(1).ids == ["b"]


def test_the_memory_for_ids_is_bounded(store, server, monkeypatch):
    monkeypatch.setattr(log, "WINDOW", 512)
    queue, seen = store.queue("q"), []
    for number in range(40):
        queue.put_many([{"x": 1}] * 100, ids=[f"{number}-{n}" for n in range(100)])
        queue.take(100).ack()
        seen.append((len(server._service.queues.get("q")._log.digests), store.stats().heap_bytes))
    assert max(seen[20:]) <= max(seen[:20])
    assert [queue.put({"x": 1}, id=id) for id in ("35-0", "0-0")] == [False, True]


def test_both_sides_wait_and_a_large_put_goes_in_as_there_is_room(store, server):
    queue = store.queue("q", capacity=10)
    with ThreadPoolExecutor() as threads:
        taking = threads.submit(queue.take, 8)
        until(lambda: waits(server))
        putting = threads.submit(queue.put_many, [{"x": n} for n in range(24)])
        with taking.result() as batch:
            until(lambda: waits(server))
            assert counts(queue) == (2, 8, 0, 0, 0)
        found = batch["x"].tolist()
        for _ in range(2):
            with queue.take(8) as batch:
                found += batch["x"].tolist()
        assert (putting.result(), found) == (24, list(range(24)))


def test_timeouts_say_how_the_queue_stands(store):
    queue = store.queue("q", capacity=3, producer="w1")
    with pytest.raises(tensord.Timeout, match=r"0 waiting.*Nobody has put"):
        queue.take(1, timeout=0)
    queue.put({"x": 1})
    with pytest.raises(tensord.Timeout, match=r"batch of 2, with 1 waiting.*'w1' [\d.]+ s ago"):
        queue.take(2, timeout=0.05)
    with pytest.raises(tensord.Timeout, match=r"still full.*first 2 of these are there"):
        queue.put_many([{"x": 1}] * 5, timeout=0.05)
    assert counts(queue) == (3, 0, 0, 0, 0)


def test_stale_items_are_dropped_and_make_room(store):
    queue = store.queue("q", capacity=4)
    queue.put_many([{"x": n} for n in range(4)], ids=list("abcd"), step=[0, None, 1, 2])
    with pytest.raises(tensord.Timeout):
        queue.take(3, min_step=2, timeout=0)
    assert not queue.put({"x": 0}, id="a")
    queue.put({"x": 4}, step=5, timeout=0)
    with queue.take(3, min_step=-1) as batch:
        assert (batch["x"].tolist(), batch.steps) == ([1, 3, 4], [None, 2, 5])
    assert counts(queue) == (0, 0, 0, 3, 2)


def test_items_come_back_in_their_order_and_are_set_aside_the_fifth_time(store, server, transport):
    queue = store.queue("q")
    queue.put_many([{"x": n} for n in range(3)])
    with pytest.raises(ZeroDivisionError), queue.take(2):
        raise ZeroDivisionError
    (batch := queue.take(2)).release()
    with pytest.raises(tensord.InvalidArgument, match="released"):
        batch.ack()
    queue.take(2)
    gc.collect()
    until(lambda: counts(queue)[0] == 3)
    with tensord.connect(server.address) as other:
        batch = other.queue("q").take(2)
    assert batch["x"].tolist() == [0, 1]
    script = "held = tensord.connect(sys.argv[1], transport=sys.argv[2]).queue('q').take(2)"
    with python(f"{script}; print(flush=True); input()", server.address, transport) as process:
        process.stdout.readline()
        assert counts(queue) == (1, 2, 0, 0, 0)
        process.kill()
    until(lambda: counts(queue) == (1, 0, 2, 0, 0))
    for options, expected in (({}, [2]), ({"aside": True}, [0, 1])):
        with queue.take(len(expected), **options) as batch:
            assert batch["x"].tolist() == expected
    assert counts(queue) == (0, 0, 0, 3, 0)


def test_a_batch_whose_lease_has_ended_cannot_be_acknowledged(store, server):
    (queue := store.queue("q")).put({"x": 1})
    batch = queue.take(1)
    server._store.leases.end(batch._lease.id, "it froze")
    with pytest.raises(tensord.Conflict, match="gone back"):
        batch.ack()
    assert counts(queue) == (1, 0, 0, 0, 0)


def test_bad_input_is_refused_at_once_and_loses_nothing(store):
    store.set_space("team", quota=2 * MIB, evict=True)
    store.set_space("", evict=True)
    queue, good = store.queue("team/q", capacity=4), {"x": np.ones((MIB // 4, 4), "u1")}
    queue.put(good)
    for call, error in (
        (lambda: queue.put({"y": good["x"]}), "under 'x' this item has nothing"),
        (lambda: queue.put({"x": np.ones((1, 4))}), "has float64 rows"),
        (lambda: queue.put({"x": np.ones((1, 5), "u1")}), r"shape \(5,\)"),
        (lambda: queue.put({"x": tensord.ragged([good["x"][:1]])}), "in a LoD"),
        (lambda: queue.put_many([good, {"x": 1}]), "item 1 differs"),
        (lambda: queue.put_many([good], ids=["a", "b"]), "one entry for each"),
        (lambda: queue.put_many(good), "a list of items"),
        (lambda: queue.put({}), "at least one key"),
        (lambda: queue.put({"a//b": 1}), "not a name"),
        (lambda: queue.put(good, id=""), "no id"),
        (lambda: queue.put(good, step=-1), "whole number"),
        (lambda: queue.put(good, attrs={"a": 1}), "strings to strings"),
        (lambda: queue.put(good, attrs={"a": "x" * 5000}), "limit of 4096"),
        (lambda: queue.take(5), "capacity of 4"),
        (lambda: queue.take(0), "1 to the limit"),
        (lambda: queue.take(1, timeout=-1), "timeout"),
        (lambda: store.queue("team/q", capacity=0), "capacity must"),
        (lambda: store.queue("a/+/b"), "segment"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=error):
            call()
    with pytest.raises(tensord.OutOfMemory, match="quota"):
        queue.put_many([good, good])
    with pytest.raises(tensord.OutOfMemory):
        store.create("all", 63 * MIB + 1, "uint8")
    (name,) = store
    for call in (
        lambda: store.delete_all("queues+"),
        lambda: store.delete(name),
        lambda: store.feed(name, 1),
        lambda: store.feed_many({name: 1, "a": 1}),
        lambda: store.touch("queues+", ttl=1),
        lambda: store[name].__setitem__(0, 0),
    ):
        with pytest.raises(tensord.Conflict, match="queue"):
            call()
    assert counts(queue) == (1, 0, 0, 0, 0)
    assert_same(queue.take(1)["x"], good["x"])


@pytest.mark.parametrize(
    "change",
    [{"lengths": [2]}, {"ids": ["a", "b"]}, {"steps": [-2]}, {"attrs": ["[1]"]}, {"ids": ["\0"]}],
)
def test_labels_that_do_not_fit_their_tensors_are_refused(store, change):
    queue, labels = store.queue("q"), {"ids": ["a"], "steps": [0], "attrs": [""], "lengths": [1]}
    members = [{"key": "x", "value": {"dtype": "DTYPE_UINT8", "shape": [1], "data": b"1"}}]
    with pytest.raises(tensord.InvalidArgument):
        store._link.call(
            "PutItems", pb.PutItemsRequest(name="q", labels=labels | change, members=members)
        )
    store._link.call("PutItems", pb.PutItemsRequest(name="q", labels=labels, members=members))
    assert counts(queue) == (1, 0, 0, 0, 0)


def test_a_delete_ends_the_waits_and_frees_all(store, server):
    queue = pickle.loads(pickle.dumps(store.queue("q", capacity=2)))
    queue.put({"x": random_bytes(MIB)})
    with ThreadPoolExecutor() as threads:
        taking = threads.submit(queue.take, 2)
        until(lambda: waits(server))
        queue.delete()
        with pytest.raises(tensord.NotFound, match="deleted"):
            taking.result()
    assert (store.queues(), store.list(), store.stats().allocated_bytes) == ([], [], 0)
    assert store.queue("q").stats().capacity == 4096
    queue._link.close()


def test_asyncio(server, transport):
    async def main():
        async with tensord.aio.connect(server.address, transport=transport) as store:
            queue = await store.queue("q")
            abandoned = asyncio.ensure_future(queue.take(1))
            await asyncio.to_thread(until, lambda: waits(server))
            abandoned.cancel()
            await queue.put_many([{"x": 1}, {"x": 2}])
            async with queue.take(2) as batch:
                assert (batch["x"].tolist(), batch.steps, len(batch)) == ([1, 2], [None] * 2, 2)
            return (await queue.stats()).acknowledged

    assert asyncio.run(main()) == 2


def test_torch_gets_tensors_of_its_own_and_pads_them(store):
    torch = pytest.importorskip("torch")
    given = [torch.ones(n, dtype=torch.bfloat16) for n in (2, 0, 3)]
    (queue := store.queue("q")).put({"x": tensord.ragged(given), "text": "a"})
    with queue.take(1, framework="torch") as batch:
        values, mask = tensord.padded(batch["x"].mul_(2), batch.lod["x"], fill=-1, side="left")
        assert values.tolist() == [[-1, 2, 2], [-1, -1, -1], [2, 2, 2]]
        assert (mask.equal(values > 0), batch["text"].tolist()) == (True, ["a"])


def test_unragged_and_padded():
    given = [[[1, 2], []], [[3]]]
    assert [[y.tolist() for y in x] for x in tensord.unragged(tensord.ragged(given))] == given
    values, mask = tensord.padded(tensord.ragged(given), length=3)
    assert (values.tolist(), mask.sum(1).tolist()) == ([[1, 2, 0], [0] * 3, [3, 0, 0]], [2, 0, 1])
    for lod, options in (([[0, 2]], {}), ([0, 3], {}), (None, {}), ([[0, 3]], {"length": 2})):
        with pytest.raises(tensord.InvalidArgument):
            tensord.padded(np.ones(3), lod, **options)


def test_the_command_the_metrics_and_the_page(store, server):
    store.queue("<q>", producer="<b>\x1b").put({"x": 1})
    text = run_command("queues", "--address", server.address).stdout
    assert text.split()[9:12] == ["<q>", "4,096", "1"]
    assert "<b>\\x1b" in text
    (found,) = json.loads(run_command("queues", "--json", "--address", server.address).stdout)
    assert found["put"] == 1
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, part in (("metrics", 'tensord_queue_waiting{queue="<q>"} 1'), ("", "&lt;b&gt;")):
        with opener.open(f"http://{server.http_address}/{path}") as reply:
            assert part in reply.read().decode()
    assert run_command("delete-queue", "<q>", "--address", server.address).returncode == 0
    assert store.queues() == []


def test_a_batch_of_a_deleted_queue_is_not_said_to_have_gone_back(store):
    (queue := store.queue("q")).put({"x": 1})
    batch = queue.take(1)
    queue.delete()
    store.queue("q")
    with pytest.raises(tensord.NotFound, match="deleted"):
        batch.ack()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("transport", ["local"])
def test_a_forked_child_that_leaves_the_block_acknowledges_nothing(store):
    (queue := store.queue("q")).put({"x": 1})
    batch = queue.take(1)
    if not (child := os.fork()):
        try:
            batch.__exit__(None, None, None)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    batch.release()
    assert queue.stats().waiting == 1


def test_deleting_an_old_copy_leads_on_to_the_queues_home(server):
    class Moved(Homes):
        def forget(self, name):
            return "other:1"

    (queues := Queues(server._store, Moved())).open("q", 4)
    assert (queues.delete("q"), queues.all()) == ("other:1", [])
