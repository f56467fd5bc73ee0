"""Other processes on the host, with torch: the real one on a GPU, and else its double."""

import os
import socket
import textwrap
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import tensord
from gpu.gpus import assert_release_returns
from harness import MIB, ROOT, assert_same, finish, python, random_bytes, until
from tensord._common.rpcs import PROTOCOL
from tensord._shared.session import open_connection, read_reply
from tensord.v1 import local_pb2 as pb
from tensord_server import Server

VALUE = random_bytes(5 * MIB).view(np.int32).reshape(-1, 256)
PRELUDE = """
import gc, os
from harness import MIB, assert_same, random_bytes, until
address, uuids, token = sys.argv[1:]
driver = None
if uuids != "real":
    from gpu.driver_double import DriverDouble
    from gpu.torch_double import make_torch
    installed = DriverDouble(uuids).installed()
    driver = installed.__enter__()
    sys.modules["torch"] = make_torch(driver)
import torch
from tensord._common.rpcs import PROTOCOL
from tensord._convert.torch_arrays import from_numpy, to_numpy
VALUE = random_bytes(5 * MIB).view(np.int32).reshape(-1, 256)
store = tensord.connect(address, token=token or None)
def pause():
    print("ready", flush=True)
    input()
def descriptors():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if "memfd:gpu" in link]
"""


@pytest.fixture
def client(double):
    """Runs a script. `uuids` are the GPUs that it sees; on the double, the server sees "ab"."""
    if not double and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch has no CUDA")

    @contextmanager
    def start(server, script, uuids="ba", token=""):
        is_blind = not double and "a" not in uuids
        options = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}} if is_blind else {}
        source = f"sys.path.insert(0, {str(ROOT / 'tests')!r})\n{PRELUDE}{textwrap.dedent(script)}"
        source += "\nassert not driver or not driver.broken"
        arguments = server.address, uuids if double else "real", token
        with python(source, *arguments, **options) as process:
            try:
                yield process
                finish(process)
            finally:
                process.kill()

    return start


@contextmanager
def paused(process):
    assert process.stdout.readline() == "ready\n"
    yield
    print(file=process.stdin, flush=True)


def test_torch_gets_the_servers_memory_on_the_gpu_with_its_uuid(store, server, client):
    half = VALUE.view(ml_dtypes.bfloat16)
    store.publish("set", {"a": VALUE, "tied": VALUE, "half": half, "bias": VALUE[0]}, "gpu:0")
    store.publish("set", {"host": VALUE}, "cpu", replace=False)
    script = """
        got = store.fetch_all("set", framework="torch")
        assert [key for key in got if not got[key].is_cuda] == ["host"]
        assert got["a"] is got["tied"]
        assert not driver or got["a"].device == got["bias"].device == "cuda:1"
        imported = driver and driver.calls.count("cuMemImportFromShareableHandle")
        again, x = store.fetch("set/a", framework="torch"), store["set/a"]
        assert again.data_ptr() == got["a"].data_ptr()
        column = x[3:].T.fetch(framework="torch")
        assert column.data_ptr() == again.data_ptr() + 3 * 1024
        if driver:
            assert driver.calls.count("cuMemImportFromShareableHandle") == imported
            assert [m.access for m in driver.mappings.values()].count(1) == imported
            assert len(descriptors()) == len(driver.handles) == 1  # That of the bias.
        backwards = x[::-1].fetch(framework="torch")
        assert backwards.is_cuda
        assert_same(to_numpy(backwards), VALUE[::-1])
        assert_same(to_numpy(column), VALUE[3:].T)
        assert_same(to_numpy(got["bias"]), VALUE[0])
        assert to_numpy(got["half"]).tobytes() == VALUE.tobytes()
        assert isinstance(store.fetch("set/a"), np.ndarray)
    """
    with client(server, script):
        pass


def test_a_fetched_tensor_never_changes(double, client):
    script = """
        x = store.fetch("x", framework="torch")
        store.close()
        if not (child := os.fork()):  # A child can neither use the tensor nor end its pin.
            calls = driver and len(driver.calls)
            del x, store
            gc.collect()
            os._exit(bool(driver) and len(driver.calls) != calls)
        assert os.waitpid(child, 0)[1] == 0
        pause()
        assert_same(to_numpy(x), VALUE)
    """
    with Server({"gpu:0": "32MiB"}) as server, tensord.connect(server.address) as store:
        store.create("filler", 3 * MIB, "uint8", "gpu:0")
        x = store.feed("x", VALUE, "gpu:0")
        with client(server, script) as process, paused(process):
            x.fill(1)
            store.delete("x")
            store.delete("filler")
            assert store.compact("gpu:0").pinned_bytes == VALUE.nbytes
            store.create("zeros", 20 * MIB, "uint8", "gpu:0")
            server.stop()


