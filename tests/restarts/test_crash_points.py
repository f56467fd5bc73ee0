"""The server is killed at each step of each kind of change. The next one has all of it, or none."""

from typing import NamedTuple

import numpy as np
import pytest

from harness import KIB, MIB, assert_same, random_bytes, until
from restarts.support import dump
from snapshots.support import serving
from tensord_server.crash_points import POINTS

TABLE = np.arange(64 * KIB).reshape(-1, 16)
COMMIT = {"commit.appended", "commit.recorded"}
BIND = {"commit.located", *COMMIT}
FEED = {"feed.reserved", "feed.filled", "pin.ended", *BIND}
WRITE = {"write.logged", "write.applied"}
MOVE = {"move.copied", "move.recorded"}
SLIDE = {"slide.begun", "slide.bounced", "slide.stepped", *MOVE}
SWAP = {"swap.copied", "swap.recorded"}
REWRITE = {"rewrite.written", "rewrite.renamed"}
RECOVERY = {point for point in POINTS if point.startswith("recovery.")}


def everyday(store):
    store.feed("table", TABLE, ttl=1e6)[::2].save("alias")
    store.feed("words", ["a", "bé", "c"])
    store.feed("tokens", np.arange(5), lod=[[0, 2, 5]])
    for step in range(2):
        store.publish("set", {"w": TABLE + step, "b": [step]}, attrs={"step": str(step)}, keep=2)


def with_a_reader(store):
    everyday(store)
    return store.fetch("table")


def with_a_grown_table(store):
    everyday(store)
    store.append({"table": np.tile(TABLE, (2, 1)), "words": ["more"]})
    return store.fetch("table")[: len(TABLE)]


def blocks(*sizes):
    """Negative sizes are gaps."""

    def make(store):
        for number, size in enumerate(sizes):
            store.feed(f"block{number}", random_bytes(abs(size), number))
        for number in (number for number, size in enumerate(sizes) if size < 0):
            store.delete(f"block{number}")

    return make


def with_a_draft(store):
    with store.draft("set") as draft:
        draft.put("w", TABLE[:100], offset=(0, 0), shape=(200, 16))
        draft.put("w", TABLE[:100], offset=(100, 0), shape=(200, 16))


class Case(NamedTuple):
    change: object
    points: set
    prepare: object = everyday


CASES = {
    "feed": Case(lambda s: s.feed("table", TABLE + 1), FEED),
    "rename": Case(lambda s: s["tokens"].rename("set/b", replace=True), COMMIT),
    "delete_all": Case(lambda s: s.delete_all("set"), COMMIT),
    "publish": Case(lambda s: s.publish("set", {"w": -TABLE, "new": ["text"]}), FEED),
    "merge": Case(lambda s: s.publish("set", {"b": [7], "c": [8]}, replace=False), BIND),
    "draft": Case(with_a_draft, BIND),
    "rollback": Case(lambda s: s.rollback("set", s.history("set")[1].revision), COMMIT),
    "assign": Case(lambda s: s["alias"].assign(np.s_[3:], TABLE[1]), WRITE),
    "scatter_add": Case(lambda s: s["table"].scatter_add([1, 9, 1], 5), WRITE),
    "write to strings": Case(lambda s: s["words"].assign(0, "longer"), WRITE | SWAP),
    "write under a reader": Case(lambda s: s["table"].fill(3), WRITE | SWAP, with_a_reader),
    "append": Case(
        lambda s: s.append({"table": TABLE[:3], "words": ["d"], "alias": TABLE[:1]}),
        {"append.filled", "append.recorded", *BIND},
        with_a_grown_table,
    ),
    # The table moves with no room for a copy of it, since its neighbour is larger still.
    "append with a move": Case(
        lambda s: s["block0"].append(np.ones(100, np.uint8)),
        {"slide.begun", "slide.stepped", "append.recorded", *MOVE},
        blocks(5 * MIB, 6 * MIB + 256),
    ),
    "fetch": Case(lambda s: s.fetch("table"), {"pin.recorded"}),
    "move": Case(lambda s: s.compact(), MOVE, blocks(MIB, -MIB, MIB, -MIB)),
    # The first block slides over its own bytes, and the second by more than a page.
    "slide": Case(
        lambda s: s.create("large", 4 * MIB, "uint8"),
        SLIDE,
        blocks(-MIB, 5 * MIB, -MIB - 256, 5 * MIB, -MIB + 256, 2 * MIB, -MIB),
    ),
    "spill": Case(
        lambda s: s.feed("large", np.ones(14 * MIB, "uint8")), FEED | SWAP, blocks(4 * MIB)
    ),
}


def test_every_crash_point_has_a_test():
    tested = REWRITE.union(RECOVERY, *(case.points for case in CASES.values()))
    assert tested == set(POINTS)


