"""Tiny models of the real transformers. Without that, a module that imports this is skipped."""

import json

import pytest

torch = pytest.importorskip("torch")
T = pytest.importorskip("transformers")

TOKENS = torch.arange(3, 9)[None]
TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
ROUTED = {"first_k_dense_replace": 0, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
ROUTED |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "q_lora_rank": 8}
BART = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_position_embeddings": 32}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
SQUARE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32, "head_dim": 16}
ARCHITECTURES = {
    "dense": ("LlamaForCausalLM", TEXT),
    "tied": ("Qwen2ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "experts": ("MixtralForCausalLM", TEXT | {"num_local_experts": 2}),
    "float32 router": ("DeepseekV3ForCausalLM", TEXT | ROUTED | {"kv_lora_rank": 8}),
    "bart": ("BartForConditionalGeneration", BART),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    "multimodal": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": TEXT | {"layer_types": ["full_attention"]}, "vision_config": VISION},
    ),
    # Its files have the experts transposed, under the model's own names and in the same shape.
    "square experts": (
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": TEXT | SQUARE, "vision_config": VISION | {"deepstack_visual_indexes": []}},
    ),
    "reward": ("LlamaForSequenceClassification", TEXT | {"num_labels": 1}),
}


def build(kind, seed):
    torch.manual_seed(seed)
    name, settings = ARCHITECTURES[kind]
    cls = getattr(T, name)
    model = cls(cls.config_class(**json.loads(json.dumps(settings))))
    for tensor in model.state_dict().values():  # No bias or norm is left at a round number.
        tensor.add_(0.02 * torch.randn_like(tensor))
    return model.eval()


def settings(config):
    return json.loads(json.dumps(config.to_dict() | {"_name_or_path": ""}, default=str))


def assert_same_model(found, expected):
    assert (type(found), found.training) == (type(expected), False)
    for part in (lambda m: m.state_dict(), lambda m: dict(m.named_buffers())):
        torch.testing.assert_close(part(found), part(expected), rtol=0, atol=0)
    assert found.config.dtype == expected.config.dtype
    assert found.config.get_text_config().use_cache == expected.config.get_text_config().use_cache
    if expected.can_generate():
        assert settings(found.generation_config) == settings(expected.generation_config)
    inputs = {"decoder_input_ids": TOKENS} if expected.config.is_encoder_decoder else {}
    inputs["use_cache"] = False
    with torch.no_grad():
        assert torch.equal(found(TOKENS, **inputs).logits, expected(TOKENS, **inputs).logits)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[EOS]", *map(str, range(62))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[PAD]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return T.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", eos_token="[EOS]", chat_template="{{ 7 }}"
    )


def adapted(model, seed=0, targets=("q_proj", "down_proj"), **settings):
    """Returns a PeftModel whose adapter is not zero."""
    import peft

    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **settings))
    for value in model.parameters():
        if value.requires_grad:
            value.data.add_(0.1 * torch.randn_like(value))
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits
