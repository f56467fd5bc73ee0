"""No version goes that no user has deleted, and none that a user has deleted comes back."""

import shutil
import tempfile

import numpy as np
import pytest

import tensord
from clusters import Cluster, assert_set, free_port, succeeds, weights
from harness import MIB, until
from tensord_server.cluster import publisher
from tensord_server.cluster.view import Record, View


def publish(member, step, replicas=1, nbytes=8, prefix="m", **options):
    options = {"attrs": {"step": str(step)}, "replicas": replicas, "keep": 3, **options}
    value = {"w": np.full(nbytes, step, "uint8")}
    return succeeds(lambda: member.store.publish(prefix, value, **options))


def steps(member, prefix="m"):
    return [int(one.attrs["step"]) for one in succeeds(lambda: member.store.history(prefix))]


def steps_here(member, prefix="m"):
    """Those that the server itself has, once it has the newest."""
    store = member.store
    newest = succeeds(lambda: store.fetch_all(prefix, copy=True)).revision
    here = {newest, *(one.revision for one in store.retained() if one.prefix == prefix)}
    return [int(one.attrs["step"]) for one in store.history(prefix) if one.revision in here]


@pytest.fixture(params=["data_dir", "memory_dir"])
def home(request, shm):
    """Makes the options with which a server comes back at its address, with its tensors."""
    return lambda name: {request.param: f"{shm}/{name}", "listen": f"127.0.0.1:{free_port()}"}


@pytest.fixture(autouse=True)
def shm():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def back_up(etcd, folder):
    etcd.stop()
    shutil.copytree(etcd.data, folder / "backup")
    etcd.start()


def restore(etcd, folder):
    etcd.stop()
    shutil.rmtree(etcd.data)
    (folder / "backup").rename(etcd.data)
    etcd.start()


def test_a_follower_keeps_its_versions_when_the_newest_is_lost(cluster, home):
    trainer, follower = cluster.embed(), cluster.embed(**(options := home("b")))
    revisions = []
    for step in (1, 2, 3):
        revisions.append(publish(trainer, step))
        follower.store.fetch_all("m")
    follower.server.stop()
    publish(trainer, 4)
    trainer.server.stop()
    follower = cluster.embed(**options)
    with pytest.raises(tensord.Unavailable, match=", ".join(map(str, revisions[::-1]))):
        follower.store.fetch_all("m")
    assert steps(follower) == [3, 2, 1]
    for step, revision in enumerate(revisions, 1):
        assert follower.store.fetch_all("m", revision=revision)["w"][0] == step
    follower.store.rollback("m", revisions[2])
    assert cluster.embed().store.fetch_all("m")["w"][0] == 3


def test_a_rollback_and_a_publish_that_race_both_commit(cluster, monkeypatch):
    first, second = cluster.embed(), cluster.embed()
    good = first.store.publish("m", weights(0), replicas=1, keep=5)
    first.store.publish("m", weights(0) | {"w0": [1]}, replicas=1)

    def seal_then_publish(*given, seal=publisher.seal):
        seal(*given)
        monkeypatch.undo()
        first.store.publish("m", weights(1), replicas=1)

    monkeypatch.setattr(publisher, "seal", seal_then_publish)
    first.store.rollback("m", good)
    assert_set(second.store.fetch_all("m"), weights(0))
    assert len(first.store.history("m")) == 4


def test_an_append_through_an_alias_leaves_a_version_to_roll_back_to(cluster):
    store = cluster.embed().store
    good = store.publish("m", weights(0), replicas=1, keep=3)
    mine = store["m/w0"][:].save("mine")
    store.publish("m", weights(1), replicas=1)
    mine.append(np.zeros(1, "uint8"))
    store.rollback("m", good)
    assert_set(store.fetch_all("m"), weights(0))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("limit", ["capacity", "quota"])
def test_a_full_follower_drops_only_its_oldest_version(cluster, limit, replicas):
    trainer, follower = cluster.embed(), cluster.embed("24MiB" if limit == "capacity" else "64MiB")
    if limit == "quota":
        follower.store.set_space("m", quota="24MiB")
    for step in range(6):
        publish(trainer, step, replicas, 7 * MIB)
        assert steps_here(follower) == list(range(step + 1))[::-1][:3]


def test_a_set_that_is_published_anew_has_none_of_the_deleted_history(cluster, home):
    first, second = cluster.embed(), cluster.embed(**(options := home("b")))
    old = [publish(first, step, 2) for step in (1, 2)]
    second.server.stop()
    first.store.delete_all("m")
    publish(first, 3)
    second = cluster.embed(**options)
    assert steps(second) == steps_here(second) == [3]
    assert not second.store.retained()
    with pytest.raises(tensord.NotFound):
        second.store.rollback("m", old[1])


