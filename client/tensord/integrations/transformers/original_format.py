"""Turns a model's tensors into those of its files, as `save_pretrained` does, with no gather.

transformers' own conversions run once, on tensors that have no memory. Most results turn out to be
cuts of one tensor, of which each rank has its part already. The others are made one by one.
"""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from tensord import InvalidArgument
from tensord._convert.shards import Shard, is_dtensor
from tensord.integrations.transformers.merging import Merged


class Cut(NamedTuple):
    """A tensor of the files that is a box of one of the model, with its axes in any order."""

    key: str
    shape: tuple[int, ...]
    start: tuple[int, ...]  # In the model's tensor.
    axes: tuple[int | None, ...]  # For each of its axes, that of the model's. None for a size of 1.

    def of(self, box: Shard) -> Shard | None:
        """Returns what a box of the model's tensor has of this one, as a view."""
        sizes, index, within = dict(zip(self.axes, self.shape, strict=True)), [], []
        for axis, (start, offset) in enumerate(zip(self.start, box.offset, strict=True)):
            low = max(start, offset)
            high = min(start + sizes.get(axis, 1), offset + box.value.shape[axis])
            if low >= high:
                return None
            index.append(slice(low - offset, high - offset))
            within.append(low - start)
        part = box.value[tuple(index)]
        view = part.as_strided(
            [1 if axis is None else part.shape[axis] for axis in self.axes],
            [1 if axis is None else part.stride(axis) for axis in self.axes],
        )
        return Shard(view, [0 if axis is None else within[axis] for axis in self.axes], self.shape)


@dataclass(slots=True)
class Plan:
    """How the tensors of the files come from the model's, by the keys of those."""

    renamed: dict[str, list[str]] = field(default_factory=dict)
    cuts: dict[str, list[Cut]] = field(default_factory=dict)
    computed: dict[tuple[str, ...], list[str]] = field(default_factory=dict)


_plans = weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], Plan]]()


def plan_for(model: Any, state: Mapping[str, Any]) -> Plan:
    forms = {key: (tuple(x.shape), x.dtype) for key, x in state.items()}
    if (found := _plans.get(model)) is None or found[0] != forms:
        found = _plans[model] = forms, _trace(model, forms)
    return found[1]


def compute(model: Any, inputs: Mapping[str, Any], keys: list[str]) -> Iterator[tuple[str, Any]]:
    """Gathers some of the model's tensors, and converts them. Only one rank gets the results."""
    wholes, is_first = {}, True
    for key, value in inputs.items():
        base = value.base if isinstance(value, Merged) else value
        if is_dtensor(base):
            is_first = not any(base.device_mesh.get_coordinate() or [1])
        if isinstance(value, Merged):
            if is_dtensor(base):
                raise InvalidArgument(f"{key!r} cannot be merged and converted while it is sharded")
            wholes[key] = torch.cat([box.value for box in value.boxes()])
        else:
            wholes[key] = value.full_tensor() if is_dtensor(value) else value
    if is_first:
        converted = revert_weight_conversion(model, wholes)
        yield from ((key, converted[key]) for key in keys)


class _Tracer(TorchFunctionMode):  # type: ignore[misc]
    """Notes which of the model's tensors each storage was made from, and keeps views views."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        super().__init__()
        self.sources = {x.untyped_storage(): {key} for key, x in roots.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            func = torch.Tensor.reshape  # It may have relied on the call above.
        result = func(*args, **(kwargs or {}))
        given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        made = args[:1] if func is torch.Tensor.__setitem__ else tree_leaves(result)
        keys = {key for x in given for key in self.sources.get(x.untyped_storage(), ())}
        for tensor in filter(torch.is_tensor, made):
            self.sources.setdefault(tensor.untyped_storage(), set()).update(keys)
        return result


def _trace(model: Any, forms: Mapping[str, Any]) -> Plan:
    with torch.inference_mode(False):
        roots = {k: torch.empty(shape, dtype=x, device="meta") for k, (shape, x) in forms.items()}
        with _Tracer(roots) as tracer:
            results = revert_weight_conversion(model, dict(roots))
    plan = Plan()
    for key, result in results.items():
        sources = tuple(sorted(tracer.sources[result.untyped_storage()]))
        root = roots[source := sources[0]]
        is_view = result.untyped_storage() is root.untyped_storage() and not root._version  # noqa: SLF001
        if is_view and result is root:
            plan.renamed.setdefault(source, []).append(key)
        elif is_view and (cut := _cut(key, result, root)):
            plan.cuts.setdefault(source, []).append(cut)
        else:
            plan.computed.setdefault(sources, []).append(key)
    return plan


def _cut(key: str, view: Any, root: Any) -> Cut | None:
    if view.dtype != root.dtype or not view.numel():
        return None
    start = tuple(map(int, np.unravel_index(view.storage_offset(), root.shape)))
    free = {root.stride(axis): axis for axis, size in enumerate(root.shape) if size > 1}
    axes = list[int | None]()
    for size, stride in zip(view.shape, view.stride(), strict=True):
        axis = free.pop(stride, None) if size > 1 else None
        if size > 1 and (axis is None or start[axis] + size > root.shape[axis]):
            return None
        axes.append(axis)
    return Cut(key, tuple(view.shape), start, tuple(axes))
