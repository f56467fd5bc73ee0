"""A server that falls behind, has little room or has a slow source still pulls cheaply."""

import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import tensord
from clusters import assert_set, free_port, matrices, publish_from, selected, stepped, weights
from harness import MIB, until
from tensord._common import deltas as codec
from tensord_server.cluster import delta_log
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.transfers import Transfer
from tensord_server.store.readings import Reading

COLUMNS = {"w0": np.s_[:, 256:768], "w1": np.s_[:, :512], "w2": np.s_[:, 256:768]}


@pytest.fixture(params=["whole", "whole from shards", "columns from shards"])
def scene(request, cluster):
    """Gives a publish, and a read that checks its result and returns the bytes pulled so far."""
    first, select = cluster.embed(), COLUMNS if "columns" in request.param else None
    writers = [first, cluster.embed() if "shards" in request.param else first]

    def read(member, given):
        found = member.store.fetch_all("m", select=select, copy=True)
        assert_set(found, selected(given, select) if select else given)
        return member.metric("pulled_bytes_total")

    return lambda given: publish_from(writers, given), read


def asleep(member, monkeypatch):
    monkeypatch.setattr(member.server._node._reconciler, "_pull_what_is_due", lambda: None)


def test_a_server_that_missed_under_eight_versions_gets_their_deltas(cluster, scene, monkeypatch):
    (publish, read), reader = scene, cluster.embed()
    asleep(reader, monkeypatch)
    publish(given := matrices(0, 3))
    whole = read(reader, given)
    for missed in (1, 7):
        before = reader.metric("pulled_bytes_total")
        for step in range(missed + 1):
            changed = stepped(given, 0.002, seed=step)
            given = changed | (
                {"w0": given["w0"]} if step % 2 else {}
            )  # One stands still at times.
            publish(given)
        assert read(reader, given) - before < (missed + 1) * whole / 100
    assert reader.metric("mismatches_total") == 0
    before = reader.metric("pulled_bytes_total")
    for step in range(delta_log.STEPS + 2):
        publish(given := stepped(given, 0.002, seed=step))
    assert read(reader, given) - before == whole


def test_a_tensor_that_once_changed_whole_is_pulled_whole_and_no_other(cluster, scene, monkeypatch):
    (publish, read), reader = scene, cluster.embed()
    asleep(reader, monkeypatch)
    publish(given := matrices(0, 3))
    whole = read(reader, given)
    for step in range(3):
        given = stepped(given, 0.002, seed=step) | (matrices(9, 1) if step == 1 else {})
        publish(given)
    assert whole / 3 < read(reader, given) - whole < whole / 2.8


def test_a_server_that_restarts_gets_deltas(cluster, tmp_path):
    publisher, home = cluster.embed(), {"data_dir": tmp_path, "listen": f"127.0.0.1:{free_port()}"}
    reader = cluster.embed(**home)
    publisher.store.publish("m", given := weights(0), replicas=1)
    reader.store.fetch_all("m", copy=True)
    reader.server.stop()
    until(lambda: len(publisher.store.cluster().servers) == 1)
    for step in range(5):
        publisher.store.publish("m", given := stepped(given, 0.002, seed=step), replicas=1)
    assert_set((reader := cluster.embed(**home)).store.fetch_all("m"), given)
    assert reader.metric("pulled_bytes_total") < MIB / 10


def test_a_first_pull_that_outlasts_many_versions_is_the_only_whole_one(
    cluster, scene, monkeypatch
):
    (publish, read), reader = scene, cluster.embed()
    publish(given := matrices(0, 3, (2048, 1024)))
    versions, pull_whole, once = [given], Transfer._pull_whole, threading.Lock()

    def overtaken(*arguments):
        with once:
            while len(versions) <= 2 * delta_log.STEPS:
                versions.append(stepped(versions[-1], 0.0005, seed=len(versions)))
                publish(versions[-1])
        pull_whole(*arguments)

    monkeypatch.setattr(Transfer, "_pull_whole", overtaken)
    with suppress(AssertionError):  # It gets the first version or the last.
        read(reader, given)
    assert len(versions) > 2 * delta_log.STEPS
    assert read(reader, versions[-1]) < 1.1 * reader.allocated()


def test_a_pull_that_every_version_outruns_has_one_kept_for_it(cluster, monkeypatch):
    publisher, reader = cluster.embed(), cluster.embed()
    versions, get_digests = [weights(0, 2)], Transfer.get_digests

    def overtaken(transfer):
        get_digests(transfer)
        assert len(versions) < 5
        versions.append(stepped(versions[-1], seed=len(versions)))
        publisher.store.publish("m", versions[-1], replicas=1)

    publisher.store.publish("m", versions[0], replicas=1)
    asleep(reader, monkeypatch)
    monkeypatch.setattr(Transfer, "get_digests", overtaken)
    assert_set(reader.store.fetch_all("m"), versions[1])


@pytest.mark.parametrize("limit", ["capacity", "quota"])
def test_a_server_with_room_for_one_version_patches_it(cluster, scene, limit):
    publish, read = scene
    publish(given := matrices(0, 3, (4096, 1024)))
    whole = read(probe := cluster.embed(), given)
    probe.server.stop()
    room = int(1.5 * whole)
    reader = cluster.embed(room if limit == "capacity" else "128MiB")
    if limit == "quota":
        reader.store.set_space("m", quota=room)
    read(reader, given)
    for step in range(3):
        until(lambda: not reader.store.pins())
        publish(given := stepped(given, 0.002, seed=step))
        assert read(reader, given) < 1.05 * whole
    until(lambda: reader.allocated() == whole)


