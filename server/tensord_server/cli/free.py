"""`tensord free`: gives a memory folder up."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tensord._common.sizes import format_size
from tensord_server.cli.output import printable


def free(
    folder: Annotated[Path, Argument(metavar="DIR", help="As it was given to --memory-dir.")],
) -> None:
    """Delete all tensors in a memory folder, for good. Its server must have stopped."""
    from tensord_server.persistence import memory_dir

    freed, kept = memory_dir.free(folder)
    rest = f"; clients keep {format_size(kept)} until they drop their arrays" if kept else ""
    print(printable(f"freed {format_size(freed)} in {folder}{rest}"))
