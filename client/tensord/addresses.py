"""Where a server listens."""

import re

from tensord.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:7465"
_HOST_PORT = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "HOST:PORT". An IPv6 host stands in brackets."""
    match = _HOST_PORT.fullmatch(address.strip())
    if match is None or int(match[3]) > 65535:
        raise InvalidArgument(f"{address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS}")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
