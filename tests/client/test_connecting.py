"""How a client finds its server, and what it says when it cannot."""

import socket

import numpy as np
import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, until


def test_the_transport_is_chosen_by_itself(server, monkeypatch):
    monkeypatch.setenv("TENSORD_ADDRESS", server.address)
    with tensord.connect() as store:
        assert (store.address, store.transport) == (server.address, "local")


def test_a_unix_address_is_the_local_lane(server, store):
    with tensord.connect(f"unix:{server.socket_path}") as direct:
        assert direct.transport == "local"
        direct.feed("x", np.ones(MIB))
    assert_same(store.fetch("x"), np.ones(MIB))


@pytest.mark.parametrize("transport", ["auto", "local", "grpc"])
def test_no_server_at_the_port(transport):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(tensord.Unavailable, match=f"no tensord server at {address}"):
            tensord.connect(address, transport=transport)


def test_no_server_at_the_path(tmp_path):
    with pytest.raises(ConnectionError, match=f"no tensord server at unix:{tmp_path}/absent"):
        tensord.connect(f"unix:{tmp_path}/absent")


def test_a_listener_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(tensord.Unavailable, match=address):
            tensord.connect(address, timeout=0.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"address": "no-port"}, "no-port"),
        ({"address": "127.0.0.1:65536"}, "65536"),
        ({"transport": "pigeon"}, "pigeon"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "nan"),
    ],
)
def test_bad_options(server, options, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause):
        tensord.connect(**{"address": server.address, **options})


def test_a_closed_client_refuses_calls(store):
    x = store.feed("x", 1)
    store.close()
    store.close()
    for call in (store.list, x.fetch):
        with pytest.raises(tensord.Unavailable, match="closed"):
            call()


def test_a_call_times_out_and_the_client_goes_on(transport, stopped):
    with (
        ServerProcess() as server,
        tensord.connect(server.address, transport=transport, timeout=2) as store,
    ):
        store.feed("x", np.ones(MIB, "u1"))
        with stopped(server.process):
            with pytest.raises(tensord.Timeout, match="did not answer"):
                store.fetch("x")
            with pytest.raises(TimeoutError, match="unknown"):
                store.feed("y", np.ones(MIB, "u1"))
        assert store.fetch("x").all()
        until(lambda: not store.pins() and store.stats().blocks == len(store.list()))


def test_a_client_reconnects_after_a_restart(transport):
    with ServerProcess() as first:
        store = tensord.connect(first.address, transport=transport)
        revision = store.feed("x", 1).revision
    with pytest.raises(tensord.Unavailable):
        store.fetch("x")
    with ServerProcess(listen=first.address), store:
        assert store.feed("x", np.ones(MIB), if_revision=0).revision > revision
        assert store.transport == transport


def test_max_tensors(transport):
    with (
        ServerProcess("--max-tensors", 2) as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        store.feed("a", 1)
        store.declare("b", 1, "int8")
        before = store.list(), store.stats()
        for call in (
            lambda: store.feed("c", np.ones(MIB)),
            lambda: store.create("c", MIB, "int8"),
            lambda: store.declare("c", 1, "int8"),
            lambda: store.publish("c", {"d": np.ones(MIB)}),
        ):
            with pytest.raises(tensord.OutOfMemory, match="--max-tensors"):
                call()
        assert (store.list(), store.stats()) == before
        store.feed("a", 2)
        store.delete("b")
        assert store.feed("c", 3).fetch() == 3
