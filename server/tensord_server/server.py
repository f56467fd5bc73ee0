"""Puts a store and its shells together, and takes them apart in the right order."""

import functools
import importlib
import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, InitVar, dataclass
from pathlib import Path

from typing_extensions import Self

from tensord._common import kernels
from tensord._common.addresses import split_address
from tensord._common.sizes import format_size
from tensord._transport.link import hosted
from tensord.credentials import Tls
from tensord.errors import InvalidArgument, TensordError
from tensord.limits import MAX_TENSORS
from tensord_server.cgroup import memory_limit
from tensord_server.defaults import DEFAULT_CLUSTER_NAME, DEFAULT_LEASE_S
from tensord_server.memory.janitor import Compactor, release_when_idle
from tensord_server.periodic import Periodic
from tensord_server.persistence.memory_dir import MemoryDir
from tensord_server.persistence.snapshots import Snapshotter
from tensord_server.rpc.access import Access, ServerTls
from tensord_server.rpc.grpc_shell import GrpcShell
from tensord_server.rpc.local.shell import LocalShell
from tensord_server.rpc.local.unix_listener import UnixListener
from tensord_server.rpc.ports import reserved
from tensord_server.rpc.service import Service
from tensord_server.spaces import policies
from tensord_server.store.store import Store

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Server:
    """A tensord server on threads of this process. It serves from its making until `stop`.

    `places` maps each place to its capacity, such as {"cpu": "1GiB"}. By default there is `cpu`,
    with half of the memory that the machine or its cgroup allows. Port 0 in `listen` or `http`
    takes any free port, and `address` and `http_address` say which. `tokens` maps the roles read,
    write and admin to a token or a list of them, each as a line of a token file. `etcd` is a URL
    or several, and `etcd_tls` has the files of `--etcd-ca`, `--etcd-cert` and `--etcd-key`. The
    other options are those of `tensord serve`.
    """

    places: Mapping[str, int | str] | None = None
    _: KW_ONLY
    listen: str = "127.0.0.1:0"
    direct_port: int = 0
    socket: str | os.PathLike[str] | None = None
    socket_mode: int | None = None
    socket_group: str | int | None = None
    max_tensors: int = MAX_TENSORS
    release_after: float | None = None
    data_dir: str | os.PathLike[str] | None = None
    snapshot_every: float | None = None
    http: str | None = None
    tokens: InitVar[Mapping[str, str | Iterable[str]] | None] = None
    tls: ServerTls | None = None
    insecure: bool = False
    etcd: str | Iterable[str] | None = None
    advertise: str | None = None
    cluster_name: str = DEFAULT_CLUSTER_NAME
    lease: int = DEFAULT_LEASE_S
    etcd_tls: Tls | None = None
    peer_ca: str | os.PathLike[str] | None = None
    memory_dir: str | os.PathLike[str] | None = None
    compact_after: float | None = None
    head: bool = False
    join: str | None = None

    def __post_init__(self, tokens: Mapping[str, str | Iterable[str]] | None) -> None:
        if not isinstance(self.places, Mapping | None):
            raise InvalidArgument(f'places must be like {{"cpu": "1GiB"}}, not {self.places!r:.80}')
        if not isinstance(self.max_tensors, int) or self.max_tensors < 1:
            raise InvalidArgument(f"max_tensors must be at least 1, not {self.max_tensors!r}")
        if self.snapshot_every is not None and self.data_dir is None:
            raise InvalidArgument("snapshots at an interval need a data folder; give --data-dir")
        is_plain = (self.cluster_name, self.lease) == (DEFAULT_CLUSTER_NAME, DEFAULT_LEASE_S)
        ways = bool(self.head) + (self.join is not None) + (self.etcd is not None)
        if ways > 1:
            raise InvalidArgument("give only one of --head, --join and --etcd")
        if not ways and (self.advertise or self.etcd_tls or self.peer_ca or not is_plain):
            raise InvalidArgument("the options of a cluster need --etcd, --head or --join")
        if self.etcd is None and (self.etcd_tls or self.cluster_name != DEFAULT_CLUSTER_NAME):
            raise InvalidArgument("--cluster-name and the TLS files for etcd need --etcd")
        if self.peer_ca and self.tls is None:
            raise InvalidArgument("--peer-ca is for servers that serve TLS; give --tls-cert too")
        if self.join is not None:
            split_address(self.join)
        if self.etcd is not None or self.advertise:
            _check_advertised(self.advertise, self.listen)
        access = Access(tokens or {}, self.insecure)
        for address in (self.listen,) if self.http is None else (self.listen, self.http):
            access.check_exposure(address)
        self._folder = None if self.data_dir is None else _make_folder(self.data_dir)
        self.etcd = None if self.etcd is None else _split_urls(self.etcd)
        self._pid = os.getpid()
        self._stopping = threading.Lock()  # The steps of a stop must run in their order.
        self.http_address: str | None = None
        self._start(access)
        self._watch = (
            None if self.memory_dir is None else Periodic("check of the folder", self._mend, 0.1)
        )

    def _start(self, access: Access) -> None:
        with ExitStack() as cleanup:
            places, memory = self.places or {"cpu": memory_limit() // 2}, None
            socket, folder = self.socket, self._folder
            if self.memory_dir is not None:
                memory = MemoryDir(self.memory_dir, places, self.max_tensors, folder)
                cleanup.callback(memory.close)
                socket = socket or memory.path / "socket"  # Where its clients will look again.
            backings = memory.backings if memory else None
            self._store = store = Store(places, self.max_tensors, folder, backings)
            cleanup.callback(store.close)
            _warn_of_odd_places(self.capacities)
            _tell_of_a_slow_codec()
            snapshots = None
            if folder is not None:
                snapshots = Snapshotter(store, folder, self.snapshot_every)
                cleanup.callback(snapshots.close)
            staged = []
            if memory is not None:
                cleanup.callback(memory.stop)
                staged = memory.adopt(store, snapshots)
            elif snapshots is not None:
                snapshots.restore()
            policies.resume(store)
            if snapshots is not None:
                snapshots.start()
            # Filled once the server is up: one that fails to start writes nothing.
            after_last_call = cleanup.enter_context(ExitStack())
            if self.release_after is not None:
                allocators = [place.allocator for place in store.pool.places.values()]
                cleanup.callback(release_when_idle(allocators, self.release_after).stop)
            if self.compact_after is not None:
                cleanup.callback(Compactor(store.pool.places.values(), self.compact_after).stop)
            self._node = node = None
            if self.etcd is None and self.join is None and not self.head:
                with store.catalog.transaction() as transaction:
                    transaction.unshare()
                for version, _ in staged:
                    assert store.catalog.recorder is not None
                    store.catalog.recorder.unstage(version.id)
                    store.catalog.versions.release(version)
            else:
                _check_cluster_extra()
                from tensord_server.cluster import Head, Node, advertised

                source: Head | str | list[str] = self.join or _split_urls(self.etcd or ())
                if self.head:
                    source = head = Head(folder)
                    cleanup.callback(head.stop)
                self._node = node = Node(
                    store,
                    staged,
                    source,
                    name=self.cluster_name,
                    lease_s=self.lease,
                    etcd_tls=self.etcd_tls,
                    peer_token=access.peer_token(),
                    peer_tls=self.tls.for_peers(self.peer_ca) if self.tls else None,
                )
            take_snapshot = snapshots.take if snapshots else None
            of_cluster = (node.handlers, node.drafts, node.homes, node.fleet) if node else ()
            service = Service(store, access, take_snapshot, *of_cluster)
            cleanup.callback(service.drafts.close)
            self._service, self._hello = service, service.hello
            self._local: LocalShell | None = None
            service.hello.outlives_server = memory is not None
            if hasattr(os, "memfd_create"):
                listener = UnixListener(socket, self.socket_mode, self.socket_group)
                cleanup.callback(listener.close)
                self._local = local = LocalShell(service, listener, memory)
                cleanup.callback(local.stop)
                service.hello.socket_path = str(listener.path)
                service.before_hello = local.mend_socket
            elif socket is not None:
                raise InvalidArgument("the local lane needs Linux; leave out the socket")
            http_port = cleanup.enter_context(ExitStack())
            if self.http is not None:
                with suppress(OSError):  # The monitor says why it cannot listen.
                    http_port.enter_context(reserved(*split_address(self.http)))
            shares_socket = self.socket_group is not None or bool((self.socket_mode or 0) & 0o066)
            remote = GrpcShell(
                service, self.listen, self.tls, self.direct_port, shares_socket=shares_socket
            )
            remote.start()
            cleanup.callback(remote.stop)
            cleanup.callback(store.end_waiting)
            cleanup.callback(service.queues.close)
            cleanup.callback(service.drafts.close)  # First, or its writers would seem to have died.
            if node is not None:
                cleanup.callback(node.stop)
                node.start(
                    self.advertise.strip()
                    if self.advertise
                    else advertised(remote.address, self.join),
                    service.hello.instance,
                )
            if self.http is not None:  # Last to start and first to stop, since it reports health.
                from tensord_server.monitor import Monitor

                http_port.close()
                monitor = Monitor(service, self.http, self.tls, node)
                cleanup.callback(monitor.stop)
                self.http_address = monitor.address
            if snapshots is not None:
                after_last_call.callback(snapshots.take)
            self.address = remote.address
            if self.socket_path is not None:
                hosted[self.address] = service.hello
                cleanup.callback(hosted.pop, self.address)
            self._memory, self._remote, self._cleanup = memory, remote, cleanup.pop_all()

    def _mend(self) -> None:
        """Restarts on new files if the memory folder's have been removed, as logind does at logout.

        A removed file cannot get its name back, and clients must map the new one.
        """
        with self._stopping:
            if (memory := self._memory) is not None:
                if not (missing := memory.missing()):
                    return
                obstacle = memory.obstacle()
                problem = f"{missing[0]} has been removed, so a restart would lose the tensors"
                problem += f". The folder is written again {obstacle or 'now'}"
                if problem != self._service.problem:
                    log.error("%s", problem)
                    self._service.problem = problem
                    self._remote.report_unhealthy()
                if obstacle:
                    return
                self.places, self.listen, self.http = (
                    self.capacities,
                    self.address,
                    self.http_address,
                )
                self._memory = None
                self._cleanup.close()
            self._start(self._service.access)
            self._service.notice = "the memory folder was removed, and has been written again"
            log.warning("%s", self._service.notice)

    @property
    def socket_path(self) -> str | None:
        return self._hello.socket_path or None

    @property
    def capacities(self) -> dict[str, int]:
        """The bytes of each place."""
        places = self._store.pool.places
        return {name: place.allocator.capacity_bytes for name, place in places.items()}

    def set_tokens(self, tokens: Mapping[str, str | Iterable[str]]) -> None:
        """Replaces all tokens, for the next call of every client. Bad ones change nothing."""
        access = Access(tokens)
        if access.is_open or self._service.access.is_open:
            raise InvalidArgument("a server must be restarted to begin or to stop using tokens")
        if self._node is not None:
            self._node.set_peer_token(access.peer_token())
        self._service.access = access
        if self._local is not None:
            self._local.note_new_tokens()

    def hand_over(self, seconds: float) -> None:
        """Drains the server for at most so long, if its copies of sets would end with it."""
        node = self._node
        if node is None or not node.copies or self._folder or self.memory_dir or seconds <= 0:
            return
        deadline = time.monotonic() + seconds

        def drain() -> None:
            try:
                node.drain(lambda: time.monotonic() < deadline)
            except TensordError as error:
                log.warning("stopping with sets that were not handed over: %s", error)

        (thread := threading.Thread(target=drain, name="tensord-drain", daemon=True)).start()
        thread.join(seconds)

    def stop(self) -> None:
        """Ends all calls, takes a last snapshot, and returns all memory that no client pins.

        With a memory folder, the tensors stay there.
        """
        if os.getpid() != self._pid:
            return  # A forked child shares the sockets and the memory, but they are its parent's.
        if (watch := self._watch) is not None:
            watch.stop()
            self._watch = None
        with self._stopping:
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _check_cluster_extra() -> None:
    try:
        importlib.import_module("tensord_server.cluster")
    except ModuleNotFoundError as error:
        raise InvalidArgument(
            f"a cluster needs {error.name}; install tensord with its extra `cluster`"
        ) from None


def _split_urls(etcd: str | Iterable[str]) -> list[str]:
    return ",".join([etcd] if isinstance(etcd, str) else etcd).replace(",", " ").split()


def _check_advertised(advertise: str | None, listen: str) -> None:
    host, port = split_address(advertise or listen)
    if host in ("0.0.0.0", "::") or (advertise and not port):
        raise InvalidArgument(
            f"other servers cannot call {advertise or listen}; "
            "give --advertise HOST:PORT, an address of this one that they can reach"
        )


def _warn_of_odd_places(capacities: Mapping[str, int]) -> None:
    if "cpu" not in capacities:
        log.warning("there is no cpu place, so every new tensor must be given its place")
    host = capacities.get("cpu", 0) + capacities.get("gpu_pinned", 0)
    if host > (limit := memory_limit()):
        log.warning(
            "the capacity of %s is more than the %s that this process may use; "
            "filling it would get a process killed",
            format_size(host),
            format_size(limit),
        )


@functools.cache
def _tell_of_a_slow_codec() -> None:
    if not kernels.best:
        log.warning(
            "tensord was installed with no C compiler, so deltas take about five times as long; "
            "install one, and then tensord again"
        )


def _make_folder(path: str | os.PathLike[str]) -> Path:
    try:
        Path(path).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgument(f"cannot use {path} as the data folder: {error.strerror}") from None
    return Path(path).absolute()
