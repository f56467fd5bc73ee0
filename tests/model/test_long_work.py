"""Long work runs in steps, gives NumPy's result all the same, and ends when nobody waits for it."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import ServerProcess, cpu_seconds, python, until
from model.arrays import assert_equal
from tensord_server import Server

LONG = {
    "matmul": "(a @ a).sum().fetch()",
    "a long chain": "functools.reduce(lambda x, _: x.exp(), range(1000), a * 1j).sum().fetch()",
    "a save": "(a @ a).save('b')",
    "a write's operand": "a[...] = a @ a",
    "repeated rows": "a.reshape(2, -1).save('wide').scatter_add(np.zeros(100_000, int), 1)",
}


def start_long_work(server, transport, work):
    script = f"""
        import functools
        a = tensord.connect(sys.argv[1], transport=sys.argv[2])["a"]
        print(flush=True)
        {work}
    """
    process = python(script, server.address, transport)
    process.stdout.readline()
    before = cpu_seconds(server.pid)
    until(lambda: cpu_seconds(server.pid) > before + 0.3)
    return process


@pytest.mark.parametrize("work", LONG)
def test_work_ends_soon_after_its_client(server, store, transport, work):
    store.feed("a", np.ones((3000, 3000), "i4"))
    with start_long_work(server, transport, LONG[work]) as client:
        client.kill()
    with tensord.connect(server.address, timeout=15) as other:
        assert other["a"].assign((0, 0), 2).max().fetch() == 2
        assert "b" not in other


def test_a_stop_saves_in_time_while_a_client_waits_for_long_work(tmp_path, transport):
    server = ServerProcess("--data-dir", tmp_path)
    try:
        with tensord.connect(server.address) as store:
            store.feed("a", np.ones((4000, 4000), "i4"))
        with start_long_work(server, transport, LONG["matmul"]):
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 0
    finally:
        server.stop(signal.SIGKILL)
    with Server(data_dir=tmp_path) as restarted, tensord.connect(restarted.address) as store:
        assert store["a"].sum().fetch() == 4000 * 4000


@pytest.fixture
def stepping(monkeypatch):
    """A client of a server whose steps are a few elements long."""
    monkeypatch.setattr("tensord_server.ops.steps.STEP_ELEMENTS", 4)
    monkeypatch.setattr("tensord_server.ops.reductions._BLAS_SPEED", 4)
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        yield store


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_steps_give_the_same_results(stepping, dtype):
    a = np.random.default_rng(0).integers(-9, 9, (3, 5, 7)).astype(dtype)
    x = stepping.feed("x", a)
    axes = [None, 0, 1, 2, (0, 2), (1, 2)]
    for work in [
        lambda t: t[:, :1] * t[0].T[::-1].T - 2,
        lambda t: t.T.astype("int8"),
        lambda t: t.clip(t[0, 0], 3),
        lambda t: t[[2, 0, 0, 1]],
        lambda t: t.T[[[6, 0], [1, 1]]],
        lambda t: t @ t[0].T,
        lambda t: t[:, None] @ t.transpose(0, 2, 1),
        lambda t: t @ t[0, 0],
        lambda t: t[0, :, 0] @ t,
        lambda t: t.reshape(-1) @ t.reshape(-1),
        *(lambda t, axis=axis: t.sum(axis) for axis in axes),
        *(lambda t, axis=axis: t.mean(axis, keepdims=True) for axis in axes),
        *(lambda t, axis=axis: t.T.min(axis) for axis in axes),
        *(lambda t, axis=axis: t.max(axis) for axis in axes),
    ]:
        assert_equal(work(x).fetch(), work(a), rtol=1e-6)


def test_long_writes_give_the_same_results(stepping):
    a = np.arange(24).reshape(4, 6)
    x, rows = stepping.feed("x", a), np.array([[3, 0, 3], [3, -1, 0]])
    for values in (2, np.arange(6), np.arange(36).reshape(2, 3, 6)):
        x.scatter_add(rows, values)
        np.add.at(a, rows, values)
        assert_equal(x.fetch(), a)
        x[rows] = a[rows] = values
        assert_equal(x.fetch(), a)


def test_parked_waits_cost_next_to_nothing(transport):
    """Counted in wake-ups, which a busy machine does not add to."""

    def wakeups():
        tasks = Path(f"/proc/{server.pid}/task").glob("*/status")
        return sum(int(re.search(r"\nvoluntary\S+\s+(\d+)", t.read_text())[1]) for t in tasks)

    with (
        ServerProcess("--http", "127.0.0.1:0") as server,
        tensord.connect(server.address, transport=transport) as store,
        ThreadPoolExecutor(200) as pool,
    ):
        waits = [pool.submit(store.wait, f"set/{number}") for number in range(200)]
        page = HTTPConnection(re.search(r"http://(\S+)", server.banner)[1])
        until(lambda: page.request("GET", "/metrics") or b"waits 200" in page.getresponse().read())
        before = wakeups()
        with pytest.raises(tensord.Timeout):
            store.wait("absent", timeout=1)
        idle = wakeups() - before
        store.publish("set", {str(number): 0 for number in range(200)})
        assert all(wait.result() for wait in waits)
    assert idle < 200


@pytest.mark.parametrize("value", [1.0, np.arange(1024.0), np.arange(1300.0)[:, None]])
def test_a_broadcast_write_to_repeated_rows_needs_no_room_for_a_copy(monkeypatch, value):
    monkeypatch.setattr("tensord_server.ops.steps.STEP_ELEMENTS", 1 << 16)
    rows, expected = np.arange(1300) % 1200, np.zeros((1200, 1024))
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        server._store.pool.place("cpu").room_wait_s = 0
        table = store.create("table", expected.shape, "float64")
        table[rows] = expected[rows] = value
        table.scatter_add(rows, value)
        np.add.at(expected, rows, value)
        assert_equal(table.fetch(), expected)
