"""Following a set, looking at it, giving a copy up, and deleting it."""

import json
import time
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, holders, succeeds, weights
from harness import MIB, assert_same, until
from tensord_server.cli.app import run


@pytest.fixture
def cli(capsys):
    def command(member, *arguments):
        status = run([*arguments, "--address", member.address])
        out, err = capsys.readouterr()
        return err if status else out

    return command


def test_revisions_of_two_servers_are_not_taken_for_each_other(trio):
    a, b, _ = (member.store for member in trio)
    a.publish("shared", weights(1), replicas=3)
    for member in trio[:2]:  # As after a publish by a server whose clock is ahead.
        member.store.fetch_all("shared")
        member.server._store.catalog.revision = 2**60
    assert a.publish("p", {"w": [1]}) == b.publish("p", {"w": [2]})
    assert b.fetch_all("p", since=a.fetch_all("p"))["w"].tolist() == [2]


@pytest.mark.parametrize("transport", ["local", "grpc"])
def test_since_reuses_the_members_that_did_not_change(cluster, transport):
    a, b = (cluster.embed(connect={"transport": transport}).store for _ in range(2))
    given = weights(1)
    a.publish("m", given, replicas=2)
    old = a.fetch_all("m")
    changed = {**given, "w1": given["w1"] + 1, "w2": given["w2"].reshape(2, -1)}
    revision = b.publish("m", changed, replicas=2)
    for store in (a, b):
        assert_set(new := store.fetch_all("m", since=old), changed)
        assert [key for key in new if new[key] is old[key]] == ["w0", "w3"]
        assert set(new.revisions.values()) == {revision}


@pytest.mark.parametrize("end", ["deleted", "replaced"])
def test_an_alias_may_be_written_once_no_set_has_its_bytes(trio, end):
    store = trio[0].store
    store.publish("m", {"w": np.zeros(4)}, replicas=1)
    alias = store["m/w"][:2].save("alias")
    store.publish("m", {"w": np.zeros(4), "more": 1}, replicas=1)
    with pytest.raises(tensord.Conflict):
        alias.fill(1)
    store.delete_all("m") if end == "deleted" else store.publish("m", {"w": np.ones(4)}, replicas=1)
    assert alias.fill(2).fetch().tolist() == [2, 2]
    store.publish("m", {"w": np.zeros(4)}, replicas=1)
    assert not store.fetch("m/w").any()


def test_meta_comes_from_the_manifest_alone(trio, cli):
    publisher, viewer, _ = trio
    tied = np.ones((3, 2), "f2")
    members = {"a": tied, "a/b": tied, "words": ["é"], **{f"n/{n}": n for n in range(2100)}}
    publisher.store.publish("m", members, replicas=1, lod={"a": [[0, 1, 3]]})
    viewer.store.feed("m", 1)

    def described(store, prefix):
        return [{**asdict(i), "holder_id": 0} for i in store.list(prefix) if i.name != "m"]

    for prefix in ("m", "m/a", "m/n/", "m/absent"):
        assert described(viewer.store, prefix) == described(publisher.store, prefix)
    assert viewer.store.list("m")[0].name == "m"
    a = viewer.store["m/a"]
    assert (a.is_shared_with("m/a/b"), a.is_shared_with("m/words")) == (True, False)
    assert "m/absent" not in viewer.store
    assert "lod 0     [0, 1, 3]" in cli(viewer, "stat", "m/a")
    assert "2,104 tensors" in cli(viewer, "ls", "m")
    assert (holders(viewer, "m"), viewer.metric("pulls_total")) == ({publisher.address}, 0)
    publisher.store.publish("m", {"a": np.ones(5)}, replicas=1)
    assert viewer.store["m/a"].shape == (5,)


def test_a_server_gives_up_a_copy_that_the_set_can_spare(trio, cli):
    publisher, reader, other = trio
    publisher.store.publish("m", given := weights(1), replicas=1)
    assert "must have 1 replicas" in cli(publisher, "drop-replica", "m")
    assert "no copy" in cli(other, "drop-replica", "m")
    assert "no cluster set" in cli(other, "drop-replica", "absent")
    held = reader.store.fetch_all("m")["w0"]
    assert "dropped" in cli(reader, "drop-replica", "m")
    assert (holders(other, "m"), reader.allocated()) == ({publisher.address}, MIB)
    assert_same(held, given["w0"])
    publisher.store.publish("m", given := weights(2), replicas=1)
    assert_set(other.store.fetch_all("m"), given)
    publisher.store.drop_replica("m")
    assert (holders(other, "m"), reader.metric("pulls_total")) == ({other.address}, 1)
    assert_set(reader.store.fetch_all("m"), given)


def test_rm_deletes_each_set_under_a_prefix(trio, cli):
    first, second, _ = trio
    for prefix in ("run/a", "run/b/c", "runner"):
        first.store.publish(prefix, weights(1, 2), replicas=1)
    second.store.feed("run/own", 1)
    assert cli(second, "rm", "-r", "run") == "deleted 5 tensors\n"
    assert [one.prefix for one in first.store.cluster().sets] == ["runner"]
    assert second.metric("pulls_total") == 0


def test_the_page_and_top_show_the_servers_and_the_sets(trio, cli):
    first = trio[0]
    first.store.publish("<b>policy", weights(1), replicas=2)
    page, frame = first.page("").decode(), cli(first, "top")
    assert all(member.address in page and member.address in frame for member in trio)
    assert (
        "<code>&lt;b&gt;policy</code>"
        in page.partition('id="cluster"')[2].partition("</section")[0]
    )
    assert "<b>policy  " in frame
    assert json.loads(cli(first, "top", "--json"))["cluster"]["sets"][0]["replicas"] == 2


def test_a_time_to_live_runs_on_through_a_restart_of_etcd(own_cluster, monkeypatch):
    store = own_cluster.embed().store
    store.publish("m", weights(1), replicas=1, ttl=3600)
    own_cluster.etcd.stop()
    own_cluster.etcd.start()
    succeeds(lambda: store.fetch_all("m"))
    later = SimpleNamespace(time=lambda: time.time() + 3601)
    monkeypatch.setattr("tensord_server.cluster.view.time", later, raising=False)
    with pytest.raises(tensord.NotFound):
        succeeds(lambda: store.fetch_all("m"))
    assert own_cluster.keys("sets") == {}


def test_an_etcd_without_its_gateway_is_named(tmp_path):
    with Etcd(tmp_path, wait=False, **{"enable-grpc-gateway": "false"}) as etcd, Cluster(etcd) as c:
        store = c.embed().store
        until(lambda: "gateway off" in refusal(store))


def test_an_etcd_with_users_is_named(own_cluster):
    etcd = own_cluster.etcd
    etcd.post("auth/user/add", name="root", password="secret")
    etcd.post("auth/role/add", name="root")
    etcd.post("auth/user/grant", user="root", role="root")
    etcd.post("auth/enable")
    assert "has users enabled" in refusal(own_cluster.embed().store)


def refusal(store):
    with pytest.raises(tensord.Unavailable) as error:
        store.cluster()
    return str(error.value)
