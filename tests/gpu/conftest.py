import gc

import pytest

import tensord
from gpu.gpus import OnGpu, doubled, need_a_gpu
from harness import until
from tensord_server import Server


@pytest.fixture(scope="module", params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def double(request):
    """The driver's double, or None in the run on a real GPU."""
    if request.param == "gpu":
        need_a_gpu()
        yield None
    else:
        with doubled() as driver:
            yield driver


@pytest.fixture(scope="module")
def server(double):
    places = {"cpu": "256MiB", "gpu:0": "256MiB", "gpu_pinned": "64MiB", "disk": "64MiB"}
    with Server(places | ({"gpu:1": "64MiB"} if double else {})) as running:
        yield running


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def store(server, transport, double):
    """Its default place is gpu:0. After the test, every place must come back to empty."""
    with tensord.connect(server.address, transport=transport) as client:
        if any(client.stats(place).allocated_bytes for place in client.places()):
            gc.collect()
            until(lambda: not any(client.stats(p).allocated_bytes for p in client.places()))
        yield OnGpu(client._link)
        names = [*client, *(version.prefix for version in client.retained())]
        for top in {name.partition("/")[0] for name in names}:
            client.delete_all(top)
    assert not double or double.broken == []
