"""`tensord snapshot`."""

from dataclasses import asdict

from tensord.sizes import format_size
from tensord_server.cli.client import Client


def snapshot(client: Client) -> None:
    """Write the store to the server's data folder."""
    with client.connect() as store:
        result = store.snapshot()
    line = (
        f"saved {result.tensors} tensors at revision {result.revision}, writing "
        f"{format_size(result.written_bytes)} of {format_size(result.total_bytes)}"
    )
    client.report(asdict(result), [line])
