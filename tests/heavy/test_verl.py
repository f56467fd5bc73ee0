"""verl's own registry and base class, in the order of its manager's calls, with no Ray started.

`make test-verl` runs it.
"""

import asyncio
import importlib
import json
import shlex
from pathlib import Path

import hydra
import pytest
import torch
import verl
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import import_external_libs

import tensord
from clusters import Cluster, Etcd
from harness import ROOT, finish, python
from sharing.models import build

MODULE = "tensord.integrations.verl"
WORKER = f"""
import asyncio, inspect, json, torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs
import_external_libs({MODULE!r})
engine = CheckpointEngineRegistry.new("tensord", bucket_size=1 << 20, **json.loads(sys.argv[1]))

def generated(seed, walked):
    buffer = torch.empty(300, 300, dtype=torch.bfloat16)
    for layer in range(3):
        walked.append(layer)
        yield f"layers.{{layer}}.weight", buffer.fill_(seed + layer)

async def send(step, seed):
    await engine.send_weights(generated(seed, walked := []), global_steps=step)
    return walked

async def receive(step):
    return {{k: v.unique().tolist() async for k, v in engine.receive_weights(global_steps=step)}}

for line in sys.stdin:
    method, options = json.loads(line)
    call = {{"send": send, "receive": receive}}.get(method) or getattr(engine, method)
    if inspect.iscoroutine(result := call(**options)):
        result = asyncio.run(result)
    print("=", json.dumps(result), flush=True)
"""


def tell(process, method, **options):
    print(json.dumps([method, options]), file=process.stdin, flush=True)


def answer(process):
    return json.loads(next(line for line in process.stdout if line.startswith("= "))[2:])


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_trainer_reaches_two_receivers_on_another_server(tmp_path, hosts):
    import_external_libs(MODULE)
    kind = CheckpointEngineRegistry.get("tensord")
    assert issubclass(kind, CheckpointEngine)
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        members = [cluster.embed() for _ in range(3)]
        near, beside, far = ({"address": one.address, "replicas": 1} for one in members)
        options = [near | {"is_master": True}, beside if hosts == 2 else near, far, far]
        workers = [
            python(WORKER, json.dumps(o), modules=["verl.checkpoint_engine"]) for o in options
        ]
        try:
            for step, seed in ((0, 10), (1, 20), (1, 30), (None, 40)):  # A resumed job repeats one.
                for worker in workers:
                    tell(worker, "prepare")
                actors, rollouts = kind.build_topology(2, 2, list(map(answer, workers)))
                for at, worker in enumerate(workers):
                    own = {k: v[at % 2] for k, v in (rollouts if at > 1 else actors).items()}
                    tell(worker, "init_process_group", **own)
                    answer(worker)
                for worker in workers[2:]:
                    tell(worker, "receive", step=step)
                for worker in workers[:2]:
                    tell(worker, "send", step=step, seed=seed)
                expected = {f"layers.{layer}.weight": [seed + layer] for layer in range(3)}
                assert list(map(answer, workers)) == [[0, 1, 2]] * 2 + [expected] * 2
                for worker in workers:
                    tell(worker, "finalize")
                    answer(worker)
            assert members[0].store.cluster().sets[0].shards == (0 if hosts == 1 else 2)
            assert [one.metric("pulled_bytes_total") for one in members[:2]] == [0, 0]
        finally:
            for worker in workers:
                finish(worker)


