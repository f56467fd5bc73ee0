"""A writer, a server or etcd is killed or frozen at each step of a publish and of a pull.

By default only some of the cases run, which have every victim and both signals. `--all-faults`
runs them all.
"""

import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from clusters import (
    LEASE_S,
    Cluster,
    Etcd,
    assert_set,
    boxes_of,
    matrices,
    publish_from,
    selected,
    stepped,
    succeeds,
)
from harness import MIB, ROOT, python, until
from tensord_server.cluster.drafts.chair import Chair
from tensord_server.cluster.etcd import TIMEOUT_S

HEARD_S = LEASE_S + 2 * TIMEOUT_S  # A busy machine needs the slack. The writers' timeout is 600.
MINE = {"w0": np.s_[:, :512], "w1": np.s_[200:300]}
KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP

GUEST_STEPS = ["after put", "after finish", "before seal_shard", "before hold", "after seal_shard"]
CHAIR_STEPS = [
    "after put",
    "before publish_shards",
    "before _seal_all",
    "after hold",
    "before commit",
    "after commit",
]
PUBLISHES = [
    *(("guest", step, "itself") for step in GUEST_STEPS),
    *(("chair", step, victim) for victim in ("itself", "etcd") for step in CHAIR_STEPS),
]
PULLS = [
    (f"before {call}", victim)
    for victim in ("itself", "etcd")
    for call in ("refer", "describe", "digests", "pull_deltas", "pull")
]


def pytest_generate_tests(metafunc):
    for name, cases in (("publish_fault", PUBLISHES), ("pull_fault", PULLS)):
        if name in metafunc.fixturenames:
            listed = [(*case, how) for case in cases for how in (KILL, FREEZE)]
            chosen = listed if metafunc.config.getoption("--all-faults") else listed[::-3]
            names = ["-".join([*case, how.name]) for *case, how in chosen]
            metafunc.parametrize(name, chosen, ids=names)


class Scene:
    """A doomed server, and servers in this process that outlive it."""

    def __init__(self, cluster, folder):
        self.cluster, self._trigger = cluster, folder / "trigger"
        main = (
            f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); import cluster.doomed as d"
        )
        self.doomed = cluster.spawn(main=f"{main}; d.run({str(self._trigger)!r})", capacity="64MiB")

    def arm(self, step, victim, how):
        self._victim, self._how = victim, how
        pid = self.doomed.server.pid if victim == "itself" else self.cluster.etcd.process.pid
        (draft := self._trigger.with_suffix(".new")).write_text(json.dumps([step, pid, how]))
        draft.rename(self._trigger)

    @property
    def has_struck(self):
        return not self._trigger.exists()

    def recover(self):
        """Returns the doomed server, if it lives."""
        etcd = self.cluster.etcd
        if self._how == FREEZE:
            (self.doomed.server.process if self._victim == "itself" else etcd.process).send_signal(
                signal.SIGCONT
            )
        elif self._victim == "etcd":
            etcd.stop()
            etcd.start()
        return [] if (self._victim, self._how) == ("itself", KILL) else [self.doomed]