def test_a_pin_outlasts_the_clients_queued_work_and_then_frees_the_memory(
    store, server, client, double
):
    script = """
        mine = store.fetch("x", framework="torch", copy=True)  # Its copy is still queued.
        pause()
        assert not driver or [m.access for m in driver.mappings.values()] == [3]
        assert_same(to_numpy(mine), VALUE)
    """
    x = store.feed("x", VALUE)
    with client(server, script) as process, paused(process):
        until(lambda: not store.pins("gpu:0"))
        x.fill(0).clear()
        assert_release_returns(store, double, VALUE.nbytes)


def test_feeds_go_from_device_to_device(store, server, client):
    script = """
        mine = from_numpy(VALUE).to("cuda:0")
        store.feed("x", mine, "gpu:0")
        store.publish("set", {"a": mine.T, "tied": mine.T, "host": VALUE[::-1]}, "gpu:0")
        store.create("y", VALUE.shape, "int32", "gpu:0")[...] = mine
        if driver:
            assert torch.bytes_to_host == 0 and driver.calls.count("cuMemcpyDtoD") == 3
            mine_alone = lambda: len(driver.mappings) == len(driver.handles) == len(descriptors())
        store.feed("on_host", mine, "cpu")
        store.feed("small", from_numpy(VALUE[0]).to("cuda:0"), "gpu:0")
        tensord.connect(address, transport="remote").feed("remote", mine, "gpu:0")
        store.create("spare", 8 * MIB, "uint8", "gpu:0").clear()
        store.release("gpu:0")
        until(lambda: not driver or mine_alone())
    """
    with client(server, script):
        pass
    expected = {"set/a": VALUE.T, "set/host": VALUE[::-1], "small": VALUE[0]}
    for name, value in (dict.fromkeys(("x", "y", "on_host", "remote"), VALUE) | expected).items():
        assert_same(store.fetch(name), value)
    assert store["set/a"].is_shared_with("set/tied")


def test_pages_are_imported_once_until_the_server_gives_any_back(double, client):
    script = """
        imports = lambda: driver and driver.calls.count("cuMemImportFromShareableHandle")
        mine = from_numpy(VALUE).to("cuda:0")
        for turn in range(6):
            store.feed("x", mine, "gpu:0")
            warm = imports() if turn == 1 else turn and warm
        assert imports() == warm
        store.delete("x")
        store.release("gpu:0")  # The same addresses get other pages.
        store.feed("x", VALUE[::-1], "gpu:0")
    """
    with Server({"gpu:0": "32MiB"}) as server, tensord.connect(server.address) as store:
        with client(server, script):
            pass
        assert_same(store.fetch("x"), VALUE[::-1])


def test_more_pages_than_one_message_has_descriptors(double, client):
    script = """
        x = store.fetch("x", framework="torch")
        assert x.is_cuda and x.shape == (255, 2 * MIB)
        assert not driver or (len(driver.mappings), descriptors()) == (255, [])
        assert_same(to_numpy(x.as_strided([255], [2 * MIB])), np.arange(255, dtype="u1"))
    """
    with Server({"gpu:0": "520MiB"}) as server, tensord.connect(server.address) as store:
        store.create("x", (255, 2 * MIB), "uint8", "gpu:0")[:, 0] = np.arange(255)
        with client(server, script):
            pass


HOST_COPY = """
    x = store.fetch("x", framework="torch")
    assert not x.is_cuda
    assert_same(to_numpy(x), VALUE)
    until(lambda: not store.pins("gpu:0"))
"""


@pytest.mark.parametrize("uuids", ["", "cb"])
def test_a_client_without_that_gpu_gets_a_host_copy(store, server, client, uuids):
    store.feed("on_host", VALUE, "cpu")
    script = """
    store.feed("x", store.fetch("on_host", framework="torch"), "gpu:0")
    assert not torch.cuda.is_initialized() and not (driver and driver.calls)  # No CUDA so far.
    """
    with client(server, script + HOST_COPY, uuids):
        pass


