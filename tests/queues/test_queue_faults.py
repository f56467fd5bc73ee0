"""Queues through restarts, kills and a cluster."""

import json
import random
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, free_port
from harness import MIB, ServerProcess, python, until
from tensord_server import Server

PRODUCER = """
import time
address, lane, name, count = sys.argv[1:]
done = int(open(name).read() or 0)
while done < int(count):
    try:
        queue = tensord.connect(address, transport=lane).queue("q")
        while done < int(count):
            numbers = range(done, min(int(count), done + 1 + done % 11))
            items = [{"n": n, "x": np.full(n % 5 * 5000, n, "i4")} for n in numbers]
            ids = [f"{name[-1]}-{n}" for n in numbers]
            queue.put_many(items, ids=ids, step=[n % 50 for n in numbers])
            done = numbers.stop
            with open(name, "r+") as file:
                file.write(str(done))
    except tensord.Unavailable:
        time.sleep(0.02)
"""
CONSUMER = """
import json, os, time
address, lane, name = sys.argv[1:]
log = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def note(kind, batch):
    os.write(log, json.dumps([kind, batch._lease_id, batch.ids]).encode() + b"\\n")
while True:
    try:
        queue = tensord.connect(address, transport=lane).queue("q")
        for size in (7, 1, 16) * 10**6:
            try:
                batch = queue.take(size, min_step=1, timeout=0.05)
            except tensord.Timeout:
                continue
            for id, item in zip(batch.ids, batch.items()):
                n = int(id[2:])
                assert item["n"] == n and np.array_equal(item["x"], np.full(n % 5 * 5000, n))
            batch._lease_id = batch._lease.id.hex()
            if any(id.endswith("-33") for id in batch.ids):
                batch.release()
                continue
            note("trying", batch)
            while True:
                try:
                    batch.ack()
                    note("done", batch)
                except tensord.Conflict:
                    note("refused", batch)
                except tensord.Unavailable:
                    time.sleep(0.02)
                    continue
                break
    except tensord.Unavailable:
        time.sleep(0.02)
"""


def test_under_kills_each_item_is_acknowledged_once_or_counted(tmp_path, folder, request):
    """`make soak` runs it with 100,000 items."""
    each, rng = request.config.getoption("--queue-items") // 4, random.Random(0)
    options = {"listen": f"127.0.0.1:{free_port()}", "capacity": "64MiB"}
    address = options["listen"]
    starters = {"server": lambda: ServerProcess("--memory-dir", folder, **options).process}
    for number, lane in enumerate(["local", "grpc", "local", "remote"]):
        (path := tmp_path / f"producer{number}").touch()
        starters[path.name] = partial(python, PRODUCER, address, lane, path, each)
    for number, lane in enumerate(["local", "grpc", "local"]):
        starters[f"consumer{number}"] = partial(python, CONSUMER, address, lane, tmp_path / "log")
    running = {"server": starters["server"]()}
    try:
        with tensord.connect(address) as store:
            queue, kills = store.queue("q", capacity=max(160, each // 50)), max(9, each // 250)
            running |= {name: start() for name, start in starters.items() if name != "server"}
            for kill in range(kills):
                until(lambda kill=kill: queue.stats().put >= 3.6 * each * (kill + 1) / kills, 120)
                kind = ("server", "producer", "consumer")[kill % 3]
                name = rng.choice([name for name in starters if name.startswith(kind)])
                assert running[name].poll() in (None, 0)
                running[name].kill()
                running[name].communicate()
                running[name] = starters[name]()
            until(lambda: (x := queue.stats()).put == 4 * each and not x.waiting + x.taken, 120)
            assert all(one.poll() in (None, 0) for one in running.values())
            stats = queue.stats()
            assert stats.set_aside >= 4
            aside = queue.take(stats.set_aside, aside=True).ids
    finally:
        for one in running.values():
            one.kill()
            one.communicate()
    notes = map(json.loads, (tmp_path / "log").read_text().splitlines())
    outcomes = {lease: (kind, ids) for kind, lease, ids in notes}
    done = Counter(id for kind, ids in outcomes.values() if kind == "done" for id in ids)
    unsure = {id for kind, ids in outcomes.values() if kind == "trying" for id in ids}  # It died.
    fresh = {f"{producer}-{n}" for producer in range(4) for n in range(each) if n % 50}
    assert set((done + Counter(aside)).values()) == {1}
    assert fresh - unsure <= {*done, *aside} <= fresh
    assert (stats.stale, stats.acknowledged) == (4 * each - len(fresh), len(fresh) - len(aside))


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        yield f"{parent}/folder"


@pytest.mark.parametrize("kind", ["memory_dir", "data_dir"])
def test_a_restart_keeps_items_counts_ids_and_quotas(folder, kind):
    options = {kind: folder, "listen": f"127.0.0.1:{free_port()}"}
    with Server({"cpu": "32MiB"}, **options) as server, tensord.connect(server.address) as store:
        store.set_space("q", quota=2 * MIB)
        queue, item = store.queue("q", capacity=9), {"x": np.ones(MIB // 4, "u1")}
        queue.put_many([item] * 6, ids=list("abcdef"), step=range(6))
        (done := queue.take(1, min_step=1)).ack()
        for _ in range(5):
            queue.take(1).release()
        held, before = queue.take(2), queue.stats()
        server.stop()
        with Server({"cpu": "32MiB"}, **options):
            with pytest.raises(tensord.Conflict, match="gone back"):
                held.ack()
            done.ack()
            assert queue.stats() == replace(before, waiting=3, taken=0, producers={})
            assert queue.put_many([item] * 3, ids=list("abd")) == 0
            with pytest.raises(tensord.InvalidArgument, match="those in 'q' have uint8"):
                queue.put({"x": 1.5})
            with pytest.raises(tensord.OutOfMemory, match="quota"):
                queue.put_many([item] * 3)
            assert (queue.take(3).ids, queue.take(1, aside=True).ids) == (list("def"), ["c"])


def test_any_server_finds_a_queue_and_none_replaces_one_that_is_away(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        place = {"data_dir": tmp_path / "data", "listen": f"127.0.0.1:{free_port()}"}
        home, other = cluster.embed(**place), cluster.embed()
        home.store.queue("q", capacity=7)
        other.store.queue("q").put({"x": 1}, id="a")
        assert ([x.waiting for x in home.store.queues()], other.store.queues()) == ([1], [])
        home.server.stop()
        with pytest.raises(tensord.Unavailable, match=r"lives on .* which is away"):
            until(lambda: len(other.store.cluster().servers) == 1 and other.store.queue("q"))
        home = cluster.embed(**place)
        assert other.store.queue("q").take(1).ids == ["a"]
        other.store.delete_queue("q")
        assert home.store.queues() == []
        home.store.queue("q")
        home.server.stop()
        until(lambda: len(other.store.cluster().servers) == 1)
        other.store.delete_queue("q")
        assert other.store.queue("q").stats() == other.store.queues()[0]
        etcd.stop()
        assert other.store.queue("q").put({"x": 1})


@pytest.mark.parametrize("kind", ["log", "items"])
def test_a_set_that_is_only_named_like_a_queues_survives_a_restart(folder, kind):
    prefix, places = f"queues+/old/+/{kind}/{0:012}", {"cpu": "64MiB"}
    with Server(places, memory_dir=folder) as server, tensord.connect(server.address) as store:
        store.publish(prefix, {"x": np.ones(1)})
    with Server(places, memory_dir=folder) as server, tensord.connect(server.address) as store:
        assert (store.fetch(f"{prefix}/x").tolist(), store.queues()) == ([1], [])
