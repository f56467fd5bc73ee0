"""Tokens on every lane, TLS and mutual TLS, and who may reach the socket."""

import contextlib
import grp
import mmap
import os
import pickle
import queue
import stat

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensord
from harness import MIB, ServerProcess, assert_same, random_bytes, run_command, until
from tensord._common.rpcs import METHODS as RPCS
from tensord.v1 import message_class
from tensord_server import Server, ServerTls
from tensord_server.rpc.access import Access
from tensord_server.rpc.auth_interceptor import MAX_ANONYMOUS_CHECKS

TOKENS = {"read": "secret-r", "write": ["secret-w", "secret-w2"], "admin": "secret-a"}
READS = {"Hello", "Fetch", "FetchStream", "FetchAll", "Stat", "List", "Wait"}
READS |= {"Places", "Stats", "Pins", "Map", "Cluster"}
READS |= {"Drafts", "OpenVersion", "ListVersion", "ReadVersion", "History", "Retained"}
READS |= {"RenewLease", "EndLease", "FetchMany", "Touch", "Usage", "Spaces"}
READS |= {"WaitQueue", "Queues", "BeginFollow", "ReportFollow", "Status"}
ADMIN = {"Release", "Compact", "Snapshot", "SetCapacity", "SetSpace", "RemoveSpace"}
LARGE = random_bytes(2 * MIB)
SMALL = {"cpu": "32MiB"}


@pytest.fixture(scope="module")
def guarded():
    with Server(SMALL, tokens=TOKENS) as server:
        yield server


@pytest.mark.parametrize("lane", ["local", "remote", "grpc", "unix"])
def test_each_role_may_do_its_own_and_no_more(guarded, lane):
    def connect(token):
        if lane == "unix":
            return tensord.connect(f"unix:{guarded.socket_path}", token=token)
        return tensord.connect(guarded.address, transport=lane, token=token)

    for token, cause in ((None, "needs a token"), ("secret-x", "does not know")):
        with pytest.raises(tensord.PermissionDenied, match=cause) as refusal:
            connect(token)
        assert "secret" not in str(refusal.value)
    with connect("secret-r") as reader, connect("secret-w2") as writer:
        writer.feed("x", LARGE)
        handle = reader["x"]
        assert_same(handle.fetch(), LARGE)
        assert handle.max().fetch() == 255
        changes = [
            lambda: reader.feed("x", LARGE[::-1]),
            lambda: reader.publish("set", {"a": LARGE}),
            lambda: handle.fill(0),
            lambda: handle.save("y"),
            lambda: reader.delete("x"),
            *([handle.mutable_data] if reader.transport == "local" else []),
        ]
        for change in (*changes, writer.release, writer.compact, writer.snapshot):
            with pytest.raises(tensord.PermissionDenied, match="needs a token of the role"):
                change()
        assert_same(reader.fetch("x"), LARGE)
    with connect("secret-a") as admin:
        admin.delete("x")
        assert admin.compact().moved_bytes == 0


@pytest.mark.parametrize(
    ("token", "allowed"),
    [
        ("", set()),
        ("secret-r", READS),
        ("secret-w", set(RPCS) - ADMIN),
        ("secret-a", set(RPCS)),
    ],
)
def test_every_rpc_is_guarded(guarded, token, allowed):
    let_in = set()
    with grpc.insecure_channel(guarded.address) as channel:
        for name, rpc in RPCS.items():
            request = message_class(rpc.input_type)()
            if "header" in rpc.input_type.fields_by_name:
                request.header.SetInParent()
            call = channel.stream_stream(f"/{rpc.containing_service.full_name}/{name}")
            metadata = [("authorization", f"Bearer {token}")]
            replies = call(iter([request.SerializeToString()]), metadata=metadata)
            with contextlib.suppress(grpc.RpcError):
                list(replies)
            if replies.code() is not grpc.StatusCode.PERMISSION_DENIED:
                let_in.add(name)
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert let_in == allowed
    assert health.status == health.SERVING


def test_a_stranger_cannot_keep_a_stream_open(guarded):
    silence = queue.SimpleQueue()
    with grpc.insecure_channel(guarded.address) as channel:
        for method in (
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            "/tensord.v1.TensorService/Stat",
        ):
            call = channel.stream_stream(method)(iter(silence.get, None))
            assert call.code() is grpc.StatusCode.PERMISSION_DENIED
            silence.put(None)


def test_silent_health_checks_are_capped(guarded):
    silence = queue.SimpleQueue()
    with grpc.insecure_channel(guarded.address) as channel:
        check = channel.stream_stream("/grpc.health.v1.Health/Check")
        calls = [check(iter(silence.get, None)) for _ in range(MAX_ANONYMOUS_CHECKS + 3)]
        until(lambda: sum(call.done() for call in calls) == 3)
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.PERMISSION_DENIED}
        for _ in calls:
            silence.put(None)


def test_a_reader_gets_a_descriptor_that_cannot_write(guarded):
    with tensord.connect(guarded.address, token="secret-r") as reader:
        (fd,) = (region.descriptor for region in reader._link.transport()._session.regions)
        with pytest.raises(PermissionError):
            mmap.mmap(fd, 4096, mmap.MAP_SHARED, mmap.PROT_WRITE)
        assert stat.S_IMODE(os.fstat(fd).st_mode) == 0o400


