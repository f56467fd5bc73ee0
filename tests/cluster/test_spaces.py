"""A cluster set counts on each server that holds it, and only a surplus replica is evicted."""

import numpy as np
import pytest

import tensord
from clusters import assert_set, holders, weights
from harness import MIB, until


def test_only_a_surplus_replica_is_evicted(cluster):
    first, second = cluster.embed(), cluster.embed()
    for member in (first, second):
        member.store.set_space("c", quota="5MiB", evict=True)
    first.store.publish("c/model", model := weights(0), replicas=1)
    assert [m.store.usage("c").held_bytes for m in (first, second)] == [4 * MIB, 0]
    with pytest.raises(tensord.OutOfMemory, match="the space 'c'"):
        first.store.feed("c/x", np.ones(2 * MIB, np.uint8))

    assert_set(second.store.fetch_all("c/model", copy=True), model)
    until(lambda: len(holders(first, "c/model")) == 2)
    assert [m.store.spaces()[0].charged_bytes for m in (first, second)] == [4 * MIB] * 2
    first.store.feed("c/x", np.ones(2 * MIB, np.uint8))
    assert holders(second, "c/model") == {second.address}
    with pytest.raises(tensord.OutOfMemory, match="the space 'c'"):
        second.store.feed("c/x", np.ones(2 * MIB, np.uint8))
    with pytest.raises(tensord.Conflict, match="cluster set"):
        second.store.touch("c/model", ttl=1)
    assert_set(first.store.fetch_all("c/model"), model)


def test_servers_go_on_after_their_tokens_are_replaced(cluster):
    options = {"tokens": {"write": ["old", "user"]}, "connect": {"token": "user"}}
    first, second = cluster.embed(**options), cluster.embed(**options)
    first.store.publish("m", weights(0), replicas=2)
    for member in (first, second):
        with pytest.raises(tensord.InvalidArgument, match="no limits"):
            member.server.set_tokens({"write": "user write=m"})
        member.server.set_tokens({"write": ["user write=m", "new"]})
    first.store.publish("m", weights(1), replicas=2)
    assert_set(second.store.fetch_all("m"), weights(1))
