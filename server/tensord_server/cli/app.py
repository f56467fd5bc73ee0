"""Lists the commands, and turns every failure into one line and an exit status."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from typing import Annotated, Any

import typer

from tensord import TensordError
from tensord_server.cli import (
    check_gpu,
    cluster,
    free,
    names,
    places,
    queues,
    serve,
    snapshot,
    spaces,
    status,
    sync_vllm,
    top,
    transfer,
    versions,
)
from tensord_server.cli.client import client_command
from tensord_server.cli.output import complain

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(serve.serve)
app.command()(free.free)
app.command("check-gpu")(check_gpu.check_gpu)
_CLIENT_COMMANDS: list[list[Callable[..., None]]] = [
    [names.ls, names.stat, names.rm],
    [transfer.load, transfer.save, versions.history, versions.rollback],
    [places.stats, places.pins, places.map_, places.release, places.compact, places.set_capacity],
    [spaces.du, spaces.spaces, spaces.set_space, spaces.remove_space, spaces.touch],
    [top.top, snapshot.snapshot, cluster.cluster, cluster.drop_replica, sync_vllm.sync_vllm],
    [status.status, cluster.drain, queues.queues, queues.delete_queue],
]
for _command in chain.from_iterable(_CLIENT_COMMANDS):
    app.command(_command.__name__.rstrip("_").replace("_", "-"))(client_command(_command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tensord {version('tensord')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """A tensor memory service: named tensors, shared between processes and hosts."""


def run(arguments: list[str]) -> int:
    """Runs a command line and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments or ["--help"], prog_name="tensord", standalone_mode=False)
        print(end="", flush=True)
    except Exception as error:
        usage: Any = error  # Its class is Click's or typer's own, by typer's release.
        if hasattr(usage, "format_message"):
            command = getattr(getattr(usage, "ctx", None), "command_path", "tensord")
            complain(f"{usage.format_message()} (see {command} --help)")
            return int(usage.exit_code)
        if not isinstance(error, BrokenPipeError):
            complain(_describe(error))
        _finish_output()
        return 1
    return int(status or 0)


def _describe(error: Exception) -> str:
    if isinstance(error, TensordError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


def _finish_output() -> None:
    """Drops what stdout does not take, or Python would try again at exit and say so."""
    with suppress(OSError):
        print(end="", flush=True)
        return
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
