"""The server is killed again and again, at crash points and at random moments, while clients check
every result against a model, and Compact, Release, spill and snapshots run.

`make soak` runs it for 1,000 kills and a million calls.
"""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tensord
from harness import MIB, ROOT, footprint, python, until

TRANSPORTS = ("local", "local", "remote")
CLIENT = f"""
sys.path.append({str(ROOT / "tests")!r})
from restarts import soak_client
soak_client.main(*sys.argv[1:])
"""
DOOMS = ("", "", "", "write", "write", "slide", "move", "swap", "commit", "pin", "append")


def keep_house(store, done):
    rng = random.Random(1)
    while not done.wait(0.05):
        with suppress(tensord.Unavailable):
            place = rng.choice(["cpu", "cpu", "cpu", "disk"])
            chores = *[store.compact] * 9, *[store.release] * 3, lambda _: store.snapshot()
            rng.choice(chores)(place)


@pytest.mark.timeout(0)
def test_soak(make_host, tmp_path, pytestconfig):
    kills, rng = pytestconfig.getoption("soak_kills"), random.Random(0)
    calls_per_kill = pytestconfig.getoption("soak_calls")
    host = make_host("--place", "disk=256MiB", "--data-dir", tmp_path / "data", capacity="32MiB")
    first, done = footprint(host.process.pid), threading.Event()
    clients = [python(CLIENT, host.address, lane, seed) for seed, lane in enumerate(TRANSPORTS)]
    hundreds, points, early, seen = [], [], None, set()

    def count(client):
        return [hundreds.append(line) or line for line in client.stdout][-1]

    def has_come_to(calls):
        assert [client.poll() for client in clients] == [None] * 3, "a client has found a fault"
        return 100 * len(hundreds) >= calls

    with host.connect() as store, ThreadPoolExecutor(4) as pool:
        counts = [pool.submit(count, client) for client in clients]
        housekeeping = pool.submit(keep_house, store, done)
        try:
            for kill in range(1, kills + 1):
                until(lambda kill=kill: has_come_to(kill * calls_per_kill), 120)
                if kill == 2:
                    early = [footprint(client.pid) for client in clients]
                seen |= {
                    name for name in ("spilled", "moved") if getattr(store.stats(), f"{name}_bytes")
                }
                if rng.random() < 0.6:
                    host.doom(rng.randint(1, 5), rng.choice(DOOMS))
                    goal = 100 * len(hundreds) + 300
                    until(lambda goal=goal: host.process.poll() or has_come_to(goal), 120)
                points.append(host.stop(signal.SIGKILL))
                while host.start(f"{rng.randint(1, 3)} recovery" if rng.random() < 0.1 else "0"):
                    points.append("recovery")
            late = [footprint(client.pid) for client in clients]
        finally:
            done.set()
            for client in clients:
                client.stdin.close()
        assert [client.wait(120) for client in clients] == [0] * 3
        housekeeping.result()
        calls, doubts = map(sum, zip(*(map(int, n.result().split()) for n in counts), strict=True))
        for top in {name.partition("/")[0] for name in store}:
            store.delete_all(top)
        for place in store.places():
            until(lambda place=place: store.stats(place).allocated_bytes == 0)
            store.release(place)
    last = footprint(host.process.pid)
    left = sum(path.stat().st_blocks * 512 for path in host.folder.iterdir())
    print(
        f"{len(points)} kills, at {sorted(set(points))}; {calls} calls, {doubts} in doubt; {seen}"
    )
    print(f"server {first} to {last}; clients {early} to {late}; {left} bytes in the folder")
    assert (host.kernel_bytes(), bool(doubts), "moved" in seen) == (0, True, True)
    assert left < 16 * MIB
    for before, after in ((first, last), *zip(early, late, strict=True)):
        assert after.descriptors <= before.descriptors + 16
        assert after.heap_bytes <= before.heap_bytes + 128 * MIB
