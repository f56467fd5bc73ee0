"""The `tensord` command."""

import sys

import typer

from tensord import TensordError
from tensord_server.cli import serve

app = typer.Typer(help="A tensor memory service.", no_args_is_help=True, add_completion=False)
app.command()(serve.serve)
app.callback()(lambda: None)


def main() -> None:
    try:
        app()
    except TensordError as error:
        sys.exit(f"tensord: {error}")
