"""With nothing pinned, a request fits up to 97% of the capacity, and Compact leaves 3% of waste."""

import math
import random

import pytest

from backings import Bench, CountingBacking
from harness import GIB, KIB, MIB, PAGE


def bench(capacity):
    return Bench(CountingBacking(capacity), capacity)


@pytest.mark.parametrize(
    ("smallest", "largest", "capacity", "fill"),
    [
        (64, 200 * MIB, 4 * GIB, 0.95),
        (64, 200 * MIB, 1 * GIB, 0.95),
        (64, 200 * MIB, 4 * GIB, 0.97),
        (1 * MIB, 12 * MIB, 1 * GIB, 0.97),
        (4 * KIB, 3 * MIB, 128 * MIB, 0.97),
        (64, 3 * MIB, 8 * MIB, 0.97),
    ],
)
def test_churn(smallest, largest, capacity, fill):
    rng = random.Random(1)
    place = bench(capacity)
    live, asked = [], 0
    for step in range(3000):
        size = int(math.exp(rng.uniform(math.log(smallest), math.log(largest))))
        while place.allocator.allocated_bytes + size > fill * capacity or not place.must_fit(size):
            place.free(live.pop(rng.randrange(len(live))))
        live.append(place.allocate(size))
        asked += size
        if step % 500 == 499:
            place.check_compact_promise()
    assert place.place.moved_bytes < asked


def test_alternating_5_and_1_mib_blocks():
    """No block fits any gap, so only sliding frees a page."""
    place = bench(600 * MIB)
    pairs = [(place.allocate(5 * MIB), place.allocate(MIB)) for _ in range(100)]
    for _, small in pairs:
        place.free(small)
    assert place.place.release() == 0
    result = place.check_compact_promise()
    assert result.released_bytes >= 600 * MIB - 1.03 * 500 * MIB - 2 * PAGE
    assert result.moved_bytes <= 500 * MIB


def test_alternating_5_and_1_mib_blocks_make_room_by_themselves():
    place = bench(600 * MIB)
    pairs = [(place.allocate(5 * MIB), place.allocate(MIB)) for _ in range(100)]
    for _, small in pairs:
        place.free(small)
    place.allocate(4 * MIB)
    assert 0 < place.place.moved_bytes <= 20 * MIB, "as much Compact as it needs, and no more"
    rest = int(0.97 * 600 * MIB) - 2 * PAGE - 504 * MIB
    assert place.must_fit(rest)
    place.allocate(rest)
    place.check()


def test_the_whole_capacity_can_be_used():
    place = bench(16 * MIB)
    blocks = [place.allocate(300 * KIB + 64 * i) for i in range(50)]
    for block in blocks[::2]:
        place.free(block)
    place.allocate(16 * MIB - place.allocator.allocated_bytes)
    assert place.allocator.allocated_bytes == 16 * MIB
    place.check()


def test_large_blocks_stay_where_they_are():
    place = bench(2 * GIB)
    pairs = [(place.allocate(67 * PAGE + 128), place.allocate(2 * PAGE - 256)) for _ in range(14)]
    for _, small in pairs:
        place.free(small)
    assert place.check_compact_promise().moved_bytes == 0


def test_a_request_fits_when_the_addresses_are_scattered():
    place = Bench(CountingBacking(32 * MIB, factor=1), 32 * MIB)
    blocks = [place.allocate(PAGE) for _ in range(16)]
    for block in blocks[::2]:
        place.free(block)
    place.allocate(8 * PAGE)
    place.check()
