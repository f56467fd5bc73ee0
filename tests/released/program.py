"""A user's program, written against the first release. It is run with each client on each server.

python program.py ADDRESS TRANSPORT
"""

import asyncio
import importlib
import os
import pickle
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa

import tensord

address, transport = sys.argv[1:]
store = tensord.connect(address, transport=transport)
LARGE = np.random.default_rng(0).integers(0, 256, (768, 1024), "u1").view("u4")


def same(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (found, expected)
    assert found.tolist() == expected.tolist(), (found, expected)


def raises(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind:
        return
    raise AssertionError(f"{call} did not raise {kind}")


def values():
    small = np.arange(6).reshape(2, 3)
    for dtype in ("?", "i1", "u8", "f2", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2):
        same(store.feed("t/x", small.astype(dtype)).fetch(), small.astype(dtype))
    for value in (LARGE, LARGE.T, LARGE[:0], np.array(1.5), np.array(["é\0", ""], object)):
        store.feed("t/x", value)
        same(store.fetch("t/x"), value)
        same(store.fetch("t/x", copy=True), value)
    assert store.feed("t/x", pa.array([b"\xff"])).fetch(framework="arrow").to_pylist() == [b"\xff"]
    assert store.transport == transport


def handles():
    x = store.feed("t/x", LARGE, lod=[[0, 5, 768]], layout="NC", ttl=1000)
    assert (x.lod, x.layout, x.strides, x.info.ttl > 900) == ([[0, 5, 768]], "NC", (1024, 4), True)
    held, row = store.fetch("t/x"), x[1].save("t/row")
    x[...] = LARGE[::-1]
    x.scatter_add([1, 1], 1, if_revision=x.revision)
    same(row.fetch(), LARGE[-2] + 2)
    same(store.fetch("t/x")[1], LARGE[-2] + 2)
    same(held, LARGE)
    assert row.is_shared_with(x)
    assert [part.shape[0] for part in x.chunk(2, into="t/parts")] == [384, 384]
    assert x.view("uint8", into="t/bytes").shape == (768, 1024)
    y = store.declare("t/y", (-1, 2), "int8").resize((1, 2)).allocate().fill(3).rename("t/z")
    same(y.resize((2, 2)).fetch(), np.int8([[3, 3], [0, 0]]))
    assert not y.share_data_with(row).set_lod(None).clear().initialized
    if transport == "local":
        store.create("t/live", 4, "int8").mutable_data()[:] = 7
        same(store.fetch("t/live"), np.int8([7] * 4))


def expressions():
    a = np.arange(12.0).reshape(3, 4)
    x = store.feed("t/x", a, lod=[[0, 1, 3]])
    same(
        (x[[2, 0]].T @ x[1:] / 2 - 1).clip(0).sum(0).fetch(),
        (a[[2, 0]].T @ a[1:] / 2 - 1).clip(0).sum(0),
    )
    same(tensord.stack([x, a]).astype("int32").max((0, 1)).fetch(), np.int32([8, 9, 10, 11]))
    same(x.topk(1).fetch()[1], [[3]] * 3)
    same(x.sequences([1]).fetch(), a[1:])
    assert store.feed("t/words", [" Héllo "]).strip().upper().fetch().tolist() == ["HÉLLO"]


def sets():
    first = store.publish("t/m", {"a": LARGE, "tied": LARGE, "b": [1]}, attrs={"step": "1"})
    old = store.fetch_all("t/m")
    assert (old.revision, old.attrs, old["a"] is old["tied"]) == (first, {"step": "1"}, True)
    store.publish("t/m", {"b": [2, 3]}, replace=False, lod={"b": [[0, 2]]}, if_revision=first)
    assert store.wait("t/m", after=first, timeout=10) > first
    new = store.fetch_all("t/m", since=old)
    assert (new["a"] is old["a"], new["b"].tolist(), new.lod) == (True, [2, 3], {"b": [[0, 2]]})
    assert [info.name for info in store.list("t/m")] == ["t/m/a", "t/m/b", "t/m/tied"]
    same(pickle.loads(pickle.dumps(store["t/m/a"])).fetch(), LARGE)
    if transport == "local":
        if not (child := os.fork()):
            store.wait("t/filler", timeout=30)
            os._exit(not np.array_equal(old["a"], LARGE))
        del old, new
        store.delete_all("t/m")
        store.feed("t/filler", np.zeros_like(LARGE))
        assert os.waitpid(child, 0)[1] == 0


def errors():
    store.create("t/taken", 1, "int8")
    raises(tensord.NotFound, store.fetch, "absent")
    raises(tensord.AlreadyExists, store.create, "t/taken", 1, "int8")
    raises(tensord.InvalidArgument, store.feed, "a//b", 1)
    raises(tensord.NotAllocated, store.declare("t/blank", 1, "int8").fetch)
    raises(tensord.Conflict, store.delete, "t/taken", if_revision=1)
    raises(tensord.OutOfMemory, store.create, "t/vast", 1 << 40, "int8")
    raises(tensord.Timeout, store.wait, "absent", timeout=0)
    raises(tensord.Unavailable, store.cluster)


def places():
    held = store.feed("t/x", LARGE).fetch()
    assert store.places() == ["cpu"]
    assert store.stats().allocated_bytes >= held.nbytes
    assert ("t/x" in [pin.name for pin in store.pins()]) == (transport == "local")
    assert store.page_map().pages
    assert min(store.compact().moved_bytes, store.release().released_bytes) >= 0


def coroutines():
    async def use():
        async with tensord.aio.connect(address, transport=transport) as client:
            return await (await client.feed("t/x", LARGE))[:2].fetch()

    same(asyncio.run(use()), LARGE[:2])


def documented_modules():
    assert importlib.import_module("tensord.limits").MAX_SET_MEMBERS == 200_000
    assert importlib.import_module("tensord.direct").DIRECT_BYTES == 512 << 10
    assert importlib.import_module("tensord.sizes").format_size(2048) == "2.0 KiB"
    assert importlib.import_module("tensord.v1.tensor_service_pb2_grpc").TensorServiceStub
    store.feed("t/x", 1)


for part in (values, handles, expressions, sets, errors, places, coroutines, documented_modules):
    part()
    assert store.delete_all("t")
store.close()
