"""The errors that tensord raises, on the server and in the client alike.

Each derives from `TensordError` and from the builtin that a caller would expect to catch.
`reason` is its name on the wire, and `status` the name of its gRPC status code.
"""

from typing import ClassVar


class TensordError(Exception):
    """The base of all tensord errors. Raised as itself, it is a fault in the server."""

    reason: ClassVar[str] = "INTERNAL"
    status: ClassVar[str] = "INTERNAL"

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class NotFound(TensordError, KeyError):
    """No tensor or set has the name."""

    reason = status = "NOT_FOUND"


class AlreadyExists(TensordError):
    """The name is taken."""

    reason = status = "ALREADY_EXISTS"


class InvalidArgument(TensordError, ValueError):
    """The request is wrong, or past a limit."""

    reason = status = "INVALID_ARGUMENT"


class NotAllocated(TensordError):
    """The tensor has meta but no memory."""

    reason = "NOT_ALLOCATED"
    status = "FAILED_PRECONDITION"


class Conflict(TensordError):
    """`if_revision` did not match, a live mapping is in the way, or a cluster set is."""

    reason = "CONFLICT"
    status = "ABORTED"


class OutOfMemory(TensordError, MemoryError):
    """The place has no room, even after Release and Compact."""

    reason = "OUT_OF_MEMORY"
    status = "RESOURCE_EXHAUSTED"


class Unavailable(TensordError, ConnectionError):
    """The server cannot be reached or cannot take the call."""

    reason = status = "UNAVAILABLE"


class Stopping(Unavailable):
    """The server is stopping. A client may wait for the next one, and else raises Unavailable."""

    reason = "STOPPING"


class Incompatible(Unavailable):
    """The client and the server speak different protocols, so trying again cannot help."""

    reason = "INCOMPATIBLE"
    status = "FAILED_PRECONDITION"


class Timeout(TensordError, TimeoutError):
    """A wait, or the client's limit for a call, ran out."""

    reason = "TIMEOUT"
    status = "DEADLINE_EXCEEDED"


class PermissionDenied(TensordError, PermissionError):
    """The caller may not do this."""

    reason = status = "PERMISSION_DENIED"


REASON_METADATA = "tensord-reason"
_KINDS: list[type[TensordError]] = [*TensordError.__subclasses__(), Stopping, Incompatible]
_BY_REASON = {kind.reason: kind for kind in _KINDS}


def from_reason(reason: str, message: str) -> TensordError:
    """The error that the server raised, from its form on the wire."""
    return _BY_REASON.get(reason, TensordError)(message)
