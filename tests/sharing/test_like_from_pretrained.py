"""One rule: a set gives the model that `from_pretrained` gives for its folder, after a swap too."""

import json
import re
import warnings

import pytest

import tensord
from harness import run_command
from sharing.models import ARCHITECTURES, TEXT, TOKENS, assert_same_model, build

torch = pytest.importorskip("torch")
T = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from tensord.integrations.transformers import (  # noqa: E402
    from_store,
    publish_model,
    swap_weights,
    swapping,
)
from tensord_server.cli import transfer  # noqa: E402
from tensord_server.cli.client import Client  # noqa: E402


@pytest.fixture
def transport():
    return "local"


@pytest.fixture(autouse=True)
def quiet():
    T.logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def load(store, folder):
    transfer.load(Client(store.address), str(folder), "m")
    return store.fetch_all("m", framework="torch")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def plain(model, folder, seed):
    model.save_pretrained(folder)


def sharded(model, folder, seed):
    model.bfloat16().save_pretrained(folder, max_shard_size="8KB")


def pickled(model, folder, seed):
    plain(model, folder, seed)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    save_file({"v_head.weight": torch.ones(1, 32)}, folder / "value_head.safetensors")


def pickled_shards(model, folder, seed):
    sharded(model, folder, seed)
    for file in folder.glob("*.safetensors"):
        torch.save(load_file(file), file.with_suffix(".bin"))
        file.unlink()
    index = folder / "model.safetensors.index.json"
    text = index.read_text().replace(".safetensors", ".bin")
    index.rename(folder / "pytorch_model.bin.index.json").write_text(text)


def mixed(model, folder, seed):
    plain(model, folder, seed)
    tensors = load_file(folder / "model.safetensors")
    halves = {key: x.half() if "layers" in key else x.clone() for key, x in tensors.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})


