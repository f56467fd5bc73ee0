"""A request that is parsed in slices is the one that protobuf would have made."""

import random

import pytest
from google.protobuf.message import DecodeError

from tensord import InvalidArgument
from tensord._common.rpcs import RPCS
from tensord.v1.tensor_service_pb2 import PublishRequest
from tensord_server.rpc import parsing

MEMBERS = [{"key": "k" * number, "value": {"shape": [number]}} for number in range(0, 400, 20)]
REQUEST = PublishRequest(prefix="p", members=MEMBERS, if_revision=2**60, ttl_seconds=1.5)


@pytest.mark.parametrize("message", [REQUEST, RPCS["Publish"].upload(header=REQUEST)])
def test_whole_and_damaged_messages(monkeypatch, message):
    monkeypatch.setattr(parsing, "_SLICE_BYTES", 100)
    kind, whole, rng = type(message), message.SerializeToString(), random.Random(0)
    assert parsing.parse(kind, whole) == message
    for _ in range(2000):
        data = bytearray(whole[: rng.choice([None, rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), rng.choice([50, len(whole)])))] = rng.randrange(256)
        try:
            expected = kind.FromString(bytes(data))
        except DecodeError:
            with pytest.raises(InvalidArgument):
                parsing.parse(kind, bytes(data))
        else:
            assert parsing.parse(kind, bytes(data)) == expected