def empty(store):
    for top in {name.partition("/")[0] for name in store}:
        store.delete_all(top)
    until(lambda: store.stats().allocated_bytes == 0)
    store.release()
    base = store.feed("marker", 0).revision
    store.delete("marker")
    return base


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_whole_or_absent(make_host, name):
    (change, points, prepare), reached, outcomes = CASES[name], [], []
    host = make_host(*("--place", "disk=64MiB") * (name == "spill"), capacity="16MiB")
    with host.connect() as store:
        while not reached or reached[-1]:
            held = None
            base = empty(store)
            held = prepare(store)
            before = dump(store, base)
            store.stats()  # It takes the last unpins along.
            reached.append(host.run_until_killed(change, len(reached) + 1))
            host.start()
            outcomes.append(dump(store, base))
            if held is not None:
                assert_same(held, TABLE)
    after = outcomes[-1]  # Of the change that was acknowledged.
    assert points <= set(reached)
    assert (after == before) == (name in ("fetch", "move"))
    for point, outcome in zip(reached, outcomes, strict=True):
        assert outcome in (before, after), point
    assert [outcome == after for outcome in outcomes] == sorted(x == after for x in outcomes)


@pytest.mark.parametrize("lost", [["k"] * 5, ["", "", "k", "k"]])
def test_a_killed_append_leaves_no_offsets_behind(host, lost):
    words = [f"old {number}" for number in range(20)]
    with host.connect() as store:
        store.create("t", 0, "string").append(words)
        assert host.run_until_killed(lambda s: s["t"].append(lost), 1, "commit.appended")
        host.start()
        table, words = store["t"], ["new", *words[1:], "a much longer string"]
        table.append(words[-1:])
        assert table.assign(0, "new").fetch().tolist() == words
        assert table.resize(24).fetch().tolist() == [*words, "", "", ""]


def scribble_on(host, array):
    """As a copy that was broken off would."""
    with (host.folder / "cpu").open("r+b") as file:
        at = file.read(32 * MIB).find(array.tobytes())
        assert at >= 0
        file.seek(at)
        file.write(b"?" * (array.nbytes // 2))


def test_half_a_write_is_finished_whenever_the_recovery_is_killed(host):
    with host.connect() as store:
        store.feed("table", TABLE)
        add = lambda doomed: doomed["table"].scatter_add([4, 5, 4], 1)  # noqa: E731
        assert host.run_until_killed(add, 1, "write.logged")
        scribble_on(host, TABLE[4:6])
        assert [host.start(f"{count} recovery") for count in (1, 2, 3, 4)] == [
            *("recovery.read", "recovery.redone", "recovery.adopted", None)
        ]
        np.add.at(expected := TABLE.copy(), [4, 5, 4], 1)
        assert_same(store.fetch("table"), expected)


def test_half_a_slide_is_finished_whenever_the_recovery_is_killed(make_host):
    host, (change, _, prepare) = make_host(capacity="16MiB"), CASES["slide"]
    with host.connect() as store:
        prepare(store)
        before = dump(store)
        assert host.run_until_killed(change, 1, "slide.bounced")
        with (host.folder / "slides").open("rb") as file:
            _, target, _, done, bounced = np.frombuffer(file.read(40), "<u8").tolist()
        with (host.folder / "cpu").open("r+b") as file:
            file.seek(target + done)
            file.write(b"?" * bounced)
        kills = 0
        while host.start("1 slide.stepped"):
            kills += 1
        host.doom(0)
        assert kills
        assert dump(store) == before


@pytest.mark.parametrize("point", sorted(REWRITE))
def test_a_rewrite_of_the_journal(host, point):
    members = {str(number): np.zeros(0) for number in range(4000)}

    def churn(doomed):
        while True:
            doomed.publish("churn", members)

    with host.connect() as store:
        everyday(store)
        before = dump(store)
        assert host.run_until_killed(churn, 1, point) == point
        host.start()
        assert store.delete_all("churn") == len(members)
        assert dump(store) == before
        until(lambda: (host.folder / "journal").stat().st_size < 2.5 * MIB)
        host.restart()
        assert dump(store) == before
        assert not (host.folder / "journal.new").exists()


def test_the_change_to_a_newer_snapshot(make_host, tmp_path):
    host = make_host("--data-dir", tmp_path / "data")
    with host.connect() as store:
        held = store.feed("stale", TABLE).fetch()
        reached = []
        while not reached or reached[-1]:
            host.stop()
            with serving(tmp_path / "data") as elsewhere:
                elsewhere.feed("stale", -TABLE)
                everyday(elsewhere)
                expected = dump(elsewhere)
            reached.append(host.start(f"{len(reached) + 1} re"))
            host.restart()
            assert dump(store) == expected, reached
            assert_same(held, TABLE)
        assert set(reached) >= RECOVERY | REWRITE
