"""A fetched value never changes, and what a client held comes back when it goes."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import MIB, PAGE, ServerProcess, assert_same, finish, random_bytes, until


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])
def test_a_slice_survives_everything(transport, how):
    value = random_bytes(3 * MIB)
    with ServerProcess(capacity="32MiB") as server:
        store = tensord.connect(server.address, transport=transport)
        other = tensord.connect(server.address)
        store.feed("ahead", np.ones(MIB, "u1"))
        part = store.feed("x", value).fetch()[5::7][1:]

        def churn():
            for number in range(24):
                other.feed(f"fill/{number}", np.full(MIB, number, "u1"))
            other.delete_all("fill")
            other.compact()
            other.release()

        for step in (
            lambda: store.feed("x", np.zeros(3 * MIB, "u1")),
            lambda: store.delete("x"),
            lambda: store.delete("ahead"),
            store.close,
        ):
            step()
            churn()
            assert_same(part, value[12::7])
        other.close()
        server.stop(how)
    assert_same(part, value[12::7])


@pytest.mark.parametrize("close", [False, True], ids=["open", "closed"])
def test_a_pin_ends_with_its_array_and_no_further_call(server, store, close):
    store.feed("x", np.ones(MIB, "u1"))
    with tensord.connect(server.address, transport="local") as reader:
        part = reader.fetch("x")[10:20]
        if close:
            reader.close()
        store.delete("x")
        assert store.stats().allocated_bytes == store.stats().pinned_bytes == MIB
        del part
        until(lambda: store.stats().allocated_bytes == 0)


def test_a_killed_reader_loses_its_pins(server, store, spawn):
    store.feed("x", np.ones(8 * MIB, "u1"))
    script = """
        held = tensord.connect(sys.argv[1]).fetch("x")
        print("ready", flush=True)
        sys.stdin.read()
    """
    reader = spawn(script, server.address)
    store.delete("x")
    assert [(pin.pid, pin.deleted) for pin in store.pins()] == [(reader.pid, True)]
    reader.kill()
    until(lambda: store.stats().allocated_bytes == 0)
    assert store.pins() == []


def test_a_writer_killed_mid_feed_leaves_a_whole_value(server, store, transport, spawn, stopped):
    script = """
        store = tensord.connect(sys.argv[1], transport=sys.argv[2])
        for turn in range(10**6):
            store.feed("x", np.broadcast_to(np.int32(turn), (16 << 20,)))
            if not turn:
                print("ready", flush=True)
    """
    writer = spawn(script, server.address, transport)

    def killed_with_a_reservation():
        with stopped(writer):
            if store.stats().blocks == 2:
                writer.kill()
                return True
        return False

    until(killed_with_a_reservation)
    until(lambda: store.stats().blocks == 1)
    value = store.fetch("x")
    assert value.min() == value.max()
    assert store.feed("x", 5).fetch() == 5


def test_a_reader_stopped_mid_fetch_gets_one_whole_value(server, store, transport, spawn, stopped):
    script = """
        store = tensord.connect(sys.argv[1], transport=sys.argv[2])
        print("ready", flush=True)
        while True:
            value = store.fetch("x")
            assert value.min() == value.max() != 3
            if value[0] == 2:
                break
    """
    store.feed("x", np.full(64 * MIB, 1, "u1"))
    reader = spawn(script, server.address, transport)

    def overwritten_under_a_pin():
        with stopped(reader):
            if not store.pins():
                return False
            store.feed("x", np.full(64 * MIB, 2, "u1"))
            store.feed("refill", np.full(64 * MIB, 3, "u1"))
            store.compact()
            return True

    until(overwritten_under_a_pin)
    finish(reader)
    until(lambda: store.stats().blocks == 2)


def test_a_stopping_server_returns_its_unpinned_pages():
    with ServerProcess() as server, tensord.connect(server.address) as store:
        held = store.feed("held", random_bytes(PAGE)).fetch()
        store.feed("loose", np.ones(64 * MIB, "u1"))
        (link,) = (
            fd
            for fd in Path(f"/proc/{server.pid}/fd").iterdir()
            if os.readlink(fd).startswith("/memfd:tensord")
        )
        with link.open("rb") as memory:
            assert os.fstat(memory.fileno()).st_blocks * 512 == 64 * MIB + PAGE
            assert server.stop() == 0
            assert os.fstat(memory.fileno()).st_blocks * 512 == PAGE
    assert_same(held, random_bytes(PAGE))


def test_a_client_unmaps_the_memory_with_its_last_array():
    with ServerProcess() as server, tensord.connect(server.address) as store:
        held = store.feed("x", np.ones(MIB)).fetch()

        def inode_at(address):
            for line in Path("/proc/self/maps").read_text().splitlines():
                low, high = (int(edge, 16) for edge in line.split()[0].split("-"))
                if low <= address < high:
                    return line.split()[4]
            raise AssertionError("the array is not mapped")

        inode = inode_at(held.ctypes.data)
    del held
    until(lambda: f" {inode} " not in Path("/proc/self/maps").read_text())
