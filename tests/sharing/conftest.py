import pytest

import tensord
from tensord_server import Server


@pytest.fixture
def embedded(transport):
    """A client of a server in this process, and a function that counts its parked waits."""
    with (
        Server({"cpu": "256MiB"}) as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        yield store, lambda: len(server._store.waits)
