"""A seeded state machine over a cluster of three, against a plain model.

The second server has only snapshots, and so goes back to its last after a kill. The others have
memory folders, and lose nothing. After each step, every running server reads every set: whole, or
for the set whose writers may be anywhere, in parts.
"""

import copy
import random
import signal
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest

import tensord
from clusters import assert_set, free_port, publish_from, selected, stepped, succeeds
from harness import KIB, assert_same, until

SIZE = 128 * KIB  # Of each new version.
SHARED, TIGHT, LOCAL, CACHED = "shared", "tight", "local", "cache/set"
SPREAD = "spread"
SELECTIONS = [
    {"w": np.s_[:, 64:192]},
    {"w": np.s_[100:], "frozen": ...},
    {"frozen": np.s_[3:9, 1:]},
]
TIGHT_ROOM = 2  # The versions of TIGHT that the second server has a quota for.


@dataclass(frozen=True)
class Version:
    revision: int
    members: dict
    keep: int
    birth: int = 0  # For a cluster set, the revision of its first version.


@dataclass
class Stored:
    """Where a version of SPREAD is sure to be. Its rollbacks have the same, if it has shards."""

    writers: set | None  # Those servers have all of it between them.
    replicas: int
    among: set  # The servers that ran when it was published.
    lost_by: set = field(default_factory=set)
    is_saved: bool = False  # The second server's snapshot has what that server had of it.

    def is_readable(self, running):
        missing = (self.among - running) | self.lost_by
        return len(missing) < self.replicas or (self.writers and not self.writers & missing)


@dataclass(eq=False)
class Host:
    arguments: list
    listen: str
    has_memory: bool
    member: object = None
    sets: dict = field(default_factory=dict)  # By prefix, its versions, newest first.
    saved: dict = field(default_factory=dict)

    @property
    def store(self):
        return self.member.store

    def push(self, prefix, version, room=1024, kept_from=0):
        older = [one for one in self.sets.get(prefix, []) if one.revision >= kept_from]
        self.sets[prefix] = [version, *older][: min(version.keep, room)]


