"""Where a server listens."""

import ipaddress
import re
from pathlib import Path

from tensord.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:7465"
_HOST_PORT = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "HOST:PORT". An IPv6 host stands in brackets."""
    match = _HOST_PORT.fullmatch(str(address).strip())
    if match is None or int(match[3]) > 65535 or not _is_host(match[1], match[2]):
        raise InvalidArgument(f"{address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS}")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_id() -> str:
    """Returns the kernel's boot id, which all its containers share, or "" if it is unknown."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _is_host(bracketed: str | None, name: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(bracketed) if bracketed else name.encode("idna"))
    except ValueError:  # For a name: a label that is empty, or too long.
        return False
