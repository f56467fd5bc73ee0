"""A restart keeps a set's history, and no open draft."""

import shutil
from pathlib import Path

import numpy as np

from clusters import assert_set
from snapshots.support import PLACES, serving

SHARED = np.arange(6.0)


def make_history(store):
    """What the version2 folder holds."""
    store.publish("set", {"in": SHARED, "out": SHARED, "n": 1}, attrs={"step": "1"}, keep=4)
    store.publish("set", {"n": 2, "words": ["é"]}, attrs={"step": "2"}, replace=False)
    store.publish("set", {"far": SHARED}, "disk", lod={"far": [[0, 2, 6]]}, replace=False)
    store["set/in"].fill(0)


def check_history(store):
    newest, middle, oldest = store.history("set")
    assert [v.attrs["step"] for v in (newest, middle, oldest)] == ["2", "2", "1"]
    first = {"in": SHARED, "out": SHARED, "n": 1}
    second = first | {"n": 2, "words": np.array(["é"], object)}
    assert_set(store.fetch_all("set", revision=middle.revision), second)
    assert_set(
        store.fetch_all("set"), second | {"in": 0 * SHARED, "out": 0 * SHARED, "far": SHARED}
    )
    store.rollback("set", oldest.revision)
    assert_set(store.fetch_all("set"), first)
    assert store["set/in"].is_shared_with(store["set/out"])
    assert store.fetch_all("set", revision=newest.revision).lod == {"far": [[0, 2, 6]]}
    store.publish("set", {})
    assert len(store.history("set")) == 4
    store.delete_all("set")
    assert [store.stats(place).allocated_bytes for place in PLACES] == [0, 0]


def test_history_survives_restarts(tmp_path):
    with serving(tmp_path, PLACES) as store:
        make_history(store)
        before, allocated = store.history("set"), store.stats().allocated_bytes
        (draft := store.draft("set")).put("unfinished", SHARED)
        store.snapshot()
    with serving(tmp_path, PLACES) as store:
        store.feed("extra", 1)
        store.delete("extra")
    with serving(tmp_path, PLACES) as store:
        assert (store.history("set"), store.stats().allocated_bytes) == (before, allocated)
        check_history(store)
    assert draft.revision is None


def test_each_snapshot_follows_the_history(tmp_path):
    with serving(tmp_path) as store:
        for step in range(5):
            store.publish("set", {"a": step, "b": step}, keep=3)
            store.snapshot()
            store.publish("set", {"a": -step}, replace=False)
            store["set/b"].fill(9)
        before = [dict(store.fetch_all("set", revision=v.revision)) for v in store.history("set")]
    with serving(tmp_path) as store:
        after = [dict(store.fetch_all("set", revision=v.revision)) for v in store.history("set")]
    assert before == after == [{"a": -4, "b": 9}, {"a": 4, "b": 4}, {"a": -3, "b": 9}]


def test_a_version_2_folder_restores(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("version2"), tmp_path / "data")
    assert (folder / "manifest").read_bytes().startswith(b"tensord snapshot 2\n")
    with serving(folder, PLACES) as store:
        check_history(store)
