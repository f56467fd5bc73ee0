"""`tensord serve`: runs a server until a signal stops it."""

import logging
import os
import signal
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Option

from tensord.addresses import DEFAULT_ADDRESS
from tensord.errors import InvalidArgument
from tensord.limits import MAX_TENSORS
from tensord.sizes import format_size

log = logging.getLogger("tensord_server")


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def serve(
    listen: Annotated[
        str, Option(envvar="TENSORD_LISTEN", metavar="HOST:PORT", help="Where gRPC listens.")
    ] = DEFAULT_ADDRESS,
    place: Annotated[
        list[str] | None,
        Option(
            envvar="TENSORD_PLACE",
            metavar="PLACE=SIZE",
            help="A place and its capacity, such as cpu=8GiB. Repeat it for more places.",
            show_default="cpu, with half of the memory",
        ),
    ] = None,
    socket: Annotated[
        Path | None,
        Option(
            envvar="TENSORD_SOCKET",
            help="The Unix socket for clients on this host.",
            show_default="a private path",
        ),
    ] = None,
    max_tensors: Annotated[
        int, Option(envvar="TENSORD_MAX_TENSORS", help="Refuse names past this many.")
    ] = MAX_TENSORS,
    log_level: Annotated[
        LogLevel,
        Option(
            envvar="TENSORD_LOG_LEVEL",
            case_sensitive=False,
            help="At debug, every refused call is logged.",
        ),
    ] = LogLevel.info,
) -> None:
    """Run a server until SIGINT or SIGTERM."""
    from tensord_server.server import Server

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(log_level.upper())
    places = _parse_places(place or [])
    signals = _catch_signals()
    with Server(places, listen=listen, socket=socket, max_tensors=max_tensors) as server:
        sizes = ", ".join(f"{name} {format_size(size)}" for name, size in server.capacities.items())
        lane = f" and unix:{server.socket_path}" if server.socket_path else ""
        print(f"tensord {version('tensord')} serving {sizes} on {server.address}{lane}", flush=True)
        log.info("stopping on %s", signal.Signals(os.read(signals, 1)[0]).name)
    log.info("stopped")


def _parse_places(options: list[str]) -> dict[str, str]:
    places: dict[str, str] = {}
    for option in options:
        name, equals, size = option.partition("=")
        if not equals:
            raise InvalidArgument(f"--place {option!r} lacks a capacity; write it like cpu=8GiB")
        if name in places:
            raise InvalidArgument(f"the place {name!r} is given twice")
        places[name] = size
    return places


def _catch_signals() -> int:
    """A descriptor that gives each SIGINT's or SIGTERM's number, whichever thread it reaches."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return reader
