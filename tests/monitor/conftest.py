import http.client
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensord
from tensord_server import Server


class Site:
    """A server in this process with `http` on, and ways to ask it."""

    def __init__(self, server, cleanup):
        self.server = server
        self.address = server.http_address
        self._cleanup = cleanup

    def connect(self, **options):
        return self._cleanup.enter_context(tensord.connect(self.server.address, **options))

    def get(self, path, method="GET", context=None, **headers):
        if context is None:
            connection = http.client.HTTPConnection(self.address, timeout=30)
        else:
            connection = http.client.HTTPSConnection(self.address, timeout=30, context=context)
        with closing(connection):
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            text = reply.read().decode()
            return SimpleNamespace(status=reply.status, headers=reply.headers, text=text)

    def metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.get("/metrics", **headers or {}).text)
        samples = [sample for family in families for sample in family.samples]
        return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(places=None, **options):
            server = Server(places or {"cpu": "64MiB"}, **{"http": "127.0.0.1:0"} | options)
            return Site(cleanup.enter_context(server), cleanup)

        yield start


@pytest.fixture
def site(start):
    return start()
