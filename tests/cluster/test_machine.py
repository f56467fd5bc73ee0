"""A seeded state machine over a cluster of two, against a plain model.

The first server has a memory folder, and so loses nothing to a kill. The second has only snapshots,
and so goes back to its last. After each step, every running server reads every set.
"""

import copy
import random
import signal
import tempfile
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

import tensord
from clusters import assert_set, free_port, succeeds
from harness import KIB

SIZE = 128 * KIB  # Of each new version.
SHARED, TIGHT, LOCAL, CACHED = "shared", "tight", "local", "cache/set"
TIGHT_ROOM = 2  # The versions of TIGHT that the second server has a quota for.


@dataclass(frozen=True)
class Version:
    revision: int
    members: dict
    keep: int
    birth: int = 0  # For a cluster set, the revision of its first version.


@dataclass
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

    def push(self, prefix, version, room=1024):
        older = self.sets.get(prefix, [])
        self.sets[prefix] = [version, *older][: min(version.keep, room)]


class Machine:
    def __init__(self, cluster, folder, seed):
        self.cluster, self.rng, self.count = cluster, random.Random(seed), 0
        self.newest = {}  # What etcd names, by prefix.
        self.hosts = [
            Host(["--memory-dir", f"{folder}/memory"], f"127.0.0.1:{free_port()}", True),
            Host(["--data-dir", f"{folder}/data"], f"127.0.0.1:{free_port()}", False),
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
        self.newest[prefix] = replace(version, birth=birth)
        host.push(prefix, self.newest[prefix])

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
        prefix = self.rng.choice([SHARED, TIGHT, LOCAL, CACHED])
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

    def stop_or_start(self, host):
        """One server always runs, so that a step has somewhere to go."""
        if len(self.running()) == 1:
            self.start(next(other for other in self.hosts if other is not host))
            if self.rng.random() < 0.6:
                return
        how = self.rng.choice([signal.SIGKILL, signal.SIGTERM])
        if how == signal.SIGKILL and not host.has_memory:
            host.sets = copy.deepcopy(host.saved)
        self.stop(host, how)

    def hand_over(self, host):
        """The other server starts only when this one has gone, and so cannot pull from it."""
        if len(self.running()) == 1:
            other = next(other for other in self.hosts if other is not host)
            self.stop(host, signal.SIGTERM)
            self.start(other)

    def stop(self, host, how):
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

    def follow(self, host, prefix):
        newest, held = self.newest.get(prefix), host.sets.get(prefix)
        if held and (newest is None or newest.birth != held[0].birth):
            del host.sets[prefix]
        if newest and not self.has_newest(host, prefix) and self.is_held(prefix):
            host.push(prefix, newest, TIGHT_ROOM if prefix == TIGHT and not host.has_memory else 9)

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
            found = [(one.revision, one.nbytes) for one in store.history(prefix)]
            sizes = [sum(x.nbytes for x in one.members.values()) for one in versions]
            expected = [(one.revision, n) for one, n in zip(versions, sizes, strict=True)]
            assert found == expected, f"the history of {prefix}"

    def step(self):
        weights = {
            self.publish_shared: 8,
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


def test_a_cluster_of_two_follows_the_model(cluster, seed):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        machine = Machine(cluster, folder, seed)
        for _ in range(100):
            machine.step()
        for host in machine.running():
            machine.stop(host, signal.SIGKILL)
