"""Who pins what, by process, for the page and for `tensord top`."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from tensord.results import PinInfo

_PINS_NAMED = 3


@dataclass(frozen=True)
class Reader:
    """One process's pins in one place."""

    place: str
    pid: int
    process: str
    pins: int
    nbytes: int
    deleted_bytes: int
    oldest_seconds: float
    largest: list[PinInfo]


def by_reader(place: str, pins: Iterable[PinInfo]) -> list[Reader]:
    owners: dict[tuple[int, str], list[PinInfo]] = {}
    for pin in pins:
        owners.setdefault((pin.pid, pin.process), []).append(pin)
    return [
        Reader(
            place,
            *owner,
            pins=len(held),
            nbytes=sum(pin.nbytes for pin in held),
            deleted_bytes=sum(pin.nbytes for pin in held if pin.deleted),
            oldest_seconds=max(pin.age_seconds for pin in held),
            largest=heapq.nlargest(_PINS_NAMED, held, key=attrgetter("nbytes")),
        )
        for owner, held in owners.items()
    ]
