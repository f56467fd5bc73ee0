"""`tensord_server.Server`, on the threads of the process that makes it."""

import errno
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, finish, python, until
from tensord_server import Server
from tensord_server.cgroup import memory_limit

PLACES = {"cpu": "32MiB"}


def test_two_servers_are_separate(transport):
    with (
        Server(PLACES) as first,
        Server({"CPU": 64 * MIB}) as second,
        tensord.connect(first.address, transport=transport) as one,
        tensord.connect(second.address, transport=transport) as two,
    ):
        assert (first.capacities, second.capacities) == ({"cpu": 32 * MIB}, {"cpu": 64 * MIB})
        one.feed("x", np.ones(MIB))
        assert "x" not in two
        two.feed("x", np.zeros(MIB))
        assert_same(one.fetch("x"), np.ones(MIB))


def test_the_default_is_half_of_the_memory():
    with Server() as server:
        assert 0 <= memory_limit() // 2 - server.capacities["cpu"] < 2 * MIB


def test_stop_twice_and_arrays_live_on(transport):
    with Server(PLACES) as server, tensord.connect(server.address, transport=transport) as store:
        held = store.feed("x", np.arange(MIB)).fetch()
        server.stop()
        server.stop()
        assert not os.path.exists(server.socket_path)
        with pytest.raises(tensord.Unavailable):
            store.list()
    assert_same(held, np.arange(MIB))


def test_threads_may_stop_a_server_together():
    server = Server(PLACES)
    start = threading.Barrier(4)

    def stop(_):
        start.wait()
        server.stop()
        return os.path.exists(server.socket_path)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(stop, range(4))) == [False] * 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"places": {"tpu": "1GiB"}}, "tpu"),
        ({"places": {"cpu": "lots"}}, "lots"),
        ({"places": {"cpu": -1}}, "-1"),
        ({"places": {"cpu": "1MiB"}}, "at least 8.0 MiB"),
        ({"places": {"cpu": "8MiB", "CPU": "8MiB"}}, "twice"),
        ({"places": "cpu=1GiB"}, "cpu=1GiB"),
        ({"places": PLACES, "listen": "no-port"}, "no-port"),
        ({"places": PLACES, "listen": 7465}, "7465"),
        ({"places": PLACES, "listen": "a..b:0"}, r"a\.\.b"),
        ({"places": PLACES, "max_tensors": 0}, "max_tensors"),
        ({"places": PLACES, "max_tensors": "many"}, "many"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause):
        Server(**options)


def test_a_taken_port_or_socket_is_refused_and_the_first_serves_on(tmp_path, transport):
    with Server(PLACES, socket=tmp_path / "s") as first:
        with pytest.raises(tensord.Unavailable, match=f"{first.address}.*in use"):
            Server(PLACES, listen=first.address)
        with pytest.raises(tensord.Unavailable, match="another server"):
            Server(PLACES, socket=tmp_path / "s")
        assert (tmp_path / "s").stat().st_mode & 0o777 == 0o600
        with tensord.connect(first.address, transport=transport) as store:
            assert store.list() == []


def test_a_name_with_an_address_that_this_host_lacks(monkeypatch):
    """As `localhost` is in a container with no IPv6."""

    class WithoutIpv6(socket.socket):
        def bind(self, address):
            if address[0] == "::1":
                raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
            super().bind(address)

    found = [
        (socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", 0, 0, 0)),
        (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0)),
    ]
    monkeypatch.setattr(socket, "socket", WithoutIpv6)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    with Server(PLACES, listen="localhost:0") as server, tensord.connect(server.address) as store:
        assert store.list() == []
    del found[1]
    with pytest.raises(tensord.Unavailable, match="localhost:0"):
        Server(PLACES, listen="localhost:0")


def test_without_memfd_it_serves_grpc_alone(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create")
    with Server(PLACES) as server, tensord.connect(server.address) as store:
        assert (server.socket_path, store.transport) == (None, "remote")
        assert_same(store.feed("x", np.arange(MIB)).fetch(), np.arange(MIB))
        store.delete("x")
        until(lambda: store.stats().allocated_bytes == 0)
        assert store.release().released_bytes == 8 * MIB
        with pytest.raises(tensord.Unavailable, match="cannot map"):
            tensord.connect(server.address, transport="local")
    with pytest.raises(tensord.InvalidArgument, match="Linux"):
        Server(PLACES, socket=tmp_path / "s")


def test_a_forked_child_cannot_stop_its_parents_server():
    script = """
        import os
        from tensord_server import Server

        with Server({"cpu": "32MiB"}) as server:
            address = f"unix:{server.socket_path}"
            tensord.connect(address).feed("x", np.ones(1 << 20))
            if not (child := os.fork()):
                server.stop()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert tensord.connect(address).fetch("x").all()
    """
    finish(python(script))


def test_no_threads_descriptors_or_files_are_left(tmp_path):
    script = """
        import os, threading, time
        from tensord_server import Server

        def use():
            with Server({"cpu": "32MiB"}) as server:
                for transport in ("local", "grpc"):
                    with tensord.connect(server.address, transport=transport) as store:
                        store.feed("x", np.ones(1 << 20), ttl=100).fetch()
                try:
                    Server({"cpu": "32MiB"}, listen=server.address)
                except tensord.Unavailable:
                    pass

        def held():
            mapped = "memfd:tensord" in open("/proc/self/maps").read()
            return threading.active_count(), mapped, len(os.listdir("/proc/self/fd"))

        with Server({"cpu": "32MiB"}):  # While gRPC is in use, it keeps descriptors of its own.
            use()
        before = held()
        for _ in range(12):
            use()
        deadline = time.monotonic() + 20
        while (now := held())[:2] != (1, False) or now[2] > before[2]:
            assert time.monotonic() < deadline, (before, now, threading.enumerate())
            time.sleep(0.01)
    """
    finish(python(script, env={**os.environ, "TMPDIR": str(tmp_path)}))
    assert list(tmp_path.iterdir()) == []


def test_odd_places_are_warned_of(caplog):
    with Server({"disk": "8MiB"}), Server({"cpu": 2 * memory_limit()}):
        assert "there is no cpu place" in caplog.text
        assert "that this process may use" in caplog.text
