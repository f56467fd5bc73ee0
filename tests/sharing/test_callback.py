"""The callback in transformers' real Trainer, and what comes with a model."""

import os
import subprocess
import sys

import pytest

import tensord
from clusters import free_port
from harness import ROOT, run_command
from sharing.models import T, adapted, build, logits, tokenizer, torch

pytest.importorskip("accelerate")
pytest.importorskip("peft")

from sharing.trainer_job import train
from tensord.integrations.transformers import (
    PublishCallback,
    from_store,
    load_adapter,
    publish_model,
    swap_weights,
    tokenizer_from_store,
)
from tensord_server.cli import transfer
from tensord_server.cli.client import Client

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def transport():
    return "local"


def steps(store):
    return [int(version.attrs["step"]) for version in reversed(store.history("m"))]


def test_it_publishes_every_so_many_steps_and_at_the_end_and_after_a_resume(store, tmp_path):
    callback = PublishCallback(store, "m", every=2, keep=9, attrs={"run": "a"})
    options = {"save_strategy": "steps", "save_steps": 3, "tokenizer": tokenizer()}
    trained = train(build("tied", 0), tmp_path, callback, max_steps=5, **options).eval()
    served = from_store(store, "m")
    assert (steps(store), served.tensord_revision) == ([2, 4, 5], callback.revision)
    assert served.tensord_attrs.items() >= {"step": "5", "run": "a"}.items()
    assert torch.equal(logits(served), logits(trained))
    assert tokenizer_from_store(store, "m")("3 4").input_ids == [5, 6]
    train(build("tied", 0), tmp_path, callback, max_steps=6, resumes=f"{tmp_path}/checkpoint-3")
    assert steps(store) == [2, 4, 5, 4, 6]


def test_the_best_model_is_the_last_that_is_published(store, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}  # So it is the first.
    trained = train(build("dense", 0), tmp_path, PublishCallback(store, "m", keep=9), **options)
    assert steps(store) == [1, 2, 3, 1]
    assert torch.equal(logits(from_store(store, "m")), logits(trained.eval()))


def test_it_can_publish_only_the_adapter(store, tmp_path):
    publish_model(store, "base", build("dense", 0))
    callback = PublishCallback(store, "m", only_adapter=True)
    trained = train(adapted(build("dense", 0)), tmp_path, callback, tokenizer=tokenizer())
    load_adapter(served := from_store(store, "base"), store.fetch_all("m", framework="torch"))
    assert torch.equal(logits(served), logits(trained.eval()))


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 0.5}, {"rank": 0}])
def test_bad_options_are_refused_before_any_training(store, options):
    with pytest.raises(tensord.InvalidArgument, match=min(options)):
        PublishCallback(store, "m", **options)


def test_two_ranks_replicated_and_sharded(store, tmp_path):
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "sharing.trainer_job", store.address, tmp_path],
            cwd=ROOT / "tests",
            env=os.environ | common | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_tokenizer_goes_with_its_folder_both_ways(store, tmp_path):
    for part in (model := build("dense", 0), tokenizer()):
        part.save_pretrained(tmp_path / "a")
    transfer.load(Client(store.address), str(tmp_path / "a"), "m")
    found = tokenizer_from_store(store, "m")
    assert (found("3 4").input_ids, found.chat_template) == ([5, 6], "{{ 7 }}")
    assert torch.equal(logits(from_store(store, "m")), logits(model))
    attached = tensord.attach(build("dense", 1), store.fetch_all("m", framework="torch"))
    assert torch.equal(logits(attached), logits(model))
    transfer.save(Client(store.address), "m", f"{tmp_path}/b/")
    assert sorted(os.listdir(tmp_path / "b")) == sorted(os.listdir(tmp_path / "a"))
    assert T.AutoTokenizer.from_pretrained(tmp_path / "b")("3").input_ids == [5]
    publish_model(store, "m", model)
    with pytest.raises(tensord.InvalidArgument, match="has no tokenizer"):
        tokenizer_from_store(store, "m")


@pytest.mark.parametrize("name", ["code.py", "config.json"])
def test_a_tokenizers_file_is_never_code_or_another_file(store, tmp_path, name):
    publish_model(store, "m", build("dense", 0), tokenizer=tokenizer())
    store.feed(f"m/tokenizer.safetensors/{name}", torch.zeros(3, dtype=torch.uint8))
    with pytest.raises(tensord.InvalidArgument, match="no file of a tokenizer"):
        tokenizer_from_store(store, "m")
    assert run_command("save", "m", f"{tmp_path}/a/", "--address", store.address).returncode == 1
    assert not os.listdir(tmp_path)


def test_a_worker_follows_trls_grpo(store, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    publish_model(store, "m", model := build("dense", 0))
    served, seen = from_store(store, "m"), []
    updates = tensord.follow(store, "m", after=served.tensord_revision, framework="torch")

    class Worker(T.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            swap_weights(served, next(updates))
            torch.testing.assert_close(served.state_dict(), model.state_dict(), rtol=0, atol=0)
            seen.append((served.tensord_attrs["step"], logits(served).sum().item()))

    options = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 4}
    options |= {"max_steps": 3, "learning_rate": 0.01, "use_cpu": True, "bf16": False}
    with updates:
        trl.GRPOTrainer(
            model,
            lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
            trl.GRPOConfig(tmp_path, save_strategy="no", report_to=[], **options),
            datasets.Dataset.from_dict({"prompt": [f"{n} {n + 1}" for n in range(8)]}),
            processing_class=tokenizer(),
            callbacks=[PublishCallback(store, "m"), Worker()],
        ).train()
    assert [step for step, _ in seen] == ["1", "2", "3"]
    assert len({total for _, total in seen}) == 3
    assert tokenizer_from_store(store, "m")("3").input_ids == [5]
