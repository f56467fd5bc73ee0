"""Waits. The server runs in this process where a test must know that they are parked."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, proc_status, random_bytes, until


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(200)
    yield pool
    pool.shutdown(wait=False)


def test_a_wait_returns_at_once_if_it_can(store):
    revision = store.publish("m", {"a/b": 1})
    for name in ("m", "m/", "m/a", "m/a/b"):
        assert store.wait(name) == store.wait(name, after=revision - 1, timeout=0) == revision


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_that_times_out(store, timeout):
    revision = store.publish("model", {"w": 1})
    with pytest.raises(tensord.Timeout, match=f"still at revision {revision}"):
        store.wait("model", after=revision, timeout=timeout)
    with pytest.raises(TimeoutError, match="absent"):
        store.wait("mode", timeout=timeout)
    assert store.fetch_all("model") == {"w": 1}


def test_the_clients_timeout_does_not_cut_a_wait_short(store, transport):
    with (
        tensord.connect(store.address, transport=transport, timeout=1) as hasty,
        pytest.raises(tensord.Timeout, match=r"after a wait of 1\.2 s"),
    ):
        hasty.wait("m", timeout=1.2)


def test_bad_waits(store):
    for name, options in [
        ("", {}),
        (5, {}),
        ("m", {"after": -1}),
        ("m", {"timeout": -1}),
        ("m", {"timeout": float("nan")}),
        ("m", {"timeout": "1"}),
    ]:
        with pytest.raises(tensord.InvalidArgument):
            store.wait(name, **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.publish("m", {"c": 1}),
        lambda store: store.publish("m/inner", {}),
        lambda store: store.feed("m/x/y", 1),
        lambda store: store["alias"].fill(0),
        lambda store: store.delete("m/a"),
        lambda store: store["alias"].rename("m/c"),
    ],
    ids=["publish", "nested", "feed", "write", "delete", "rename"],
)
def test_a_parked_wait_wakes_for_its_prefix_alone(embedded, threads, change):
    store, parked = embedded
    store.feed("m/a", [1]).save("alias")
    after = store.feed("m/b", 2).revision
    waiting = threads.submit(store.wait, "m", after=after)
    until(lambda: parked() == 1)
    store.publish("m_ref", {"a": 1})
    change(store)
    assert waiting.result(30) == store.fetch_all("m").revision > after
    store.delete_all("m")


def test_200_parked_waits_delay_no_other_call_and_all_wake(embedded, threads):
    store, parked = embedded
    waits = [threads.submit(store.wait, "m" if n % 2 else f"m/{n}") for n in range(200)]
    until(lambda: parked() == 200)
    value = random_bytes(MIB)
    store.publish("other", {"x": value})
    assert_same(store.fetch_all("other")["x"], value)
    store.compact()
    assert parked() == 200
    revision = store.publish("m", {str(n): n for n in range(200)})
    assert [waiting.result(30) for waiting in waits] == [revision] * 200
    assert parked() == 0


def test_closing_the_client_ends_its_waits(embedded, threads):
    store, parked = embedded
    waiting = threads.submit(store.wait, "m")
    until(lambda: parked() == 1)
    store.close()
    with pytest.raises(tensord.Unavailable, match="closed"):
        waiting.result(30)
    until(lambda: parked() == 0)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_wait_that_outlasts_the_server(transport, threads, how):
    value = random_bytes(MIB)
    with ServerProcess() as server, tensord.connect(server.address, transport=transport) as store:
        revision = store.publish("m", {"w": value})
        held = store.fetch_all("m")
        before = proc_status(server.pid, "Threads")
        waits = [threads.submit(store.wait, "m", after=revision) for _ in range(20)]
        until(lambda: proc_status(server.pid, "Threads") >= before + 15)  # Each takes a thread.
        assert server.stop(how) == (0 if how == signal.SIGTERM else -how)
        for waiting in waits:
            with pytest.raises(tensord.Unavailable):
                waiting.result(60)
        assert_same(held["w"], value)
