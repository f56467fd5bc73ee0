"""The local socket in the temporary folders that users have, and what a client does without it."""

import os
import shutil
import socket
import tempfile

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, until
from tensord_server import Server


@pytest.mark.parametrize("remove", [os.unlink, lambda path: shutil.rmtree(os.path.dirname(path))])
@pytest.mark.parametrize("given", [False, True], ids=["default", "given"])
def test_a_removed_socket_comes_back(remove, given):
    with (
        tempfile.TemporaryDirectory() as folder,
        Server({"cpu": "16MiB"}, socket=f"{folder}/socket" if given else None) as server,
        tensord.connect(server.address) as early,
    ):
        path, held = server.socket_path, early.feed("x", np.ones(MIB)).fetch()
        remove(path)
        with tensord.connect(server.address, transport="local") as late:
            assert [pin.name for pin in late.pins()] == ["x"]
        remove(path)
        until(lambda: os.path.exists(path) and os.stat(path).st_mode & 0o777 == 0o600)
        assert_same(held, early.fetch("x", copy=True))
    assert not os.path.exists(path)


def test_a_temporary_folder_too_deep_for_a_socket(tmp_path, monkeypatch):
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with Server({"cpu": "8MiB"}) as server, tensord.connect(server.address) as store:
        assert store.transport == "local"
    assert list(deep.iterdir()) == []


@pytest.fixture
def hidden(monkeypatch):
    """While this list has an error, every Unix socket fails with it, as in another container."""
    errors, connect = [], socket.socket.connect

    def connect_unless_hidden(sock, address):
        if errors and sock.family == socket.AF_UNIX:
            raise errors[0]
        connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", connect_unless_hidden)
    return errors


@pytest.mark.parametrize(
    ("error", "cause"),
    [(FileNotFoundError(2, "gone"), "not there"), (PermissionError(13, "no"), "--socket-group")],
)
def test_a_client_that_falls_back_says_why_once_and_returns(
    server, hidden, caplog, monkeypatch, error, cause
):
    monkeypatch.setattr("tensord._transport.base.FIRST_PAUSE_S", 0.01, raising=False)
    hidden.append(error)
    with pytest.raises(tensord.Unavailable, match=f"cannot map .*{cause}"):
        tensord.connect(server.address, transport="local")
    with tensord.connect(server.address) as store:
        for _ in range(50):
            assert store.list("absent") == []
        assert store.transport == "remote"
        hidden.clear()
        until(lambda: store.transport == "local")
    assert [cause in record.message for record in caplog.records] == [True]


def test_a_client_on_another_host_has_nothing_to_report(server, hidden, caplog, monkeypatch):
    hidden.append(FileNotFoundError(2, "gone"))
    monkeypatch.setattr("tensord._transport.link.host_id", lambda: "elsewhere")
    with tensord.connect(server.address) as store:
        assert (store.transport, caplog.text) == ("remote", "")
    with pytest.raises(tensord.Unavailable, match="another host"):
        tensord.connect(server.address, transport="local")


def test_a_removed_folder_comes_back_as_closed_as_it_was():
    with (
        tempfile.TemporaryDirectory() as folder,
        Server({"cpu": "16MiB"}, socket=f"{folder}/socket", socket_mode=0o666) as server,
    ):
        shutil.rmtree(folder)
        until(lambda: os.path.exists(server.socket_path))
        assert os.stat(folder).st_mode & 0o777 == 0o700
