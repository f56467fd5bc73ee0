"""Puts a store and its shells together, and takes them apart in the right order."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from tensord.errors import InvalidArgument
from tensord.limits import MAX_TENSORS
from tensord_server.cgroup import memory_limit
from tensord_server.rpc.grpc_shell import GrpcShell
from tensord_server.rpc.local_shell import LocalShell
from tensord_server.rpc.service import Service
from tensord_server.store.store import Store


class Server:
    """A tensord server on threads of this process. It serves from its making until `stop`.

    `places` maps each place to its capacity, such as {"cpu": "1GiB"}. By default there is `cpu`,
    with half of the memory that the machine or its cgroup allows. Port 0 in `listen` takes any free
    port, and `address` says which. `socket` is the local lane's path, by default a private one.
    """

    def __init__(
        self,
        places: Mapping[str, int | str] | None = None,
        *,
        listen: str = "127.0.0.1:0",
        socket: str | os.PathLike[str] | None = None,
        max_tensors: int = MAX_TENSORS,
    ) -> None:
        if not isinstance(places, Mapping | None):
            raise InvalidArgument(f'places must be like {{"cpu": "1GiB"}}, not {places!r:.80}')
        if not isinstance(max_tensors, int) or max_tensors < 1:
            raise InvalidArgument(f"max_tensors must be at least 1, not {max_tensors!r}")
        self._pid = os.getpid()
        self._stopping = threading.Lock()  # The steps of a stop must run in their order.
        with ExitStack() as cleanup:
            self._store = store = Store(places or {"cpu": memory_limit() // 2}, max_tensors)
            cleanup.callback(store.close)
            service = Service(store)
            self.socket_path: str | None = None
            if hasattr(os, "memfd_create"):
                local = LocalShell(service, socket)
                cleanup.callback(local.stop)
                self.socket_path = service.hello.socket_path = local.path
            elif socket is not None:
                raise InvalidArgument("the local lane needs Linux; leave out the socket")
            remote = GrpcShell(service, listen)
            remote.start()
            cleanup.callback(remote.stop)
            cleanup.callback(store.waits.close)
            self.address = remote.address
            self._cleanup = cleanup.pop_all()

    @property
    def capacities(self) -> dict[str, int]:
        """The bytes of each place."""
        places = self._store.pool.places
        return {name: place.allocator.capacity_bytes for name, place in places.items()}

    def stop(self) -> None:
        """Ends all calls and returns the memory, but for the pages that clients still pin."""
        if os.getpid() != self._pid:
            return  # A forked child shares the sockets and the memory, but they are its parent's.
        with self._stopping:
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
