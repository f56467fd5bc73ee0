"""What earlier commits stored still opens. Each archive was written by the commit that names it.

`snapshot/` is a data folder after `populate`, in format 1 for 66ad363 and in format 2 for 6e173a2.
`memory/` is a memory folder of format 1, left by a kill. `etcd.json` has a stopped cluster's keys,
and `replicas/` is the data folder of its one server.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set
from snapshots.support import PLACES, check_populated, serving
from tensord_server import Server

COMMITS = ("66ad363", "6e173a2")


def unpack(commit, folder):
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return Path(folder)


def check_history(store):
    versions = [store.fetch_all("policy", revision=v.revision) for v in store.history("policy")]
    assert [(one.attrs["step"], one["w"][0]) for one in versions] == [("2", 2), ("1", 1), ("0", 0)]
    store.delete_all("policy")


@pytest.mark.parametrize(("commit", "form"), [("66ad363", 1), ("6e173a2", 2)])
def test_a_snapshot_restores(tmp_path, commit, form):
    folder = unpack(commit, tmp_path) / "snapshot"
    assert (folder / "manifest").read_text().startswith(f"tensord snapshot {form}\n")
    with serving(folder, PLACES) as store:
        if form == 2:
            check_history(store)
        check_populated(store)


def test_a_memory_folder_opens():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        (folder := unpack("6e173a2", parent) / "memory").chmod(0o700)
        with Server(PLACES, memory_dir=folder) as server, tensord.connect(server.address) as store:
            store.feed("on disk/é", np.arange(3.0), place="disk")  # That file lay elsewhere.
            check_history(store)
            check_populated(store)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_cluster_goes_on_from_its_keys_in_etcd(tmp_path, commit):
    keys = json.loads((unpack(commit, tmp_path) / "etcd.json").read_text())
    expected = {"a": np.array([0, 2, 4]), "words": np.array(["é", ""], object)}
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        for key, value in keys.items():
            etcd.put(f"/{cluster.name}/v1/{key}", value)
        holder, puller = cluster.embed(data_dir=tmp_path / "replicas"), cluster.embed()
        assert_set(holder.store.fetch_all("shared"), expected)
        assert_set(pulled := puller.store.fetch_all("shared"), expected)
        assert (pulled.revision, pulled.attrs) == (int(keys["clock"]), {"step": "2"})
        assert puller.store.publish("shared", {"a": [1]}, replicas=2) > pulled.revision
