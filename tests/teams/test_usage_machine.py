"""`usage` equals a model's count, and no quota is passed, whatever two teams and a cache do."""

import contextlib
from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensord
from harness import KIB, MIB, python, until
from tensord_server import Server

QUOTAS = {"a": 5 * MIB, "a/in": MIB, "b": 4 * MIB, "cache": 3 * MIB}
LOOSE = [f"{space}/{key}" for space in (*QUOTAS, "free") for key in ("x", "x.y", "x/z")]
SETS = ["a/set", "a/in/set", "b/set", "cache/s", "cache/t"]
sizes = st.sampled_from([0, 10, 1000, 70 * KIB + 1, 600 * KIB, 900 * KIB, 1500 * KIB])
VICTIM = """
    store = tensord.connect(sys.argv[1])
    held = store.fetch(sys.argv[2])
    draft = store.draft("free/dying").begin()
    draft.put("k", np.ones(100_000, np.uint8))
    print(flush=True)
    sys.stdin.read()
"""


def covers(prefix, name):
    return not prefix or f"{name}/".startswith(f"{prefix}/")


def space_of(name):
    return max((prefix for prefix in QUOTAS if covers(prefix, name)), key=len, default="")


@dataclass(eq=False)
class Holder:
    nbytes: int
    maker: str


