"""A cluster of 1,000 servers, all but three of which are only keys and requests in a real etcd."""

import base64
import json
import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import numpy as np

import tensord
from benchmarks.measure import Row, Sample, take_turns
from benchmarks.servers import Running, etcd_process, tensord_server
from tensord_server.cluster.etcd import MAX_TRANSACTION_ITEMS, UNWATCHED, Etcd, Put
from tensord_server.cluster.view import CLOCK, Member, View, server_key, to_json

SERVERS, SETS = 1000, 40
_OTHERS = [f"127.0.{n // 250}.{n % 250 + 2}:1" for n in range(SERVERS - 3)]  # Nobody calls them.
_TINY = {"w": np.ones(4)}


def _cluster(stack: ExitStack, sets: int) -> tuple[Running, tensord.Store]:
    etcd = stack.enter_context(etcd_process())
    servers = [
        stack.enter_context(tensord_server("64MiB", "--etcd", etcd.address)) for _ in range(3)
    ]
    store = stack.enter_context(tensord.connect(servers[0].address))
    for number in range(sets):
        store.publish(f"set{number}", _TINY, replicas=1)
    return etcd, store


def _mark(version: str, address: str) -> str:
    return f"{UNWATCHED}marks/{version}/{address}"


def _populate(etcd: Etcd) -> list[str]:
    """Adds the other servers, each of which holds every set. Returns the sets' versions."""
    versions = [record.version for record in View().after(etcd.read_all()[1], 0).sets.values()]
    puts = [Put(server_key(address), to_json(Member(address, 0))) for address in _OTHERS]
    puts += (Put(_mark(version, address), "32") for version in versions for address in _OTHERS)
    for start in range(0, len(puts), MAX_TRANSACTION_ITEMS):
        etcd.transact((), puts[start : start + MAX_TRANSACTION_ITEMS])
    return versions


def _watch(url: str) -> socket.socket:
    """Opens the watch that a server has. Its events stay in the socket's buffer."""
    first, end = (
        base64.b64encode(f"/tensord/v1/{key}".encode()).decode() for key in ("", UNWATCHED)
    )
    body, parts = json.dumps({"create_request": {"key": first, "range_end": end}}), urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port or 0))
    head = f"POST /v3/watch HTTP/1.1\r\nHost: {parts.netloc}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    if b"200 OK" not in connection.recv(4096):
        raise RuntimeError("etcd has refused a watch")
    return connection


def _follow(etcd: Etcd, old: str, new: str) -> None:
    """Makes the requests of every other server's pull, and of one read on it."""
    for address in _OTHERS:
        etcd.read([_mark(new, ""), f"{UNWATCHED}marks/{new}."], 16)
        etcd.transact((), [Put(_mark(new, address), "32")], [_mark(old, address)])
        for _ in ("wait", "fetch_all"):
            etcd.revision_of(CLOCK)


def run() -> Iterator[Row]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        (_, small), (process, large) = _cluster(stack, 1), _cluster(stack, SETS)
        stack.callback((etcd := Etcd([process.address], "tensord", None)).close)
        versions = _populate(etcd)
        stores = {"": large, "on 3 servers": small}
        samples = take_turns(
            {k: partial(x.publish, "set0", _TINY, replicas=1) for k, x in stores.items()}, repeats=5
        )
        yield Row(
            f"a small publish, with {SETS} sets on {SERVERS:,} servers",
            samples[""],
            samples["on 3 servers"],
            0.5,
        )

        for _ in _OTHERS:
            stack.enter_context(_watch(process.address))
        costs = []
        for turn, old in enumerate(versions[1:4]):
            before = process.cpu_seconds()
            large.publish("set0", _TINY, replicas=1)
            _follow(etcd, old, f"next{turn}")
            costs.append(process.cpu_seconds() - before)
        work = f"etcd's CPU time for a version that {SERVERS:,} servers watch, pull and read"
        yield Row(work, Sample("", costs), Sample("for each", [x / SERVERS for x in costs]), None)
