"""`queues` and `delete-queue`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from tensord import QueueStats
from tensord._common.sizes import format_size
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns

_HEADER = "QUEUE", "CAPACITY", "WAITING", "TAKEN", "SET ASIDE", "ACKNOWLEDGED", "STALE", "SIZE"


def queues(client: Client) -> None:
    """List this server's queues, and when each producer last put an item."""
    found = client.store.queues()
    lines = [*columns([_HEADER, *map(_row, found)], right=range(1, 8))] if found else ["no queues"]
    if ages := [
        (x.name, name, f"{age:,.1f} s ago") for x in found for name, age in x.producers.items()
    ]:
        lines += ["", *columns([("QUEUE", "PRODUCER", "LAST PUT"), *ages], right=[2])]
    client.report([asdict(one) for one in found], lines)


def delete_queue(client: Client, name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Delete a queue with its items."""
    client.store.delete_queue(name)
    client.report({"name": name}, [f"deleted the queue {name}"])


def _row(one: QueueStats) -> tuple[str, ...]:
    counts = one.capacity, one.waiting, one.taken, one.set_aside, one.acknowledged, one.stale
    return one.name, *(f"{count:,}" for count in counts), format_size(one.nbytes)
