"""What a server finds in the folder of one that was killed or stopped."""

import shutil
import signal
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, holders, stepped, weights
from gpu.gpus import doubled
from harness import MIB, assert_same, random_bytes, until
from restarts.support import dump
from snapshots.support import PLACES, check_populated, pack_bytes, populate, serving
from tensord_server import Server

STORED = Path(__file__).with_name("version1.tar.gz")


def with_history(store):
    for step in range(4):
        store.publish(
            "policy", {"w": np.full(3, step), "same": ["é"]}, attrs={"step": str(step)}, keep=3
        )
    store.rollback("policy", store.history("policy")[2].revision)
    store["policy/w"].fill(9)


def check_history(store):
    versions = [store.fetch_all("policy", revision=v.revision) for v in store.history("policy")]
    assert [(one.attrs["step"], one["w"][0], one["same"][0]) for one in versions] == [
        *(("1", 9, "é"), ("3", 3, "é"), ("2", 2, "é"))
    ]
    store.publish("policy", {})
    assert len(store.history("policy")) == 3
    store.delete_all("policy")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("transport", ["local", "remote", "grpc"])
def test_everything_is_there_at_its_revision(host, transport, how):
    with host.connect(transport=transport) as store:
        populate(store)
        with_history(store)
        before, used, last = dump(store), store.stats().allocated_bytes, store.wait("policy")
        for _ in range(2):
            host.restart(how)
            assert (dump(store), store.stats().allocated_bytes) == (before, used)
        check_history(store)
        check_populated(store)
        assert store.feed("next", 1).revision > last


def test_a_stored_folder_of_version_1_opens(folder):
    """It was made by `populate` and `with_history`, and its server was killed amid a write."""
    with tarfile.open(STORED) as archive:
        archive.extractall(folder, filter="data")
    with Server(PLACES, memory_dir=folder) as server, tensord.connect(server.address) as store:
        assert store.fetch("written").tolist() == [0, 5, 5, 0]
        store.delete("written")
        store.feed("on disk/é", np.arange(3.0), place="disk")  # That file lies elsewhere.
        check_history(store)
        check_populated(store)


def test_times_to_live_go_on(host):
    with host.connect() as store:
        store.feed("brief", 1, ttl=0.3)
        store.feed("lasting", 1, ttl=100)
        store.publish("set", {"w": 1}, ttl=0.3)
        store.feed("gone", 1, ttl=0.01)
        until(lambda: "gone" not in store)
        store.feed("gone", 2)
        fed = time.monotonic()
        host.stop(signal.SIGKILL)
        until(lambda: time.monotonic() > fed + 0.3)
        host.start()
        assert (list(store), store.retained()) == (["gone", "lasting"], [])
        assert 50 < store["lasting"].info.ttl < 99.7


def test_spilled_tensors_stay_on_the_disk(make_host):
    host = make_host("--place", "disk=64MiB", capacity="16MiB")
    with host.connect() as store:
        for number in range(8):
            store.feed(str(number), random_bytes(4 * MIB, number))
        spilled = [info.spilled for info in store.list()]
        host.restart()
        assert any(spilled)
        assert [info.spilled for info in store.list()] == spilled
        for number in range(8):
            assert_same(store.fetch(str(number), copy=True), random_bytes(4 * MIB, number))


def test_there_is_never_a_second_copy(host):
    with host.connect() as store:
        store.feed("w", random_bytes(20 * MIB))
        with host.connect(transport="grpc") as other, other.draft("open") as draft:
            draft.put("w", random_bytes(10 * MIB))
            host.restart()
            draft.abort()
        assert host.kernel_bytes() == store.stats().reserved_bytes == 20 * MIB
        assert store.drafts() == []
        store.delete("w")
        store.release()
        assert host.kernel_bytes() == 0


def test_a_larger_capacity(host):
    with host.connect() as store:
        held = store.feed("w", random_bytes(40 * MIB)).fetch()
        host.capacity = "8GiB"
        host.restart()
        store.feed("more", random_bytes(80 * MIB, 1))
        assert_same(store.fetch("more"), random_bytes(80 * MIB, 1))
        assert_same(store.fetch("w"), held)


def test_the_folder_wins_over_an_older_snapshot(make_host, tmp_path):
    host = make_host("--data-dir", data := tmp_path / "data")
    with host.connect() as store:
        store.feed("old", random_bytes(4 * MIB))
        store.feed("written", np.zeros(MIB, "uint8"))
        store.snapshot()
        store.feed("new", 1)
        store["written"].fill(1)
        before = dump(store)
        host.restart()
        assert dump(store) == before
        assert store.snapshot().written_bytes < 2 * MIB < pack_bytes(data)
        host.stop(signal.SIGKILL)
        shutil.rmtree(host.folder)  # As a reboot would.
        for _ in range(2):
            host.restart()
            assert dump(store) == before


def test_what_lay_on_a_gpu_comes_from_the_snapshot(folder, tmp_path):
    places, saved = {"cpu": "64MiB", "gpu:0": "64MiB"}, tmp_path / "saved"
    with doubled():
        with serving(tmp_path / "data", places, memory_dir=folder) as store:
            store.feed("loose", [1], "gpu:0")
            store.publish("set", {"a": [1], "b": [1]}, "gpu:0")
            store.publish("mixed", {"kept": [1], "changed": [1]}, "gpu:0")
            store.feed("mixed/host", [1])
            store.snapshot()
            shutil.copytree(tmp_path / "data", saved)
            store.feed("loose", [2], "gpu:0")
            store.feed("never saved", [2], "gpu:0")
            store.publish("set", {"a": [2], "c": [2]}, "gpu:0")
            store["mixed/changed"].fill(2)
            store.feed("on cpu", [2])
        expected = {"loose": 1, "set/a": 1, "set/b": 1, "mixed/kept": 1, "mixed/host": 1}
        for _ in range(2):
            with serving(saved, places, memory_dir=folder) as store:
                assert {name: store.fetch(name)[0] for name in store} == expected | {"on cpu": 2}
                assert store["loose"].place == "gpu:0"


def test_a_cluster_set_is_not_pulled_again(make_host, tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        host = make_host("--etcd", etcd.url, "--cluster-name", cluster.name)
        other, given = cluster.embed(), weights(1)
        with host.connect() as store:
            own = store.publish("own", given, replicas=1)
            other.store.publish("pulled", given, replicas=2)
            host.restart()
            assert store.fetch_all("own").revision == own
            assert_set(store.fetch_all("pulled"), given)
            assert store.cluster().traffic.received_bytes == 0
            assert_set(other.store.fetch_all("own"), given)
            until(lambda: host.address in holders(other, "pulled"))
            other.store.publish("pulled", given := stepped(given), replicas=2)
            assert_set(store.fetch_all("pulled"), given)
            assert 0 < store.cluster().traffic.received_bytes < MIB


def test_a_cluster_publish_is_whole_or_absent(make_host, tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        host = make_host("--etcd", etcd.url, "--cluster-name", cluster.name)
        with host.connect() as store:
            for count in range(1, 100):
                store.publish("set", weights(0, 1), replicas=1)
                until(lambda: store.stats().allocated_bytes == MIB)
                change = lambda doomed: doomed.publish("set", weights(1, 1), replicas=1)  # noqa: E731
                point = host.run_until_killed(change, count, "commit")
                host.start()
                found = store.fetch_all("set", copy=True)["w0"]
                assert any(np.array_equal(found, weights(n, 1)["w0"]) for n in (0, 1)[not point :])
                if not point:
                    break
            assert 3 < count < 99
