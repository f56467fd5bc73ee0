"""`tensord top`, and how the commands show a server with a data folder."""

import os
import pty
import select
import signal
import subprocess

import pytest

import tensord
from harness import MIB, TENSORD, ServerProcess, until


def test_without_a_terminal_there_is_one_frame(cli, store):
    held = store.create("[red]a\u202eb", 4 * MIB, "uint8").fetch()
    out = cli("top")
    assert out.count("cpu: 4.0 MiB allocated") == 1
    assert "PP" in out
    assert "\x1b" not in out
    reader = out.splitlines()[-1].split()
    assert (reader[1], reader[-1]) == (str(os.getpid()), "[red]a\\u202eb")
    del held


def test_json_sums_the_pins_of_a_process(cli, store):
    held = [store.create(name, size * MIB, "uint8").fetch() for name, size in (("a", 1), ("b", 2))]
    frame = cli.json("top")
    assert frame["places"] == cli.json("stats")
    (reader,) = frame["readers"]
    assert (reader["pid"], reader["pins"], reader["nbytes"]) == (os.getpid(), 2, 3 * MIB)
    assert reader["largest"] == "b"
    del held


@pytest.mark.parametrize("interval", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_interval(cli, interval):
    assert "--interval" in cli.fails("top", "--interval", interval)


def test_no_server_at_the_start_is_an_error(cli, tmp_path):
    assert "no tensord server" in cli.fails("top", "--address", f"unix:{tmp_path}/none")


def test_on_a_terminal_it_follows_the_server_through_a_restart(tmp_path):
    path = tmp_path / "s"
    screen, terminal = pty.openpty()

    def shows(text):
        seen = bytearray()

        def has_come():
            while select.select([screen], [], [], 0)[0]:
                seen.extend(os.read(screen, 1 << 16))
            return text.encode() in seen

        until(has_come)

    with ServerProcess("--socket", path, capacity="64MiB") as first:
        top = subprocess.Popen(
            [TENSORD, "top", "--interval", "0.1", "--address", f"unix:{path}"],
            stdout=terminal,
            stderr=subprocess.PIPE,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
        )
        try:
            shows("of 64.0 MiB")
            with tensord.connect(first.address) as store:
                store.create("x", 4 * MIB, "uint8")
            shows("4.0 MiB allocated")
            first.stop(signal.SIGKILL)
            shows("retrying")
            with ServerProcess("--socket", path, capacity="32MiB"):
                shows("of 32.0 MiB")
                top.send_signal(signal.SIGINT)
                shows("\x1b[?1049l")  # Back from the alternate screen.
            assert (top.communicate(timeout=60)[1], top.returncode) == (b"", 130)
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)


def test_spilled_tensors_and_snapshots(cli, tmp_path, monkeypatch):
    options = ("--place", "disk=64MiB", "--data-dir", tmp_path / "data")
    with ServerProcess(*options, capacity="32MiB") as server:
        monkeypatch.setenv("TENSORD_ADDRESS", server.address)
        with tensord.connect() as store:
            store.create("old", 20 * MIB, "uint8")
            store.create("new", 20 * MIB, "uint8")
        assert ["cpu (spilled)" in line for line in cli("ls").splitlines()[1:3]] == [False, True]
        assert "cpu (spilled)" in cli("stat", "old")
        assert cli.json("stat", "old")["spilled"]
        assert "20.0 MiB spilled" in cli("top")
        assert cli("snapshot").startswith("saved 2 tensors at revision ")
