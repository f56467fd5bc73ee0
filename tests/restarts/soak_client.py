"""One client of the restart soak. It alone changes its names, so its model of them is exact.

When a server dies under a change, the store must equal the model before it or the model after it.
It ends when its stdin closes, and prints how many calls it made and how many were left in doubt.
"""

import copy
import random
import select
import sys
from contextlib import suppress

import numpy as np

import tensord
from harness import KIB, MIB, random_bytes

SIZES = (0, 100, 100, KIB, KIB, 20 * KIB, 70 * KIB, 70 * KIB, 300 * KIB)
LARGE_SIZES = (MIB + 17, 3 * MIB + 64)
NAMES, KEEP = 24, 3
ROW_BYTES, MAX_ROWS = 16 * KIB, 200


class Model:
    """Aliases share a cell: a list of an array, which is never changed, and its last write."""

    def __init__(self):
        self.names = {}  # To (cell, step, revision). A revision that is not known yet is None.
        self.versions = []  # Of the set, newest first: (revision, attrs, members).
        self.table = None  # Its revision, and a number for each row and that row's string.

    def copy(self):
        other, cells = copy.copy(self), {}
        other.names = {
            name: (cells.setdefault(id(cell), list(cell)), *rest)
            for name, (cell, *rest) in self.names.items()
        }
        return other

    def value(self, name):
        cell, step, _ = self.names[name]
        return cell[0][::step]


