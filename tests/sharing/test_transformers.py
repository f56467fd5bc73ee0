"""Models of the real transformers, from a store, beside a normal load of the same files."""

import json
import re
from pathlib import Path

import pytest

import tensord
from harness import run_command, until

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from tensord.integrations.transformers import from_store, publish_model, swap_weights  # noqa: E402

TOKENS = torch.arange(8)[None]
SIZES = {"vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
MORE = {
    "llama": {"intermediate_size": 256, "tie_word_embeddings": True},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4, "num_key_value_heads": 2},
}


@pytest.fixture
def transport():
    return "local"


def build(kind="llama", seed=0, **more):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MORE[kind] | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def load(store, model, folder):
    """Saves it, stores the folder with `tensord load`, and returns a normal load of that."""
    model.save_pretrained(folder)
    if model.config.model_type == "gpt2":  # As in its published checkpoint.
        tensors = load_file(file := folder / "model.safetensors")
        bare = {key.removeprefix("transformer."): value.clone() for key, value in tensors.items()}
        save_file(bare, file, {"format": "pt"})
    assert run_command("load", folder, "m", "--address", store.address).returncode == 0
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_alike(model, other):
    assert torch.equal(model(TOKENS).logits, other(TOKENS).logits)


def copied(model):
    """The names of the large weights that do not lie on the server's pages."""
    maps = re.findall(r"^(\w+)-(\w+) .*memfd:tensord", Path("/proc/self/maps").read_text(), re.M)
    spans = [range(int(low, 16), int(high, 16)) for low, high in maps]
    large = ((name, x) for name, x in model.named_parameters() if x.nbytes >= 64 << 10)
    return [name for name, x in large if not any(x.data_ptr() in span for span in spans)]


@pytest.mark.parametrize("kind", MORE)
def test_a_loaded_folder_gives_a_normal_loads_logits(store, tmp_path, kind):
    normal, model = load(store, build(kind), tmp_path / "a"), from_store(store, "m")
    assert_alike(model, normal)
    assert (type(model), model.training) == (type(normal), False)
    assert all("experts" in name for name in copied(model))  # The files have them one by one.
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (kind != "mixtral")
    for seed in (1, 2):
        normal = load(store, build(kind, seed), tmp_path / str(seed))
        swap_weights(model, weights := store.fetch_all("m", framework="torch"))
        assert_alike(model, normal)
        assert model.tensord_revision == weights.revision


@pytest.mark.parametrize("kind", MORE)
def test_publish_model_is_the_inverse_and_nothing_is_copied(store, kind):
    (source := build(kind)).generation_config.max_new_tokens = 3
    first = publish_model(store, "m", source, keep=2, attrs={"step": "1"})
    assert_alike(model := from_store(store, "m"), source)
    assert (copied(model), model.generate(TOKENS).shape) == ([], (1, 11))
    publish_model(store, "m", newer := build(kind, 1))
    swap_weights(model, store.fetch_all("m", framework="torch"))
    assert_alike(model, newer)
    assert copied(model) == []
    until(lambda: store.stats().pinned_bytes <= store.history("m")[0].nbytes)
    assert_alike(from_store(store, "m", revision=first), source)
    assert store.history("m")[1].attrs["step"] == "1"


def test_the_original_format_and_a_saved_folder_are_those_of_transformers(store, tmp_path):
    (source := build("mixtral")).save_pretrained(tmp_path / "theirs")
    publish_model(store, "m", source, original_format=True)
    assert store.fetch_all("m").keys() == load_file(tmp_path / "theirs/model.safetensors").keys()
    assert run_command("save", "m", f"{tmp_path}/ours/", "--address", store.address).returncode == 0
    assert_alike(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), source)


def test_the_model_takes_the_sets_dtype_and_any_class(store):
    publish_model(store, "m", torch.nn.DataParallel(source := build()), dtype="bfloat16")
    model = from_store(store, "m", attn_implementation="eager")
    assert (model.dtype, copied(model)) == (torch.bfloat16, [])
    assert torch.equal(model.lm_head.weight, source.lm_head.weight.bfloat16())
    assert type(from_store(store, "m", transformers.AutoModel)).__name__ == "LlamaModel"
    store.publish("m", source.state_dict())
    assert_alike(from_store(store, "m", type(source), config=source.config), source)


