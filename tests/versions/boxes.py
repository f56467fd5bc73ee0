"""Random shapes, cut into random boxes, and read back as other boxes, against NumPy."""

import math

import numpy as np
from hypothesis import strategies as st

from harness import assert_same, random_bytes
from model.arrays import at, dense, indices
from tensord import Shard

ranks = st.integers(0, 2)
# Sides on both sides of what travels within a message.
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 70, 300]), max_size=4).filter(
    lambda dims: math.prod(dims) < 500_000
)


def draw_tiling(data, box, depth=3):
    """Boxes, as tuples of slices, that cover one. A cut at an edge makes an empty one."""
    if not (box and depth and data.draw(st.integers(0, 3))):
        return [box]
    axis = data.draw(st.integers(0, len(box) - 1))
    cut = data.draw(st.integers(box[axis].start, box[axis].stop))
    sides = slice(box[axis].start, cut), slice(cut, box[axis].stop)
    halves = ((*box[:axis], side, *box[axis + 1 :]) for side in sides)
    return [part for half in halves for part in draw_tiling(data, half, depth - 1)]


def check_boxes(store, data, place=None):
    shape, dtype = tuple(data.draw(shapes)), data.draw(dense)
    raw = random_bytes(math.prod(shape) * dtype.itemsize)
    whole = (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape)
    everything = tuple(slice(0, dim) for dim in shape)

    def shard(value, box):
        return Shard(value, [side.start for side in box], shape)

    tiling = draw_tiling(data, everything) if whole.size else [everything]
    puts = [(rank, box) for box in tiling for rank in data.draw(st.sets(ranks, min_size=1))]
    drafts = [store.draft("set", place, tag="t", writers=3, rank=r, wait=False) for r in range(3)]
    for rank, box in puts:
        drafts[rank].put("w", shard(at(whole, box), box))
    for draft in drafts:
        draft.finish()
    with store.open("set") as version:
        index = data.draw(indices(shape))
        assert_same(version.fetch("w", index), at(whole, index))
        boxes, order = draw_tiling(data, everything), data.draw(st.sampled_from("CF"))
        targets = [np.zeros(at(whole, box).shape, dtype, order) for box in boxes]
        version.fetch_into([("w", shard(*pair)) for pair in zip(targets, boxes, strict=True)])
    for target, box in zip(targets, boxes, strict=True):
        assert_same(target, at(whole, box))
