"""Keeps a port that the operator has named from being handed out as "any free one"."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def reserved(host: str, port: int) -> Iterator[None]:
    """Binds each of the host's addresses until the block ends, or raises OSError."""
    addresses = set(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    lacking = 0
    with ExitStack() as held:
        for family, kind, _, _, address in addresses:
            try:
                holder = held.enter_context(socket.socket(family, kind))
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(address)
            except OSError as error:
                # `localhost` names ::1 even where there is no IPv6.
                lacking += 1
                is_absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not is_absent or lacking == len(addresses):
                    raise
        yield
