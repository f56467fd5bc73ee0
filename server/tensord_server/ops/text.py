"""String operations: Arrow's kernels, run on the holder's own buffers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord._common import dtypes
from tensord.errors import InvalidArgument
from tensord_server.ops import string_batches
from tensord_server.ops.registry import operation
from tensord_server.ops.workspace import Workspace, like
from tensord_server.tensors.geometry import broadcast
from tensord_server.tensors.tensor import DenseTensor, StringTensor, Tensor

_GROWTH = 1.5  # The most that case mapping can lengthen UTF-8, and so what Arrow sets aside.
_COMPARED_STRINGS = 16 << 10  # At a time.


def _transform(work: Workspace, x: StringTensor, kernel: str, *, utf8: bool) -> Tensor:
    """Runs Arrow's `utf8_` or `ascii_` kernel. Bytes always get the second, as in Python."""
    # The ASCII kernels exist only for text, but they pass any other byte through.
    source = work.strings_of(x).view(pa.large_string())
    function = pc.get_function(
        ("utf8_" if utf8 and x.dtype is dtypes.STRING else "ascii_") + kernel
    )

    def parts() -> Iterator[pa.Array]:
        offsets, announced = string_batches.offsets_of(source), 0
        for run in string_batches.batches(offsets[1:], int(offsets[0])):
            if (nbytes := int(offsets[run.stop] - offsets[run.start])) > announced:
                work.heap(int(nbytes * _GROWTH))  # It counts only for a string of megabytes.
                announced = nbytes
            yield function.call([source[run]])

    return like(work.store_strings(parts(), string_batches.text_bytes(source), x.dtype, x.shape), x)


@operation("lower")
def lower(work: Workspace, x: StringTensor, utf8: bool = True) -> Tensor:
    return _transform(work, x, "lower", utf8=utf8)


@operation("upper")
def upper(work: Workspace, x: StringTensor, utf8: bool = True) -> Tensor:
    return _transform(work, x, "upper", utf8=utf8)


@operation("strip")
def strip(work: Workspace, x: StringTensor) -> Tensor:
    return _transform(work, x, "trim_whitespace", utf8=True)


@operation("lengths")
def lengths(work: Workspace, x: StringTensor) -> DenseTensor:
    """Gives each element's length: in code points for strings, and in bytes for bytes."""
    source = work.strings_of(x)
    out = work.empty(x.shape, dtypes.INT64)
    work.heap(out.nbytes)
    count = pc.utf8_length if x.dtype is dtypes.STRING else pc.binary_length
    out.array().reshape(-1)[:] = count(source).to_numpy()
    return out


def compare(work: Workspace, name: str, left: object, right: object) -> DenseTensor:
    """Equality and order, by code point or by byte, with broadcasting."""
    if not (isinstance(left, StringTensor) and isinstance(right, StringTensor)):
        raise InvalidArgument(f"{name} cannot compare strings with numbers")
    if left.dtype is not right.dtype and left.size and right.size:
        raise InvalidArgument(f"{name} cannot compare {left.dtype} with {right.dtype}")
    shape = broadcast([left.shape, right.shape])
    sides = [(np.broadcast_to(work.positions(x), shape), x.table()) for x in (left, right)]
    out = work.empty(shape, dtypes.parse_dtype("bool"))
    for box in work.boxes(shape, _COMPARED_STRINGS):
        part: Any = (*box, ...)
        chosen = [(table, positions[part].reshape(-1)) for positions, table in sides]
        found = out.array()[part].reshape(-1)
        ends = np.add(*(string_batches.lengths_at(*side) for side in chosen)).cumsum()
        for run in string_batches.batches(ends):
            work.checkpoint()
            batch = [string_batches.take(table, positions[run]) for table, positions in chosen]
            found[run] = pc.call_function(name, batch).to_numpy(zero_copy_only=False)
    return next((like(out, x) for x in (left, right) if x.shape == shape), out)


def is_in(work: Workspace, x: Tensor, values: Tensor) -> Any:
    """A flat mask."""
    if not (
        isinstance(x, StringTensor) and isinstance(values, StringTensor) and x.dtype is values.dtype
    ):
        raise InvalidArgument(f"isin cannot compare {x.dtype} with {values.dtype}")
    work.heap(2 * x.size + 4 * values.nbytes)
    return pc.is_in(work.strings_of(x), work.strings_of(values)).to_numpy(zero_copy_only=False)
