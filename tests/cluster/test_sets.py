"""What a cluster set is, on every server, while nothing fails."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensord
from clusters import assert_set, holders, weights
from harness import MIB, assert_same, random_bytes, run_command, until
from tensord_server import Server


def test_a_set_is_bit_equal_on_three_server_processes_and_16_clients_cause_one_pull(cluster):
    first, second, third = (cluster.spawn(lease=20) for _ in range(3))
    tied = random_bytes(3 * MIB).view("f4").reshape(-1, 256)
    given = {
        "embed": tied,
        "head": tied,
        "layers/0/bf16": np.arange(1 << 16, dtype="u2").view(ml_dtypes.bfloat16),
        "layers/0/strided": tied[::-3, ::2],
        "scalar": np.array(3.5),
        "empty": np.zeros((2, 0, 4), "i2"),
        "words": np.array([["Héllo", ""], ["a\0b", "ß"]], object),
        "blobs": np.array([b"\xff\0"], object),
        "large": random_bytes(48 * MIB, 1),
    }
    lod = {"embed": [[0, 5, len(tied)]]}
    revision = first.store.publish("m", given, attrs={"step": "7"}, lod=lod, replicas=1)
    ready = threading.Barrier(16)

    def read(number):
        with tensord.connect(
            second.address, transport=("local", "remote", "grpc")[number % 3]
        ) as store:
            ready.wait()
            return store.fetch_all("m")

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(read, range(16)))
    for found in (*results, third.store.fetch_all("m"), first.store.fetch_all("m")):
        assert_set(found, given)
        assert (found.revision, found.attrs, found.lod) == (revision, {"step": "7"}, lod)
        assert set(found.revisions.values()) == {revision}
        assert found["head"] is found["embed"]
    assert [m.metric("pulls_total") for m in (first, second, third)] == [0, 1, 1]
    assert second.allocated() == first.allocated()
    until(lambda: holders(first, "m") == {first.address, second.address, third.address})


READS = {
    "fetch": lambda store: store.fetch("a/m/x/w").tolist() == [1, 2],
    "handle": lambda store: store["a/m/x/w"].shape == (2,),
    "in": lambda store: "a/m/x/w" in store and "a/m/x/no" not in store,
    "list": lambda store: [info.name for info in store.list("a/m")] == ["a/m/x/w"],
    "inside": lambda store: store.fetch_all("a/m/x")["w"].tolist() == [1, 2],
    "above": lambda store: store.fetch_all("a")["m/x/w"].tolist() == [1, 2],
    "wait": lambda store: store.wait("a/m/x/w", timeout=0) == store.cluster().sets[0].revision,
}


def test_every_read_sees_a_set_as_soon_as_its_publish_returns(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    for name, read in READS.items():
        publisher.store.publish("a/m", {"x/w": [1, 2]}, replicas=1)
        assert read(reader.store), name
        assert publisher.store.delete_all("a/m") == 1
        assert "a/m/x/w" not in reader.store
        with pytest.raises(tensord.NotFound):
            reader.store.fetch_all("a")


def test_handles_and_repeated_fetches_never_lag_behind_a_publish(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    publisher.store.publish("m", {"w": [0]}, replicas=1)
    handle = reader.store["m/w"]
    for step in range(1, 20):
        publisher.store.publish("m", {"w": [step]}, replicas=1)
        if step % 2:
            assert reader.store.fetch("m/w").tolist() == [step]
        assert (handle * 2).fetch().tolist() == [2 * step]
        assert reader.store.fetch("m/w").tolist() == [step]


def test_publish_returns_once_the_replicas_hold_it(trio):
    for replicas in (1, 2, 3):
        trio[0].store.publish(f"m{replicas}", weights(replicas), replicas=replicas)
        assert len(holders(trio[1], f"m{replicas}")) == replicas
    assert sum(member.allocated() for member in trio) == 6 * 4 * MIB
    assert sum(member.metric("pulls_total", cause="replica") for member in trio) == 3


@pytest.mark.parametrize("name", ["a/m", "a", "a/m/w"])
def test_a_wait_wakes_for_a_publish_on_another_server(cluster, name):
    publisher, reader = cluster.embed(), cluster.embed()
    after = 0
    with ThreadPoolExecutor() as pool:
        for step in range(2):
            waiting = pool.submit(reader.store.wait, name, after=after, timeout=30)
            until(lambda: len(reader.server._store.waits))
            revision = publisher.store.publish("a/m", {"w": [step]}, replicas=1)
            assert waiting.result() >= revision
            assert waiting.result() == revision or name == "a"
            assert reader.store.fetch("a/m/w").tolist() == [step]
            after = reader.store.wait(name)
    with pytest.raises(tensord.Timeout):
        reader.store.wait(name, after=after, timeout=0.05)
    with pytest.raises(tensord.Timeout):
        reader.store.wait("a/m/absent", timeout=0.05)


def test_a_prefix_above_a_set_changes_its_revision_when_an_older_set_arrives(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    old = publisher.store.publish("a/old", {"w": [1]}, replicas=1)
    new = publisher.store.publish("a/new", {"w": [2]}, replicas=1)
    assert reader.store.fetch_all("a/new").revision == new
    local = reader.store.feed("a/own", [3]).revision
    assert reader.store.fetch_all("a").revision > local > new
    assert reader.store.fetch_all("a/old").revision == old


def test_local_changes_come_after_a_revision_that_a_wait_returned(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    publisher.store.publish("a/m", {"w": [1]}, replicas=1)
    seen = reader.store.wait("a")
    own = reader.store.feed("a/own", [2]).revision
    assert reader.store.wait("a", after=seen, timeout=0) == own > seen


def test_sets_are_operands_of_local_changes(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    publisher.store.publish("m", {"w": [0, 0]}, replicas=1)
    member, own = reader.store["m/w"], reader.store.feed("own", [0, 0])
    for step, change in enumerate(
        (
            lambda: own.assign(..., member),
            lambda: (member + 0).save("own"),
            lambda: own.share_data_with(member),
            lambda: member.split(2, into="parts")[0],
        ),
        1,
    ):
        publisher.store.delete_all("m")
        publisher.store.publish("m", {"w": [step, step]}, replicas=1)
        assert change().fetch().tolist() == [step, step]


def test_only_what_changed_travels_and_the_replaced_set_goes_as_its_pins_end(trio):
    first, second, third = trio
    old = weights(1, 8)
    first.store.publish("m", old, replicas=1)
    kept = second.store.fetch_all("m")
    new = {**old, "w3": random_bytes(MIB, 9), "extra": random_bytes(MIB, 10)}
    del new["w7"]
    # The third server never had the old version, and so cannot have compared the two.
    third.store.publish("m", new, replicas=1)
    assert_set(second.store.fetch_all("m"), new)
    assert second.metric("pulled_bytes_total") == (8 + 2) * MIB
    assert second.metric("reused_bytes_total") == 6 * MIB
    assert_set(kept, old)
    assert second.allocated() == 10 * MIB
    del kept
    until(lambda: [member.allocated() for member in trio] == [8 * MIB] * 3)
    until(lambda: first.metric("pulls_total", cause="follow") == 1)
    first.store.delete_all("m")
    until(lambda: not any(member.allocated() for member in trio))


def test_equal_bytes_do_not_tie_tensors_or_keep_an_old_dtype(cluster):
    publisher, reader = cluster.embed(), cluster.embed()
    zeros = np.zeros(MIB, "u1")
    for given, is_tied in (
        ({"a": zeros, "b": zeros}, True),
        ({"a": zeros, "b": zeros.copy()}, False),
        ({"b": zeros, "a": zeros}, True),
        ({"a": zeros.view("f4"), "b": zeros.reshape(2, -1)}, False),
    ):
        publisher.store.publish("m", given, replicas=1)
        for member in (publisher, reader):
            assert_set(member.store.fetch_all("m"), given)
            assert member.store["m/a"].is_shared_with(member.store["m/b"]) == is_tied


def test_racing_publishers_leave_one_winner_and_no_reader_goes_back(cluster):
    members = [cluster.spawn(lease=20) for _ in range(3)]
    published, done = {}, threading.Event()

    def publish(number):
        for step in range(number * 100, number * 100 + 15):
            given = {f"w{n}": np.full(50_000 + n, step) for n in range(4)}
            store = members[number].store
            published[store.publish("m", given, attrs={"step": str(step)}, replicas=2)] = step

    def read(start):
        seen = []
        while not done.is_set():  # Each read goes to another server.
            found = members[(start + len(seen)) % 3].store.fetch_all("m")
            step = int(found.attrs["step"])
            assert [set(np.unique(found[f"w{n}"])) for n in range(4)] == [{step}] * 4
            seen.append((found.revision, step))
        return seen

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(publish, number) for number in (0, 1)]
        members[2].store.wait("m", timeout=30)
        readers = [pool.submit(read, start) for start in (0, 1)]
        try:
            for writer in writers:
                writer.result()
        finally:
            done.set()
    assert len(published) == 30
    for reader in readers:
        seen = reader.result()
        assert seen == sorted(seen)
        assert set(seen) <= set(published.items())
    for member in members:
        found = member.store.fetch_all("m")
        assert (found.revision, int(found.attrs["step"])) == max(published.items())
    del found
    until(lambda: all(member.store.stats().blocks == 4 for member in members))
    assert not cluster.keys("drafts")
    until(lambda: len(cluster.keys("unwatched/marks")) == 3)


def test_if_revision_lets_one_of_several_racers_win(trio):
    def attempt(member, expected):
        try:
            return member.store.publish("m", weights(1), replicas=2, if_revision=expected)
        except tensord.Conflict:
            return 0

    revision = 0
    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            (revision,) = filter(None, pool.map(attempt, trio, [revision] * 3))
    with pytest.raises(tensord.Conflict):
        trio[1].store.delete_all("m", if_revision=revision - 1)
    assert trio[1].store.delete_all("m", if_revision=revision) == 4
    assert attempt(trio[2], 0) > revision


def test_a_revision_rises_past_one_from_a_clock_that_ran_ahead(cluster):
    member = cluster.embed()
    ahead = member.store.publish("m", {"w": [1]}, replicas=1) + 10**12
    cluster.etcd.put(f"/{cluster.name}/v1/clock", str(ahead))
    assert member.store.publish("m", {"w": [2]}, replicas=1) == ahead + 1
    assert member.store.feed("x", [1]).revision > ahead + 1


def test_nothing_changes_a_set_in_place(cluster):
    publisher, other = cluster.embed(), cluster.embed()
    given = {"w": np.arange(50_000), "s": ["a"]}
    revision = publisher.store.publish("a/m", {**given}, replicas=1)
    given["s"] = np.array(["a"], object)
    until(lambda: other.metric("sets"))
    by_name = (
        lambda store: store.feed("a/m/w", [1]),
        lambda store: store.feed("a/m/new", [1]),
        lambda store: store.create("a/m/new", 1, "int8"),
        lambda store: store.delete("a/m/w"),
        lambda store: store.delete_all("a"),
        lambda store: store.delete_all("a/m/w"),
        lambda store: store.publish("a/m", {"w": [1]}),
        lambda store: store.publish("a/m/inner", {}),
        lambda store: store.publish("a", {"m/w": [1]}, replace=False),
        lambda store: store.publish("a", {"x": [1]}, replicas=1),
        lambda store: store.publish("a/m/inner", {"x": [1]}, replicas=1),
        lambda store: store.feed("own", [1]).rename("a/m/new"),
        lambda store: store.feed("own", [1]).save("a/m/w"),
        lambda store: store.feed("own", [1]).split(1, into="a/m"),
    )
    by_handle = (
        lambda store: store["a/m/w"].assign(0, 1),
        lambda store: store["a/m/s"].assign(0, "b"),
        lambda store: store["a/m/w"].fill(1),
        lambda store: store["a/m/w"].scatter_add([0], [1]),
        lambda store: store["a/m/w"].mutable_data(),
        lambda store: store["a/m/w"].resize((5,)),
        lambda store: store["a/m/w"].set_lod([[0, 50_000]]),
        lambda store: store["a/m/w"].clear(),
        lambda store: store["a/m/w"].rename("out"),
        lambda store: store["a/m/w"].share_data_with(store["own"]),
        lambda store: store["a/m/w"][:9].save("alias").fill(1),
        lambda store: store["alias"].mutable_data(),
        lambda store: store.publish("a", {"x": [1]}),
    )
    for changes in (by_name, by_handle):
        for member in (publisher, other):
            for change in changes:
                with pytest.raises(tensord.Conflict, match="cluster set"):
                    change(member.store)
        assert other.metric("pulls_total") == (changes is by_handle)
    for member in (publisher, other):
        assert member.store["alias"].copy().save("mine").fill(1).sum().fetch() == 9
        assert_set(found := member.store.fetch_all("a/m"), given)
        assert found.revision == revision


def test_a_server_s_own_tensors_under_the_prefix_are_never_lost(cluster):
    publisher, other = cluster.embed(), cluster.embed()
    publisher.store.publish("m", {"old": [0]})
    other.store.feed("m/w", [1])
    with pytest.raises(tensord.Conflict, match="tensors of its own"):
        publisher.store.publish("m", {"w": [2]}, replicas=2)
    assert publisher.store.fetch("m/old").tolist() == [0]
    publisher.store.publish("m", {"w": [2]}, replicas=1)
    assert list(publisher.store) == ["m/w"]
    with pytest.raises(tensord.Conflict, match="such as 'm/w'; rename or delete"):
        other.store.fetch_all("m")
    assert other.store.fetch("m/w").tolist() == [1]
    assert [info.name for info in other.store.list("m")] == ["m/w"]
    other.store["m/w"].rename("saved")
    assert other.store.fetch_all("m")["w"].tolist() == [2]


def test_deleting_its_own_tensors_under_the_prefix_leaves_the_set(cluster):
    publisher, other = cluster.embed(), cluster.embed()
    other.store.publish("m", {"w": [1]})
    publisher.store.publish("m", {"w": [2]}, replicas=1)
    assert other.store.delete_all("m") == 1
    assert other.store.fetch("m/w").tolist() == [2]


def test_a_set_with_a_ttl_goes_everywhere(trio):
    trio[0].store.publish("kept", {"w": [1]}, replicas=1, ttl=3)
    trio[0].store.publish("kept", {}, replicas=1)
    trio[0].store.publish("m", weights(1), replicas=3, ttl=3)
    until(lambda: not any(member.allocated() for member in trio))
    assert [one.prefix for one in trio[1].store.cluster().sets] == ["kept"]
    assert trio[1].store.fetch_all("kept") == {}


def test_a_replaced_or_deleted_set_leaves_no_lease(cluster):
    store = cluster.embed().store
    before = {lease["ID"] for lease in cluster.etcd.post("lease/leases")["leases"]}
    for _ in range(3):
        store.publish("m", {"w": [1]}, replicas=1, ttl=3600)
    store.delete_all("m")
    assert {lease["ID"] for lease in cluster.etcd.post("lease/leases")["leases"]} <= before


def test_pulls_that_are_not_slow_spare_the_publisher(trio, monkeypatch):
    monkeypatch.setattr("tensord_server.cluster.striping._BATCH_S", 60)
    publisher, second, third = trio
    publisher.store.publish("m", weights(1, 2, 16 * MIB), replicas=2)
    replica, reader = (second, third) if second.allocated() else (third, second)
    reader.store.fetch_all("m")
    assert [m.metric("served_bytes_total") for m in (publisher, replica)] == [32 * MIB] * 2


def test_clusters_on_one_etcd_are_apart(cluster):
    ours, theirs = cluster.embed(), cluster.embed(cluster_name=cluster.name + "2")
    ours.store.publish("m", {"w": [1]}, replicas=1)
    assert theirs.store.cluster() == tensord.ClusterInfo((theirs.address,), ())


def test_asyncio(trio):
    async def main():
        async with tensord.aio.connect(trio[0].address) as store:
            return await store.publish("m", {"w": [1]}, replicas=2), await store.cluster()

    revision, found = asyncio.run(main())
    assert found.sets[0].revision == revision


def test_the_command_line(trio, tmp_path):
    def run(member, *arguments):
        done = run_command(*arguments, "--address", member.address)
        done.check_returncode()
        return done.stdout

    first, second, third = trio
    save_file(given := weights(1), tmp_path / "in.safetensors")
    run(first, "load", tmp_path / "in.safetensors", "m", "--replicas", 1)
    run(second, "save", "m", tmp_path / "out.safetensors")
    assert_set(load_file(tmp_path / "out.safetensors"), given)
    pair = sorted([first.address, second.address])
    until(lambda: holders(third, "m") == set(pair))
    revision = first.store.wait("m")
    lines = [" ".join(line.split()) for line in run(third, "cluster").splitlines()]
    assert f"{third.address} 0 0 B" in lines
    assert f"m {revision} 4 4.0 MiB 1 ok {pair[0]} {pair[1]}" in lines
    (listed,) = json.loads(run(third, "cluster", "--json"))["sets"]
    assert (listed["holders"], listed["state"]) == (pair, "ok")
    assert "4 tensors" in run(third, "rm", "-r", "m")
    assert (third.metric("pulls_total"), first.store.cluster().sets) == (0, ())


def test_a_set_from_another_place_lands_on_cpu(cluster, tmp_path):
    places = {"cpu": "16MiB", "disk": "64MiB"}
    options = {"etcd": cluster.urls, "cluster_name": cluster.name, "data_dir": tmp_path}
    reader = cluster.embed()
    with Server(places, **options) as server, tensord.connect(server.address) as store:
        for place in ("disk", None):
            store.publish("m", given := weights(1), place, replicas=2)
            assert (store["m/w0"].place, reader.store["m/w0"].place) == ("disk", "cpu")
    assert_same(reader.store.fetch("m/w0"), given["w0"])
