"""What the allocator needs from a place's raw memory."""

from typing import Protocol

from tensord.dtypes import Array

# Capacity limits committed pages, not addresses. With this many addresses to spare, a large request
# need not wait for a large gap: free pages are decommitted where they lie and committed elsewhere.
ADDRESS_FACTOR = 64


class NeedsHost(Exception):
    """This work cannot be done on a card's memory. `ops.cards` then does it on the host."""


class Backing(Protocol):
    """One reserved address range. Threads call it at once, but never for the same bytes."""

    page_bytes: int
    alignment: int
    span_bytes: int  # The length of the range, in whole pages.
    fd: int | None  # A descriptor through which another process can map the range.

    def commit(self, offset: int, nbytes: int) -> None:
        """Puts memory behind whole pages: behind all of them, or none and raises OutOfMemory."""

    def decommit(self, offset: int, nbytes: int) -> None:
        """Gives whole committed pages back to the system, or keeps them and raises OSError."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies committed bytes. The two ranges may overlap."""

    def view(self, offset: int, nbytes: int) -> Array:
        """Committed bytes as a writable uint8 array. A card's backing raises NeedsHost."""

    def close(self) -> None:
        """Lets go of the range. Pages that other processes map stay theirs."""
