"""Expressions through the generated stubs, as a client in another language would send them."""

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import MIB
from tensord import limits
from tensord.v1 import expression_pb2 as ex
from tensord.v1 import tensor_pb2 as types
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1.tensor_service_pb2_grpc import TensorServiceStub
from tensord_server.ops.registry import operation

pytestmark = pytest.mark.parametrize("transport", ["grpc"])

X, S = {"tensor": "x"}, {"tensor": "s"}


def number(value):
    return {"integer": value}


def listed(*items):
    return {"list": {"items": [number(i) if isinstance(i, int) else i for i in items]}}


def call(name, *arguments, **more):
    return ex.Expression(operations=[{"name": name, "arguments": arguments}], **more)


@pytest.fixture
def stub(server, store):
    store.feed("x", np.arange(12, dtype=np.int32).reshape(3, 4), lod=[[0, 1, 3]])
    store.feed("s", ["a", "b", "c"])
    with grpc.insecure_channel(server.address) as channel:
        yield TensorServiceStub(channel)


def refused(store, method, request):
    before = store.list(), store.stats().allocated_bytes
    with pytest.raises(grpc.RpcError) as caught:
        method(request)
    assert dict(caught.value.trailing_metadata())["tensord-reason"] == "INVALID_ARGUMENT"
    assert (store.list(), store.stats().allocated_bytes) == before


def test_plain_lists_in_and_out(stub):
    row = {"dtype": types.DTYPE_INT32, "shape": [4], "ints": [1, 1, 1, 1]}
    operands = ex.Expression(results=[listed(0), {"array": 0}], arrays=[row])
    stub.Write(pb.WriteRequest(name="x", operation="assign", operands=operands))
    diagonal = call("as_strided", X, listed(3), listed(20))
    assert stub.Fetch(pb.FetchRequest(expression=diagonal)).values[0].ints == [1, 5, 10]
    assert stub.Fetch(pb.FetchRequest(expression=call("upper", S))).values[0].strings == [*"ABC"]


BAD = {
    "nothing": ex.Expression(),
    "unknown operation": call("eval", X),
    "itself": call("abs", {"operation": 0}),
    "forward": ex.Expression(
        operations=[
            {"name": "abs", "arguments": [{"operation": 1}]},
            {"name": "abs", "arguments": [X]},
        ]
    ),
    "missing result": call("abs", X, results=[{"operation": 1}]),
    "missing array": call("abs", {"array": 0}),
    "scalar result": ex.Expression(results=[number(1)]),
    "unpicked": call("topk", X, number(1)),
    "too few": call("add", X),
    "too many": call("abs", X, X),
    "no tensor": call("add", number(1), number(2)),
    "text axis": call("sum", X, {"text": "0"}),
    "real shape": call("reshape", X, listed({"real": 12})),
    "nested": call("index", X, listed(listed(0))),
    "past the end": call("as_strided", X, listed(4), listed(16)),
    "before the start": call("as_strided", X, listed(2), listed(-4)),
    "offset": call("as_strided", X, listed(), listed(), number(48)),
    "unaligned": call("as_strided", X, listed(2), listed(3)),
    "wrapping": call("as_strided", X, listed(5), listed(2**62)),
    "vast": call("as_strided", X, listed(2**40), listed(0)),
    "unsendable stride": call("as_strided", X, listed(1), listed({"large_integer": 2**63})),
    "strides of strings": call("as_strided", S, listed(1), listed(8)),
    "streamed": call("abs", {"array": 0}, arrays=[{"dtype": 2, "streamed_bytes": 1}]),
    "short array": call("abs", {"array": 0}, arrays=[{"dtype": 4, "data": b"a"}]),
    "operations": ex.Expression(
        operations=[{"name": "abs", "arguments": [X]}] * (limits.MAX_OPERATIONS + 1)
    ),
    "arguments": call("concat", listed(*[X] * limits.MAX_ARGUMENTS)),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_expression(store, stub, case):
    refused(store, stub.Fetch, pb.FetchRequest(expression=BAD[case]))
    refused(store, stub.Save, pb.SaveRequest(name="y", expression=BAD[case]))
    refused(store, stub.Write, pb.WriteRequest(name="x", operation="assign", operands=BAD[case]))


@pytest.mark.parametrize(
    ("offsets", "text"),
    [
        ([0, 1, 2], b"a\xff"),
        ([0, 1, 2], "é".encode()),
        ([0, 0, 3], b"\xed\xa0\x80"),
        ([1, 1, 2], b"ab"),
        ([0, 1, 3], b"ab"),
        ([0, 1, 1], b"ab"),
        ([0, 2**40, 2], b"ab"),
        ([0, -1, 2], b"ab"),
        ([0, 0], b""),
    ],
)
def test_bad_strings(store, stub, offsets, text):
    value = {"dtype": types.DTYPE_STRING, "shape": [2], "data": np.int64(offsets).tobytes() + text}
    refused(store, stub.Feed, pb.FeedRequest(name="s", value=value))
    lowered = call("lower", {"array": 0}, arrays=[value])
    refused(store, stub.Fetch, pb.FetchRequest(expression=lowered))
    operands = ex.Expression(results=[listed({"slice": {"stop": 2}}), {"array": 0}], arrays=[value])
    refused(store, stub.Write, pb.WriteRequest(name="s", operation="assign", operands=operands))


leaves = st.sampled_from(
    [
        *(X, S, {}, {"boolean": True}, {"real": 0.5}, {"ellipsis": True}, {"array": 0}),
        *({"text": text} for text in ("int8", "cpu", "")),
        *map(number, (0, 1, -1, 4, 12, -(2**63))),
        *({"slice": {"step": step}} for step in (0, -1, -(2**63))),
        {"large_integer": 2**64 - 1},
    ]
)
arguments = st.lists(leaves | st.lists(leaves, max_size=3).map(lambda x: listed(*x)), max_size=3)


@settings(max_examples=300)
@given(st.sampled_from(operation.names()), st.sampled_from([X, S, listed(X, X)]), arguments)
def test_no_arguments_cause_an_internal_error(stub, name, first, rest):
    expression = call(name, first, *rest, arrays=[{"dtype": 5, "shape": [1], "ints": [1]}])
    try:
        stub.Save(pb.SaveRequest(name="y", expression=expression))
        stub.Fetch(pb.FetchRequest(name="y"))
        status = grpc.StatusCode.OK
    except grpc.RpcError as error:
        status = error.code()
    assert status in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)


@pytest.mark.parametrize("dtype", ["int64", "string"])
@pytest.mark.parametrize(
    ("index", "elements"),
    [(listed(7), 1024), (listed({"slice": {}}, {"slice": {"step": 64}}), 32768), (None, 2048)],
)
def test_a_slice_or_gather_sends_only_its_bytes(store, stub, dtype, index, elements):
    assert store.create("big", (2048, 1024), dtype).nbytes >= 16 * MIB
    rows = {"dtype": types.DTYPE_INT64, "shape": [2], "ints": [0, 2047]}
    expression = call("index", {"tensor": "big"}, index or listed({"array": 0}), arrays=[rows])
    sent = sum(m.ByteSize() for m in stub.FetchStream(pb.FetchRequest(expression=expression)))
    assert 8 * elements <= sent <= 8 * elements + 100
