"""`follow`: each newest version once, whatever happens to the server in between."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, free_port, succeeds, weights
from harness import ServerProcess, finish, python, until


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "tensord-follow"]


def test_it_skips_what_it_missed_and_reuses_what_has_not_changed(store):
    first = store.publish("m", weights(0))
    with tensord.follow(store, "m", timeout=30) as versions:
        old = next(versions)
        assert old.revision == first
        kept = old.pop("w1")
        for step in (1, 2):
            newest = store.publish("m", {"w0": weights(step)["w0"]}, replace=False)
        assert_set(new := next(versions), weights(0) | {"w0": weights(2)["w0"]})
        assert (new.revision, new["w1"] is kept) == (newest, True)
        store.delete_all("m")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(next, versions)
            assert store.publish("m", {"a": 1}) == waiting.result().revision
    assert list(versions) == []


def test_after_and_timeout(store):
    revision = store.publish("m", {"a": 1})
    for poll in (False, True):
        with tensord.follow(store, "m", after=revision, timeout=0.05) as versions:
            assert not poll or versions.poll() is None
            with pytest.raises(tensord.Timeout, match="no new 'm'"):
                next(versions)
    for options in ({"framework": "moon"}, {"timeout": -1}):
        with pytest.raises(tensord.InvalidArgument):
            tensord.follow(store, "m", **options)


def test_poll_never_waits_and_its_thread_ends_with_the_follower(store):
    versions = tensord.follow(store, "m")
    assert versions.poll() is None
    revision = store.publish("m", weights(0))
    assert until(versions.poll).revision == revision
    assert versions.poll() is None
    assert store.publish("m", weights(1)) == next(versions).revision
    store.delete_all("m")
    del versions
    gc.collect()
    until(lambda: not (threads() or store.stats().allocated_bytes))


@pytest.mark.parametrize("poll", [False, True])
def test_closing_it_from_another_thread_ends_a_loop_that_waits(store, monkeypatch, poll):
    versions = tensord.follow(store, "m", timeout=float("inf"))
    is_waiting, wait = threading.Event(), tensord.Store.wait
    monkeypatch.setattr(tensord.Store, "wait", lambda *a, **k: is_waiting.set() or wait(*a, **k))
    assert not poll or versions.poll() is None
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: is_waiting.wait(30) and versions.close())
        assert list(versions) == []


def test_with_copy_no_version_has_what_the_caller_wrote_to_the_last(store):
    store.publish("m", {"a": 1, "b": 1})
    with tensord.follow(store, "m", copy=True, timeout=30) as versions:
        next(versions)["a"][...] = 9
        store.publish("m", {"b": 2}, replace=False)
        assert next(versions) == {"a": 1, "b": 2}


def test_a_forked_child_follows_on_by_itself(store, transport):
    script = """
        import multiprocessing
        store = tensord.connect(sys.argv[1], transport=sys.argv[2])
        versions = tensord.follow(store, "m", timeout=20)
        assert versions.poll() is None
        store.publish("m", {"step": 1})
        assert next(versions)["step"] == 1

        def work():
            store.publish("m", {"step": 2})
            assert next(versions)["step"] == 2
            versions.close()

        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
        assert (child.exitcode, next(versions)["step"]) == (0, 2)
    """
    finish(python(script, store.address, transport))


def test_what_no_retry_would_mend_is_raised(store, server, transport):
    with tensord.follow(store, "a//b") as versions, pytest.raises(tensord.InvalidArgument):
        until(versions.poll)
    client = tensord.connect(server.address, transport=transport)
    with tensord.follow(client, "m") as versions:
        versions.poll()
        client.close()
        with pytest.raises(tensord.Unavailable, match="closed"):
            next(versions)


def test_asyncio(store, transport):
    async def main():
        async with tensord.aio.connect(store.address, transport=transport) as client:
            await client.publish("m", {"step": 0})
            async for version in tensord.aio.follow(client, "m"):
                if (step := int(version["step"])) == 2:
                    break
                await client.publish("m", {"step": step + 1})
            parked = asyncio.ensure_future(anext(tensord.aio.follow(client, "absent")))
            await client.stats()
            parked.cancel()
            return step

    assert asyncio.run(main()) == 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_it_rides_out_a_restart_of_the_server(transport, how, caplog):
    address = f"127.0.0.1:{free_port()}"
    server = ServerProcess(listen=address)
    with tensord.connect(address, transport=transport) as store:
        store.publish("m", weights(0))
        with tensord.follow(store, "m") as versions:
            old = until(versions.poll)
            server.stop(how)
            until(lambda: "will retry" in caplog.text)
            with ServerProcess(listen=address), tensord.connect(address) as trainer:
                trainer.publish("m", weights(1))
                assert_set(until(versions.poll), weights(1))
        assert_set(old, weights(0))


def test_it_rides_out_a_restart_of_etcd(tmp_path, caplog):
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster, ThreadPoolExecutor() as pool:
        trainer, worker = cluster.embed(), cluster.embed()
        trainer.store.publish("m", {"step": np.int8(0)}, replicas=2)
        etcd.stop()
        versions = tensord.follow(worker.store, "m", timeout=60)
        waiting = pool.submit(next, versions)
        until(lambda: "will retry" in caplog.text)
        etcd.start()
        assert waiting.result()["step"] == 0
        succeeds(lambda: trainer.store.publish("m", {"step": np.int8(1)}, replicas=1))
        assert next(versions)["step"] == 1


@pytest.mark.parametrize("polls", [False, True])
def test_a_workers_edit_reaches_no_later_version(store, polls):
    pytest.importorskip("torch")
    large = np.ones(1 << 16, "float32")
    store.publish("m", {"large": large, "tied": large, "small": np.ones(2), "step": 0}, keep=2)
    with tensord.follow(store, "m", framework="torch", timeout=30) as versions:
        for step in range(3):
            found = until(versions.poll) if polls else next(versions)
            assert (found["step"], found.form) == (step, ("torch", False))
            assert (found["large"].max(), found["small"].max()) == (1, 1)
            assert found["tied"] is found["large"]
            store.publish("m", {"step": step + 1}, replace=False)
            found["large"].mul_(2), found["small"].numpy().fill(2)


def test_an_error_hides_no_version_that_waits_to_be_polled(store, monkeypatch):
    failed, wait = threading.Event(), store.wait

    def failing_once(prefix, *, after, timeout):
        if after and not failed.is_set():
            failed.set()
            raise tensord.PermissionDenied("just now")
        return wait(prefix, after=after, timeout=timeout)

    monkeypatch.setattr(store, "wait", failing_once)
    with tensord.follow(store, "m", timeout=30) as versions:
        assert versions.poll() is None
        first = store.publish("m", {"w": 1})
        assert failed.wait(30)
        until(lambda: versions._cursor.changed._waiters)  # The thread has dealt with the error.
        assert next(versions).revision == first
        with pytest.raises(tensord.PermissionDenied):
            next(versions)
        assert store.publish("m", {"w": 2}) == next(versions).revision


def test_since_reuses_no_tensor_that_was_written_to(store):
    pytest.importorskip("torch")
    store.publish("m", {"edited": np.ones(1 << 16), "kept": np.ones(1 << 16)})
    old = store.fetch_all("m", framework="torch")
    old["edited"][:2].mul_(2)
    new = store.fetch_all("m", since=old, framework="torch")
    assert (new["edited"].max(), new["kept"] is old["kept"]) == (1, True)
