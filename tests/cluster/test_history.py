"""Drafts, history and partial reads with `replicas`."""

import numpy as np
import pytest

import tensord
from clusters import assert_set, holders, matrices, publish_from, weights
from harness import assert_same, until


def test_a_draft_spreads_and_any_server_reads_its_parts(trio):
    whole = weights(0)["w0"].reshape(1024, 1024)
    terms = {"tag": "t", "writers": 2, "replicas": 2}
    drafts = [trio[0].store.draft("set", rank=r, wait=bool(r), **terms) for r in range(2)]
    for rank, draft in enumerate(drafts):
        half = tensord.Shard(whole[:, rank * 512 :][:, :512], (0, rank * 512), whole.shape)
        draft.put_all({"w": half, "tied": half})
        revision = draft.finish()
    assert len(holders(trio[0], "set")) == 2
    for member in trio:
        with member.store.open("set") as version:
            assert version.revision == revision
            assert_same(version.fetch("tied", np.s_[5:, 500:600]), whole[5:, 500:600])
    assert [member.allocated() for member in trio].count(whole.nbytes) == 2
    assert min(member.allocated() for member in trio) < whole.nbytes / 10


def test_a_rollback_reaches_all_servers(trio):
    first, second, late = (member.store for member in trio)
    good = first.publish("set", weights(0), replicas=2, keep=3, attrs={"is": "good"})
    second.fetch_all("set")
    bad = first.publish("set", weights(1), replicas=2)
    for store in (first, second):
        assert [version.revision for version in store.history("set")] == [bad, good]
        assert_set(store.fetch_all("set", revision=good), weights(0))
    with pytest.raises(tensord.Conflict):
        second.rollback("set", good, if_revision=good)
    new = second.rollback("set", good)
    for store in (first, second, late):
        found = store.fetch_all("set", copy=True)
        assert (found.revision, found.attrs) == (new, {"is": "good"})
        assert_set(found, weights(0))
    assert trio[1].allocated() == 8 << 20
    first.delete_all("set")
    until(lambda: not any(member.allocated() for member in trio))


def test_an_open_version_outlives_its_replica(trio):
    trio[0].store.publish("set", weights(0), replicas=1)
    with trio[1].store.open("set", whole=True) as version:
        trio[0].store.publish("set", weights(1), replicas=3)
        assert_set(trio[1].store.fetch_all("set", copy=True), weights(1))
        assert_set(dict(version.items(copy=True)), weights(0))
    until(lambda: trio[1].allocated() == 4 << 20)


def test_history_and_rollback_mean_the_same_on_a_server_that_has_had_nothing(trio):
    publisher, _, late = trio
    revisions = [
        publisher.store.publish("set", weights(n), replicas=1, keep=3, attrs={"n": str(n)})
        for n in range(4)
    ]
    assert late.store.history("set") == publisher.store.history("set")
    assert [one.revision for one in late.store.history("set")] == revisions[:0:-1]
    with pytest.raises(tensord.NotFound, match=f"it has {revisions[3]}, {revisions[2]}"):
        late.store.fetch_all("set", revision=revisions[0])
    new = late.store.rollback("set", revisions[1])
    assert late.allocated() == late.metric("pulls_total") == 0
    assert_set(old := late.store.fetch_all("set", revision=revisions[2]), weights(2))
    assert (old.revision, old.attrs) == (revisions[2], {"n": "2"})
    assert_set(found := late.store.fetch_all("set"), weights(1))
    assert found.revision == new


def test_a_server_that_skipped_versions_keeps_none_that_the_set_has_let_go(trio, monkeypatch):
    publisher, reader, _ = trio
    monkeypatch.setattr(reader.server._node._reconciler, "_pull_what_is_due", lambda: None)
    for step in range(5):
        publisher.store.publish("set", weights(step), replicas=1, keep=2)
        if step in (0, 4):
            reader.store.fetch_all("set", copy=True)
    assert not reader.store.retained()
    assert reader.store.history("set") == publisher.store.history("set")


@pytest.mark.parametrize("end", ["replaced", "aged", "deleted"])
def test_a_version_that_is_open_elsewhere_stays_on_its_holder(cluster, trio, end):
    publisher, reader, _ = trio
    publisher.store.publish("set", weights(0), replicas=1, keep=2 if end == "aged" else 1)
    with reader.store.open("set") as version:
        for step in (1, 2, 3):
            publisher.store.publish("set", weights(step), replicas=1)
        if end == "deleted":
            publisher.store.delete_all("set")
        assert_set(dict(version.items(copy=True)), weights(0))
    left = {"replaced": 4 << 20, "aged": 8 << 20, "deleted": 0}[end]
    until(lambda: (publisher.allocated(), reader.allocated()) == (left, 0))
    assert not cluster.keys("opened") | cluster.keys("unwatched/opens")


def test_an_open_version_stays_on_a_server_that_had_only_read_it(trio):
    publisher, follower, reader = trio
    publisher.store.publish("set", weights(0), replicas=1)
    follower.store.fetch_all("set", copy=True)
    publisher.server.stop()
    with reader.store.open("set") as version:
        follower.store.publish("set", weights(1), replicas=1)
        assert_set(dict(version.items()), weights(0))


def test_an_open_version_outlives_its_time_to_live(trio):
    trio[0].store.publish("set", weights(0), replicas=1, ttl=2)
    with trio[1].store.open("set") as version:
        until(lambda: not trio[0].allocated())
        assert_set(dict(version.items()), weights(0))


def test_the_only_shard_of_an_older_version_cannot_be_dropped(trio):
    old = publish_from(trio[:2], matrices(0), "set", keep=2)
    trio[0].store.publish("set", matrices(1), replicas=1)
    with pytest.raises(tensord.Conflict, match="older versions"):
        trio[1].store.drop_replica("set")
    assert_set(trio[2].store.fetch_all("set", revision=old), matrices(0))


def test_an_older_tree_is_read_on_any_server(trio):
    old, _ = (
        trio[0].store.publish_tree("set", {"n": [np.arange(n)]}, replicas=1, keep=2) for n in (3, 4)
    )
    assert trio[1].store.fetch_tree("set", revision=old)["n"][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_follower_that_retains_a_version_pulls_nothing_for_a_rollback_to_it(trio, hosts):
    follower, revisions = trio[2], []
    for seed in range(2):
        revisions.append(publish_from(trio[:hosts], matrices(seed), "set", keep=2))
        follower.store.fetch_all("set", copy=True)
    before = follower.metric("pulled_bytes_total")
    trio[0].store.rollback("set", revisions[0])
    assert_set(follower.store.fetch_all("set"), matrices(0))
    assert follower.metric("pulled_bytes_total") == before
