"""Snapshots of a store that has little room to spare."""

import threading

import numpy as np

import tensord
from harness import MIB, assert_same
from tensord_server import Server
from tensord_server.persistence.snapshots.packs import PackWriter


def test_what_fitted_with_spill_fits_again(tmp_path):
    places, sizes = {"cpu": "100MiB", "disk": "100MiB"}, (40, 29, 29, 50, 25, 18)
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        for number, size in enumerate(sizes):
            store.create(str(number), size * MIB, "uint8")
        before = [(info.nbytes, info.spilled) for info in store.list()]
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        assert [(info.nbytes, info.spilled) for info in store.list()] == before


def test_a_write_with_no_room_for_a_copy_waits_for_the_snapshot(tmp_path, monkeypatch):
    append, writing, go_on = PackWriter.append, threading.Event(), threading.Event()

    def slow_append(*arguments, **options):
        writing.set()
        go_on.wait()
        return append(*arguments, **options)

    with (
        Server({"cpu": "32MiB"}, data_dir=tmp_path) as server,
        tensord.connect(server.address) as store,
    ):
        table = store.create("table", 20 * MIB, "uint8")
        monkeypatch.setattr(PackWriter, "append", slow_append)
        snapshot = threading.Thread(target=store.snapshot)
        snapshot.start()
        writing.wait()
        pins = store.pins()
        go_on.set()
        table[0] = 1
        snapshot.join()
        assert (pins, store.stats().copied_bytes) == ([], 0)
        assert_same(table[:2].fetch(), np.array([1, 0], np.uint8))


def test_a_truncated_manifest_is_written_again(tmp_path):
    places = {"cpu": "8MiB"}
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        store.feed("x", 7)
        store.snapshot()
        (tmp_path / "manifest").write_bytes(b"tensord")
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        assert store.fetch("x") == 7
