"""Asks the kernel which user is at the other end of a loopback connection.

A look-up is one netlink exchange, for the one socket with both of these ends. Nothing is cached,
since a port that is closed can be another user's next. Whatever is unclear counts as a stranger.
"""

import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

End = tuple[str, int]  # An IP address and a port.

REFUSAL = (
    "with no tokens this server serves only its own user and root; "
    "start it with --token-file, or with --insecure to let anyone in"
)

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_REQUEST = struct.Struct("=IHHII BBxxI 4s16s16sIII")  # nlmsghdr, inet_diag_req_v2
_REPLY = struct.Struct("=4xH10x xB2x 48x 12xII")  # The type, the state, the uid and the inode.
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2 = 1, 4, 5


def is_own(connection: socket.socket) -> bool:
    """Says whether an accepted connection comes from this process's user, or from root."""
    try:
        return is_own_peer(connection.getpeername()[:2], [connection.getsockname()[:2]])
    except OSError:
        return False


def is_own_peer(peer: End, listeners: Iterable[End]) -> bool:
    """Says whether a peer of one of these addresses is this process's user, or root."""
    theirs, uids = _packed(peer[0]), set()
    for host, port in listeners:
        if len(ours := _packed(host)) == len(theirs):
            ends = theirs, peer[1], ours, port
            state, uid, inode = _ask_netlink(*ends) or _read_proc(*ends)
            # A socket that has been closed has no inode, and may show root as its owner.
            if inode and state in (_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2):
                uids.add(uid)
    return bool(uids) and uids <= {0, os.geteuid()}


@lru_cache(64)
def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host.partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).packed


def _ask_netlink(source: bytes, sport: int, target: bytes, port: int) -> tuple[int, ...] | None:
    """The state, the uid and the inode. None also where a sandbox has no such interface."""
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0
    socket_id = struct.pack("!HH", sport, port), source, target, 0, _ANY, _ANY
    request = _REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY, *socket_id)
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(request)
        kind, *found = _REPLY.unpack_from(kernel.recv(1024, socket.MSG_DONTWAIT))
        if kind == _SOCK_DIAG_BY_FAMILY:
            return tuple(found)
    return None


def _read_proc(source: bytes, sport: int, target: bytes, port: int) -> tuple[int, ...]:
    """Looks a socket up as `_ask_netlink` does, but in /proc, which is slower."""

    def spelled(address: bytes, port: int) -> str:
        words = (address[at : at + 4] for at in range(0, len(address), 4))
        return (
            "".join(f"{int.from_bytes(word, sys.byteorder):08X}" for word in words) + f":{port:04X}"
        )

    mapped = bytes(10) + b"\xff\xff" if len(source) == 4 else b""
    for table, lead in (("tcp", b""), ("tcp6", mapped)):
        ends = f" {spelled(lead + source, sport)} {spelled(lead + target, port)} "
        with suppress(OSError):
            if fields := Path("/proc/net", table).read_text().partition(ends)[2].split(None, 7):
                return int(fields[0], 16), int(fields[4]), int(fields[6])
    return 0, 0, 0
