"""Drafts, history and partial reads with `replicas`."""

import numpy as np
import pytest

import tensord
from clusters import assert_set, holders, weights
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
        assert member.allocated() == whole.nbytes


def test_each_server_retains_what_it_has_had_and_a_rollback_reaches_all(trio):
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
    with trio[1].store.open("set") as version:
        trio[0].store.publish("set", weights(1), replicas=3)
        assert_set(trio[1].store.fetch_all("set", copy=True), weights(1))
        assert_set(dict(version.items(copy=True)), weights(0))
    until(lambda: trio[1].allocated() == 4 << 20)
