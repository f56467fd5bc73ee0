"""Publishes a model as the set that `tensord load` would make of what `save_pretrained` writes."""

import copy
import re
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from tensord import InvalidArgument, Store
from tensord._common.dtypes import DType, parse_dtype
from tensord._convert.casts import Cast
from tensord._convert.torch_arrays import torch_dtype
from tensord.integrations.model_folders import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, attr_of
from tensord.integrations.transformers import adapters, tokenizers
from tensord.integrations.transformers.merging import Merged, boxes_of, merged
from tensord.integrations.transformers.original_format import Plan, compute, plan_for
from tensord.integrations.transformers.wrappers import base_name, plain_name, state_of, unwrap

# For each model: its config's text, a model built from that with no memory, and `_is_reloadable`.
_skeletons = weakref.WeakKeyDictionary[Any, tuple[str, Any, bool]]()


def publish_model(
    store: Store,
    prefix: str,
    model: Any,
    *,
    tokenizer: Any = None,
    merge: bool = False,
    original_format: bool = False,
    **options: Any,
) -> int | None:
    """Publishes a model's weights, its configs and its active adapter, and returns the revision.

    The options are those of `Store.draft`, so each rank of a sharded model can call it. `dtype`
    casts what `from_pretrained` would. With `merge` the adapters are added into the weights. With
    `original_format` the tensors are as `save_pretrained` writes them, which other engines expect.
    """
    is_saved = tokenizer is not None and not options.get("rank")
    more = tokenizers.tensors_of(tokenizer) if is_saved else {}
    return publish_with(
        store, prefix, model, more, merge=merge, original_format=original_format, **options
    )


def publish_with(
    store: Store,
    prefix: str,
    model: Any,
    more: Mapping[str, Any],
    *,
    merge: bool = False,
    original_format: bool = False,
    **options: Any,
) -> int | None:
    """Does `publish_model`, with some more members."""
    model, dtype = unwrap(model), options.pop("dtype", None)
    wanted = None if dtype is None else torch_dtype(parse_dtype(dtype))
    config, state, files = _config(model, wanted), state_of(model), dict[str, str]()
    has_adapters = bool(getattr(model, "peft_config", None))
    quantizer = getattr(model, "hf_quantizer", None) if _is_quantized(config) else None
    if quantizer and (has_adapters or wanted or not quantizer.is_serializable()):
        raise InvalidArgument(
            "a quantized model is published as it is: with no dtype or adapter, and only if "
            "transformers can save it. See publish_adapter"
        )
    if has_adapters and merge:
        state, changed = merged(model, state)
        if not changed.isdisjoint(
            key for tie in model.all_tied_weights_keys.items() for key in tie
        ):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    elif has_adapters:
        files[ADAPTER_CONFIG], state, adapter = adapters.split(model, state)
        more = {**more, **adapter}
    files |= _files(model, config)
    casts: dict[str, DType | None] = {}
    if quantizer:
        state = quantizer.get_state_dict_and_metadata(model)[0] or state
        state, original_format = conversions.revert_weight_conversion(model, state), False
    else:
        skeleton, is_reloadable = _skeleton(model, config, files[CONFIG])
        _check_loadable(model, skeleton, state)
        original_format = original_format or not is_reloadable
        casts = _casts(skeleton, state, wanted) if wanted else {}
    plan = plan_for(model, state) if original_format else Plan({key: [key] for key in state})
    present = {key: value for key, value in state.items() if not isinstance(value, Merged)}
    attrs = {attr_of(name): text for name, text in files.items()} | dict(options.pop("attrs", {}))
    with store.draft(prefix, attrs=attrs, **options) as draft:
        draft.put_all([*_parts(plan, present, casts), *more.items()])  # A list keeps the ties.
        draft.put_all(_parts(plan, {k: x for k, x in state.items() if k not in present}, casts))
        for sources, keys in plan.computed.items():
            results = compute(model, {key: state[key] for key in sources}, keys)
            draft.put_all((key, Cast(value, casts.get(sources[0]))) for key, value in results)
    return draft.revision


def uncast_keys(name: str, dtype: object) -> set[str]:
    """Returns the keys that `from_pretrained` of that model would keep out of a cast to the dtype.

    They are given both as the model and as its files have them.
    """
    wanted = torch_dtype(parse_dtype(dtype))
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        cls = getattr(transformers, config.architectures[0])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"transformers has no class for {name!r}: {error}") from error
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        skeleton = cls._from_config(config, dtype=wanted)
    state = skeleton.state_dict()
    kept = {key for key, cast in _casts(skeleton, state, wanted).items() if cast is None}
    plan = plan_for(skeleton, state)
    return kept.union(
        *(plan.renamed.get(key, ()) for key in kept),
        (cut.key for key in kept for cut in plan.cuts.get(key, ())),
        *(keys for sources, keys in plan.computed.items() if kept.intersection(sources)),
    )


def _parts(
    plan: Plan, state: Mapping[str, Any], casts: Mapping[str, DType | None]
) -> Iterator[tuple[str, Cast]]:
    """Yields what this rank has of the set's tensors that need no gather."""
    for source, value in state.items():
        keys, cuts = plan.renamed.get(source, ()), plan.cuts.get(source, ())
        if not isinstance(value, Merged):
            yield from ((key, Cast(value, casts.get(source))) for key in keys)
            keys = ()
        for box in boxes_of(value) if keys or cuts else ():
            yield from ((key, Cast(box, casts.get(source))) for key in keys)
            yield from ((x.key, Cast(part, casts.get(source))) for x in cuts if (part := x.of(box)))


def _config(model: Any, dtype: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is config or (dtype and part is not None):
            part.dtype = dtype or model.dtype
    return config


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
    layers = {base_name(f"{plain_name(name)}.")[:-1] for name, _ in model.named_modules()}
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
