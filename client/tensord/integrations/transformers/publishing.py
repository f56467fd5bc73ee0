"""Publishes a model as the set that `tensord load` would make of what `save_pretrained` writes."""

import copy
import json
import re
import tempfile
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from tensord import InvalidArgument, Store
from tensord._common.dtypes import DType, parse_dtype
from tensord._convert.casts import Cast
from tensord._convert.torch_arrays import identity, torch_dtype
from tensord.integrations.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    attr_of,
)
from tensord.integrations.transformers.loading import state_of

# For each model: its config's text, a model built from that with no memory, and `_is_reloadable`.
_skeletons = weakref.WeakKeyDictionary[Any, tuple[str, Any, bool]]()


def publish_model(
    store: Store, prefix: str, model: Any, *, original_format: bool = False, **options: Any
) -> int | None:
    """Publishes a model's weights, its configs and its active adapter, and returns the revision.

    The options are those of `Store.draft`, so each rank of a sharded model can call it. `dtype`
    casts what `from_pretrained` would. With `original_format` the tensors are as `save_pretrained`
    writes them, which other engines expect.
    """
    model, dtype = _unwrap(model), options.pop("dtype", None)
    wanted = None if dtype is None else torch_dtype(parse_dtype(dtype))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is config or (wanted and part is not None):
            part.dtype = wanted or model.dtype
    state, files, adapter = state_of(model), _files(model, config), dict[str, Any]()
    if getattr(model, "peft_config", None):
        files[ADAPTER_CONFIG], state, adapter = _split_adapter(model, state)
    casts: dict[str, DType | None] = {}
    if (quantizer := getattr(model, "hf_quantizer", None)) and _is_quantized(config):
        if adapter or wanted or not quantizer.is_serializable():
            raise InvalidArgument(
                "a quantized model is published as it is: with no dtype or adapter, and only if "
                "transformers can save it"
            )
        state, original_format = quantizer.get_state_dict_and_metadata(model)[0] or state, True
    else:
        skeleton, is_reloadable = _skeleton(model, config, files[CONFIG])
        _check_loadable(model, skeleton, state)
        original_format = original_format or not is_reloadable
        casts = _casts(skeleton, state, wanted) if wanted else {}
    if original_format:
        state = _cast_now(state, casts)  # The keys of `casts` are about to change.
        state, casts = conversions.revert_weight_conversion(model, state), {}
    attrs = {attr_of(name): text for name, text in files.items()} | dict(options.pop("attrs", {}))
    with store.draft(prefix, attrs=attrs, **options) as draft:
        draft.put_all({key: Cast(value, casts.get(key)) for key, value in state.items()} | adapter)
    return draft.revision


def _unwrap(model: Any) -> Any:
    while not isinstance(model, PreTrainedModel):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None and hasattr(model, "active_peft_config"):
            _check_lora(model.active_peft_config)
            inner = model.get_base_model()
        if inner is None:
            raise InvalidArgument(f"a {type(model).__name__} is no model of transformers")
        model = inner
    return model


def _is_quantized(config: Any) -> bool:
    return getattr(config, "quantization_config", None) is not None


def _files(model: Any, config: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        files = {CONFIG: Path(folder, CONFIG).read_text("utf-8")}
    if model.can_generate():
        generation = copy.copy(model.generation_config)
        generation.validate()  # Or no reader could load the set.
        generation.compile_config = None  # `save_pretrained` leaves it out too.
        files[GENERATION_CONFIG] = generation.to_json_string()
    return files


def _skeleton(model: Any, config: Any, text: str) -> tuple[Any, bool]:
    """The model that a reader builds before it loads any weight, and `_is_reloadable` of that."""
    if (found := _skeletons.get(model)) is None or found[0] != text:
        cls = next(one for one in type(model).__mro__ if not one.__name__.startswith("FSDP"))
        try:
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                skeleton = cls._from_config(copy.deepcopy(config))  # type: ignore[attr-defined]
        except TypeError:  # It needs more arguments, which its readers give too.
            return model, _is_reloadable(model)
        found = _skeletons[model] = text, skeleton, _is_reloadable(skeleton)
    return found[1:]


def _is_reloadable(model: Any) -> bool:
    """Says whether transformers would load the model's state dict with no conversion."""
    steps, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, conversions.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, conversions.WeightConverter)]
    for key in state:
        found = conversions.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if found[0] in state and found != (key, None):
            return False
    return True


