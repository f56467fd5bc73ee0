"""With no tokens, a server's ports serve its own user and root, and nobody else."""

import json
import os
import socket

import pytest

import tensord
from harness import finish, python, until
from tensord_server import Server
from tensord_server.rpc import owners

NOBODY = 65534
SMALL = {"cpu": "8MiB"}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
# It tries every way in, once as root to load what each needs, and then as the other user.
VISITOR = """
import grpc, http.client, json, os, socket
address, page, path, direct_port = sys.argv[1:]

def call(method, request=b""):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return list(channel.stream_stream(method)(iter([request])))

def get(path):
    (connection := http.client.HTTPConnection(page)).request("GET", path)
    assert connection.getresponse().status == 200

def direct():
    with socket.create_connection((address.rpartition(":")[0].strip("[]"), int(direct_port))) as s:
        s.settimeout(1)
        try:
            assert s.recv(1)
        except TimeoutError:  # It waits for a ticket.
            pass

def feed(address, **options):
    with tensord.connect(address, **options) as store:
        store.feed("x", np.ones(1 << 18))

ways = {
    "unary": lambda: call("/tensord.v1.TensorService/List"),
    "download": lambda: call("/tensord.v1.TensorService/FetchStream", b"\\n\\x01x"),
    "health": lambda: call("/grpc.health.v1.Health/Check"),
    "reflection": lambda: call("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"),
    "remote": lambda: feed(address, transport="remote"),
    "default": lambda: feed(address),
    "socket": lambda: feed(f"unix:{path}"),
    "direct": direct,
    **{path: lambda path=path: get(path) for path in ("/", "/metrics", "/healthz")},
}
def works(way):
    try:
        way()
    except (grpc.RpcError, tensord.TensordError, AssertionError):
        return False
    return True
feed(address)
assert all(works(way) for name, way in ways.items() if name != "direct")
os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(json.dumps({name: works(way) for name, way in ways.items()}))
"""


def free_port(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, 0), family=family) as held:
            return held.getsockname()[1]
    except OSError:
        pytest.skip(f"this host has no {host}")


def visit(host, **options):
    """Whether each way lets another user in."""
    port, at = free_port(host), f"[{host}]:0" if ":" in host else f"{host}:0"
    with Server(SMALL, listen=at, http=at, direct_port=port, **options) as server:
        arguments = server.address, server.http_address, server.socket_path, port
        return json.loads(finish(python(VISITOR, *arguments)))


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_user_gets_in_nowhere(host):
    assert set(visit(host).values()) == {False}


@needs_root
def test_insecure_opens_the_ports_and_a_group_opens_the_socket():
    assert [way for way, works in visit("127.0.0.1", insecure=True).items() if not works] == [
        "socket"
    ]
    opened = visit("127.0.0.1", socket_group=NOBODY)
    assert [way for way, works in opened.items() if works] == ["default", "socket"]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost"])
def test_its_own_user_is_served_at_any_loopback_address(host):
    with Server(SMALL, listen=f"{host}:0") as server:
        assert tensord.connect(server.address, transport="grpc").list() == []


@pytest.mark.parametrize("has_netlink", [True, False])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_only_an_open_socket_has_an_owner(monkeypatch, host, has_netlink):
    free_port(own := host.removeprefix("::ffff:"))
    if has_netlink:
        monkeypatch.setattr(owners, "_read_proc", lambda *_: (0, 0, 0))
    else:
        monkeypatch.setattr(owners, "_ask_netlink", lambda *_: None)
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    with (
        socket.create_server((own, 0), family=family) as listener,
        socket.create_connection((host, listener.getsockname()[1])) as caller,
        listener.accept()[0] as accepted,
    ):
        assert owners.is_own(accepted)
        if os.geteuid() == 0:
            os.fchown(caller.fileno(), NOBODY, NOBODY)
            assert not owners.is_own(accepted)
            with monkeypatch.context() as patch:
                patch.setattr(os, "geteuid", lambda: NOBODY)
                assert owners.is_own(accepted)
        caller.close()  # The kernel then shows root as the owner of what is left.
        until(lambda: accepted.recv(1) == b"")
        assert not owners.is_own(accepted)
        # The kernel answers with a listener where there is no such connection.
        assert not owners.is_own_peer(listener.getsockname()[:2], [(own, 1)])
