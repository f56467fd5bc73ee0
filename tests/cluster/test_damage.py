"""A replica whose memory has gone bad spreads nothing, and is repaired."""

import pytest

import tensord
from clusters import assert_set, holders, weights
from harness import until


def flip_a_bit(member, name):
    """In the server's memory, behind its back."""
    assert name in member.store  # A replica binds a version a moment after the publish returns.
    member.server._store.catalog.get(name).holder.view()[12345] ^= 4


def test_a_pull_passes_over_a_damaged_source_which_repairs_itself(trio, caplog):
    publisher, *others = trio
    publisher.store.publish("m", given := weights(1), replicas=2)
    bad, reader = sorted(others, key=lambda m: m.address not in holders(publisher, "m"))
    flip_a_bit(bad, "m/w2")
    assert_set(reader.store.fetch_all("m"), given)  # The publisher is asked last.
    until(lambda: holders(publisher, "m") == {member.address for member in trio})
    assert_set(bad.store.fetch_all("m"), given)
    assert (reader.metric("mismatches_total"), bad.metric("damaged_copies_total")) == (1, 1)
    assert "'w2' fails its digest" in caplog.text


def test_a_set_whose_only_copy_is_damaged_is_lost_and_not_wrong(trio):
    publisher, reader, _ = trio
    publisher.store.publish("m", given := weights(1), replicas=1)
    flip_a_bit(publisher, "m/w0")
    with pytest.raises(tensord.Unavailable, match="damaged"):
        reader.store.fetch_all("m")
    assert reader.store.cluster().sets[0].state == "lost"
    with pytest.raises(tensord.Unavailable):
        publisher.store.fetch("m/w0")
    assert (publisher.allocated(), reader.allocated()) == (0, 0)
    publisher.store.publish("m", given, replicas=1)
    assert_set(reader.store.fetch_all("m"), given)


@pytest.mark.parametrize("where", ["publisher", "replica"])
def test_a_damaged_tensor_is_not_kept_for_the_next_version(cluster, where):
    members = {"publisher": cluster.embed(), "replica": cluster.embed()}
    members["publisher"].store.publish("m", given := weights(1), replicas=2)
    flip_a_bit(members[where], "m/w1")
    members["publisher"].store.publish("m", given, replicas=2)
    for member in members.values():
        assert_set(member.store.fetch_all("m"), given)


def test_damage_that_went_into_a_snapshot_is_found_at_the_restart(cluster, tmp_path):
    publisher, bad = cluster.embed(), cluster.embed(data_dir=tmp_path)
    publisher.store.publish("m", given := weights(1), replicas=2)
    until(lambda: len(bad.store.list()) == len(given))
    flip_a_bit(bad, "m/w3")
    bad.server.stop()
    assert_set(cluster.embed(data_dir=tmp_path).store.fetch_all("m"), given)


def test_bytes_damaged_on_the_way_cost_the_source_nothing(trio, monkeypatch):
    from tensord._common.frames import Connection

    publisher, *others = trio
    publisher.store.publish("m", given := weights(1), replicas=2)
    before, receive, faults = holders(publisher, "m"), Connection.receive_bytes, [1]

    def noisy(connection, target):
        receive(connection, target)
        if len(target) > 1000 and faults:
            target[0] ^= faults.pop()

    (reader,) = (member for member in others if member.address not in before)
    monkeypatch.setattr(Connection, "receive_bytes", noisy)
    assert_set(reader.store.fetch_all("m"), given)
    assert (faults, before <= holders(publisher, "m")) == ([], True)
    assert sum(member.metric("damaged_copies_total") for member in trio) == 0


def test_damage_to_the_newest_version_spares_the_history_that_does_not_share_it(trio):
    publisher, reader, _ = trio
    good = publisher.store.publish("m", weights(0), replicas=1, keep=3)
    shares = publisher.store.publish("m", weights(1), replicas=1)
    publisher.store.publish("m", weights(1) | {"w3": [1]}, replicas=1)
    flip_a_bit(publisher, "m/w0")
    with pytest.raises(tensord.Unavailable, match="damaged"):
        reader.store.fetch_all("m")
    assert [version.revision for version in publisher.store.history("m")] == [good]
    with pytest.raises(tensord.Unavailable, match=f"the revisions {good};"):
        publisher.store.rollback("m", shares)
    publisher.store.rollback("m", good)
    assert_set(reader.store.fetch_all("m"), weights(0))
