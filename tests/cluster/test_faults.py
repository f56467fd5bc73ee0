"""Lost servers, lapsed leases, full places, and etcd out of reach."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import numpy as np
import pytest
from etcd3gw.client import Etcd3Client

import tensord
from clusters import LEASE_S, Cluster, Etcd, assert_set, free_port, holders, succeeds, weights
from harness import MIB, random_bytes, until
from tensord._common.frames import Connection
from tensord_server import Server
from tensord_server.cluster import etcd as etcd_module
from tensord_server.sets.reads import WholeRead


@pytest.fixture
def halfway(monkeypatch):
    """Calls what the test appends once this process has received the first tensor of a pull."""
    actions, receive_bytes = [], Connection.receive_bytes

    def receive(connection, target):
        receive_bytes(connection, target)
        if actions and threading.current_thread().name == "tensord-pull":
            actions.pop()()

    monkeypatch.setattr(Connection, "receive_bytes", receive)
    return actions


def test_killing_the_publisher_loses_nothing_and_the_set_is_repaired(cluster):
    publisher, *others = (cluster.spawn(lease=lease) for lease in (LEASE_S, 20, 20))
    revision = publisher.store.publish("m", given := weights(1), replicas=2)
    publisher.kill()
    until(lambda: holders(others[0], "m") == {m.address for m in others}, timeout=3 * LEASE_S)
    assert sum(member.metric("repairs_total") for member in others) == 1
    for member in others:
        assert_set(found := member.store.fetch_all("m"), given)
        assert found.revision == revision


def test_one_server_repairs_and_a_full_one_passes_it_on(cluster, caplog):
    caplog.set_level("INFO")
    first, second = cluster.embed(), cluster.embed()
    first.store.publish("m", given := weights(1, 16), replicas=2)
    small = [cluster.embed("8MiB") for _ in range(2)]
    first.server.stop()
    until(lambda: all(member.metric("pull_failures_total", cause="repair") for member in small))
    assert holders(second, "m") == {second.address}
    until(lambda: second.metric("sets_short") == 1)
    assert f"{first.address} has left the cluster" in caplog.text
    assert "the set 'm' is short, with 1 of 2 replicas" in caplog.text
    large = [cluster.embed() for _ in range(2)]
    until(lambda: len(holders(second, "m")) >= 2)
    second.server.stop()
    until(lambda: holders(small[0], "m") == {member.address for member in large})
    assert [member.metric("repairs_total") for member in large] == [1, 1]
    assert_set(large[0].store.fetch_all("m"), given)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_source_that_dies_in_a_pull_is_replaced_by_another_holder(cluster, halfway, how):
    publisher, source = cluster.embed(), cluster.spawn()
    publisher.store.publish("m", given := weights(1, 4, 24 * MIB), replicas=2)
    reader = cluster.embed()

    def strike():
        has_sent_half = source.metric("served_bytes_total") > (48 + 32) * MIB  # With one batch.
        source.signal(how) if has_sent_half else halfway.append(strike)

    halfway.append(strike)
    assert_set(reader.store.fetch_all("m"), given)
    assert not halfway
    assert 96 * MIB < publisher.metric("served_bytes_total") <= (96 + 72) * MIB
    assert reader.metric("pulled_bytes_total") == 96 * MIB
    assert (reader.metric("pulls_total"), reader.allocated()) == (1, 96 * MIB)


def test_when_the_only_holder_dies_in_a_pull_no_part_of_the_set_is_left(cluster, halfway):
    source, reader = cluster.spawn(), cluster.embed()
    source.store.publish("m", weights(1, 4, 24 * MIB), replicas=1)
    halfway.append(source.kill)
    with pytest.raises(tensord.Unavailable, match="cannot pull 'm': no replica could send it"):
        reader.store.fetch_all("m")
    assert reader.allocated() == 0
    until(lambda: reader.metric("sets_lost"))
    assert reader.store.list() == []
    with pytest.raises(tensord.Unavailable, match="no server holds it"):
        reader.store.fetch("m/w0")
    assert reader.store.delete_all("m") == 4


def test_a_replica_lets_go_of_a_draft_whose_publisher_died(cluster, halfway):
    publisher, replica = cluster.spawn(), cluster.embed()
    publisher.store.publish("m", old := weights(1), replicas=2)
    halfway.append(lambda: publisher.signal(signal.SIGSTOP))
    with ThreadPoolExecutor() as pool:  # The whole of this version fits the socket's buffers.
        call = pool.submit(publisher.store.publish, "m", {"w": random_bytes(MIB)}, replicas=2)
        until(lambda: not halfway and not cluster.keys("drafts"))
        until(lambda: replica.allocated() == 4 * MIB)
        assert_set(replica.store.fetch_all("m"), old)
        publisher.signal(signal.SIGCONT)
        with pytest.raises(tensord.Unavailable):
            call.result()
    assert_set(succeeds(lambda: publisher.store.fetch_all("m")), old)
    until(lambda: publisher.allocated() == 4 * MIB)


def test_a_server_with_no_room_says_so_and_keeps_what_it_had(cluster):
    publisher, small = cluster.embed(), cluster.embed("16MiB")
    small.store.feed("own", random_bytes(8 * MIB))
    revision = publisher.store.publish("m", old := weights(1), replicas=2)
    with pytest.raises(tensord.OutOfMemory, match=r"only 1 of the 2 replicas .* 10.0 MiB must fit"):
        publisher.store.publish("m", weights(2, 10), replicas=2)
    assert_set(small.store.fetch_all("m"), old)
    assert publisher.allocated() == 4 * MIB
    assert not cluster.keys("drafts")
    publisher.store.publish("m", given := weights(3, 10), replicas=1)
    with pytest.raises(tensord.OutOfMemory, match="cannot pull 'm'"):
        small.store.fetch_all("m")
    assert_set(small.store.fetch_all("m", revision=revision, copy=True), old)
    assert small.allocated() == 12 * MIB
    small.store.delete("own")
    assert_set(small.store.fetch_all("m"), given)


def test_a_publish_passes_over_a_server_that_is_full_or_dead(cluster):
    publisher, roomy, dead = cluster.embed(), cluster.embed(), cluster.spawn(lease=20)
    cluster.embed("8MiB")
    dead.kill()
    for number in range(4):
        publisher.store.publish(f"m{number}", weights(number, 10), replicas=2)
        assert holders(publisher, f"m{number}") == {publisher.address, roomy.address}


def test_a_follower_needs_room_for_one_version_only(cluster):
    publisher, reader = cluster.embed(), cluster.embed("32MiB")
    frozen = {"frozen": random_bytes(10 * MIB)}
    for seed in range(4):
        publisher.store.publish("m", given := frozen | weights(seed, 2, 8 * MIB), replicas=1)
        assert_set(reader.store.fetch_all("m", copy=True), given)
        until(lambda: not reader.store.pins())
    assert reader.metric("reused_bytes_total") == 3 * 10 * MIB


def test_a_replaced_version_is_not_dropped_under_a_call(cluster, monkeypatch):
    publisher, reader = cluster.embed(), cluster.embed("16MiB")
    publisher.store.publish("a/m", old := weights(1, 8), replicas=2)
    reader.store.feed("a/own", [1])
    fetch_all, revisions = WholeRead.run, []

    def overtaken(*arguments):
        revisions.append(publisher.store.publish("a/m", weights(2, 8), replicas=1))
        until(lambda: reader.server._store.catalog.shared["a/m"] == revisions[0])
        until(lambda: reader.metric("pull_failures_total"))
        assert reader.server._store.catalog.version_at("a/m")
        return fetch_all(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(WholeRead, "run", overtaken)
        found = reader.store.fetch_all("a", copy=True)
    assert_set(found, {"own": [1]} | {f"m/{key}": value for key, value in old.items()})
    assert_set(reader.store.fetch_all("a/m"), weights(2, 8))


def test_a_server_at_its_limit_of_names_is_no_replica(cluster):
    publisher, small = cluster.embed(), cluster.embed(max_tensors=4)
    with pytest.raises(tensord.OutOfMemory, match="--max-tensors"):
        publisher.store.publish("m", weights(1), replicas=2)
    assert small.allocated() == 0


def test_a_wait_inside_a_set_keeps_its_timeout_during_the_pull(cluster):
    source, reader = cluster.spawn(lease=60), cluster.embed()
    source.store.publish("m", weights(1), replicas=1)
    source.signal(signal.SIGSTOP)
    with pytest.raises(tensord.Timeout, match="on its way"):
        reader.store.wait("m/w0", timeout=0.1)


def test_a_failure_while_the_watch_opens_does_not_outlast_it(cluster, monkeypatch):
    publisher, reader = cluster.spawn(lease=20), cluster.embed()
    mirror, watch, failed = reader.server._node.mirror, etcd_module.Etcd.watch, []

    def failing_first(etcd, after):
        if not failed:
            mirror.distrust("a passing fault")
            failed.append(True)
        yield from watch(etcd, after)

    monkeypatch.setattr(etcd_module.Etcd, "watch", failing_first)
    mirror.distrust("an earlier one")
    until(lambda: failed)
    # Changes keep coming, so the watch never ends by itself.
    until(lambda: publisher.store.publish("m", {}, replicas=1) and reader.metric("etcd_up"))


def test_a_delete_whose_answer_is_lost_is_not_sent_again(cluster, monkeypatch):
    deleter = cluster.embed(etcd=cluster.urls * 2)
    deleter.store.publish("m", {"w": [1]}, replicas=1)
    post, sent = Etcd3Client.post, []

    def lossy(client, url, json):
        reply = post(client, url, json=json)
        if len(json.get("compare", ())) == 3:
            sent.append(url)
            raise OSError("the answer was lost")
        return reply

    monkeypatch.setattr(Etcd3Client, "post", lossy)
    with pytest.raises(tensord.Unavailable, match="whether the change took effect is unknown"):
        deleter.store.delete_all("m")
    assert (len(sent), cluster.keys("sets")) == (1, {})


def test_without_etcd_local_tensors_work_and_the_cluster_recovers(own_cluster):
    first, second, third = members = [own_cluster.spawn(lease=4) for _ in range(3)]
    revision = first.store.publish("m", given := weights(1), replicas=1)
    fetched = second.store.fetch_all("m")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(third.store.wait, "m", after=revision, timeout=60)
        until(lambda: b"tensord_waits 1" in third.page("metrics"))
        own_cluster.etcd.stop()
        for member in members:
            store = member.store
            store.feed("x", [1, 2]).fill(3)
            store.publish("own", {"w": [4]})
            assert (store.fetch("x").tolist(), store.wait("own")) == (
                [3, 3],
                store["own/w"].revision,
            )
            assert list(store.fetch_all("own")) == ["w"]
            assert "absent" not in store
            assert store.delete_all("own") == 1
            for call in (
                lambda store=store: store.fetch_all("m"),
                lambda store=store: store.fetch_all("unheard-of"),
                lambda store=store: store.fetch("m/w0"),
                lambda store=store: store.wait("m"),
                lambda store=store: store.publish("m", given, replicas=1),
                lambda store=store: store.delete_all("m"),
                store.cluster,
            ):
                with pytest.raises(tensord.Unavailable, match=r"etcd at http.* is out of reach"):
                    call()
            assert member.metric("etcd_up") == 0
        assert_set(fetched, given)
        own_cluster.etcd.start()
        for member in (first, second):
            assert succeeds(lambda m=member: m.store.fetch_all("m")).revision == revision
        until(lambda: len(first.store.cluster().servers) == 3)
        newer = succeeds(lambda: second.store.publish("m", weights(2), replicas=3))
        assert waiting.result() == newer > revision
    assert_set(third.store.fetch_all("m"), weights(2))
    assert_set(fetched, given)


def test_a_frozen_etcd_costs_one_timeout_and_a_server_may_start_before_etcd(
    own_cluster, monkeypatch
):
    first = own_cluster.embed()
    first.store.publish("m", given := weights(1), replicas=1)
    own_cluster.etcd.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, own_cluster.etcd.process.pid, os.WSTOPPED | os.WNOWAIT)
    with pytest.raises(tensord.Unavailable, match="timed out"):
        first.store.fetch_all("m")
    assert first.metric("etcd_up") == 0
    with monkeypatch.context() as patch:
        patch.setattr(etcd_module.Etcd, "revision_of", None)  # It is not asked again.
        with pytest.raises(tensord.Unavailable, match="timed out"):
            first.store.fetch_all("m")
    late = own_cluster.embed()
    assert late.store.feed("own/x", [1]).fetch().tolist() == [1]
    assert (len(late.store.list("own")), "absent" in late.store) == (1, False)
    for call in (late.store.fetch, late.store.__contains__, late.store.list):
        with pytest.raises(tensord.Unavailable):  # It cannot know that there is no such set.
            call("m/w0")
    own_cluster.etcd.process.send_signal(signal.SIGCONT)
    until(lambda: late.address in succeeds(first.store.cluster).servers)
    assert_set(succeeds(lambda: late.store.fetch_all("m")), given)


def test_servers_keep_their_copies_when_etcd_loses_its_data(own_cluster, caplog):
    first, second = own_cluster.embed(lease=6), own_cluster.embed(lease=6)
    for prefix in ("replaced", "n", "m"):
        revision = first.store.publish(prefix, weights(1), replicas=2)
    own_cluster.etcd.stop()
    until(lambda: "is out of reach" in caplog.text)
    shutil.rmtree(own_cluster.etcd.data)
    own_cluster.etcd.start()
    until(lambda: len(succeeds(first.store.cluster).servers) == 2)
    assert "etcd knows nothing of this server's copy of 'm'" in caplog.text
    assert_set(kept := succeeds(lambda: second.store.fetch_all("m")), weights(1))
    newer = {**kept, "w0": [1]}
    assert succeeds(lambda: second.store.publish("m", newer, replicas=2)) > revision
    assert_set(first.store.fetch_all("m"), newer)
    first.store.feed("filler", random_bytes(100 * MIB))
    second.store.publish("replaced", weights(2, 1, 30 * MIB), replicas=1)
    with pytest.raises(tensord.OutOfMemory):
        first.store.fetch_all("replaced")
    second.store.delete_all("replaced")
    assert "replaced/w0" not in first.store
    with pytest.raises(tensord.Conflict):
        first.store.feed("n/w0", [1])
    assert first.store.delete_all("n") == 4
    first.store.feed("n/w0", [1])
    assert_set(second.store.fetch_all("n"), weights(1))


def test_a_version_newer_than_etcd_s_backup_is_reinstated(own_cluster, tmp_path):
    etcd, member = own_cluster.etcd, own_cluster.embed()
    member.store.publish("m", weights(1), replicas=1)
    etcd.stop()
    shutil.copytree(etcd.data, tmp_path / "backup")
    etcd.start()
    succeeds(lambda: member.store.publish("m", weights(2), replicas=1))
    etcd.stop()
    until(lambda: not member.metric("etcd_up"))
    shutil.rmtree(etcd.data)
    (tmp_path / "backup").rename(etcd.data)
    etcd.start()
    assert_set(succeeds(lambda: member.store.fetch_all("m")), weights(2))
    until(lambda: succeeds(member.store.cluster).sets[0].state == "ok")
    assert_set(own_cluster.embed().store.fetch_all("m"), weights(2))
    member.store.delete_all("m")
    assert not list(member.store)
    assert member.metric("pull_failures_total") < 5


def test_a_server_that_slept_through_a_restore_reads_nothing_stale(own_cluster, tmp_path):
    etcd, sleeper = own_cluster.etcd, own_cluster.spawn(lease=60)
    etcd.stop()
    shutil.copytree(etcd.data, tmp_path / "backup")
    etcd.start()
    for _ in range(8):
        succeeds(lambda: sleeper.store.publish("m", {"w": [1]}, replicas=1))
    sleeper.signal(signal.SIGSTOP)
    etcd.stop()
    shutil.rmtree(etcd.data)
    (tmp_path / "backup").rename(etcd.data)
    etcd.start()
    own_cluster.embed().store.publish("m", {"w": [2]}, replicas=1)
    sleeper.signal(signal.SIGCONT)
    assert succeeds(lambda: sleeper.store.fetch("m/w")).tolist() == [2]
    assert sleeper.store.delete_all("m") == 1


def test_a_full_etcd_refuses_changes_and_reads_go_on(tmp_path):
    with Etcd(tmp_path, **{"quota-backend-bytes": MIB}) as etcd, Cluster(etcd) as cluster:
        publisher, reader = cluster.embed(), cluster.embed()
        publisher.store.publish("m", given := weights(1), replicas=1)
        with pytest.raises(HTTPError):
            until(lambda: not etcd.put("filler", "x" * 200_000))
        for _ in range(20):
            assert_set(reader.store.fetch_all("m"), given)
            with pytest.raises(tensord.Unavailable, match=r"etcd refused .* space exceeded"):
                publisher.store.publish("m", {}, replicas=1)


def test_a_start_in_the_wrong_cluster_loses_nothing(cluster, tmp_path):
    first = cluster.embed(data_dir=tmp_path)
    first.store.publish("m", weights(1), replicas=1)
    first.server.stop()
    cluster.embed(cluster_name=cluster.name + "2").store.publish("later", {}, replicas=1)
    cluster.embed(data_dir=tmp_path, cluster_name=cluster.name + "2").server.stop()
    again = cluster.embed(data_dir=tmp_path)
    assert_set(cluster.embed().store.fetch_all("m"), weights(1))
    assert again.store.delete_all("m") == 4
    assert again.allocated() == 0


def test_a_server_whose_lease_lapsed_rejoins_with_what_is_still_newest(cluster):
    steady, sleeper = cluster.embed(), cluster.spawn()
    for prefix in ("same", "replaced", "deleted"):
        steady.store.publish(prefix, weights(1), replicas=2)
    sleeper.signal(signal.SIGSTOP)
    until(lambda: steady.store.cluster().servers == (steady.address,))
    steady.store.publish("replaced", weights(2), replicas=1)
    steady.store.delete_all("deleted")
    sleeper.signal(signal.SIGCONT)
    assert_set(succeeds(lambda: sleeper.store.fetch_all("replaced")), weights(2))
    until(lambda: len(holders(steady, "same")) == len(holders(steady, "replaced")) == 2)
    until(lambda: sleeper.allocated() == 8 * MIB)
    assert sleeper.metric("pulls_total") == 4


def test_a_restarted_server_holds_what_its_snapshot_has(cluster, tmp_path):
    options = {"listen": f"127.0.0.1:{free_port()}", "lease": 60}
    steady, first = cluster.embed(), cluster.spawn("--data-dir", tmp_path, **options)
    revision = first.store.publish(
        "only", only := {**weights(1), "s": np.array(["é"], object)}, replicas=1
    )
    for prefix in ("replaced", "deleted"):
        first.store.publish(prefix, weights(2), replicas=2)
    first.store.snapshot()
    first.kill()
    steady.store.publish("replaced", newer := {**weights(2), "w0": [1]}, replicas=1)
    steady.store.delete_all("deleted")
    again = cluster.spawn("--data-dir", tmp_path, **options)  # Long before the old lease lapses.
    assert_set(found := steady.store.fetch_all("only"), only)
    assert found.revision == again.store.fetch_all("only").revision == revision
    assert_set(again.store.fetch_all("replaced"), newer)
    assert again.metric("reused_bytes_total") == 3 * MIB
    assert again.store.list("deleted") == []
    with pytest.raises(tensord.Conflict):
        again.store["only/w0"].fill(0)
    again.server.stop()
    # Outside the cluster the copy is the server's own, and what it writes never passes for the set.
    with (
        Server({"cpu": "64MiB"}, data_dir=tmp_path) as alone,
        tensord.connect(alone.address) as store,
    ):
        assert_set(store.fetch_all("only"), only)
        store["only/w0"].fill(0)
    back = cluster.embed(data_dir=tmp_path)
    with pytest.raises(tensord.Conflict, match="tensors of its own"):
        back.store.fetch_all("only")
    assert holders(back, "only") == {steady.address}


def test_a_server_that_restarts_empty_is_no_holder_and_is_repaired(cluster):
    options = {"listen": f"127.0.0.1:{free_port()}", "lease": 60}
    steady, first = cluster.embed(), cluster.spawn(**options)
    steady.store.publish("m", weights(1), replicas=2)
    first.kill()
    again = cluster.spawn(**options)
    until(lambda: again.metric("repairs_total") and len(holders(steady, "m")) == 2)


def test_a_watch_that_was_compacted_away_starts_from_a_fresh_read(cluster, monkeypatch, caplog):
    caplog.set_level("INFO", "tensord_server")
    watch, may_watch = etcd_module.Etcd.watch, threading.Event()

    def late(etcd, *arguments):
        may_watch.wait()
        yield from watch(etcd, *arguments)

    publisher = cluster.spawn(lease=20)
    monkeypatch.setattr(etcd_module.Etcd, "watch", late)
    try:
        reader = cluster.embed()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(reader.store.wait, "m", timeout=30)
            until(lambda: len(reader.server._store.waits))
            revision = publisher.store.publish("m", {"w": [1]}, replicas=1)
            cluster.etcd.post(
                "kv/compaction", revision=cluster.etcd.put("other", "x"), physical=True
            )
            may_watch.set()
            assert waiting.result() == revision
            waiting = pool.submit(reader.store.wait, "m", after=revision, timeout=30)
            until(lambda: len(reader.server._store.waits))
            assert publisher.store.publish("m", {"w": [2]}, replicas=1) == waiting.result()
    finally:
        may_watch.set()
    assert "etcd has compacted" in caplog.text


def test_the_cluster_goes_on_when_one_of_three_etcd_members_dies(tmp_path):
    ports = [free_port() for _ in range(3)]
    with (
        Etcd(tmp_path, None, ports, 0) as doomed,
        Etcd(tmp_path, None, ports, 1) as second,
        Etcd(tmp_path, None, ports, 2) as third,
        Cluster(doomed, second, third) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        until(doomed.is_up)
        publisher, reader = cluster.embed(), cluster.embed()
        revision = succeeds(lambda: publisher.store.publish("m", weights(1), replicas=1))

        def park():
            """A wait that begins while etcd is stalled raises. Only a parked one must go on."""
            parked = pool.submit(reader.store.wait, "m", after=revision, timeout=60)
            until(lambda: parked.done() or len(reader.server._store.waits))
            assert not parked.done(), parked.result()
            return parked

        waiting = succeeds(park)
        doomed.stop()
        succeeds(lambda: publisher.store.publish("m", weights(2), replicas=1))
        assert waiting.result() > revision
        assert_set(succeeds(lambda: reader.store.fetch_all("m")), weights(2))


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_commit_whose_answer_is_lost_is_whole_or_nothing(cluster, monkeypatch, took_effect):
    publisher, replica = cluster.embed(), cluster.embed()
    publisher.store.publish("m", weights(1), replicas=2)
    transact = etcd_module.Etcd.transact

    def lossy(etcd, unchanged, puts, deletes=()):
        is_commit = any(put.key == "clock" for put in puts)
        revision = transact(etcd, unchanged, puts, deletes) if took_effect or not is_commit else 0
        if is_commit:
            raise tensord.Unavailable("the answer was lost")
        return revision

    monkeypatch.setattr(etcd_module.Etcd, "transact", lossy)
    with pytest.raises(tensord.Unavailable, match="whether the change took effect is unknown"):
        publisher.store.publish("m", weights(2), replicas=2)
    for member in (publisher, replica):
        assert_set(succeeds(lambda m=member: m.store.fetch_all("m")), weights(1 + took_effect))
        until(lambda m=member: m.allocated() == 4 * MIB)
    assert not cluster.keys("drafts")


def test_stopping_ends_a_pull_and_leaves_no_thread(cluster, halfway):
    before = set(threading.enumerate())
    source, reader = cluster.spawn(lease=60), cluster.embed()
    source.store.publish("m", weights(1, 4, 24 * MIB), replicas=1)
    halfway.append(lambda: source.signal(signal.SIGSTOP))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(reader.store.fetch_all, "m")
        until(lambda: not halfway)
        reader.server.stop()
        assert isinstance(call.exception(), tensord.Unavailable)
    assert list(cluster.keys("servers")) == [source.address]
    ours = {"tensord-pull", "tensord-watch", "tensord-lease", "tensord-keeper"}
    assert not ours & {thread.name for thread in set(threading.enumerate()) - before}


def test_values_that_tensord_did_not_write_are_ignored(cluster):
    member = cluster.embed()
    for key in ("sets/bad", "servers/bad", "future/key"):
        cluster.etcd.put(f"/{cluster.name}/v1/{key}", "[1]")
    member.store.publish("bad", {"w": [1]}, replicas=1)
    record = json.loads(cluster.keys("sets")["bad"])
    cluster.etcd.put(f"/{cluster.name}/v1/sets/bad", json.dumps({**record, "later": 1}))
    assert cluster.embed().store.fetch("bad/w").tolist() == [1]
