"""The examples that run real models. `make test-examples` runs them."""

import re
import subprocess
import sys

from harness import ROOT, finish


def run(example):
    command = [sys.executable, ROOT / "examples" / example]
    return finish(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))


def test_a_killed_trainer_goes_on_learning():
    output = run("resume_checkpoint.py")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert (len(losses), losses) == (7, sorted(set(losses), reverse=True))
    assert "step 4 on 3 ranks" in output
    assert "retained steps: 6 5 4" in output


def test_four_workers_serve_one_copy_of_a_checkpoint():
    output = run("serve_checkpoint.py")
    assert "4 workers" in output
    assert float(re.search(r"logits: (\S+)", output)[1]) == 0
    assert 0.99 <= float(re.search(r"(\S+) copies", output)[1]) <= 1.05


def test_workers_follow_a_trainer_by_deltas_and_one_comes_back():
    output = run("train_and_serve.py")
    steps = re.findall(r"(\S+) MiB +(\S+) MiB", output)
    assert len(steps) == 6
    assert steps[0][0].startswith(steps[0][1][:3])
    assert all(0 < float(wire) < float(whole) / 50 for wire, whole in steps[1:])
    assert output.index("worker 1 is killed") < output.index("worker 1 comes back")


def test_a_searcher_finds_sentences_by_their_meaning():
    output = run("sentence_search.py")
    assert "96 rows" in output
    assert re.search(r"kitchen: \S+ The baker kneads the dough", output)
    assert re.search(r"workshop: \S+ .* repairs a bicycle", output)


def test_a_policy_learns_from_fresh_rollouts_though_a_worker_is_killed():
    output = run("rl_loop.py")
    rewards, lags = zip(*re.findall(r"reward (\S+) +lag (\S+)", output), strict=True)
    assert float(rewards[0]) < 0.2 < 0.8 < float(rewards[-1])
    assert max(map(int, lags)) <= 2
    assert output.index("worker 1 is killed") < output.index("step 60")
    assert "244 groups were learned from" in output
