"""Models of Hugging Face's transformers that run on the server's memory.

publish_model(store, "policy", model)
model = from_store(store, "policy")
for weights in tensord.follow(store, "policy", framework="torch"):
    swap_weights(model, weights)
"""

import copy
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.models.auto.auto_factory import _get_model_class

from tensord import InvalidArgument, Store, TensorSet
from tensord.integrations import MODEL_FILES

__all__ = ["from_store", "publish_model", "swap_weights"]

_CONFIG, _GENERATION_CONFIG = MODEL_FILES
_COMPUTED_IN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(slots=True)
class _Origin:
    """How a model came from its set."""

    options: dict[str, Any]
    config_class: Any
    unused: set[str]  # The set's keys that the model has no place for.
    config: str | None = None
    keys: frozenset[str] = frozenset()
    # Each tensor of the model by name, with its keys. One that was converted has none.
    sources: dict[str, tuple[Any, list[str]]] = field(default_factory=dict)


_origins = weakref.WeakKeyDictionary[Any, _Origin]()


def publish_model(
    store: Store, prefix: str, model: Any, *, original_format: bool = False, **options: Any
) -> int | None:
    """Publishes a model's state dict and its config, and returns the revision.

    The options are those of `Store.draft`, so each rank of a sharded model can call it. With
    `original_format` the tensors are as `save_pretrained` writes them, which other engines expect.
    """
    while not isinstance(model, PreTrainedModel):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None:
            raise InvalidArgument(f"a {type(model).__name__} is no model of transformers")
        model = inner
    config, state = copy.deepcopy(model.config), _state(model)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    dtype = options.get("dtype") or model.dtype
    config.dtype = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    attrs = {_CONFIG: config.to_json_string()}
    if model.can_generate():
        model.generation_config.validate()  # Or no reader could load the set.
        attrs[_GENERATION_CONFIG] = model.generation_config.to_json_string()
    if original_format:
        from transformers.core_model_loading import revert_weight_conversion

        state = revert_weight_conversion(model, state)
    with store.draft(prefix, attrs=attrs | dict(options.pop("attrs", {})), **options) as draft:
        draft.put_all(state)
    return draft.revision


@torch.inference_mode(False)  # type: ignore[untyped-decorator]  # Or no swap could follow.
def from_store(
    store: Store,
    prefix: str,
    cls: Any = AutoModelForCausalLM,
    *,
    revision: int | None = None,
    **options: Any,
) -> Any:
    """A model in evaluation mode whose weights are the set's, in the set's dtype.

    The options go to `from_pretrained`; `config` is needed if the set has none. The model's
    `tensord_revision` says which version it has.
    """
    weights = store.fetch_all(prefix, revision=revision, framework="torch")
    config_class = getattr(cls, "config_class", None) or AutoConfig
    options = _configs(weights, config_class, options) | options
    if sizes := _float_bytes(weights):
        options.setdefault("dtype", sizes.most_common(1)[0][0])
    model, unused = _load(cls, weights, options)
    _origins[model] = origin = _Origin(options, config_class, unused)
    _remember(model, weights, origin)
    return model


def swap_weights(model: Any, weights: TensorSet) -> None:
    """Moves a model of `from_store` to another version, fetched with `framework="torch"`.

    Call it between two forward passes. If it raises, the model is as it was.
    """
    if (origin := _origins.get(model)) is None:
        raise InvalidArgument("this model did not come from from_store; see tensord.attach")
    if not isinstance(weights, TensorSet):
        raise InvalidArgument(f"a {type(weights).__name__} is no result of fetch_all or follow")
    if weights.form[0] != "torch":
        raise InvalidArgument('the weights are not torch tensors; fetch with framework="torch"')
    if (config := weights.attrs.get(_CONFIG)) not in (None, origin.config):
        _check_config(weights, origin)
    if (pairs := _direct_pairs(model, weights, origin)) is None:
        _exchange(_converted_pairs(model, weights, origin))
        _remember(model, weights, origin)
    else:
        _exchange(pairs)
        origin.config, model.tensord_revision = config or origin.config, weights.revision


