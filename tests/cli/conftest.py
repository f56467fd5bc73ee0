import json
import os

import pytest

from tensord_server.cli.app import run


class Cli:
    """Runs command lines in this process, which spares each one Python's start-up."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        status = run(list(map(str, arguments)))
        return status, *self._capsys.readouterr()

    def __call__(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, err) == (0, "")
        return out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def fails(self, *arguments):
        """The one line of the failure."""
        status, out, err = self.run(*arguments)
        assert status != 0
        assert out == ""
        assert err.startswith("tensord: ")
        assert len(err.splitlines()) == 1
        return err


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TENSORD_") or name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS"):
            monkeypatch.delenv(name)


@pytest.fixture
def transport():
    """The command line picks its own transport, so one is enough for the tests' client."""
    return "local"


@pytest.fixture
def cli(plain_environment, store, capsys, monkeypatch, tmp_path):
    """The command line, in an empty folder, on the server that `store` talks to."""
    monkeypatch.setenv("TENSORD_ADDRESS", store.address)
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)
