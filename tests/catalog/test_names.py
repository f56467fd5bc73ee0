"""Random changes to names, beside a dict. The leaves are tiny, so that every seam is met."""

import itertools
import random

import numpy as np
import pytest

import tensord
from tensord_server import Server
from tensord_server.catalog import leaves, table
from tensord_server.catalog.names import prefixes
from tensord_server.sets import reads as set_reads

# "." sorts just before "/", and "0" just after it.
SEGMENTS = ["a", "a.", "a0", "é"]
KEYS = ["/".join(p) for depth in (1, 2) for p in itertools.product(SEGMENTS, repeat=depth)]
PREFIXES = [*SEGMENTS, "a/a", "a/a0"]
NAMES = sorted({*KEYS, *(f"{prefix}/{key}" for prefix in PREFIXES for key in KEYS)})


class Model:
    """Each step returns the names that it has changed, or None if it has done nothing."""

    def __init__(self, store, catalog, seed):
        self.store, self.catalog, self.rng = store, catalog, random.Random(seed)
        self.cells = {}  # Aliases have the same array.
        self.mortal = set()
        self.numbers = itertools.count(1)

    def under(self, prefix):
        return [name for name in self.cells if name.startswith(f"{prefix}/")]

    def bind(self, name, cell, mortal=False):
        self.cells[name] = cell
        (self.mortal.add if mortal else self.mortal.discard)(name)

    def drop(self, names):
        for name in names:
            del self.cells[name]
            self.mortal.discard(name)
        return names

    def new(self):
        return np.array([next(self.numbers)])

    def existing(self):
        return self.rng.choice(sorted(self.cells))

    def feed(self):
        name, ttl = self.rng.choice(NAMES), self.rng.choice([None, 1000])
        ttl = None if self.is_member(name) else ttl
        self.bind(name, self.new(), ttl)
        self.store.feed(name, self.cells[name], ttl=ttl)
        return [name]

    def is_member(self, name):
        """Says whether a ttl for this name would be its set's."""
        return name in self.cells and self.catalog.set_over(name.rpartition("/")[0]) is not None

    def publish(self):
        prefix, replace = self.rng.choice(PREFIXES), self.rng.random() < 0.5
        ttl, values = self.rng.choice([None, 1000]), [self.new() for _ in range(20)]
        keys = self.rng.sample(KEYS, self.rng.choice([1, 2, 3, 8, len(KEYS)]))
        members = {key: self.rng.choice(values) for key in keys}
        if not replace and any(self.is_member(f"{prefix}/{key}") for key in keys):
            ttl = None
        self.store.publish(prefix, members, replace=replace, ttl=ttl)
        gone = self.drop(self.under(prefix)) if replace else []
        for key, cell in members.items():
            self.bind(f"{prefix}/{key}", cell, ttl)
        return [*gone, *(f"{prefix}/{key}" for key in keys)]

    def delete(self):
        self.store.delete(name := self.existing())
        return self.drop([name])

    def delete_all(self):
        prefix = self.rng.choice([*prefixes(self.existing())])
        self.store.delete_all(prefix)
        return self.drop([*self.under(prefix), *({prefix} & self.cells.keys())])

    def write(self):
        name = self.existing()
        cell = self.cells[name]
        cell[:] = next(self.numbers)
        self.store[name].fill(int(cell[0]))
        return [alias for alias, other in self.cells.items() if other is cell]

    def alias(self):
        source, name = self.existing(), self.rng.choice(NAMES)
        self.store[source][:].save(name)
        self.bind(name, self.cells[source])
        return [name]

    def rename(self):
        old, new = self.existing(), self.rng.choice(NAMES)
        if old == new or (self.catalog.get(old).expires and self.is_member(new)):
            return []
        self.store[old].rename(new, replace=True)
        self.bind(new, self.cells[old], self.catalog.get(new).expires)
        return [new, *self.drop([old])]

    def expire(self):
        sets = [f"{p}/" for p, record in self.catalog.contents().sets.items() if record.expires]
        self.catalog.expire(1e18)
        members = {name for name in self.cells if name.startswith(tuple(sets))}
        return [*sets, *self.drop(sorted(self.mortal | members))]


