"""Runs operations on a GPU: through CuPy where it can, and by way of the host where not.

An operation is written once. On a GPU its arrays are CuPy's, and when it comes to something that
CuPy lacks, or does differently from NumPy, `NeedsHost` is raised. It has changed nothing by then.
So it runs again on copies of its operands in the `cpu` place, and its results go back to the GPU.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensord._common.places import DEFAULT_PLACE
from tensord.errors import OutOfMemory, Unavailable
from tensord_server.memory.backing import NeedsHost
from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import copy_range
from tensord_server.ops.registry import leaves
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.crossing import carry, copy_holder
from tensord_server.tensors.tensor import DenseTensor, Tensor

_Function = Callable[[Workspace, Sequence[Any]], Any]


def run(work: Workspace, function: _Function, arguments: Sequence[Any]) -> Any:
    """Calls an operation or a write, and returns what it does, on the workspace's place."""
    if work.device is None:
        return function(work, arguments)
    scope = work.scope
    before = set(scope.made)
    try:
        with _computing(work):
            result = function(work, arguments)
    except Exception as error:
        if not isinstance(error, NeedsHost) and not _may_be_lacking(error, arguments):
            raise
        scope.discard(scope.made - before)
    else:
        return _computing(work)(result) if callable(result) else result
    staged = [_staged(work, argument) for argument in arguments]
    result = function(Workspace(scope, DEFAULT_PLACE), staged)
    if not callable(result):
        return _returned(work, result)
    result()  # A write in place, so far only to the copy of its target.
    return _write_back(work, arguments[0], staged[0])


def _may_be_lacking(error: Exception, arguments: Sequence[Any]) -> bool:
    """CuPy has bfloat16 in only some of its functions. The host has it in all of them."""
    return not isinstance(error, OutOfMemory | Unavailable) and any(
        str(getattr(x, "dtype", x)) == "bfloat16" for x in leaves(arguments)
    )


class _Temporary:
    """Lives for as long as CuPy uses a block."""


@contextmanager
def _computing(work: Workspace) -> Iterator[None]:
    """Gives CuPy's own temporaries blocks of the place, so that they count against it."""
    device = work.device
    assert device is not None
    dropped: list[Holder] = []
    refusals: list[OutOfMemory] = []

    def allocate(nbytes: int) -> tuple[int, object]:
        if done := dropped[:]:
            device.gpu.synchronize()  # Kernels may still be using them.
            del dropped[: len(done)]
            work.scope.discard(done)
        try:
            holder, owner = work.scope.allocate(work.place, nbytes), _Temporary()
        except OutOfMemory as error:
            refusals.append(error)
            raise
        weakref.finalize(owner, dropped.append, holder)
        return holder.block.offset, owner

    try:
        with device.computing(allocate):
            yield
    except MemoryError:  # Through CuPy's C++, a refusal comes back as a bare MemoryError.
        if refusals:
            raise refusals.pop() from None
        raise


def _staged(work: Workspace, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_staged(work, item) for item in argument]
    return carry(work.scope, argument, DEFAULT_PLACE) if isinstance(argument, Tensor) else argument


def _returned(work: Workspace, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_returned(work, item) for item in result)
    if isinstance(result, Holder):
        return copy_holder(work.scope, result, work.place)
    return replace(result, holder=copy_holder(work.scope, result.holder, work.place))


def _write_back(work: Workspace, target: Tensor, written: Tensor) -> Callable[[], None]:
    """The step that cannot fail. The target's block may change before it runs."""
    if not isinstance(target, DenseTensor) or not isinstance(written, DenseTensor):
        return lambda: None  # A write that changes strings returns a holder instead.
    if target.is_row_major:
        start, source = target.geometry.offset, written.holder.block
        return lambda: copy_range(target.holder.block, start, source, 0, target.nbytes)
    packed = carry(work.scope, written, work.place)
    return _computing(work)(lambda: work.xp.copyto(target.bits(), packed.bits()))
