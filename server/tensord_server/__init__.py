"""The tensord server. `Server` runs one inside any program; `tensord serve` runs one by itself."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensord_server.rpc.access import ServerTls
    from tensord_server.server import Server

__all__ = ["Server", "ServerTls"]


def __getattr__(name: str) -> object:
    # Imported on first use: the client commands live in this package and need none of it.
    if name in __all__:
        from tensord_server import server

        return getattr(server, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
