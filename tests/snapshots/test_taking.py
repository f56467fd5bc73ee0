"""What a snapshot writes, and that it is one revision of a store that goes on changing."""

import logging
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, assert_same, random_bytes, until
from snapshots.support import files, pack_bytes, serving
from tensord_server import Server
from tensord_server.memory.holders import Ledger
from tensord_server.memory.pool import Scope
from tensord_server.persistence.snapshots import Snapshotter
from tensord_server.persistence.snapshots.capture import BATCH_HOLDERS, Capture
from tensord_server.persistence.snapshots.packs import MAX_SMALL_PACKS, PackWriter


def before_each_write(monkeypatch, action):
    """Calls the action, with the number of earlier calls, before a holder goes to a pack."""
    append, calls = PackWriter.append, []

    def watched(*arguments, **options):
        action(len(calls))
        calls.append(None)
        return append(*arguments, **options)

    monkeypatch.setattr(PackWriter, "append", watched)


def test_only_what_changed_is_written_even_after_a_restart(tmp_path):
    with serving(tmp_path) as store:
        for name in "abcd":
            store.feed(name, random_bytes(MIB))
        first = store.snapshot()
        assert (first.tensors, first.written_bytes, first.total_bytes) == (4, 4 * MIB, 4 * MIB)
        store["a"][5:].save("alias")
        store["b"].rename("renamed")
        store.compact()
        assert store.snapshot().written_bytes == 0
        store["alias"][0] = 1
        assert store.snapshot().written_bytes == MIB
    before = files(tmp_path)
    with serving(tmp_path) as store:
        assert store.snapshot().total_bytes == 4 * MIB
        assert files(tmp_path) == before
        store.feed("e", random_bytes(KIB))
        assert store.snapshot().written_bytes == KIB
        assert store.fetch("a")[5] == 1


def test_dead_space_and_small_packs_are_reclaimed(tmp_path):
    rng, model = np.random.default_rng(0), {}
    with serving(tmp_path) as store:
        for step in range(60):
            for name in (f"t{i}" for i in rng.choice(20, 20 if step == 0 else 2, replace=False)):
                store.feed(name, model.setdefault(name, random_bytes(8 * KIB, step)))
            store.feed(f"keep{step}", random_bytes(20 * KIB))
            assert pack_bytes(tmp_path) <= 2 * store.snapshot().total_bytes
            assert len(list(tmp_path.glob("data-*"))) <= MAX_SMALL_PACKS
        for step in range(60):
            store.delete(f"keep{step}")
        assert 2 * store.snapshot().total_bytes >= pack_bytes(tmp_path)
    with serving(tmp_path) as store:
        for name, value in model.items():
            assert_same(store.fetch(name), value)
            store.delete(name)
    assert list(files(tmp_path)) == ["manifest"]


def test_many_small_tensors_take_few_files_syncs_and_claims(tmp_path, monkeypatch):
    count, syncs, claims = 5 * BATCH_HOLDERS, [], []
    with serving(tmp_path) as store, monkeypatch.context() as patch:
        store.publish("many", {str(i): np.int64(i) for i in range(count)})
        fsync, claim = os.fsync, Ledger.claim
        patch.setattr(os, "fsync", lambda fd: syncs.append(fd) or fsync(fd))
        patch.setattr(Ledger, "claim", lambda s, c: claims.append(len(c.shared)) or claim(s, c))
        assert store.snapshot().written_bytes == 8 * count
    assert (len(files(tmp_path)), max(claims)) == (2, BATCH_HOLDERS)
    assert len(syncs) < 10
    with serving(tmp_path) as store:
        assert store.fetch_all("many") == {str(i): i for i in range(count)}


def test_all_is_synced_before_the_rename_and_the_rename_before_the_sweep(tmp_path, monkeypatch):
    steps = []
    with serving(tmp_path) as store, monkeypatch.context() as patch:
        store.feed("x", 1)
        store.snapshot()
        store.feed("x", 2)

        def note(name):
            function = getattr(os, name)

            def noted(target, *more, **options):
                path = os.readlink(f"/proc/self/fd/{target}") if name == "fsync" else target
                steps.append(f"{name} {os.path.relpath(path, tmp_path)}")
                return function(target, *more, **options)

            patch.setattr(os, name, noted)

        for name in ("fsync", "replace", "unlink"):
            note(name)
        store.snapshot()
    assert steps == [
        *("fsync data-00000002.bin", "fsync manifest.new", "fsync .", "replace manifest.new"),
        *("fsync .", "unlink manifest.new", "unlink data-00000001.bin"),
    ]


def test_changes_during_the_writing_are_served_and_left_out(tmp_path, monkeypatch):
    folder, pinned = tmp_path / "data", []
    with serving(folder) as store, monkeypatch.context() as patch:
        for name in "abc":
            revision = store.feed(name, random_bytes(MIB)).revision

        def meddle(turn):
            pinned.append(store.stats().pinned_bytes)
            if turn == 0:
                store["b"].fill(0)
                store.delete("c")
                store.feed("d", 1)

        before_each_write(patch, meddle)
        assert store.snapshot().revision == revision
        assert pinned == [3 * MIB, 2 * MIB, MIB]
        assert store.pins() == []
        shutil.copytree(folder, tmp_path / "copy")
    with serving(tmp_path / "copy") as store:
        assert list(store) == list("abc")
        for name in "abc":
            assert_same(store.fetch(name), random_bytes(MIB))
    with serving(folder) as store:
        assert list(store) == list("abd")
        assert not store.fetch("b").any()


