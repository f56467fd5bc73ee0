"""Properties of boxes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_server.tensors.boxes import Box, find_flaw
from versions.boxes import check_boxes


@settings(max_examples=60)
@given(st.data())
def test_any_boxes_in_give_any_boxes_out(store, data):
    check_boxes(store, data)


sides = st.tuples(st.integers(0, 3), st.integers(1, 4)).map(lambda s: (s[0], min(s[1], 4 - s[0])))


@settings(max_examples=300)
@given(st.integers(1, 3).flatmap(lambda rank: st.sets(st.tuples(*[sides] * rank), min_size=1)))
def test_gaps_and_overlaps_are_found_as_painting_finds_them(given_sides):
    boxes = [Box(*zip(*one, strict=True)) for one in given_sides]
    shape = (4,) * len(boxes[0].shape)

    def painted(some):
        counts = np.zeros(shape, int)
        for box in some:
            counts[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))] += 1
        return counts

    flaw = find_flaw(boxes, shape)
    if len(flaw) == 2:
        assert painted(flaw).max() == 2
        assert flaw[0] != flaw[1]
    elif flaw:
        assert painted(flaw).max() == 1
        assert not (painted(boxes) * painted(flaw)).any()
    else:
        assert (painted(boxes) == 1).all()
