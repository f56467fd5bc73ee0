"""Any bits come back from a delta, and no delta makes the decoder do anything but refuse it."""

import contextlib
import random
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import MIB, assert_same, random_bytes
from tensord._common import deltas
from tensord._common.dtypes import DTYPES

DENSE = [dtype for dtype in DTYPES if not dtype.is_string]


def encoded(old, new, width):
    cuts = [slice(at, at + length) for at, length in deltas.windows(len(old))]
    return b"".join(deltas.encode(old[cut], new[cut], width) for cut in cuts)


def decoded(delta, old, width):
    new = np.full_like(old, 0xAA)
    frames = deltas.frames(delta, len(old), width)
    for frame, (at, length) in zip(frames, deltas.windows(len(old)), strict=True):
        deltas.decode(frame, old[at : at + length], new[at : at + length], width)
    return new


@pytest.mark.parametrize("dtype", DENSE, ids=str)
@settings(max_examples=25)
@given(st.data())
def test_any_change_to_any_dtype_comes_back(dtype, data):
    size, width = dtype.itemsize, deltas.width_of(dtype)
    count = data.draw(st.sampled_from([0, 1, 2, 300, 70_000, deltas.WINDOW_BYTES // size + 3]))
    old = random_bytes(count * size, data.draw(st.integers(0, 9)))
    new, share = old.copy(), data.draw(st.sampled_from([0, 0.001, 0.1, 0.49, 1]))
    rows = new.reshape(count, size)
    rows[np.random.default_rng(0).random(count) < share, 0] += 1
    edges = st.sampled_from([0, count - 1, count - 3, count - 4]) | st.integers(0, count)
    for at, bits in data.draw(st.lists(st.tuples(edges, st.binary(min_size=size, max_size=size)))):
        rows[at : at + 1] = np.frombuffer(bits, np.uint8)
    assert_same(decoded(encoded(old, new, width), old, width), new)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_every_step_between_the_extremes(width):
    """For 16 bits that is every pattern: each NaN, and both zeros."""
    top = 1 << 8 * width
    ends = [0, 1, top // 2 - 1, top // 2, top // 2 + 1, top - 1]
    patterns = np.array(range(top) if width <= 2 else ends, f"<u{width}")
    for start in ends:
        old = np.full(16 * len(patterns), start, patterns.dtype)
        new = old.copy()
        new[::16] = patterns
        delta = encoded(old := old.view(np.uint8), new := new.view(np.uint8), width)
        assert len(delta) < len(new)
        assert_same(decoded(delta, old, width), new)


def test_a_frame_as_the_protos_describe_it():
    old = np.uint16([5, 5, 5, 5, 0, 5]).view(np.uint8)
    delta = struct.pack("<6I", 2, 2, 0, 0, 2, 0) + bytes([1, 2]) + bytes([4, 1])
    assert decoded(delta, old, 2).view(np.uint16).tolist() == [5, 7, 5, 5, 65535, 5]


def _frame(count, *planes):
    return struct.pack("<6I", count, *map(len, planes)) + b"".join(planes)


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        (b"", "ends within"),
        (bytes(5), "after its last"),
        (b"\xff\xff\xff\xff" + bytes(7), "ends within"),
        (_frame(2**31, b"", b"", b"", b"", b""), "changes 2147483648 of"),
        (_frame(1, b"ab", b"", b"", b"", b""), "in planes"),
        (_frame(1, b"\xff", b"\xff", b"\xff", b"\2", b""), "element 16777215 of"),
        (_frame(300, b"\xff" * 300, b"\xff" * 300, b"\xff" * 300, b"", b""), "changes element"),
        (_frame(9000, b"junk", b"", b"", b"", b""), "damaged"),
        (_frame(9000, pa.compress(bytes(8999), "zstd", asbytes=True), *[b""] * 4), "damaged"),
        (_frame(9000, pa.compress(bytes(99 * MIB), "zstd", asbytes=True), *[b""] * 4), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_delta_is_refused_in_little_memory(delta, cause):
    old = random_bytes(100_000)
    tracemalloc.start()
    try:
        with pytest.raises(deltas.BadDelta, match=cause):
            decoded(delta, old, 2)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_damaged_deltas_stay_within_their_window(width):
    rng, old, refused = random.Random(width), random_bytes(16_000), 0
    new = old.copy()
    new[np.random.default_rng(0).integers(0, len(new), 300)] += 1
    sound, memory = encoded(old, new, width), np.zeros(3 * len(old), np.uint8)
    for _ in range(2500):
        delta = bytearray(sound)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(rng.choice([48, len(delta)]))
            delta[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(
                rng.choice([0, 1, 1, 1, 4])
            )
        refused += 1
        with contextlib.suppress(deltas.BadDelta):
            (frame,) = deltas.frames(bytes(delta), len(old), width)
            deltas.decode(frame, old, memory[len(old) : -len(old)], width)
            refused -= 1
    assert 500 < refused < 2500
    assert not memory[: len(old)].any()
    assert not memory[-len(old) :].any()
