"""Models on a GPU. With no GPU, the host stands for one, which shows where each tensor lies."""

import pytest

import tensord
from gpu.gpus import need_a_gpu
from sharing.models import TOKENS, T, torch
from tensord.integrations.transformers import (
    devices,
    from_store,
    loading,
    publish_model,
    swap_weights,
)  # isort: skip
from tensord_server import Server

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


class Scene:
    def __init__(self, store, is_real, monkeypatch):
        self.store, self.is_real, self.monkeypatch = store, is_real, monkeypatch
        self.device, self.place = ("cuda", "gpu:0") if is_real else ("cpu", "cpu")

    def begin(self):
        """From now on, on the host too, every tensor counts as on a GPU."""
        if not self.is_real:
            self.monkeypatch.setattr(devices, "is_on_gpu", lambda tensor: True)

    def publish(self, seed, place=None, kind="llama", **options):
        torch.manual_seed(seed)
        config = T.AutoConfig.for_model(kind, **SIZES, tie_word_embeddings=True)
        model = T.AutoModelForCausalLM.from_config(config).eval()
        publish_model(self.store, "m", model, place=place or self.place, **options)
        return model.to(self.device)

    def fetch(self):
        return self.store.fetch_all("m", framework="torch")

    def logits(self, model):
        with torch.no_grad():
            return model(TOKENS.to(self.device), use_cache=False).logits


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def scene(request, monkeypatch):
    places = {"cpu": "64MiB"}
    if is_real := request.param == "gpu":
        need_a_gpu()
        places["gpu:0"] = "256MiB"
    with Server(places) as server, tensord.connect(server.address) as store:
        yield Scene(store, is_real, monkeypatch)


def addresses(model):
    return {name: value.data_ptr() for name, value in model.state_dict().items()}


def test_a_set_on_a_gpu_is_shared_and_transformers_never_gets_its_tensors(scene, monkeypatch):
    expected, by_file, lent = scene.publish(0), loading.by_file, set()
    weights = scene.fetch()
    monkeypatch.setattr(scene.store, "fetch_all", lambda *_, **__: weights)
    monkeypatch.setattr(
        loading, "by_file", lambda x: lent.update(y.data_ptr() for y in x.values()) or by_file(x)
    )
    scene.begin()
    model = from_store(scene.store, "m")
    monkeypatch.delattr(scene.store, "fetch_all")
    assert lent
    assert lent.isdisjoint(addresses(model).values())
    for seed in (1, 2):
        assert addresses(model) == {key: value.data_ptr() for key, value in weights.items()}
        assert torch.equal(scene.logits(model), scene.logits(expected))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        expected = scene.publish(seed)
        swap_weights(model, weights := scene.fetch())


def test_a_set_that_needs_conversion_is_never_made_of_the_stand_ins(scene):
    options = {"kind": "mixtral", "original_format": True}
    expected = scene.publish(0, **options)
    scene.begin()
    model = from_store(scene.store, "m")
    assert torch.equal(scene.logits(model), scene.logits(expected))
    expected = scene.publish(1, **options)
    swap_weights(model, scene.fetch())
    assert torch.equal(scene.logits(model), scene.logits(expected))


@pytest.mark.parametrize("way", ["moved", "device_map", "unshared"])
def test_a_model_with_memory_of_its_own_swaps_in_place(scene, way):
    place = scene.place if way == "unshared" else "cpu"
    scene.publish(0, place)
    if way == "unshared":
        scene.begin()
        model = from_store(scene.store, "m", share=False)
    else:
        options = {"device_map": scene.device} if way == "device_map" else {}
        model = from_store(scene.store, "m", **options).to(scene.device)
        scene.begin()
    before, hidden = addresses(model), torch.ones(1, 128, device=scene.device)
    if scene.is_real:
        model.lm_head(hidden)  # cuBLAS cannot start during a capture.
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = model.lm_head(hidden)
    for seed in (1, 2):
        expected = scene.publish(seed, place)
        swap_weights(model, scene.fetch())
        assert addresses(model) == before
        assert torch.equal(scene.logits(model), scene.logits(expected))
        if scene.is_real:
            graph.replay()
            torch.testing.assert_close(output, expected.lm_head(hidden))
