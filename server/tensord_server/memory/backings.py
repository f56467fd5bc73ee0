"""Makes the backing that a place's name asks for."""

from pathlib import Path

from tensord._common.cuda import Driver
from tensord._common.places import gpu_ordinal
from tensord._common.sizes import format_sizes
from tensord.errors import InvalidArgument, TensordError
from tensord_server.memory.backing import Backing
from tensord_server.memory.device import DeviceBacking
from tensord_server.memory.disk import DiskBacking
from tensord_server.memory.host import HostBacking, host_backing
from tensord_server.memory.pinned import PinnedBacking

MIN_PAGES = 4


def open_backing(
    place: str, capacity_bytes: int, disk_folder: Path | None, pinning_gpu: int = 0
) -> Backing:
    """`gpu_pinned` serves every GPU, but needs a context on one: `pinning_gpu`."""
    check_capacity(place, capacity_bytes, HostBacking.page_bytes)
    if place == "cpu":
        return host_backing(capacity_bytes)
    if place == "disk":
        return DiskBacking(capacity_bytes, disk_folder)
    try:
        if (ordinal := gpu_ordinal(place)) is None:
            pinned: HostBacking = PinnedBacking(Driver().gpu(pinning_gpu), capacity_bytes)
            return pinned
        return DeviceBacking(Driver().gpu(ordinal), capacity_bytes)
    except TensordError as error:
        raise type(error)(f"cannot serve {place}: {error}") from error


def check_capacity(place: str, capacity_bytes: int, page_bytes: int) -> None:
    if capacity_bytes < MIN_PAGES * page_bytes:
        least, given = format_sizes(MIN_PAGES * page_bytes, capacity_bytes)
        raise InvalidArgument(
            f"{place} needs a capacity of at least {least} ({MIN_PAGES} pages), not {given}"
        )
