"""A real etcd on loopback, and servers that share it."""

import base64
import itertools
import json
import re
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensord
from harness import ServerProcess, assert_same, random_bytes, until
from tensord_server import Server

LEASE_S = 3
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _bindable(ports):
    for port in ports:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            continue
        yield port, listener


def _own_ports(block=200):
    """A process claims a block of ports by listening on the first of them."""
    first, claim = next(_bindable(range(20_000, 32_000, block)))
    with claim:
        for port, trial in _bindable(itertools.cycle(range(first + 1, first + block))):
            trial.close()
            yield port


_ports = _own_ports()


def free_port():
    """It stays free while its server is down: the system hands out only ports from 32768 up."""
    return next(_ports)


class Etcd:
    """One member. With `pems`, it serves TLS and wants the certificate "client"."""

    def __init__(self, folder, pems=None, peer_ports=None, number=0, wait=True, **more):
        if not shutil.which("etcd"):
            pytest.skip("the cluster's tests need the etcd program (Debian: etcd-server)")
        self.url = f"http{'s' * bool(pems)}://127.0.0.1:{free_port()}"
        self.data = folder / f"etcd{number}"
        peers = [f"http://127.0.0.1:{port}" for port in peer_ports or [free_port()]]
        options = {
            "name": f"m{number}",
            "data-dir": self.data,
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": peers[number],
            "initial-advertise-peer-urls": peers[number],
            "initial-cluster": ",".join(f"m{n}={peer}" for n, peer in enumerate(peers)),
            "heartbeat-interval": 50,
            "election-timeout": 500,
            **more,
        }
        self._opener = _opener
        if pems:
            # Its gateway calls its own gRPC port, with the server's certificate.
            trusted = folder / "trusted.pem"
            trusted.write_bytes(
                b"".join((pems / f"{n}.pem").read_bytes() for n in ("server", "client"))
            )
            options |= {"cert-file": pems / "server.pem", "key-file": pems / "server.key"}
            options |= {"trusted-ca-file": trusted, "client-cert-auth": "true"}
            context = ssl.create_default_context(cafile=pems / "server.pem")
            context.load_cert_chain(pems / "client.pem", pems / "client.key")
            self._opener = urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
            )
        self._command = ["etcd", *(f"--{name}={value}" for name, value in options.items())]
        self.start(wait=wait and not peer_ports)

    def start(self, wait=True):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        if wait:
            until(self.is_up)

    def is_up(self):
        assert self.process.poll() is None, "etcd has exited"
        with suppress(OSError):
            return self.post("kv/range", key=_encode("any"))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def post(self, path, **request):
        with self._opener.open(f"{self.url}/v3/{path}", json.dumps(request).encode(), 5) as reply:
            return json.load(reply)

    def put(self, key, value):
        return int(
            self.post("kv/put", key=_encode(key), value=_encode(value))["header"]["revision"]
        )

    def read(self, prefix):
        found = self.post("kv/range", key=_encode(prefix), range_end=_encode(prefix + "\x7f"))
        decode = lambda text: base64.b64decode(text).decode()  # noqa: E731
        return {
            decode(kv["key"])[len(prefix) :]: decode(kv["value"]) for kv in found.get("kvs", ())
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _encode(text):
    return base64.b64encode(text.encode()).decode()


class Member:
    """A server with a client of it."""

    def __init__(self, server, page, **connect):
        self.server, self.address, self._page = server, server.address, page
        self.store = tensord.connect(server.address, **connect)

    def page(self, path):
        with _opener.open(f"http://{self._page}/{path}") as reply:
            return reply.read()

    def metric(self, name, **labels):
        """The sum of the cluster's samples of that name that have those labels."""
        families = text_string_to_metric_families(self.page("metrics").decode())
        samples = [s for f in families for s in f.samples if s.name == f"tensord_cluster_{name}"]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def allocated(self):
        return self.store.stats().allocated_bytes

    def signal(self, how):
        self.server.process.send_signal(how)

    def kill(self):
        self.server.stop(signal.SIGKILL)


class Cluster(ExitStack):
    """Servers under a cluster name of their own, which all stop when it is left."""

    def __init__(self, *etcds):
        super().__init__()
        self.etcd, self.urls = etcds[0], [etcd.url for etcd in etcds]
        self.name = secrets.token_hex(8)

    def embed(self, capacity="128MiB", connect=None, **options):
        """A server in this process. Its lease is too long for a busy machine to let it lapse."""
        options = {"etcd": self.urls, "cluster_name": self.name, "lease": 20, **options}
        server = self.enter_context(Server({"cpu": capacity}, http="127.0.0.1:0", **options))
        return self._member(server, server.http_address, connect)

    def spawn(self, *arguments, lease=LEASE_S, **options):
        """A server in a process of its own."""
        shared = ["--etcd", ",".join(self.urls), "--cluster-name", self.name, "--lease", lease]
        server = ServerProcess(*shared, "--http", "127.0.0.1:0", *arguments, **options)
        self.callback(server.stop, signal.SIGKILL)
        return self._member(server, re.search(r"http://(\S+)", server.banner)[1], None)

    def keys(self, table):
        return self.etcd.read(f"/{self.name}/v1/{table}/")

    def _member(self, server, page, connect):
        member = Member(server, page, **connect or {})
        self.callback(member.store.close)
        return member


def holders(member, prefix):
    """The addresses of a set's holders, as one server reports them."""
    (found,) = (one for one in member.store.cluster().sets if one.prefix == prefix)
    return set(found.holders)


def weights(seed, count=4, nbytes=1 << 20):
    return {f"w{n}": random_bytes(nbytes, seed * 1000 + n) for n in range(count)}


def stepped(given, share=0.01, seed=0):
    """The next version, in which about that share of each tensor's bytes differs."""
    rng, changed = np.random.default_rng(seed), {}
    for key, value in given.items():
        changed[key] = value.copy()
        flat = changed[key].reshape(-1).view(np.uint8)
        flat[rng.integers(0, len(flat), max(1, int(share * len(flat))))] += 1
    return changed


def boxes_of(given, rank, ranks, axis=0):
    """One rank's boxes of each tensor, which is cut along an axis. Tied keys stay tied."""
    found = {}
    for value in given.values():
        size = -(-value.shape[axis] // ranks)
        box = value[(*[slice(None)] * axis, slice(size * rank, size * (rank + 1)))]
        offset = [size * rank * (n == axis) for n in range(value.ndim)]
        found[id(value)] = tensord.Shard(box, offset, value.shape)
    return {key: found[id(value)] for key, value in given.items()}


def write_all(members, parts, prefix="m", **options):
    """Has rank r put `parts(r)` on the r-th member, all at once. Gives revisions or errors."""
    terms = {"tag": secrets.token_hex(4), "writers": len(members), "replicas": 1, "timeout": 60}

    def write(rank):
        try:
            with members[rank].store.draft(prefix, rank=rank, **terms | options) as draft:
                draft.put_all(parts(rank))
        except tensord.TensordError as error:
            return error.with_traceback(None)
        return draft.revision

    with ThreadPoolExecutor(len(members)) as threads:
        return list(threads.map(write, range(len(members))))


def publish_from(members, given, prefix="m", axis=0, **options):
    """Publishes with one rank on each member, and returns the revision."""
    found = write_all(members, lambda r: boxes_of(given, r, len(members), axis), prefix, **options)
    for outcome in found:
        if isinstance(outcome, Exception):
            raise outcome
    (revision,) = set(found)
    return revision


def matrices(seed, count=2, shape=(512, 1024), dtype="u2"):
    nbytes = np.prod(shape) * np.dtype(dtype).itemsize
    return {key: x.view(dtype).reshape(shape) for key, x in weights(seed, count, nbytes).items()}


def selected(given, select):
    return {key: given[key][index] for key, index in select.items()}


def assert_set(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        assert_same(found[key], value)


def succeeds(call):
    """Waits until a call is no longer Unavailable, and returns its result."""

    def attempt():
        with suppress(tensord.Unavailable):
            return [call()]

    return until(attempt)[0]
