"""LoRA adapters of PEFT: as sets of their own, and beside their base in a model's set.

Such a set of its own is what `tensord load` makes of the folder that PEFT saves.
"""

import json
import math
import re
import weakref
from typing import Any, NamedTuple

import torch

from tensord import InvalidArgument, Store, TensorSet
from tensord._requests import refuse
from tensord.integrations.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    attr_of,
    by_file,
    files_in,
)
from tensord.integrations.transformers.devices import assign, check_torch, unshare
from tensord.integrations.transformers.wrappers import (
    base_name,
    check_lora,
    is_adapters,
    state_of,
    unwrap,
)

_KEY_PREFIX = "base_model.model."
# The other ways to initialise an adapter, such as PiSSA, change its base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "publish the model with merge=True"


class _Loaded(NamedTuple):
    """An adapter that `load_adapter` has given a model."""

    text: str  # Of its config.
    config: Any  # The model's own object, which goes if the adapter is deleted.
    tensors: dict[str, Any]  # The model's, by their keys in a set.


_loaded = weakref.WeakKeyDictionary[Any, dict[str, _Loaded]]()
_layers = weakref.WeakKeyDictionary[Any, list[Any]]()  # As of the last adapter that was added.


def publish_adapter(
    store: Store, prefix: str, model: Any, *, adapter: str | None = None, **options: Any
) -> int | None:
    """Publishes one LoRA adapter and its config, without the base, and returns the revision.

    By default it is the active one. The options are those of `Store.draft`.
    """
    model = unwrap(model)
    if not (configs := getattr(model, "peft_config", None)):
        raise InvalidArgument("the model has no adapter; see publish_model")
    import peft

    names = peft.get_model_status(model).active_adapters if adapter is None else [adapter]
    if len(names) != 1 or names[0] not in configs:
        raise InvalidArgument(f"give adapter= one of the model's adapters, {sorted(configs)}")
    _check_stands_alone(config := configs[names[0]])
    _check_scales(model, names[0])
    for key, tensor in model.named_parameters():
        if tensor.requires_grad and configs.keys().isdisjoint(key.split(".")):
            raise InvalidArgument(
                f"{key!r} is trained too, and is no part of the adapter; name its layer in "
                "modules_to_save, or use publish_model"
            )
    attrs = {attr_of(ADAPTER_CONFIG): _text_of(config), **options.pop("attrs", {})}
    tensors = _tensors_of(model, state_of(model), names[0])
    with store.draft(prefix, attrs=attrs, **options) as draft:
        draft.put_all(tensors)
    return draft.revision


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def load_adapter(model: Any, weights: TensorSet, *, name: str = "default") -> None:
    """Gives a model an adapter that was fetched with `framework="torch"`, and makes it active.

    If the model has one of that name, only its values are replaced. Call it between two forward
    passes. If it raises, the model computes what it did before.
    """
    check_torch(weights)
    if (text := files_in(weights.attrs).get(ADAPTER_CONFIG)) is None:
        raise InvalidArgument(f"{weights.prefix!r} has no adapter; see publish_adapter")
    files, inner = by_file(weights), unwrap(model)
    given, known = files.get(ADAPTER_WEIGHTS, files[""]), _loaded.setdefault(inner, {})
    # A PeftModel has an active adapter of its own.
    owner = model if hasattr(model, "active_peft_config") else inner
    check_unmerged(inner, _layers.get(inner))
    found, config = known.get(name), getattr(inner, "peft_config", {}).get(name)
    if found and found.text == text and found.config is config:
        _check_fits(weights.prefix, found.tensors, given)
    else:
        found = known[name] = _add(owner, inner, name, text, weights.prefix, given)
    unshare(inner, found.tensors.values())
    assign([(old, given[key]) for key, old in found.tensors.items()])
    if any(x.disable_adapters or x.active_adapters != _actives(x, name) for x in _layers[inner]):
        if owner is not inner:
            owner.set_adapter(name, inference_mode=True)
        for layer in _layers[inner]:
            layer.enable_adapters(True)
            layer.set_adapter(_actives(layer, name), inference_mode=True)


