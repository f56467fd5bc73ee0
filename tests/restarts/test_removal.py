"""A memory folder that is removed under its server is written again."""

import shutil
import signal
import urllib.error
import urllib.request

import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, random_bytes, until
from tensord_server import Server

REMOVALS = {
    "folder": shutil.rmtree,
    **{
        name: lambda at, name=name: (at / name).unlink() for name in ("cpu", "journal", "revisions")
    },
    "disk": lambda at: next(at.parent.glob("data/tensord-disk-*")).unlink(),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_kill_after_a_removal_loses_nothing(folder, removal, tmp_path):
    arguments = (
        "--memory-dir",
        folder,
        "--place",
        "disk=64MiB",
        "--data-dir",
        folder.parent / "data",
    )
    with (tmp_path / "log").open("w") as log:
        server = ServerProcess(*arguments, capacity="128MiB", stderr=log)
    with tensord.connect(server.address) as store:
        store.feed("large", random_bytes(70 * MIB))
        store.feed("spilled", random_bytes(MIB, 1), "disk")
        held = store.feed("held", random_bytes(3 * MIB, 2)).fetch()
        REMOVALS[removal](folder)
        until(lambda: "has been written again" in (tmp_path / "log").read_text())
        store.delete("held")
        store.release()
        store.feed("later", random_bytes(8 * MIB, 3))
        assert_same(held, random_bytes(3 * MIB, 2))
    server.stop(signal.SIGKILL)
    with ServerProcess(*arguments) as server, tensord.connect(server.address) as store:
        assert list(store) == ["large", "later", "spilled"]
        for name, nbytes, seed in [("large", 70, 0), ("spilled", 1, 1), ("later", 8, 3)]:
            assert_same(store.fetch(name), random_bytes(nbytes * MIB, seed))


def test_a_live_mapping_defers_the_writing_and_health_says_so(folder, caplog):
    def health():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://{server.http_address}/healthz").status
        except urllib.error.HTTPError as error:
            return error.status

    with (
        Server({"cpu": "64MiB"}, memory_dir=folder, http="127.0.0.1:0") as server,
        tensord.connect(server.address) as store,
    ):
        live = store.create("w", MIB, "uint8").mutable_data()
        shutil.rmtree(folder)
        until(lambda: health() == 503)
        assert "mutable_data()" in caplog.text
        live[:] = 7
    with (
        Server({"cpu": "64MiB"}, memory_dir=folder) as server,
        tensord.connect(server.address) as store,
    ):
        assert (store.fetch("w") == 7).all()


def test_a_server_goes_on_while_its_folder_cannot_be_made(folder, caplog):
    with (
        Server(
            {"cpu": "64MiB"}, memory_dir=folder / "in", socket=folder.parent / "socket"
        ) as server,
        tensord.connect(server.address) as store,
    ):
        store.feed("w", 7)
        with server._stopping:
            shutil.rmtree(folder)
            folder.write_text("in the way")
        until(lambda: "once that is possible" in caplog.text)
        assert store.fetch("w") == 7
        folder.unlink()
        until(lambda: "has been written again" in caplog.text)
        assert store.fetch("w") == 7
