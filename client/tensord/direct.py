"""What both ends of the direct lane agree on. docs/grpc.md describes it for other clients.

A gRPC call that asks for the lane gets a ticket in its initial metadata. The client sends it on
a plain TCP connection, the server answers with one byte, and the call's payloads follow as bare
bytes in place of its chunks. The connection can then carry another ticket.
"""

import socket
import struct

ASK_METADATA = "tensord-direct"
TICKET_METADATA = "tensord-ticket"  # "PORT HEX", or NO_TICKET from a server without the lane.
NO_TICKET = "none"
TICKET_BYTES = 32
ACCEPTED = b"\x01"
DIRECT_BYTES = 512 << 10  # For less, chunks cost less than the hand-over.
IDLE_S = 60  # The server closes a connection that brings no ticket for this long.


def prepare(sock: socket.socket, stall_s: float) -> None:
    """Makes a socket block, but fail with BlockingIOError once nothing has moved for `stall_s`.

    With a timeout of Python's own it would poll, and copy in far smaller pieces.
    """
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limit = struct.pack("ll", *divmod(max(1, int(stall_s * 1e6)), 1_000_000))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, limit)