class Machine:
    def __init__(self, cluster, folder, seed):
        self.cluster, self.rng, self.count = cluster, random.Random(seed), 0
        self.newest = {}  # What etcd names, by prefix.
        self.retained, self.kept_from = {}, {}  # The same for a set's history, and its lower end.
        self.stored, self.opened = {}, []  # Of SPREAD: by revision; and its open versions.
        self.hosts = [
            Host(["--memory-dir", f"{folder}/memory"], f"127.0.0.1:{free_port()}", True),
            Host(["--data-dir", f"{folder}/data"], f"127.0.0.1:{free_port()}", False),
            Host(["--memory-dir", f"{folder}/more"], f"127.0.0.1:{free_port()}", True),
        ]
        for host in self.hosts:
            self.start(host)
            host.store.set_space("cache", quota=4 * SIZE, evict=True)
        self.hosts[1].store.set_space(TIGHT, quota=TIGHT_ROOM * SIZE + SIZE // 2)
        self.snapshot(self.hosts[1])

    def running(self):
        return [host for host in self.hosts if host.member]

    def values(self):
        self.count += 1
        return {"rows": np.full((SIZE // 16, 2), self.count), "empty": np.zeros(0)}

    def write(self, store, prefix, members, **options):
        """Publishes in one call, or from two ranks."""
        if self.rng.random() < 0.5:
            return store.publish(prefix, members, **options)
        rows, terms = members["rows"], {"tag": str(self.count), "writers": 2, **options}
        for rank in self.rng.sample([0, 1], 2):
            with store.draft(prefix, rank=rank, wait=False, **terms) as draft:
                draft.put("rows", rows[:, rank : rank + 1], offset=(0, rank), shape=rows.shape)
                draft.put("empty", members["empty"])
        return draft.revision

    def publish_shared(self, host):
        prefix = self.rng.choice([SHARED, TIGHT]) if host.has_memory else SHARED
        last, keep = self.newest.get(prefix), self.rng.choice([None, None, 1, 3, 3])
        members, replicas = self.values(), self.rng.randint(1, len(self.running()))
        revision = self.write(host.store, prefix, members, keep=keep, replicas=replicas)
        self.name_newest(
            host, prefix, Version(revision, members, keep or (last.keep if last else 1))
        )

    def name_newest(self, host, prefix, version):
        birth = self.newest[prefix].birth if prefix in self.newest else version.revision
        self.newest[prefix] = version = replace(version, birth=birth)
        history = [version, *self.retained.get(prefix, ())]
        self.retained[prefix] = history[: version.keep]
        if len(history) == 1 or len(history) > version.keep:
            self.kept_from[prefix] = self.retained[prefix][-1].revision
        if host is not None:
            host.push(prefix, version, kept_from=self.kept_from[prefix])

    def publish_spread(self, _):
        running, last = self.running(), self.newest.get(SPREAD)
        writers = self.rng.choices(running, k=self.rng.randint(2, 3))
        replicas, keep = self.rng.randint(1, len(running)), self.rng.choice([None, None, 1, 3])
        self.count += 1
        frozen = np.arange(64 * KIB, dtype="u2").reshape(256, 256)
        members = stepped(last.members, seed=self.count) if last else {"w": frozen.repeat(2, 0)}
        members["frozen"], axis = frozen, int(self.rng.random() < 0.2)
        revision = publish_from(writers, members, SPREAD, axis, replicas=replicas, keep=keep)
        self.stored[revision] = Stored(set(writers), replicas, set(running))
        self.name_newest(
            None, SPREAD, Version(revision, members, keep or (last.keep if last else 1))
        )

    def roll_spread_back(self, host):
        running = set(self.running())
        if old := self.rng.choice(self.retained.get(SPREAD, [None])):
            stored, newest = self.stored[old.revision], self.newest[SPREAD]
            (listed,) = (x for x in host.store.cluster().sets if x.prefix == SPREAD)
            if stored.is_readable(running) and listed.replicas <= len(running):
                revision = succeeds(lambda: host.store.rollback(SPREAD, old.revision))
                if not stored.writers or len(stored.writers) == 1:  # A holder publishes it again.
                    stored = Stored(None, listed.replicas, running)
                self.stored[revision] = stored
                self.name_newest(None, SPREAD, Version(revision, old.members, newest.keep))

    def open_or_close(self, host):
        if self.opened:
            self.opened.pop()[0].close()
        elif (newest := self.newest.get(SPREAD)) and self.is_sure(newest):
            self.opened.append((succeeds(lambda: host.store.open(SPREAD)), newest))

    def assemble_or_drop(self, host):
        if (newest := self.newest.get(SPREAD)) and self.is_sure(newest):
            assert_set(succeeds(lambda: host.store.fetch_all(SPREAD, copy=True)), newest.members)
            if self.rng.random() < 0.5:
                with suppress(tensord.Conflict):
                    host.store.drop_replica(SPREAD)
                    for version in self.retained[SPREAD]:
                        self.stored[version.revision].lost_by.add(host)
                    while self.opened:
                        self.opened.pop()[0].close()

    def is_sure(self, version):
        return self.stored[version.revision].is_readable(set(self.running()))

    def compare_spread(self, host):
        store, retained = host.store, self.retained.get(SPREAD, [])
        if not retained:
            with pytest.raises(tensord.NotFound):
                store.fetch_all(SPREAD, select=["w"])
            return
        old = self.rng.choice(retained)
        for version, revision in ((retained[0], None), (old, old.revision)):
            mine = self.rng.choice(SELECTIONS)
            read = partial(store.fetch_all, SPREAD, revision=revision, select=mine, copy=True)
            with suppress(*[] if self.is_sure(version) else [tensord.Unavailable]):
                found = succeeds(read) if self.is_sure(version) else read()
                assert found.revision == version.revision
                assert_set(found, selected(version.members, mine))
        if self.is_sure(retained[0]):
            sure = {one.revision for one in retained if self.is_sure(one)}
            until(lambda: sure <= {one.revision for one in succeeds(lambda: store.history(SPREAD))})
            assert {one.revision for one in store.history(SPREAD)} <= {x.revision for x in retained}

    def publish_local(self, host):
        prefix, keep = self.rng.choice([LOCAL, CACHED]), self.rng.choice([None, 1, 2, 3])
        older, members = host.sets.get(prefix), self.values()
        try:
            revision = self.write(host.store, prefix, members, keep=keep)
        except tensord.OutOfMemory:
            assert prefix == CACHED
        else:
            host.push(prefix, Version(revision, members, keep or (older[0].keep if older else 1)))

    def merge(self, host):
        if last := host.sets.get(LOCAL, [None])[0]:
            more = {"more": np.full(2, self.count)}
            revision = host.store.publish(LOCAL, more, replace=False)
            host.push(LOCAL, Version(revision, last.members | more, last.keep))

    def amend(self, host):
        if versions := host.sets.get(LOCAL):
            rows, tensor = versions[0].members["rows"].copy(), host.store[f"{LOCAL}/rows"]
            if self.rng.random() < 0.5:
                tensor[0] = rows[0] = -self.count
            else:
                tensor.append(rows[:3])
                rows = np.concatenate([rows, rows[:3]])
            members, revision = versions[0].members | {"rows": rows}, host.store.wait(LOCAL)
            versions[0] = replace(versions[0], revision=revision, members=members)

    def fail_a_draft(self, host):
        self.count += 1
        terms = {"tag": str(self.count), "writers": 2, "timeout": 2}
        prefix = self.rng.choice([LOCAL, SHARED])
        terms["replicas"] = 1 if prefix == SHARED else None
        draft = host.store.draft(prefix, rank=0, **terms)
        draft.put_all(self.values())
        draft.abort()
        with pytest.raises(tensord.Conflict, match="rank 0"):
            host.store.draft(prefix, rank=1, **terms).finish()

    def rollback(self, host):
        prefix = self.rng.choice([LOCAL, SHARED])
        if not (versions := host.sets.get(prefix)):
            return
        old = self.rng.choice(versions)
        if prefix == LOCAL:
            revision = host.store.rollback(prefix, old.revision)
            host.push(prefix, Version(revision, old.members, versions[0].keep))
        elif host.store.cluster().sets[0].replicas <= len(self.running()):
            revision = host.store.rollback(prefix, old.revision)
            self.name_newest(host, prefix, Version(revision, old.members, self.newest[prefix].keep))

    def delete(self, host):
        prefix = self.rng.choice([SHARED, TIGHT, SPREAD, LOCAL, CACHED])
        self.retained.pop(prefix, None)
        if self.newest.pop(prefix, None) or host.sets.pop(prefix, None):
            host.store.delete_all(prefix)

    def resize_the_cache(self, host):
        held = len(host.sets.get(CACHED, ()))
        host.store.set_space("cache", quota=max(held, self.rng.randint(1, 4)) * SIZE, evict=True)
        if not host.has_memory:
            self.snapshot(host)

    def snapshot(self, host):
        if not host.has_memory:
            host.store.snapshot()
            host.saved = copy.deepcopy(host.sets)
            for stored in self.stored.values():
                stored.is_saved = True

    def stop_or_start(self, host):
        """One server always runs, so that a step has somewhere to go."""
        if down := [other for other in self.hosts if not other.member]:
            self.start(self.rng.choice(down))
            if self.rng.random() < 0.5:
                return
        for doomed in self.rng.sample(self.running(), self.rng.randint(1, len(self.running()) - 1)):
            how = self.rng.choice([signal.SIGKILL, signal.SIGTERM])
            if how == signal.SIGKILL and not doomed.has_memory:
                doomed.sets = copy.deepcopy(doomed.saved)
                for stored in self.stored.values():
                    stored.lost_by |= set() if stored.is_saved else {doomed}
            self.stop(doomed, how)

    def hand_over(self, host):
        """Another server starts only when this one has gone, and so cannot pull from it."""
        if len(self.running()) == 1:
            other = self.rng.choice([other for other in self.hosts if other is not host])
            self.stop(host, signal.SIGTERM)
            self.start(other)

    def stop(self, host, how):
        while self.opened:
            self.opened.pop()[0].close()
        host.saved = copy.deepcopy(host.sets)
        host.store.close()
        host.member.server.stop(how)
        host.member = None

    def start(self, host):
        host.member = self.cluster.spawn(
            *host.arguments, capacity="32MiB", listen=host.listen, lease=20
        )
        self.check()

    def check(self):
        for host in self.running():
            for prefix in (SHARED, TIGHT):
                self.follow(host, prefix)
        for host in self.running():
            for prefix in (SHARED, TIGHT, LOCAL, CACHED):
                self.compare(host, prefix)
            self.compare_spread(host)
        for version, expected in self.opened:
            row = self.rng.randrange(512)
            assert_same(version.fetch("w", row), expected.members["w"][row])

    def follow(self, host, prefix):
        newest, held = self.newest.get(prefix), host.sets.get(prefix)
        if held and (newest is None or newest.birth != held[0].birth):
            del host.sets[prefix]
        if newest and not self.has_newest(host, prefix) and self.is_held(prefix):
            room = TIGHT_ROOM if prefix == TIGHT and not host.has_memory else 9
            host.push(prefix, newest, room, self.kept_from[prefix])

    def has_newest(self, host, prefix):
        return any(x.revision == self.newest[prefix].revision for x in host.sets.get(prefix, ()))

    def is_held(self, prefix):
        return any(self.has_newest(host, prefix) for host in self.running())

    def compare(self, host, prefix):
        store, versions = host.store, host.sets.get(prefix, [])
        if prefix in self.newest and not self.is_held(prefix):
            with pytest.raises(tensord.Unavailable):
                store.fetch_all(prefix)
        elif versions:
            found = succeeds(lambda: store.fetch_all(prefix, copy=True))
            assert found.revision == versions[0].revision, f"the newest of {prefix}"
        else:
            with pytest.raises(tensord.NotFound):
                store.fetch_all(prefix)
        for version in versions:
            found = store.fetch_all(prefix, revision=version.revision, copy=True)
            assert_set(found, version.members)
        if versions:
            self.compare_history(host, prefix)

    def compare_history(self, host, prefix):
        """A cluster set's has what any server has. A server that was killed counts for a lease."""
        store, own, retained = host.store, host.sets[prefix], self.retained.get(prefix, [])
        here = [one.revision for one in store.retained() if one.prefix == prefix]
        assert here == [one.revision for one in own[1:]], f"the older versions of {prefix}"
        held = {one.revision for other in self.running() for one in other.sets.get(prefix, ())}
        sizes = {
            x.revision: sum(value.nbytes for value in x.members.values()) for x in own + retained
        }
        sure = held & {one.revision for one in retained or own}
        until(lambda: sure <= {one.revision for one in store.history(prefix)})
        found = [(one.revision, one.nbytes) for one in store.history(prefix)]
        assert found == [one for one in sorted(sizes.items(), reverse=True) if one in found]

    def step(self):
        weights = {
            self.publish_shared: 8,
            self.publish_spread: 8,
            self.roll_spread_back: 2,
            self.open_or_close: 2,
            self.assemble_or_drop: 2,
            self.publish_local: 5,
            self.merge: 2,
            self.amend: 3,
            self.fail_a_draft: 1,
            self.rollback: 3,
            self.delete: 2,
            self.resize_the_cache: 1,
            self.snapshot: 1,
            self.stop_or_start: 2,
            self.hand_over: 1,
        }
        (rule,) = self.rng.choices(list(weights), list(weights.values()))
        host = self.rng.choice(self.running())
        print(rule.__name__, "on server", self.hosts.index(host))
        rule(host)
        self.check()


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--machine-seeds")))


def test_a_cluster_of_three_follows_the_model(cluster, seed):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        machine = Machine(cluster, folder, seed)
        for _ in range(100):
            machine.step()
        for host in machine.running():
            machine.stop(host, signal.SIGKILL)
