"""Looks through what compilation, data parallelism and PEFT wrap around a model and its layers."""

import re
from typing import Any

from transformers import PreTrainedModel

from tensord import InvalidArgument

_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")
_OF_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save)\.")


def unwrap(model: Any) -> Any:
    """Returns the model of transformers that is in a wrapper, or is the given one."""
    while not isinstance(model, PreTrainedModel):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None and hasattr(model, "active_peft_config"):
            check_lora(model.active_peft_config)
            inner = model.get_base_model()
        if inner is None:
            raise InvalidArgument(f"a {type(model).__name__} is no model of transformers")
        model = inner
    return model


def check_lora(config: Any) -> None:
    if config.peft_type != "LORA":
        raise InvalidArgument(f"only LoRA adapters are supported, and not {config.peft_type}")


def plain_name(name: str) -> str:
    """Returns the name that a layer or a tensor had before any compilation or checkpointing."""
    return _WRAPPERS.sub("", name) if "._" in name else name


def state_of(model: Any, *, keep_vars: bool = False) -> dict[str, Any]:
    """Returns a model's state dict, under plain names."""
    return {plain_name(name): x for name, x in model.state_dict(keep_vars=keep_vars).items()}


def is_adapters(name: str) -> bool:
    """Says whether a model's tensor belongs to one of its adapters."""
    return bool(_OF_ADAPTER.search(f".{name}"))


def base_name(name: str) -> str:
    """Returns the name that a tensor had before an adapter wrapped its layer."""
    return _PEFT_WRAPPERS.sub("", name)