@pytest.fixture
def scene(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        yield Scene(cluster, tmp_path)


def test_a_publish_leaves_one_whole_version(scene, publish_fault):
    role, step, victim, how = publish_fault
    others = [scene.cluster.embed(lease=LEASE_S + 3) for _ in range(2)]
    hosts = [scene.doomed, *others] if role == "chair" else [others[0], scene.doomed, others[1]]
    versions = {publish_from(hosts, old := matrices(0, 3), replicas=2): old}
    new, terms = stepped(old), {"tag": "t", "writers": 3, "replicas": 2}
    drafts = [
        x.store.draft("m", rank=r, wait=r == 2 or x is not scene.doomed, **terms).begin()
        for r, x in enumerate(hosts)
    ]
    scene.arm(step, victim, how)

    def write(rank):
        if rank == 2 and step in ("after put", "after finish"):  # The others are left waiting.
            until(lambda: scene.has_struck)
        with drafts[rank] as draft:
            draft.put_all(boxes_of(new, rank, 3))
        return draft.revision

    with ThreadPoolExecutor(3) as threads:
        writes = [threads.submit(write, rank) for rank in range(3)]
        try:
            until(lambda: scene.has_struck)
            outcomes = [
                x.exception(HEARD_S) or x.result()
                for x, host in zip(writes, hosts, strict=True)
                if host in others
            ]
        finally:
            living = [*others, *scene.recover()]
    errors = [one for one in outcomes if isinstance(one, Exception)]
    assert all(isinstance(error, tensord.Conflict | tensord.Unavailable) for error in errors), (
        errors
    )
    is_known = not any("unknown" in str(error) for error in errors)
    assert len(errors) in (0, 2) or not is_known
    found = succeeds(lambda: others[1].store.fetch_all("m", select=list(old), copy=True))
    if is_known:
        assert found.revision == (next(iter(versions)) if errors else outcomes[0])
    assert_set(found, versions.get(found.revision, new))
    until(lambda: succeeds(others[0].store.cluster).sets[0].state == "ok")
    succeeds(lambda: others[0].store.delete_all("m"))
    until(lambda: not any(member.allocated() or member.store.drafts() for member in living))
    assert not scene.cluster.keys("drafts")
    assert succeeds(lambda: publish_from(others, old))


def test_a_pull_gives_one_whole_version_or_a_clear_error(scene, pull_fault, monkeypatch):
    step, victim, how = pull_fault
    other, reader = (scene.cluster.embed(lease=LEASE_S + 3) for _ in range(2))
    monkeypatch.setattr(reader.server._node._reconciler, "_pull_what_is_due", lambda: None)
    given = matrices(0)
    for version in range(2):
        given = stepped(given) | {"w1": matrices(version)["w1"]}
        for rank, host in enumerate((scene.doomed, other)):  # The doomed server is the chair.
            with host.store.draft(
                "m", tag=str(version), writers=2, rank=rank, replicas=1, wait=False
            ) as draft:
                draft.put_all(boxes_of(given, rank, 2))
        if not version:
            held = reader.store.fetch_all("m", select=MINE), selected(given, MINE)
    if step == "before describe":
        monkeypatch.setattr(other.server._node._descriptions, "here", unavailable)
    scene.arm(step, victim, how)
    started = time.monotonic()
    try:
        assert_set(reader.store.fetch_all("m", select=MINE, copy=True), selected(given, MINE))
        assert victim == "etcd"
    except tensord.Unavailable as error:
        assert ("etcd at" if victim == "etcd" else "shards") in str(error)  # noqa: PT017
    assert scene.has_struck
    assert time.monotonic() - started < HEARD_S
    monkeypatch.undo()
    if scene.recover():
        assert_set(
            succeeds(lambda: reader.store.fetch_all("m", select=MINE, copy=True)),
            selected(given, MINE),
        )
    assert_set(*held)
    del held
    succeeds(lambda: other.store.delete_all("m"))
    until(lambda: not (other.allocated() or reader.allocated()))


def unavailable(*_):
    raise tensord.NotFound("not now")


@pytest.mark.parametrize("how", [KILL, FREEZE])
def test_a_source_that_dies_is_replaced_by_its_shard_s_other_replica(scene, how, monkeypatch):
    other = scene.cluster.embed()
    publish_from([scene.doomed, other], given := matrices(0), replicas=2)
    reader, serving = scene.cluster.embed(), other.server._node.serving
    scene.arm("before pull", "itself", how)
    first = lambda self, holders, shard: [scene.doomed.address, other.address]  # noqa: E731
    monkeypatch.setattr("tensord_server.cluster.sources.Sources._ordered", first)
    assert_set(reader.store.fetch_all("m", select=MINE), selected(given, MINE))
    assert scene.has_struck
    assert serving.sent_bytes > MIB


@pytest.mark.parametrize("how", [KILL, FREEZE])
@pytest.mark.parametrize("rank", [0, 1], ids=["on the chair", "on a guest"])
def test_a_writer_that_dies_or_freezes_ends_the_draft_everywhere(trio, rank, how):
    revision = publish_from(trio[:2], matrices(0))
    before, terms = (
        [member.allocated() for member in trio],
        {"tag": "t", "writers": 2, "replicas": 1},
    )
    script = f"""
        draft = tensord.connect(sys.argv[1]).draft("m", rank={rank}, **{terms})
        draft.put("w", np.ones(1 << 20, "u1"), offset=[0], shape=[2 << 20])
        print(flush=True)
        input()
    """
    own = trio[1 - rank].store.draft("m", rank=1 - rank, timeout=600 if how == KILL else 3, **terms)
    if rank:
        own.begin()
    with python(script, trio[rank].address) as writer:
        writer.stdout.readline()
        own.begin()
        writer.send_signal(how)
        try:
            with pytest.raises(
                tensord.Conflict if how == KILL else tensord.Timeout, match=f"rank {rank}"
            ):
                own.finish()
        finally:
            writer.kill()
    until(lambda: [member.allocated() for member in trio] == before)
    assert trio[2].store.wait("m") == revision


def test_a_rank_that_comes_after_its_chair_has_died_is_told(scene):
    guest, late = scene.cluster.embed(), scene.cluster.embed()
    terms = {"tag": "t", "writers": 3, "replicas": 1}
    drafts = [
        x.store.draft("m", rank=r, **terms).begin() for r, x in enumerate([scene.doomed, guest])
    ]
    scene.doomed.kill()
    with pytest.raises(tensord.Conflict, match="is gone"):
        drafts[1].finish()
    until(lambda: list(scene.cluster.keys("unwatched/chairs").values()) == [guest.address])
    with pytest.raises(tensord.Conflict, match="rank 2 has come too late"):
        late.store.draft("m", rank=2, **terms).begin()


def test_writers_who_wait_for_others_hear_that_etcd_is_gone(own_cluster):
    members, terms = (
        [own_cluster.embed(lease=2) for _ in range(2)],
        {"tag": "t", "writers": 3, "replicas": 1},
    )
    drafts = [x.store.draft("m", rank=rank, **terms).begin() for rank, x in enumerate(members)]
    own_cluster.etcd.stop()
    for draft in drafts:
        with pytest.raises(tensord.Unavailable, match="out of reach"):
            draft.finish()


def test_a_version_with_shards_that_etcd_s_backup_lacks_is_reinstated(own_cluster, tmp_path):
    etcd, members = own_cluster.etcd, [own_cluster.embed() for _ in range(2)]
    publish_from(members, matrices(0))
    etcd.stop()
    shutil.copytree(etcd.data, tmp_path / "backup")
    etcd.start()
    revisions = [
        succeeds(lambda p=prefix: publish_from(members, matrices(1), p)) for prefix in "mn"
    ]
    until(
        lambda: all(x.record.revision for m in members for x in m.server._node.copies.shards.all())
    )
    etcd.stop()
    until(lambda: not any(member.metric("etcd_up") for member in members))
    shutil.rmtree(etcd.data)
    (tmp_path / "backup").rename(etcd.data)
    etcd.start()
    reader = own_cluster.embed()
    until(
        lambda: (
            [(x.revision, x.state) for x in reader.store.cluster().sets]
            == [(r, "ok") for r in revisions]
        )
    )
    for prefix in "mn":
        assert_set(reader.store.fetch_all(prefix), matrices(1))


def test_a_start_in_the_wrong_cluster_keeps_the_shards(cluster, tmp_path):
    owner, other = cluster.embed(data_dir=tmp_path), cluster.embed()
    publish_from([owner, other], matrices(0))
    owner.server.stop()
    wrong = {"cluster_name": cluster.name + "2"}
    cluster.embed(**wrong).store.publish("m", {"w": [1]}, replicas=1)
    cluster.embed(data_dir=tmp_path, **wrong).server.stop()
    again = cluster.embed(data_dir=tmp_path)
    assert_set(other.store.fetch_all("m"), matrices(0))
    again.server.stop()
    stray = cluster.embed(data_dir=tmp_path, **wrong)
    assert stray.store.delete_all("shards+") == 3
    assert stray.allocated() == 0


def begin_two(chair, guest, **options):
    """Begins two ranks' drafts and puts their boxes. Finishing the second one commits."""
    terms = {"tag": "two", "writers": 2, "replicas": 1, **options}
    drafts = [
        x.store.draft("m", rank=r, wait=bool(r), **terms) for r, x in enumerate([chair, guest])
    ]
    for rank, draft in enumerate(drafts):
        draft.put_all(boxes_of(matrices(1), rank, 2))
    return drafts


def test_a_guest_never_denies_a_commit_that_was_replaced_before_it_could_ask(scene):
    guest, other = scene.cluster.embed(), scene.cluster.embed()
    first, last = begin_two(scene.doomed, guest)
    first.finish()
    scene.arm("after commit", "itself", FREEZE)
    with ThreadPoolExecutor() as threads:
        finishing = threads.submit(last.finish)
        other.store.wait("m", timeout=30)
        other.store.publish("m", {"w": [1]}, replicas=1)
        try:
            with pytest.raises(tensord.Unavailable, match="whether it was published is unknown"):
                finishing.result()
        finally:
            scene.recover()


def test_a_version_whose_guest_died_after_sealing_is_not_committed(cluster, monkeypatch):
    chair, guest = cluster.embed(), cluster.spawn()
    revision, seal = chair.store.publish("m", matrices(0), replicas=1), Chair.seal

    def slowly(*arguments):
        until(lambda: any(".1/" in key for key in cluster.keys("unwatched/marks")))
        guest.kill()
        until(lambda: len(cluster.keys("servers")) == 1)
        seal(*arguments)

    monkeypatch.setattr(Chair, "seal", slowly)
    first, last = begin_two(chair, guest)
    last.wait, first.wait = False, True
    last.finish()
    with pytest.raises(tensord.Unavailable, match="nothing was published"):
        first.finish()
    assert chair.store.fetch_all("m").revision == revision


def test_a_chair_hears_of_a_guest_whose_report_has_failed(trio, monkeypatch):
    def refuse(*_):
        raise tensord.Unavailable("not now")

    monkeypatch.setitem(trio[0].server._service._handlers, "ReportDraft", refuse)
    first, last = begin_two(*trio[:2], timeout=None)
    first.wait = True
    for draft in (last, first):
        with pytest.raises(tensord.Conflict, match="is gone"):
            draft.finish()


def test_a_guest_that_is_cut_off_from_its_chair_and_from_etcd_gives_up(scene):
    _, last = begin_two(scene.doomed, scene.cluster.embed(lease=2), timeout=None)
    scene.cluster.etcd.stop()
    scene.doomed.signal(FREEZE)
    with ThreadPoolExecutor() as threads:
        try:
            assert "out of reach" in str(threads.submit(last.finish).exception(HEARD_S))
        finally:
            scene.doomed.kill()


def test_a_rollback_to_a_version_that_has_lost_a_shard_takes_a_whole_copy(trio):
    first, doomed, reader = trio
    good = publish_from([first, doomed], matrices(0), keep=2)
    reader.store.fetch_all("m", copy=True)
    first.store.publish("m", matrices(1), replicas=1)
    reader.store.fetch_all("m", copy=True)
    doomed.server.stop()
    first.store.rollback("m", good)
    assert_set(first.store.fetch_all("m"), matrices(0))
