"""A pull takes deltas where it can and whole tensors where it cannot, and ends in equal bits."""

import threading

import numpy as np
import pytest

import tensord
from clusters import assert_set, holders, stepped, weights
from harness import MIB, run_command, until
from tensord._common import deltas as codec
from tensord._common.frames import Connection
from tensord_server.cluster import serving


def received(member, publish):
    """The bytes on the wire of the pull that follows a publish, and those that they stood for."""
    before = member.store.cluster().traffic
    given = publish()
    assert_set(member.store.fetch_all("m", copy=True), given)
    after = member.store.cluster().traffic
    return (
        after.received_bytes - before.received_bytes,
        after.received_for_bytes - before.received_for_bytes,
    )


def publishing(member, given, replicas=1, **options):
    return lambda: member.store.publish("m", given, replicas=replicas, **options) and given


@pytest.fixture
def pair(cluster):
    """Both have `weights(0)`, bound."""
    first, second = cluster.embed(), cluster.embed()
    assert received(second, publishing(first, weights(0))) == (4 * MIB, 4 * MIB)
    return first, second


def test_steps_travel_as_deltas_and_leave_nothing_behind(pair):
    first, second = pair
    given = weights(0)
    for step, (publisher, reader, replicas) in enumerate(
        [(*pair, 1), (*pair, 2), (*pair[::-1], 1)]
    ):
        given = stepped(given, seed=step)
        nbytes, whole = received(reader, publishing(publisher, given, replicas))
        assert (whole, nbytes < whole / 50) == (4 * MIB, True)
        until(lambda publisher=publisher: publisher.allocated() == 4 * MIB)
        assert step + 1 <= 1.1 * publisher.store.stats().heap_bytes / nbytes < step + 2
    sent, got = first.store.cluster().traffic, second.store.cluster().traffic
    assert (sent.sent_bytes, sent.sent_for_bytes) == (got.received_bytes, 12 * MIB)
    assert first.metric("served_for_bytes_total") == second.metric("pulled_for_bytes_total")
    lines = run_command("cluster", "--address", first.address).stdout.splitlines()
    assert lines[-2].split() == ["sent", "4.1", "MiB", "12.0", "MiB"]
    first.store.delete_all("m")
    until(lambda: not any(m.allocated() or m.store.stats().heap_bytes for m in pair))