def test_what_would_give_other_logits_is_refused(store):
    publish_model(store, "m", source := build())
    model, state, attrs = from_store(store, "m"), source.state_dict(), store.fetch_all("m").attrs
    other = json.dumps(json.loads(attrs["tensord.config"]) | {"rms_norm_eps": 0.5})
    norm = "model.norm.weight"
    for tensors, given, cause in (
        ({k: v for k, v in state.items() if k != norm}, attrs, f"lacks 1 of .*'{norm}'"),
        (state | {norm: torch.ones(3)}, attrs, f"another shape for 1 of .*'{norm}'"),
        (state | {"lm_head.weight": -state["lm_head.weight"]}, attrs, "no longer ties"),
        (build(num_hidden_layers=2).state_dict(), {}, "no place for 9 of .*layers.1"),
        (state, {"tensord.config": other}, "another 'rms_norm_eps'"),
    ):
        store.publish("m", tensors, attrs=given)
        with pytest.raises(tensord.InvalidArgument, match=cause):
            swap_weights(model, store.fetch_all("m", framework="torch"))
        assert_alike(model, source)
        if "1 of" in cause:
            with pytest.raises(tensord.InvalidArgument, match=cause):
                from_store(store, "m")
    store.publish("bare", state)
    for call, cause in (
        (lambda: from_store(store, "bare"), "has no config"),
        (lambda: from_store(store, "m", transformers.AutoModelForCTC), "has no llama"),
        (lambda: swap_weights(model, store.fetch_all("m")), "not torch tensors"),
        (lambda: swap_weights(model, None), "no result of fetch_all"),
        (lambda: swap_weights(source, store.fetch_all("m")), "did not come from"),
        (lambda: publish_model(store, "m", torch.nn.Linear(1, 1)), "no model of transformers"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            call()
    source.generation_config.num_return_sequences = 4
    with pytest.raises(ValueError, match="num_return_sequences"):
        publish_model(store, "m", source)


class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"


class Own(transformers.PreTrainedModel):
    """One that transformers has never heard of, with buffers."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.post_init()


def trained(seed):
    torch.manual_seed(seed)
    (model := Own(OwnConfig())).layers(torch.rand(8, 4))
    return model.eval()


CHANGES = {
    "cast and back": lambda model: model.double().float(),
    "assigned": lambda model: model.load_state_dict(trained(9).state_dict(), assign=True),
    "new layer": lambda model: model.layers.__setitem__(0, torch.nn.Linear(4, 4)),
    "wrapped": lambda model: setattr(model, "layers", torch.nn.Sequential(model.layers)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_swap_reaches_the_tensors_that_the_model_has_now(store, change):
    publish_model(store, "m", trained(0))
    with torch.inference_mode():
        model = from_store(store, "m", Own)
    CHANGES[change](model)
    for seed in (1, 2):
        publish_model(store, "m", newer := trained(seed))
        swap_weights(model, store.fetch_all("m", framework="torch"))
        assert torch.equal(model.layers(x := torch.ones(2, 4)), newer.layers(x))


def test_a_swap_refuses_a_model_that_no_longer_fits_its_names(store):
    publish_model(store, "m", trained(0))
    model = from_store(store, "m", Own)
    model.layers[0] = torch.nn.Linear(4, 5)
    with pytest.raises(tensord.InvalidArgument, match=r"'layers\.0\.weight' was added or reshaped"):
        swap_weights(model, store.fetch_all("m", framework="torch"))


def test_a_widened_model_gets_values_that_were_never_rounded(store):
    publish_model(store, "m", build("mixtral"), dtype="bfloat16", original_format=True)
    model = from_store(store, "m").float()
    publish_model(store, "m", newer := build("mixtral", 1), original_format=True)
    swap_weights(model, store.fetch_all("m", framework="torch"))
    torch.testing.assert_close(model.state_dict(), newer.state_dict(), rtol=0, atol=0)


def test_layers_that_were_compiled_keep_their_names(store):
    source = build()
    source.model.layers[0] = torch.compile(source.model.layers[0], backend="eager")
    publish_model(store, "m", source)
    assert_alike(from_store(store, "m"), build())
