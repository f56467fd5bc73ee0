"""`tensord top`: each place's map and the processes that pin most, redrawn until Ctrl-C."""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tensord import (
    ClusterInfo,
    DraftInfo,
    InvalidArgument,
    PageMap,
    PlaceStats,
    SpaceInfo,
    Store,
    TensordError,
    Unavailable,
    VersionInfo,
)
from tensord._common.sizes import format_size
from tensord_server.cli.client import Client
from tensord_server.cli.cluster import cluster_lines
from tensord_server.cli.output import columns, counted, printable
from tensord_server.cli.spaces import space_lines
from tensord_server.cli.versions import draft_lines, retained_lines
from tensord_server.defaults import NO_CLUSTER
from tensord_server.pin_summary import Reader, by_reader

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_TIMEOUT_S = 5.0  # After this long, a silent server is reported as such.
_MAX_INTERVAL_S = 86_400
_MAX_MAPPED_PAGES = 1 << 16  # A map costs the server time for each page, at every frame.
_MAP_ROWS = 8
_LINES_A_PLACE = 5  # Besides its map.


@dataclass(frozen=True)
class _Frame:
    places: list[PlaceStats]
    maps: dict[str, PageMap]
    readers: list[Reader]
    drafts: list[DraftInfo]
    retained: list[VersionInfo]
    spaces: list[SpaceInfo]
    cluster: ClusterInfo | None
    cluster_trouble: str


def top(
    client: Client,
    interval: Annotated[
        float, Option(envvar="TENSORD_INTERVAL", metavar="SECONDS", help="Between two frames.")
    ] = 1.0,
) -> None:
    """Watch memory and pins, live. Without a terminal, or with --json, print one frame."""
    from rich.console import Console

    if not 0.1 <= interval <= _MAX_INTERVAL_S:
        raise InvalidArgument(f"--interval takes 0.1 to {_MAX_INTERVAL_S} seconds, not {interval}")
    console = Console()
    with client.connect(timeout=_TIMEOUT_S) as store:
        frame = _look(store, with_maps=not client.as_json)
        if client.as_json:
            data: dict[str, object] = {
                "places": [asdict(stats) for stats in frame.places],
                "readers": [vars(r) | {"largest": r.largest[0].name} for r in frame.readers],
                "drafts": list(map(asdict, frame.drafts)),
                "retained": list(map(asdict, frame.retained)),
                "spaces": list(map(asdict, frame.spaces)),
            }
            client.report(data | ({"cluster": asdict(frame.cluster)} if frame.cluster else {}), [])
        elif sys.stdout.isatty() and not console.is_dumb_terminal:
            _watch(store, console, frame, interval)
        else:
            console.print(_draw(frame, console, math.inf), soft_wrap=True)


def _watch(store: Store, console: "Console", frame: _Frame, interval_s: float) -> None:
    """Redraws until Ctrl-C. While the server is away, the last frame stays, dimmed."""
    from rich.text import Text

    trouble = ""
    with console.screen() as screen:
        while True:
            view = Text(no_wrap=True, overflow="crop")
            view.append(f"tensord at {printable(store.address)}", "bold")
            view.append(f"  {time.strftime('%X')}  every {interval_s:g} s, Ctrl-C quits\n")
            view.append(f"{trouble}\n", "red")
            body = _draw(frame, console, console.height - 2)
            if trouble:
                body.stylize("dim")
            screen.update(view.append(body))
            time.sleep(interval_s)
            try:
                # A server that stands alone counts each question about its cluster as an error.
                is_alone = not (frame.cluster or frame.cluster_trouble or trouble)
                frame, trouble = _look(store, with_maps=True, is_alone=is_alone), ""
            except TensordError as error:
                trouble = f"retrying: {printable(str(error))}"


def _look(store: Store, *, with_maps: bool, is_alone: bool = False) -> _Frame:
    places = [store.stats(name) for name in store.places()]
    maps = {
        stats.place: store.page_map(stats.place)
        for stats in places
        if with_maps and stats.reserved_bytes <= _MAX_MAPPED_PAGES * stats.page_bytes
    }
    readers = [r for stats in places for r in by_reader(stats.place, store.pins(stats.place))]
    readers.sort(key=lambda reader: -reader.nbytes)
    frame = partial(_Frame, places, maps, readers, store.drafts(), store.retained(), store.spaces())
    try:
        return frame(None if is_alone else store.cluster(), "")
    except Unavailable as error:
        return frame(None, "" if NO_CLUSTER in str(error) else str(error))


def _draw(frame: _Frame, console: "Console", height: float) -> "Text":
    from rich.text import Text

    from tensord_server.cli.memory_map import draw_map

    cluster: Iterable[str] = cluster_lines(frame.cluster) if frame.cluster else ()
    if frame.cluster_trouble:
        cluster = [f"cluster: {frame.cluster_trouble}"]
    tables = [
        *_table(cluster, height / 3, "tensord cluster"),
        *_table(space_lines(frame.spaces), height / 6, "tensord spaces"),
        *_table(draft_lines(frame.drafts), height / 6, "--json"),
        *_table(retained_lines(frame.retained), height / 6, "--json"),
    ]
    rows = int(min(_MAP_ROWS, (height - 3 - len(tables)) / len(frame.places) - _LINES_A_PLACE))
    text = Text()
    for stats in frame.places:
        pages = frame.maps.get(stats.place) or PageMap(stats, (), (), ())
        text.append(draw_map(pages, console.width, rows, ascii_only=console.options.ascii_only))
        text.append(
            f"\n{counted(stats.blocks, 'block')}; so far {format_size(stats.moved_bytes)} moved, "
            f"{format_size(stats.copied_bytes)} copied, "
            f"{format_size(stats.spilled_bytes)} spilled\n\n"
        )
    text.append("".join(f"{line}\n" for line in tables))
    room = int(max(1, min(len(frame.readers), height - text.plain.count("\n") - 2)))
    return text.append("\n".join(_reader_lines(frame.readers, room)))


def _table(given: Iterable[str], room: float, rest: str) -> list[str]:
    """The lines that fit, and an empty one after them. `rest` shows the others."""
    lines = list(map(printable, given))
    if len(lines) > (most := max(3, room)):
        lines[int(most) - 1 :] = [f"and more; see {rest}"]
    return [*lines, ""] if lines else []


def _reader_lines(readers: list[Reader], room: int) -> Iterator[str]:
    header = ("PLACE", "PID", "PROCESS", "PINS", "SIZE", "OLDEST", "LARGEST")
    rows = [
        (
            reader.place,
            str(reader.pid or "-"),
            reader.process,
            f"{reader.pins:,}",
            format_size(reader.nbytes),
            str(timedelta(seconds=int(reader.oldest_seconds))),
            reader.largest[0].name or "(an expression)",
        )
        for reader in readers[:room]
    ]
    yield from columns([header, *rows], right=[1, 3, 4, 5]) if rows else ["no pins"]
    if len(readers) > room:
        yield f"and {len(readers) - room:,} more; see tensord pins"