def test_without_a_topology_and_after_a_failure(store):
    import_external_libs(MODULE)
    sender, receiver = (
        CheckpointEngineRegistry.new("tensord", bucket_size=1, address=store.address, **more)
        for more in ({"is_master": True, "dtype": "bfloat16", "keep_float32": []}, {"timeout": 0.2})
    )

    async def collected(pairs):
        return {key: (value.dtype, value.tolist()) async for key, value in pairs}

    async def main():
        expected = {"w": (torch.bfloat16, [1, 1])}
        await sender.send_weights(iter([("w", torch.ones(2))]), global_steps=5)
        assert await collected(receiver.receive_weights(global_steps=5)) == expected
        with pytest.raises(ZeroDivisionError):
            await sender.send_weights(((f"w{n}", 1 / n) for n in (1, 0)), global_steps=6)
        for step in (6, None):
            with pytest.raises(tensord.Timeout, match="has not published this update"):
                await collected(receiver.receive_weights(global_steps=step))
        assert await collected(receiver.get_weights()) == expected

    asyncio.run(main())


def test_weights_come_on_the_workers_accelerator(store, monkeypatch):
    """verl sends a tensor that exceeds its bucket as a handle of device memory."""
    ours = importlib.import_module(MODULE)
    monkeypatch.setattr(ours, "get_device_name", lambda: "meta")  # It stands for a GPU.
    monkeypatch.setattr(ours, "get_device_id", lambda: 0)
    monkeypatch.setattr(ours, "get_torch_device", lambda: torch.cpu)
    engine = ours.TensordCheckpointEngine(is_master=True, address=store.address)

    async def main():
        await engine.send_weights(iter([("w", torch.ones(1 << 19))]), global_steps=1)
        sources = engine.receive_weights(global_steps=1), engine.get_weights()
        return [value.device.type for pairs in sources async for _, value in pairs]

    assert asyncio.run(main()) == ["meta", "meta"]


def test_a_cast_spares_what_the_model_keeps_in_float32(store, tmp_path):
    (model := build("float32 router", 0)).save_pretrained(tmp_path)
    kind = importlib.import_module(MODULE).TensordCheckpointEngine
    options = {"is_master": True, "address": store.address, "dtype": "bfloat16"}
    with pytest.raises(tensord.InvalidArgument, match="give model too"):
        kind(**options)
    engine = kind(**options, model=str(tmp_path), keep_float32=["lm_head"])
    asyncio.run(engine.send_weights(iter(model.state_dict().items())))
    kept = [key for key, x in store.fetch_all("verl/policy").items() if x.dtype == "float32"]
    assert kept == ["lm_head.weight", "model.layers.0.mlp.gate.e_score_correction_bias"]


def test_ranks_that_are_given_different_weights_publish_nothing(store):
    kind = importlib.import_module(MODULE).TensordCheckpointEngine
    engines = [kind(is_master=not rank, address=store.address) for rank in range(2)]

    async def main():
        for rank, engine in enumerate(engines):
            engine.init_process_group("update", rank, 2)
        given = ([(key, torch.ones(4)) for key in keys] for keys in ("ab", "a"))
        await asyncio.gather(*map(kind.send_weights, engines, given))

    with pytest.raises(tensord.InvalidArgument, match="'b'"):
        asyncio.run(main())
    assert not store.list("verl")


def test_the_manuals_recipe_selects_the_engine_in_verls_own_configuration():
    text = (ROOT / "docs/recipes.md").read_text().partition("## verl")[2]
    overrides = shlex.split(text.split("```")[1].removeprefix("sh").replace("\\\n", ""))
    folder = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", [x for x in overrides if "=" in x])
    rollout = config.actor_rollout_ref.rollout
    assert (config.trainer.use_v1, config.trainer.v1.trainer_mode) == (True, "separate_async")
    assert min(rollout.nnodes, rollout.n_gpus_per_node) > 0
    steps = config.trainer.v1.separate_async.parameter_sync_step
    assert (
        config.data.train_batch_size == steps * config.actor_rollout_ref.actor.ppo_mini_batch_size
    )
    chosen = omega_conf_to_dataclass(rollout.checkpoint_engine)
    import_external_libs(chosen.custom_backend_module)
    engine = CheckpointEngineRegistry.new(chosen.backend, **chosen.engine_kwargs[chosen.backend])
    assert (engine._model, engine._dtype.name) == (config.actor_rollout_ref.model.path, "bfloat16")
