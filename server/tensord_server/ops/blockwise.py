"""Runs the steps of an expression that work row by row on one block of rows at a time.

A large result that only such steps use is *deferred*: it is a recipe, and has no memory. It is
worked out, block by block, once a step makes something small of it, or needs it whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensord._common import dtypes
from tensord._common.dtypes import Shape
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import copy_range, fill
from tensord_server.ops import gpus
from tensord_server.ops.elementwise import ELEMENTWISE
from tensord_server.ops.reductions import product_shape
from tensord_server.ops.registry import Operation, leaves, operation
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors import geometry
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor, zeros

BLOCK_BYTES, _GPU_FACTOR = 4 << 20, 64
_CAPACITY_SHARE = 32
_QUOTA_SHARE = 2  # Of what a space has left. The steps have scratch of their own.

# Each with the position of its axis among its arguments.
REDUCTIONS = dict.fromkeys(["sum", "mean", "min", "max", "any", "all", "argmax"], 1)
REDUCTIONS |= {"norm": 2, "topk": 2}
_OF_THE_FIRST = ("astype", "copy", "isin")
NAMES = frozenset([*ELEMENTWISE, *REDUCTIONS, *_OF_THE_FIRST, "matmul", "index"])


@dataclass(frozen=True, slots=True, eq=False)
class Cut:
    """An argument of which each block gets its own rows."""

    value: DenseTensor


@dataclass(slots=True, eq=False)
class Deferred(DenseTensor):
    """A result that is only a recipe so far: it has a tensor's meta, and no holder."""

    home: str = ""
    operation: Operation | None = None
    arguments: Sequence[Any] = ()

    @property
    def place(self) -> str:
        return self.home

    def steps(self) -> list["Deferred"]:
        """Lists the recipes that this one needs, each after its own inputs, and then itself."""
        done: dict[Deferred, None] = {}
        pending = [self]
        while pending:
            used = (x for x in _cuts(pending[-1].arguments) if isinstance(x, Deferred))
            if waiting := [x for x in used if x not in done]:
                pending += waiting
            else:
                done[pending.pop()] = None
        return list(done)

    def sources(self) -> Iterator[Tensor]:
        """The tensors that it reads."""
        for step in self.steps():
            for x in (*leaves(step.arguments), *_cuts(step.arguments)):
                if isinstance(x, Tensor) and not isinstance(x, Deferred):
                    yield x


def _cuts(arguments: Sequence[Any]) -> Iterator[DenseTensor]:
    return (x.value for x in leaves(arguments) if isinstance(x, Cut))


def _mapped(arguments: Sequence[Any], function: Callable[[Any], Any]) -> list[Any]:
    return [list(map(function, x)) if isinstance(x, list) else function(x) for x in arguments]


