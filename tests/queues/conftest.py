import pytest

import tensord
from tensord_server import Server


@pytest.fixture
def server():
    with Server({"cpu": "64MiB"}, http="127.0.0.1:0") as running:
        yield running


@pytest.fixture
def store(server, transport):
    with tensord.connect(server.address, transport=transport) as client:
        yield client
