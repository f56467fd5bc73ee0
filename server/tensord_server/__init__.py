"""The tensord server. `Server` runs one inside any program; `tensord serve` runs one by itself."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensord_server.server import Server

__all__ = ["Server"]


def __getattr__(name: str) -> object:
    # Imported on first use: the client commands live in this package and need none of it.
    if name == "Server":
        from tensord_server.server import Server

        return Server
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
