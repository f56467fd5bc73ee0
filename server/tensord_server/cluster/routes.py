"""Finds the address by which other hosts reach this one, from its routes. It sends nothing."""

import socket
import sys
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from pathlib import Path

from tensord._common.addresses import split_address
from tensord.errors import InvalidArgument


def advertised(listening: str, join: str | None) -> str:
    """Returns the address on the route to `join`, or else on the widest route, with the port."""
    host, port = split_address(listening)
    if host not in ("0.0.0.0", "::"):
        return listening
    with suppress(OSError, ValueError):
        towards = split_address(join)[0] if join else _first_hop()
        family = socket.AF_INET if host == "0.0.0.0" else socket.AF_UNSPEC
        family, kind, _, _, target = socket.getaddrinfo(towards, port, family, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            own = probe.getsockname()[0]
        if join and ip_address(own).is_loopback:  # Other hosts could not call that.
            with suppress(InvalidArgument):
                return advertised(listening, None)
        return f"[{own}]:{port}" if ":" in own else f"{own}:{port}"
    raise InvalidArgument(
        "this host has no route that tells its address; "
        "give --advertise HOST:PORT, an address of this server that the others can reach"
    )


def _first_hop() -> str:
    """Returns the gateway of the widest IPv4 route, or else an address in its network."""

    def number(field: str) -> int:
        return int.from_bytes(int(field, 16).to_bytes(4, sys.byteorder), "big")

    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    _, network, gateway, *_ = min(rows, key=lambda row: (number(row[7]), int(row[6])))
    return str(IPv4Address(number(gateway) or number(network) + 1))
