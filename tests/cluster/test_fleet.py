"""Followers, status, drains, and reads while etcd is away."""

import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, holders, matrices, publish_from, stepped, weights
from harness import MIB, python, run_command, until
from tensord_server.cluster import assembly, fleet, progress, pulls

WORKER = """
import sys, tensord
for _ in tensord.follow(tensord.connect(sys.argv[1]), "m", name=sys.argv[2]):
    pass
"""


def publish(member, step, given=None, **options):
    with member.store.draft("m", tag=f"step-{step}", **{"replicas": 1, **options}) as draft:
        draft.put_all(given or {"w": np.full(4, step)})
    return draft.revision


def names(member):
    return [one.name for one in member.store.followers("m")]


@pytest.fixture
def held_up(monkeypatch):
    """Stops pulls in the middle of a tensor, from `close` until `open`."""
    counting, gate = progress.Meter.counting, threading.Event()

    def slowly(meter, arrays):
        for step in counting(meter, arrays):
            assert not meter.nbytes or gate.wait(60)
            yield step

    monkeypatch.setattr(progress.Meter, "counting", slowly)
    gate.set()
    yield gate
    gate.set()


def test_a_trainer_waits_for_its_followers_and_hears_who_is_behind(cluster):
    trainer, far = cluster.embed(), cluster.embed()
    first = publish(trainer, 1)
    with (
        tensord.follow(trainer.store, "m", name="near") as near,
        tensord.follow(far.store, "m", name="far") as slow,
    ):
        next(near), next(slow)
        ready = trainer.store.wait_for_followers("m", first, count=2, timeout=30)
        assert {(x.name, x.server) for x in ready} == {
            ("near", trainer.address),
            ("far", far.address),
        }
        second = publish(trainer, 2)
        next(near)
        assert len(far.store.wait_for_followers("m", second, count=1, timeout=30)) == 1
        with pytest.raises(tensord.Timeout, match=f"1 of 2 .* 'far' at {first} on {far.address}"):
            trainer.store.wait_for_followers("m", second, timeout=0)
        assert far.metric("follower_lag_versions", set="m") == 1
        next(slow)
        assert len(trainer.store.wait_for_followers("m", second, timeout=30)) == 2
    until(lambda: not names(trainer))


def test_a_server_alone_lists_followers_too(store):
    first = store.publish("m", {"w": [1]}, keep=2, attrs={"loss": "2"})
    with tensord.follow(store, "m") as follower:
        next(follower)
        (one,) = store.wait_for_followers("m", first, count=1, timeout=30)
        assert re.fullmatch(r".+:\d+", one.name)
        store.publish("m", {"w": [2]})
        found = store.status("m")
    assert (found.state, [x.attrs for x in found.versions]) == ("local", [{}, {"loss": "2"}])
    assert [(x.revision, x.lag_versions) for x in found.followers] == [(first, 1)]
    for bad in ({"name": ""}, {"name": "x" * 201}, {"name": 3}):
        with pytest.raises(tensord.InvalidArgument):
            tensord.follow(store, "m", **bad)
    with pytest.raises(tensord.InvalidArgument, match="revision must be"):
        store.wait_for_followers("m", None)
    with pytest.raises(tensord.NotFound, match="nobody follows"):
        store.wait_for_followers("misspelt", first)


def test_a_frozen_worker_stays_listed_as_behind_and_a_dead_one_leaves(cluster):
    trainer, far = cluster.embed(), cluster.embed()
    first, name = publish(trainer, 0, attrs={"loss": "3"}), "<b>\x1b"
    with python(WORKER, far.address, name) as worker:
        try:
            trainer.store.wait_for_followers("m", first, count=1, timeout=60)
            worker.send_signal(signal.SIGSTOP)
            until(lambda: "T" in subprocess.getoutput(f"cut -d' ' -f3 /proc/{worker.pid}/stat"))
            last = [publish(trainer, step, attrs={"loss": "1"}) for step in (1, 2, 3)][-1]
            until(lambda: {x.revision for x in trainer.store.status("m").hosts} == {last})
            text = run_command("status", "m", "--address", trainer.address).stdout
            assert "0 of 2 hosts and 1 of 1 follower" in text
            assert re.search(r"<b>\\x1b .* step-0 .* ! 3 versions behind", text)
            assert re.search(rf"{last} +step-3 +32 B +loss=1", text)
            page = trainer.page("").decode()
            assert '<em class="alert">3 versions behind' in page
            assert "&lt;b&gt;\\x1b" in page
            shown = run_command("status", "m", "--json", "--address", far.address).stdout
            assert json.loads(shown)["followers"][0]["lag_versions"] == 3
        finally:
            worker.kill()
    until(lambda: not names(trainer))


