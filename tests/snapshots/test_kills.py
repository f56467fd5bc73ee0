"""SIGKILL at seeded points of a snapshot leaves the old one or the new one, whole."""

import signal
from collections import Counter

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, finish, python, random_bytes

KILLS = 50

# For each line that it reads, forks a server, which spares it the imports. The line is the step at
# which that server gets SIGKILL: a step is the start or the end of a snapshot's call on a file.
SERVERS = """
    import os, signal
    from tensord_server import Server
    from tensord_server.persistence.snapshots import Snapshotter

    CALLS = {"open", "write", "flush", "fsync", "close", "replace", "listdir", "unlink"}
    take, steps = Snapshotter.take, 0

    def step(frame, event, function):
        global steps
        if event.startswith("c_") and function.__name__ in CALLS:
            if steps == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            steps += 1

    def doomed(self):
        sys.setprofile(step)
        take(self)
        print(steps, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    Snapshotter.take = doomed
    for line in sys.stdin:
        fatal = int(line)
        if pid := os.fork():
            print("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        else:
            signal.alarm(120)  # Should the test fail and leave it behind.
            server = Server({"cpu": "64MiB"}, data_dir=sys.argv[1], socket=sys.argv[2])
            print(server.address, flush=True)
            signal.pause()
"""


def state(store):
    """Every name's revision and value, and the set's."""
    values = {i.name: (i.revision, store.fetch(i.name, copy=True)) for i in store.list()}
    frozen = {
        name: (revision, value.tolist() if value.dtype == object else value.tobytes())
        for name, (revision, value) in values.items()
    }
    return frozen, store.fetch_all("set").attrs if values else None


def change(store, turn):
    weights = {str(i): random_bytes(MIB + KIB, 10 * turn + i) for i in range(2)}
    store.publish("set", weights, attrs={"turn": str(turn)})
    store.feed(f"rotating/{turn % 3}", random_bytes(200 * KIB, turn))
    store.feed("words", ["turn"] * turn + ["!"])
    if "table" not in store:
        store.feed("table", np.zeros((KILLS + 2, 100)))[::-1].save("alias")
        store.feed("constant", random_bytes(4 * MIB))
    store["table"][turn] = turn


def test_fifty_kills(tmp_path):
    folder, rng, outcomes = tmp_path / "data", np.random.default_rng(6), Counter()
    servers = python(SERVERS, folder, tmp_path / "socket")
    old = new = ({}, None)
    steps, left, last_pack = 0, set(), ""
    try:
        # The first two snapshots are killed only at their end, and tell how many steps there are.
        for turn in range(KILLS + 3):
            # Every third kill falls among the last steps, which are few but hold the rename.
            fatal = rng.integers(0 if turn % 3 else steps - 12, steps) if turn >= 2 else -1
            print(fatal, file=servers.stdin, flush=True)
            with tensord.connect(servers.stdout.readline().strip()) as store:
                restored = state(store)
                assert restored in (old, new), f"turn {turn} restored a mixture"
                assert restored == new or turn > 2
                swept = left - {path.name for path in folder.iterdir()}
                if turn > 2:
                    outcomes["new" if restored == new else "old"] += 1
                    outcomes["amid the data"] += restored == old and swept == {last_pack}
                    outcomes["amid the manifest"] += "manifest.new" in swept
                    outcomes["before the sweep"] += restored == new and bool(swept)
                if turn < KILLS + 2:
                    change(store, turn)
                old, new = restored, state(store)
                with pytest.raises(tensord.Unavailable):
                    store.snapshot()
            if not (line := servers.stdout.readline()).startswith("exit"):
                steps, line = steps if turn >= 2 else int(line), servers.stdout.readline()
            assert line == f"exit {-signal.SIGKILL}\n"
            left = {path.name for path in folder.iterdir()}
            last_pack = max(folder.glob("data-*")).name
    finally:
        finish(servers)
    print(f"{KILLS} kills among {steps} steps: {dict(outcomes)}")
    assert outcomes["old"] + outcomes["new"] == KILLS
    assert min(outcomes.values()) >= 3, outcomes
    assert len(outcomes) == 5
