"""Clients, handles and fetched arrays in forked and spawned workers.

Every fork happens in a script of its own, never in the test process.
"""

import copy
import os
import pickle
import signal
import textwrap

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, finish, python, random_bytes, until

# The scripts' first argument is a server's address, or "embedded" to run one in the parent.
CONNECT = """
import contextlib, faulthandler, multiprocessing, operator, os
faulthandler.dump_traceback_later(90, exit=True)
stack = contextlib.ExitStack()
address, transport = sys.argv[1:3]
if address == "embedded":
    import tensord_server
    address = stack.enter_context(tensord_server.Server({"cpu": "128MiB"})).address
store = stack.enter_context(tensord.connect(address, transport=transport))
"""


def run(script, *arguments):
    source = CONNECT + textwrap.dedent(script) + "stack.close()\nprint('done')\n"
    assert finish(python(source, *arguments, with_torch="import torch" in script)) == "done\n"


@pytest.fixture(params=["separate", "embedded"])
def address(request, store):
    return store.address if request.param == "separate" else "embedded"


def test_forked_workers_use_the_inherited_client_handle_and_array(address, transport):
    run(
        """
        value = np.arange(300_000)
        handle = store.feed("x", value)
        array = store.fetch("x")

        def work(number):
            assert store.transport == ("local" if sys.argv[1] == "embedded" else transport)
            assert (array == value).all() and (handle.fetch() == value).all()
            revision = store.publish(f"out/{number}", {"y": value + number})
            assert store.wait(f"out/{number}") == revision
            with tensord.connect(address, transport=transport) as own:
                assert (own.fetch(f"out/{number}/y") == value + number).all()

        context = multiprocessing.get_context("fork")
        for first in range(0, 12, 4):
            numbers = range(first, first + 4)
            workers = [context.Process(target=work, args=(n,), daemon=True) for n in numbers]
            for worker in workers:
                worker.start()
                assert (store.fetch("x") == value).all()
            for worker in workers:
                worker.join(20)
            codes = [worker.exitcode for worker in workers]
            assert codes == [0] * 4, codes
        results = store.fetch_all("out")
        assert all((results[f"{n}/y"] == value + n).all() for n in range(12))
        """,
        address,
        transport,
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_takes_and_returns_clients_handles_expressions_and_arrays(
    address, transport, method
):
    run(
        """
        value = np.arange(300_000)
        handle = store.feed("set/x", value)
        with multiprocessing.get_context(sys.argv[3]).Pool(2) as pool:
            def call(function, *arguments):
                return pool.apply_async(function, arguments).get(30)

            fetch = operator.methodcaller("fetch")
            hosts = sys.argv[1] == "embedded" and sys.argv[3] == "fork"
            expected = "local" if hosts else transport
            assert call(operator.attrgetter("transport"), store) == expected
            assert (call(fetch, handle) == value).all()
            assert call(fetch, (handle[:10] * 2).sum()) == 90
            assert call(np.sum, store.fetch("set/x")) == value.sum()
            assert call(tensord.Store.feed, store, "y", [1, 2]).fetch().tolist() == [1, 2]
            result = call(tensord.Store.fetch_all, store, "set")
            assert result.revision == handle.revision and (result["x"] == value).all()
        """,
        address,
        transport,
        method,
    )


def test_a_data_loader_reads_through_forked_workers(address, transport):
    pytest.importorskip("torch")
    run(
        """
        import torch

        table = torch.arange(16 * 20_000.0).reshape(16, -1)
        handle = store.feed("table", table)
        inherited = store.fetch("table", framework="torch")

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, row):
                whole = store.fetch("table", framework="torch")
                return inherited[row], whole[row], handle[row].fetch(framework="torch")

        for batch_size in (4, None):
            loader = torch.utils.data.DataLoader(
                Rows(), batch_size, num_workers=2, multiprocessing_context="fork", timeout=30
            )
            for batches in zip(*loader):
                assert torch.equal(torch.cat(batches).reshape(16, -1), table)
        assert torch.equal(inherited, table)
        """,
        address,
        transport,
    )


def test_a_data_loader_reads_through_a_spawned_worker(store, transport):
    pytest.importorskip("torch")
    run(
        """
        import torch

        table = torch.arange(8 * 20_000.0).reshape(8, -1)
        rows = store.feed("table", table).split(2, into="rows")
        loader = torch.utils.data.DataLoader(
            rows,
            batch_size=None,
            collate_fn=operator.methodcaller("fetch", framework="torch"),
            num_workers=1,
            multiprocessing_context="spawn",
            timeout=60,
        )
        assert torch.equal(torch.cat(list(loader)), table)
        """,
        store.address,
        transport,
    )


def test_forks_while_other_threads_are_in_calls(address, transport):
    run(
        """
        import threading

        value = np.arange(100_000)
        store.feed("x", value)
        stop, failures, woken = threading.Event(), [], []

        def churn():
            try:
                while not stop.is_set():
                    assert (store.feed("y", value).fetch() == value).all()
            except BaseException as error:
                failures.append(error)

        def wait():
            woken.append(store.wait("end", timeout=80))

        def work():
            assert (store.fetch("x") == value).all()

        threads = [threading.Thread(target=churn, daemon=True)]
        threads.append(threading.Thread(target=wait, daemon=True))
        for thread in threads:
            thread.start()
        for _ in range(10):
            worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
            worker.start()
            worker.join(20)
            assert worker.exitcode == 0, worker.exitcode
        stop.set()
        store.feed("end", 1)
        for thread in threads:
            thread.join()
        assert not failures, failures
        assert woken == [store["end"].revision]
        """,
        address,
        transport,
    )


HEIR = """
import os
store = tensord.connect(sys.argv[1], transport="local")
array = store.fetch("x", framework=sys.argv[2])[1000:]
expected = np.asarray(array).copy()
for _ in range(int(sys.argv[3])):
    if child := os.fork():
        del array
        store.stats()  # The unpin goes ahead of this.
        store.close()
        os.write(1, b"parent %d\\n" % os.getpid())
        os.waitpid(child, 0)
        os._exit(0)
os.write(1, b"child %d\\n" % os.getpid())
sys.stdin.readline()
print((np.asarray(array) == expected).all(), flush=True)
del array
sys.stdin.readline()
"""


def heir(store, framework="numpy", generations=1):
    """A script whose last descendant alone has the array of "x", and the pids by role."""
    script = python(HEIR, store.address, framework, generations)
    lines = [script.stdout.readline().split() for _ in range(generations + 1)]
    return script, {role: int(pid) for role, pid in lines}


def overwrite(store, nbytes):
    """Deletes "x", and gives its memory every chance to be released, reused or moved."""
    store.delete("x")
    store.release()
    for number in range(4):
        store.feed(f"filler/{number}", np.full(nbytes, 7, np.uint8))
    store.compact()
    store.delete_all("filler")
    store.compact()


@pytest.mark.parametrize("transport", ["local"])
@pytest.mark.parametrize(
    ("framework", "generations", "parent_dies"),
    [("numpy", 1, False), ("numpy", 1, True), ("numpy", 2, True), ("torch", 1, False)],
)
def test_an_inherited_array_outlives_its_parents_hold(store, framework, generations, parent_dies):
    pytest.importorskip(framework)
    store.feed("x", random_bytes(8 * MIB))
    script, _ = heir(store, framework, generations)
    with script:
        if parent_dies:
            script.kill()
            script.wait()
        until(lambda: len(store.pins()) == 1)
        overwrite(store, 8 * MIB)
        assert store.stats().allocated_bytes == 8 * MIB
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "True\n"
        until(lambda: store.stats().allocated_bytes == 0)  # The child lives on, without the array.


@pytest.mark.parametrize("transport", ["local"])
def test_an_inherited_arrays_memory_comes_back_when_the_child_is_killed(store):
    store.feed("x", random_bytes(8 * MIB))
    script, pids = heir(store)
    with script:
        store.delete("x")
        assert store.stats().allocated_bytes == 8 * MIB
        os.kill(pids["child"], signal.SIGKILL)
        until(lambda: store.stats().allocated_bytes == 0)


@pytest.mark.parametrize("transport", ["local"])
def test_a_child_neither_ends_nor_prolongs_its_parents_pins(store):
    for name in "xy":
        store.feed(name, random_bytes(MIB))
    script = python(
        """
        import os, signal
        store = tensord.connect(sys.argv[1])
        x = store.fetch("x")
        if not os.fork():
            del x
            store.stats()
            store.close()
            sys.stdin.readline()
            print("child", flush=True)
            sys.stdin.readline()
            sys.exit()
        y = store.fetch("y")
        signal.pause()
        """,
        store.address,
    )
    with script:
        try:
            print(file=script.stdin, flush=True)
            assert script.stdout.readline() == "child\n"
            until(lambda: sorted(pin.name for pin in store.pins()) == ["x", "y"])
        finally:
            script.kill()
        until(lambda: not store.pins())


def test_pickles_in_one_process(store):
    value = random_bytes(MIB)
    revision = store.publish("set", {"a": value, "tied": value}, attrs={"step": "1"})
    fetched = store.fetch_all("set")
    for clone in (lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy):
        with clone(store) as twin:
            assert (twin.address, twin.transport) == (store.address, store.transport)
        assert_same(clone(store["set/a"]).fetch(), value)
        assert isinstance(clone(store.feed("words", ["a"])), tensord.StringTensor)
        result = clone(fetched)
        assert (result.revision, result.attrs) == (revision, {"step": "1"})
        assert result["a"] is result["tied"]
        assert not np.shares_memory(result["a"], fetched["a"])
        assert store.fetch_all("set", since=result)["a"] is result["a"]
