"""Makes a model of a set, and moves it from one version to the next.

A swap loads the new version as `from_store` did the first, and gives the model that load's tensors.
It skips the load only where the last one has shown each tensor to be the set's own, unchanged.
"""

import copy
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from tensord import InvalidArgument, Store, TensorSet
from tensord.integrations.model_folders import ADAPTER_CONFIG, CONFIG
from tensord.integrations.transformers import devices
from tensord.integrations.transformers.adapters import check_unmerged
from tensord.integrations.transformers.loading import files_of, load
from tensord.integrations.transformers.wrappers import (
    base_name,
    is_adapters,
    plain_name,
    state_of,
    unwrap,
)

# The settings of a config that a model reads anew each time, or never.
_LIVE_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version"}
# Those that a trainer changes as it starts. A swap takes them over.
_TOKEN_SETTINGS = {"bos_token_id", "eos_token_id", "pad_token_id"}
_FOLLOWED_SETTINGS = {"use_cache", *_TOKEN_SETTINGS}
_REMAKE = "make a new model with from_store"


@dataclass(slots=True)
class _Load:
    """The inputs of one load, and the model's settings and tensors that came of them."""

    files: dict[str, str]
    keys: frozenset[str]
    unused: set[str]  # The keys that the model has no place for.
    model_class: type
    settings: dict[str, Any]
    generation: dict[str, Any] | None
    dtypes: dict[str, Any]
    # The keys that each of the model's tensors is. It is empty if any was converted.
    sources: dict[str, list[str]]


@dataclass(slots=True)
class _Origin:
    """The class, the options and the last load with which a model came from its set."""

    cls: Any
    options: dict[str, Any]
    last: _Load
    is_cast: bool = False  # Its user has chosen another dtype than the load's.
    tensors: dict[str, Any] = field(default_factory=dict)  # As of the last load.


_origins = weakref.WeakKeyDictionary[Any, _Origin]()


@torch.inference_mode(False)  # type: ignore[untyped-decorator]  # Or no swap could follow.
def from_store(
    store: Store,
    prefix: str,
    cls: Any = None,
    *,
    revision: int | None = None,
    share: bool = True,
    stale: bool = False,
    **options: Any,
) -> Any:
    """Loads a set as `cls.from_pretrained` would load its folder, but on shared memory.

    By default `cls` is the class that the config names. `config` is needed if the set has none.
    The model's `tensord_revision` and `tensord_attrs` are those of its version. Without `share`,
    a set on a GPU is copied, so that swaps leave the model's tensors where they are. `stale` is as
    for `fetch_all`.
    """
    weights = store.fetch_all(prefix, revision=revision, framework="torch", stale=stale)
    if "config" in options:
        options["config"] = copy.deepcopy(options["config"])
    model, report, done = _load(weights, files_of(weights), cls, options)
    is_placed = options.get("device_map") is not None or getattr(model, "hf_quantizer", None)
    if (gpu := _gpu_of(weights)) is not None and not is_placed:
        model.to(gpu)
    origin = _origins[model] = _Origin(cls, options, done, tensors=_state(model))
    devices.shared_addresses[model] = _gpu_addresses(weights)
    if not share:
        devices.unshare(model, origin.tensors.values())
        devices.shared_addresses[model] = set()
    model.tensord_revision, model.tensord_attrs = weights.revision, dict(weights.attrs)
    return (model, report) if options.get("output_loading_info") else model


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def swap_weights(model: Any, weights: TensorSet) -> None:
    """Moves a model of `from_store` to another version, fetched with `framework="torch"`.

    Call it between two forward passes. If it raises, the model is as it was. Adapters that were
    added to the model stay as they are.
    """
    with suppress(InvalidArgument):
        model = unwrap(model)
    if (origin := _origins.get(model)) is None:
        raise InvalidArgument("this model did not come from from_store; see tensord.attach")
    devices.check_torch(weights)
    check_unmerged(model)
    if CONFIG not in (files := files_of(weights)):
        files = origin.last.files | files
    if files == origin.last.files and (pairs := _direct_pairs(model, weights, origin)):
        devices.assign(pairs, devices.shared_addresses[model])
    else:
        _reload(model, weights, files, origin)
    if devices.shared_addresses[model]:
        devices.shared_addresses[model] = _gpu_addresses(weights)
    model.tensord_revision, model.tensord_attrs = weights.revision, dict(weights.attrs)


def _gpu_of(weights: TensorSet) -> Any:
    return next((tensor.device for tensor in weights.values() if devices.is_on_gpu(tensor)), None)