class Client:
    def __init__(self, store, prefix, seed):
        self.store, self.prefix, self.rng = store, prefix, random.Random(seed)
        self.model, self.held, self.doubts, self.revision = Model(), {}, 0, 0
        self.pool = random_bytes(4 * MIB, seed)

    def array(self):
        rng = self.rng
        nbytes = rng.choice(LARGE_SIZES if rng.random() < 0.12 else SIZES)
        return self.pool[(start := rng.randrange(MIB // 2)) : start + nbytes]

    def step(self):
        rng, model = self.rng, self.model
        name, other = (f"{self.prefix}/t/{rng.randrange(NAMES)}" for _ in range(2))
        kind = rng.randrange(22) if name in model.names else 0
        if kind >= 20:
            after = model.copy()
            self.change(self.plan_rows(after), after)
            if self.model.table and rng.random() < 0.2:
                rows = self.columns(self.model.table[1])[name := f"{self.prefix}/table/rows"]
                self.held[rng.randrange(3)] = self.store.fetch(name), rows
        elif kind < 12:
            after = model.copy()
            self.change(self.plan(kind, name, other, after), after)
        elif kind < 18:
            self.held[rng.randrange(3)] = self.store.fetch(name), model.value(name)
            assert all(np.array_equal(*pair) for pair in self.held.values()), "an array is wrong"
        elif kind == 18:
            assert self.store[name].revision == self.revision_of(model, name)
        elif model.versions:
            assert self.has_version(rng.choice(model.versions))

    def plan(self, kind, name, other, after):
        """Makes a change in the model, and returns the call that makes it in the store."""
        store, rng, names, prefix = self.store, self.rng, after.names, f"{self.prefix}/set"
        if kind < 3:
            words = np.array([f"wörd {rng.random()}" for _ in range(rng.randrange(1, 9))], object)
            value = words if rng.random() < 0.1 else self.array()
            names[name] = [value, 0], 1, None
            return lambda: store.feed(name, value, ttl=rng.choice([None, 1e6])).revision
        cell, step, _ = names[name]
        if kind == 3:
            del names[name]
            return lambda: store.delete(name)
        if kind == 4 and other not in names:
            names[other] = *names.pop(name)[:2], None
            return lambda: store[name].rename(other).revision
        if kind <= 5 and step < 8:
            names[other] = cell, step * 2, None
            return lambda: store[name][::2].save(other).revision
        if kind <= 9 and len(cell[0]):
            cell[:] = cell[0].copy(), None
            view, number = cell[0][::step], rng.randrange(1, 100)
            rows = [rng.randrange(len(view)) for _ in range(50)]
            if view.dtype == object:
                view[rows[0]] = "x" * number
                return lambda: store[name].assign(rows[0], "x" * number).revision
            if kind == 9:
                np.add.at(view, rows, np.uint8(number))
                return lambda: store[name].scatter_add(rows, number).revision
            view[rows[0] :] = value = self.pool[number : number + len(view) - rows[0]]
            return lambda: store[name].assign(np.s_[rows[0] :], value).revision
        if kind == 11 and len(after.versions) > 1:
            revision, *rest = rng.choice(after.versions[1:])
            after.versions = [(None, *rest), *after.versions][:KEEP]
            return lambda: store.rollback(prefix, revision)
        attrs, members = {"step": str(rng.random())}, {"a": self.array(), "b": self.pool[:9]}
        after.versions = [(None, attrs, members), *after.versions][:KEEP]
        return lambda: store.publish(prefix, members, attrs=attrs, keep=KEEP)

    def plan_rows(self, after):
        """As `plan`, for an append to the table or for a new start of it."""
        store, rng = self.store, self.rng
        numbers = [rng.randrange(MIB) for _ in range(rng.randrange(1, 20))]
        if after.table is None or len(after.table[1]) > MAX_ROWS:
            after.table = None, numbers
            return lambda: store.feed_many(self.columns(numbers))
        after.table = None, after.table[1] + numbers

        def append():
            firsts = store.append(self.columns(numbers))
            assert set(firsts.values()) == {len(after.table[1]) - len(numbers)}
            return self.table_revisions()[0]

        return append

    def columns(self, numbers):
        return {
            f"{self.prefix}/table/rows": np.stack([self.pool[n : n + ROW_BYTES] for n in numbers]),
            f"{self.prefix}/table/text": np.array([f"röw {n}" for n in numbers], object),
        }

    def table_revisions(self):
        return [info.revision for info in self.store.list(f"{self.prefix}/table")]

    def has_table(self, table):
        if table is None:
            return not self.table_revisions()
        columns = self.columns(table[1])
        return self.table_revisions() == [table[0]] * 2 and all(
            map(np.array_equal, self.store.fetch_many(columns, copy=True), columns.values())
        )

    def change(self, call, after):
        try:
            self.accept(after, call())
        except tensord.OutOfMemory:
            assert self.matches(self.model), "a refused change has left a trace"
        except (tensord.Unavailable, tensord.Conflict):  # The second is for a draft that has ended.
            self.doubts += 1
            if not self.matches(self.model):
                revisions = [info.revision for info in self.store.list(f"{self.prefix}/t")]
                if after.versions and after.versions[0][0] is None:
                    revisions = [self.store.history(f"{self.prefix}/set")[0].revision]
                if after.table and after.table[0] is None:
                    revisions = self.table_revisions()
                is_delete = len(after.names) < len(self.model.names)
                self.accept(after, None if is_delete else max(revisions))
                assert self.matches(after), "a change is lost, or half made"

    def accept(self, model, revision):
        """The revision goes wherever the model lacks one."""
        self.model = model
        if revision is not None:
            assert revision > self.revision, "the revision has fallen"
            self.revision = revision
        for name, (cell, step, bound) in model.names.items():
            cell[1] = revision if cell[1] is None else cell[1]
            model.names[name] = cell, step, bound or revision
        model.versions = [(at or revision, *rest) for at, *rest in model.versions]
        if model.table:
            model.table = model.table[0] or revision, model.table[1]

    def revision_of(self, model, name):
        cell, _, bound = model.names[name]
        return max(bound, cell[1])

    def has_version(self, version):
        revision, attrs, members = version
        found = self.store.fetch_all(f"{self.prefix}/set", revision=revision, copy=True)
        same = all(np.array_equal(found[key], value) for key, value in members.items())
        return same and (found.attrs, found.keys()) == (attrs, members.keys())

    def matches(self, model):
        store, history = self.store, []
        with suppress(tensord.NotFound):
            history = [one.revision for one in store.history(f"{self.prefix}/set")]
        revisions = {info.name: info.revision for info in store.list(f"{self.prefix}/t")}
        return (
            revisions == {name: self.revision_of(model, name) for name in model.names}
            and history == [version[0] for version in model.versions]
            and all(np.array_equal(store.fetch(n, copy=True), model.value(n)) for n in model.names)
            and all(map(self.has_version, model.versions))
            and self.has_table(model.table)
        )


def main(address, transport, seed):
    with tensord.connect(address, transport=transport) as store:
        client, calls = Client(store, f"client{seed}", int(seed)), 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            client.step()
            calls += 1
            if calls % 100 == 0:
                print(flush=True)
            if calls % 500 == 0:
                assert client.matches(client.model), "the store differs from the model"
        assert client.matches(client.model), "the store differs from the model"
        print(calls, client.doubts)
