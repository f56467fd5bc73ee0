"""Clients live through a restart, and so do their arrays."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, finish, python, random_bytes, until

VALUE = random_bytes(6 * MIB)
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def trample(store):
    """Uses every byte that the server takes to be free."""
    for top in {name.partition("/")[0] for name in store}:
        store.delete_all(top)
    store.compact()
    store.release()
    with pytest.raises(tensord.OutOfMemory):  # noqa: PT012
        for number in range(100):
            store.feed(f"junk/{number}", np.full(MIB, 255, "uint8"))
    store.delete_all("junk")
    store.release()


def wait_until_empty(host, store):
    until(lambda: store.stats().allocated_bytes == 0)
    store.release()
    assert (store.pins(), host.kernel_bytes()) == ([], 0)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_arrays_stay_right_and_their_memory_returns(make_host, how):
    host = make_host(capacity="32MiB")
    with host.connect() as store:
        store.feed("gap", VALUE[:MIB])
        named, deleted = (store.feed(name, VALUE).fetch() for name in ("named", "deleted"))
        result = (store["named"] * 2).fetch()
        store.delete("deleted")
        host.restart(how)
        assert sorted(pin.deleted for pin in store.pins()) == [False, True, True]
        store["named"].fill(0)
        host.restart(how)
        trample(store)
        for array, expected in ((named, VALUE), (deleted, VALUE), (result, VALUE * 2)):
            assert_same(array, expected)
        del array, result, deleted
        until(lambda: store.stats().allocated_bytes == VALUE.nbytes)
        del named
        wait_until_empty(host, store)


READER = """
import os
store = tensord.connect(sys.argv[1])
array = store.fetch("w")
before = hash(array.tobytes())
print("fetched", flush=True)
for line in sys.stdin:
    if line == "fork\\n" and os.fork():
        os._exit(0)
    print(hash(array.tobytes()) == before, flush=True)
"""


def ask(reader, what="check"):
    print(what, file=reader.stdin, flush=True)
    return reader.stdout.readline()


@pytest.mark.parametrize("fork", ["never", "before", "meanwhile", "after"])
def test_the_pins_of_another_process_last_as_long_as_it_does(make_host, fork):
    host = make_host(capacity="16MiB")
    with host.connect() as store:
        store.feed("w", VALUE)
        reader = python(READER, host.address)
        assert reader.stdout.readline() == "fetched\n"
        steps = {"before": lambda: None, "meanwhile": host.stop, "after": host.start}
        for moment, step in steps.items():
            step()
            assert ask(reader, "fork" if fork == moment else "check") == "True\n"
        host.restart()
        trample(store)
        assert ask(reader) == "True\n"
        finish(reader)
        wait_until_empty(host, store)


def test_a_reader_that_dies_with_the_server_keeps_nothing(host):
    with host.connect() as store:
        store.feed("w", VALUE)
        reader = python(READER, host.address)
        reader.stdout.readline()
        store.delete("w")
        host.stop(signal.SIGKILL)
        reader.kill()
        reader.communicate()
        host.start()
        assert store.stats().allocated_bytes == 0


def test_mutable_data_stays_live(host):
    with host.connect() as store:
        live = store.create("w", MIB, "uint8").mutable_data()
        live[0] = 1
        host.restart()
        live[1] = 2
        store.compact()
        store["w"][2] = 3
        assert store.fetch("w")[:3].tolist() == live[:3].tolist() == [1, 2, 3]
        revision = store["w"].revision
        del live
        revision = store.wait("w", after=revision)
        until(lambda: not store.pins())  # Or the next server ends the mapping once more.
        host.restart()
        assert store["w"].revision == revision


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_writer_that_is_still_copying_harms_nobody(make_host, how):
    host = make_host(capacity="16MiB")
    script = """
    from tensord._transport import local
    def copy_all(copies, real=local.copy_all):
        print("reserved", flush=True)
        input()
        real(copies)
    local.copy_all = copy_all
    store = tensord.connect(sys.argv[1])
    try:
        store.feed("late", np.full(6 << 20, 7, "uint8"))
    except tensord.Unavailable:
        print("failed", flush=True)
    input()
    """
    writer = python(script, host.address)
    assert writer.stdout.readline() == "reserved\n"
    host.restart(how)
    with host.connect() as store:
        store.feed("w", VALUE)
        assert ask(writer) == "failed\n"
        assert_same(store.fetch("w", copy=True), VALUE)
        store.delete("w")
        wait_until_empty(host, store)
    ask(writer)
    finish(writer)


def test_a_draft_that_is_still_filled_harms_nobody(host):
    with host.connect() as store:
        draft = store.draft("set").begin()
        out = draft.empty("w", len(VALUE), "uint8")
        host.restart()
        store.feed("w", VALUE)
        out[:] = 7
        with pytest.raises(tensord.TensordError, match="draft"):
            draft.finish()
        assert_same(store.fetch("w", copy=True), VALUE)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("transport", ["socket", "local", "remote", "grpc"])
def test_calls_ride_out_a_restart(host, transport, how):
    socket = f"unix:{host.folder}/socket"
    store = tensord.connect(socket) if transport == "socket" else host.connect(transport=transport)
    with ThreadPoolExecutor(3) as pool, store:
        lane, revision = store.transport, store.feed("w", VALUE).revision
        waiting = pool.submit(store.wait, "w", after=revision)
        store.stats()
        host.stop(how)
        reading = pool.submit(store.fetch, "w")
        host.start()
        assert_same(reading.result(), VALUE)
        assert not waiting.done()
        assert store.feed("w", 1).revision == waiting.result()
        assert store.transport == lane


def test_a_timeout_bounds_the_ride(host):
    with host.connect(timeout=0.2) as hasty, host.connect() as store:
        host.stop(signal.SIGKILL)
        started = time.monotonic()
        with pytest.raises(tensord.Unavailable):
            hasty.fetch("w")
        with pytest.raises(tensord.Timeout, match="while the server was away"):
            store.wait("w", timeout=0.2)
        assert time.monotonic() - started > 0.4


def test_a_cached_fetch_is_not_served_from_before(host):
    with host.connect() as store, host.connect() as other:
        store.feed("small", [1])
        assert store.fetch("small") == store.fetch("small") == 1
        host.restart()
        other.feed("small", [2])
        assert store.fetch("small") == 2
