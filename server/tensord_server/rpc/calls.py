"""What a handler knows of its caller, and how every shell runs a handler."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensord.errors import TensordError
from tensord_server.memory.holders import Owner
from tensord_server.memory.transfer import Target
from tensord_server.rpc.access import Grant
from tensord_server.rpc.clients import Client
from tensord_server.store.leases import Lease
from tensord_server.store.store import Store

# gRPC counts an error's text as metadata, of which a stock client takes 8 KiB, percent-encoded.
_MAX_ERROR_BYTES = 2000

log = logging.getLogger(__name__)


class Caller(Protocol):
    lane: str
    grant: Grant
    client: Client
    maps_writable: bool  # It has a descriptor through which it can write to the places.

    @property
    def owner(self) -> Owner:
        """The process that this call's pins belong to."""

    def receive(self, targets: Sequence[Target]) -> None:
        """Has the caller fill the targets, and makes sure that it has no more to send."""

    def watch(self, lease: Lease) -> bool:
        """Has a lease last as long as the caller does, if this lane can tell."""

    def is_there(self) -> bool:
        """Says whether the caller still waits for the reply."""


# It returns a message, or `Readings` for its shell to send as a download.
Handler = Callable[[Store, Any, Caller], Any]


def failure(method: str, error: Exception) -> tuple[type[TensordError], str]:
    """The kind of error to report, and its text. Faults of our own are logged."""
    if not isinstance(error, TensordError):
        log.error("%r failed", method, exc_info=error)
        error = TensordError(f"{method} failed in the server with {error!r}; see its log")
    log.debug("%r: %s: %r", method, error.reason, str(error))
    return type(error), str(error).encode()[:_MAX_ERROR_BYTES].decode(errors="ignore")
