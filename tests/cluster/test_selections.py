"""A server pulls only what its readers read, and keeps that as a cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from clusters import assert_set, holders, matrices, publish_from, selected, stepped, weights
from harness import KIB, MIB, assert_same, random_bytes, until
from tensord_server.cluster import selections

COLUMNS = {"w0": np.s_[:, 256:512], "w1": np.s_[:, :256]}
ROWS = {"w0": np.s_[128:256], "w1": np.s_[:128]}


@pytest.fixture(params=["one server", "rows", "columns"])
def publish(request, cluster):
    """Publishes the set "m" from two ranks, on one server or on two."""
    first = cluster.embed()
    members = [first, first if request.param == "one server" else cluster.embed()]
    return lambda given, **more: publish_from(
        members, given, axis=int(request.param == "columns"), **more
    )


def pulled(member):
    return member.metric("pulled_bytes_total")


@pytest.mark.parametrize("mine", [COLUMNS, ROWS], ids=["columns", "rows"])
def test_a_follower_gets_its_boxes_and_then_their_deltas_unasked(cluster, publish, mine):
    reader, given = cluster.embed(), matrices(0)
    revision = publish(given)
    with tensord.follow(reader.store, "m", select=mine, timeout=30) as follower:
        assert_set(found := next(follower), selected(given, mine))
        assert (found.revision, pulled(reader), reader.allocated()) == (revision, MIB / 2, MIB / 2)
        with tensord.connect(reader.address) as other:
            assert_set(other.fetch_all("m", select=mine), selected(given, mine))
        assert (reader.metric("pulls_total"), reader.allocated()) == (1, MIB / 2)
        for step in (1, 2):
            before, last = pulled(reader), found
            revision = publish(given := stepped(given, seed=step) | {"w1": given["w1"]})
            until(lambda step=step: reader.metric("pulls_total", cause="follow") == step)
            assert_set(found := next(follower), selected(given, mine))
            assert (found.revision, found["w1"] is last["w1"]) == (revision, True)
            assert pulled(reader) - before < MIB / 4 / 15
    del found, last
    until(lambda: reader.allocated() == MIB / 2)
    assert reader.metric("mismatches_total") == 0


READS = {
    "a slice": lambda store: store["m/w1"][8:16].fetch(),
    "a step": lambda store: store["m/w1"][15:7:-1].fetch()[::-1],
    "an expression": lambda store: (store["m/w1"][8:16, None] + 0).fetch()[:, 0],
    "select": lambda store: store.fetch_all("m", select={"w1": np.s_[8:16]})["w1"],
    "open": lambda store: store.open("m").fetch("w1", np.s_[8:16]),
}


def test_a_read_of_eight_rows_pulls_eight_rows(cluster, publish):
    reader = cluster.embed()
    for seed, (name, read) in enumerate(READS.items()):
        publish(given := matrices(seed))
        assert_same(read(reader.store), given["w1"][8:16])
        assert pulled(reader) == (seed + 1) * 16 * KIB, name


def test_reads_by_name_pull_those_members(cluster, publish):
    reader, given = cluster.embed(), matrices(0, 4)
    publish(given | {"sub/a": given["w3"], "sub/b": (small := np.arange(4)[None])})
    reader.store.feed("own", [1])
    assert_same(reader.store.fetch("m/w0"), given["w0"])
    found = reader.store.fetch_many(["m/w1", "own", "m/sub/b", "m/w1"])
    assert_set(dict(enumerate(found)), dict(enumerate([given["w1"], [1], small, given["w1"]])))
    twice = reader.store["m/w2"]
    assert_same((twice[0] + twice[1]).fetch(), given["w2"][0] + given["w2"][1])
    assert_set(reader.store.fetch_all("m/sub", select={"b": np.s_[:, 1:]}), {"b": small[:, 1:]})
    with reader.store.open("m/sub") as version:
        assert (list(version), version.fetch("b", (0, -1))) == (["a", "b"], 3)
    assert pulled(reader) < 3.01 * MIB
    for call in (reader.store.fetch, reader.store.open):
        with pytest.raises(tensord.NotFound):
            call("m/absent")
    assert_set(reader.store.fetch_all("m/sub"), {"a": given["w3"], "b": small})


def test_fetch_into_takes_deltas_from_its_second_version_on(cluster, publish):
    reader, given = cluster.embed(), matrices(0)
    halves = [np.empty((512, 100), "u2") for _ in range(2)]
    targets = [
        ("w0", tensord.Shard(x, (0, at), (512, 1024)))
        for x, at in zip(halves, (0, 480), strict=True)
    ]
    for step in range(3):
        revision = publish(given := stepped(given, seed=step))
        assert reader.store.fetch_into("m", targets, strict=False) == revision
        assert_same(np.hstack(halves), np.hstack([given["w0"][:, :100], given["w0"][:, 480:580]]))
    assert pulled(reader) < 1.2 * 200 * KIB


def test_a_selection_follows_a_change_of_shapes_and_of_the_writers(cluster):
    *writers, reader = [cluster.embed() for _ in range(4)]
    mine, given = {"w0": np.s_[-300:, 100:]}, matrices(0)
    for hosts, axis, shape in [
        (2, 0, None),
        (3, 0, None),
        (3, 1, None),
        (1, 0, (400, 300)),
        (2, 0, (9, 9)),
    ]:
        given = matrices(1, shape=shape) if shape else stepped(given)
        publish_from(writers[:hosts], given, axis=axis)
        assert_set(reader.store.fetch_all("m", select=mine, copy=True), selected(given, mine))
    assert reader.metric("damaged_copies_total") == 0


def test_eight_servers_that_select_the_same_take_two_copies_from_the_writers(cluster):
    writers, readers = ([cluster.embed("32MiB") for _ in range(count)] for count in (2, 8))
    given = matrices(0, 2, (2048, 1024))

    def read(member):
        assert_set(member.store.fetch_all("m", select=COLUMNS, copy=True), selected(given, COLUMNS))

    for step in (1, 2):
        publish_from(writers, given := stepped(given, seed=step))
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(read, readers))
        assert sum(member.metric("served_for_bytes_total") for member in writers) == step * 4 * MIB
    assert max(map(pulled, readers)) < 2.1 * MIB
    for member in writers:
        member.server.stop()
    read(cluster.embed())  # The others that select the same are its last resort.


def test_a_bad_selection_names_its_key_and_pulls_nothing(cluster, publish):
    reader = cluster.embed()
    publish(matrices(0))
    for key, index in (("absent", ...), ("w0", np.s_[:, :, :]), ("w0", np.s_[::2])):
        with pytest.raises(tensord.InvalidArgument, match=f"cannot select from '{key}'"):
            reader.store.fetch_all("m", select={"w1": ..., key: index})
    assert reader.metric("pulls_total") == 0


@pytest.mark.parametrize("limit", ["capacity", "quota"])
def test_selections_give_way_least_recently_used_first_and_not_in_vain(cluster, publish, limit):
    reader = cluster.embed("16MiB" if limit == "capacity" else "64MiB")
    if limit == "quota":
        reader.store.set_space("m", quota="16MiB")
    publish(given := matrices(0, 8, (2048, 1024)))

    def read(*keys, copy=True):
        before = pulled(reader)
        assert_set(
            found := reader.store.fetch_all("m", select=keys, copy=copy),
            {k: given[k] for k in keys},
        )
        return found if not copy else (pulled(reader) - before) // MIB

    pinned = read("w0", copy=False)
    assert [read("w1"), read("w2"), read("w1")] == [4, 4, 0]
    with pytest.raises(tensord.OutOfMemory):
        read("w3", "w4", "w5", "w6")
    assert reader.allocated() == 12 * MIB
    until(lambda: len(reader.store.pins()) == 1)
    assert read("w3") + read("w4") == 8
    assert [read("w0"), read("w4"), read("w2")] == [0, 0, 4]
    assert_set(pinned, {"w0": given["w0"]})


def test_an_idle_selection_goes_unless_it_is_pinned(cluster, publish, monkeypatch):
    reader = cluster.embed(lease=2)
    publish(matrices(0))
    pinned = reader.store.fetch_all("m", select=["w0"])
    reader.store.fetch_all("m", select=["w1"], copy=True)
    monkeypatch.setattr(selections, "IDLE_S", 0.01)
    until(lambda: reader.allocated() == MIB)
    assert len(reader.server._node.copies.selections) == 1
    del pinned
    until(lambda: not reader.allocated())


def test_a_surplus_replica_is_a_cache_and_a_needed_one_is_not(cluster):
    publisher, reader = cluster.embed("16MiB"), cluster.embed("16MiB")
    for prefix in ("old", "new"):
        publisher.store.publish(prefix, weights(0, 6), replicas=1)
        reader.store.fetch_all(prefix, copy=True)
    until(lambda: not reader.store.pins())
    reader.store.feed("own", random_bytes(8 * MIB))
    assert (holders(reader, "old"), len(holders(reader, "new"))) == ({publisher.address}, 2)
    with pytest.raises(tensord.OutOfMemory):
        publisher.store.feed("own", random_bytes(12 * MIB))
    assert len(holders(reader, "new")) == 2
    publisher.store.feed("own", random_bytes(8 * MIB))
    assert holders(reader, "new") == {reader.address}
    with pytest.raises(tensord.OutOfMemory):
        reader.store.feed("more", random_bytes(6 * MIB))


def test_a_replica_that_alone_has_a_retained_version_is_no_cache(cluster):
    publisher, reader = cluster.embed("16MiB"), cluster.embed()
    first, _ = (publisher.store.publish("m", weights(n, 6), replicas=1, keep=2) for n in range(2))
    reader.store.fetch_all("m")
    with pytest.raises(tensord.OutOfMemory):
        publisher.store.feed("own", random_bytes(8 * MIB))
    assert_set(reader.store.fetch_all("m", revision=first), weights(0, 6))


def test_no_replica_goes_for_the_sake_of_a_server_that_has_just_died(cluster):
    publisher, reader = cluster.spawn(lease=60), cluster.embed("16MiB")
    publisher.store.publish("m", given := weights(0, 8), replicas=1)
    reader.store.fetch_all("m", copy=True)
    publisher.kill()
    with pytest.raises(tensord.OutOfMemory):
        reader.store.feed("own", random_bytes(12 * MIB))
    with pytest.raises(tensord.Conflict):
        reader.store.drop_replica("m")
    assert_set(reader.store.fetch_all("m"), given)