def _check_loadable(model: Any, skeleton: Any, state: dict[str, Any]) -> None:
    """A layer that the model was built without may be absent, since its reader can say so too."""
    layers = {name.replace("._orig_mod", "") for name, _ in model.named_modules()}
    for key, expected in skeleton.state_dict().items():
        if key not in state and key.rpartition(".")[0] in layers:
            problem = "is wrapped or renamed"
        elif key in state and getattr(state[key], "shape", 0) != getattr(expected, "shape", 0):
            problem = f"has the shape {tuple(state[key].shape)}, and not {tuple(expected.shape)}"
        else:
            continue
        raise InvalidArgument(f"no reader could load this model by its config: {key!r} {problem}")


def _casts(skeleton: Any, state: dict[str, Any], dtype: Any) -> dict[str, DType | None]:
    """The dtype of each key. Those that the class keeps in a dtype of its own are not cast."""
    plan, built = skeleton._get_dtype_plan(dtype), skeleton.state_dict()  # noqa: SLF001
    kept = re.compile("|".join(pattern.replace("*", ".*") for pattern in plan) or "(?!)")
    is_built_in = skeleton.config.dtype == dtype
    own = {key for key, x in built.items() if is_built_in and getattr(x, "dtype", 0) != dtype}
    kind = parse_dtype(dtype)
    return {key: None if key in own or kept.search(key) else kind for key in state}


def _cast_now(state: dict[str, Any], casts: dict[str, DType | None]) -> dict[str, Any]:
    """The state with its casts made. Tied tensors stay tied."""
    made: dict[Hashable, Any] = {}
    for key, kind in casts.items():
        if kind and state[key].is_floating_point() and state[key].ndim:
            made.setdefault(identity(state[key]), state[key].to(torch_dtype(kind)))
    return {k: made.get(identity(x), x) if casts.get(k) else x for k, x in state.items()}


def _check_lora(config: Any) -> None:
    if config.peft_type != "LORA":
        raise InvalidArgument(f"only LoRA adapters can be published, and not {config.peft_type}")


def _split_adapter(model: Any, state: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The active adapter's config, the base model's tensors, and the adapter's."""
    import peft

    status = peft.get_model_status(model)
    if status.enabled is not True or status.merged_adapters or len(status.active_adapters) != 1:
        raise InvalidArgument(
            "a model with adapters must have exactly one that is active, and none merged or "
            "disabled; or publish what merge_and_unload() returns"
        )
    (name,) = status.active_adapters
    _check_lora(config := model.peft_config[name])
    # Some ways to initialise an adapter change the base, which has been changed once already.
    settings = config.to_dict() | {"init_lora_weights": True, "inference_mode": True}
    tensors = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
    if strays := [key for key in tensors if re.search(r"\.lora_(?!(embedding_)?[AB]\b)", key)]:
        raise InvalidArgument(
            f"transformers cannot load an adapter with {strays[0]!r}; publish what "
            "merge_and_unload() returns"
        )
    return (
        json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n",
        {
            re.sub(r"\.(base_layer|original_module)(?=\.)", "", key): tensor
            for key, tensor in state.items()
            if not re.search(r"\.(lora_\w+|modules_to_save)\.", key)
        },
        {f"{ADAPTER_WEIGHTS}/base_model.model.{key}": tensor for key, tensor in tensors.items()},
    )
