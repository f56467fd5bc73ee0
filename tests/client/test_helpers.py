"""Sizes, places, addresses, errors and chunks."""

import pickle
import weakref

import numpy as np
import pytest

import tensord
from harness import GIB, KIB, MIB, random_bytes, until
from tensord import errors
from tensord._common import chunks, parallel
from tensord._common.addresses import join_address, split_address
from tensord._common.places import parse_place
from tensord._common.sizes import format_size, parse_size
from tensord.limits import CHUNK_BYTES
from tensord.v1 import tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb


def test_sizes_are_read():
    sizes = {7: 7, "0": 0, "12B": 12, " 8 gib ": 8 * GIB, "1.5GB": 1_500_000_000, "64Ki": 64 * KIB}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_sizes_are_written():
    texts = {
        0: "0 B",
        1023: "1023 B",
        KIB: "1.0 KiB",
        MIB - 1: "1.0 MiB",
        48 * MIB: "48.0 MiB",
        5 * GIB // 2: "2.5 GiB",
        2**70: "1024.0 EiB",
    }
    assert {size: format_size(size) for size in texts} == texts


def test_places_have_one_spelling():
    places = {" CPU ": "cpu", "cuda": "gpu:0", "GPU": "gpu:0", "cuda:03": "gpu:3", "Disk": "disk"}
    assert {text: parse_place(text) for text in places} == places


@pytest.mark.parametrize("parts", [("127.0.0.1", 0), ("a-b.example", 65535), ("::1", 7465)])
def test_addresses_split_and_join(parts):
    assert split_address(join_address(*parts)) == parts


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_size, ["", "-1", "1e3", "GiB", "8XiB", "1.GiB", "8iB", None, True]),
        (parse_place, ["", "cpu:0", "gpu:", "gpu:-1", "gpu:x", "tpu", None]),
        (split_address, ["", "h", "h:", ":1", "h:65536", "::1:80", "http://h:1", "a..b:1", 80]),
        (split_address, [f"{'a' * 64}:1", "[h]:1", "[1:2]:1"]),
    ],
)
def test_bad_text_is_named(parse, texts):
    for text in texts:
        with pytest.raises(tensord.InvalidArgument) as caught:
            parse(text)
        assert repr(text) in str(caught.value)


@pytest.mark.parametrize("reason", tensor_pb2.Reason.keys()[1:])
def test_every_reason_has_an_error_that_pickles(reason):
    error = errors.from_reason(reason.removeprefix("REASON_"), "it's wrong")
    assert f"REASON_{error.reason}" == reason
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), "it's wrong")


def test_cut_and_pour_are_inverses():
    words = random_bytes(12 * MIB).view("u4")
    arrays = [
        words[:0],
        words[:1].reshape(()),
        words[:999],
        words,
        words[::-1],
        words.reshape(2, -1)[:, ::2],
        words.reshape(1024, -1).T,
        words.astype(">u4"),
        words[:0].reshape(0, 3).astype(">u4"),
    ]
    cut = list(chunks.cut(arrays))
    for kind in (pb.Download, pb.FeedStreamRequest, pb.WriteStreamRequest, pb.PublishStreamRequest):
        parsed = [kind.FromString(message) for message in cut]
        assert [message.SerializeToString() for message in parsed] == cut
        sizes = [len(message.chunk.data) for message in parsed]
        assert all(0 < size <= CHUNK_BYTES for size in sizes)
        assert [message.chunk.offset for message in parsed] == [0, *np.cumsum(sizes[:-1])]
    buffers = [np.empty(array.nbytes, "u1") for array in arrays]
    chunks.pour(cut, pytest.fail, buffers, sum(map(len, buffers)))
    for array, buffer in zip(arrays, buffers, strict=True):
        assert np.array_equal(buffer.view("<u4").reshape(array.shape), array)


@pytest.mark.parametrize("size", [1, 2, 123, 124, 127, 128, 16_379, 16_384])
def test_a_chunk_reads_the_same_however_it_was_encoded(size):
    # The data ends as an offset of 0 is written, and so does a field that this release lacks.
    data = (random_bytes(size).tobytes() + b"\x10\x00")[-size:]
    plain, placed = (pb.Download(chunk={"data": data, **more}) for more in ({}, {"offset": 0}))
    messages = [plain.SerializeToString(), placed.SerializeToString()]
    for message in [*messages, *(message + b"\x7a\x02\x10\x00" for message in messages)]:
        buffer = np.empty(size, "u1")
        chunks.pour([message], pb.Download.FromString, [buffer], size)
        assert buffer.tobytes() == data


def test_faulting_pages_in_changes_no_byte_and_keeps_no_array():
    expected = random_bytes(32 * MIB)
    buffer = expected.copy()
    watch = weakref.ref(buffer)
    with parallel.faulting_in([buffer[1:-1]]):
        assert np.array_equal(buffer, expected)
    del buffer
    until(lambda: watch() is None)