def _gpu_addresses(weights: TensorSet) -> set[int]:
    return {devices.address_of(x) for x in weights.values() if devices.is_on_gpu(x)}


def _load(
    weights: TensorSet, files: dict[str, str], cls: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any], _Load]:
    """Loads a version. Of one on a GPU, the tensors that need no conversion stay there."""
    if (gpu := _gpu_of(weights)) is None or options.get("device_map") is not None:
        return _load_tensors(weights, weights, files, cls, options)
    if "quantization_config" in files.get(CONFIG, "") or "quantization_config" in options:
        return _load_tensors(weights, weights, files, cls, options | {"device_map": gpu})
    # transformers would copy every tensor to the host. So it gets stand-ins, and if it has only
    # put those in their places, the set's own take over.
    model, report, done = _load_tensors(weights, devices.stand_ins(weights), files, cls, options)
    if not done.sources:
        return _load_tensors(weights, weights, files, cls, options)
    state = _state(model)
    devices.replace([(state[name], weights[keys[0]]) for name, keys in done.sources.items()])
    return model, report, done


def _load_tensors(
    weights: TensorSet,
    tensors: Mapping[str, Any],
    files: dict[str, str],
    cls: Any,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any], _Load]:
    writes = _writes(tensors)
    model, report = load(weights.prefix, tensors, files, cls, options)
    is_plain = _writes(tensors) == writes and getattr(model, "hf_quantizer", None) is None
    done = _Load(
        files,
        frozenset(weights),
        set(report["unexpected_keys"]),
        type(model),
        model.config.to_dict() | {ADAPTER_CONFIG: files.get(ADAPTER_CONFIG)},
        model.generation_config.to_dict() if model.can_generate() else None,
        {name: tensor.dtype for name, tensor in _tensors(model).items()},
        _sources(model, tensors) if is_plain else {},
    )
    return model, report, done


def _writes(weights: Mapping[str, Any]) -> list[int]:
    """Torch's count of the writes in place to each tensor."""
    return [tensor._version for tensor in weights.values() if not tensor.is_inference()]  # noqa: SLF001


def _tensors(model: Any) -> dict[str, Any]:
    """Returns a model's parameters and buffers, with those that a state dict leaves out."""
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {base_name(plain_name(name)): tensor for name, tensor in named}


def _state(model: Any) -> dict[str, Any]:
    """Returns a model's saved tensors, under names that no adapter changes."""
    return {base_name(name): x for name, x in state_of(model, keep_vars=True).items()}


def _view(tensor: Any) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _sources(model: Any, weights: Mapping[str, Any]) -> dict[str, list[str]]:
    state = _state(model)
    if not all(map(_is_plain, state.values())):
        return {}
    keys: dict[Hashable, list[str]] = {}
    for key, tensor in weights.items():
        keys.setdefault(_view(tensor), []).append(key)
    sources = {name: keys.get(_view(tensor), []) for name, tensor in state.items()}
    # transformers also ties tensors that are only equal, and those may differ in the next version.
    names = Counter(map(id, state.values()))
    tied_shapes = {tensor.shape for tensor in state.values() if names[id(tensor)] > 1}
    spare = weights.keys() - {key for found in sources.values() for key in found}
    is_tied_by_value = any(weights[key].shape in tied_shapes for key in spare)
    return sources if all(sources.values()) and not is_tied_by_value else {}


def _direct_pairs(model: Any, weights: TensorSet, origin: _Origin) -> list[tuple[Any, Any]]:
    """Pairs each of the model's tensors with its new value, or gives [] if a load is needed."""
    if weights.keys() != origin.last.keys:
        return []
    # A cast or a move replaces buffers. A wrapper only renames tensors.
    own = _state(model)
    present, pairs = set(map(id, own.values())), []
    for name, keys in origin.last.sources.items():
        old, new = origin.tensors[name], weights[keys[0]]
        if id(old) not in present or own.get(name, old) is not old:
            return []
        if new.shape != old.shape:
            return []
        if not new.dtype == old.dtype == origin.last.dtypes.get(name):
            return []
        if any(weights[other] is not new for other in keys):
            return []
        pairs.append((old, new))
    return pairs


