"""What a restart keeps."""

import shutil
import signal
import subprocess
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensord
from harness import MIB, TENSORD, ServerProcess, assert_same, random_bytes, until
from snapshots.support import PLACES, check_populated, files, populate, serving
from tensord_server.catalog import lookups, transactions
from tensord_server.persistence import records
from tensord_server.persistence.snapshots import restore

VERSION_1 = Path(__file__).with_name("version1")


def described(store):
    """All that `list` tells, but for what names a holder or counts down."""
    infos = [asdict(info) for info in store.list()]
    return [
        {key: value for key, value in info.items() if "holder" not in key and "ttl" not in key}
        for info in infos
    ]


def shift_wall_clock(monkeypatch, seconds):
    """For the store alone: gRPC's deadlines need the true one."""
    clock = SimpleNamespace(
        time=lambda: time.time() + seconds,
        time_ns=lambda: time.time_ns() + seconds * 10**9,
        monotonic=time.monotonic,
    )
    for module in (transactions, lookups, records, restore):
        monkeypatch.setattr(module, "time", clock)


def test_everything_survives_restarts(tmp_path):
    with serving(tmp_path, PLACES) as store:
        populate(store)
        before, revision = described(store), store.wait("model")
    with serving(tmp_path, PLACES) as store:
        store.feed("extra", 1)  # So that the restored state is itself saved.
        store.delete("extra")
    with serving(tmp_path, PLACES) as store:
        assert (described(store), store.wait("model")) == (before, revision)
        check_populated(store)
        for top in {name.partition("/")[0] for name in store}:
            store.delete_all(top)
        assert [store.stats(place).allocated_bytes for place in PLACES] == [0, 0]


def test_a_version_1_folder_restores(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "data")
    assert b'"gone"' in (folder / "manifest").read_bytes()
    with serving(folder, PLACES) as store:
        with pytest.raises(tensord.NotFound):
            store.fetch_all("old")
        check_populated(store)


def test_a_version_1_folder_of_a_cluster_with_spilled_tensors_restores(tmp_path):
    folder = shutil.copytree(VERSION_1.with_name("version1-cluster"), tmp_path / "data")
    manifest_text = (folder / "manifest").read_text()
    assert all(f'["{table}",' in manifest_text for table in ("spilled", "versions"))
    with serving(folder, PLACES) as store:
        assert [info.name for info in store.list() if info.spilled] == [
            "cold",
            "shared/a",
            "shared/tied",
        ]
        assert_same(store.fetch("cold"), np.arange(8.0))
        shared = store.fetch_all("shared")
        assert (shared.attrs, shared["a"] is shared["tied"]) == ({"step": "3"}, True)
        assert (shared["a"].tolist(), shared["words"].tolist()) == ([0, 1, 2], ["é", ""])


def test_expiry_follows_the_wall_clock(tmp_path, monkeypatch):
    with serving(tmp_path) as store:
        store.feed("p/soon", random_bytes(20 * MIB), ttl=500)
        store.feed("p/later", 1, ttl=1003)
        store.feed("p/never", 2)
        store.publish("set", {"w": 3}, attrs={"a": "b"}, ttl=500)
        revision = store.wait("p")
    shift_wall_clock(monkeypatch, 1000)
    with serving(tmp_path, {"cpu": "8MiB"}, max_tensors=2) as store:  # The expired need no room.
        assert "p/soon" not in store
        assert store.wait("p") > revision
        with pytest.raises(tensord.NotFound):
            store.fetch_all("set")
        until(lambda: list(store) == ["p/never"])


@pytest.mark.parametrize("shift_s", [-3600, 3600])
def test_the_revision_passes_the_clock_and_the_snapshot(tmp_path, monkeypatch, shift_s):
    with serving(tmp_path) as store:
        store.feed("x", 1)
        saved = store.snapshot().revision
    shift_wall_clock(monkeypatch, shift_s)
    clock = time.time_ns() // 1000 + shift_s * 10**6
    with serving(tmp_path) as store:
        assert store["x"].revision == saved
        assert store.feed("y", 2).revision > max(saved, clock)


def test_spilled_tensors_are_saved_where_they_lie_and_keep_their_home(tmp_path):
    values = {f"t{i}": random_bytes(3 * MIB, i) for i in range(12)}
    with serving(tmp_path, {"cpu": "16MiB", "disk": "64MiB"}) as store:
        for name, value in values.items():
            store.feed(name, value)
        before = [store.stats(place) for place in PLACES]
        assert store.snapshot().written_bytes == 36 * MIB
        assert [store.stats(place) for place in PLACES] == before
    with serving(tmp_path, {"cpu": "12MiB", "disk": "64MiB"}) as store:
        assert store.stats("disk").allocated_bytes >= 24 * MIB
        for name, value in values.items():
            assert store[name].place == "cpu"
            assert_same(store.fetch(name, copy=True), value)
        assert store.snapshot().written_bytes == 0


def test_a_place_filled_to_its_last_byte_restores(tmp_path):
    sizes = {"a": 3 * MIB, "b": 64, "c": 5 * MIB - 64}
    with serving(tmp_path, {"cpu": "8MiB"}) as store:
        for name, nbytes in sizes.items():
            store.feed(name, random_bytes(nbytes))
    with serving(tmp_path, {"cpu": "8MiB"}) as store:
        for name, nbytes in sizes.items():
            assert_same(store.fetch(name), random_bytes(nbytes))


def test_the_command_and_sigterm_both_save(tmp_path):
    server = ServerProcess("--data-dir", tmp_path)
    with server, tensord.connect(server.address) as store:
        store.feed("asked", np.arange(3))
        command = [TENSORD, "snapshot", "--address", server.address]
        assert "saved 1 tensor" in subprocess.check_output(command, text=True)
        store.feed("unasked", 4)
        assert server.stop(signal.SIGTERM) == 0
    with serving(tmp_path) as store:
        assert list(store) == ["asked", "unasked"]


def test_leftovers_go_after_a_restore_and_other_files_stay(tmp_path):
    with serving(tmp_path) as store:
        store.feed("x", 1)
    (tmp_path / "data-notes.bin").write_text("mine")
    before = files(tmp_path)
    (tmp_path / "manifest.new").write_text("half")
    (tmp_path / "data-00000009.bin").write_text("half")
    with serving(tmp_path) as store:
        assert files(tmp_path) == before


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_holder_that_was_mapped_has_changed(tmp_path, how):
    with ServerProcess("--data-dir", tmp_path) as server, tensord.connect(server.address) as store:
        store.publish("p", {"w": np.zeros(4), "b": np.ones(4)})
        live = store["p/w"].mutable_data()
        old = store.fetch_all("p")
        live[:] = 7
        store.snapshot()
        server.stop(how)
    with serving(tmp_path) as store:
        revision = store.wait("p", after=old.revision, timeout=0)
        new = store.fetch_all("p", since=old)
        assert (new["w"].tolist(), new.revisions["b"]) == ([7] * 4, old.revisions["b"])
    with serving(tmp_path) as store:
        assert store.wait("p") == revision
