"""The newest vLLM's own worker methods, registries and reload, on a tiny module and no engine.

PyPI has that release only for CUDA. `make test-vllm` puts its source on the path for this file.
"""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import DeviceConfig, LoadConfig, VllmConfig, WeightTransferConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import base_loader, get_model_loader, reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu_worker import Worker

import tensord
from tensord.integrations import vllm as ours


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2).requires_grad_(False)

    def load_weights(self, pairs):
        loaded = set()
        for name, value in pairs:
            own = self.get_parameter(name)
            getattr(own, "weight_loader", default_weight_loader)(own, value)
            loaded.add(name)
        return loaded

    def values(self):
        return {x for own in self.parameters() for x in own.flatten().tolist()}


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def start(store, monkeypatch):
    assert vllm.__version__ == "0.36.0"
    load_general_plugins()
    alone = SimpleNamespace(world_size=1, rank_in_group=0)
    for name in ("get_tp_group", "get_pp_group"):
        monkeypatch.setattr(ours, name, lambda: alone)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)

    def start(load_format):
        extra = {"address": store.address} if load_format == "tensord" else {}
        config = VllmConfig(
            device_config=DeviceConfig("cpu"),
            load_config=LoadConfig(load_format=load_format, model_loader_extra_config=extra),
        )
        config.model_config = SimpleNamespace(
            model="policy", runner="auto", quantization=None, dtype=torch.float32
        )
        reload.record_metadata_for_reloading(model := Model())
        base_loader.track_loaded_params(model)
        if load_format == "tensord":
            model.load_weights(
                get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            )
        worker = Worker.__new__(Worker)
        vars(worker).update(vllm_config=config, _weight_update_active=False)
        vars(worker).update(_incomplete_weight_updates=set(), _kv_cache_reclaimable=False)
        worker._weight_update_kv_cache_loan = ExitStack()
        worker.model_runner = SimpleNamespace(
            get_model=lambda: model, on_target_weights_replaced=lambda: None
        )
        worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend="tensord"), config, torch.device("cpu"), model
        )
        return worker, model

    yield start
    for held in ours._held.values():
        held.opened.close()


def publish(store, step, keys=("weight", "bias")):
    shapes = {"weight": (2, 2), "bias": (2,)}
    tensors = {f"layer.{key}": torch.full(shapes[key], float(step)) for key in keys}
    return store.publish("policy", tensors, keep=3)


def update(worker, **info):
    worker.start_weight_update()
    worker.update_weights(info)
    worker.finish_weight_update()


def test_a_reload_and_its_refusal(store, start):
    publish(store, 1)
    worker, model = start("tensord")
    second = publish(store, 2)
    publish(store, 3, ["bias"])
    reload_weights(worker.vllm_config, model, None, f"tensord:policy@{second}", True)
    with pytest.raises(tensord.InvalidArgument, match="the model is unchanged"):
        reload_weights(worker.vllm_config, model, None, "tensord:policy", True)
    assert model.values() == {2}
    expected = {"can_reload": True, "prefix": "policy", "revision": second, "is_loaded": True}
    assert worker.tensord_state() == expected


@pytest.mark.parametrize("load_format", ["tensord", "dummy"])
def test_the_update_routes(store, start, load_format):
    first = publish(store, 1)
    worker, model = start(load_format)
    worker.init_weight_transfer_engine({"prefix": "policy", "address": store.address})
    publish(store, 2)
    update(worker)
    assert model.values() == {2}
    for info in ({"revision": publish(store, 3, ["bias"])}, {"revision": "1"}, {"prefix": "no"}):
        with pytest.raises(tensord.TensordError):
            update(worker, **info)
        assert model.values() == {2}
    update(worker, revision=first)
    assert (model.values(), worker.has_incomplete_weight_update()) == ({1}, False)


def test_a_first_update_that_lacks_a_weight_is_an_error(store, start):
    worker, _ = start("dummy")
    worker.init_weight_transfer_engine({"address": store.address})
    with pytest.raises(tensord.InvalidArgument, match="weight"):
        update(worker, prefix="policy", revision=publish(store, 1, ["bias"]))
    assert not worker.tensord_state()["is_loaded"]
