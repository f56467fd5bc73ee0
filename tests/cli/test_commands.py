"""The commands about names and places, and how any command ends."""

import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import typer

import tensord
from harness import KIB, MIB, PAGE, TENSORD, finish, python, until
from tensord_server import Server
from tensord_server.cli.app import app
from tensord_server.cli.memory_map import draw_map


def test_ls_lists_whole_segments(cli, store):
    store.feed("a/x", np.zeros((2, 3), np.float32))
    store.feed("ab", ["word"])
    store.declare("a/later", (-1, 4), "bfloat16")
    assert cli("ls", "a").splitlines() == [
        "NAME     DTYPE     SHAPE    PLACE      SIZE",
        "a/later  bfloat16  [-1, 4]  cpu    declared",
        "a/x      float32   [2, 3]   cpu        24 B",
        "2 tensors, 24 B",
    ]
    assert [(t["name"], t["dtype"]) for t in cli.json("ls")] == [
        ("a/later", "bfloat16"),
        ("a/x", "float32"),
        ("ab", "string"),
    ]
    assert cli.json("ls", "none") == []


def test_stat(cli, store):
    tensor = store.feed("a/x", np.zeros((5, 2), np.int16), lod=[[0, 2, 5]], ttl=600)
    store.feed("words", ["a"])
    record = cli.json("stat", "a/x")
    assert (record["shape"], record["lod"]) == ([5, 2], [[0, 2, 5]])
    assert record["revision"] == tensor.revision
    assert "lod 0     [0, 2, 5]" in cli("stat", "a/x")
    assert "dtype     string" in cli("stat", "words")
    assert "tensord ls a" in cli.fails("stat", "a")
    assert "'nope'" in cli.fails("stat", "nope")


def test_rm(cli, store):
    for name in ("a/x", "a/y/z", "ab", "c", "d"):
        store.feed(name, 1)
    assert "-r" in cli.fails("rm", "c", "a")
    assert "-r" in cli.fails("rm", "a/")
    assert "'nope'" in cli.fails("rm", "-r", "a", "nope")
    cli.fails("rm", "-r", "")
    assert len(store.list()) == 5
    assert cli("rm", "c", "d", "c") == "deleted 2 tensors\n"
    assert cli.json("rm", "--recursive", "a/", "a/y") == {"deleted": 2}
    assert list(store) == ["ab"]


def test_names_stay_text(cli, store):
    name = "[bold red]:smile:[/]" + "x" * 300
    store.feed(name, 1)
    store.feed("evil\u202etxt", 1)
    listing = cli("ls")
    assert name in listing
    assert "evil\\u202etxt" in listing
    assert "\\x1b[2J\\nx" in cli.fails("load", "\x1b[2J\nx", "p")


def test_place_commands(cli, monkeypatch):
    with Server({"cpu": "64MiB"}) as server, tensord.connect(server.address) as store:
        monkeypatch.setenv("TENSORD_ADDRESS", server.address)
        assert cli("pins") == "no pins\n"
        assert cli("map") == "cpu: 0 B allocated, 0 B reserved of 64.0 MiB\n"
        for number in range(32):
            store.feed(f"t/{number}", np.full(512 * KIB, number, np.uint8))
        for number in (*range(5, 28, 2), *range(28, 32)):
            store.delete(f"t/{number}")
        held = store.fetch("t/4")

        assert cli("map", " CPU").splitlines()[1] == "█P▄▄▄▄▄·"
        assert cli.json("map")[0]["live_bytes"] == [PAGE, *[MIB] * 6, 0]
        [pin] = cli.json("pins")
        assert (pin["place"], pin["pid"], pin["name"]) == ("cpu", os.getpid(), "t/4")
        assert cli("pins", "cpu").splitlines()[1].split()[-2:] == ["read", "t/4"]
        assert cli.json("stats")[0]["allocated_bytes"] == 8 * MIB
        assert ["reserved", "16.0", "MiB"] in [line.split() for line in cli("stats").splitlines()]

        assert cli("release") == "cpu: released 2.0 MiB\n"
        assert cli.json("compact", "--max-bytes", "0")[0]["moved_bytes"] == 0
        assert 0 < cli.json("compact", "--max-bytes", "1MiB")[0]["moved_bytes"] <= MIB
        assert "passed over 512.0 KiB pinned" in cli("compact", "cpu")
        assert store.stats().reserved_bytes <= 10 * MIB
        assert (held == 4).all()


