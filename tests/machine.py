"""Random calls on a real server, against a dict of NumPy arrays.

In the model an alias is a NumPy view, so a write through one name shows in the others by itself.
The server runs in this process, so that the allocator's invariants can be checked at every step.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensord
from harness import MIB, PAGE, assert_same, random_bytes, until

CAPACITY = 24 * MIB
names = st.sampled_from("abcdef")
seeds = st.integers(0, 1000)
rows = st.sampled_from([0, 1, 7, 300, 4096, 20_000, 70_000, 140_000, 330_000])
slices = st.builds(
    slice, st.sampled_from([None, 1, 5, -9]), st.sampled_from([None, 3, -1, 9000]),
    st.sampled_from([None, None, 2, -1]),
)  # fmt: skip


@dataclass
class Bound:
    """A name's value, and the flat array that stands for its holder."""

    array: np.ndarray
    holder: np.ndarray

    @classmethod
    def of(cls, array):
        holder = array.flatten()
        return cls(holder.reshape(array.shape), holder)


def numbers(count, seed):
    return random_bytes(count * 16, seed).view(np.int32).reshape(count, 4)


def words(count, seed):
    vocabulary = np.array(["", "a\0b", "Héllo", "x" * 90], dtype=object)
    return vocabulary[random_bytes(count, seed) % 4]


