"""Clients feed, write, publish and check while Compact, Release, spill and snapshots run, and are
killed. `pytest tests/faults/test_soak.py --soak-kills 500` runs it for longer."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import soak_client
import tensord
from harness import ServerProcess, finish, footprint, settle, until

TRANSPORTS = ("local", "local", "remote", "grpc")


def start_client(server, transport, seed):
    command = [sys.executable, soak_client.__file__, server.address, transport, str(seed)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def keep_house(store, rng, done):
    while not done.is_set():
        place = rng.choice(["cpu", "cpu", "disk"])
        rng.choice([store.compact, store.release, lambda _: store.snapshot()])(place)
        done.wait(0.05)


def check_everything(store):
    for array in store.fetch_all("blobs", copy=True).values():
        soak_client.check_blob(array)
    soak_client.check_set(store.fetch_all("set"))
    soak_client.check_table(table := store.fetch("table"))
    soak_client.check_words(store.fetch("words"))
    assert table.any()


@pytest.mark.timeout(0)
def test_soak(tmp_path, pytestconfig):
    rng, done = random.Random(0), Event()
    options = ("--place", "disk=512MiB", "--data-dir", tmp_path, "--log-level", "error")
    with (
        ServerProcess(*options, capacity="48MiB", stderr=subprocess.PIPE) as server,
        tensord.connect(server.address) as store,
    ):
        store.snapshot()
        baseline = footprint(server.pid)
        store.feed("table", np.zeros((512, 256), np.int64))
        store.feed("words", ["word"] * 8000)
        clients = [start_client(server, lane, seed) for seed, lane in enumerate(TRANSPORTS)]
        with tensord.connect(server.address, timeout=120) as admin, ThreadPoolExecutor(1) as pool:
            housekeeping = pool.submit(keep_house, admin, random.Random(1), done)
            try:
                for kill in range(pytestconfig.getoption("soak_kills")):
                    victim = rng.randrange(len(clients))
                    assert clients[victim].stdout.readline() == "working\n"
                    assert clients[victim].poll() is None, "the client found a fault"
                    clients[victim].kill()
                    clients[victim].communicate()
                    clients[victim] = start_client(server, TRANSPORTS[victim], 100 + kill)
                until(lambda: store.stats().spilled_bytes and store.stats().moved_bytes, 120)
                for client in clients:
                    finish(client)
            finally:
                done.set()
                for client in clients:
                    client.kill()
            housekeeping.result()
        with tensord.connect(server.address) as reader:
            check_everything(reader)
        store.snapshot()
        for name in ("blobs", "set", "table", "words"):
            store.delete_all(name)
        for place in store.places():
            until(lambda place=place: store.stats(place).allocated_bytes == 0)
            store.release(place)
            assert store.stats(place).reserved_bytes == 0
        assert server.kernel_bytes() == 0
        settle(server.pid, baseline)
        server.process.kill()
        assert server.process.stderr.read() == ""
    with (
        ServerProcess(*options, capacity="48MiB") as restarted,
        tensord.connect(restarted.address) as store,
    ):
        check_everything(store)