def mixed_with_no_dtype(model, folder, seed):
    """The first tensor of the first shard decides, and here that is not the set's first."""
    model.save_pretrained(folder, max_shard_size="8KB")
    edit(folder / "config.json", dtype=None)
    last = max(folder.glob("*.safetensors"))
    save_file({key: x.bfloat16() for key, x in load_file(last).items()}, last, {"format": "pt"})
    last.rename(folder / "a.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(last.name, "a.safetensors"))


def named_weights(model, folder, seed):
    plain(model, folder, seed)
    tensors = load_file((folder / "model.safetensors").rename(folder / "tuned.safetensors"))
    save_file({key: -x for key, x in tensors.items()}, folder / "model.safetensors")
    edit(folder / "config.json", transformers_weights="tuned.safetensors")


def old_generation_settings(model, folder, seed):
    plain(model, folder, seed)
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", max_length=10 + seed, num_beams=2)


def new_settings(model, folder, seed):
    model.generation_config.eos_token_id, model.config.use_cache = 5 + seed, bool(seed)
    plain(model, folder, seed)


def new_dtype(model, folder, seed):
    plain(model.to([torch.bfloat16, torch.float32, torch.float16][seed]), folder, seed)


def fp8(model, folder, seed):
    pytest.importorskip("accelerate")
    plain(model.bfloat16(), folder, seed)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for key in [key for key in tensors if re.search(r"layers.*mlp.*_proj\.weight", key)]:
        scale = tensors[key].float().abs().max().reshape(1, 1) / 448
        tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scale
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    blocks = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit(folder / "config.json", quantization_config=blocks)


def lora(**more):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(**{"target_modules": ["v_proj"], "init_lora_weights": False} | more)


def with_adapter(model, folder, seed):
    plain(model, folder, seed)
    config = lora()
    pytest.importorskip("peft").get_peft_model(model, config).save_pretrained(folder)


CAUSAL = T.AutoModelForCausalLM
GRID = [
    *((kind, form, None, {}) for kind in ARCHITECTURES for form in (plain, sharded, pickled)),
    *((kind, plain, None, {"dtype": "float16"}) for kind in ARCHITECTURES),
    *((kind, new_dtype, None, {}) for kind in ("dense", "float32 router", "multimodal")),
    *((kind, mixed, None, {}) for kind in ("dense", "experts")),
    *((kind, old_generation_settings, None, {}) for kind in ("dense", "bart")),
    *((kind, with_adapter, None, {}) for kind in ("dense", "reward")),
    *(("dense", form, None, {}) for form in (pickled_shards, mixed_with_no_dtype, named_weights)),
    *(("dense", form, None, {}) for form in (new_settings, fp8)),
    ("multimodal", fp8, None, {}),
    ("multimodal", fp8, CAUSAL, {}),
    ("multimodal", plain, CAUSAL, {}),
    ("dense", sharded, CAUSAL, {"torch_dtype": torch.float32}),
    ("dense", plain, None, {"use_cache": False, "rms_norm_eps": 0.5}),
    ("tied", plain, T.Qwen2ForCausalLM, {"attn_implementation": "eager", "use_cache": False}),
]


def case_id(part):
    return getattr(part, "__name__", None) or (",".join(part) if type(part) is dict else part)


@pytest.mark.parametrize(("kind", "form", "cls", "options"), GRID, ids=case_id)
def test_a_folder_and_each_next_one(store, tmp_path, kind, form, cls, options):
    model, named = None, getattr(T, ARCHITECTURES[kind][0])
    for seed in range(3):
        form(build(kind, seed), folder := tmp_path / str(seed), seed)
        expected, weights = (cls or named).from_pretrained(folder, **options), load(store, folder)
        if model is None:
            model = from_store(store, "m", cls, **options)
        else:
            swap_weights(model, weights)
        assert_same_model(model, expected)
    transfer.save(Client(store.address), "m", f"{tmp_path}/saved/")
    assert_same_model((cls or named).from_pretrained(tmp_path / "saved", **options), expected)


@pytest.mark.parametrize(
    ("dtype", "original_format"), [(None, False), ("float16", False), ("bfloat16", True)]
)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_published_model_and_the_next(store, tmp_path, kind, dtype, original_format):
    model = None
    for seed in range(2):
        (trainer := build(kind, seed)).save_pretrained(folder := tmp_path / str(seed))
        publish_model(store, "m", trainer, dtype=dtype, original_format=original_format)
        model = model or from_store(store, "m")
        swap_weights(model, store.fetch_all("m", framework="torch"))
        assert_same_model(model, type(trainer).from_pretrained(folder, dtype=dtype))


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "square experts"])
def test_weights_that_need_no_conversion_are_swapped_with_no_load(store, kind, monkeypatch):
    publish_model(store, "m", build(kind, 0), dtype="bfloat16")
    model = from_store(store, "m")
    publish_model(store, "m", build(kind, 1), dtype="bfloat16")
    monkeypatch.delattr(swapping, "load")
    swap_weights(model, weights := store.fetch_all("m", framework="torch"))
    addresses = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert addresses == {key: tensor.data_ptr() for key, tensor in weights.items()}


def test_a_model_that_was_dequantized_can_be_published(store, tmp_path):
    fp8(build("dense", 0), tmp_path, 0)
    publish_model(store, "m", expected := CAUSAL.from_pretrained(tmp_path))
    assert_same_model(from_store(store, "m"), expected)


def test_a_head_that_was_only_equal_to_the_embedding_is_never_taken_for_it(store):
    trainer = build("tied", 0)
    trainer.lm_head.weight = torch.nn.Parameter(trainer.lm_head.weight.detach().clone())
    publish_model(store, "m", trainer)
    model, before = from_store(store, "m"), from_store(store, "m")
    trainer.lm_head.weight.data.mul_(2)
    publish_model(store, "m", trainer)
    with pytest.raises(tensord.InvalidArgument, match="no longer ties"):
        swap_weights(model, store.fetch_all("m", framework="torch"))
    assert_same_model(model, before)
    assert torch.equal(from_store(store, "m")(TOKENS).logits, trainer(TOKENS).logits)


