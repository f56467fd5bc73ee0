"""Arrow's nested types as tensors: lists of a fixed size are axes, and other lists LoD levels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord._common.dtypes import Array, Shape
from tensord.errors import InvalidArgument


def unnest(array: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Shape, list[Array]]:
    """The innermost values, the shape that they have in row-major order, and the LoD."""
    if isinstance(array, pa.ChunkedArray):
        if not (pa.types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType)):
            return _without_nulls(array), (len(array),), []
        array = array.combine_chunks()
    shape = [len(array)]
    lod: list[Array] = []
    while True:
        kind = _without_nulls(array).type
        if isinstance(kind, pa.FixedShapeTensorType):
            if (order := kind.permutation) and list(order) != sorted(order):
                raise InvalidArgument("the Arrow tensors are permuted; feed to_numpy_ndarray()")
            shape += kind.shape
            array = array.storage.flatten()
        elif pa.types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            array = array.flatten()
        elif isinstance(
            kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType
        ):
            # Fixed sizes outside of a ragged list cannot be axes, so they are levels too.
            counts = np.cumprod(shape)
            lod += (np.arange(n + 1) * size for n, size in zip(counts, shape[1:], strict=False))
            lod.append(np.append(0, np.cumsum(pc.list_value_length(array), dtype=np.int64)))
            array = array.flatten()
            shape = [len(array)]
        elif isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        else:  # A level needs a sequence, so no lists at all have no LoD.
            return array, tuple(shape), lod if all(len(level) > 1 for level in lod) else []


def _without_nulls(array: pa.Array) -> pa.Array:
    if array.null_count:
        raise InvalidArgument(f"the Arrow array has {array.null_count} nulls; fill_null() them")
    return array