def _configs(weights: TensorSet, config_class: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """transformers reads them from files, which is where it mends those of its older releases."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for attr in MODEL_FILES.keys() & weights.attrs.keys():
            Path(folder, MODEL_FILES[attr]).write_text(weights.attrs[attr], "utf-8")
        if _GENERATION_CONFIG in weights.attrs:
            found["generation_config"] = GenerationConfig.from_pretrained(folder)
        if _CONFIG in weights.attrs and "config" not in options:
            trust = {"trust_remote_code": options.get("trust_remote_code", False)}
            more = trust if config_class is AutoConfig else {}
            found["config"] = config_class.from_pretrained(folder, **more)
    if "config" not in {*found, *options}:
        raise InvalidArgument(
            f"{weights.prefix!r} has no config; pass config=, or store it with publish_model or "
            "with `tensord load` of the model's folder"
        )
    return found


def _float_bytes(weights: TensorSet) -> Counter[Any]:
    sizes: Counter[Any] = Counter()
    for tensor in weights.values():
        if tensor.dtype in _COMPUTED_IN:
            sizes[tensor.dtype] += tensor.nbytes
    return sizes


def _load(cls: Any, weights: TensorSet, options: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """The model, and the keys that it has no place for."""
    if not issubclass(cls, PreTrainedModel):
        cls, config = _resolve(cls, options["config"])
        options = {**options, "config": config}
    model, report = cls.from_pretrained(
        None,
        state_dict=dict(weights),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Which is refused below, by name.
        **options,
    )
    for keys, problem in (
        (report["missing_keys"], "lacks"),
        ([found[0] for found in report["mismatched_keys"]], "has another shape for"),
    ):
        if keys:
            raise InvalidArgument(
                f"{weights.prefix!r} {problem} {len(keys)} of {cls.__name__}'s weights, such as "
                f"{min(keys)!r}"
            )
    return model, set(report["unexpected_keys"])


def _resolve(auto: Any, config: Any) -> tuple[Any, Any]:
    """An Auto class's own `from_pretrained` may ask the hub for a model that is named "None"."""
    if type(config) not in auto._model_mapping:
        raise InvalidArgument(f"{auto.__name__} has no {config.model_type} model; pass another cls")
    cls = _get_model_class(config, auto._model_mapping)
    is_text_part = cls.config_class is config.sub_configs.get("text_config")
    return cls, config.get_text_config() if is_text_part else config


def _view(tensor: Any) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _state(model: Any, *, keep_vars: bool = False) -> dict[str, Any]:
    """Its state dict, under the names that it had before any part was compiled."""
    state = model.state_dict(keep_vars=keep_vars)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in state.items()}


def _remember(model: Any, weights: TensorSet, origin: _Origin) -> None:
    keys: dict[Hashable, list[str]] = {}
    for key, tensor in weights.items():
        keys.setdefault(_view(tensor), []).append(key)
    own = _state(model, keep_vars=True)
    origin.sources = {name: (old, keys.get(_view(old), [])) for name, old in own.items()}
    origin.config, origin.keys = weights.attrs.get(_CONFIG, origin.config), frozenset(weights)
    model.tensord_revision = weights.revision


def _check_config(weights: TensorSet, origin: _Origin) -> None:
    if origin.config is None:
        return
    before = copy.copy(weights)
    before.attrs = {_CONFIG: origin.config}
    old, new = (
        _configs(one, origin.config_class, {})["config"].to_dict() for one in (before, weights)
    )
    idle = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
    if changed := sorted(key for key in {*old, *new} - idle if old.get(key) != new.get(key)):
        raise InvalidArgument(
            f"the config of {weights.prefix!r} has another {changed[0]!r} than the model's; "
            "make a new model with from_store"
        )


def _direct_pairs(model: Any, weights: TensorSet, origin: _Origin) -> list[tuple[Any, Any]] | None:
    """Each of the model's tensors with its new value, if both it and the set are as they were."""
    if weights.keys() != origin.keys:
        return None
    # A cast or a move replaces buffers. A wrapper, such as an adapter's, only renames tensors.
    own = _state(model, keep_vars=True)
    present, pairs = set(map(id, own.values())), []
    for name, (old, keys) in origin.sources.items():
        if not keys or id(old) not in present or own.get(name, old) is not old:
            return None
        new = weights[keys[0]]
        if new.shape != old.shape or new.dtype != old.dtype or new.device != old.device:
            return None
        if any(weights[other] is not new for other in keys):
            return None
        pairs.append((old, new))
    return pairs


def _converted_pairs(model: Any, weights: TensorSet, origin: _Origin) -> list[tuple[Any, Any]]:
    """The same through a whole load, which renames, fuses and casts as it did at first."""
    own, options = _state(model, keep_vars=True), origin.options | {"config": model.config}
    loaded, unused = _load(type(model), weights, options)
    state = loaded.state_dict()
    if changed := [n for n, old in own.items() if n not in state or state[n].shape != old.shape]:
        raise InvalidArgument(
            f"the model's {changed[0]!r} was added or reshaped; make a new model with from_store"
        )
    # Only the configs could show that these are not the model's, as those of a further layer are.
    if (more := unused - origin.unused) and not (origin.config and _CONFIG in weights.attrs):
        raise InvalidArgument(
            f"the model has no place for {len(more)} of the weights of {weights.prefix!r}, such as "
            f"{min(more)!r}"
        )
    casts = {(state[n].dtype, old.dtype) for n, old in own.items() if old.dtype in _COMPUTED_IN}
    if any(torch.promote_types(given, wanted) != given for given, wanted in casts):
        # The model has been widened, and the dtype of its first load would round the values.
        widest = reduce(torch.promote_types, (wanted for _, wanted in casts))
        del loaded, state
        state = _load(type(model), weights, options | {"dtype": widest})[0].state_dict()
    chosen: dict[int, tuple[Any, Any]] = {}
    for name, old in own.items():
        if _view(chosen.setdefault(id(old), (old, state[name]))[1]) != _view(state[name]):
            raise InvalidArgument(f"{weights.prefix!r} no longer ties {name!r}, as the model does")
    return [(old, new.to(old.device, old.dtype)) for old, new in chosen.values()]


def _exchange(pairs: list[tuple[Any, Any]]) -> None:
    replaced = [old.data for old, _ in pairs]
    for old, new in pairs:
        old.data = new
    # Unmapping the old version takes longer than all the rest.
    threading.Thread(target=_let_go, args=[replaced], name="tensord-swap", daemon=True).start()


def _let_go(tensors: list[Any]) -> None:
    while tensors:
        tensors.pop()
