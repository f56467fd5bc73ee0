"""Large remote payloads on plain TCP: tickets, fallback, and transfers that break off."""

import asyncio
import socket
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import tensord
from clusters import free_port
from harness import MIB, assert_same, random_bytes, until
from tensord import direct
from tensord._transport import base
from tensord._transport import direct_lane as client_lane
from tensord.v1 import tensor_pb2, tensor_service_pb2_grpc
from tensord.v1 import tensor_service_pb2 as pb
from tensord_server import Server
from tensord_server.rpc import direct_lane as server_lane

ASK = ((direct.ASK_METADATA, "1"),)
LARGE = random_bytes(24 * MIB)


@pytest.fixture
def server():
    with Server({"cpu": "256MiB"}) as embedded:
        yield embedded


@pytest.fixture
def store(server):
    with tensord.connect(server.address, transport="remote") as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield tensor_service_pb2_grpc.TensorServiceStub(channel)


@pytest.fixture
def tickets(monkeypatch):
    """Every ticket that the server issues."""
    issued, make = [], server_lane.Ticket

    def record(port):
        issued.append(make(port))
        return issued[-1]

    monkeypatch.setattr(server_lane, "Ticket", record)
    return issued


def present(call):
    """Connects with the call's ticket. Returns the socket, and whether the server accepted."""
    port, secret = dict(call.initial_metadata())[direct.TICKET_METADATA].split()
    connection = socket.create_connection(("127.0.0.1", int(port)))
    connection.sendall(bytes.fromhex(secret))
    return connection, connection.recv(1) == direct.ACCEPTED


def begin_feed(stub, nbytes):
    value = tensor_pb2.Value(dtype=tensor_pb2.DTYPE_UINT8, shape=[nbytes], streamed_bytes=nbytes)
    header = pb.FeedStreamRequest(header=pb.FeedRequest(name="x", value=value))
    return stub.FeedStream.future(iter([header]), metadata=ASK)


def test_every_large_transfer_takes_the_lane(store, tickets):
    matrix = LARGE.view(np.uint32).reshape(-1, 1024)
    members = {"big-endian": matrix.astype(">u4"), "empty": LARGE[:0], "small": LARGE[:9]}
    members |= {"strided": matrix.T, "text": np.array(["ab\0" * 999] * 400, object)}
    handle = store.feed("x", matrix)
    assert_same(store.fetch("x"), matrix)
    handle[::2] = matrix[1::2]
    assert_same(handle[::2].fetch(), matrix[1::2])
    store.publish("set", members)
    fetched = store.fetch_all("set")
    for key, value in (members | {"big-endian": matrix}).items():
        assert_same(fetched[key], value)
    assert [ticket.completed for ticket in tickets] == [True] * 6
    assert store.transport == "remote"
    assert store.pins() == []


def test_small_payloads_and_the_grpc_transport_take_no_ticket(server, store, tickets):
    assert_same(store.feed("x", LARGE[:100_000]).fetch(), LARGE[:100_000])
    with tensord.connect(server.address, transport="grpc") as alone:
        assert_same(alone.feed("x", LARGE).fetch(), LARGE)
    assert tickets == []


def test_a_refused_upload_reports_the_servers_error(store):
    store.declare("x", (3,), "float32")
    with pytest.raises(tensord.InvalidArgument, match="declared"):
        store.feed("x", LARGE)
    assert store.transport == "remote"


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
@pytest.mark.parametrize("first", ["feed", "fetch"])
def test_a_blocked_port_is_tried_once(server, store, tickets, monkeypatch, listens, first):
    monkeypatch.setattr(client_lane, "CONNECT_S", 0.05)
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=lambda: 0))
    store.feed("x", LARGE[:9]).resize(len(LARGE))
    with socket.socket() as wall:
        wall.bind(("127.0.0.1", 0))
        if listens:
            wall.listen()
        issue = server_lane.Ticket
        monkeypatch.setattr(server_lane, "Ticket", lambda _: issue(wall.getsockname()[1]))
        if first == "fetch":
            assert_same(store.fetch("x")[:9], LARGE[:9])
        for _ in range(2):
            assert_same(store.feed("x", LARGE).fetch(), LARGE)
    assert (len(tickets), store.transport) == (1, "grpc")
    until(lambda: store.stats().allocated_bytes == len(LARGE))


