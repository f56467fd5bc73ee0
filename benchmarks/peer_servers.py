"""The servers of two peers that have no program of their own: Arrow Flight and a bare socket."""

import socket
import struct
import sys
from typing import Any

import numpy as np
from pyarrow import flight

COMMAND = struct.Struct("<cQ")  # b"p" to put or b"g" to get, and the number of bytes.


class FlightStore(flight.FlightServerBase):  # type: ignore[misc]
    """Keeps the batches of one table as they came, so it copies nothing itself."""

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        self.table = reader.read_all()

    def do_get(self, context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self.table)


def serve_flight() -> None:
    server = FlightStore("grpc://127.0.0.1:0")
    print(f"listening on 127.0.0.1:{server.port}", flush=True)
    server.serve()


def serve_socket() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
        connection, _ = listener.accept()
    stored = np.empty(0, np.uint8)
    while command := connection.recv(COMMAND.size, socket.MSG_WAITALL):
        verb, nbytes = COMMAND.unpack(command)
        if verb == b"g":
            connection.sendall(stored.data)
            continue
        stored = stored if len(stored) == nbytes else np.empty(nbytes, np.uint8)
        connection.recv_into(stored.data, nbytes, socket.MSG_WAITALL)
        connection.sendall(b".")


if __name__ == "__main__":
    {"flight": serve_flight, "socket": serve_socket}[sys.argv[1]]()
