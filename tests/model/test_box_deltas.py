"""A delta that is cut for a box equals one that is made from the box, for any box and dtype."""

import numpy as np
import pytest

from tensord._common import deltas as codec
from tensord._common.dtypes import from_numpy
from tensord_server.tensors.box_deltas import cut
from tensord_server.tensors.boxes import Box, enclosing


def delta_of(old, new):
    width, (old, new) = (
        codec.width_of(from_numpy(old.dtype)),
        (x.ravel().view("u1") for x in (old, new)),
    )
    return [
        codec.encode(old[at : at + n], new[at : at + n], width) for at, n in codec.windows(len(old))
    ]


def random_box(rng, shape):
    sides = [sorted(rng.choice(dim + 1, 2, replace=False).tolist()) for dim in shape]
    return Box(tuple(low for low, _ in sides), tuple(high - low for low, high in sides))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c8", "c16"])
def test_a_cut_delta_patches_its_box(dtype, monkeypatch):
    monkeypatch.setattr(codec, "WINDOW_BYTES", 4096)
    rng, kind = np.random.default_rng(0), from_numpy(np.dtype(dtype))
    width = codec.width_of(kind)
    for shape in [(9000,), (70, 130), (9, 31, 33), (3, 5000)] * 10:
        old = rng.integers(0, 256, np.prod(shape) * kind.itemsize, "u1")
        new = old + (rng.random(len(old)) < rng.choice([0, 0.0005, 0.01])).astype("u1")
        old, new, box = (
            old.view(dtype).reshape(shape),
            new.view(dtype).reshape(shape),
            random_box(rng, shape),
        )
        frames = cut(b"".join(delta_of(old, new)), kind, shape, box)
        before, after = (x[tuple(box.slices())].ravel().view("u1") for x in (old, new))
        result = np.empty_like(before)
        for frame, (at, n) in zip(frames, codec.windows(len(before)), strict=True):
            codec.decode(
                np.frombuffer(frame, "u1"), before[at : at + n], result[at : at + n], width
            )
        assert result.tobytes() == after.tobytes()


def test_a_raw_window_is_in_the_way_only_of_the_boxes_that_it_meets(monkeypatch):
    monkeypatch.setattr(codec, "WINDOW_BYTES", 4096)
    new = (old := np.zeros((4, 4096), "u1")).copy()
    new[1] = 1
    delta, kind = b"".join(delta_of(old, new)), from_numpy(old.dtype)
    assert cut(delta, kind, old.shape, Box((0, 0), (2, 8))) is None
    assert cut(delta, kind, old.shape, Box((2, 0), (2, 8))) == delta_of(old[2:, :8], new[2:, :8])


def test_the_enclosing_box_has_all_that_an_index_takes():
    rng, whole = np.random.default_rng(0), np.arange(5 * 6 * 7).reshape(5, 6, 7)
    bounds, steps = [None, *range(-8, 9)], [None, 1, 2, -1, -3]
    for _ in range(2000):
        index = [
            slice(*rng.choice(bounds, 2), rng.choice(steps))
            if rng.random() < 0.7
            else int(rng.integers(-5, 5))
            for _ in range(rng.integers(4))
        ]
        for extra in (None, Ellipsis):
            if rng.random() < 0.3:
                index.insert(rng.integers(len(index) + 1), extra)
        box, rest = enclosing(whole.shape, index)
        expected, part = whole[tuple(index)], whole[tuple(box.slices())]
        assert (part[tuple(rest)].shape, part[tuple(rest)].tolist()) == (
            expected.shape,
            expected.tolist(),
        )
        assert not expected.size or (part.min(), part.max()) == (expected.min(), expected.max())
