"""Each peer as a client that puts one uint8 array and gets it back as a contiguous NumPy array."""

import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import redis
import vineyard
from pyarrow import flight

from benchmarks.peer_servers import COMMAND
from benchmarks.servers import Running, process
from tensord._common.dtypes import Array


class Peer(NamedTuple):
    put: Callable[[Array], object]
    get: Callable[[], Array]
    tidy: Callable[[], object] = lambda: None  # Work that the peer may do off the clock.


@contextmanager
def redis_client(port: int = 0) -> Iterator[Any]:
    """On that port, or else on its faster Unix socket. It has no persistence, and hiredis."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/redis"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--unixsocket", path]
        where: Any = {"host": "127.0.0.1", "port": port} if port else {"unix_socket_path": path}
        with (
            process([*command, "--save", "", "--dir", folder], r"(?i)(ready) to accept"),
            redis.Redis(**where, single_connection_client=True) as connected,
        ):
            yield connected


@contextmanager
def redis_peer() -> Iterator[Peer]:
    with redis_client() as client:
        yield Peer(
            lambda array: client.set("x", array.data),
            lambda: np.frombuffer(client.get("x"), np.uint8),
        )


@contextmanager
def vineyard_client() -> Iterator[tuple[Any, Running]]:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/vineyard"
        program = str(files("vineyard.bdist") / "vineyardd")
        command = [program, "--meta", "local", "--norpc", "--size", "2G", "--socket", path]
        with process(command, r"(listen) on .* for IPC") as running:
            client = vineyard.connect(path)
            try:
                yield client, running
            finally:
                client.close()


@contextmanager
def vineyard_peer() -> Iterator[Peer]:
    """By object id, which spares it a name's look-up. Old objects are deleted off the clock."""
    with vineyard_client() as (client, _):
        ids: list[Any] = []

        def tidy() -> None:
            if len(ids) > 1:
                client.delete(ids[:-1])
                del ids[:-1]

        yield Peer(lambda array: ids.append(client.put(array)), lambda: client.get(ids[-1]), tidy)


@contextmanager
def flight_peer(batch_bytes: int) -> Iterator[Peer]:
    with peer_server("flight") as running, flight.connect(f"grpc://{running.address}") as client:
        nbytes = 0

        def put(array: Array) -> None:
            nonlocal nbytes
            nbytes, table = len(array), pa.table({"x": array})
            writer, _ = client.do_put(flight.FlightDescriptor.for_path("x"), table.schema)
            with writer:
                writer.write_table(table, max_chunksize=batch_bytes)

        def get() -> Array:
            array, done = np.empty(nbytes, np.uint8), 0
            for chunk in client.do_get(flight.Ticket(b"x")):
                array[done : done + len(chunk.data)] = chunk.data.column(0).to_numpy()
                done += len(chunk.data)
            return array

        yield Peer(put, get)


@contextmanager
def socket_peer() -> Iterator[Peer]:
    with peer_server("socket") as running:
        host, port = running.address.split(":")
        with closing(socket.create_connection((host, int(port)))) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            nbytes = 0

            def put(array: Array) -> None:
                nonlocal nbytes
                nbytes = len(array)
                connection.sendall(COMMAND.pack(b"p", nbytes))
                connection.sendall(array.data)
                connection.recv(1)

            def get() -> Array:
                array = np.empty(nbytes, np.uint8)
                connection.sendall(COMMAND.pack(b"g", nbytes))
                connection.recv_into(array.data, nbytes, socket.MSG_WAITALL)
                return array

            yield Peer(put, get)


@contextmanager
def peer_server(name: str) -> Iterator[Running]:
    with process([sys.executable, "-m", "benchmarks.peer_servers", name], r"on (\S+)") as running:
        yield running
