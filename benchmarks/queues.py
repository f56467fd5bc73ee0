"""A queue beside Redis Streams with a consumer group, its cost when long, and its waits."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensord
from benchmarks.measure import KIB, MIB, Row, Sample, take_turns
from benchmarks.peers import redis_client
from benchmarks.servers import Running, tensord_server

_CASES = (
    ("1 MiB items, one at a time", MIB, 1, 2),
    ("16 KiB items, 64 at a time", 16 * KIB, 64, 0.7),
)


def _ours(queue: tensord.Queue, values: list[Any]) -> Callable[[], Any]:
    items = [{"x": value} for value in values]

    def trip() -> Any:
        queue.put_many(items)
        with queue.take(len(items)) as batch:
            return batch["x"]

    return trip


def _streams(peer: Any, values: list[Any]) -> Callable[[], Any]:
    """It adds in one round trip, reads in one, and acknowledges and deletes in one."""

    def trip() -> Any:
        adding, ending = peer.pipeline(transaction=False), peer.pipeline(transaction=False)
        for value in values:
            adding.xadd("q", {"x": value.data})
        adding.execute()
        ((_, entries),) = peer.xreadgroup("trainers", "first", {"q": ">"}, len(values))
        joined = np.frombuffer(b"".join([fields[b"x"] for _, fields in entries]), np.uint8)
        ids = [id for id, _ in entries]
        ending.xack("q", "trainers", *ids).xdel("q", *ids).execute()
        return joined

    return trip


def _beside_redis(server: Running, lane: str) -> Iterator[Row]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = 0 if lane == "local" else probe.getsockname()[1]
    with tensord.connect(server.address, transport=lane) as store, redis_client(port) as peer:
        peer.xgroup_create("q", "trainers", mkstream=True)
        for work, nbytes, count, target in _CASES:
            values = list(np.random.default_rng(0).integers(0, 256, (count, nbytes), np.uint8))
            trips = {"": _ours(store.queue("q"), values), "Redis Streams": _streams(peer, values)}
            expected = np.concatenate(values)
            samples = take_turns(trips, repeats=50, check=partial(np.array_equal, expected))
            where = "on one host" if lane == "local" else "over TCP"
            ours, theirs = samples.values()
            yield Row(f"{work}, {where}", ours, theirs, target if lane == "local" else None)


def _lengths(store: tensord.Store) -> Row:
    value, trips = np.ones(256, np.uint8), {}
    for label, count in (("", 100_000), ("with 100", 100)):
        queue = store.queue(f"of{count}", capacity=count + 1)
        for _ in range(count):
            queue.put({"x": value})
        trips[label] = _ours(queue, [value])
    long, short = take_turns(trips, repeats=200).values()
    return Row("a put and a take with 100,000 waiting", long, short, 0.9)


def _waits(server: Running, store: tensord.Store) -> Iterator[Row]:
    queue, woken, delays = store.queue("idle"), list[float](), Sample("", [])

    def consume() -> None:
        with queue.take(1):
            woken.append(time.perf_counter())

    def cpu_s(seconds: float) -> float:
        before = server.cpu_seconds() + time.process_time()
        time.sleep(seconds)
        return server.cpu_seconds() + time.process_time() - before

    idle, waiting = Sample("with none", [cpu_s(5)]), Sample("", [])
    for number in range(21):
        (consumer := threading.Thread(target=consume)).start()
        time.sleep(0.02)
        if not number:
            waiting.values.append(cpu_s(5))
        start = time.perf_counter()
        queue.put({"x": 1})
        consumer.join()
        delays.values.append(woken[-1] - start)
    yield Row("CPU time of server and client in 5 s, with a consumer waiting", waiting, idle, None)
    yield Row(
        "from the start of a put until that consumer has it", delays, Sample("limit", [0.003]), 1
    )


def run() -> Iterator[Row]:
    with tensord_server("1GiB") as server, tensord.connect(server.address) as store:
        for lane in ("local", "remote"):
            yield from _beside_redis(server, lane)
        yield from _waits(server, store)
        yield _lengths(store)