@pytest.mark.parametrize("count", [1, 640, 641, 1_000_000])
def test_the_picture_fits_any_place(store, count):
    stats = replace(store.stats(), page_bytes=PAGE)
    pinned = (*[0] * (count - 1), 64)
    pages = tensord.PageMap(stats, tuple(range(count)), (PAGE,) * count, pinned)
    picture = draw_map(pages, 40, 16, ascii_only=True)
    rows = picture.plain.splitlines()[1:-2]
    assert picture.plain.isascii()
    assert len(rows) <= 16
    assert max(map(len, rows)) <= 40
    assert "".join(rows).lstrip("#") == "P"
    assert {"green", "magenta"} <= {span.style for span in picture.spans}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["frobnicate"], "frobnicate"),
        (["ls", "--frob"], "--frob"),
        (["stat"], "NAME"),
        (["ls", "a", "b"], "tensord ls --help"),
        (["ls", "a//b"], "not a name"),
        (["stat", "\udcff"], "udcff"),
        (["stats", "moon"], "moon"),
        (["release", "gpu:7"], "gpu:7"),
        (["compact", "--max-bytes", "lots"], "lots"),
        (["ls", "--address", "unix:no-such-socket"], "no-such-socket"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, cause):
    assert cause in cli.fails(*arguments)


def test_no_server(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert address in cli.fails("ls", "--address", address)


def test_version_and_help(cli):
    assert cli("--version") == f"tensord {version('tensord')}\n"
    assert "compact" in cli()


def test_every_option_has_a_variable_of_its_own(cli, monkeypatch):
    variables = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [p for p in command.params if p.param_type_name == "option"]
        assert all(option.envvar.startswith("TENSORD_") for option in options)
        variables[name] = {option.envvar for option in options}
    assert "TENSORD_PLACE" in variables.pop("serve")
    assert variables.pop("free") == set()  # It is no client, and nor is the next.
    assert variables.pop("check-gpu") == {"TENSORD_GPU", "TENSORD_SIZE"}
    for names in variables.values():
        assert {"TENSORD_ADDRESS", "TENSORD_JSON"} <= names
        assert "TENSORD_PLACE" not in names
    monkeypatch.setenv("TENSORD_JSON", "1")
    assert cli("ls") == "[]\n"


def test_client_commands_do_not_load_the_server():
    script = """
        import tensord_server.cli.app
        print([m for m in ("tensord_server.server", "pyarrow", "torch") if m in sys.modules])
    """
    assert finish(python(script)) == "[]\n"


@pytest.mark.parametrize("command", ["ls", "map"])
def test_a_closed_pipe_is_quiet(cli, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([TENSORD, command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_full_disk_is_one_line(cli):
    with open("/dev/full", "w") as full:
        done = subprocess.run([TENSORD, "ls"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "tensord: No space left on device\n")


def test_ctrl_c_is_quiet(cli, store):
    def opened():  # It succeeds once the command is reading.
        assert process.poll() is None, process.stderr.read()
        with suppress(OSError):
            return os.open("slow.txt", os.O_WRONLY | os.O_NONBLOCK)

    os.mkfifo("slow.txt")
    process = subprocess.Popen([TENSORD, "load", "slow.txt", "t"], stderr=subprocess.PIPE)
    with open(until(opened), "w"):
        process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert "t" not in store


def test_a_terminal_gets_progress_with_names_as_text(cli, store):
    np.save("[red]x.npy", np.ones(3 * MIB, np.uint8))
    master, terminal = pty.openpty()
    process = subprocess.Popen(
        [TENSORD, "load", "[red]x.npy", "x"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100"},
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # How Linux says that the terminal has closed.
        while chunk := os.read(master, 65536):
            shown += chunk
    os.close(master)
    assert process.communicate()[0] == b"loaded 1 tensor, 3.0 MiB, as x\n"
    assert b"reading [red]x.npy" in shown
    assert b"3.0/3.0 MiB" in shown
    assert "x" in store