class Teams(RuleBasedStateMachine):
    spilled_bytes = evictions = refusals = 0

    def __init__(self, folder):
        super().__init__()
        self.server = Server({"cpu": "8MiB", "disk": "64MiB"}, data_dir=folder)
        self.store = tensord.connect(self.server.address)
        for prefix, quota in QUOTAS.items():
            self.store.set_space(prefix, quota=quota, evict=prefix == "cache")
        self.names, self.history, self.pins, self.drafted = {}, {}, [], {}
        self.draft, self.last_names = None, {}
        for name in LOOSE:
            self.feed(name, 900 * KIB if covers("cache", name) else 300 * KIB)

    def teardown(self):
        Teams.spilled_bytes += self.store.stats().spilled_bytes
        Teams.evictions += sum(space.evictions for space in self.store.spaces())
        Teams.refusals += sum(space.refusals for space in self.store.spaces())
        self.store.close()
        self.server.stop()

    def older(self):
        return {name: holder for old in self.history.values() for name, holder in old.items()}

    def charged(self, prefix):
        groups = self.names, self.older(), self.drafted
        alive = {h for group in groups for h in group.values()} | {h for _, h, _ in self.pins}
        return sum(holder.nbytes for holder in alive if covers(prefix, holder.maker))

    def bind(self, name, holder):
        self.names[name] = holder
        if covers(space_of(holder.maker), name):
            holder.maker = name

    def move_charges(self):
        """A holder that loses a name, and has none with its payer, goes where there is room."""
        for holder in {h for name, h in self.last_names.items() if self.names.get(name) is not h}:
            names = sorted(name for name, one in self.names.items() if one is holder)
            if space_of(holder.maker) not in map(space_of, names):
                for name in [*filter(space_of, names)] or names:
                    more = [p for p in QUOTAS if covers(p, name) and not covers(p, holder.maker)]
                    if all(self.charged(p) + holder.nbytes <= QUOTAS[p] for p in more):
                        holder.maker = name
                        break
        self.last_names = dict(self.names)

    def attempt(self, name, nbytes, call, payer=""):
        """Says whether the call went through, which outside the cache the model knows already."""
        spaces = [p for p in QUOTAS if covers(p, name) and not covers(p, payer)]
        fits = all(self.charged(p) + nbytes <= QUOTAS[p] for p in spaces) or not nbytes
        try:
            call()
        except tensord.OutOfMemory as error:
            assert not fits
            assert any(f"the space {p!r}" in str(error) for p in spaces)  # noqa: PT017
            return False
        finally:
            self.note_evictions(name)
        assert fits or spaces == ["cache"]
        return True

    def note_evictions(self, spared=""):
        present = {info.name for info in self.store.list("cache")}
        gone = {name for name in self.names if covers("cache", name)} - present
        for prefix in SETS:
            members = {name for name in self.names if covers(prefix, name)}
            assert members <= gone or not members & gone or prefix == spared
        self.names = {name: h for name, h in self.names.items() if name not in gone}

    @rule(name=st.sampled_from(LOOSE), nbytes=sizes)
    def feed(self, name, nbytes):
        if self.attempt(name, nbytes, lambda: self.store.feed(name, np.ones(nbytes, np.uint8))):
            self.names[name] = Holder(nbytes, name)

    def replace(self, prefix, members):
        old = {name: h for name, h in self.names.items() if covers(prefix, name)}
        self.names = {n: h for n, h in self.names.items() if n not in old} | members
        if prefix == "a/set" and old:
            self.history[prefix] = old

    @rule(prefix=st.sampled_from(SETS), first=sizes, second=sizes)
    def publish(self, prefix, first, second):
        tied, other = np.ones(first + 1, np.uint8), np.ones(second, np.uint8)
        keep = 2 if prefix == "a/set" else None
        value = {"p": tied, "q": tied, "r": other}
        if self.attempt(
            prefix, first + 1 + second, lambda: self.store.publish(prefix, value, keep=keep)
        ):
            shared = Holder(first + 1, prefix)
            holders = {"p": shared, "q": shared, "r": Holder(second, prefix)}
            self.replace(prefix, {f"{prefix}/{key}": holder for key, holder in holders.items()})

    @rule(nbytes=sizes)
    def put_in_a_draft(self, nbytes):
        self.draft = self.draft or self.store.draft("b/set").begin()
        key = f"k{len(self.drafted)}"

        def put():
            self.draft.put_all([(key, np.ones(nbytes + 64 * KIB, np.uint8))])

        if self.attempt("b/set", nbytes + 64 * KIB, put):
            self.drafted[f"b/set/{key}"] = Holder(nbytes + 64 * KIB, "b/set")
        else:
            self.draft, self.drafted = None, {}

    @precondition(lambda self: self.draft)
    @rule(commits=st.booleans())
    def end_the_draft(self, commits):
        if commits:
            self.draft.finish()
            self.replace("b/set", self.drafted)
        else:
            self.draft.abort()
        self.draft, self.drafted = None, {}

    def choose(self, data, wanted=lambda name, holder: True):
        names = sorted(name for name, holder in self.names.items() if wanted(name, holder))
        return data.draw(st.sampled_from(names)) if names else None

    @rule(data=st.data(), name=st.sampled_from(LOOSE))
    def alias_a_slice(self, data, name):
        if source := self.choose(data):
            view, holder = self.store[source][:3], self.names[source]
            nbytes = holder.nbytes * covers(space_of(holder.maker), name)
            if self.attempt(name, nbytes, lambda: view.save(name), holder.maker):
                self.bind(name, holder)

    @rule(data=st.data(), name=st.sampled_from(LOOSE))
    def rename(self, data, name):
        if source := self.choose(data, lambda name, _: name in LOOSE):
            rename, holder = self.store[source].rename, self.names[source]
            if self.attempt(name, holder.nbytes, lambda: rename(name, replace=True), holder.maker):
                self.names.pop(source, None)
                self.bind(name, holder)

    @rule(data=st.data())
    def delete(self, data):
        if name := self.choose(data, lambda name, _: name in LOOSE):
            self.store.delete(name)
            del self.names[name]

    @rule(prefix=st.sampled_from(SETS))
    def delete_a_set(self, prefix):
        with contextlib.suppress(tensord.NotFound):
            self.store.delete_all(prefix)
        self.replace(prefix, {})
        self.history.pop(prefix, None)

    def is_large(self, name, holder):
        return 64 * KIB <= self.store[name].nbytes <= MIB

    @precondition(lambda self: len(self.pins) < 2)
    @rule(data=st.data())
    def pin(self, data):
        if name := self.choose(data, self.is_large):
            self.pins.append((name, self.names[name], self.store[name].fetch()))

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        assert self.pins.pop(0)[2].all()

    @rule(data=st.data())
    def kill_a_client(self, data):
        if name := self.choose(data, self.is_large):
            victim = python(VICTIM, self.server.address, name)
            victim.stdout.readline()
            self.note_evictions()
            assert self.store.usage("free").draft_bytes == 100_000
            victim.kill()
            victim.communicate()
            until(lambda: not self.store.usage("free").draft_bytes)
            until(lambda: len(self.store.pins()) <= len(self.pins) + len(self.history))

    def expected(self, prefix):
        def total(pairs):
            return sum(h.nbytes for h in {h for name, h in pairs if covers(prefix, name)})

        named, retained = set(self.names.values()), set(self.older().values())
        return (
            sum(covers(prefix, name) for name in self.names),
            total(self.names.items()),
            total((name, h) for name, h in self.older().items() if h not in named),
            total(self.drafted.items()),
            total((name, h) for name, h, _ in self.pins if h not in named and h not in retained),
        )

    @invariant()
    def the_counts_agree(self):
        self.move_charges()
        self.note_evictions()  # A full place evicts too.
        for prefix in ("", "a", "a/x", "a/in", "b", "cache"):
            found = self.store.usage(prefix)
            for one in (found, *found.children.values()):
                assert one[1:6] == self.expected(one.prefix), one.prefix
            depth = prefix.count("/") + 1 + bool(prefix)
            below = (name for name in self.names if covers(prefix, name) and name != prefix)
            assert {"/".join(name.split("/")[:depth]) for name in below} <= found.children.keys()
        for space in self.store.spaces():
            assert space.charged_bytes == self.charged(space.prefix) <= space.quota


def test_usage_and_quotas_follow_a_model(tmp_path_factory):
    run_state_machine_as_test(
        lambda: Teams(tmp_path_factory.mktemp("data")),
        settings=settings(max_examples=10, stateful_step_count=60),
    )
    assert min(Teams.spilled_bytes, Teams.evictions, Teams.refusals) > 0
