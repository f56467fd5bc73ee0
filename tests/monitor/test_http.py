"""Who gets an answer on --http, and what a bad or slow client can and cannot do."""

import base64
import logging
import os
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

import tensord
from harness import ROOT, TENSORD, until
from tensord._common.addresses import split_address
from tensord_server import ServerTls
from tensord_server.monitor import listener

TOKENS = {"read": "r:secret", "write": "w-secret", "admin": "a-secret"}


def basic(text):
    return "Basic " + base64.b64encode(text).decode()


def dial(site):
    return socket.create_connection(split_address(site.address), timeout=30)


def is_cut(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except ConnectionError:
        return True


def health_check(site):
    return subprocess.run(
        [sys.executable, "-I", "-S", ROOT / "docker/healthcheck.py"],
        env={"TENSORD_HTTP": site.address},
        capture_output=True,
    ).returncode


def trusting(pems, identity=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(pems / "server.pem")
    if identity:
        context.load_cert_chain(pems / f"{identity}.pem", pems / f"{identity}.key")
    return context


def test_paths_and_methods(site):
    assert site.get("/healthz").text == "ok\n"
    assert site.get("/metrics?x=1").headers["Content-Type"].startswith("text/plain; version=")
    head = site.get("/", "HEAD")
    assert (head.status, head.text) == (200, "")
    assert site.get("/page.css").status == 404
    for method in ("POST", "PUT", "DELETE"):
        reply = site.get("/", method)
        assert (reply.status, reply.headers["Allow"]) == (405, "GET, HEAD")


@pytest.mark.parametrize("path", ["/", "/metrics"])
def test_tokens(start, path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    site = start(tokens=TOKENS)
    for token in TOKENS.values():
        for header in (f"Bearer {token}", basic(f"anyone:{token}".encode())):
            assert site.get(path, Authorization=header).status == 200
    wrong = ["", "Bearer x-secret", "Basic é!", basic(b"w-secret"), basic(b":\xff"), "w-secret"]
    replies = [site.get(path, Authorization=header) for header in wrong]
    replies.append(site.get(f"{path}?token=w-secret"))
    for reply in replies:
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Basic realm="tensord"')
        assert "secret" not in reply.text
    assert site.get("/healthz").status == 200
    labels = {"method": "Authenticate", "lane": "http", "reason": "PERMISSION_DENIED"}
    admitted = {"Authorization": "Bearer w-secret"}
    assert site.metric("tensord_errors_total", admitted, **labels) == len(replies)
    assert "secret" not in caplog.text + "".join(capfd.readouterr())


def test_an_open_server_on_loopback_answers_only_to_its_own_names(site, start):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:9"):
        assert site.get("/", Host=host).status == 200
    for host in ("other.example", "localhost.example:80", "127.0.0.1.example", "[", ""):
        assert site.get("/", Host=host).status == site.get("/metrics", Host=host).status == 403
    guarded = start(tokens=TOKENS)
    assert guarded.get("/", Host="other.example", Authorization="Bearer w-secret").status == 200


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x00\xff secret nonsense\r\n\r\n", b"400"),
        (b"GET /" + b"s" * 65532, b"414"),
        (b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 101, b"431"),
    ],
    ids=["nonsense", "long", "headers"],
)
def test_a_bad_request_is_refused_and_not_echoed(site, request_, status, capfd):
    with dial(site) as connection, connection.makefile("rb") as replies:
        connection.sendall(request_)
        reply = replies.read()
    assert reply.split()[1] == status
    assert b"secret" not in reply
    assert capfd.readouterr().err == ""
    assert site.get("/healthz").status == 200


def test_https(start, pems):
    site = start(tls=ServerTls(pems / "server.pem", pems / "server.key"))
    with dial(site):  # It never starts its handshake.
        assert site.get("/", context=trusting(pems)).status == 200
    with pytest.raises(ConnectionError):
        site.get("/healthz")


def test_under_mutual_tls_only_the_health_check_needs_no_certificate(start, pems):
    site = start(tls=ServerTls(pems / "server.pem", pems / "server.key", pems / "client.pem"))
    assert site.get("/healthz", context=trusting(pems)).status == 200
    assert health_check(site) == 0
    for path in ("/", "/metrics"):
        assert site.get(path, context=trusting(pems)).status == 403
        assert site.get(path, context=trusting(pems, "client")).status == 200
        with pytest.raises((ssl.SSLError, ConnectionError)):
            site.get(path, context=trusting(pems, "stranger"))


def test_the_images_health_check_follows_the_server(site):
    assert health_check(site) == 0
    site.server.stop()
    assert health_check(site) == 1


def test_on_a_full_port_the_oldest_connection_makes_way(start, monkeypatch):
    monkeypatch.setattr(listener, "CONNECTION_S", 600)
    site = start()
    with ExitStack() as cleanup:
        idle = [cleanup.enter_context(dial(site)) for _ in range(listener.MAX_CONNECTIONS + 5)]
        assert site.get("/healthz").status == 200
        assert all(map(is_cut, idle[:5]))
        idle[-1].sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.0 200"


def test_a_client_that_trickles_is_cut_off(site, monkeypatch):
    monkeypatch.setattr(listener, "CONNECTION_S", 0.2)
    with dial(site) as connection, pytest.raises(ConnectionError):
        until(lambda: not connection.send(b"G"))


def test_stop_leaves_no_thread_and_frees_the_port(start, monkeypatch):
    monkeypatch.setattr(listener, "CONNECTION_S", 600)
    site = start()
    with dial(site) as stalled:
        assert site.get("/healthz").status == 200
        site.server.stop()
        assert is_cut(stalled)
    until(lambda: "tensord-http" not in [thread.name for thread in threading.enumerate()])
    assert start(http=site.address).get("/healthz").status == 200


def test_a_taken_port_is_one_line(site, start):
    with pytest.raises(tensord.Unavailable, match=f"{site.address}.*--http"):
        start(http=site.address)
    variables = {"TENSORD_LISTEN": "127.0.0.1:0", "TENSORD_HTTP": site.address}
    done = subprocess.run(
        [TENSORD, "serve"], env=os.environ | variables, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert site.address in done.stderr
