"""`du`, `ls`, `touch`, and the commands that set policies and capacities."""

import numpy as np
import pytest

import tensord
from harness import MIB, run_command


def test_du_and_ls_count_what_is_held(cli, store):
    store.create("t", 6 * MIB, "uint8")[:10].save("b/slice")
    store.delete("t")
    store.publish("a", {"embed": (tied := np.ones(MIB, np.uint8)), "head": tied})
    lines = cli("ls").splitlines()
    assert lines[2].endswith("1.0 MiB  shares memory with a/embed")
    assert lines[3].endswith("10 B  holds 6.0 MiB")
    assert lines[4] == "3 tensors, 7.0 MiB"
    assert [line.split()[:4] for line in cli("du").splitlines()[1:]] == [
        ["b", "1", "6.0", "MiB"],
        ["a", "2", "1.0", "MiB"],
        ["total", "3", "7.0", "MiB"],
    ]
    assert cli.json("du", "a")["children"]["a/head"]["held_bytes"] == MIB
    assert cli("touch", "a", "--ttl", 100) == "touched 2 tensors\n"
    assert store["a/head"].info.ttl > 50


def test_spaces_and_capacities(cli, store):
    assert cli("spaces") == "no spaces\n"
    try:
        assert "2.0 GiB  yes" in cli("set-space", "[red]c", "--quota", "2GiB", "--evict")
        assert cli.json("spaces") == cli.json("top")["spaces"] != []
        assert "[red]c" in cli("top")
        assert "not a size" in cli.fails("set-space", "c", "--quota", "much")
        assert "has no unit" in cli.fails("set-space", "[red]c", "--quota", "8", "--evict")
        with pytest.raises(tensord.InvalidArgument, match="has no unit"):
            store.set_space("[red]c", quota=6.5)
        assert "no longer evicts" in cli("set-space", "[red]c", "--quota", 1 << 30)
        assert "quota of 1.0 GiB is gone" in cli("set-space", "[red]c", "--evict")
        assert "of 64.0 MiB" in cli("set-capacity", "cpu", "64MiB")
    finally:
        cli("set-capacity", "cpu", "512MiB")
        cli("remove-space", "[red]c")
    assert "no space" in cli.fails("remove-space", "[red]c")


def test_du_of_a_mistyped_prefix_is_an_error(server):
    found = run_command("du", "mistyped", "--address", server.address)
    assert (found.returncode, "nothing is named 'mistyped'" in found.stderr) == (1, True)
