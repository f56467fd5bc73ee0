"""The manual and the container files keep up with the options."""

import re

import pytest
from typer.main import get_command

from harness import ROOT
from tensord_server.cli.app import app

COMMANDS = get_command(app).commands


def options(command):
    found = COMMANDS[command].params
    return {option.opts[0]: option.envvar for option in found if option.opts[0].startswith("--")}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option_with_its_variable(command):
    manual = (ROOT / "docs/cli.md").read_text()
    assert re.search(rf"^(## |\| `){command}\b", manual, re.M)
    for name, variable in options(command).items():
        assert re.search(rf"^\| `{name}[ `].*`{variable}`", manual, re.M), name


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("Dockerfile", r"(TENSORD_\w+)="),
        ("compose.yaml", r"- (--[\w-]+)"),
        ("daemonset.yaml", r"- (--[\w-]+)"),
        ("compose.cluster.yaml", r"(?m)(?:^    - |\{)(--[\w-]+|TENSORD_\w+)"),
        ("daemonset.cluster.yaml", r"name: (TENSORD_\w+)"),
    ],
)
def test_containers_give_serve_only_options_that_it_has(file, pattern):
    used = set(re.findall(pattern, (ROOT / "docker" / file).read_text()))
    assert used
    assert used <= {*options("serve"), *options("serve").values()}