def test_each_tensor_goes_its_own_way(cluster):
    first, second = cluster.embed(), cluster.embed()
    big = weights(1, 1, 9 * MIB)["w0"].view(np.float32)
    old = weights(0, 6) | {"big": big, "tied": big, "small": np.arange(9)}
    received(second, publishing(first, old | {"words": np.array(["x" * MIB], object)}))
    new = stepped(old) | {"words": np.array(["x" * (MIB - 1) + "y"], object), "w0": old["w0"]}
    new["big"][: MIB // 2] = 1  # One window in which all changes.
    new["w1"], new["w2"] = new["w1"].reshape(2, -1), new["w2"].view(np.int8)
    new["w3"], new["tied"], new["other"] = new["w3"] + 1, new["big"], new.pop("w4")
    new["w5"].reshape(8, -1)[:, 1024:] ^= 0xFF  # All but what the sample sees.
    nbytes, whole = received(second, publishing(first, new))
    assert 15 * MIB < whole < 15.01 * MIB
    assert 8 * MIB < nbytes < 8.3 * MIB
    assert second.store["m/big"].is_shared_with(second.store["m/tied"])


def test_a_late_joiner_pulls_whole_once(cluster, pair):
    first, late = pair[0], cluster.embed()
    assert received(late, publishing(first, given := stepped(weights(0)))) == (4 * MIB, 4 * MIB)
    assert received(late, publishing(first, stepped(given, seed=1)))[0] < MIB / 10


@pytest.mark.parametrize("at", [0, 9, 5000], ids=["count", "length", "stream"])
def test_a_damaged_delta_costs_its_tensor_and_is_not_passed_on(pair, monkeypatch, caplog, at):
    encode_all, faults = codec.encode_all, [1]

    def damaged(frame):
        frame[at] ^= faults.pop() if faults else 0
        return bytes(frame)

    monkeypatch.setattr(
        codec, "encode_all", lambda given: [damaged(bytearray(x)) for x in encode_all(given)]
    )
    first, second = pair
    nbytes, _ = received(second, publishing(first, stepped(weights(0))))
    assert MIB < nbytes < 1.1 * MIB
    assert (second.metric("mismatches_total"), second.metric("damaged_copies_total")) == (1, 0)
    assert second.store.stats().heap_bytes < 0.8 * first.store.stats().heap_bytes
    assert "is pulled whole" in caplog.text


@pytest.mark.parametrize("where", [0, 1], ids=["publisher", "puller"])
def test_a_damaged_base_gives_no_wrong_byte(pair, where):
    pair[where].server._store.catalog.get("m/w1").holder.view()[12345] ^= 4
    nbytes, _ = received(pair[1], publishing(pair[0], stepped(weights(0))))
    assert MIB < nbytes < 1.1 * MIB
    assert pair[1].metric("damaged_copies_total") == where


def test_deltas_give_way_to_any_request(cluster):
    first, second = cluster.embed("32MiB"), cluster.embed()
    received(second, publishing(first, weights(0)))
    second.store.close()
    publishing(first, stepped(weights(0), 0.2))()
    until(lambda: first.store.stats().heap_bytes > MIB / 4)
    first.store.create("all the rest", 28 * MIB, "uint8")
    assert first.store.stats().heap_bytes == 0


def test_a_full_place_at_the_source_means_whole_tensors(cluster):
    first, second = map(cluster.embed, ("16MiB", "64MiB"))
    received(second, publishing(first, old := weights(0, 8)))
    assert received(second, publishing(first, stepped(old))) == (8 * MIB, 8 * MIB)


def test_a_pull_that_loses_its_source_keeps_what_it_has_patched(trio, monkeypatch):
    publisher, source, reader = trio
    publishing(publisher, old := weights(0, 8), 3)()
    until(lambda: all(len(member.store.list()) == 8 for member in trio))
    monkeypatch.setattr(reader.server._node._reconciler, "_pull_what_is_due", lambda: None)
    received(source, publishing(publisher, new := stepped(old)))
    until(lambda: holders(reader, "m") == {publisher.address, source.address})
    node, answer, answers = source.server._node, serving.Serving.deltas, []

    def one_batch(*arguments):
        if answers:
            raise tensord.Unavailable("the server is stopping")
        answers.append(None)
        return answer(node.serving, *arguments)

    monkeypatch.setattr(serving, "_BATCH_BYTES", 30_000)
    monkeypatch.setattr(node.serving, "deltas", one_batch)
    before = publisher.metric("served_for_bytes_total")
    assert received(reader, lambda: new)[0] < 8 * MIB / 50
    parts = source.metric("served_for_bytes_total"), publisher.metric("served_for_bytes_total")
    assert 0 < parts[1] - before < 8 * MIB


def test_a_broken_connection_does_not_start_a_pull_over(cluster, monkeypatch):
    first, second = cluster.embed(), cluster.embed()
    receive, count = Connection.receive_bytes, iter(range(100))

    def breaking(connection, target):
        if threading.current_thread().name == "tensord-pull" and next(count) == 3:
            raise ConnectionResetError
        receive(connection, target)

    monkeypatch.setattr(Connection, "receive_bytes", breaking)
    assert received(second, publishing(first, weights(0))) == (4 * MIB, 4 * MIB)
    assert next(count) == 5


def test_the_publisher_sends_a_delta_at_most_twice_however_many_follow(cluster):
    publisher, *others = (cluster.embed("32MiB") for _ in range(8))
    publishing(publisher, weights(0), 8)()
    until(lambda: all(len(member.store.list()) == 4 for member in others))
    before = publisher.metric("served_for_bytes_total")
    given = publishing(publisher, stepped(weights(0)))()
    for member in others:
        assert_set(member.store.fetch_all("m", copy=True), given)
        assert member.metric("pulled_bytes_total") < 4.1 * MIB
    assert publisher.metric("served_for_bytes_total") - before in (4 * MIB, 8 * MIB)
