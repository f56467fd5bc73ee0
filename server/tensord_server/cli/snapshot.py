"""`tensord snapshot`."""

from dataclasses import asdict

from tensord._common.sizes import format_size
from tensord_server.cli.client import Client
from tensord_server.cli.output import counted


def snapshot(client: Client) -> None:
    """Write the store to the server's data folder."""
    result = client.store.snapshot()
    line = (
        f"saved {counted(result.tensors, 'tensor')} at revision {result.revision}, writing "
        f"{format_size(result.written_bytes)} of {format_size(result.total_bytes)}"
    )
    client.report(asdict(result), [line])