def _reload(model: Any, weights: TensorSet, files: dict[str, str], origin: _Origin) -> None:
    options = dict(origin.options)
    if getattr(model, "hf_quantizer", None) is None:  # So that no GPU holds the model twice.
        options.pop("device_map", None)
    loaded, _, done = _load(weights, files, origin.cls, options)
    last, own, given = origin.last, _tensors(model), _tensors(loaded)
    _check_alike(weights, origin, done)
    state = {name: x for name, x in _state(model).items() if name in given or not is_adapters(name)}
    _check_fits(weights.prefix, state, own, given)
    is_cast = origin.is_cast or any(
        old.dtype != last.dtypes.get(name, old.dtype) for name, old in own.items()
    )
    if not is_cast:  # Buffers that no checkpoint has follow the model's dtype too.
        state |= {n: old for n, old in own.items() if n in given and given[n].dtype != old.dtype}
    pairs = {id(old): (old, given[name].detach()) for name, old in state.items()}.values()
    retyped = {
        id(old): new.to(old.device, copy=devices.is_on_gpu(old))
        for old, new in pairs
        if not is_cast and new.dtype != old.dtype
    }
    devices.assign(
        [pair for pair in pairs if id(pair[0]) not in retyped], devices.shared_addresses[model]
    )
    devices.replace([(old, retyped[id(old)]) for old, _ in pairs if id(old) in retyped])
    if not is_cast:
        for name in ("", *model.config.sub_configs):
            if (config := getattr(model.config, name, model.config)) is not None:
                config.dtype = loaded.config.dtype
    if _follow_settings(model.config, last.settings, done.settings) & _TOKEN_SETTINGS:
        _follow_tokens(model, loaded)
        unsaved = [
            (x, given[name]) for name, x in own.items() if name in given.keys() - state.keys()
        ]
        devices.assign(unsaved, devices.shared_addresses[model])
    if done.generation != last.generation:
        model.generation_config = loaded.generation_config
    origin.last, origin.is_cast, origin.tensors = done, is_cast, state
    if not done.sources.keys() <= state.keys():
        done.sources = {}


def _follow_settings(config: Any, old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Gives a config the followed settings that have changed, and returns their names."""
    changed = {name for name in _FOLLOWED_SETTINGS if old.get(name) != new.get(name)}
    for name in changed:
        setattr(config, name, new.get(name))
    for name in config.sub_configs:
        if old.get(name) and new.get(name):
            changed |= _follow_settings(getattr(config, name), old[name], new[name])
    return changed


def _follow_tokens(model: Any, loaded: Any) -> None:
    """Some layers keep a token's id from the time that they were built."""
    new = {base_name(f"{name}."): layer for name, layer in loaded.named_modules()}
    for name, layer in model.named_modules():
        source = vars(new.get(base_name(f"{plain_name(name)}."), layer))
        for setting in {"padding_idx", *_TOKEN_SETTINGS} & vars(layer).keys() & source.keys():
            setattr(layer, setting, source[setting])


def _fixed(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: _fixed(value)
        for key, value in settings.items()
        if key not in _LIVE_SETTINGS | _FOLLOWED_SETTINGS
    }


def _check_alike(weights: TensorSet, origin: _Origin, done: _Load) -> None:
    """Refuses a version whose model differs in more than its tensors."""
    last, prefix = origin.last, weights.prefix
    if done.model_class is not last.model_class:
        raise InvalidArgument(f"{prefix!r} is now a {done.model_class.__name__}; {_REMAKE}")
    old, new = _fixed(last.settings), _fixed(done.settings)
    if changed := sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
        raise InvalidArgument(
            f"the config of {prefix!r} has another {changed[0]!r} than the model's; {_REMAKE}"
        )
    # Only its own config could show that these are not the model's, as a further layer's are.
    has_own_config = CONFIG in files_of(weights) and "config" not in origin.options
    if (more := done.unused - last.unused) and not has_own_config:
        raise InvalidArgument(
            f"the model has no place for {len(more)} of the weights of {prefix!r}, such as "
            f"{min(more)!r}"
        )


def _check_fits(
    prefix: str, state: dict[str, Any], own: dict[str, Any], given: dict[str, Any]
) -> None:
    """Refuses unless the new tensors can take the place of all that the model has."""
    views: dict[int, Hashable] = {}
    for name, old in state.items():
        if name not in own or not _is_plain(old) or not _is_plain(given.get(name, old)):
            raise InvalidArgument(
                f"the model's {name!r} is packed, sharded or offloaded, so no swap can move it; "
                + _REMAKE
            )
        if name not in given or given[name].shape != old.shape:
            raise InvalidArgument(f"the model's {name!r} was added or reshaped; {_REMAKE}")
        if views.setdefault(id(old), _view(given[name])) != _view(given[name]):
            raise InvalidArgument(f"{prefix!r} no longer ties {name!r}, as the model does")