def test_a_token_travels_with_a_pickle_but_shows_nowhere(guarded, monkeypatch):
    monkeypatch.setenv("TENSORD_TOKEN", "secret-w")
    with tensord.connect(guarded.address) as store:
        monkeypatch.delenv("TENSORD_TOKEN")
        with pickle.loads(pickle.dumps(store)) as copy:
            handle = copy.feed("y", 1)
        assert "secret" not in repr([store, handle, vars(store._link), vars(guarded)])
    with pytest.raises(tensord.InvalidArgument) as refusal:
        tensord.connect(guarded.address, token="secret with spaces")
    assert "secret" not in str(refusal.value)


def test_token_files_and_the_log(tmp_path):
    (tmp_path / "write").write_bytes(b"\xef\xbb\xbfsecret-w\r\n\r\nsecret-w2\r\n")
    (tmp_path / "wrong").write_text("secret-x")
    options = ("--token-file", tmp_path / "write", "--log-level", "debug")
    with (
        (tmp_path / "log").open("w") as log,
        ServerProcess(*options, capacity="8MiB", stderr=log) as server,
    ):
        given = ("--address", server.address, "--token-file")
        assert run_command("ls", *given, tmp_path / "write").returncode == 0
        assert "does not know" in run_command("ls", *given, tmp_path / "wrong").stderr
        assert (
            "the server was given none" in run_command("release", *given, tmp_path / "write").stderr
        )
    logged = (tmp_path / "log").read_text()
    assert "PERMISSION_DENIED" in logged
    assert "secret" not in logged + server.banner


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"listen": "0.0.0.0:0"}, "--insecure"),
        ({"listen": "[::]:0"}, "--insecure"),
        ({"http": "0.0.0.0:0"}, "--insecure"),
        ({"tokens": {"read": "same", "admin": "same"}}, "two roles"),
        ({"tokens": {"write": []}}, "no token"),
        ({"tokens": {"write": ""}}, "a token must be"),
        ({"tokens": {"secret": "write"}}, "by role"),
        ({"socket_group": "no-such-group"}, "no group"),
        ({"socket_mode": 660}, "octal"),
        ({"tls": ServerTls("missing.pem", "missing.key")}, "cannot read missing.pem"),
        ({"tls": ServerTls(os.devnull, os.devnull)}, "not a PEM file"),
    ],
)
def test_unsafe_or_wrong_options_are_refused(options, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause):
        Server(SMALL, **options)


def test_a_token_or_insecure_permits_other_hosts():
    with pytest.raises(tensord.InvalidArgument):
        Access({}, insecure=False).check_exposure("0.0.0.0:7465")
    Access({}, insecure=True).check_exposure("0.0.0.0:7465")
    Access({"read": "t"}, insecure=False).check_exposure("0.0.0.0:7465")


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, 0o600), ({"socket_mode": 0o666}, 0o666), ({"socket_group": os.getgid()}, 0o660)],
)
def test_the_sockets_permissions(options, mode):
    with Server(SMALL, **options) as server:
        found = os.stat(server.socket_path)
    assert (stat.S_IMODE(found.st_mode), found.st_gid) == (mode, os.getgid())


def test_socket_options_on_the_command_line():
    group = grp.getgrgid(os.getgid()).gr_name
    with ServerProcess("--socket-mode", "0640", "--socket-group", group, capacity="8MiB") as server:
        assert stat.S_IMODE(os.stat(server.socket_path).st_mode) == 0o640


def test_tls(pems):
    with Server(SMALL, tls=ServerTls(pems / "server.pem", pems / "server.key")) as server:
        with tensord.connect(server.address, transport="remote", tls=pems / "server.pem") as store:
            assert_same(store.feed("x", LARGE).fetch(), LARGE)
            assert store.transport == "grpc", "the direct lane is not encrypted"
        named = tensord.Tls(pems / "server.pem", server_name="server.test")
        with tensord.connect(server.address, tls=named) as store:
            assert (store.transport, np.array_equal(store.fetch("x"), LARGE)) == ("local", True)
        misnamed = tensord.Tls(pems / "server.pem", server_name="other.test")
        for wrong in (None, True, pems / "stranger.pem", misnamed):
            with pytest.raises(tensord.Unavailable, match="TLS"):
                tensord.connect(server.address, tls=wrong)
    with pytest.raises(tensord.InvalidArgument, match="certificate's own"):
        Server(SMALL, tls=ServerTls(pems / "server.pem", pems / "client.key"))


def test_mutual_tls(pems):
    options = ["--tls-cert", pems / "server.pem", "--tls-key", pems / "server.key"]
    with ServerProcess(*options, "--tls-client-ca", pems / "client.pem", capacity="8MiB") as server:
        for name in (None, "stranger"):
            identity = (pems / f"{name}.pem", pems / f"{name}.key") if name else ()
            with pytest.raises(tensord.Unavailable, match="client certificate"):
                tensord.connect(server.address, tls=tensord.Tls(pems / "server.pem", *identity))
        listed = run_command(
            *("ls", "--json", "--address", server.address, "--tls-ca", pems / "server.pem"),
            *("--tls-client-cert", pems / "client.pem", "--tls-client-key", pems / "client.key"),
        )
        assert (listed.returncode, listed.stdout) == (0, "[]\n")
