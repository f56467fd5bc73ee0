import random
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backings import Bench, ByteBacking, CountingBacking
from harness import KIB, MIB, PAGE, random_bytes, until
from tensord import OutOfMemory
from tensord_server.memory.holders import Claim, Owner
from tensord_server.memory.ranges import Ranges

SMALL_PAGE = 1024
READER = Owner(4112, "reader")


def counting(capacity):
    return Bench(CountingBacking(capacity), capacity)


def with_bytes(pages, factor=64):
    return Bench(ByteBacking(pages * SMALL_PAGE, SMALL_PAGE, factor), pages * SMALL_PAGE)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 60), st.integers(0, 12))))
def test_ranges_behave_as_a_set(steps):
    ranges, model = Ranges(), set()
    for adding, start, size in steps:
        span = set(range(start, start + size))
        taken = ranges.carve(start, start + size)
        assert {a for low, high in taken for a in range(low, high)} == model & span
        model -= span
        if adding:
            ranges.add(start, start + size)
            model |= span
        ranges.check()
        assert {a for low, high in ranges for a in range(low, high)} == model


def test_best_fit_takes_the_smallest_warm_gap_and_gaps_merge():
    place = counting(16 * MIB)
    a, _, b, _, c, d, _ = (place.allocate(n * KIB) for n in (30, 1, 10, 1, 8, 8, 1))
    offsets = [holder.block.offset for holder in (a, b, c)]
    for holder in (a, b, c, d):
        place.free(holder)
    assert [place.allocate(n * KIB).block.offset for n in (9, 16, 17)] == [
        offsets[1],
        offsets[2],
        offsets[0],
    ]
    assert place.allocator.reserved_bytes == PAGE


def test_a_growing_request_reuses_the_warm_pages():
    place = counting(100 * MIB)
    place.free(place.allocate(60 * MIB))
    place.allocate(70 * MIB)
    assert place.backing.peak_bytes == 70 * MIB


def test_release_returns_the_empty_pages_and_moves_nothing():
    place = counting(32 * MIB)
    first, middle, last = (place.allocate(n * MIB) for n in (3, 10, 3))
    place.free(middle)
    stats = place.place.stats()
    assert (stats.releasable_bytes, stats.fragmented_bytes) == (8 * MIB, 2 * MIB)
    assert place.place.page_map(stats).live_bytes == (PAGE, MIB, 0, 0, 0, 0, MIB, PAGE)
    assert place.place.release() == 8 * MIB
    assert (first.block.offset, last.block.offset) == (0, 13 * MIB)
    assert place.place.page_map(place.place.stats()).pages == (0, 1, 6, 7)
    place.check()


@pytest.mark.parametrize("budget", [0, MIB, 7 * MIB])
def test_compact_keeps_to_its_budget(budget):
    place = counting(64 * MIB)
    for holder in [place.allocate(256 * KIB) for _ in range(256)][::2]:
        place.free(holder)
    result = place.place.compact(budget)
    assert (result.moved_bytes, result.released_bytes) == (budget, 2 * budget)


def test_a_pin_keeps_its_block_in_place_and_alive():
    place = counting(64 * MIB)
    holders = [place.allocate(256 * KIB) for _ in range(256)]
    for holder in holders[::2]:
        place.free(holder)
    pin = place.ledger.pin(holders[-1], READER, "x")
    offset = pin.block.offset
    assert place.place.compact().pinned_bytes == 256 * KIB
    place.free(holders[-1])
    assert (pin.block.offset, place.allocator.allocated_bytes) == (offset, 32 * MIB)
    place.ledger.unpin([pin])
    assert place.allocator.allocated_bytes == 32 * MIB - 256 * KIB


def test_out_of_memory_says_who_pins_what():
    place = counting(16 * MIB)
    holder = place.allocate(12 * MIB)
    place.ledger.pin(holder, READER, "x")
    place.free(holder)
    expected = (
        r"cpu needs 6.0 MiB but 4.0 MiB of 16.0 MiB are free. "
        r"12.0 MiB are deleted but still pinned by pid 4112; drop those arrays"
    )
    with pytest.raises(OutOfMemory, match=expected):
        place.allocate(6 * MIB)


def test_a_request_waits_for_a_free_but_not_if_it_can_never_fit():
    place = counting(16 * MIB)
    place.place.room_wait_s = 3600
    holder = place.allocate(12 * MIB)
    with pytest.raises(OutOfMemory, match="whole capacity"):
        place.allocate(17 * MIB)
    waiting, wait = threading.Event(), place.allocator.wait_for_free
    place.allocator.wait_for_free = lambda seconds: (waiting.set(), wait(seconds))
    request = threading.Thread(target=place.allocate, args=(10 * MIB,))
    request.start()
    waiting.wait()
    place.free(holder)
    request.join()
    assert place.allocator.allocated_bytes == 10 * MIB


