"""`stats`, `pins`, `map`, `release`, `compact` and `set-capacity`: the commands about places.

All but the last act on one place or on all of them, and their JSON is a list either way.
"""

from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated, TypeVar

from typer import Argument, Option

from tensord import CompactResult, PinInfo, Store
from tensord._common.places import parse_place
from tensord._common.sizes import format_size, parse_size
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns
from tensord_server.cli.progress import progress

T = TypeVar("T")
Place = Annotated[
    str | None, Argument(metavar="PLACE", help="Such as cpu.", show_default="every place")
]


def _ask(client: Client, place: str | None, call: Callable[[Store, str], T]) -> dict[str, T]:
    chosen = [] if place is None else [parse_place(place)]
    return {name: call(client.store, name) for name in chosen or client.store.places()}


def stats(client: Client, place: Place = None) -> None:
    """Show how much memory is allocated, reserved, pinned and fragmented."""
    records = [asdict(found) for found in _ask(client, place, Store.stats).values()]
    rows = [
        [
            key.removesuffix("_bytes").replace("_", " "),
            *(format_size(r[key]) if key.endswith("_bytes") else str(r[key]) for r in records),
        ]
        for key in records[0]
    ]
    client.report(records, columns(rows, right=range(1, len(records) + 1)))


def pins(client: Client, place: Place = None) -> None:
    """Show which process pins what, oldest first."""
    found = [(name, pin) for name, held in _ask(client, place, Store.pins).items() for pin in held]
    header = ("PLACE", "PID", "PROCESS", "SIZE", "AGE", "STATE", "NAME")
    rows = [(name, *_pin_cells(pin)) for name, pin in found]
    client.report(
        [{"place": name, **asdict(pin)} for name, pin in found],
        columns([header, *rows], right=[1, 3, 4]) if rows else ["no pins"],
    )


def _pin_cells(pin: PinInfo) -> tuple[str, ...]:
    return (
        str(pin.pid or "-"),
        pin.process,
        format_size(pin.nbytes),
        str(timedelta(seconds=int(pin.age_seconds))),
        ("mutable" if pin.mutable else "read") + (",deleted" if pin.deleted else ""),
        pin.name or "(an expression)",
    )


def map_(client: Client, place: Place = None) -> None:
    """Draw the reserved pages: live, partly filled, pinned and cached."""
    from rich.console import Console

    from tensord_server.cli.memory_map import draw_map

    maps = _ask(client, place, Store.page_map)
    if client.as_json:
        client.report([{"place": name, **asdict(found)} for name, found in maps.items()], [])
        return
    console = Console()
    for position, found in enumerate(maps.values()):
        if position:
            console.print()
        console.print(draw_map(found, console.width, ascii_only=console.options.ascii_only))


def release(client: Client, place: Place = None) -> None:
    """Give the pages with no live byte back to the system."""
    results = _ask(client, place, Store.release).items()
    client.report(
        [{"place": name, **asdict(result)} for name, result in results],
        [f"{name}: released {format_size(result.released_bytes)}" for name, result in results],
    )


def compact(
    client: Client,
    place: Place = None,
    max_bytes: Annotated[
        str | None,
        Option(
            envvar="TENSORD_MAX_BYTES",
            metavar="SIZE",
            help="Move no more than this in each place, such as 256MiB.",
            show_default="no limit",
        ),
    ] = None,
) -> None:
    """Pack the blocks, then release."""
    budget = None if max_bytes is None else parse_size(max_bytes)
    with progress("compacting"):
        results = _ask(client, place, lambda store, name: store.compact(name, max_bytes=budget))
    client.report(
        [{"place": name, **asdict(result)} for name, result in results.items()],
        [f"{name}: {_outcome(result)}" for name, result in results.items()],
    )


def set_capacity(
    client: Client,
    place: Annotated[str, Argument(metavar="PLACE", help="Such as cpu.")],
    size: Annotated[str, Argument(metavar="SIZE", help="Such as 8GiB.")],
) -> None:
    """Grow or shrink a place, until the server stops."""
    with progress("resizing"):
        found = client.store.set_capacity(place, size)
    capacity, used = format_size(found.capacity_bytes), format_size(found.allocated_bytes)
    note = f"to keep it, give the next server --place {found.place}={size}"
    client.report(asdict(found), [f"{found.place}: {used} of {capacity} allocated; {note}"])


def _outcome(result: CompactResult) -> str:
    text = f"moved {format_size(result.moved_bytes)}, released {format_size(result.released_bytes)}"
    if result.pinned_bytes:
        text += f", passed over {format_size(result.pinned_bytes)} pinned (see tensord pins)"
    return text
