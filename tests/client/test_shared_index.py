"""Reads with no round trip: they give what the server would, and never a torn or an old value."""

import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensord
from harness import KIB, MIB, ServerProcess, assert_same, finish, python, random_bytes, until
from restarts.support import Host
from tensord._common.index_layout import IS_ORDERED
from tensord._shared import index as index_module
from tensord_server import Server

pytestmark = pytest.mark.skipif(not IS_ORDERED, reason="the shared index needs x86-64")

TABLE = np.arange(4096 * 64, dtype="float32").reshape(-1, 64)


@pytest.fixture(scope="module", params=["memfd", "folder"])
def embedded(request):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        options = {"memory_dir": folder} if request.param == "folder" else {}
        with Server({"cpu": "16MiB", "disk": "64MiB"}, data_dir=f"{folder}/data", **options) as one:
            yield one


@pytest.fixture
def store(embedded):
    with tensord.connect(embedded.address) as client:
        yield client
        for top in {name.partition("/")[0] for name in client}:
            client.delete_all(top)


@pytest.fixture
def remote(embedded):
    with tensord.connect(embedded.address, transport="grpc") as client:
        yield client


@contextmanager
def no_calls(store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store._link.transport(), "_exchange", lambda *_, **__: pytest.fail("a call"))
        yield


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6.0).reshape(2, 3),
        np.array(1.5, ml_dtypes.bfloat16),
        np.ones(3, ml_dtypes.float8_e4m3fn),
        np.zeros((2, 0), "int16"),
        np.array([True]),
        np.array(["é", ""], object),
    ],
)
def test_a_first_fetch_makes_no_call(store, remote, value):
    info = remote.feed("é/x", value, layout="NHWC").info
    with no_calls(store):
        assert ("é/x" in store, store["é/x"].info) == (True, info)
        for fetched in (store.fetch("é/x"), store["é/x"].fetch()):
            assert_same(fetched, value)
            assert not fetched.flags.writeable
        assert store.fetch("é/x", copy=True).flags.writeable
        with pytest.raises(tensord.InvalidArgument, match="is not a framework"):
            store.fetch("é/x", framework="other")


def test_a_member_of_a_set_is_listed_once_it_has_been_fetched(store, remote):
    remote.publish("set", {"x": [1]})
    index = store._link.transport().index
    assert not index.has("set/x")
    assert store.fetch("set/x") == 1
    until(lambda: index.has("set/x"))
    with no_calls(store):
        assert store.fetch("set/x", copy=True) == 1


def test_what_a_cell_cannot_hold_comes_from_the_server(store, remote):
    remote.feed("ragged", [1, 2, 3], lod=[[0, 1, 3]])
    remote.feed("mortal", [1], ttl=100)
    remote.feed("n" * 500, [2])
    assert (store["ragged"].lod, store.fetch("n" * 500)) == ([[0, 1, 3]], 2)
    assert store["mortal"].info.ttl > store["mortal"].info.ttl > 0
    assert "absent" not in store
    assert "\udc80" not in store


ROWS = np.array([5, -1, 5, 4000])


@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-2], np.s_[:, 3::2]])
@pytest.mark.parametrize(
    "index",
    [
        *(ROWS[:3], ROWS[:2].astype("int8")[:, None], ROWS[:1].astype("uint64"), ROWS[:0]),
        *(np.array(7), [1, 2], 3, np.s_[2, 3], np.s_[9:2:-3], np.s_[None, :4, 1], np.s_[:9, ...]),
    ],
)
def test_parts_are_numpys(store, view, index):
    table = store.feed("table", TABLE)[view].save("view")
    for _ in range(2):
        assert_same(part := table[index].fetch(), TABLE[view][index])
        assert not part.flags.writeable


def test_a_gather_makes_no_call_even_after_a_write_or_a_move(store, remote):
    remote.feed("gap", random_bytes(3 * MIB))
    table, expected = store.feed("table", TABLE), TABLE.copy()
    table[0].fetch()
    remote["table"].scatter_add([5], 1)
    expected[5] += 1
    remote.delete("gap")
    remote.compact()
    with no_calls(store):
        assert_same(table[ROWS].fetch(), expected[ROWS])
        assert table.refresh().info == remote["table"].info
    for wrong in ([4096], np.array([2**64 - 1], "uint64"), np.s_[0, 0, 0]):
        with pytest.raises(tensord.InvalidArgument):
            table[wrong].fetch()