def block_bytes(work: Workspace) -> int:
    capacity = work.scope.pool.place(work.place).allocator.capacity_bytes
    return min(BLOCK_BYTES * (_GPU_FACTOR if work.device else 1), capacity // _CAPACITY_SHARE)


def axes_of(name: str, arguments: Sequence[Any]) -> list[int]:
    rank, axis = len(arguments[0].shape), arguments[REDUCTIONS[name]]
    asked = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return [geometry.check_axis(one, rank) for one in asked]


def by_rows(work: Workspace, step: Operation, arguments: list[Any]) -> Deferred | None:
    """The step as a recipe, if it works row by row and may be worth it. It takes checked input."""
    x, name = arguments[0], step.name
    if any(isinstance(one, StringTensor) for one in leaves(arguments)):
        return None
    if name in ELEMENTWISE:
        shapes = [one.shape for one in arguments if isinstance(one, Tensor)]
        shape = geometry.broadcast(shapes) if shapes else ()
        marked = [Cut(one) if _has_rows_of(one, shape) else one for one in arguments]
    elif not x.shape:
        return None
    elif name == "index":
        return _index(work, step, x, arguments[1])
    elif name == "matmul":
        shape, marked = product_shape(x.shape, arguments[1].shape), [Cut(x), arguments[1]]
        if len(x.shape) < 2 or len(arguments[1].shape) > 2:
            return None
    elif name in REDUCTIONS and 0 in axes_of(name, arguments):
        return None
    else:
        shape, marked = x.shape, [Cut(x), *arguments[1:]]
    return _defer(work, step, marked, shape)


def _has_rows_of(x: object, shape: Shape) -> bool:
    return isinstance(x, Tensor) and len(x.shape) == len(shape) > 0 and x.shape[0] == shape[0]


def _index(work: Workspace, step: Operation, x: DenseTensor, items: list[Any]) -> Deferred | None:
    first, *rest = items or [None]
    if isinstance(x, Deferred) and (first == slice(None) or (first is Ellipsis and rest == [None])):
        return _defer(work, step, [Cut(x), items], x.shape)
    if not isinstance(first, DenseTensor) or len(first.shape) != 1 or not x.shape[0]:
        return None
    if isinstance(x, Deferred) and rest:
        return None
    if first.dtype.kind == "b":
        if not (isinstance(x, Deferred) or x.nbytes > block_bytes(work)):
            return None
        rows = work.rows(whole(work, first), x.shape[0])
        first = work.empty(rows.shape, dtypes.INT64)
        fill(first.holder.block, 0, first.nbytes, [rows])
    if not isinstance(x, Deferred):
        return _defer(work, step, [x, [Cut(first), *rest]], (first.shape[0], *x.shape[1:]))
    # Those rows of a recipe are the recipe on those rows of its sources.
    chosen: dict[DenseTensor, Deferred] = {}

    def choose(one: Any) -> Any:
        if isinstance(one, Cut) and (source := one.value) not in chosen:
            chosen[source] = _recipe(source, first.shape[0], step, [source, [Cut(first)]])
        return Cut(chosen[one.value]) if isinstance(one, Cut) else one

    for old in x.steps():
        chosen[old] = _recipe(old, first.shape[0], old.operation, _mapped(old.arguments, choose))
    return chosen[x]


def _recipe(like: Tensor, rows: int, step: Operation | None, arguments: list[Any]) -> Deferred:
    shape = geometry.check_shape((rows, *like.shape[1:]), like.dtype.itemsize)
    meta = like.dtype, geometry.row_major(shape, like.dtype.itemsize), None, like.layout, ()
    return Deferred(*meta, like.place, step, arguments)  # type: ignore[arg-type]


def _defer(work: Workspace, step: Operation, marked: list[Any], bound: Shape) -> Deferred | None:
    """The result has the rows of `bound`, and no more elements. One row shows all else."""
    cuts = list(_cuts(marked))
    if not any(isinstance(x, Deferred) for x in cuts) and (
        not cuts or bound[0] < 2 or 16 * math.prod(bound) <= block_bytes(work)
    ):
        return None
    marked = _mapped(marked, lambda x: whole(work, x))

    def sample(x: Any) -> Any:
        if not isinstance(x, Cut):
            return x
        if isinstance(value := x.value, Deferred):
            return zeros(scope, Blank(value.dtype, (1, *value.shape[1:]), work.place, value.layout))
        return _rows(value, 0, 1)

    with _scope_for(work) as scope:
        trial = gpus.run(Workspace(scope, work.place), step, _mapped(marked, sample))
        deferred = _recipe(trial[0] if isinstance(trial, tuple) else trial, bound[0], step, marked)
    if step.name in ELEMENTWISE or step.name in _OF_THE_FIRST:
        deferred.lod = next((x.lod for x in cuts if x.shape == deferred.shape), ())
    return deferred


def _scope_for(work: Workspace) -> Scope:
    outer = work.scope
    scope = Scope(outer.pool, outer.is_wanted, overflow=True, name=outer.name)
    scope.may_evict, scope.uncharged_bytes = outer.may_evict, outer.uncharged_bytes
    return scope


def _rows(x: Tensor, start: int, end: int) -> Tensor:
    return x.viewed(geometry.index(x.geometry, [slice(start, end)]))


def block_rows(work: Workspace, x: Deferred) -> int:
    """A reduction may widen the elements, so none counts as narrow."""
    widths = [max(1, math.prod(one.shape[1:])) * max(one.dtype.itemsize, 4) for one in x.steps()]
    within_quota = work.scope.headroom / (_QUOTA_SHARE * sum(widths))
    return max(1, int(min(block_bytes(work) / max(widths), within_quota)))


def each_block(work: Workspace, x: Deferred, use: Callable[[Workspace, int, Any], None]) -> None:
    """Calls `use` with each block's workspace, first row and value. There is always one."""
    steps, count = x.steps(), block_rows(work, x)
    last_use = {used: step for step in steps for used in _cuts(step.arguments)}

    def part(one: Any) -> Any:
        if not isinstance(one, Cut):
            return one
        return values[one.value] if one.value in values else _rows(one.value, start, start + count)

    for start in range(0, max(1, x.shape[0]), count):
        work.checkpoint()
        values: dict[DenseTensor, Any] = {}
        with _scope_for(work) as scope:
            inner = Workspace(scope, work.place)
            for step in steps:
                assert step.operation is not None
                values[step] = gpus.run(inner, step.operation, _mapped(step.arguments, part))
                if step is not x:
                    for used in _cuts(step.arguments):
                        if last_use[used] is step:
                            values.pop(used, None)
                    scope.trim({value.holder for value in values.values()})
            use(inner, start, values[x])


def whole(work: Workspace, x: Any) -> Any:
    """Works a recipe out. Anything else is whole already."""
    if not isinstance(x, Deferred):
        return x
    outs: list[DenseTensor] = []

    def store(inner: Workspace, start: int, value: Any) -> None:
        parts = value if isinstance(value, tuple) else (value,)
        if not outs:
            outs.extend(work.empty(x.shape, part.dtype) for part in parts)
        for out, part in zip(outs, parts, strict=True):
            if not part.is_row_major:
                part = gpus.run(inner, operation.find("copy"), [part])
            at = start * math.prod(x.shape[1:]) * out.dtype.itemsize
            copy_range(out.holder.block, at, part.holder.block, part.geometry.offset, part.nbytes)

    each_block(work, x, store)
    return tuple(outs) if len(outs) > 1 else replace(outs[0], layout=x.layout, lod=x.lod)


def all_whole(work: Workspace, arguments: Sequence[Any]) -> list[Any]:
    return _mapped(arguments, lambda x: whole(work, x))
