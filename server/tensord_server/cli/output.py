"""Text for people. Names come from files and from other clients, so they are never markup."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len

# Controls, line separators, the marks that reorder text, and the bytes of a non-UTF-8 file name.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would act on spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def complain(message: str) -> None:
    print(f"tensord: {printable(message)}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def columns(rows: Iterable[Sequence[str]], *, right: Collection[int] = ()) -> Iterator[str]:
    """Lays out a table with one line a row, never wrapped or cut, so that grep finds names."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for position, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if position in right else cell + padding)
        yield "  ".join(cells).rstrip(" ")
