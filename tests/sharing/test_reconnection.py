"""A client outlives its server, and never sends a change twice."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, random_bytes, until
from tensord._transport.base import Lost
from tensord_server.sets import publishing as sets


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.parametrize("first", ["read", "change", "change after an outage"])
def test_a_client_and_its_handles_find_the_new_server(transport, how, first):
    old, new = random_bytes(MIB, 1), random_bytes(MIB, 2)
    with ServerProcess() as server, tensord.connect(server.address, transport=transport) as store:
        handle = store.feed("m/x", old)
        held = store.fetch_all("m")
        server.stop(how)
        if first == "change after an outage":
            for call in (handle.fetch, lambda: store.feed("lost", 1)):
                with pytest.raises(tensord.Unavailable, match=server.address):
                    call()
        with ServerProcess(listen=server.address):
            if first == "read":
                assert store.list() == []
            assert store.publish("m", {"x": new}, if_revision=0) > held.revision
            assert store.transport == transport
            assert_same(handle.fetch(), new)
            assert_same(store.fetch_all("m", since=held)["x"], new)
            assert_same(held["x"], old)
            assert [info.name for info in store.list()] == ["m/x"]


def test_a_socket_address_finds_the_new_server_and_the_old_memory_is_unmapped(tmp_path):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:tensord" in line}

    path, others = tmp_path / "socket", mapped()
    with ServerProcess("--socket", path) as server, tensord.connect(f"unix:{path}") as store:
        held = store.feed("x", random_bytes(MIB)).fetch()
        (old,) = mapped() - others
        server.stop(signal.SIGKILL)
        with ServerProcess("--socket", path):
            assert store.feed("x", 1).fetch() == 1
            assert old in mapped()
            del held
            until(lambda: old not in mapped())


def test_a_change_whose_reply_is_lost_is_not_sent_again(store, monkeypatch):
    counter = store.feed("counter", [0])
    transport = store._link.transport()
    call = transport.call

    def lose_the_reply(*arguments):
        call(*arguments)
        raise Lost("cut off", sent=True)

    monkeypatch.setattr(transport, "call", lose_the_reply)
    with pytest.raises(tensord.Unavailable, match="unknown"):
        counter.scatter_add([0], [1])
    assert counter.fetch().tolist() == [1]


def test_a_change_cut_off_as_the_server_runs_it_is_not_sent_again(embedded, monkeypatch):
    store, _ = embedded
    runs, cut, publish = [], threading.Event(), sets.publish

    def slow_to_reply(*arguments, **options):
        runs.append(publish(*arguments, **options))
        cut.wait(30)
        return runs[-1]

    monkeypatch.setattr(sets, "publish", slow_to_reply)
    transport = store._link.transport()
    connections = []
    if store.transport == "local":
        store.stats()
        connections = transport._idle.copy()
    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(store.publish, "m", {"w": 1})
        until(lambda: runs)
        for connection in connections:
            connection.interrupt()
        transport.close()
        with pytest.raises(tensord.Unavailable, match="whether the Publish took effect"):
            publishing.result(30)
        cut.set()
    assert runs == [store.fetch_all("m").revision]


def test_a_connection_that_is_replaced_closes_its_channel(server):
    """gRPC keeps each channel that is not closed, so a client would grow with every restart."""

    def lose(*_):
        raise Lost("the server has gone", sent=False)

    with tensord.connect(server.address, transport="grpc") as client:
        channel = weakref.ref(client._link.transport()._channel)
        client._link.transport().call = lose
        assert client.places()

        def is_freed():
            gc.collect()
            return channel() is None

        until(is_freed)
