"""The asyncio client: the same API, and nothing left behind by a cancelled call."""

import asyncio
import gc
import inspect
import os
import pickle
import threading

import numpy as np
import pytest

import tensord
from harness import MIB, assert_same, finish, python, random_bytes, until
from tensord import aio, handles
from tensord_server.calls import feeds
from tensord_server.rpc import encode
from tensord_server.sets import building

# Special methods that wait for the server, and what stands for them where `await` cannot.
SPELLED_OUT = {"__contains__": "contains", "__setitem__": "assign", "__iter__": "list"}


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["Store", "Expression", "DenseTensor", "StringTensor", "TopK"])
def test_every_public_method_has_its_twin(name):
    blocking, twin = getattr(tensord, name, None) or getattr(handles, name), getattr(aio, name)
    attributes = {"address", "transport"} if name == "Store" else set()
    assert public(blocking) - attributes <= public(twin)
    for method in public(blocking):
        if inspect.isfunction(function := getattr(blocking, method)):
            other = getattr(twin, method)
            found, expected = (dict(inspect.signature(f).parameters) for f in (other, function))
            if method == "publish":  # It takes an asynchronous iterable too.
                found["mapping"] = found["mapping"].replace(annotation="Pairs")
            assert found == expected
            only_builds = method in ("topk", "draft", "open") or hasattr(handles.Operations, method)
            assert inspect.iscoroutinefunction(other) != only_builds, method
    for special, method in SPELLED_OUT.items():
        if name in ("Store", "DenseTensor") and special in public_specials(blocking):
            assert inspect.iscoroutinefunction(getattr(twin, method))
    assert (
        inspect.signature(aio.connect).parameters == inspect.signature(tensord.connect).parameters
    )


def public_specials(kind):
    return {name for base in kind.__mro__ if base is not handles.Operations for name in vars(base)}


def test_a_tour(store, transport):
    value = random_bytes(3 * MIB)

    async def tour():
        async with aio.connect(store.address, transport=transport) as client:
            assert (client.address, client.transport) == (store.address, transport)
            waiting = asyncio.create_task(client.wait("m"))
            revision = await client.publish("m", {"w": value}, attrs={"step": "1"})
            assert await waiting == revision
            result = await client.fetch_all("m")
            assert_same(result["w"], value)
            assert (await client.fetch_all("m", since=result))["w"] is result["w"]

            x = await client.feed("x", np.arange(6.0).reshape(2, 3), lod=[[0, 2]])
            assert isinstance(x, aio.DenseTensor)
            assert await x.assign(0, x[1] * 2) is x
            assert (await tensord.concat([x, x + 1]).sum(axis=1).fetch()).tolist() == [
                24,
                12,
                27,
                15,
            ]
            best, where = await x.topk(1).fetch()
            assert (best.tolist(), where.tolist()) == ([[10], [5]], [[2], [2]])
            assert x.lod == await x.fetch_lod() == [[0, 2]]
            top, _ = await x.split(1, into="rows")
            assert await top.is_shared_with(await x[:1].save("alias"))
            assert_same(await pickle.loads(pickle.dumps(top)).fetch(), [[6.0, 8.0, 10.0]])
            assert (await pickle.loads(pickle.dumps(client)).fetch("x")).shape == (2, 3)

            await client.feed("x", ["Hé"])
            assert isinstance(await x.refresh(), aio.StringTensor)
            assert (await (await client["x"]).upper().fetch()).tolist() == ["HÉ"]
            assert await client.contains("x")
            with pytest.raises(TypeError, match="contains"):
                _ = "x" in client
            with pytest.raises(tensord.NotFound):
                await client.fetch("absent")
            with pytest.raises(tensord.Timeout):
                await client.wait("absent", timeout=0)
            assert await client.delete_all("rows") == 2
        with pytest.raises(tensord.Unavailable, match="closed"):
            await client.stats()

    asyncio.run(tour())


