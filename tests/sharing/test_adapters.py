"""LoRA adapters through the real PEFT: alone, merged, and on a model whose base is swapped."""

import copy

import pytest

import tensord
from sharing.models import T, adapted, build, logits, torch

peft = pytest.importorskip("peft")

from tensord.integrations.transformers import (  # noqa: E402
    from_store,
    load_adapter,
    merging,
    publish_adapter,
    publish_model,
    swap_weights,
)
from tensord_server.cli import transfer  # noqa: E402
from tensord_server.cli.client import Client  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ADAPTERS = {
    "plain": {"lora_dropout": 0.5},
    "scaled": {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head"]},
    "embedding": {"targets": ["embed_tokens", "v_proj"]},
}


@pytest.fixture
def transport():
    return "local"


def fetched(store, prefix):
    return store.fetch_all(prefix, framework="torch")


@pytest.fixture
def served(store):
    publish_model(store, "base", build("dense", 0))
    return from_store(store, "base")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_each_adapter_gives_its_trainers_logits_and_becomes_the_active_one(
    store, served, is_wrapped
):
    model = adapted(served, 9, lora_alpha=3) if is_wrapped else served
    for seed in (1, 2):
        for name, settings in ADAPTERS.items():
            trained = adapted(build("dense", 0), seed, **settings)
            publish_adapter(store, name, trained)
            assert all("lora_" in key or "lm_head" in key for key in fetched(store, name))
            load_adapter(model, fetched(store, name), name=name)
            assert torch.equal(logits(model), logits(trained)), name
            assert not is_wrapped or model.active_adapter == name


def test_an_adapters_folder_and_its_set_are_the_same_to_peft(store, served, tmp_path):
    (trained := adapted(build("dense", 0))).save_pretrained(tmp_path / "saved")
    transfer.load(Client(store.address), str(tmp_path / "saved"), "a")
    load_adapter(served, fetched(store, "a"))
    publish_adapter(store, "b", trained)
    transfer.save(Client(store.address), "b", f"{tmp_path}/again/")
    again = peft.PeftModel.from_pretrained(build("dense", 0), tmp_path / "again")
    assert torch.equal(logits(served), logits(trained))
    assert torch.equal(logits(again), logits(trained))
    with pytest.raises(tensord.InvalidArgument, match="adapter alone"):
        from_store(store, "b")


@pytest.mark.parametrize("has_one", [False, True])
def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(store, served, has_one):
    publish_adapter(store, "good", trained := adapted(build("dense", 0), 1, **ADAPTERS["saved"]))
    good = fetched(store, "good")
    if has_one:
        load_adapter(served, good)
    before, first = logits(served), min(good)
    for tensors, error in (
        ({**good, first: torch.ones(3)}, "another shape"),
        ({key: good[key] for key in good if key != first}, "is not in"),
        ({**good, "stray": torch.ones(3)}, "has no place"),
    ):
        store.publish("bad", tensors, attrs=good.attrs)
        for name in ("default", "other"):
            with pytest.raises(tensord.InvalidArgument, match=error):
                load_adapter(served, fetched(store, "bad"), name=name)
            assert torch.equal(logits(served), before)
    publish_adapter(store, "bad", adapted(build("experts", 0), targets=["o_proj"], lora_alpha=5))
    for weights, error in (
        (fetched(store, "base"), "has no adapter"),
        (store.fetch_all("good"), "not torch tensors"),
        *[(fetched(store, "bad"), "another config")] * has_one,
    ):
        with pytest.raises(tensord.InvalidArgument, match=error):
            load_adapter(served, weights)
    load_adapter(served, good, name="other")
    assert torch.equal(logits(served), logits(trained))


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"bias": "all"}])
def test_an_adapter_that_changes_its_base_is_only_published_merged(store, settings):
    trained = adapted(build("tied", 0), **settings)
    with pytest.raises(tensord.InvalidArgument, match="changes its base"):
        publish_adapter(store, "m", trained)
    publish_model(store, "m", trained, merge=True)
    torch.testing.assert_close(logits(from_store(store, "m")), logits(trained))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("dense", one) for one in ADAPTERS.values()]
    + [("tied", ADAPTERS["plain"]), ("experts", {"target_parameters": ["experts.down_proj"]})],
)
def test_a_merged_publish_is_pefts_merge_and_changes_nothing(
    store, monkeypatch, kind, settings, dtype
):
    monkeypatch.setattr(merging, "_RUN_ELEMENTS", 400)
    trained = adapted(build(kind, 0).to(dtype), **{"targets": ["q_proj"], **settings})
    before = copy.deepcopy(trained.state_dict())
    for original_format in (False, True):
        publish_model(store, "m", trained, merge=True, original_format=original_format)
        torch.testing.assert_close(trained.state_dict(), before, rtol=0, atol=0)
        expected = copy.deepcopy(trained).merge_and_unload()
        found = from_store(store, "m")
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert found.config.tie_word_embeddings == (kind == "tied")