def test_a_silent_server_is_named_and_waited_for(cluster):
    trainer, far = cluster.embed(), cluster.spawn(lease=60)
    revision = publish(trainer, 1, replicas=2)
    far.signal(signal.SIGSTOP)
    until(lambda: any(x.error for x in trainer.store.status("m").hosts))
    with pytest.raises(tensord.Timeout, match=f"{far.address}, which is silent"):
        trainer.store.wait_for_followers("m", revision, timeout=0)


def test_followers_write_nothing_to_etcd(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster, ExitStack() as stack:
        member = cluster.embed()
        revision = publish(member, 1)
        followers = [stack.enter_context(tensord.follow(member.store, "m")) for _ in range(20)]
        before = etcd.put("probe", "")
        for follower in followers:
            next(follower)
        member.store.wait_for_followers("m", revision, count=20, timeout=30)
        assert etcd.put("probe", "") == before + 1


def test_a_pull_shows_while_it_runs_and_says_why_it_was_whole(
    cluster, held_up, monkeypatch, caplog
):
    trainer, far = cluster.embed(), cluster.embed()
    publish(trainer, 1, given := weights(1, 1, 8 * MIB))
    held_up.clear()
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(far.store.fetch_all, "m")
        until(lambda: [x for pull in far.store.cluster().pulls for x in pull.sources if x.nbytes])
        (host,) = (x for x in trainer.store.status("m").hosts if x.address == far.address)
        (pull,), running = host.pulls, far.metric("pulls_running")
        held_up.set()
    assert (pull.is_running, host.lag_versions, running) == (True, 1, 1)
    assert [(x.address, x.nbytes) for x in pull.sources] == [(trainer.address, 2 * MIB)]
    assert pull.why_whole == "this server had no earlier version"
    assert_set(reading.result(), given)

    def last_pull(revision):
        found = (x for host in far.store.status("m").hosts for x in host.pulls)
        return next((x for x in found if x.revision == revision and not x.is_running), None)

    revision = publish(trainer, 2, stepped(given))
    until(lambda: last_pull(revision))
    (source,) = (pull := last_pull(revision)).sources
    assert (source.is_delta, source.nbytes < MIB, pull.why_whole) == (True, True, "")
    assert "deltas" in [phase.name for phase in pull.phases]
    monkeypatch.setattr(pulls, "_WHOLE_RUN", 1)
    revision = publish(trainer, 3, weights(3, 1, 8 * MIB))
    until(lambda: "pulls of 'm' have been whole, because no source had" in caplog.text)
    assert last_pull(revision).sources[0].nbytes == 8 * MIB


def test_a_host_that_lags_says_so_and_can_drop_its_replica(cluster, monkeypatch, caplog):
    trainer, far = cluster.embed(), cluster.embed()
    publish(trainer, 1)
    far.store.fetch_all("m")
    gate, keep = threading.Event(), assembly.Assembly._keep
    monkeypatch.setattr(assembly.Assembly, "_keep", lambda *all: gate.wait(60) and keep(*all))
    monkeypatch.setattr(fleet, "_WARNING_LAG_S", 0)
    try:
        publish(trainer, 2)
        until(lambda: far.store.cluster().pulls)
        assert far.metric("lag_versions", set="m") == 1
        far.server._node.fleet.warn_of_lag()
        assert "has been behind on 'm'" in caplog.text
        far.store.drop_replica("m")
    finally:
        gate.set()
    until(lambda: not far.store.cluster().pulls)
    assert (holders(far, "m"), far.allocated()) == ({trainer.address}, 0)


def test_draining_each_server_in_turn_loses_no_set_and_fails_no_read(cluster):
    members, is_done = [cluster.embed() for _ in range(3)], threading.Event()
    trainer, reader = cluster.embed(), cluster.embed()
    publish_from(members[:2], sharded := matrices(1), "sharded")
    members[0].store.publish("whole", whole := weights(2, 1), replicas=1)

    def train():
        step = 0
        while not is_done.is_set():
            publish(trainer, step := step + 1, replicas=2)
        return step

    def read():
        while not is_done.is_set():
            assert len(set(reader.store.fetch_all("m")["w"])) == 1
            assert_set(reader.store.fetch_all("whole", select=list(whole)), whole)

    publish(trainer, 0, replicas=2)
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(train), threads.submit(read)]
        try:
            for member in members:
                member.store.drain()
                member.server.stop()
        finally:
            is_done.set()
    last, _ = (job.result() for job in jobs)
    assert reader.store.fetch_all("m")["w"][0] == last
    assert {one.state for one in reader.store.cluster().sets} == {"ok"}
    assert_set(reader.store.fetch_all("sharded"), sharded)