@pytest.mark.parametrize("way", ["PeftModel", "add_adapter"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}},
    ],
    ids=case_id,
)
def test_a_model_with_an_adapter(store, way, more):
    if "modules_to_save" in more and T.__version__.startswith("5.10."):
        pytest.skip("this transformers loads no modules_to_save")
    config, trainer, model = lora(**more), build("dense", 0), None
    if way == "PeftModel":
        trainer = pytest.importorskip("peft").get_peft_model(trainer, config)
    else:
        trainer.add_adapter(config)
    for _ in range(2):
        for parameter in trainer.eval().parameters():
            parameter.data.add_(parameter.requires_grad * 0.1 * torch.randn_like(parameter))
        publish_model(store, "m", trainer)
        model = model or from_store(store, "m")
        swap_weights(model, store.fetch_all("m", framework="torch"))
        assert torch.equal(model(TOKENS).logits, trainer(TOKENS).logits)


def test_a_model_that_no_reader_could_load_replaces_nothing(store):
    peft, revision = pytest.importorskip("peft"), publish_model(store, "m", build("dense", 0))
    (merged := peft.get_peft_model(build("dense", 1), lora())).merge_adapter()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    normed, widened = build("dense", 1), build("dense", 1)
    torch.nn.utils.parametrizations.weight_norm(normed.lm_head)
    widened.lm_head = torch.nn.Linear(32, 70, bias=False)
    for model, cause in (
        (merged, "none merged"),
        (peft.get_peft_model(build("dense", 1), prompt), "only LoRA"),
        (peft.get_peft_model(build("dense", 1), lora(use_dora=True)), "cannot load an adapter"),
        (normed, "'lm_head.weight' is wrapped"),
        (widened, r"has the shape \(70, 32\)"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            publish_model(store, "m", model)
    assert store.wait("m") == revision


def test_an_adapter_hides_no_missing_weight(store, tmp_path):
    with_adapter(build("dense", 0), tmp_path, 0)
    load(store, tmp_path)
    store.delete("m/model.norm.weight")
    with pytest.raises(tensord.InvalidArgument, match="lacks 1 of"):
        from_store(store, "m")


def test_the_class_is_never_guessed(store, tmp_path):
    plain(build("reward", 0), tmp_path, 0)
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    for named, cause in ((["Mine"], "is a Mine, and not a"), (None, "no place for 'score.weight'")):
        edit(tmp_path / "config.json", architectures=named)
        load(store, tmp_path)
        with pytest.raises(tensord.InvalidArgument, match=cause):
            from_store(store, "m")
    for option in ({"variant": "fp16"}, {"subfolder": "a"}, {"use_safetensors": False}):
        with pytest.raises(tensord.InvalidArgument, match="chooses among files"):
            from_store(store, "m", T.LlamaForSequenceClassification, **option)


def test_a_set_with_the_two_config_attrs_alone_loads_and_swaps(store, tmp_path):
    """Earlier releases stored a state dict in this way."""
    model = None
    for seed in range(2):
        (trainer := build("tied", seed)).save_pretrained(tmp_path)
        attrs = {"tensord.config": trainer.config.to_json_string()}
        attrs["tensord.generation_config"] = trainer.generation_config.to_json_string()
        store.publish("m", trainer.state_dict(), attrs=attrs)
        model = model or from_store(store, "m")
        swap_weights(model, store.fetch_all("m", framework="torch"))
        assert_same_model(model, CAUSAL.from_pretrained(tmp_path))


@pytest.mark.parametrize("target", ["out/", "out.safetensors"])
def test_accelerate_reads_what_was_saved(store, tmp_path, target):
    accelerate = pytest.importorskip("accelerate")
    publish_model(store, "m", trainer := build("dense", 0), attrs={"step": "1"})
    assert not run_command("save", "m", f"{tmp_path}/{target}", "--address", store.address).stderr
    accelerate.load_checkpoint_in_model(found := build("dense", 1), str(tmp_path / target))
    assert torch.equal(found(TOKENS).logits, trainer(TOKENS).logits)


def test_a_swap_takes_over_the_tokens_that_a_trainer_has_set(store):
    """This model counts its positions from its padding token."""
    for pad in (1, 4):
        torch.manual_seed(0)
        config = T.RobertaConfig(**TEXT | {"pad_token_id": pad, "eos_token_id": pad + 1})
        publish_model(store, "m", T.RobertaForMaskedLM(config))
        if pad == 1:
            model = from_store(store, "m")
    swap_weights(model, store.fetch_all("m", framework="torch"))
    assert_same_model(model, from_store(store, "m"))
    assert model.config.eos_token_id == 5
