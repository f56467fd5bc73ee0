"""A system that refuses a page, or refuses to take one back, and upkeep that meets an error."""

import os

import pytest

import tensord
from harness import MIB, assert_same, random_bytes, until
from tensord_server import Server
from tensord_server.catalog import Catalog
from tensord_server.memory import allocator, host


@pytest.fixture
def server():
    with Server({"cpu": "32MiB"}, release_after=3600) as embedded:
        yield embedded


@pytest.fixture
def store(server):
    with tensord.connect(server.address) as client:
        yield client


def backing_of(server):
    return server._store.pool.place("cpu").allocator.backing


def test_without_madv_remove_fallocate_punches_the_pages(server, store, monkeypatch):
    monkeypatch.setattr(host, "_MADV_REMOVE", 9999)
    store.create("x", 20 * MIB, "uint8").clear()
    assert store.release().released_bytes == 20 * MIB
    assert os.fstat(backing_of(server).fd).st_blocks == 0


def test_pages_that_the_system_keeps_stay_counted_and_usable(store, monkeypatch, caplog):
    monkeypatch.setattr(host, "_MADV_REMOVE", 9999)
    monkeypatch.setattr(host, "_PUNCH_HOLE", 9999)
    store.create("x", 20 * MIB, "uint8").clear()
    assert [store.release().released_bytes, store.compact().released_bytes] == [0, 0]
    assert store.stats().releasable_bytes == 20 * MIB
    assert_same(store.feed("y", random_bytes(32 * MIB)).fetch(), random_bytes(32 * MIB))
    assert caplog.text.count("does not take pages back") == 1


def test_empty_pages_are_given_up_when_the_system_is_full(server, store, monkeypatch):
    backing = backing_of(server)
    commit = backing.commit

    def commit_up_to_16_mib(offset, nbytes):
        if os.fstat(backing.fd).st_blocks * 512 + nbytes > 16 * MIB:
            raise tensord.OutOfMemory("the system refused")
        commit(offset, nbytes)

    monkeypatch.setattr(backing, "commit", commit_up_to_16_mib)
    store.create("gone", 8 * MIB, "uint8")
    store.create("kept", 2 * MIB, "uint8")
    store.delete("gone")
    store.create("x", 12 * MIB, "uint8")


@pytest.mark.parametrize("granted", [1, 2, 3])
def test_a_block_that_is_refused_a_page_halfway_stays_whole(server, store, monkeypatch, granted):
    place, backing = server._store.pool.place("cpu"), backing_of(server)
    value, commit, commits = random_bytes(11 * MIB), backing.commit, []

    def grudging(offset, nbytes):
        commits.append(offset)
        if len(commits) > granted:
            raise tensord.OutOfMemory("another program has it")
        commit(offset, nbytes)

    fixed = store.create("first", MIB // 2, "uint8").fetch()
    store.create("gap", 11 * MIB + MIB // 4, "uint8")
    store.feed("x", value)[::-1].save("alias")
    store.delete("gap")
    store.release()
    with monkeypatch.context() as patch:
        patch.setattr(allocator, "_COMMIT_RETRY_S", 0)
        patch.setattr(backing, "commit", grudging)
        place.room_wait_s = 0
        with pytest.raises(tensord.OutOfMemory, match=r"no tensor is lost: another program"):
            place.pack()
        place.allocator.check()
        assert store.stats().reserved_bytes == os.fstat(backing.fd).st_blocks * 512
        assert store["x"].info.spilled
    assert_same(store.fetch("alias"), value[::-1])
    assert not store["x"].info.spilled
    assert_same(store.fetch("x"), value)
    assert not fixed.any()


def test_a_slide_with_no_way_out_does_not_begin(server, store, monkeypatch):
    def refuse(*_, **__):
        raise tensord.OutOfMemory("no addresses")

    fixed = store.create("first", MIB // 2, "uint8").fetch()
    store.create("gap", 11 * MIB + MIB // 4, "uint8")
    store.feed("x", value := random_bytes(11 * MIB))
    store.delete("gap")
    store.release()
    monkeypatch.setattr(host.HostBacking, "__init__", refuse)
    monkeypatch.setattr(backing_of(server), "commit", refuse)
    assert store.compact().moved_bytes == 0
    server._store.pool.place("cpu").allocator.check()
    assert_same(store.fetch("x"), value)
    assert not fixed.any()


def failing_once(monkeypatch, kind, name):
    real, failures = getattr(kind, name), [RuntimeError("a fault of ours")]

    def method(*arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(kind, name, method)


def test_expiry_outlives_an_error(store, monkeypatch, caplog):
    store.feed("first", 1)
    failing_once(monkeypatch, Catalog, "expire")
    store.feed("x", 1, ttl=0.01)
    until(lambda: "x" not in store, 10)
    assert "a fault of ours" in caplog.text


def test_the_release_of_idle_pages_outlives_an_error(monkeypatch, caplog):
    failing_once(monkeypatch, allocator.Allocator, "release_idle")
    with (
        Server({"cpu": "8MiB"}, release_after=0.05) as server,
        tensord.connect(server.address) as store,
    ):
        until(lambda: "a fault of ours" in caplog.text, 10)
        store.create("x", MIB, "uint8").clear()
        until(lambda: not store.stats().reserved_bytes, 10)