class Machine(RuleBasedStateMachine):
    def __init__(self, server, store, place):
        super().__init__()
        self.inside = server._store.pool.place(place)
        self.store, self.place = store, place
        self.model, self.held = {}, []

    @initialize(counts=st.lists(rows, max_size=4))
    def begin(self, counts):
        for name, count in zip("abcd", counts, strict=False):
            self.feed_numbers(name, count, count)

    def teardown(self):
        self.held.clear()
        for name in self.model:
            self.store.delete(name)
        until(lambda: self.store.stats(self.place).allocated_bytes == 0)

    def fits(self, action, nbytes):
        """Runs an action that needs at most `nbytes` more. It may fail only outside the promise."""
        stats = self.store.stats(self.place)
        try:
            action()
        except tensord.OutOfMemory:
            assert stats.pinned_bytes or stats.allocated_bytes + nbytes > 0.97 * CAPACITY - 2 * PAGE
            return False
        return True

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.model)))

    def feed(self, name, value, nbytes):
        if self.fits(lambda: self.store.feed(name, value, self.place), nbytes):
            self.model[name] = Bound.of(value)

    @rule(name=names, count=rows, seed=seeds)
    def feed_numbers(self, name, count, seed):
        self.feed(name, numbers(count, seed), count * 16)

    @rule(name=names, count=st.sampled_from([0, 1, 7, 300, 4096]), seed=seeds)
    def feed_strings(self, name, count, seed):
        self.feed(name, words(count, seed), count * 100 + 8)

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def hold(self, data):
        name = self.pick(data)
        expected = self.model[name].array[1:].copy()
        self.fits(lambda: self.held.append((self.store.fetch(name)[1:], expected)), 4 * MIB)

    @precondition(lambda self: self.held)
    @rule(position=seeds)
    def drop(self, position):
        self.held.pop(position % len(self.held))

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def delete(self, data):
        name = self.pick(data)
        self.store.delete(name)
        del self.model[name]

    @precondition(lambda self: self.model)
    @rule(data=st.data(), name=names, part=slices)
    def alias(self, data, name, part):
        source = self.pick(data)
        self.store[source][part].save(name)
        self.model[name] = Bound(self.model[source].array[part], self.model[source].holder)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), name=names)
    def save_copy(self, data, name):
        source = self.pick(data)
        value = self.model[source].array
        if self.fits(lambda: self.store[source].copy().save(name), value.size * 4 + 4 * MIB):
            self.model[name] = Bound.of(value)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), part=slices, seed=seeds)
    def write(self, data, part, seed):
        name = self.pick(data)
        bound = self.model[name]
        value = (words if bound.array.dtype == object else numbers)(len(bound.array[part]), seed)
        needed = 2 * bound.holder.size * 4 + 4 * MIB
        if self.fits(lambda: self.store[name].assign(part, value), needed):
            bound.array[part] = value

    @precondition(lambda self: self.model)
    @rule(data=st.data(), chosen=st.lists(seeds, min_size=1, max_size=5))
    def scatter_add(self, data, chosen):
        name = self.pick(data)
        bound = self.model[name]
        if bound.array.dtype == object or not len(bound.array):
            with pytest.raises((tensord.InvalidArgument, tensord.OutOfMemory)):
                self.store[name].scatter_add(chosen, 3)
            return
        chosen = [row % len(bound.array) for row in chosen]
        if self.fits(lambda: self.store[name].scatter_add(chosen, 3), bound.holder.nbytes + MIB):
            np.add.at(bound.array, chosen, 3)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), count=rows)
    def resize(self, data, count):
        name = self.pick(data)
        old, holder, handle = self.model[name].array, self.model[name].holder, self.store[name]
        is_text = old.dtype == object
        shape = (count % 5000,) if is_text else (count, 4)
        if shape == old.shape:
            return
        if not old.flags.c_contiguous:
            with pytest.raises(tensord.InvalidArgument, match="strided"):
                handle.resize(shape)
            return
        start, size = handle.offset // (8 if is_text else 4), int(np.prod(shape))
        if not self.fits(lambda: handle.resize(shape), size * 4 + MIB):
            return
        if start + size > len(holder):
            start, holder = 0, np.full(size, "" if is_text else 0, old.dtype)
            holder[: old.size] = old.reshape(-1)
        self.model[name] = Bound(holder[start : start + size].reshape(shape), holder)

    @rule()
    def release(self):
        before = self.store.stats(self.place)
        released = self.store.release(self.place).released_bytes
        assert released >= before.releasable_bytes
        assert self.store.stats(self.place).reserved_bytes == before.reserved_bytes - released

    @rule(budget=st.sampled_from([None, None, MIB]))
    def compact(self, budget):
        before = self.store.stats(self.place)
        result = self.store.compact(self.place, max_bytes=budget)
        after = self.store.stats(self.place)
        if budget is not None:
            assert result.moved_bytes <= budget
        elif not before.pinned_bytes:
            assert after.reserved_bytes <= 1.03 * after.allocated_bytes + 2 * PAGE

    @invariant()
    def the_store_equals_the_model(self):
        infos = {info.name: info for info in self.store.list()}
        assert list(infos) == sorted(self.model)
        for name, bound in self.model.items():
            self.fits(lambda n=name, b=bound: assert_same(self.store.fetch(n), b.array), 4 * MIB)
        for a, b in itertools.combinations(infos, 2):
            shared = infos[a].holder_id == infos[b].holder_id
            assert shared == (self.model[a].holder is self.model[b].holder)

    @invariant()
    def fetched_values_never_change(self):
        for array, expected in self.held:
            assert_same(array, expected)

    @invariant()
    def the_books_are_right(self):
        """Every block is kept by names or by pins, and is counted as such."""
        pins = self.store.pins(self.place)
        names_on = Counter(info.holder_id for info in self.store.list())
        self.inside.allocator.check()
        blocks = self.inside.allocator.blocks()
        assert {b.holder.id: b.holder.refs for b in blocks if b.holder} == names_on
        assert all(block.holder or block.pins for block in blocks)
        assert sum(block.pins for block in blocks) == len(pins) <= len(self.held)


def run_machine(server, transport, place="cpu", examples=30):
    """Drives one place of the server, whose capacity must be CAPACITY."""
    server._store.pool.place(place).room_wait_s = 0
    with tensord.connect(server.address, transport=transport) as store:
        run_state_machine_as_test(
            lambda: Machine(server, store, place),
            settings=settings(max_examples=examples, stateful_step_count=40),
        )
