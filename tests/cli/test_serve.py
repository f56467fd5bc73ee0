"""`tensord serve` as a process."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

import tensord
from harness import MIB, TENSORD, ServerProcess, run_command


def refusal(*arguments):
    done = run_command("serve", *arguments)
    assert done.returncode != 0
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_starts_with_a_line_and_stops_cleanly(how):
    server = ServerProcess(capacity="64MiB", stderr=subprocess.PIPE)
    with server, server.process.stderr as log, tensord.connect(server.address) as store:
        pattern = r"tensord \S+ serving cpu 64\.0 MiB on 127\.0\.0\.1:\d+ and unix:\S+\n"
        assert re.fullmatch(pattern, server.banner)
        store.feed("x", 1)
        assert server.stop(how) == 0
        assert f"stopping on {how.name}" in log.read()
    assert not Path(server.socket_path).exists()


def test_variables_stand_for_options(tmp_path):
    variables = {
        "TENSORD_LISTEN": "127.0.0.1:0",
        "TENSORD_PLACE": "cpu=32MiB",
        "TENSORD_SOCKET": str(tmp_path / "s"),
        "TENSORD_MAX_TENSORS": "1",
        "TENSORD_LOG_LEVEL": "ERROR",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([TENSORD, "serve"], env=os.environ | variables, **pipes) as process:
        try:
            assert ":7465 " not in process.stdout.readline()
            with tensord.connect(f"unix:{tmp_path / 's'}") as store:
                assert store.stats().capacity_bytes == 32 * MIB
                store.feed("a", 1)
                with pytest.raises(tensord.TensordError, match="1"):
                    store.feed("b", 1)
        finally:
            process.terminate()
        assert process.communicate() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--place", "cpu"], "cpu=8GiB"),
        (["--place", "cpu=lots"], "lots"),
        (["--place", "moon=1GiB"], "moon"),
        (["--place", "cpu=1MiB"], "MiB"),
        (["--place", "cpu=64MiB", "--place", "CPU=32MiB"], "twice"),
        (["--listen", "127.0.0.1"], "127.0.0.1"),
        (["--listen", "127.0.0.1:99999"], "99999"),
        (["--log-level", "loud"], "loud"),
    ],
)
def test_a_bad_option_is_one_line(arguments, cause):
    assert cause in refusal("--listen", "127.0.0.1:0", *arguments)


def test_a_second_server_leaves_the_first_alone(tmp_path):
    with ServerProcess("--socket", tmp_path / "s") as first:
        assert first.address in refusal("--listen", first.address)
        assert first.socket_path in refusal("--listen", "127.0.0.1:0", "--socket", tmp_path / "s")
        for address in (first.address, f"unix:{first.socket_path}"):
            with tensord.connect(address) as store:
                assert store.feed("x", 7).fetch() == 7


def test_the_socket_of_a_killed_server_is_reused(tmp_path):
    path = tmp_path / "s"
    ServerProcess("--socket", path).stop(signal.SIGKILL)
    assert path.is_socket()
    with ServerProcess("--socket", path), tensord.connect(f"unix:{path}") as store:
        assert store.feed("x", 7).fetch() == 7
