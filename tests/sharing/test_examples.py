"""Runs the examples about sharing."""

import importlib.util
import re
import subprocess
import sys

import pytest

from harness import ROOT, finish


def run(example):
    command = [sys.executable, ROOT / "examples" / example]
    return finish(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))


needs_transformers = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers"))), reason="needs transformers"
)


@needs_transformers
def test_a_killed_trainer_goes_on_learning():
    output = run("resume_checkpoint.py")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert (len(losses), losses) == (7, sorted(set(losses), reverse=True))
    assert "step 4 on 3 ranks" in output
    assert "retained steps: 6 5 4" in output


@needs_transformers
def test_four_workers_serve_one_copy_of_a_checkpoint():
    output = run("serve_checkpoint.py")
    assert "4 workers" in output
    assert float(re.search(r"logits: (\S+)", output)[1]) == 0
    assert 0.99 <= float(re.search(r"(\S+) copies", output)[1]) <= 1.1


def test_the_trainer_learns_from_its_workers():
    rewards = re.findall(r"mean reward (\S+)", run("trainer_and_workers.py"))
    assert float(rewards[0]) < 0.2
    assert float(rewards[-1]) > 0.6