def test_a_loan_takes_capacity_and_no_pages():
    place = counting(16 * MIB)
    place.free(place.allocate(16 * MIB))
    place.place.lend(10 * MIB)
    assert place.allocator.reserved_bytes == 6 * MIB
    with pytest.raises(OutOfMemory):
        place.allocate(8 * MIB)
    place.allocator.repay(10 * MIB)
    place.allocate(16 * MIB)


def test_a_refused_commit_leaves_the_books_right():
    place = counting(16 * MIB)
    place.allocate(MIB)
    place.backing.refusals = [True]
    with pytest.raises(OutOfMemory, match="refused"):
        place.allocate(5 * MIB)
    place.check()
    assert place.allocate(5 * MIB).block.offset == MIB


@pytest.mark.parametrize("granted", range(4))
def test_a_slide_that_is_refused_a_page_finishes_or_never_began(granted):
    place = with_bytes(32)
    place.allocate(100)
    gap = place.allocate(5 * SMALL_PAGE - 64)  # Leaves under a page warm, so one must be added.
    data = random_bytes(8 * SMALL_PAGE)
    holder = place.allocate(len(data), data)
    place.free(gap)
    place.place.release()
    place.backing.refusals = [False] * granted + [True]
    moved = place.allocator.move(holder.block, 128, rescue=lambda: None)
    assert moved == (granted > 0)
    np.testing.assert_array_equal(holder.view(), data)
    place.check()


def test_claims_take_turns():
    place = counting(16 * MIB)
    ledger, holder = place.ledger, place.allocate(100)
    reader, writer, late_reader = Claim({holder}), Claim((), {holder}), Claim({holder})
    assert [ledger.claim(claim) for claim in (reader, writer, late_reader)] == [True, False, False]
    assert ledger.claim_to_move(holder.block) is None
    ledger.unclaim([holder], [])
    ledger.wait(writer)
    assert holder.writing
    ledger.unclaim([], [holder])
    ledger.wait(late_reader)
    assert (holder.writing, holder.readers) == (False, 1)


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32), pages=st.integers(4, 60), factor=st.sampled_from([1, 2, 64]))
def test_no_move_changes_a_byte(seed, pages, factor):
    """Tiny pages make every kind of slide common: over cold pages, over itself, past pins."""
    rng = random.Random(seed)
    place = with_bytes(pages, factor)
    live, pins = {}, {}
    for step in range(120):
        action = rng.random()
        if action < 0.55:
            size = rng.randrange(int(SMALL_PAGE * rng.choice([0.3, 1.5, 7])))
            promised = not pins and place.must_fit(size)
            try:
                data = random_bytes(size, step)
                live[place.allocate(size, data)] = data
            except OutOfMemory:
                assert not promised
        elif action < 0.85 and live:
            holder = rng.choice(list(live))
            place.free(holder)
            del live[holder]
        elif action < 0.88 and live:
            holder = rng.choice(list(live))
            pins[place.ledger.pin(holder, READER, "")] = (holder.view(), live[holder])
        elif action < 0.93:
            place.ledger.unpin(list(pins))
            pins.clear()
        elif action < 0.96:
            place.place.release()
        elif pins:
            place.place.compact(rng.choice([None, 3 * SMALL_PAGE]))
        else:
            place.check_compact_promise()
        place.check()
        for view, data in [*((h.view(), data) for h, data in live.items()), *pins.values()]:
            assert view.tobytes() == data.tobytes()


def test_threads_allocate_while_compact_runs():
    place = with_bytes(400)
    place.place.room_wait_s = 60
    failures, done = [], threading.Event()

    def churn(seed):
        rng, live = random.Random(seed), []
        for step in range(1500):
            data = random_bytes(rng.randrange(1, 5 * SMALL_PAGE), step)
            live.append((place.allocate(len(data), data), data))
            while sum(len(data) for _, data in live) > 85 * SMALL_PAGE:
                holder, data = live.pop(rng.randrange(len(live)))
                if not place.ledger.claim(claim := Claim({holder})):
                    place.ledger.wait(claim)
                failures.extend([step] * (holder.view().tobytes() != data.tobytes()))
                place.ledger.unclaim([holder], [])
                place.free(holder)
        finished.append(seed)

    def compact():
        while not done.is_set():
            place.place.compact()

    finished = []
    threads = [threading.Thread(target=churn, args=(seed,)) for seed in range(4)]
    compactor = threading.Thread(target=compact)
    for thread in (*threads, compactor):
        thread.start()
    until(lambda: not any(thread.is_alive() for thread in threads), 240)
    done.set()
    compactor.join()
    assert (sorted(finished), failures) == ([0, 1, 2, 3], [])
    assert place.place.moved_bytes > 0
    place.check()
