"""Adds a model's LoRA adapters into its weights on their way out, and leaves the model as it is."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensord import InvalidArgument
from tensord._convert.shards import Shard, is_dtensor, local_shards
from tensord.integrations.transformers.wrappers import (
    base_name,
    check_lora,
    is_adapters,
    plain_name,
)

_RUN_ELEMENTS = 1 << 19  # Of the rows that are merged at a time.


@dataclass(frozen=True, slots=True)
class Merged:
    """A tensor of a layer with adapters, which is computed when it is asked for."""

    layer: Any
    name: str  # In the layer's base.
    base: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape)

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def boxes(self) -> Iterator[Shard]:
        """Yields this rank's part, some rows at a time. All ranks must ask in the same order."""
        if not _is_product(self.layer):
            yield Shard(self._by_peft(), (0,) * len(self.shape), self.shape)
            return
        factors = [_factors(self.layer, adapter) for adapter in _adding(self.layer)]
        for box in boxes_of(self.base):
            (top, left), width = box.offset, box.value.shape[1]
            step = max(1, _RUN_ELEMENTS // max(width, 1))
            for row in range(0, len(box.value), step):
                rows = box.value[row : row + step].clone()
                for a, b, scaling, dtype in factors:
                    product = a[top + row :][: len(rows)] @ b[:, left : left + width]
                    rows += product.mul_(scaling).to(dtype)
                yield Shard(rows, (top + row, left), self.shape)

    def _by_peft(self) -> Any:
        layer = copy.deepcopy(self.layer)
        for one in _nested(layer):
            one.merge(adapter_names=_adding(one))
        return layer.get_base_layer().state_dict()[self.name]


def boxes_of(value: Any) -> Iterator[Shard]:
    """Yields this rank's boxes of a tensor, a DTensor or a `Merged`."""
    if isinstance(value, Merged):
        yield from value.boxes()
    elif is_dtensor(value):
        yield from local_shards(value)
    else:
        yield Shard(value, (0,) * value.ndim, tuple(value.shape))


def merged(model: Any, state: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns the state of a plain model that computes the same, and the keys that differ."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    for config in model.peft_config.values():
        check_lora(config)
    base = {base_name(key): x for key, x in state.items() if not is_adapters(key)}
    changed: dict[str, Any] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, LoraLayer | ModulesToSaveWrapper) or path.endswith(".base_layer"):
            continue
        path = plain_name(path)
        if layer.disable_adapters:
            raise InvalidArgument("the model's adapters are disabled; enable them to merge them")
        if isinstance(layer, ModulesToSaveWrapper):
            for name in layer.active_adapters:
                start = f"{path}.modules_to_save.{name}."
                own = (key for key in state if key.startswith(start))
                changed |= {f"{path}.{key.removeprefix(start)}": state[key] for key in own}
        elif any(map(_adding, _nested(layer))):
            for name in ["weight"] if _is_product(layer) else layer.get_base_layer().state_dict():
                key = f"{path}.{name}"
                changed[key] = Merged(layer, name, base[key])
                if is_dtensor(base[key]) and not _is_product(layer):
                    raise InvalidArgument(
                        f"{key!r} is sharded, so only a plain adapter of a linear layer or an "
                        "embedding can be merged into it"
                    )
    return base | changed, set(changed)


def _nested(layer: Any) -> Iterator[Any]:
    """A layer has one wrapper for each of its parameters that has adapters."""
    while hasattr(layer, "base_layer"):
        yield layer
        layer = layer.base_layer


def _adding(layer: Any) -> list[str]:
    """Returns the adapters that a layer's forward pass adds to its base."""
    return [] if layer.merged else [name for name in layer.active_adapters if name in layer.r]


def _is_product(layer: Any) -> bool:
    """Says whether each adapter only adds a product of two matrices to the weight."""
    from peft.tuners import lora

    is_plain = (x not in layer.lora_variant and not layer.lora_bias[x] for x in _adding(layer))
    kinds = {lora.Linear, lora.Embedding}
    return all(is_plain) and not kinds.isdisjoint(type(layer).__mro__)


def _factors(layer: Any, adapter: str) -> tuple[Any, Any, float, Any]:
    """Returns the two matrices, the scale, and the dtype in which PEFT adds their product."""
    is_embedding = adapter in layer.lora_embedding_A
    if is_embedding:
        pair = layer.lora_embedding_B[adapter], layer.lora_embedding_A[adapter]
    else:
        pair = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
    b, a = (x.full_tensor() if is_dtensor(x) else x for x in pair)
    dtype = layer.get_base_layer().weight.dtype if is_embedding else a.dtype
    if a.is_cpu and a.itemsize < 4:
        a, b = a.float(), b.float()
    factors = (a.T, b.T) if is_embedding or layer.fan_in_fan_out else (b, a)
    return *factors, layer.scaling[adapter], dtype