def test_a_full_place_is_not_pinned_whole(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    with serving(folder, {"cpu": "32MiB"}) as store, monkeypatch.context() as patch:
        for i in range(8):
            store.feed(f"t/{i}", random_bytes(4 * MIB, i))

        def meddle(turn):
            if turn == 2:  # With the whole place pinned, none of this would find room.
                store["t/0"].fill(0)
                store["t/1"].rename("moved")
                store.delete("t/6")  # Either may be the one that is being written.
                store.delete("t/7")
                store.publish("set", {"w": random_bytes(4 * MIB, 9)}, attrs={"a": "b"})

        before_each_write(patch, meddle)
        assert store.snapshot().revision == store.wait("set")
        expected = {name: (store[name].revision, store.fetch(name, copy=True)) for name in store}
        loss = store.wait("t")
        shutil.copytree(folder, tmp_path / "copy")
    with serving(tmp_path / "copy") as store:
        assert list(store) == list(expected)
        for name, (revision, value) in expected.items():
            assert store[name].revision == revision
            assert_same(store.fetch(name), value)
        assert (store.wait("t"), store.fetch_all("set").attrs) == (loss, {"a": "b"})


def test_a_write_that_slips_past_the_revision_moves_it_on(tmp_path, monkeypatch):
    """`late` appears after the first claim, and a write has claimed it but not yet begun."""
    folder, claimed, go = tmp_path / "data", threading.Event(), threading.Event()
    claim_pending, wait, writes = Capture._claim_pending, Ledger.wait, []
    with serving(folder) as store, ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:

        def then_write(*arguments):
            claim = claim_pending(*arguments)
            if not writes:
                writes.append(pool.submit(store.feed("late", [0]).fill, 5))
                assert claimed.wait(30)
            return claim

        patch.setattr(Scope, "copy_if_pinned", lambda *_: claimed.set() or go.wait(30))
        patch.setattr(Capture, "_claim_pending", then_write)
        patch.setattr(Ledger, "wait", lambda *arguments: go.set() or wait(*arguments))
        result = store.snapshot()
        writes[0].result()
        assert result.revision == store["late"].revision
        shutil.copytree(folder, tmp_path / "copy")
    with serving(tmp_path / "copy") as store:
        assert (store.fetch("late").tolist(), store["late"].revision) == ([5], result.revision)


def test_snapshots_among_writers_are_each_one_revision(tmp_path):
    folder, stop = tmp_path / "data", threading.Event()
    history = {name: {} for name in ("a", "b", "fed")}  # Revision to value.
    with serving(folder) as store, ThreadPoolExecutor(3) as pool:
        for name, values in history.items():
            values[store.feed(name, np.zeros(100_000, "int64")).revision] = 0

        def write(name):
            handle, values = store[name], history[name]
            while not stop.is_set():
                if name == "fed":
                    handle = store.feed(name, np.full(100_000, len(values)))
                else:
                    handle.fill(len(values))
                values[handle.revision] = len(values)

        writers = [pool.submit(write, name) for name in history]
        try:
            taken = []
            for turn in range(12):
                until(lambda least=turn: all(len(v) > 2 * least for v in history.values()))
                taken.append(store.snapshot().revision)
                shutil.copytree(folder, tmp_path / str(turn))
        finally:
            stop.set()
        for writer in writers:
            writer.result()
    for turn, revision in enumerate(taken):
        with serving(tmp_path / str(turn)) as store:
            for name, values in history.items():
                last = max(written for written in values if written <= revision)
                assert store[name].revision == last
                assert (store.fetch(name) == values[last]).all()


def test_a_live_mapping_always_counts_as_changed(tmp_path):
    with serving(tmp_path) as store:
        live = store.create("x", (MIB,), "uint8").mutable_data()
        for value in (1, 2):
            live[:] = value
            assert store.snapshot().written_bytes == MIB
        live[:] = 3
    with serving(tmp_path) as store:
        assert (store.fetch("x") == 3).all()


@pytest.mark.parametrize("victim", ["data-00000001.bin", "manifest"])
def test_a_file_lost_while_serving_is_written_again(tmp_path, victim):
    with serving(tmp_path) as store:
        store.feed("x", 5)
        store.snapshot()
        (tmp_path / victim).unlink()
    with serving(tmp_path) as store:
        assert store.fetch("x") == 5


def test_the_interval_saves_changes_skips_the_rest_and_outlives_failures(
    tmp_path, monkeypatch, caplog
):
    take, turns, manifest = Snapshotter.take, [], tmp_path / "manifest"
    monkeypatch.setattr(Snapshotter, "take", lambda self: turns.append(take(self)) or turns[-1])
    with serving(tmp_path, snapshot_every=0.01) as store:
        revision = store.feed("first", 1).revision
        until(lambda: turns and turns[-1].revision == revision)
        before, count = manifest.stat(), len(turns)
        until(lambda: len(turns) > count + 3)
        assert manifest.stat().st_ctime_ns == before.st_ctime_ns
        (tmp_path / "manifest.new").mkdir()
        store.feed("second", 2)
        until(lambda: any(record.levelno == logging.ERROR for record in caplog.records))
        assert "periodic snapshot failed: cannot write a snapshot to" in caplog.text
        (tmp_path / "manifest.new").rmdir()
        until(lambda: b"second" in manifest.read_bytes())


@pytest.mark.parametrize("interval", [0, -1, math.nan, math.inf, "5"])
def test_a_bad_interval_is_refused(tmp_path, interval):
    with pytest.raises(tensord.InvalidArgument, match="positive number of seconds"):
        Server({"cpu": "8MiB"}, data_dir=tmp_path, snapshot_every=interval)
