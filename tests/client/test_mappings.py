"""A local client maps what it uses, once, and does without where the system refuses."""

import ctypes
import errno
import os
import re
import select
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import (
    GIB,
    KIB,
    MIB,
    ServerProcess,
    assert_same,
    finish,
    proc_status,
    python,
    random_bytes,
    until,
)
from tensord_server import Server


def mappings(pid="self"):
    """Each mapping of a place, as its size and its flags."""
    pattern = r"^(\w+)-(\w+) [^\n]*memfd:tensord.*?^VmFlags: ([^\n]*)"
    found = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.M | re.S)
    return [(int(high, 16) - int(low, 16), flags.split()) for low, high, flags in found]


@pytest.fixture
def transport():
    return "local"


def test_one_private_mapping_serves_a_whole_fetch(store):
    pytest.importorskip("torch")
    store.publish("set", {str(n): np.full(64 * KIB, n % 256, "u1") for n in range(2000)})
    before = len(mappings())
    fetched = store.fetch_all("set", framework="torch")
    assert len(mappings()) <= before + 1
    fetched["7"].add_(1)
    assert [int(fetched[key].max()) for key in "678"] == [6, 8, 8]
    assert store.fetch_all("set", framework="torch")["7"].max() == 7


def test_aliases_in_one_torch_fetch_do_not_see_each_others_writes(store):
    pytest.importorskip("torch")
    store.create("set/x", (2, MIB), "uint8")[1].save("set/row")
    fetched = store.fetch_all("set", framework="torch")
    fetched["x"].add_(1)
    assert not fetched["row"].any()


def test_the_pages_that_torch_wrote_go_with_their_tensor(store):
    pytest.importorskip("torch")
    store.publish("set", {"kept": random_bytes(MIB), "written": np.zeros(64 * MIB, "u1")})
    fetched = store.fetch_all("set", framework="torch")
    fetched["written"].add_(1)
    before = proc_status("self", "RssAnon")
    del fetched["written"]
    until(lambda: proc_status("self", "RssAnon") < before - 60 * MIB)
    assert_same(fetched["kept"].numpy(), random_bytes(MIB))


def test_clients_of_a_vast_place_map_little_and_share_it():
    with ServerProcess(capacity="8TiB", stderr=subprocess.DEVNULL) as server:
        before = sum(size for size, _ in mappings())
        clients = [tensord.connect(server.address, transport="local") for _ in range(40)]
        held = [c.feed(f"x{n}", random_bytes(MIB, n)).fetch() for n, c in enumerate(clients)]
        for number, array in enumerate(held):
            assert_same(array, random_bytes(MIB, number))
        assert sum(size for size, _ in mappings()) - before <= 128 * GIB
        for client in clients:
            client.close()


def test_a_tensor_may_cross_from_one_window_to_the_next(store):
    store.create("filler", 255 * MIB, "uint8")
    first = store.feed("first", random_bytes(MIB // 2)).fetch()
    value = random_bytes(3 * MIB)
    assert_same(store.feed("x", value)[::-1].fetch(), value[::-1])
    assert_same(first, random_bytes(MIB // 2))


LIMITED = """
    import logging, resource
    logging.basicConfig(stream=sys.stdout)
    resource.setrlimit(getattr(resource, sys.argv[2]), (int(sys.argv[3]),) * 2)
    store = tensord.connect(sys.argv[1])
    value = np.arange(1 << 20)
    assert (store.feed("x", value).fetch() == value).all()
    print(store.transport, len(store.pins()) <= 1)
"""


@pytest.mark.parametrize(("limit", "nbytes"), [("RLIMIT_DATA", 16 * GIB), ("RLIMIT_AS", 32 * GIB)])
def test_a_client_under_a_ulimit(store, limit, nbytes):
    assert finish(python(LIMITED, store.address, limit, nbytes)) == "local True\n"


def test_a_server_under_a_ulimit_keeps_its_spare_addresses():
    script = """
        import resource
        from tensord_server.memory.host import SharedBacking
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        print(SharedBacking(1 << 30).span_bytes >> 30)
    """
    assert finish(python(script)) == "64\n"


def test_where_mapping_is_refused_auto_copies_and_says_why_once(caplog, monkeypatch):
    from tensord._shared import regions

    def refuse(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    value = random_bytes(4 * MIB).reshape(-1, 1024)
    with Server({"cpu": "32MiB"}) as server, tensord.connect(server.address) as store:
        monkeypatch.setattr(regions, "map_file", refuse)
        x = store.feed("x", value.T)
        held = [store.fetch("x"), store.fetch("x"), x[::-2, 1:].fetch()]
        for array, expected in zip(held, (value.T, value.T, value.T[::-2, 1:]), strict=True):
            assert_same(array, expected)
        assert store.pins() == []
        assert caplog.text.count("vm.max_map_count") == 1
        with tensord.connect(server.address, transport="local") as strict:
            for call in (
                x.mutable_data,
                lambda: strict.fetch("x"),
                lambda: strict.feed("y", value),
            ):
                with pytest.raises(tensord.Unavailable, match="refused to map"):
                    call()
            until(lambda: not strict.pins() and strict.stats().blocks == 1)


def test_no_mapping_goes_into_a_core_dump(server, store):
    pytest.importorskip("torch")
    x = store.feed("x", random_bytes(4 * MIB))
    held = x.fetch(), x.fetch(framework="torch"), x.mutable_data()
    for pid in ("self", server.pid):
        assert {"dd" in flags for _, flags in mappings(pid)} == {True}
    del held


def test_a_fork_does_not_wait_for_a_paused_server(stopped):
    script = """
        import os, time
        store = tensord.connect(sys.argv[1])
        array = store.feed("x", np.arange(1 << 20)).fetch()
        print("ready", flush=True)
        input()
        if not (child := os.fork()):
            print("forked", flush=True)
            input()
            os._exit(not (array == np.arange(1 << 20)).all())
        del array
        print(os.waitpid(child, 0)[1], flush=True)
        input()
    """
    with (
        ServerProcess() as server,
        tensord.connect(server.address) as store,
        python(script, server.address) as parent,
    ):
        try:
            assert parent.stdout.readline() == "ready\n"
            with stopped(server.process):
                print(file=parent.stdin, flush=True)
                assert select.select([parent.stdout], [], [], 5)[0], "the fork waits for the server"
                assert parent.stdout.readline() == "forked\n"
            store.feed("x", np.zeros(1 << 20))
            until(lambda: [pin.process[:7] for pin in store.pins()] == ["fork of"])
            store.compact()
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "0\n"
            until(lambda: not store.pins())
        finally:
            parent.kill()


def test_a_tensor_whose_pages_were_locked_is_let_go_all_the_same(store):
    pytest.importorskip("torch")
    tensor = store.feed("x", random_bytes(MIB)).fetch(framework="torch")
    assert not ctypes.CDLL(None).mlock(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(16384))
    del tensor
    until(lambda: not store.pins())