@pytest.mark.parametrize("slow", ["publisher", "replica"])
@pytest.mark.parametrize("has_parent", [False, True])
def test_a_slow_source_sends_little(cluster, monkeypatch, slow, has_parent):
    publisher, replica = cluster.embed(), cluster.embed()
    publisher.store.publish("m", given := weights(0, 2, 24 * MIB), replicas=2)
    if has_parent:  # It takes the tree's second place, so the replica is the next one's parent.
        (sibling := cluster.embed()).store.fetch_all("m", copy=True)
        sibling.server.stop()
    laggard, arrays = {"publisher": publisher, "replica": replica}[slow], Reading.arrays

    def throttled(reading):
        if reading.pin.block.allocator is laggard.server._store.pool.heap.allocator:
            time.sleep(reading.nbytes / MIB)  # This is its rate, and no wait for a condition.
        return arrays(reading)

    monkeypatch.setattr(Reading, "arrays", throttled)
    before = laggard.metric("served_bytes_total")
    assert_set(cluster.embed().store.fetch_all("m"), given)
    assert laggard.metric("served_bytes_total") - before < 6 * MIB


def test_damage_from_one_of_several_sources_is_found(trio):
    publisher, *others = trio
    publisher.store.publish("m", given := weights(0, 2, 4 * MIB), replicas=2)
    bad, reader = sorted(others, key=lambda member: not member.allocated())
    until(lambda: "m/w0" in bad.server._store.catalog)
    bad.server._store.catalog.get("m/w0").holder.view()[5] ^= 1
    assert_set(reader.store.fetch_all("m"), given)
    until(lambda: bad.metric("damaged_copies_total") == 1)


@pytest.mark.parametrize("limit", ["capacity", "quota"])
def test_slow_deltas_never_take_the_next_publishs_room(cluster, monkeypatch, limit):
    publisher = cluster.embed("40MiB" if limit == "capacity" else "128MiB")
    if limit == "quota":
        publisher.store.set_space("m", quota=40 * MIB)
    publisher.server._store.pool.heap.room_wait_s = 0
    encode_all, given = codec.encode_all, weights(0, 4, 4 * MIB)
    monkeypatch.setattr(codec, "encode_all", lambda some: time.sleep(0.2) or encode_all(some))
    for step in range(4):
        publisher.store.publish("m", given := stepped(given, 0.002, seed=step), replicas=1)
    assert_set(publisher.store.fetch_all("m"), given)


def test_a_source_that_stumbles_once_goes_on(cluster, monkeypatch):
    publisher, _ = cluster.embed(), cluster.embed()
    publisher.store.publish("m", given := weights(0, 1, 24 * MIB), replicas=2)
    reader, slow = cluster.embed(), publisher.server._store.pool.heap.allocator
    arrays, stumbles = Reading.arrays, [1.0]

    def throttled(reading):
        if reading.pin.block.allocator is slow:
            time.sleep(reading.nbytes / MIB)
        elif reading.tensor.geometry.offset + reading.nbytes == 24 * MIB and stumbles:
            time.sleep(stumbles.pop())
        return arrays(reading)

    before = publisher.metric("served_bytes_total")
    monkeypatch.setattr(Reading, "arrays", throttled)
    assert_set(reader.store.fetch_all("m"), given)
    assert publisher.metric("served_bytes_total") - before < 6 * MIB


def test_failed_publishes_push_out_no_deltas(cluster, monkeypatch):
    publisher, reader = cluster.embed(), cluster.embed()
    asleep(reader, monkeypatch)
    publisher.store.publish("m", given := weights(0), replicas=1)
    reader.store.fetch_all("m", copy=True)
    publisher.store.publish("m", given := stepped(given, 0.002), replicas=1)

    def lose(*_):
        raise tensord.Conflict("it has lost a race")

    monkeypatch.setattr(Commits, "commit", lose)
    for step in range(delta_log.STEPS + 1):
        with pytest.raises(tensord.Conflict):
            publisher.store.publish("m", stepped(given, 0.002, seed=step + 1), replicas=1)
    assert_set(reader.store.fetch_all("m", copy=True), given)
    assert reader.metric("pulled_bytes_total") < 4.1 * MIB


def test_deltas_are_applied_with_no_room_to_keep_them(cluster):
    publisher, reader = cluster.embed(), cluster.embed(int(34.5 * MIB))
    for given in (first := weights(0, 32, MIB), stepped(first, 0.002)):
        until(lambda: not reader.store.pins())
        publisher.store.publish("m", given, replicas=1)
        assert_set(reader.store.fetch_all("m", copy=True), given)
    assert reader.metric("pulled_bytes_total") < 33 * MIB


def test_a_first_pull_has_its_version_kept_before_it_waits_for_a_parent(cluster, monkeypatch):
    publisher, *parents, child = (cluster.embed() for _ in range(4))
    publisher.store.publish("m", (versions := [weights(0, 2, 4 * MIB)])[0], replicas=1)
    for member in (*parents, child):
        asleep(member, monkeypatch)
    for parent in parents:
        parent.store.fetch_all("m", copy=True)
    get_digests = Transfer.get_digests

    def late(transfer):
        while len(versions) < delta_log.STEPS + 3:
            versions.append(stepped(versions[-1], 0.0005, seed=len(versions)))
            publisher.store.publish("m", versions[-1], replicas=1)
        get_digests(transfer)

    monkeypatch.setattr(Transfer, "get_digests", late)
    child.store.fetch_all("m", copy=True)
    assert_set(child.store.fetch_all("m", copy=True), versions[-1])
    assert child.metric("pulled_bytes_total") < 9 * MIB