CHANGES = {
    "feed": lambda s: s.feed("set/x", [2]),
    "feed_many": lambda s: s.feed_many({"set/x": [2], "other": 0}),
    "write": lambda s: s["set/x"].fill(2),
    "write through an alias": lambda s: s["set/x"][:].save("alias").fill(2),
    "rename": lambda s: s.feed("other", [2]).rename("set/x", replace=True),
    "publish": lambda s: s.publish("set", {"x": [2]}),
    "merge": lambda s: s.publish("set", {"x": [2]}, replace=False),
    "delete": lambda s: s.delete("set/x"),
    "delete_all": lambda s: s.delete_all("set"),
    "a large delete_all": lambda s: (
        s.publish("set/more", {str(n): np.zeros(0) for n in range(20_000)}) and s.delete_all("set")
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once_and_disturbs_no_other_name(store, remote, change):
    for name in ("set/x", "bystander"):
        remote.feed(name, [1])
    CHANGES[change](remote)
    with no_calls(store):
        assert store.fetch("bystander") == 1
    assert ("set/x" in store) == ("delete" not in change)
    assert "delete" in change or store.fetch("set/x") == 2


def test_an_expiry_and_a_live_mapping(store, remote):
    assert store.feed("brief", 1, ttl=0.2).fetch() == store.fetch("brief")
    until(lambda: "brief" not in remote)
    assert "brief" not in store
    live = store.feed("live", [1]).mutable_data()
    assert store._link.transport().index.find("live") is None
    live[0] = 2
    assert store.fetch("live") == 2


def test_a_read_that_a_writer_overtakes_is_not_believed(store, remote, monkeypatch):
    """It fails without the second look at the stamp."""

    def overtaken(descriptor, buffers, offset, real=os.preadv):
        monkeypatch.undo()
        remote.delete("x")
        remote.feed("stranger", np.full(KIB, 9, "uint8"))
        remote.feed("x", np.full(KIB, 2, "uint8"))
        return real(descriptor, buffers, offset)

    store.feed("x", np.full(KIB, 1, "uint8"))
    monkeypatch.setattr(index_module.os, "preadv", overtaken)
    assert set(store.fetch("x").tolist()) == {2}


def test_pages_that_a_late_gather_touches_are_given_back(embedded, store, remote, monkeypatch):
    def late(*arguments, real=index_module.SharedIndex._gather):
        remote.delete("table")
        remote.release()
        real(*arguments)
        touched.append(os.fstat(descriptor).st_blocks)

    table, touched = store.feed("table", TABLE), []
    table[0].fetch()
    descriptor = embedded._store.pool.place("cpu").allocator.backing.fd
    monkeypatch.setattr(index_module.SharedIndex, "_gather", late)
    with pytest.raises(tensord.NotFound):
        table[ROWS].fetch()
    assert (bool(touched[0]), os.fstat(descriptor).st_blocks) == (True, 0)


def test_such_reads_count_as_uses(embedded, store, remote):
    for name, nbytes in (("read", 4 * MIB), ("unread", 7 * MIB)):
        remote.feed(name, random_bytes(nbytes))
        store[name][0].fetch()
    store.stats()
    before = embedded._store.direct_reads
    with no_calls(store):
        store["read"][0].fetch()
    until(lambda: embedded._store.direct_reads == before + 1)
    remote.feed("large", random_bytes(6 * MIB))
    assert [remote[name].info.spilled for name in ("read", "unread")] == [False, True]
    assert store["unread"].info.spilled
    with tensord.connect(embedded.address) as brief:
        brief["read"][0].fetch()
    until(lambda: embedded._store.direct_reads == before + 2)


def test_a_dead_server_is_not_read():
    with ServerProcess() as server, tensord.connect(server.address) as store:
        assert store.feed("x", 1).fetch() == 1
        server.stop(signal.SIGKILL)
        for read in (store.fetch, store.__contains__, store.__getitem__):
            with pytest.raises(tensord.Unavailable):
                read("x")


RACER = """
import mmap, os, select
with open(sys.argv[2], "r+b") as file:
    acknowledged = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
store = tensord.connect(sys.argv[1])
table, rng = store["table"], np.random.default_rng(0)
child = os.fork()
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    number = rng.integers(len(acknowledged))
    least = acknowledged[number]
    try:
        value = store.fetch(f"v{number}") if number else table[rng.integers(0, 4096, 99)].fetch()
    except tensord.NotFound:
        continue
    step, owner = divmod(int(value.flat[0]), 100)
    assert (value == value.flat[0]).all(), "a value is torn"
    assert owner == number, "a value is another name's"
    assert step >= least, "a value is older than one that was acknowledged"
assert not child or os.waitpid(child, 0)[1] == 0
"""


def test_racing_processes(tmp_path):
    """Each value is one number over and over, which tells its name and its step."""
    acknowledged = np.memmap(tmp_path / "acknowledged", np.int64, "w+", shape=6)
    rng, done = np.random.default_rng(0), threading.Event()

    def keep_house():
        while not done.is_set():
            with suppress(tensord.Unavailable):
                store.feed("pressure", np.zeros(11 * MIB, "uint8"), ttl=0.01)
                store.compact()
                store.release()

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ThreadPoolExecutor(1) as pool:
        host = Host(Path(folder), tmp_path / "log", "--place", "disk=64MiB", capacity="16MiB")
        host.arguments += "--data-dir", tmp_path / "data"
        host.start()
        try:
            store = host.connect()
            table = store.feed("table", np.zeros((4096, 64), np.int64))
            racer = python(RACER, host.address, acknowledged.filename)
            racer.stdout.readline()
            housekeeping = pool.submit(keep_house)
            for step in range(1, 900):
                name = f"v{(number := rng.integers(6))}"
                if step % 300 == 0:
                    host.restart()
                if not number or (rng.random() < 0.5 and name in store):
                    with suppress(tensord.NotFound):
                        (store[name] if number else table).fill(100 * step + int(number))
                elif rng.random() < 0.1 and name in store:
                    with suppress(tensord.NotFound):
                        store.delete(name)
                else:
                    store.feed(
                        name, np.full(7 * KIB, 100 * step + number), ttl=rng.choice([0.01, 9])
                    )
                acknowledged[number] = step
            finish(racer)
        finally:
            done.set()
            store.close()
            host.stop(signal.SIGKILL)
        housekeeping.result()