def test_the_pause_after_a_stall_starts_short_and_grows(store, tickets, monkeypatch):
    now = [0]
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def seconds_on_grpc_after_a_stall():
        with monkeypatch.context() as patch:
            patch.setattr(client_lane, "_accepts", lambda *_: False)
            store.feed("x", LARGE[:MIB])
        start = now[0]
        while store.transport == "grpc":
            now[0] += 1
        return now[0] - start

    pauses = [seconds_on_grpc_after_a_stall() for _ in range(11)]
    assert pauses == [2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]
    store.feed("x", LARGE[:MIB])
    assert tickets[-1].completed
    assert seconds_on_grpc_after_a_stall() == 2


def test_a_ticket_grants_one_transfer(store, stub):
    store.feed("x", LARGE)
    call = stub.FetchStream(pb.FetchRequest(name="x"), metadata=ASK)
    assert next(call).items[0].streamed_bytes == len(LARGE)
    first, accepted = present(call)
    second, accepted_again = present(call)
    with first, second:
        assert (accepted, accepted_again) == (True, False)
        assert first.recv(len(LARGE), socket.MSG_WAITALL) == LARGE.tobytes()
        assert list(call) == []
        first.sendall(bytes(direct.TICKET_BYTES))
        assert first.recv(1) == b"", "a wrong ticket ends the connection"


def test_an_unused_ticket_expires(store, stub, monkeypatch):
    monkeypatch.setattr(server_lane, "TICKET_S", 0.1)
    call = begin_feed(stub, MIB)
    assert call.exception().code() is grpc.StatusCode.UNAVAILABLE
    connection, accepted = present(call)
    connection.close()
    assert (accepted, store.stats().allocated_bytes) == (False, 0)


@pytest.mark.parametrize("how", ["closes", "freezes"])
def test_an_upload_that_breaks_off_leaves_nothing(store, stub, monkeypatch, how):
    monkeypatch.setattr(server_lane, "_STALL_S", 0.1)
    call = begin_feed(stub, MIB)
    connection, _ = present(call)
    with connection:
        connection.sendall(bytes(1000))
        if how == "closes":
            connection.close()
        assert call.exception().code() is grpc.StatusCode.UNAVAILABLE
    assert ("x" in store, store.stats().allocated_bytes) == (False, 0)


def test_a_frozen_reader_loses_its_pin(store, stub, monkeypatch):
    store.feed("x", np.tile(LARGE, 4))
    monkeypatch.setattr(server_lane, "_STALL_S", 0.1)
    call = stub.FetchStream(pb.FetchRequest(name="x"), metadata=ASK)
    next(call)
    connection, _ = present(call)
    with connection, pytest.raises(grpc.RpcError, match="direct lane failed"):
        list(call)
    assert store.pins() == []


def test_a_cancelled_call_ends_its_transfer(store, stub, monkeypatch):
    store.feed("x", np.tile(LARGE, 4))
    monkeypatch.setattr(server_lane, "_STALL_S", 3600)
    call = stub.FetchStream(pb.FetchRequest(name="x"), metadata=ASK)
    next(call)
    connection, _ = present(call)
    with connection:
        call.cancel()
        until(lambda: not store.pins())


def test_cancelled_transfers_leak_nothing(server, store):
    store.feed("x", LARGE)

    async def cancel_midway():
        async with tensord.aio.connect(server.address, transport="remote") as client:
            for step in range(40):
                call = client.fetch("x") if step % 2 else client.feed("x", LARGE)
                task = asyncio.ensure_future(call)
                await asyncio.wait([task], timeout=step / 4000)
                task.cancel()
            return await client.fetch("x")

    assert_same(asyncio.run(cancel_midway()), LARGE)
    until(lambda: store.stats().allocated_bytes == len(LARGE) and not store.pins())


def test_a_taken_direct_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tensord.Unavailable, match=f"direct port {port}"):
            Server({"cpu": "8MiB"}, direct_port=port)


@pytest.mark.parametrize("option", ["listen", "http"])
def test_the_lane_cannot_be_given_a_port_that_the_server_needs(monkeypatch, option):
    wanted, listen = free_port(), server_lane.listen

    def unlucky(host, port):
        """The system's choice of a free port falls on the wanted one, if it is free."""
        try:
            with socket.socket() as trial:
                trial.bind((host, wanted))
        except OSError:
            return listen(host, port)
        return listen(host, wanted)

    monkeypatch.setattr(server_lane, "listen", unlucky)
    with Server({"cpu": "8MiB"}, **{option: f"127.0.0.1:{wanted}"}) as server:
        assert f"127.0.0.1:{wanted}" in (server.address, server.http_address)
