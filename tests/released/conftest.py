"""The first release, from git history, beside today's code. `make test-released` runs these."""

import io
import os
import subprocess
import tarfile

import pytest

from harness import ROOT, finish, python

RELEASE = "66ad363"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """An environment in which `tensord` and `tensord_server` are the release's."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE, "client", "server"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    environment = os.environ | {"PYTHONPATH": f"{folder}/client:{folder}/server"}
    script = "import tensord_server; print(tensord.__file__, tensord_server.__file__)"
    assert finish(python(script, env=environment)).count(str(folder)) == 2
    return environment