def test_history_stays_in_order_through_a_restore_of_etcd(own_cluster, home, tmp_path):
    first, second = own_cluster.embed(), own_cluster.embed(**(options := home("b")))
    publish(first, 1, 2), publish(first, 2, 2)
    second.server.stop()
    back_up(own_cluster.etcd, tmp_path)
    publish(first, 3)
    restore(own_cluster.etcd, tmp_path)
    second = own_cluster.embed(**options)
    assert steps(first) == [3, 2, 1]
    until(lambda: steps(second) == steps_here(second) == [3, 2, 1])


def test_a_server_that_is_down_through_a_restore_keeps_what_etcd_lost(own_cluster, home, tmp_path):
    other, owner = own_cluster.embed(), own_cluster.embed(**(options := home("a")))
    publish(owner, 1), publish(owner, 1, prefix="deleted")
    back_up(own_cluster.etcd, tmp_path)
    publish(owner, 2), publish(owner, 5, prefix="new")
    owner.server.stop()
    restore(own_cluster.etcd, tmp_path)
    publish(other, 9, prefix="later")  # The clock passes every revision that was lost.
    other.store.delete_all("deleted")
    owner = own_cluster.embed(**options)
    assert (steps(owner), steps(owner, "new")) == ([2, 1], [5])
    assert "deleted/w" not in owner.store
    until(lambda: len(other.store.cluster().sets[1].holders) == 1)
    assert (steps(other), steps_here(other)) == ([2, 1], [2])


@pytest.mark.parametrize("theirs", ["a/m", "a", "a/m/inner"])
def test_a_start_in_the_wrong_cluster_loses_nothing(cluster, etcd, home, theirs):
    member = cluster.embed(**(options := home("a")))
    revisions = [publish(member, step, prefix="a/m") for step in (1, 2)]
    member.server.stop()
    with Cluster(etcd) as wrong:
        publish(wrong.embed(), 7, prefix=theirs)
        stray = wrong.embed(**options)
        assert steps(stray, theirs) == steps_here(stray, theirs) == [7]
        (found,) = stray.store.list("lost+found")
        assert steps(stray, found.name.removesuffix("/w")) == [2, 1]
    member = cluster.embed(**options)
    assert [one.revision for one in member.store.history("a/m")] == revisions[::-1]
    until(lambda: member.store.cluster().sets[0].state == "ok")
    assert cluster.embed().store.fetch_all("a/m")["w"][0] == 2


def test_joined_gaps_never_hide_a_present_set():
    sets = {"m": Record("m", "", "", 1, "cpu", 0, 0, revision=20)}
    view = View(clock={"": 1000}, gaps={"": [(n, n + 10) for n in range(0, 1000, 10)]}, sets=sets)
    put = view.gaps_after(2000, 995)
    (gaps,) = view.after([(put.key, put.value.encode(), 1)], 1).gaps.values()
    assert len(gaps) == 64
    for revision, is_in_gap in [(20, False), (995, False), (5, True), (25, True), (1500, True)]:
        assert any(low < revision < high for low, high in gaps) == is_in_gap


def test_a_clean_stop_is_no_warning(cluster, caplog):
    caplog.set_level("INFO")
    first, second = cluster.embed(), cluster.embed()
    until(lambda: len(first.store.cluster().servers) == 2)
    second.server.stop()
    until(lambda: "has left the cluster" in caplog.text)
    assert {x.levelname for x in caplog.records if "has left" in x.message} == {"INFO"}


def test_a_refused_rollback_leaves_the_set_sealed(cluster):
    store = cluster.embed().store
    good = store.publish("m", weights(0), replicas=1, keep=3)
    store.publish("m", weights(0) | {"w0": [1]}, replicas=1)
    mine = store["m/w1"][:].save("mine")
    with pytest.raises(tensord.Conflict):
        store.rollback("m", good, if_revision=good)
    with pytest.raises(tensord.Conflict):
        mine.fill(9)


def test_a_follower_keeps_its_last_version_unless_dropping_it_helps_a_reader(cluster):
    trainer, follower = cluster.embed(), cluster.embed("24MiB")
    first = publish(trainer, 1, nbytes=13 * MIB)
    follower.store["m/w"][:].save("alias")
    publish(trainer, 2, nbytes=13 * MIB)
    with pytest.raises(tensord.OutOfMemory):
        follower.store.fetch_all("m")
    follower.store.delete("alias")
    failures = follower.metric("pull_failures_total")
    publish(trainer, 3, nbytes=13 * MIB)
    until(lambda: follower.metric("pull_failures_total") > failures)
    assert follower.store.fetch_all("m", revision=first, copy=True)["w"][0] == 1
    assert follower.store.fetch_all("m")["w"][0] == 3


@pytest.mark.parametrize(("max_tensors", "count"), [(25, 2), (15, 1)])
def test_a_follower_at_its_limit_on_names_drops_its_oldest(cluster, max_tensors, count):
    trainer, follower = cluster.embed(), cluster.embed(max_tensors=max_tensors)
    for seed in range(4):
        trainer.store.publish("m", weights(seed, 10, 8), replicas=2, keep=3)
        assert_set(follower.store.fetch_all("m"), weights(seed, 10, 8))
    assert len(follower.store.retained()) == count - 1