def test_a_merge_of_transposed_layers_and_into_one_of_two_tied_weights(store):
    torch.manual_seed(0)
    base = T.GPT2LMHeadModel(T.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2))
    trained = adapted(base, targets=["c_attn", "lm_head"])
    publish_model(store, "m", trained, merge=True)
    found = from_store(store, "m")
    assert not found.config.tie_word_embeddings
    torch.testing.assert_close(logits(found), logits(trained))


def test_a_merge_makes_no_tensor_as_large_as_a_weight(store):
    base = T.LlamaForCausalLM(
        T.LlamaConfig(vocab_size=64, hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)
    )
    trained = adapted(base, targets=["up_proj", "down_proj"])
    with torch.profiler.profile(profile_memory=True) as profile:
        publish_model(store, "m", trained, merge=True)
    held = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns()):
        peak = max(peak, held := held + event.nbytes() * (event.name() == "[memory]"))
    assert 0 < peak < base.model.layers[0].mlp.up_proj.weight.nbytes


@pytest.mark.parametrize("needs_a_load", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_swap_moves_the_base_under_an_adapter(store, served, is_wrapped, needs_a_load):
    publish_adapter(store, "a", adapted(build("dense", 0), 1, **ADAPTERS["saved"]))
    model = adapted(served, 9) if is_wrapped else served
    load_adapter(model, fetched(store, "a"), name="a")
    for seed in (5, 6):
        (base := build("dense", seed)).generation_config.max_length = 9 + seed * needs_a_load
        publish_model(store, "base", base, attrs={"step": str(seed)})
        swap_weights(model, fetched(store, "base"))
        load_adapter(expected := from_store(store, "base"), fetched(store, "a"))
        assert torch.equal(logits(model), logits(expected))
        assert model.tensord_attrs["step"] == str(seed)
    if is_wrapped:
        with model.disable_adapter():
            assert torch.equal(logits(model), logits(base))
        model.merge_adapter()
        with pytest.raises(tensord.InvalidArgument, match="unmerge_adapter"):
            swap_weights(model, fetched(store, "base"))


def test_a_merged_model_is_swapped_like_any_other(store, served):
    publish_model(store, "base", trained := adapted(build("dense", 1)), merge=True)
    swap_weights(served, fetched(store, "base"))
    assert torch.equal(logits(served), logits(trained.merge_and_unload()))


@pytest.mark.parametrize("publish", [publish_adapter, publish_model])
def test_a_changed_scale_is_only_published_merged(store, publish):
    model = adapted(build("dense", 0))
    next(x for x in model.modules() if hasattr(x, "set_scale")).set_scale("default", 0.5)
    with pytest.raises(tensord.InvalidArgument, match="scale has been changed"):
        publish(store, "m", model)


def test_repeated_layers_are_only_published_merged(store):
    model = adapted(build("dense", 0), layer_replication=[[0, 1], [0, 1]])
    with pytest.raises(tensord.InvalidArgument, match="layer_replication"):
        publish_model(store, "m", model)


def test_an_adapter_is_not_published_without_other_weights_that_are_trained(store):
    model = adapted(build("dense", 0))
    model.base_model.model.model.norm.weight.requires_grad_()
    with pytest.raises(tensord.InvalidArgument, match=r"norm\.weight' is trained too"):
        publish_adapter(store, "a", model)


def test_loading_an_adapter_never_writes_to_a_sets_gpu_memory(store, monkeypatch):
    publish_model(store, "m", adapted(build("dense", 0)))
    publish_adapter(store, "a", other := adapted(build("dense", 0), seed=1))
    weights, adapter = (store.fetch_all(name, framework="torch") for name in "ma")
    monkeypatch.setattr(store, "fetch_all", lambda *_, **__: weights)
    monkeypatch.setattr("tensord.integrations.transformers.devices.is_on_gpu", lambda _: True)
    model, before = from_store(store, "m"), {key: x.clone() for key, x in weights.items()}
    load_adapter(model, adapter)
    assert all(torch.equal(weights[key], x) for key, x in before.items())
    assert torch.equal(logits(model), logits(other))
