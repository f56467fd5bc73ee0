"""The servers of the peers that have no program of their own."""

import os
import socket
import struct
import sys
from typing import Any

import numpy as np
from pyarrow import flight

from tensord._common.frames import Connection
from tensord.v1 import local_pb2, tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb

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


def serve_messages() -> None:
    """Answers the local lane's Feed and FetchStream from a dict: no checks, locks or allocator."""
    with socket.create_server(f"\0messages-{os.getpid()}", family=socket.AF_UNIX) as listener:
        print(f"listening on messages-{os.getpid()}", flush=True)
        connection = Connection(listener.accept()[0])
    stored: dict[str, tensor_pb2.Value] = {}
    while True:
        request = local_pb2.LocalRequest.FromString(connection.receive())
        if request.method == "Feed":
            feed = pb.FeedRequest.FromString(request.body)
            value = stored[feed.name] = feed.value
            info = tensor_pb2.TensorInfo(name=feed.name, dtype=value.dtype, shape=value.shape)
            body = info.SerializeToString()
        else:
            value, page = stored[pb.FetchRequest.FromString(request.body).name], pb.Download()
            page.items.add(dtype=value.dtype, shape=value.shape, data=value.data)
            body = page.SerializeToString()
        connection.send(local_pb2.LocalReply(body=body).SerializeToString())


if __name__ == "__main__":
    {"flight": serve_flight, "socket": serve_socket, "messages": serve_messages}[sys.argv[1]]()
