"""The tensord server. `Server` runs one inside any program; `tensord serve` runs one by itself."""

from tensord_server.server import Server

__all__ = ["Server"]