def export(server, token, **request):
    """The GPUs that a session is offered, and the error that its request for pages meets."""
    connection, joined, descriptors = open_connection(
        server.socket_path, "", pb.Join(token=token, protocol=PROTOCOL), 30
    )
    for descriptor in descriptors:
        os.close(descriptor)
    body = pb.ExportPagesRequest(**request).SerializeToString()
    connection.send(pb.LocalRequest(method="ExportPages", body=body).SerializeToString())
    assert connection.receive_descriptors() == []
    with pytest.raises(tensord.TensordError) as error:
        read_reply(connection)
    connection.socket.shutdown(socket.SHUT_RDWR)
    return [gpu.place for gpu in joined.gpus], error.value


def test_descriptors_are_only_for_writers_and_for_their_own_pages(double, client):
    tokens = {"read": "r" * 32, "write": "w" * 32}
    with Server({"gpu:0": "32MiB"}, tokens=tokens) as server:
        with tensord.connect(server.address, token=tokens["write"]) as store:
            store.feed("x", VALUE, "gpu:0")
        with client(server, HOST_COPY, token=tokens["read"]):
            pass
        gpus, error = export(server, tokens["read"], pages=[0])
        assert (gpus, type(error)) == ([], tensord.PermissionDenied)
        for request, cause in [
            ({"pages": [0]}, "under no pin"),
            ({"gpu": 1}, "no GPU 1"),
            ({"pages": range(254)}, "limit of 253"),
        ]:
            gpus, error = export(server, tokens["write"], **request)
            assert (gpus, cause in str(error)) == (["gpu:0"], True)


def test_an_interrupted_fetch_leaves_no_page_mapped(store, server, client):
    script = """
    from tensord._transport import local
    lease_all = local._map_all
    def interrupted(*arguments):
        interrupted.leases = lease_all(*arguments)
        raise KeyboardInterrupt
    local._map_all = interrupted
    try:
        store.fetch("x", framework="torch")
    except KeyboardInterrupt:
        local._map_all = lease_all
    until(lambda: not store.stats("gpu:0").pinned_bytes)
    store.delete("x")
    assert store.release("gpu:0").released_bytes
    pause()
    assert np.unique(to_numpy(store.fetch("y", framework="torch"))).tolist() == [2]
    """
    store.feed("x", np.full(4 * MIB, 1, "uint8"))
    with client(server, script) as process, paused(process):
        store.feed("y", np.full(4 * MIB, 2, "uint8"))


def test_no_call_overtakes_the_work_of_another_stream(store, server, client, double):
    if not double:
        pytest.skip("only the double holds a stream's work back")
    script = """
        import asyncio
        tensor = from_numpy(np.zeros(100_000, "float32")).to("cuda:0")
        def queue(work):
            driver.queues[0].append((work, []))
        queue(lambda: tensor.values.fill(1))
        store.publish("cast", {"w": tensor}, "cpu", dtype="float16")
        assert store.fetch("cast/w").min() == 1

        async def main():
            async with tensord.aio.connect(address) as twin:
                queue(lambda: tensor.values.fill(2))
                await twin.publish("set", {"w": tensor}, "gpu:0")
                queue(lambda: seen.append(tensor.values.max()))
                await twin.fetch_into("cast", {"w": tensor}, cast=True)
                return await twin.fetch("set/w", framework="torch", copy=True)
        seen = []
        copy = asyncio.run(main())
        assert (seen, tensor.values.max(), copy.values.min()) == ([2], 1, 2)
    """
    with client(server, script):
        pass


def test_a_publish_from_a_gpu_goes_straight_into_the_servers_pages(server, store, client):
    script = """
    values = {f"w{n}": random_bytes(size) for n, size in enumerate([70_001, 40 * MIB, 65_536, 9])}
    tensors = {key: from_numpy(value).to("cuda") for key, value in values.items()}
    for can_register in (True, False) if driver else (True,):
        if driver:
            driver.can_register, torch.bytes_to_host = can_register, 0
        with store.draft("m", place="cpu") as draft:
            draft.put_all(tensors | {"turned": from_numpy(VALUE).to("cuda").T})
        for key, value in (values | {"turned": VALUE.T}).items():
            assert_same(store.fetch(f"m/{key}"), value)
        if driver:
            assert (torch.bytes_to_host == 9 + VALUE.nbytes) == can_register
            assert (driver.registered, driver.streams) == ({}, {})
    """
    with client(server, script):
        pass
