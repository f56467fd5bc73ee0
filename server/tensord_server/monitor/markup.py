"""The pieces of HTML that all of the page's sections use."""

from collections.abc import Collection, Iterable, Sequence
from html import escape

_SHOWN_CHARACTERS = 200  # Of a name.


def table(header: Sequence[str], rows: Iterable[Sequence[str]], figures: Collection[int]) -> str:
    """The cells are HTML already."""

    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="figure"' * (column in figures) for column in range(len(cells))]
        return "".join(f"<{tag}{k}>{cell}</{tag}>" for k, cell in zip(kinds, cells, strict=True))

    lines = [line("th", header), *(line("td", row) for row in rows)]
    return "<table>" + "".join(f"<tr>{cells}</tr>\n" for cells in lines) + "</table>"


def code(text: str) -> str:
    """A client's text, with markup escaped and whatever is invisible spelled out."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:_SHOWN_CHARACTERS]}…"
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return f"<code>{escape(visible)}</code>"
