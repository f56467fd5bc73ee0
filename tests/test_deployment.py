"""The servers that the files in docker/ start can start, under what those files give them."""

import configparser
import os
import re
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, finish, python


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as the image's user")
def test_the_compose_server_starts_on_a_host_that_has_just_rebooted():
    """Docker restarts the server alone, and makes a missing folder of a mount for root."""
    text = (ROOT / "docker/compose.yaml").read_text()
    ((source, target),) = re.findall(r"- (?:&\w+ )?/dev/shm(\S*):(/\S+)", text)
    (folder,) = re.findall(rf"--memory-dir={target}(\S*)", text)
    script = """
        import os
        from tensord_server import Server
        Server({"cpu": "8MiB"}, memory_dir=sys.argv[1] + "/loads-the-modules").stop()
        os.setgid(10001), os.setuid(10001)
        with Server({"cpu": "8MiB"}, memory_dir=sys.argv[2]) as server:
            print(tensord.connect(server.address, transport="grpc").feed("x", [1]).name)
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        os.chmod(shm, 0o1777)
        Path(shm + source).mkdir(0o755, exist_ok=True)
        assert finish(python(script, shm, shm + source + folder)) == "x\n"


def test_the_systemd_unit_has_the_gpus_caches_where_it_may_write():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "docker/tensord.service")
    variables = dict(pair.split("=") for pair in unit["Service"]["Environment"].split())
    writable = Path("/var/cache", unit["Service"]["CacheDirectory"])
    assert {Path(variables[n]).parent for n in ("CUPY_CACHE_DIR", "CUDA_CACHE_PATH")} == {writable}