def resources():
    """This process's descriptors, and the threads of its clients."""
    threads = [
        t for t in threading.enumerate() if not t.name.startswith(("tensord-grpc", "tensord-unpin"))
    ]
    return len(os.listdir("/proc/self/fd")), len(threads)


async def soon(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def leakless(embedded, transport):
    """Runs `scenario(client)`, then checks that it left nothing, without the cycle collector."""
    store, parked = embedded
    store.feed("x", random_bytes(8 * MIB)).fetch()
    until(lambda: not any(thread.name == "tensord-aio" for thread in threading.enumerate()))

    async def run(scenario):
        gc.collect()
        gc.disable()
        before = resources()
        async with aio.connect(store.address, transport=transport) as client:
            await scenario(client)
            await soon(lambda: not parked() and not store.pins())
            await soon(lambda: store.stats().allocated_bytes == 8 * MIB)
            assert_same(await client.fetch("x"), random_bytes(8 * MIB))
        gc.collect()
        await soon(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))

    yield lambda scenario: asyncio.run(run(scenario))
    gc.enable()


def test_200_waits_delay_no_other_call_and_are_cancelled(embedded, leakless):
    _, parked = embedded

    async def scenario(client):
        waits = [asyncio.create_task(client.wait("never")) for _ in range(200)]
        await soon(lambda: parked() == 200)
        assert await client.contains("x")
        assert all(isinstance(end, asyncio.CancelledError) for end in await cancel(waits))

    leakless(scenario)


@pytest.mark.parametrize("call", ["feed", "publish", "fetch"])
def test_calls_cancelled_while_the_server_holds_their_memory(embedded, leakless, monkeypatch, call):
    store, _ = embedded
    arrived, go = [], threading.Event()
    receive, download = feeds.receive, encode.download

    def hold():
        arrived.append(None)
        assert go.wait(30)

    def held_receive(scope, values, places, receiver, *names):
        return receive(scope, values, places, lambda holders: hold() or receiver(holders), *names)

    for module in (feeds, building):
        monkeypatch.setattr(module, "receive", held_receive)
    monkeypatch.setattr(encode, "download", lambda *given: hold() or download(*given))
    value = random_bytes(24 * MIB)
    arguments = {"feed": ("y", value), "publish": ("y", {"w": value}), "fetch": ("x",)}[call]

    async def scenario(client):
        tasks = [asyncio.create_task(getattr(client, call)(*arguments)) for _ in range(8)]
        await soon(lambda: len(arrived) == 8)
        stats = store.stats()
        assert stats.pinned_bytes if call == "fetch" else stats.allocated_bytes == 200 * MIB
        assert all(isinstance(end, asyncio.CancelledError) for end in await cancel(tasks))
        go.set()

    leakless(scenario)


def test_calls_cancelled_at_any_moment(leakless):
    value = random_bytes(8 * MIB)
    delays = np.random.default_rng(0).exponential(0.002, 150)

    async def scenario(client):
        for delay in delays:
            calls = (client.feed("x", value), client.fetch("x"), client.wait("never"))
            tasks = [asyncio.create_task(call) for call in calls]
            await asyncio.sleep(delay)
            for end in await cancel(tasks):
                assert not isinstance(end, Exception), end

    leakless(scenario)


def test_a_forked_child_has_its_own_threads_and_a_parked_wait_does_not_block_exit(store, transport):
    script = python(
        """
        import asyncio, multiprocessing

        async def connect():
            return await tensord.aio.connect(sys.argv[1], transport=sys.argv[2])

        client = asyncio.run(connect())
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: asyncio.run(client.feed("x", 5)), daemon=True)
        child.start()
        child.join(30)
        loop = asyncio.new_event_loop()
        waiting = loop.create_task(client.wait("never"))
        print(loop.run_until_complete(client.fetch("x")))
        """,
        store.address,
        transport,
    )
    assert finish(script, 60) == "5\n"
