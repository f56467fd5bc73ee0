"""The loader's choice of versions, against a double of vLLM. `make test-vllm` has a real one."""

import importlib
import sys
from types import SimpleNamespace as Fields
from unittest.mock import MagicMock

import numpy as np
import pytest

import tensord

torch = pytest.importorskip("torch")

MODULES = ("", ".config", ".distributed", ".logger", ".model_executor.model_loader")


class DefaultLoader:
    def __init__(self, load_config):
        self.load_config = load_config

    def load_weights(self, model, model_config):
        model.load_weights(self.get_all_weights(model_config, model))

    def reload_model(self, vllm_config, model_config, model, *, is_checkpoint_format=True):
        weights = self.get_all_weights(model_config, model)
        model.values = {}  # It takes the model apart first.
        model.load_weights(weights)

    def _get_weights_iterator(self, source):
        return iter([(source, torch.tensor([9.0]))])


class Model:
    def load_weights(self, pairs):
        self.values = {key: value.item() for key, value in pairs}


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def vllm(store, monkeypatch):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, f"vllm{name}", MagicMock())
    sys.modules["vllm.model_executor.model_loader"].DefaultModelLoader = DefaultLoader
    worker = type("Worker", (), {"checkpoint_prepare": lambda self: None})
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", Fields(Worker=worker))
    ours = importlib.import_module("tensord.integrations.vllm")
    parallel = Fields(data_parallel_size=1, _data_parallel_master_port_list=[])
    ours.get_current_vllm_config_or_none = lambda: Fields(parallel_config=parallel)
    tp, pp = (Fields(world_size=1, rank_in_group=0) for _ in range(2))
    ours.get_tp_group, ours.get_pp_group = lambda: tp, lambda: pp

    def start(name="policy", runner="generate", model=None, **extra):
        extra["address"], model = store.address, model or Model()
        loader = ours.TensordLoader(Fields(model_loader_extra_config=extra))
        loader.load_weights(model, config := Fields(model=name, runner=runner))
        reload = lambda: loader.reload_model(None, config, model)  # noqa: E731
        return Fields(loader=loader, model=model, config=config, reload=reload)

    yield Fields(start=start, ours=ours, tp=tp, parallel=parallel, worker=worker)
    for held in ours._held.values():
        held.opened.close()
    del sys.modules["tensord.integrations.vllm"]


def publish(store, step, prefix="policy", **options):
    return store.publish(prefix, {"a": np.full(1, step), "b": np.full(1, step)}, **options)


def at(step):
    return {"a": step, "b": step}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("release", ["0.34", "0.36"])
def test_a_refused_reload_leaves_every_worker_whole(store, vllm, monkeypatch, rank, release):
    vllm.tp.world_size, vllm.tp.rank_in_group = 2, rank
    vllm.ours._gather = lambda groups, own: [own, own]
    publish(store, 1)
    engine, reload_model = vllm.start(), DefaultLoader.reload_model
    if release == "0.34":
        monkeypatch.delattr(DefaultLoader, "reload_model")
        engine.reload = lambda: reload_model(engine.loader, None, engine.config, engine.model)
    store.publish("policy", {"a": np.full(1, 2)})
    if rank:
        with pytest.raises(tensord.InvalidArgument, match="the model is unchanged"):
            engine.reload()
    else:
        engine.reload()
    assert engine.model.values == at(1)
    publish(store, 3)
    engine.reload()
    assert engine.model.values == at(3)


def test_fault_recovery_reads_the_version_that_the_engine_has(store, vllm):
    publish(store, 1)
    engine = vllm.start()
    publish(store, 2)
    assert vllm.start(model=engine.model).model.values == at(1)  # With a new loader, as vLLM does.


def test_a_restored_checkpoint_gets_its_own_version_and_a_woken_engine_the_newest(store, vllm):
    publish(store, 1, keep=2)
    engine = vllm.start()
    engine.loader.on_sleep(2)
    vllm.worker().checkpoint_prepare()
    publish(store, 2)
    engine.reload()
    assert engine.model.values == at(1)
    engine.loader.on_sleep(2)
    engine.reload()
    assert engine.model.values == at(2)


def test_a_speculator_gets_its_own_set_or_its_targets_version(store, vllm):
    publish(store, 1), publish(store, 7, "org/draft")
    target = vllm.start("org/target", prefix="policy")
    publish(store, 2)
    assert vllm.start("org/draft", "draft", prefix="policy").model.values == at(7)
    assert vllm.start("org/target", "draft", prefix="policy").model.values == at(1)
    assert target.model.values == at(1)


def test_data_parallel_engines_agree_or_need_a_revision(store, vllm):
    first, asked = publish(store, 1, keep=2), []
    vllm.parallel._data_parallel_master_port_list = [1]
    with pytest.raises(tensord.InvalidArgument, match="share no process group"):
        vllm.start()
    newest, engine = publish(store, 2), vllm.start(revision=first)
    with pytest.raises(tensord.InvalidArgument, match="share no process group"):
        engine.reload()
    assert engine.model.values == at(1)
    engine.config.model = f"tensord:policy@{newest}"
    engine.reload()
    assert engine.model.values == at(2)

    def gather(groups, own):
        """The other engine has seen a publish that this one was too early for."""
        asked.append(vllm.ours.get_dp_group() in groups)
        return [own, publish(store, 3) if len(asked) == 1 else own]

    vllm.parallel.data_parallel_size, vllm.ours._gather = 2, gather
    assert (vllm.start().model.values, asked) == (at(3), [True, True])


def test_a_models_secondary_files_are_read_and_a_further_modules_tensors_are_not(store, vllm):
    store.publish("policy", {"a": np.ones(1), "head/model.safetensors/a": np.ones(1)})
    (model := Model()).secondary_weights = ["tower"]
    assert vllm.start(model=model).model.values == {"a": 1, "tower": 9}


def test_an_adapter_that_is_not_merged_is_refused(store, vllm):
    publish(store, 1)
    engine = vllm.start()
    keys = ("a", "b", "adapter_model.safetensors/a")
    store.publish("policy", {key: np.full(1, 2) for key in keys})
    with pytest.raises(tensord.InvalidArgument, match="merge=True"):
        engine.reload()
    assert engine.model.values == at(1)


def test_an_untied_version_is_refused_by_an_engine_that_ties(store, vllm):
    publish(store, 1)
    attrs = {"tensord.config": '{"tie_word_embeddings": false}'}
    engine = vllm.start()
    engine.config.hf_config = Fields(tie_word_embeddings=True)
    store.publish("policy", {key: np.full(1, 2) for key in "ab"}, attrs=attrs)
    with pytest.raises(tensord.InvalidArgument, match="output layer of its own"):
        engine.reload()
    assert engine.model.values == at(1)


def test_a_version_that_failed_to_load_sets_no_terms_for_the_next(store, vllm):
    class Strict(Model):
        def load_weights(self, pairs):
            super().load_weights(({"a": "a", "b": "b"}[key], x) for key, x in pairs)

    publish(store, 1)
    engine = vllm.start(model=Strict())
    store.publish("policy", {key: np.full(1, 2) for key in ("a", "a_head", "b")})
    with pytest.raises(KeyError):
        engine.reload()
    publish(store, 3)
    engine.reload()
    assert engine.model.values == at(3)
