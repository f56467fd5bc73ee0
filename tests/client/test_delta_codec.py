"""Any bits come back from a delta, and no delta makes the decoder do anything but refuse it.

Each test runs on the NumPy codec, and on the compiled one with each set of instructions here.
"""

import random
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import MIB, assert_same, random_bytes
from tensord._common import deltas, kernels, numpy_codec
from tensord._common.dtypes import DTYPES

DENSE = [dtype for dtype in DTYPES if not dtype.is_string]


@pytest.fixture(
    autouse=True, scope="module", params=["numpy", *filter(kernels.use, kernels.INSTRUCTIONS[::-1])]
)
def engine(request):
    kernels.use(request.param)
    before, deltas.engine = deltas.engine, numpy_codec if request.param == "numpy" else kernels
    yield
    deltas.engine = before
    kernels.use(kernels.best)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_an_install_with_a_compiler_has_the_compiled_codec():
    assert kernels.best


def encoded(old, new, width):
    cuts = [slice(at, at + length) for at, length in deltas.windows(len(old))]
    return b"".join(deltas.encode(old[cut], new[cut], width) for cut in cuts)


def decoded(delta, old, width):
    new = np.full_like(old, 0xAA)
    frames = deltas.frames(delta, len(old))
    for frame, (at, length) in zip(frames, deltas.windows(len(old)), strict=True):
        deltas.decode(frame, old[at : at + length], new[at : at + length], width)
    return new


@pytest.mark.parametrize("dtype", DENSE, ids=str)
@settings(max_examples=8)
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


def unaligned(array, offset):
    moved = np.empty(array.nbytes + offset, np.uint8)[offset:]
    moved[:] = array.view(np.uint8)
    return moved


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@settings(max_examples=100)
@given(st.data())
def test_both_codecs_give_equal_bits(width, data):
    """The special values are the zeros, the ends, and NaNs with payloads, as floats have them."""
    count, top = data.draw(st.integers(0, 70) | st.integers(1000, 9000)), 1 << 8 * width
    special = st.sampled_from([0, 1, top // 2, top // 2 - 1, top - 1, top - top // 128 + 1])
    old = random_bytes(count * width, count).view(f"<u{width}").copy()
    new, rng = old.copy(), np.random.default_rng(count)
    changed = rng.random(count) < data.draw(st.sampled_from([0, 0.002, 0.05, 0.45, 0.55]))
    new[changed] += old[changed] >> data.draw(st.integers(0, 8 * width - 1))
    for at, before, after in data.draw(
        st.lists(st.tuples(st.integers(0, count), special, special))
    ):
        old[at : at + 1], new[at : at + 1] = before, after
    old, new = (unaligned(x, data.draw(st.integers(0, 65))) for x in (old, new))
    (frame,) = deltas.engine.encode_all([(old, new, width)])
    assert frame == numpy_codec.encode(old, new, width)
    if frame:
        found = deltas.changes(frame := np.frombuffer(frame, np.uint8), len(old), width)
        for ours, theirs in zip(found, numpy_codec.unpack(frame, count, width), strict=True):
            assert_same(ours, theirs)
        assert deltas.frame_of(*found) == frame.tobytes()
        deltas.decode(
            frame, old, target := unaligned(old + 1, data.draw(st.integers(0, 65))), width
        )
        deltas.decode(frame, old, old, width)
        assert old.tobytes() == target.tobytes() == new.tobytes()


def _frame(count, orders, classes, bits):
    """The streams are texts of 0 and 1, in the order of their bits."""
    streams = [
        np.packbits([c == "1" for c in x if c != " "], bitorder="little")
        for x in (classes, bits)
        if x
    ]
    lengths = [*map(len, streams), 0, 0][:2]
    return struct.pack("<IIIBB", count, *lengths, *orders) + b"".join(streams)


def test_a_frame_as_the_protos_describe_it():
    old = np.uint16([5, 5, 5, 5, 0, 5]).view(np.uint8)
    delta = _frame(2, (1, 0), "1 001 01 1", "1 1 0")  # The gaps 1 and 2, and the steps 3 and 0.
    assert decoded(delta, old, 2).view(np.uint16).tolist() == [5, 7, 5, 5, 65535, 5]


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        (b"", "ends within"),
        (bytes(5), "ends within"),
        (bytes(8), "after its last"),
        (b"\xff\xff\xff\xff" + bytes(7), "ends within"),
        (_frame(1, (0, 0), "11", "")[:-1], "ends within"),
        (_frame(2**31, (0, 0), "11", ""), "malformed"),
        (_frame(2, (0, 0), "11", ""), "malformed"),
        (_frame(1, (0, 0), "111", ""), "malformed"),
        (_frame(1, (0, 0), "11000000 0", ""), "malformed"),
        (_frame(1, (0, 0), "11", "0"), "malformed"),
        (_frame(1, (9, 0), "11", "0"), "malformed"),
        (_frame(1, (24, 0), "11", "1" * 24), "malformed"),
        (_frame(1, (255, 0), "11", "0" * 255), "malformed"),
        (_frame(1, (0, 17), "11", "0" * 17), "malformed"),
        (_frame(1, (0, 0), "0" * 999 + "11", "0" * 998), "malformed"),
        (_frame(2000, (5, 0), "1" * 4000, "1" * 10_000), "malformed"),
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
    for _ in range(1500):
        delta = bytearray(sound)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(rng.choice([48, len(delta)]))
            delta[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(
                rng.choice([0, 1, 1, 1, 4])
            )
        try:
            (frame,) = deltas.frames(bytes(delta), len(old))
            deltas.decode(frame, old, memory[len(old) : -len(old)], width)
        except deltas.BadDelta:
            refused += 1
            assert not numpy_codec.decode(np.frombuffer(delta, np.uint8), old, old.copy(), width)
        else:
            expected = old.copy()
            assert numpy_codec.decode(frame, old, expected, width)
            assert_same(memory[len(old) : -len(old)], expected)
    assert 300 < refused < 1500
    assert not memory[: len(old)].any()
    assert not memory[-len(old) :].any()