@pytest.mark.parametrize("seed", range(4))
def test_names_values_and_revisions_follow_a_model(monkeypatch, seed):
    for module in (leaves, table):
        monkeypatch.setattr(module, "LEAF_NAMES", 4)
    monkeypatch.setattr(set_reads, "SLICE_LEAVES", 2)
    watched = sorted({above for name in NAMES for above in prefixes(name.rpartition("/")[0])})
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        catalog = server._store.catalog
        model, revisions = Model(store, catalog, seed), dict.fromkeys(watched, 0)
        steps = [
            "feed",
            "publish",
            "feed",
            "publish",
            "publish",
            "delete",
            "delete_all",
            "write",
            "write",
            "alias",
            "alias",
            "rename",
            "expire",
        ]
        for _ in range(200):
            step = model.rng.choice(steps) if model.cells else "publish"
            before = catalog.revision
            changed = getattr(model, step)()
            assert [info.name for info in store.list()] == sorted(model.cells), step
            assert store.stats().blocks == len({id(cell) for cell in model.cells.values()})
            for prefix in watched:
                if any(name.startswith(f"{prefix}/") for name in changed):
                    revisions[prefix] = catalog.revision if model.under(prefix) else 0
                    if step == "expire" and revisions[prefix]:  # Each set goes at its own.
                        revisions[prefix] = max(before + 1, catalog.set_revision(prefix))
                assert catalog.set_revision(prefix) == revisions[prefix], (step, prefix)
            if names := model.under(prefix := model.rng.choice(PREFIXES)):
                expected = {name[len(prefix) + 1 :]: model.cells[name] for name in names}
                assert store.fetch_all(prefix) == expected


@pytest.fixture
def server():
    with Server({"cpu": "16MiB"}) as embedded:
        yield embedded


def test_a_merge_that_overflows_a_leaf_leaves_other_prefixes_at_their_revisions(server):
    with tensord.connect(server.address) as store:
        revision = store.publish("p", {f"a/{number}": 1 for number in range(leaves.LEAF_NAMES)})
        store.publish("p", {"b": 1}, replace=False)
        assert store.fetch_all("p/a").revision == revision


def test_small_merges_and_expiries_keep_the_leaves_few(server):
    with tensord.connect(server.address) as store:
        store.publish("p", {})
        for number in reversed(range(640)):
            ttl = 1000 if number % 32 else None
            store.publish("p", {f"{number:03}": 1}, replace=False, ttl=ttl)
        assert len(server._store.catalog.under("p").leaves) <= 20
        server._store.catalog.expire(1e18)
        assert len(server._store.catalog.under("p").leaves) == 1


def test_a_set_is_gone_when_an_empty_publish_takes_its_last_name(server):
    with tensord.connect(server.address) as store:
        store.publish("x", {"q/k": 1}, attrs={"a": "1"})
        store.publish("x/q", {})
        assert store.fetch_all("x").attrs == {}


def test_a_commit_of_a_set_visits_none_of_its_names(monkeypatch):
    """Under the lock only the leaves at its two ends may be opened, however large the set is."""
    with Server({"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        lock, names, opened = server._store.catalog.lock, leaves.Leaf.names, []
        members = {f"{number}/w": np.zeros(1) for number in range(100 * leaves.LEAF_NAMES)}
        store.feed("o", 1), store.feed("q", 1), store.publish("p", members)
        monkeypatch.setattr(
            leaves.Leaf, "names", lambda leaf: opened.append(lock._is_owned()) or names(leaf)
        )

        def expire():
            store.publish("p", members, ttl=1000)
            store.feed("p/kept", 1)
            server._store.catalog.expire(1e18)
            assert store.stats().blocks == 2

        for work in (
            lambda: store.publish("p", members, if_revision=store.wait("p")),
            lambda: store.publish("p", members, replace=False),
            lambda: store.fetch_all("p"),
            lambda: store.delete_all("p"),
            expire,
        ):
            opened.clear()
            work()
            assert sum(opened) < 50