def split(model: Any, state: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Returns the active adapter's config, the base model's tensors, and the adapter's."""
    import peft

    status = peft.get_model_status(model)
    if status.enabled is not True or status.merged_adapters or len(status.active_adapters) != 1:
        raise InvalidArgument(
            "a model with adapters must have exactly one that is active, and none merged or "
            f"disabled; or {_MERGE}"
        )
    (name,) = status.active_adapters
    check_lora(config := model.peft_config[name])
    _check_scales(model, name)
    if config.layer_replication:
        raise InvalidArgument(
            f"a reader would repeat the layers of layer_replication twice; {_MERGE}"
        )
    tensors = _tensors_of(model, state, name)
    if strays := [key for key in tensors if re.search(r"\.lora_(?!(embedding_)?[AB]\b)", key)]:
        raise InvalidArgument(f"transformers cannot load an adapter with {strays[0]!r}; {_MERGE}")
    return (
        _text_of(config),
        {base_name(key): tensor for key, tensor in state.items() if not is_adapters(key)},
        {f"{ADAPTER_WEIGHTS}/{key}": tensor for key, tensor in tensors.items()},
    )


def check_unmerged(model: Any, layers: list[Any] | None = None) -> None:
    """Refuses a model whose base has an adapter added in, which PEFT would later subtract."""
    if getattr(model, "peft_config", None) and any(
        getattr(layer, "merged_adapters", None) for layer in layers or _layers_of(model)
    ):
        raise InvalidArgument("the model has a merged adapter; call unmerge_adapter() first")


def _layers_of(model: Any) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return [x for x in model.modules() if isinstance(x, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def _actives(layer: Any, name: str) -> list[str]:
    """Returns a layer's active adapters under that one. A wrapper that is not its own has none."""
    return [name] if name in getattr(layer, "_adapters", [name]) else []


def _text_of(config: Any) -> str:
    # An adapter's initialisation may change the base, which has been changed once already.
    settings = config.to_dict() | {"init_lora_weights": True, "inference_mode": True}
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"


def _tensors_of(model: Any, state: dict[str, Any], name: str) -> dict[str, Any]:
    import peft

    tensors = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
    return {_KEY_PREFIX + key: tensor for key, tensor in tensors.items()}


def _check_stands_alone(config: Any) -> None:
    check_lora(config)
    for setting, is_plain in (
        ("init_lora_weights", config.init_lora_weights in _PLAIN_STARTS),
        ("bias", config.bias == "none"),
        ("layer_replication", not config.layer_replication),
    ):
        if not is_plain:
            raise InvalidArgument(
                f"an adapter with {setting}={getattr(config, setting)!r} changes its base, so it "
                f"cannot stand alone; {_MERGE}"
            )


def _check_scales(model: Any, name: str) -> None:
    """Refuses a scale that the adapter's config does not give, since readers get only that."""
    is_rooted = model.peft_config[name].use_rslora
    for layer in _layers_of(model):
        if name in (scales := vars(layer).get("scaling", ())):
            rank = math.sqrt(layer.r[name]) if is_rooted else layer.r[name]
            if not math.isclose(scales[name], layer.lora_alpha[name] / rank):
                raise InvalidArgument(f"the adapter's scale has been changed; {_MERGE}")


def _add(owner: Any, inner: Any, name: str, text: str, prefix: str, given: Any) -> _Loaded:
    """Adds the adapter's layers, unless the model has them."""
    import peft
    from peft.tuners.tuners_utils import cast_adapter_dtype

    try:
        config = peft.PeftConfig.from_peft_type(**json.loads(text))
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidArgument(f"peft cannot read the config of {prefix!r}: {error}") from error
    _check_stands_alone(config)
    config.init_lora_weights, config.inference_mode = True, True
    present = getattr(inner, "peft_config", {}).get(name)
    before = [(x, list(x.active_adapters)) for x in _layers_of(inner)]
    try:
        if present is None:
            _inject(owner, inner, name, config)
            cast_adapter_dtype(inner, name)  # As a PeftModel does.
        elif _settings(present) != _settings(config):
            raise InvalidArgument(
                f"the model's adapter {name!r} has another config than {prefix!r}; use another "
                "name, or delete_adapter() first"
            )
        tensors = _tensors_of(inner, state_of(inner, keep_vars=True), name)
        _check_fits(prefix, tensors, given)
    except BaseException:
        if present is None:
            _remove(inner, name, before)
        raise
    _layers[inner] = _layers_of(inner)
    return _Loaded(text, inner.peft_config[name], tensors)


def _inject(owner: Any, inner: Any, name: str, config: Any) -> None:
    import peft

    modes = [(module, module.training) for module in inner.modules()]
    try:
        with torch.random.fork_rng(devices=[]):
            if owner is inner:  # Its own `add_adapter` fails beside another's saved modules.
                peft.inject_adapter_in_model(config, inner, name)
                inner._hf_peft_config_loaded = True  # noqa: SLF001
            else:
                owner.add_adapter(name, config)
    except ValueError as error:
        raise InvalidArgument(f"the adapter does not fit the model: {error}") from error
    finally:
        inner.train(inner.training)  # New layers begin in training mode, with their dropout on.
        for module, is_training in modes:
            module.training = is_training


def _remove(model: Any, name: str, actives: list[tuple[Any, list[str]]]) -> None:
    """Takes back an adapter that has just been added, perhaps only in part."""
    for layer in _layers_of(model):
        if hasattr(layer, "check_set_adapter"):
            layer.delete_adapter(name, new_active_adapters=None)
        else:
            layer.delete_adapter(name)
    for layer, names in actives:
        layer.set_adapter(names, inference_mode=not model.training)
    if configs := getattr(model, "peft_config", None):
        configs.pop(name, None)
    if not configs:
        vars(model).pop("peft_config", None)
        vars(model).pop("_hf_peft_config_loaded", None)


def _settings(config: Any) -> dict[str, Any]:
    """Returns the settings that say what an adapter computes from its tensors."""
    names = "r lora_alpha rank_pattern alpha_pattern use_rslora use_dora alora_invocation_tokens"
    return {name: getattr(config, name, None) for name in names.split()}


def _check_fits(prefix: str, own: dict[str, Any], given: dict[str, Any]) -> None:
    refuse([k for k in own if k not in given], f"of the adapter is not in {prefix!r}")
    refuse([k for k in given if k not in own], f"of {prefix!r} has no place in the model")
    wrong = [key for key, old in own.items() if old.shape != given[key].shape]
    refuse(wrong, f"of {prefix!r} has another shape in the model")