def test_a_drained_server_takes_nothing_and_says_what_only_it_has(cluster):
    first = cluster.embed()
    old = publish(first, 1, keep=2)
    with pytest.raises(tensord.Unavailable, match="no other server can take 'm'"):
        first.store.drain()
    publish(first, 2)  # A drain that has failed changes nothing.
    first.store.feed("x", [1])
    first.store.queue("q")
    second = cluster.embed()
    assert run_command("drain", "--address", first.address).stdout.splitlines()[:-1] == [
        "other servers have m",
        f"only this server has the older version m@{old}",
        "only this server has its queues",
        "only this server has its local tensors, 1 in all",
    ]
    with pytest.raises(tensord.Conflict):
        second.store.drop_replica("m")
    for member, replicas in ((first, 1), (second, 2)):
        with pytest.raises(tensord.Unavailable, match="draining"):
            publish(member, 3, replicas=replicas)
    first.store.drain(undo=True)
    until(lambda: "draining" not in cluster.keys("servers")[first.address])
    publish(second, 3, replicas=2)


def test_sigterm_hands_the_only_replica_over(cluster):
    leaving, staying = cluster.spawn(lease=20), cluster.embed()
    publish(leaving, 1, given := weights(1))
    assert leaving.server.stop() == 0
    assert_set(staying.store.fetch_all("m"), given)


def test_workers_start_from_what_their_server_holds_while_etcd_is_away(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        trainer, whole, part, empty = (cluster.embed() for _ in range(4))
        revision, box = publish(trainer, 1, given := matrices(1)), {"w0": np.s_[:, :8]}
        whole.store.fetch_all("m")
        part.store.fetch_all("m", select=box)
        assert_set(empty.store.fetch_all("m", select=["w1"], stale=True), {"w1": given["w1"]})
        etcd.stop()
        with pytest.raises(tensord.Unavailable):
            whole.store.fetch_all("m")
        for how in ({"stale": True}, {"revision": revision}):
            assert_set(whole.store.fetch_all("m", **how), given)
            assert_set(part.store.fetch_all("m", select=box, **how), {"w0": given["w0"][:, :8]})
            with whole.store.open("m", **how) as version:
                assert version.revision == revision
            with pytest.raises(tensord.Unavailable):
                empty.store.fetch_all("m", **how)
        with tensord.follow(whole.store, "m", stale=True, timeout=60) as follower:
            assert next(follower).revision == revision
            assert len(trainer.store.wait_for_followers("m", revision, count=1, timeout=30)) == 1
            assert "out of reach" in trainer.store.status("m").notice
            etcd.start()
            until(lambda: trainer.metric("etcd_up"))
            assert next(follower, publish(trainer, 2)).revision > revision


def test_a_listing_has_the_sets_that_are_not_here(cluster):
    first, second = cluster.embed(), cluster.embed()
    for prefix in ("a/m", "a/o"):
        first.store.publish(prefix, {"w": [1]}, replicas=1)
    second.store.feed("a/n", [2])
    for prefix in ("a", ""):
        assert [info.name for info in second.store.list(prefix)] == ["a/m/w", "a/n", "a/o/w"]
    assert holders(second, "a/m") == {first.address}


def test_a_set_that_fits_nowhere_does_not_keep_the_others_from_being_handed_over(cluster):
    leaving, small = cluster.embed(), cluster.embed("8MiB")
    leaving.store.publish("a", weights(1, 1, 16 * MIB), replicas=1)
    leaving.store.publish("b", weights(2, 1), replicas=1)
    with pytest.raises(tensord.OutOfMemory, match="too few servers took 'a'"):
        leaving.store.drain()
    assert small.address in holders(small, "b")


def test_a_drain_passes_over_a_dead_server_and_names_what_is_open_elsewhere(cluster):
    leaving, staying, dead = cluster.embed(), cluster.embed(), cluster.spawn(lease=60)
    old = publish(leaving, 1)
    with staying.store.open("m"):
        publish(leaving, 2, replicas=2)
        dead.kill()
        done = leaving.store.drain()
    assert (done.handed, done.left) == (("m",), (f"the open version m@{old}",))
    assert staying.address in holders(staying, "m")
