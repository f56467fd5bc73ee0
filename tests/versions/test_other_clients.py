"""Drafts and versions from asyncio, from the protos alone, and under tokens."""

import asyncio

import grpc
import numpy as np
import pytest

import tensord
import tensord.aio
from harness import MIB, assert_same, random_bytes, until
from tensord.v1 import tensor_pb2
from tensord.v1 import version_service_pb2 as pb
from tensord.v1.version_service_pb2_grpc import VersionServiceStub
from tensord_server import Server

WHOLE = random_bytes(2 * MIB).reshape(2, -1)


def test_asyncio(store, transport):
    async def write(client, rank):
        async with client.draft("set", tag="t", writers=2, rank=rank, keep=3) as draft:
            await draft.put("w", WHOLE[rank : rank + 1], offset=(rank, 0), shape=WHOLE.shape)
            (await draft.empty(f"rank{rank}", 1, "int8"))[:] = rank
        return draft.revision

    async def pairs():
        yield "x", np.ones(2)

    async def main():
        async with tensord.aio.connect(store.address, transport=transport) as client:
            first, same = await asyncio.gather(write(client, 0), write(client, 1))
            second = await client.publish("set", pairs(), dtype="float16")
            assert [v.revision for v in await client.history("set")] == [second, same]
            async with client.open("set", revision=first) as version:
                assert_same(await version.fetch("w", np.s_[:, 5:]), WHOLE[:, 5:])
                assert [key async for key, _ in version.items()] == ["rank0", "rank1", "w"]
            new, target = await client.rollback("set", first), np.empty_like(WHOLE)
            assert await client.fetch_into("set", {"w": target}, strict=False) == new
            assert_same(target, WHOLE)
            await client.publish_tree("tree", {1: (2.5,)})
            assert await client.fetch_tree("tree") == {1: (2.5,)}

            waiting = asyncio.create_task(write(client, 0))
            await asyncio.to_thread(until, lambda: any(d.finished for d in store.drafts()))
            waiting.cancel()
            await asyncio.to_thread(until, lambda: not store.drafts())

    asyncio.run(main())


@pytest.mark.parametrize("fault", [ZeroDivisionError, asyncio.CancelledError])
def test_a_failed_asynchronous_iterable_cannot_be_passed_over(store, transport, fault):
    async def pairs():
        yield "x", 1
        raise fault

    async def main():
        client = await tensord.aio.connect(store.address, transport=transport)
        async with client, client.draft("set") as draft:
            with pytest.raises(fault):
                await draft.put_all(pairs())
            assert not await client.drafts()

    with pytest.raises(tensord.Conflict, match=fault.__name__):
        asyncio.run(main())
    assert not store.list()


@pytest.mark.parametrize("transport", ["grpc"])
def test_the_protos_alone(store, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    with grpc.insecure_channel(store.address) as channel:
        stub = VersionServiceStub(channel)

        def begin(rank, **lease):
            options = {"prefix": "set", "keep": 2}
            request = pb.BeginDraftRequest(set=options, tag="t", writers=2, rank=rank, lease=lease)
            return stub.BeginDraft(request).id

        for rank, lease in enumerate([begin(0), begin(1)]):
            value = tensor_pb2.Value(dtype="DTYPE_INT64", shape=[2, 1], ints=[rank, rank + 2])
            part = pb.DraftPart(key="w", value=value, shape=[2, 2], offset=[0, rank])
            header = pb.PutDraftRequest(lease=lease, parts=[part])
            stub.PutDraft(iter([pb.PutDraftStreamRequest(header=header)]))
            done = stub.FinishDraft(pb.FinishDraftRequest(lease=lease, no_wait=True))
        assert store.fetch("set/w").tolist() == [[0, 1], [2, 3]]

        opened = stub.OpenVersion(pb.OpenVersionRequest(prefix="set"))
        assert (opened.revision, opened.page.tensors[0].name) == (done.revision, "set/w")
        part = pb.ReadPart(key="w", index=[{"slice": {"start": 1}}])
        (reply,) = stub.ReadVersion(pb.ReadVersionRequest(lease=opened.lease.id, parts=[part]))
        assert reply.items[0].data == np.int64([2, 3]).tobytes()
        stub.EndLease(pb.EndLeaseRequest(lease=opened.lease.id))

        patient = begin(0)
        begin(1, seconds=0.05)
        with pytest.raises(grpc.RpcError, match=r"rank 1 is gone, because it made no call for"):
            stub.FinishDraft(pb.FinishDraftRequest(lease=patient))


def test_a_read_token_opens_versions_and_changes_none(transport):
    with (
        Server({"cpu": "32MiB"}, tokens={"read": "r", "write": "w"}) as server,
        tensord.connect(server.address, transport=transport, token="w") as writer,
        tensord.connect(server.address, transport=transport, token="r") as reader,
    ):
        first = writer.publish("set", iter([("w", WHOLE)]), keep=2)
        writer.publish("set", {})
        target = np.empty_like(WHOLE)
        reader.fetch_into("set", {"w": target}, revision=reader.history("set")[1].revision)
        assert_same(target, WHOLE)
        for change in (reader.draft("set").begin, lambda: reader.rollback("set", first)):
            with pytest.raises(tensord.PermissionDenied):
                change()
