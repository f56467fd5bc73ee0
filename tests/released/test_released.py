"""Programs, servers and data folders of the first release work with today's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, stepped, weights
from harness import ServerProcess, finish, flip_a_bit_in, python, until
from restarts.support import Host
from restarts.test_clients import READER, VALUE, ask, trample, wait_until_empty
from snapshots.support import check_populated, populate

PROGRAM = Path(__file__).with_name("program.py")


@pytest.fixture(scope="module")
def old_server(released):
    with ServerProcess(env=released) as process:
        yield process


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as started:
        yield started


@pytest.fixture
def cluster(etcd):
    with Cluster(etcd) as servers:
        yield servers


@pytest.mark.parametrize("transport", ["local", "remote", "grpc"])
@pytest.mark.parametrize("old", ["client", "server", "neither"])
def test_a_released_program(released, server, old_server, old, transport):
    address = (old_server if old == "server" else server).address
    environment = released if old == "client" else os.environ
    subprocess.run([sys.executable, PROGRAM, address, transport], env=environment, check=True)


def test_since_is_not_misled_by_a_released_server(server, old_server):
    with tensord.connect(server.address) as new, tensord.connect(old_server.address) as old:
        new.publish("p", {"w": [1]})
        earlier = new.fetch_all("p")
        earlier.revisions["w"] = old.publish("p", {"w": [2]})  # As if the two had coincided.
        assert old.fetch_all("p", since=earlier)["w"].tolist() == [2]
        assert new.delete_all("p") == old.delete_all("p") == 1


def test_a_data_folder_with_every_table(released, cluster, tmp_path):
    options = "--data-dir", tmp_path, "--place", "disk=64MiB"
    old = cluster.spawn(*options, capacity="16MiB", env=released, lease=20)
    populate(old.store)
    old.store.snapshot()
    old.store.publish("shared", weights(1), replicas=1)
    old.store.create("pressure", 16 << 20, "uint8").clear()
    old.store.delete("pressure")
    assert old.server.stop(signal.SIGTERM) == 0
    lines = (tmp_path / "manifest").read_text().splitlines()[1:-1]
    tables = "revision packs holders spilled tensors sets versions losses"
    assert [json.loads(line)[0] for line in lines] == tables.split()
    new = cluster.spawn(*options, capacity="16MiB", lease=20)
    assert any(info.spilled for info in new.store.list())
    assert_set(cluster.embed().store.fetch_all("shared"), weights(1))
    new.store.delete_all("shared")
    check_populated(new.store)


def test_each_server_pulls_from_the_other(released, cluster):
    members = [cluster.spawn(env=released, lease=20), cluster.spawn(lease=20)]
    for turn, (publisher, reader) in enumerate([members, members[::-1]]):
        prefix, given = f"set{turn}", {**weights(turn), "words": np.array(["é"], object)}
        revision = publisher.store.publish(prefix, given, replicas=1, attrs={"a": "b"}, ttl=1000)
        assert_set(found := reader.store.fetch_all(prefix), given)
        assert (found.revision, found.attrs) == (revision, {"a": "b"})
        before = reader.metric("pulled_bytes_total")
        given["w0"] = given["w0"] + 1
        publisher.store.publish(prefix, given, replicas=2)
        assert_set(reader.store.fetch_all(prefix), given)
        assert reader.metric("pulled_bytes_total") - before == given["w0"].nbytes
        given["w1"] = given["w1"] + 1
        reader.store.publish(prefix, given, replicas=2)
        assert_set(publisher.store.fetch_all(prefix), given)
        assert reader.store.delete_all(prefix) == len(given)
    found.clear()
    until(lambda: not any(member.allocated() for member in members))


def test_a_damaged_copy_on_a_released_server_goes_no_further(released, cluster):
    publisher, old = cluster.embed(), cluster.spawn(env=released, lease=20)
    publisher.store.publish("m", given := weights(1), replicas=2)
    flip_a_bit_in(old.server.pid, given["w1"])
    reader = cluster.embed()
    assert_set(reader.store.fetch_all("m"), given)
    assert reader.metric("mismatches_total") == 1


@pytest.mark.parametrize("old", [0, 1], ids=["publisher", "puller"])
def test_a_step_goes_whole_with_a_released_server_at_either_end(released, cluster, old):
    members = [cluster.spawn(lease=20), cluster.embed()]
    members.insert(old, cluster.spawn(env=released, lease=20))
    members[0].store.publish("m", weights(0), replicas=3)
    members[0].store.publish("m", given := stepped(weights(0)), replicas=3)
    for member in members:
        assert_set(member.store.fetch_all("m"), given)
    assert members[1].metric("pulled_bytes_total") == 8 << 20
    assert (members[2].metric("pulled_bytes_total") < 5 << 20) == bool(old)


def test_a_released_clients_arrays_outlive_a_server(released, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ExitStack() as cleanup:
        host = Host(Path(folder), tmp_path / "log", capacity="16MiB")
        host.start()
        cleanup.callback(host.stop)
        store = cleanup.enter_context(host.connect())
        store.feed("w", VALUE)
        reader = python(READER, host.address, env=released)
        assert reader.stdout.readline() == "fetched\n"
        host.restart()
        trample(store)
        assert ask(reader) == "True\n"
        finish(reader)
        wait_until_empty(host, store)
