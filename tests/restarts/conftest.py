import signal
import tempfile
from pathlib import Path

import pytest

from restarts.support import Host


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # For the disk place.
    monkeypatch.setattr(tempfile, "tempdir", None)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        yield Path(parent, "memory")


@pytest.fixture
def make_host(folder, tmp_path):
    """Its servers must log no error."""
    made = []

    def make(*arguments, **options):
        made.append(Host(folder, tmp_path / "log", *arguments, **options))
        made[-1].start()
        return made[-1]

    yield make
    for host in made:
        host.stop(signal.SIGKILL)
        assert "ERROR" not in host.log.read_text()
        assert "Traceback" not in host.log.read_text()


@pytest.fixture
def host(make_host):
    return make_host("--place", "disk=64MiB")
