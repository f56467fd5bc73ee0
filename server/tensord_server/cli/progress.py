"""A progress bar on stderr, drawn only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensord_server.cli.output import printable

Advance = Callable[[int], None]


@contextmanager
def progress(label: str, total_bytes: int | None = None) -> Iterator[Advance]:
    """Gives a function to call with each count of bytes done. With no total, the bar pulses."""
    if not is_shown():
        yield lambda nbytes: None
        return
    from rich import progress as bars
    from rich.console import Console

    figures: list[bars.ProgressColumn] = [bars.TimeElapsedColumn()]
    if total_bytes is not None:
        figures = [bars.DownloadColumn(binary_units=True), bars.TimeRemainingColumn()]
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *figures,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label), total=total_bytes)
        yield lambda nbytes: bar.advance(task, nbytes)


def is_shown() -> bool:
    return sys.stderr.isatty()
