"""Draws a place's reserved pages in address order.

A cell is one page, or as many as it takes for the map to fit. Each state has a glyph as well as
a colour, so the map reads the same in a log.
"""

import math
from typing import NamedTuple

from rich.text import Text

from tensord import PageMap
from tensord._common.sizes import format_size
from tensord_server.cli.output import counted
from tensord_server.defaults import PACKED

_MAX_COLUMNS = 64


class _State(NamedTuple):
    label: str
    style: str
    glyphs: str  # From the emptiest to the fullest.
    ascii_glyph: str


_LIVE = _State("live", "green", "█", "#")
_PARTLY = _State("partly filled", "yellow", "▂▃▄▅▆", "+")
_PINNED = _State("pinned", "magenta", "P", "P")
_CACHED = _State("cached", "blue", "·", ".")


def draw_map(pages: PageMap, width: int = 80, rows: int = 16, *, ascii_only: bool = False) -> Text:
    """A heading, at most `rows` lines of at most `width` cells, and a legend."""
    stats, count = pages.stats, len(pages.pages)
    drawing = Text()
    drawing.append(stats.place, "bold")
    drawing.append(
        f": {format_size(stats.allocated_bytes)} allocated, "
        f"{format_size(stats.reserved_bytes)} reserved of {format_size(stats.capacity_bytes)}"
    )
    if not count:
        return drawing

    def put(state: _State, fill: float) -> None:
        glyphs = state.ascii_glyph if ascii_only else state.glyphs
        drawing.append(glyphs[min(int(fill * len(glyphs)), len(glyphs) - 1)], state.style)

    columns = max(1, min(width, _MAX_COLUMNS))
    per_cell = math.ceil(count / (columns * max(1, rows)))
    for cell, start in enumerate(range(0, count, per_cell)):
        if cell % columns == 0:
            drawing.append("\n")
        live = pages.live_bytes[start : start + per_cell]
        fill = sum(live) / (len(live) * stats.page_bytes)
        if any(pages.pinned_bytes[start : start + per_cell]):
            put(_PINNED, fill)
        else:
            put(_LIVE if fill >= PACKED else _PARTLY if fill else _CACHED, fill)

    drawing.append("\n")
    for state in (_LIVE, _PARTLY, _PINNED, _CACHED):
        put(state, 0.5)
        drawing.append(f" {state.label}  ")
    drawing.append(f"(a cell is {counted(per_cell, 'page')} of {format_size(stats.page_bytes)})\n")
    drawing.append(
        f"{format_size(stats.fragmented_bytes)} fragmented, "
        f"{format_size(stats.releasable_bytes)} releasable, "
        f"{format_size(stats.pinned_bytes)} pinned"
    )
    return drawing
