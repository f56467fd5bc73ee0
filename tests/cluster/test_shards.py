"""Drafts whose writers are on several servers, while nothing dies."""

import json
import tempfile

import numpy as np
import pytest

import tensord
from clusters import (
    assert_set,
    boxes_of,
    free_port,
    holders,
    matrices,
    publish_from,
    selected,
    stepped,
    succeeds,
    write_all,
)
from harness import MIB, assert_same, run_command, until
from tensord_server import Server


def served(members):
    return sum(member.metric("served_bytes_total") for member in members)


def test_each_server_keeps_its_own_boxes_and_any_reads_the_whole(cluster):
    *writers, reader = [cluster.embed() for _ in range(4)]
    given = matrices(0, 3, (301, 1024)) | {"thin": np.arange(2.0), "none": np.zeros((0, 3))}
    given["tied"] = given["w0"]
    whole = {"words": np.array(["é", ""], object), "step": np.array(7), "norm": np.ones(9)}

    def parts(rank):  # Each has the whole ones too, and the lowest rank's count.
        own = {"norm": whole["norm"] + rank, "words": np.array(["é" * (1 + rank), ""], object)}
        return boxes_of(given, rank, 3) | whole | own | {f"only{rank}": [rank]}

    (revision,) = set(write_all(writers, parts, lod={"w1": [[0, 1, 301]]}, attrs={"a": "b"}))
    assert served(writers) == 0
    assert all(0.55 * MIB < member.allocated() < 0.65 * MIB for member in writers)
    (listed,) = reader.store.cluster().sets
    assert (listed.shards, listed.state, listed.tensors) == (3, "ok", 12)
    assert set(listed.holders) == {member.address for member in writers}
    assert reader.store["m/w2"].shape == (301, 1024)
    assert reader.store.wait("m/w2") == revision
    assert reader.allocated() == 0
    for member in (reader, writers[1]):
        found = member.store.fetch_all("m")
        assert_set(found, given | whole | {f"only{rank}": [rank] for rank in range(3)})
        assert (found.revision, found.attrs, found.lod) == (
            revision,
            {"a": "b"},
            {"w1": [[0, 1, 301]]},
        )
        assert found["tied"] is found["w0"]
    assert "3 shards on" in run_command("cluster", "--address", reader.address).stdout
    del found
    assert reader.store.delete_all("m") == 12
    until(lambda: not any(member.allocated() for member in (*writers, reader)))
    until(lambda: not cluster.keys("unwatched"))


def test_ties_are_what_the_writers_declare(trio):
    a, b = matrices(0).values()

    def parts(rank):
        boxes = boxes_of({"a": a, "half": a if rank else a.copy(), "equal": a.copy()}, rank, 2)
        return boxes | ({"b": b, "like": b} if rank else {})

    assert len(set(write_all(trio[:2], parts))) == 1
    found = trio[2].store.fetch_all("m")
    assert_set(found, {"a": a, "half": a, "equal": a, "b": b, "like": b})
    assert [found[key] is found["a"] for key in ("half", "equal")] == [False, False]
    assert found["like"] is found["b"]


