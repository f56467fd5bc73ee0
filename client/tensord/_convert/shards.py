"""Boxes of larger tensors, as users name them and as DTensors and JAX's arrays have them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensord._common.dtypes import Shape
from tensord._convert.loaded import is_dtensor, is_jax
from tensord.errors import InvalidArgument

__all__ = ["Shard", "is_dtensor", "local_shards", "own_parts"]

_Cut = tuple[int, int, int, int]  # An axis, a split factor, a number of ranks, and this one's.


@dataclass(frozen=True, slots=True)
class Shard:
    """`value` is the box that begins at `offset` in a tensor of `shape`."""

    value: Any
    offset: Sequence[int]
    shape: Sequence[int]


def own_parts(value: Any) -> Sequence[Any]:
    """Returns this process's boxes of a sharded value, or else the value itself."""
    if is_dtensor(value):
        return local_shards(value)
    if not is_jax(value) or value.is_fully_replicated:
        return (value,)
    boxes = {tuple(cut.start or 0 for cut in one.index): one for one in value.addressable_shards}
    return [Shard(one.data, offset, value.shape) for offset, one in boxes.items()]


def local_shards(dtensor: Any) -> list[Shard]:
    """The boxes that this rank has, as views of its memory. As a rule that is one."""
    local, shape = dtensor._local_tensor, tuple(dtensor.shape)  # noqa: SLF001
    if (coordinate := (mesh := dtensor.device_mesh).get_coordinate()) is None:
        return []
    cuts = []
    for placement, ranks, rank in zip(dtensor.placements, mesh.shape, coordinate, strict=True):
        if hasattr(placement, "dim"):
            cuts.append((placement.dim, getattr(placement, "split_factor", 1), ranks, rank))
        elif not placement.is_replicate():
            raise InvalidArgument(f"the DTensor is {placement}; redistribute() it first")
    local_shape, boxes = _boxes(shape, tuple(cuts))
    if 0 in local_shape and not local.numel():  # Torch gives an empty shard any empty shape.
        local = local.reshape(local_shape)
    if local_shape != local.shape:
        raise InvalidArgument(
            f"this rank has {tuple(local.shape)} of the DTensor, where its placements give "
            f"{local_shape}; wrap it in a Shard, with its offset"
        )
    if hasattr(local, "wait"):  # A collective may still be filling it.
        local = local.wait()
    return [Shard(local[where] if where else local, offset, shape) for where, offset in boxes]


@functools.lru_cache(1024)
def _boxes(
    shape: Shape, cuts: tuple[_Cut, ...]
) -> tuple[Shape, list[tuple[tuple[slice, ...], Shape]]]:
    """The local shape, and each box's index in that (none, for all of it) with its offset."""
    axes = [[range(dim)] for dim in shape]
    for axis, factor, ranks, rank in cuts:
        parts = (_chunk(axes[axis], factor, part) for part in range(factor))
        axes[axis] = _joined([run for part in parts for run in _chunk(part, ranks, rank)])
    local_shape = tuple(sum(map(len, runs)) for runs in axes)
    if 0 in local_shape or all(len(runs) == 1 for runs in axes):
        return local_shape, [((), tuple(runs[0].start if runs else 0 for runs in axes))]
    placed = [list(zip(itertools.accumulate(map(len, runs)), runs, strict=True)) for runs in axes]
    return local_shape, [
        (tuple(slice(end - len(run), end) for end, run in box), tuple(run.start for _, run in box))
        for box in itertools.product(*placed)
    ]


def _chunk(runs: list[range], count: int, number: int) -> list[range]:
    """Returns one of the parts that `torch.chunk` would make of these runs, end to end."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = size * number, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]


def _joined(runs: list[range]) -> list[range]:
    joined: list[range] = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined
