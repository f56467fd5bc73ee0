"""Makes the backing that a place's name asks for."""

from pathlib import Path

from tensord.errors import InvalidArgument
from tensord.sizes import format_size
from tensord_server.memory.backing import Backing
from tensord_server.memory.disk import DiskBacking
from tensord_server.memory.host import HostBacking, host_backing

MIN_PAGES = 4


def open_backing(place: str, capacity_bytes: int, disk_folder: Path | None) -> Backing:
    check_capacity(place, capacity_bytes, HostBacking.page_bytes)
    if place == "cpu":
        return host_backing(capacity_bytes)
    if place == "disk":
        return DiskBacking(capacity_bytes, disk_folder)
    raise InvalidArgument(f"this release cannot serve the place {place}; use cpu or disk")


def check_capacity(place: str, capacity_bytes: int, page_bytes: int) -> None:
    if capacity_bytes < MIN_PAGES * page_bytes:
        raise InvalidArgument(
            f"{place} needs a capacity of at least {format_size(MIN_PAGES * page_bytes)} "
            f"({MIN_PAGES} pages), not {format_size(capacity_bytes)}"
        )