def test_ranks_that_all_have_everything_store_it_once(trio):
    given = matrices(0)
    assert len(set(write_all(trio, lambda _: given))) == 1
    until(lambda: [member.allocated() // MIB for member in trio] == [2, 0, 0])
    assert_set(trio[0].store.fetch_all("m"), given)
    assert trio[0].allocated() // MIB == 2


def test_a_job_moves_between_one_server_and_several(trio):
    first, second, reader = trio
    given = matrices(0)
    first.store.publish("m", {"own": [1]})
    for hosts in (
        [first, second],
        [first] * 2,
        [first] * 2,
        [first, second],
        [second] * 2,
        [second, first],
    ):
        given = stepped(given)
        terms = {"tag": "same", "writers": 2, "replicas": 1, "wait": False}
        for rank, host in enumerate(hosts):  # The first cannot know where the second will go.
            with host.store.draft("m", rank=rank, **terms) as draft:
                draft.put_all(boxes_of(given, rank, 2, axis=1))
        assert_set(found := reader.store.fetch_all("m", copy=True), given)
        assert found.revision == draft.revision
        assert reader.store.cluster().sets[0].shards == (2 if hosts[0] is not hosts[1] else 0)
        if hosts[0] is not hosts[1]:
            until(lambda: [member.allocated() // MIB for member in trio] == [1, 1, 2])


def test_each_shard_has_its_replicas_and_they_take_deltas(cluster):
    members, given = [cluster.embed() for _ in range(3)], matrices(0, 3)
    publish_from(members, given, replicas=2)
    assert all(1.99 * MIB < member.allocated() < 2.01 * MIB for member in members)
    assert served(members) == 3 * MIB
    publish_from(members, given := stepped(given) | {"w0": given["w0"]}, replicas=2)
    assert served(members) < 3.1 * MIB
    members[0].server.stop()
    spare = cluster.embed()
    assert_set(spare.store.fetch_all("m"), given)
    until(lambda: spare.store.cluster().sets[0].state == "ok")
    members[1].server.stop()
    assert_set(cluster.embed().store.fetch_all("m"), given)


def test_a_replica_goes_where_there_is_room(cluster):
    writers, given = [cluster.embed("8MiB") for _ in range(2)], matrices(0, 10)
    with pytest.raises(tensord.OutOfMemory, match="only 1 of the 2 replicas"):
        publish_from(writers, given, replicas=2)
    until(lambda: not any(member.allocated() for member in writers))
    roomy = cluster.embed()
    publish_from(writers, given, replicas=2)
    assert [member.allocated() // MIB for member in (*writers, roomy)] == [5, 5, 10]


def test_a_model_of_three_times_any_capacity_is_read_in_parts_and_rolled_back(cluster):
    members = [cluster.embed("16MiB") for _ in range(8)]
    good, bad = (matrices(seed, 6, (2048, 2048)) for seed in (0, 1))
    revision = publish_from(members, good, keep=2, attrs={"is": "good"})
    publish_from(members, bad)
    reader, mine = members[3], dict.fromkeys(good, np.s_[:, 100:164])
    with pytest.raises(tensord.OutOfMemory, match="whole capacity"):
        reader.store.fetch_all("m")
    assert_set(reader.store.fetch_all("m", select=mine, copy=True), selected(bad, mine))
    before = served(members)
    new = members[5].store.rollback("m", revision)
    assert [one.attrs for one in members[6].store.history("m")] == [{"is": "good"}, {}]
    assert_set(found := reader.store.fetch_all("m", select=mine, copy=True), selected(good, mine))
    assert (found.revision, served(members) - before) == (new, 1.5 * MIB)
    targets = {key: np.empty_like(value) for key, value in good.items()}
    assert cluster.embed("8MiB").store.fetch_into("m", targets) == new
    assert_set(targets, good)
    publish_from(members, {"w": np.arange(8)}, keep=1)
    until(lambda: members[0].allocated() < MIB)


@pytest.mark.parametrize(
    ("second", "kind", "cause"),
    [
        (tensord.Shard(np.zeros(3), [5], [8]), tensord.InvalidArgument, r"'w' has a gap.*\[4:5\]"),
        (tensord.Shard(np.zeros(5), [3], [8]), tensord.InvalidArgument, "overlap.*rank 0.*rank 1"),
        (tensord.Shard(np.zeros(4, "i8"), [4], [8]), tensord.InvalidArgument, "int64"),
        (np.zeros(129 * MIB, "u1"), tensord.OutOfMemory, "whole capacity"),
    ],
    ids=["gap", "overlap", "dtype", "room"],
)
def test_a_flaw_reaches_every_writer_and_the_old_version_stands(trio, second, kind, cause):
    revision = publish_from(trio[:2], old := matrices(0))
    before = [member.allocated() for member in trio]
    parts = [{"w": tensord.Shard(np.zeros(4), [0], [8])}, {"w": second}]
    for error in write_all(trio[:2], parts.__getitem__):
        with pytest.raises(tensord.TensordError, match=cause) as raised:
            raise error
        assert raised.type is kind or "too late" in str(error)
    until(lambda: [member.allocated() for member in trio] == before)
    assert_set(found := trio[2].store.fetch_all("m"), old)
    assert found.revision == revision


def test_the_rules_of_a_meeting_hold_across_servers(trio):
    first, second, third = (member.store for member in trio)
    terms = {"writers": 3, "replicas": 1}

    def begin(store, tag, rank, **more):
        return store.draft("m", tag=tag, rank=rank, **terms | more).begin()

    for tag, more, kind, cause in (
        ("twice", {"rank": 0}, tensord.Conflict, "rank 0 has come twice"),
        ("keep", {"rank": 1, "keep": 2}, tensord.InvalidArgument, "disagree on keep"),
    ):
        draft = begin(first, tag, 0)
        with pytest.raises(kind, match=cause):
            begin(second, tag, **more)
        with pytest.raises(kind, match=cause):
            draft.finish()
    waiting = begin(first, "late", 0)
    begin(second, "late", 1).abort("it is tired")
    for call in (waiting.finish, lambda: begin(third, "late", 2)):
        with pytest.raises(tensord.Conflict, match="rank 1 is gone, because it is tired"):
            call()
    drafts = [begin(first, "slow", 0), begin(second, "slow", 1, timeout=0.2)]
    with pytest.raises(tensord.Timeout, match="rank 2 never came"):
        drafts[1].finish()
    drafts[0].abort()
    revision = publish_from(trio, matrices(0), tag="late")  # A second attempt may have that tag.
    with pytest.raises(tensord.Conflict, match="if_revision"):
        publish_from(trio, matrices(1), if_revision=revision - 1)
    assert publish_from(trio, matrices(1), if_revision=revision, ttl=2) > revision
    until(lambda: not any(member.allocated() for member in trio))


def test_a_server_that_remembers_a_failure_chairs_a_draft_of_another_server_alone(trio):
    trio[0].store.draft("m", tag="t", writers=2, replicas=1).begin().abort()
    clients = [tensord.connect(trio[1].address) for _ in range(2)]
    for rank, client in enumerate(clients):
        with client.draft("m", tag="t", writers=2, rank=rank, replicas=1, wait=bool(rank)) as draft:
            draft.put_all(boxes_of(matrices(0), rank, 2))
    for client in clients:
        client.close()
    assert holders(trio[0], "m") == {trio[1].address}
    assert_set(trio[2].store.fetch_all("m"), matrices(0))


def test_ranks_on_several_servers_are_told_that_they_need_replicas(trio):
    for error in write_all(trio[:2], lambda rank: {f"w{rank}": [1]}, replicas=None):
        assert isinstance(error, tensord.InvalidArgument)
        assert f"rank 1 to {trio[1].address}" in str(error)
        assert "need a cluster, and replicas=N" in str(error)
    with Server({"cpu": "8MiB"}) as alone, tensord.connect(alone.address) as store:  # noqa: SIM117
        with pytest.raises(tensord.Timeout, match="need a cluster, and replicas=N"):
            store.draft("m", tag="t", writers=2, timeout=0.05).finish()


def test_shards_cannot_be_changed_and_count_against_their_set_s_space(trio):
    first = trio[0].store
    first.set_space("m", quota="3MiB")
    publish_from(trio[:2], matrices(0, 4))
    assert 2 * MIB < first.spaces()[0].charged_bytes < 2.01 * MIB
    with pytest.raises(tensord.OutOfMemory, match="the space 'm'"):
        publish_from(trio[:2], matrices(1, 4), tag="t")
    name = first.list("shards+")[-1].name
    for change in (
        lambda: first[name].fill(0),
        lambda: first.delete(name),
        lambda: first.delete_all("shards+"),
        lambda: first.feed("shards+/x", 1),
        lambda: first.drop_replica("m"),
    ):
        with pytest.raises(tensord.Conflict):
            change()
    assert_set(trio[2].store.fetch_all("m"), matrices(0, 4))


@pytest.mark.parametrize("kind", ["data_dir", "memory_dir"])
def test_shards_and_their_history_outlive_a_restart_of_every_server(cluster, kind):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        homes = [{kind: f"{folder}/{n}", "listen": f"127.0.0.1:{free_port()}"} for n in range(2)]
        members = [cluster.embed(**home) for home in homes]
        members[0].store.set_space("m", quota="64MiB")
        revisions = [publish_from(members, matrices(n), keep=2) for n in range(2)]
        publish_from(members, matrices(2), "deleted")
        for member in members:
            member.server.stop()
        reader = cluster.embed()
        with pytest.raises(tensord.Unavailable, match="no server holds all of its shards"):
            reader.store.fetch_all("m")
        assert reader.store.cluster().sets[1].state == "lost"
        reader.store.delete_all("deleted")
        Server({"cpu": "128MiB"}, **homes[0]).stop()  # Once outside the cluster.
        members = [cluster.embed(**home) for home in homes]
        for n, revision in enumerate(revisions):
            assert_set(
                succeeds(lambda r=revision: reader.store.fetch_all("m", revision=r)), matrices(n)
            )
        assert (
            members[0].store.spaces()[0].charged_bytes // MIB == members[0].allocated() // MIB == 2
        )
        before = reader.metric("pulled_bytes_total")
        publish_from(members, given := stepped(matrices(1)))
        assert_set(reader.store.fetch_all("m"), given)
        assert reader.metric("pulled_bytes_total") - before < MIB / 10
        for member in members:
            member.server.stop()


def test_a_damaged_shard_spreads_nothing_and_is_repaired(trio):
    publish_from(trio[:2], given := matrices(0), replicas=2)
    names = [info.name for info in trio[0].store.list("shards+") if "/w0@" in info.name]
    for name in names:  # Outside the box that is read, so only a check of the tile can tell.
        trio[0].server._store.catalog.get(name).holder.view()[-1] ^= 1
    assert_same(trio[0].store["m/w0"][:, :100].fetch(), given["w0"][:, :100])
    assert trio[0].metric("damaged_copies_total") == 2
    until(lambda: trio[2].store.cluster().sets[0].state == "ok")
    trio[1].server.stop()
    assert_set(trio[2].store.fetch_all("m"), given)


def test_etcd_has_no_manifest(cluster, trio):
    publish_from(trio, {f"w{n}": np.zeros(3) for n in range(500)})
    assert len(json.dumps(cluster.etcd.read(f"/{cluster.name}/"))) < 2000


def test_a_first_version_on_one_server_needs_no_more_room_than_it_takes(cluster):
    store, given = cluster.embed("64MiB").store, matrices(0, 1, (5 << 10, 4096))
    for rank in range(2):
        with store.draft("m", tag="t", writers=2, rank=rank, replicas=1, wait=False) as draft:
            draft.put_all(boxes_of(given, rank, 2, axis=1))
    assert_set(store.fetch_all("m"), given)
